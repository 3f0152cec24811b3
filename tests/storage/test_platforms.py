"""Windows and macOS file system behavior, simulated so that it is tested on every platform."""

import datetime as dt
import errno
import os
import sys
import threading
import tomllib
from collections import Counter

import pytest
from faults import intercept_disk, iterate_fault_points, raise_os_error, requires_posix
from support import ROOT

import server

PATH_OPERATION_KINDS = ("read", "open", "replace", "rename", "unlink", "truncate", "utime")


@pytest.fixture
def simulate_windows(monkeypatch):
    monkeypatch.setattr(server, "WINDOWS", True)
    monkeypatch.setattr(
        server, "get_file_signature", lambda status: (status.st_mtime_ns, 1, status.st_size)
    )


@pytest.fixture
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(server, "WINDOWS_RETRY_DELAYS", [0] * len(server.WINDOWS_RETRY_DELAYS))


@pytest.fixture
def populated_client(client):
    client.write("notes/a.md", "boiler [[b]]")
    client.write("notes/b.md", "flue")
    client.call("create_task", description="Mow")
    client.call("create_note", filename="c", content="x")
    return client


def make_sharing_violation_hook(sequence_number):
    """Return a hook that denies three accesses to the path of operation `sequence_number`.

    This simulates a virus scanner that temporarily has the file open.
    """
    remaining_failures = Counter()

    def inject_fault(operation):
        if operation.sequence_number == sequence_number:
            remaining_failures[operation.path] = 3
        if remaining_failures[operation.path] > 0 and operation.kind in PATH_OPERATION_KINDS:
            remaining_failures[operation.path] -= 1
            raise_os_error(errno.EACCES, operation.path)

    return inject_fault


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("create_task", {"description": "Sweep"}),
        ("save_note", {"title": "a", "content": "new"}),
        ("rename_note", {"filename": "b", "new_name": "d"}),
        ("undo", {}),
        ("undo", {"preview": True}),
        ("search_notes", {"query": "boiler"}),
        ("get_agenda", {}),
    ],
)
def test_sharing_violation_at_any_operation_is_retried(
    populated_client, simulate_windows, disable_retry_delays, tool_name, arguments
):
    for operation, expected_files in iterate_fault_points(
        populated_client, tool_name, arguments, include_reads=True
    ):
        if operation.kind in PATH_OPERATION_KINDS and not operation.path.is_dir():
            with intercept_disk(
                populated_client,
                make_sharing_violation_hook(operation.sequence_number),
                include_reads=True,
            ):
                response = populated_client.call(tool_name, **arguments)
            assert populated_client.read_files() == expected_files and "Skipped" not in response, (
                operation
            )
            assert "interrupted" not in populated_client.call("get_bin_types"), operation


@pytest.mark.parametrize("file_name", ["tasks.json", "lock"])
def test_retries_succeed_after_300_ms_sharing_violation(
    populated_client, simulate_windows, file_name
):
    release_event = threading.Event()
    timer = threading.Timer(0.3, release_event.set)

    def deny_access(operation):
        if operation.path.name == file_name and not release_event.is_set():
            if not timer.ident:
                timer.start()
            raise_os_error(errno.EACCES, operation.path)

    with intercept_disk(populated_client, deny_access, include_reads=True):
        assert "#2" in populated_client.call("create_task", description="Sweep")


def test_persistent_sharing_violation_error_reports_file_name(
    populated_client, simulate_windows, disable_retry_delays
):
    def deny_access(operation):
        if operation.kind == "replace" and operation.path.name == "tasks.json":
            raise_os_error(errno.EACCES, operation.path)

    with intercept_disk(populated_client, deny_access):
        text = populated_client.expect_error("create_task", description="Sweep")
    assert "tasks.json" in text and "Nothing was changed" in text


def test_external_write_during_replace_retry_is_preserved(
    populated_client, simulate_windows, disable_retry_delays
):
    pending_writes = [[{"id": 1, "description": "By hand"}]]

    def write_and_deny_access(operation):
        if pending_writes and operation.kind == "replace" and operation.path.name == "tasks.json":
            populated_client.write("tasks.json", pending_writes.pop())
            raise_os_error(errno.EACCES, operation.path)

    with intercept_disk(populated_client, write_and_deny_access):
        populated_client.call("create_task", description="Sweep")
    assert [task["description"] for task in populated_client.read_json("tasks.json")] == [
        "By hand",
        "Sweep",
    ]


def test_windows_search_reads_only_matching_notes(simulate_windows, client):
    for keyword in "apple", "lemon":
        os.utime(client.write(f"notes/{keyword}.md", keyword), (1e9, 1e9))
    client.call("search_notes", query="apple")
    with intercept_disk(client, include_reads=True) as operations:
        client.call("search_notes", query="apple")
    assert {operation.path.name for operation in operations if operation.path.suffix == ".md"} == {
        "apple.md"
    }
    os.utime(client.write("notes/lemon.md", "mango"), (2e9, 2e9))
    assert "lemon.md" in client.call("search_notes", query="mango")


def test_windows_list_notes_detects_new_note_with_unchanged_directory_mtime(
    simulate_windows, client
):
    for note_name in "ab":
        client.write(f"notes/{note_name}.md", "x")
        os.utime(client.notes, (1e9, 1e9))
        assert f"{note_name}.md" in client.call("list_notes")


class WindowsZone(dt.tzinfo):
    def utcoffset(self, timestamp):
        return dt.timedelta()

    dst = utcoffset

    def fromutc(self, timestamp):
        if timestamp.year < 1970:
            raise OSError(errno.EINVAL, "Invalid argument")
        return timestamp


def test_list_notes_handles_mtime_before_1970(make_client):
    client = make_client(zone=WindowsZone())
    client.write("notes/New.md", "x")
    os.utime(client.write("notes/Old.md", "x"), (0, -200 * 86_400))
    assert "1969-06-1" in client.call("list_notes")
    assert "Old.md" in client.call("list_notes", since="1960-01-01")
    assert "Old.md" not in client.call("list_notes", since="2000-01-01")


@requires_posix
def test_note_path_exceeding_windows_max_path_is_reported_as_skipped(
    simulate_windows, client, monkeypatch
):
    client.write("notes/a.md", "boiler")
    client.write(f"notes/{'x' * 235}.md", "boiler")
    original_stat = os.stat

    def stat_with_path_limit(path, **options):
        if not isinstance(path, int) and len(os.fspath(path)) >= 260:
            raise_os_error(errno.ENOENT, path)
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_with_path_limit)
    text = client.call("search_notes", query="boiler")
    assert text.startswith("1 note") and "x" * 50 in text.partition("Skipped")[2]
    assert "limit" in text


def test_windows_directories_are_not_created_with_mode_700(simulate_windows, client, monkeypatch):
    original_mkdir, modes = os.mkdir, []
    monkeypatch.setattr(
        os, "mkdir", lambda path, mode=0o777: modes.append(mode) or original_mkdir(path)
    )
    client.call("create_note", filename="a", content="x")
    assert modes and 0o700 not in modes


@requires_posix
@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_write_uses_full_fsync_or_falls_back_to_fsync(
    populated_client, monkeypatch, is_supported
):
    flushed_inodes = []

    def mock_fcntl(file, command, *_):
        if command != 51:
            return
        if not is_supported:  # e.g. on a network share
            raise_os_error(errno.ENOTSUP, "")
        flushed_inodes.append(os.fstat(file if isinstance(file, int) else file.fileno()).st_ino)

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", mock_fcntl)
    if is_supported:
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    else:
        monkeypatch.setattr(
            os, "fsync", lambda descriptor: flushed_inodes.append(os.fstat(descriptor).st_ino)
        )
    populated_client.call("edit_note", filename="a", append="x")
    populated_client.call("create_task", description="x")
    for relative_path in "notes/a.md", "tasks.json":
        assert (populated_client.path / relative_path).stat().st_ino in flushed_inodes


@pytest.mark.skipif(sys.platform == "win32", reason="requires macOS error numbers")
@pytest.mark.parametrize(
    ("error_number", "expected_hint"),
    [(errno.EPERM, "Full Disk Access"), (errno.EDEADLK, "ownload")],
)
@pytest.mark.parametrize(
    ("file_name", "tool_name", "arguments"),
    [
        ("tasks.json", "list_tasks", {}),
        ("tasks.json", "create_task", {"description": "x"}),
        ("tasks.json", "get_agenda", {}),
        ("tasks.json", "undo", {"change": 1}),
        ("bin_days.json", "get_bin_types", {}),
        ("a.md", "read_note", {"filename": "a"}),
        ("a.md", "search_notes", {"query": "boiler"}),
        ("a.md", "rename_note", {"filename": "b", "new_name": "d"}),
        ("notes", "list_notes", {}),
    ],
)
def test_denied_or_cloud_only_file_error_reports_file_name_and_hint(
    populated_client, make_client, error_number, expected_hint, file_name, tool_name, arguments
):
    client = make_client()
    with intercept_disk(
        client,
        lambda operation: (
            operation.path.name == file_name and raise_os_error(error_number, operation.path)
        ),
        include_reads=True,
    ):
        text, _ = client.get_result(tool_name, **arguments)
    assert file_name in text and expected_hint in text


def test_tzdata_is_required_only_on_windows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    other_dependencies = [
        dependency for dependency in project["dependencies"] if not dependency.startswith("mcp")
    ]
    assert (
        len(other_dependencies) == 1
        and other_dependencies[0].startswith("tzdata")
        and "win32" in other_dependencies[0]
    )


def test_read_note_returns_full_content_after_short_reads(populated_client, monkeypatch):
    original_read = os.read
    monkeypatch.setattr(
        os, "read", lambda descriptor, size: original_read(descriptor, min(size, 5))
    )
    assert populated_client.call("read_note", filename="a").endswith("boiler [[b]]")
