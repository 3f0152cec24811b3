"""Durability of acknowledged writes, tested with real server processes."""

import contextlib
import json
import os
import random
import shutil
import sys
import threading
import time

import pytest
from faults import requires_posix
from support import SERVER_COMMAND, ServerProcess, run_cli


def read_task_descriptions(data_directory):
    return [task["description"] for task in json.loads((data_directory / "tasks.json").read_text())]


@pytest.mark.parametrize(("server_count", "write_count"), [(1, 50), (2, 100)])
def test_pipelined_writes_from_one_or_two_servers_are_all_persisted(
    tmp_path, server_count, write_count
):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ServerProcess(tmp_path)) for _ in range(server_count)]
        processes[0].call("create_note", filename="Log", content="")
        for index in range(write_count):
            for process_index, process in enumerate(processes):
                process.send_tool_call("create_task", description=f"{process_index}-{index}")
                process.send_tool_call(
                    "edit_note", filename="Log", append=f"{process_index}-{index}"
                )
        assert not any(
            process.receive_tool_result()[1]
            for process in processes
            for _ in range(2 * write_count)
        )
    expected = sorted(
        f"{process_index}-{index}"
        for process_index in range(server_count)
        for index in range(write_count)
    )
    assert (
        sorted(read_task_descriptions(tmp_path))
        == sorted((tmp_path / "notes/Log.md").read_text().split())
        == expected
    )
    assert (
        len({task["id"] for task in json.loads((tmp_path / "tasks.json").read_text())})
        == server_count * write_count
    )


def test_kill_at_random_time_preserves_every_acknowledged_write(tmp_path):
    rng, acknowledged_tokens = random.Random(1), []
    for iteration in range(4):
        with ServerProcess(tmp_path) as process:
            process.call("create_task", description="not locked out")
            process.call("save_note", title=f"Log {iteration}", content="start")
            threading.Timer(rng.uniform(0.01, 0.15), process.process.kill).start()
            lines = ["start"]
            with contextlib.suppress(OSError, json.JSONDecodeError):
                for index in range(100_000):
                    process.call("create_task", description=(token := f"{iteration}-{index}"))
                    acknowledged_tokens.append(token)
                    process.call("edit_note", filename=f"Log {iteration}", append=token)
                    lines.append(token)
        assert set(acknowledged_tokens) <= set(read_task_descriptions(tmp_path))
        assert (tmp_path / f"notes/Log {iteration}.md").read_text().split()[: len(lines)] == lines
    assert acknowledged_tokens and run_cli(tmp_path, "undo").returncode == 0


@requires_posix
def test_write_on_full_disk_returns_error_and_changes_no_file(tmp_path):
    import resource

    (notes_directory := tmp_path / "notes").mkdir()
    files = {"a.md": "[[b]]", "b.md": "[[b]]", "z.md": "[[b]]" + "x" * 20_000}
    for file_name, text in files.items():
        (notes_directory / file_name).write_text(text)
    with ServerProcess(
        tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    ) as process:
        process.send_tool_call("rename_note", filename="b", new_name="new/c")
        process.send_tool_call("create_note", filename="big", content="x" * 20_000)
        for text, is_error in process.receive_tool_result(), process.receive_tool_result():
            assert is_error and "File too large. Nothing was changed" in text
        assert process.call("undo") == "Nothing to undo."
    assert {path.name: path.read_text() for path in notes_directory.iterdir()} == files


@requires_posix
def test_permission_error_fails_writes_but_not_search(tmp_path):
    command = SERVER_COMMAND
    if os.geteuid() == 0:  # root bypasses permission checks unless it drops these capabilities
        if not (setpriv := shutil.which("setpriv")):
            pytest.skip("running as root, without setpriv")
        command = [setpriv, "--bounding-set=-dac_override,-dac_read_search", *SERVER_COMMAND]
    with ServerProcess(tmp_path, command) as process:
        process.call("create_task", description="kept")
        for note_name in "Open", "Evicted", "Locked":
            process.call("create_note", filename=note_name, content="word")
        (tmp_path / "tasks.json").chmod(0o444)
        process.send_tool_call("create_task", description="lost")
        assert "read-only" in process.receive_tool_result()[0]
        (tmp_path / "tasks.json").chmod(0o644)
        (tmp_path / "notes/Evicted.md").chmod(0)
        (tmp_path / "notes/Locked.md").chmod(0o444)
        tmp_path.chmod(0o555)
        process.send_tool_call("create_task", description="lost")
        process.send_tool_call("edit_note", filename="Locked", append="lost")
        for text, is_error in process.receive_tool_result(), process.receive_tool_result():
            assert is_error and str(tmp_path) in text and "Nothing was changed" in text
        text = process.call("search_notes", query="word")
    tmp_path.chmod(0o755)
    assert text.startswith("2 notes found") and "Evicted.md (Permission denied)" in text
    assert (
        read_task_descriptions(tmp_path) == ["kept"]
        and (tmp_path / "notes/Locked.md").read_text() == "word"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS")
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(tmp_path):
    import resource

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (tmp_path / "notes").mkdir()
    for file_name in "tasks.json", "bin_days.json", "council.ics", "notes/Huge.md":
        with open(tmp_path / file_name, "wb") as file:
            file.truncate(2**32)
    calls = [
        ("list_tasks", {}, "limit is 32 MB"),
        ("get_bin_types", {}, "limit is 32 MB"),
        ("import_calendar", {"path": "council.ics"}, "limit is 2 MB"),
        ("read_note", {"filename": "Huge"}, "limit is 5 MB"),
        ("create_note", {"filename": "a", "content": "x" * 1_000_001}, "at most 1000000"),
        ("search_notes", {"query": "x" * 2001}, "at most 2000"),
        ("search_notes", {"query": "x " * 101}, "limit of 100 words"),
    ]
    with ServerProcess(tmp_path, preexec_fn=set_resource_limits, MALLOC_ARENA_MAX="1") as process:
        for tool_name, arguments, expected_error in calls:
            process.send_tool_call(tool_name, **arguments)
            text, is_error = process.receive_tool_result()
            assert is_error and expected_error in text


def test_pipelined_undo_reverts_preceding_write(tmp_path):
    with ServerProcess(tmp_path) as process:
        for index in range(10):
            process.send_tool_call("create_task", description=f"kept {index}")
            process.send_tool_call("create_task", description="undone")
            process.send_tool_call("undo")
        assert not any(process.receive_tool_result()[1] for _ in range(30))
    assert read_task_descriptions(tmp_path) == [f"kept {index}" for index in range(10)]


@requires_posix
@pytest.mark.parametrize("shutdown_method", ["terminate", "close pipes"])
def test_host_shutdown_lets_in_progress_write_finish(tmp_path, shutdown_method):
    (notes_directory := tmp_path / "notes").mkdir()
    (notes_directory / "zz.md").write_text("- [ ] MOT 📅 2099-01-01\n", encoding="utf-8")
    referrer_paths = [notes_directory / f"{index:03}.md" for index in range(400)]
    for path in referrer_paths:
        path.write_text("[[zz]]")
    with ServerProcess(tmp_path) as process:
        process.call("export_calendar")
        process.send_tool_call("rename_note", filename="zz", new_name="Car")
        deadline = time.monotonic() + 60
        while not any(tmp_path.rglob("pending/*.json")) and (notes_directory / "zz.md").exists():
            assert time.monotonic() < deadline
        if shutdown_method == "terminate":
            process.process.terminate()
        else:
            process.process.stdin.close()
            process.process.stdout.close()
        process.process.wait(60)
    assert {path.read_text() for path in referrer_paths} == {"[[Car]]"}
    assert "Car.md" in (tmp_path / "household.ics").read_text(encoding="utf-8")
