"""Durability across power loss, verified by the order of write and fsync operations."""

import itertools

import pytest
from faults import intercept_disk, requires_posix

WRITE_CALLS = [
    ("create_task", {"description": "x"}),
    ("set_bin", {"bin_type": "food"}),
    ("create_note", {"filename": "c", "content": "x"}),
    ("edit_note", {"filename": "a", "append": "x"}),
    ("save_note", {"title": "a", "content": "x"}),
    ("rename_note", {"filename": "b", "new_name": "c"}),
    ("delete_note", {"filename": "a"}),
    ("undo", {}),
]


@pytest.fixture(params=WRITE_CALLS, ids=[tool_name for tool_name, _ in WRITE_CALLS])
def operations(client, request):
    """Return the disk operations that one write call performs before it is acknowledged."""
    client.write("notes/a.md", "[[b]]")
    client.call("create_note", filename="b", content="x")
    tool_name, arguments = request.param
    with intercept_disk(client) as operations:
        client.call(tool_name, **arguments)
    # The id counter needs no fsync: tasks.json contains every id that is in use.
    return [operation for operation in operations if "last-task-id" not in operation.path.name]


def list_synced_paths(operations):
    return [operation.path for operation in operations if operation.kind == "fsync"]


def test_every_write_is_fsynced_before_next_replace(operations):
    write_operations = [
        operation for operation in operations if operation.kind in ("write", "ftruncate")
    ]
    assert write_operations
    for operation in write_operations:
        later_operations = itertools.takewhile(
            lambda candidate: candidate.kind != "replace", operations[operations.index(operation) :]
        )
        assert operation.path in list_synced_paths(later_operations), operation


def test_pending_record_is_fsynced_before_any_user_file_operation(operations):
    initial_operations = itertools.takewhile(
        lambda operation: operation.is_internal_state, operations
    )
    assert "pending" in [path.parent.name for path in list_synced_paths(initial_operations)]


@requires_posix
def test_in_place_edit_fsyncs_pending_directory_before_note(client):
    client.write("notes/a.md", "x")
    with intercept_disk(client) as operations:
        client.call("edit_note", filename="a", append="y")
    synced_names = [path.name for path in list_synced_paths(operations)]
    assert synced_names.index("pending") < synced_names.index("a.md")


@requires_posix
def test_directory_entry_change_is_followed_by_parent_directory_fsync(operations):
    for operation in operations:
        creates_file = operation.kind == "open" and operation.allocates_space
        if (
            creates_file or operation.kind in ("replace", "rename", "unlink")
        ) and not operation.is_internal_state:
            assert operation.path.parent in list_synced_paths(
                operations[operations.index(operation) :]
            ), operation
