"""A change is atomic, regardless of the disk operation at which it is interrupted."""

import errno
import sys

import pytest
from faults import (
    intercept_disk,
    iterate_fault_points,
    make_copy_on_write_disk_full_hook,
    make_crash_before_hook,
    make_crash_hook,
    make_disk_full_hook,
    make_transient_error_hook,
    raise_os_error,
    simulate_restart,
)
from support import ROOT, run_cli

import server

NOTES = {
    "Attic.md": "See [[Boiler]] first.\n",
    "Boiler.md": "# Boiler\nServiced at 10:30, see [[Boiler#Flue]].\nOld line.\nLast line.\n",
    "Rooms/Cellar.md": "The [[Boiler]] is here, and so is the meter.\n",
}
RENAME_CALL = "rename_note", {"filename": "Boiler", "new_name": "Heating/Gas boiler"}
WRITE_CALLS = {
    "task": ("create_task", {"description": "Sweep"}),
    "create": ("create_note", {"filename": "New/Deep/Note", "content": "Some words"}),
    "append": ("edit_note", {"filename": "Boiler", "append": "A new line"}),
    "shorten": ("edit_note", {"filename": "Boiler", "find": "Serviced at ", "replace": ""}),
    "save": ("save_note", {"title": "Boiler", "content": "Something else"}),
    "delete": ("delete_note", {"filename": "Boiler"}),
    "rename": RENAME_CALL,
}
RECORD_FILE_NAME = "00000002.json"


@pytest.fixture
def vault_client(client):
    for relative_path, text in NOTES.items():
        client.write(f"notes/{relative_path}", text)
    client.call("create_task", description="Mow")
    client.call("read_note", filename="Attic")
    return client


def interrupt_call(client, hook, tool_name, arguments):
    with intercept_disk(client, hook, partial_writes=True):
        client.get_result(tool_name, **arguments)
    simulate_restart(client)


def list_note_directories(client):
    return sorted(path for path in client.notes.rglob("*") if path.is_dir())


@pytest.mark.parametrize("call_name", WRITE_CALLS)
def test_crash_at_any_operation_leaves_change_applied_or_reverted_after_read(
    vault_client, call_name
):
    initial_files = vault_client.read_files()
    for operation, expected_files in iterate_fault_points(
        vault_client, *WRITE_CALLS[call_name], partial_writes=True
    ):
        interrupt_call(
            vault_client, make_crash_hook(operation.sequence_number), *WRITE_CALLS[call_name]
        )
        vault_client.call("get_bin_types")
        assert vault_client.read_files() in (initial_files, expected_files), operation
        assert "interrupted" not in vault_client.call("get_bin_types"), operation
        if vault_client.read_files() == expected_files:
            vault_client.call("undo")
        assert vault_client.read_files() == initial_files, operation
        assert "Mow" in vault_client.call("undo"), operation


@pytest.mark.parametrize("redo", [False, True])
def test_crash_during_undo_or_redo_is_atomic_and_reversible(vault_client, redo):
    vault_client.call(RENAME_CALL[0], **RENAME_CALL[1])
    if redo:
        vault_client.call("undo")
    initial_files = vault_client.read_files()
    for operation, expected_files in iterate_fault_points(
        vault_client, "undo", {"redo": redo}, partial_writes=True
    ):
        interrupt_call(
            vault_client, make_crash_hook(operation.sequence_number), "undo", {"redo": redo}
        )
        vault_client.call("get_bin_types")
        assert vault_client.read_files() in (initial_files, expected_files), operation
        if vault_client.read_files() == expected_files:
            vault_client.call("undo", redo=not redo)
        assert vault_client.read_files() == initial_files, operation


def test_crash_at_any_operation_of_recovery_is_recoverable(vault_client):
    interrupt_call(vault_client, make_crash_before_hook("write", "Boiler.md", 4), *RENAME_CALL)
    for operation, expected_files in iterate_fault_points(
        vault_client, "get_bin_types", {}, partial_writes=True
    ):
        interrupt_call(
            vault_client, make_crash_hook(operation.sequence_number), "get_bin_types", {}
        )
        vault_client.call("get_bin_types")
        assert vault_client.read_files() == expected_files, operation


@pytest.mark.parametrize("make_fault_hook", [make_disk_full_hook, make_transient_error_hook])
@pytest.mark.parametrize("call_name", ["task", "create", "append", "save", "rename"])
def test_io_error_at_any_operation_returns_error_and_leaves_no_partial_state(
    vault_client, call_name, make_fault_hook
):
    tool_name, arguments = WRITE_CALLS[call_name]
    initial_files, directories = vault_client.read_files(), list_note_directories(vault_client)
    for operation, expected_files in iterate_fault_points(
        vault_client, tool_name, arguments, partial_writes=True
    ):
        with intercept_disk(
            vault_client, make_fault_hook(operation.sequence_number), partial_writes=True
        ):
            text, is_error = vault_client.get_result(tool_name, **arguments)
        assert vault_client.read_files() == (initial_files if is_error else expected_files), (
            operation,
            text,
        )
        if is_error:
            assert "Nothing was changed" in text and str(vault_client.path.parent.parent) in text, (
                operation
            )
            assert "Mow" in vault_client.call("undo"), operation
            assert list_note_directories(vault_client) == directories and not list(
                vault_client.path.glob(".*.tmp")
            ), operation


def test_failed_rollback_on_full_disk_is_not_reported_as_unchanged(vault_client):
    tool_name, arguments = RENAME_CALL
    initial_files, failed_rollback_count = vault_client.read_files(), 0
    for operation, expected_files in iterate_fault_points(
        vault_client, tool_name, arguments, partial_writes=True
    ):
        with intercept_disk(
            vault_client,
            make_copy_on_write_disk_full_hook(operation.sequence_number),
            partial_writes=True,
        ):
            text, is_error = vault_client.get_result(tool_name, **arguments)
        if is_error and vault_client.read_files() != initial_files:
            assert "Nothing was changed" not in text and "No space" in text, operation
            failed_rollback_count += 1
        vault_client.call("get_bin_types")
        assert vault_client.read_files() in (initial_files, expected_files), operation
    assert failed_rollback_count


def test_recovery_reverts_change_on_full_disk(vault_client):
    initial_files = vault_client.read_files()
    interrupt_call(vault_client, make_crash_before_hook("open", "Cellar.md"), *RENAME_CALL)
    with intercept_disk(vault_client, make_disk_full_hook(0)):
        assert "reverted" in vault_client.call("get_bin_types")
    assert vault_client.read_files() == initial_files


def test_cli_read_reverts_rename_interrupted_by_process_exit(vault_client):
    script = f"""if True:
        import os, sys
        sys.path.insert(0, {str(ROOT)!r})
        import server
        os.rename = lambda *_: os._exit(9)
        server.main()"""
    arguments = "rename_note", "filename=Boiler", "new_name=Gas"
    assert (
        run_cli(
            vault_client.path,
            *arguments,
            command=[sys.executable, "-c", script],
            **vault_client.environment,
        ).returncode
        == 9
    )
    response = run_cli(
        vault_client.path, "read_note", "filename=Attic", **vault_client.environment
    ).stdout
    assert "[[Boiler]]" in response and "was reverted" in response
    assert vault_client.read("notes/Boiler.md") == NOTES["Boiler.md"]


def test_write_by_already_running_server_performs_recovery_first(vault_client, make_client):
    other_client = make_client()
    other_client.call("list_notes")
    interrupt_call(vault_client, make_crash_before_hook("open", "Cellar.md"), *RENAME_CALL)
    other_client.call("edit_note", filename="Cellar", append="Damp")
    assert vault_client.read("notes/Attic.md") == NOTES["Attic.md"]
    assert vault_client.read("notes/Rooms/Cellar.md") == NOTES["Rooms/Cellar.md"] + "Damp\n"


def test_write_recovers_change_interrupted_while_waiting_for_lock(vault_client):
    interrupt_call(vault_client, make_crash_before_hook("open", "Cellar.md"), *RENAME_CALL)
    record_path = vault_client.state_directory / "pending" / RECORD_FILE_NAME
    record_bytes = record_path.read_bytes()
    record_path.unlink()

    def restore_pending_record(operation):
        if operation.path.name == "lock":
            record_path.write_bytes(record_bytes)

    with intercept_disk(vault_client, restore_pending_record):
        vault_client.call("edit_note", filename="Cellar", append="Damp")
    assert vault_client.read("notes/Attic.md") == NOTES["Attic.md"]
    assert vault_client.read("notes/Rooms/Cellar.md") == NOTES["Rooms/Cellar.md"] + "Damp\n"


def test_recovery_removes_trailing_null_bytes_after_power_loss(vault_client):
    interrupt_call(
        vault_client, make_crash_before_hook("write", "Boiler.md"), *WRITE_CALLS["append"]
    )
    vault_client.write("notes/Boiler.md", NOTES["Boiler.md"] + "\0" * 6)
    vault_client.call("get_bin_types")
    assert vault_client.read("notes/Boiler.md") == NOTES["Boiler.md"]


def test_recovery_is_deferred_while_notes_directory_is_unavailable(vault_client):
    interrupt_call(vault_client, make_crash_before_hook("open", "Cellar.md"), *RENAME_CALL)
    moved_directory = vault_client.notes.rename(vault_client.path / "away")
    vault_client.call("create_task", description="Meanwhile")
    assert not vault_client.notes.exists()
    moved_directory.rename(vault_client.notes)
    assert "[[Boiler]]" in vault_client.call("read_note", filename="Attic")
    assert "Meanwhile" in vault_client.call("undo")


@pytest.mark.parametrize("edited_file_name", ["Attic.md", "Boiler.md", "Cellar.md"])
def test_external_edit_after_rename_crash_is_preserved_without_dangling_links(
    vault_client, edited_file_name
):
    for operation, _ in iterate_fault_points(vault_client, *RENAME_CALL):
        with intercept_disk(vault_client, make_crash_hook(operation.sequence_number)):
            vault_client.get_result(RENAME_CALL[0], **RENAME_CALL[1])
        simulate_restart(vault_client)
        [path] = [*vault_client.notes.rglob(edited_file_name)] or vault_client.notes.rglob(
            "Gas boiler.md"
        )
        path.write_bytes(edited_content := path.read_bytes() + b"Typed since.\n")
        vault_client.call("get_bin_types")
        contents_by_name = {
            note_path.stem: note_path.read_bytes()
            for note_path in vault_client.notes.rglob("*.md")
            if ".trash" not in note_path.parts
        }
        assert edited_content in contents_by_name.values(), operation
        [target_name] = contents_by_name.keys() & {"Boiler", "Gas boiler"}
        other_contents = [text for text in contents_by_name.values() if text != edited_content]
        assert all(target_name.encode() in text.partition(b"[[")[2] for text in other_contents), (
            operation,
            contents_by_name,
        )


@pytest.mark.parametrize(
    ("edit_arguments", "external_replacement"),
    [
        ({"find": "Old line.\nLast line.\n", "replace": ""}, ("Last line.\n", "")),
        ({"find": "10:30", "replace": "11:45"}, ("10:30", "10:45")),
        ({"find": "10:30", "replace": "11:45"}, ("10:30", "12:00")),
        ({"find": "10:30", "replace": "11:45"}, ("# Boiler", "# Heater")),
    ],
    ids=["partial deletion", "partial replacement", "different replacement", "different line"],
)
def test_recovery_preserves_external_edit_similar_to_interrupted_edit(
    vault_client, edit_arguments, external_replacement
):
    interrupt_call(
        vault_client,
        make_crash_before_hook("open", "Boiler.md"),
        "edit_note",
        {"filename": "Boiler"} | edit_arguments,
    )
    vault_client.write("notes/Boiler.md", text := NOTES["Boiler.md"].replace(*external_replacement))
    response = vault_client.call("get_bin_types")
    assert vault_client.read("notes/Boiler.md") == text
    assert "Boiler.md" in response


def test_unapplied_change_is_not_reported_as_finished(vault_client):
    interrupt_call(
        vault_client, make_crash_before_hook("replace", "tasks.json"), *WRITE_CALLS["task"]
    )
    vault_client.write("tasks.json", [{"id": 1, "description": "By hand"}])
    response = vault_client.call("list_tasks")
    assert "By hand" in response and "finished" not in response
    assert "Sweep" not in vault_client.call("undo", preview=True)


def test_rollback_preserves_and_reports_concurrent_edit(vault_client):
    def edit_then_fail(operation):
        if operation.path.name == "Cellar.md":
            vault_client.write("notes/Attic.md", "Mine")
            raise_os_error(errno.EIO, operation.path)

    with intercept_disk(vault_client, edit_then_fail):
        text, is_error = vault_client.get_result(RENAME_CALL[0], **RENAME_CALL[1])
    assert vault_client.read("notes/Attic.md") == "Mine"
    assert is_error and "Attic.md" in text and "Nothing was changed" not in text


def test_partial_append_after_external_append_is_not_reported_as_unchanged(vault_client):
    write_operations = []

    def append_then_raise_disk_full(operation):
        if (operation.kind, operation.path.name) == ("fsync", RECORD_FILE_NAME):
            vault_client.write("notes/Attic.md", NOTES["Attic.md"] + "Theirs\n")
        if (operation.kind, operation.path.name) == ("write", "Attic.md"):
            write_operations.append(operation)
            if len(write_operations) > 1 and operation.allocates_space:
                raise_os_error(errno.ENOSPC, operation.path)

    with intercept_disk(vault_client, append_then_raise_disk_full, partial_writes=True):
        text, is_error = vault_client.get_result("edit_note", filename="Attic", append="A new line")
    is_unchanged = vault_client.read("notes/Attic.md") == NOTES["Attic.md"] + "Theirs\n"
    assert is_error and ("Nothing was changed" in text) == is_unchanged


def test_recovery_reverts_rename_when_unprocessed_note_was_edited(vault_client):
    initial_files = vault_client.read_files()
    interrupt_call(vault_client, make_crash_before_hook("open", "Boiler.md"), *RENAME_CALL)
    vault_client.write("notes/Rooms/Cellar.md", "Still the [[Boiler]]")
    response = vault_client.call("get_bin_types")
    assert (
        "was reverted" in response
        and "Cellar.md, which was edited afterwards" in response
        and ".trash" in response
    )
    assert vault_client.read_files() == initial_files | {
        "notes/Rooms/Cellar.md": b"Still the [[Boiler]]",
        "notes/.trash/Rooms/Cellar.md": initial_files["notes/Rooms/Cellar.md"],
    }


def test_recovery_of_externally_edited_torn_write_loses_no_line(vault_client):
    text = "".join(f"Line {number}\n" for number in range(50_000))
    vault_client.write("notes/Long.md", text)
    edit_arguments = {"filename": "Long", "find": "Line 7\n", "replace": "A much longer line\n"}
    interrupt_call(
        vault_client, make_crash_before_hook("write", "Long.md", 4), "edit_note", edit_arguments
    )
    torn_content = vault_client.read("notes/Long.md")
    assert torn_content != text
    vault_client.write("notes/Long.md", f"Typed since\n{torn_content}")
    assert "was reverted" not in vault_client.call("get_bin_types")
    assert vault_client.read("notes/Long.md").startswith("Typed since")
    assert vault_client.read("notes/.trash/Long.md") == text


def test_temporary_file_left_by_crash_does_not_block_later_write(vault_client):
    interrupt_call(
        vault_client, make_crash_before_hook("replace", "tasks.json"), *WRITE_CALLS["task"]
    )
    assert list(vault_client.path.glob(".*.tmp"))
    vault_client.call("create_task", description="Later")
    assert len(vault_client.read_json("tasks.json")) == 2
    assert not list(vault_client.path.glob(".*.tmp"))


def test_exported_calendar_includes_change_applied_just_before_crash(vault_client, make_client):
    vault_client.call("export_calendar")
    arguments = {"description": "Sweep", "due": "tomorrow"}
    interrupt_call(
        vault_client, make_crash_before_hook("replace", RECORD_FILE_NAME), "create_task", arguments
    )
    restarted_client = make_client()
    assert "Sweep" in restarted_client.call("list_tasks")
    server.shut_down_services(restarted_client.context)
    assert "Sweep" in vault_client.read("household.ics")
