"""Undo, redo and the stored change history."""

import errno
import json
import os
import re
import shutil
import stat

import pytest
from faults import intercept_disk, raise_os_error, requires_posix

import server


def test_undo_reverts_in_reverse_order_across_tool_groups_and_restarts(make_client):
    client = make_client()
    client.call("create_task", description="Mow")
    client.call("set_bin", bin_type="food")
    client.call("save_note", title="a", content="b")
    assert [make_client().call("undo") for _ in range(4)] == [
        "Undid change 3: Created a.md",
        "Undid change 2: Set bin food",
        "Undid change 1: Added #1 [ ] Mow (medium)",
        "Nothing to undo.",
    ]
    assert client.read_files() == {}


def test_preview_lists_changes_and_undo_by_number_succeeds_once(client):
    for note_name in "ab":
        client.call("create_note", filename=note_name, content="x")
    assert client.call("undo", preview=True).splitlines()[1:] == [
        "2 Mon 2027-01-04 09:00 Created b.md",
        "1 Mon 2027-01-04 09:00 Created a.md",
    ]
    client.call("undo", change=1)
    assert list(client.read_files()) == ["notes/b.md"]
    assert "no change 1" in client.expect_error("undo", change=1)


def test_undo_is_rejected_when_any_affected_file_was_modified(client):
    for note_name in "abc":
        client.write(f"notes/{note_name}.md", "[[a]]")
    client.call("rename_note", filename="a", new_name="z")
    client.write("notes/b.md", "[[y]]")
    assert "b.md has been changed since" in client.expect_error("undo")
    client.write("notes/b.md", "[[z]]")
    client.write("notes/a.md", "new")
    assert re.search(r"a new file exists at .*a\.md", client.expect_error("undo"))


def test_undo_rename_is_rejected_on_case_insensitive_name_collision(client):
    client.write("notes/boiler.md", "old")
    client.call("rename_note", filename="boiler", new_name="heater")
    client.write("notes/Boiler.md", "new")
    assert re.search(r"a new file exists at .*Boiler\.md", client.expect_error("undo"))


def test_undo_finishes_partially_reverted_change(client):
    for note_name in "abc":
        client.write(f"notes/{note_name}.md", "[[a]]")
    initial_files = client.read_files()
    client.call("rename_note", filename="a", new_name="z")
    client.write("notes/b.md", "[[a]]")
    (client.notes / "z.md").rename(client.notes / "a.md")
    client.call("undo")
    assert client.read_files() == initial_files


def test_undo_rejects_change_outside_enabled_tool_groups_or_notes_directory(make_client, tmp_path):
    make_client().call("create_note", filename="a", content="x")
    assert "disables" in make_client(tool_groups=frozenset(["tasks"])).expect_error("undo")
    assert "outside this server's directory" in make_client(
        notes_directory=tmp_path / "other"
    ).expect_error("undo")


@requires_posix
def test_state_directory_has_mode_700(client):
    client.call("create_task", description="x")
    assert stat.S_IMODE(client.state_directory.stat().st_mode) == 0o700


def test_history_is_bounded_and_can_be_deleted(client):
    for index in range(server.MAX_UNDO_CHANGES + 5):
        client.call("create_task", description=str(index))
    state_directory = client.state_directory
    assert len(list((state_directory / "undo").iterdir())) == server.MAX_UNDO_CHANGES
    client.call("update_task", taskId=205, status="deleted")
    shutil.rmtree(state_directory)
    assert "#206" in client.call("create_task", description="x")
    (client.path / ".state/lock").write_text("damage" * 100)
    assert "#207" in client.call("create_task", description="x")


@requires_posix
def test_write_preserves_permissions_and_follows_symlink(client):
    target_path = client.write("synced/tasks.json", "[]")
    target_path.chmod(0o640)
    (client.path / "tasks.json").symlink_to(target_path)
    client.call("create_task", description="a")
    assert (client.path / "tasks.json").is_symlink() and stat.S_IMODE(
        target_path.stat().st_mode
    ) == 0o640
    assert len(json.loads(target_path.read_text())) == 1


def test_redo_restores_undone_note_after_restart(make_client):
    client = make_client()
    client.call("create_note", filename="Ideas/Novel", content="Chapter one")
    client.call("undo")
    assert client.read_files() == {} and not (client.notes / "Ideas").exists()
    assert "Ideas/Novel.md" in make_client().call("undo", preview=True).partition("redo")[2]
    assert "Ideas/Novel.md" in make_client().call("undo", redo=True)
    assert client.read_files() == {"notes/Ideas/Novel.md": b"Chapter one"}
    assert make_client().call("undo", redo=True) == "Nothing to redo."


def test_redo_reapplies_most_recently_undone_change_after_later_writes(client):
    for note_name in "abc":
        client.call("create_note", filename=note_name, content=note_name)
    for change_number in 3, 1, 2:
        client.call("undo", change=change_number)
    client.call("create_task", description="Mow")
    assert [client.call("undo", redo=True)[-4:] for _ in range(3)] == ["b.md", "a.md", "c.md"]


def test_redo_preserves_order_after_more_than_nine_undos(client):
    for index in range(12):
        client.call("create_task", description=str(index))
    final_files = client.read_files()
    for redo in [False] * 12 + [True] * 12:
        client.call("undo", redo=redo)
    assert client.read_files() == final_files


def test_redo_does_not_overwrite_note_created_after_undo(client):
    client.call("create_note", filename="a", content="first")
    client.call("undo")
    client.write("notes/a.md", "second")
    assert "a.md" in client.expect_error("undo", redo=True)


def test_undo_after_write_defaults_to_changes_of_same_server(make_client):
    first_client, second_client = make_client(), make_client()
    first_client.call("create_note", filename="Mine", content="x")
    second_client.call("create_note", filename="Theirs", content="x")
    assert "Mine.md" in first_client.call("undo")
    assert "\n2 Mon 2027-01-04 09:00 Created Theirs.md" in first_client.expect_error("undo")
    assert "Theirs.md" in first_client.call("undo", change=2)


def test_redo_after_undo_defaults_to_changes_of_same_server(make_client):
    first_client, second_client = make_client(), make_client()
    for client, note_name in (first_client, "Mine"), (second_client, "Theirs"):
        client.call("create_note", filename=note_name, content="x")
        client.call("undo")
    assert "Mine.md" in first_client.call("undo", redo=True)
    assert "Theirs.md" in first_client.expect_error("undo", redo=True)


def test_undo_rejects_change_number_reused_by_other_server(make_client):
    first_client, second_client = make_client(), make_client()
    first_client.call("create_note", filename="Mine", content="x")
    shutil.rmtree(first_client.state_directory)
    second_client.call("create_note", filename="Theirs", content="x")
    assert "Theirs.md" in first_client.expect_error("undo")


def test_undo_preserves_task_created_by_other_server(make_client):
    first_client, second_client = make_client(), make_client()
    first_client.call("create_task", description="Mine")
    second_client.call("create_task", description="Theirs")
    first_client.get_result("undo")
    assert "Theirs" in first_client.call("list_tasks")


def test_undo_does_not_skip_out_of_scope_latest_change(make_client, tmp_path):
    client = make_client()
    client.call("create_task", description="Older")
    client.call("create_note", filename="Latest", content="x")
    for other_client in (
        make_client(tool_groups=frozenset(["tasks"])),
        make_client(notes_directory=tmp_path / "other"),
    ):
        assert "Cannot undo change 2: it is " in other_client.expect_error("undo")


def test_save_note_copies_every_replaced_version_to_trash(client):
    client.write("notes/Sub/a.md", "first")
    for text in "second", "third":
        client.call("save_note", title="Sub/a", content=text)
    assert {path.read_text() for path in client.notes.glob(".trash/**/*.md")} == {"first", "second"}


def test_undo_save_note_succeeds_after_trash_is_deleted(client):
    client.write("notes/a.md", "first")
    client.call("save_note", title="a", content="second")
    shutil.rmtree(client.notes / ".trash")
    client.call("undo")
    assert client.read_files() == {"notes/a.md": b"first"}


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("edit_note", {"filename": "a", "append": "x"}),
        ("save_note", {"title": "a", "content": "x"}),
        ("delete_note", {"filename": "a"}),
        ("rename_note", {"filename": "a", "new_name": "c"}),
        ("complete_task", {"match": "Pay"}),
    ],
)
def test_undo_updates_note_mtime_for_sync_clients(client, tool_name, arguments):
    paths = [
        client.write("notes/a.md", "- [ ] Pay [[a]] 📅 2027-01-04"),
        client.write("notes/b.md", "[[a]]"),
    ]
    client.call(tool_name, **arguments)
    for path in client.notes.rglob("*.md"):
        os.utime(path, (1e9, 1e9))
    client.call("undo")
    assert paths[0].stat().st_mtime > 1e9


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:40],
    "zeros": lambda data: bytes(len(data)),
    "not UTF-8": lambda data: b"\xff" + data,
    "wrong schema": lambda data: b'{"steps": 7}',
    "altered content": lambda data: data.replace(b"old words", b"odd words"),
    "altered timestamp": lambda data: data.replace(b'"time": ', b'"time": 99999'),
    "unencodable character": lambda data: data.replace(b"old words", "old w\ufffdrds".encode()),
}


@pytest.fixture
def record_path(client):
    """Commit three changes, and return the path of the second change's undo record."""
    client.write("notes/b.md", "old words")
    client.call("create_note", filename="a", content="x")
    client.call("edit_note", filename="b", find="old words", replace="new")
    client.call("create_note", filename="c", content="x")
    return client.state_directory / "undo/00000002.json"


@pytest.mark.parametrize("corruption_name", CORRUPTIONS)
def test_corrupt_record_is_reported_and_does_not_block_other_records(
    client, record_path, corruption_name
):
    record_path.write_bytes(CORRUPTIONS[corruption_name](record_path.read_bytes()))
    preview = client.call("undo", preview=True)
    assert "a.md" in preview and "c.md" in preview
    assert "c.md" in client.call("undo")
    text, is_error = client.get_result("undo")
    if is_error:
        assert "damaged" in text and "change 2" in text
    assert client.read("notes/b.md") == ("new" if is_error else "old words")
    assert "a.md" in client.call("undo")


def test_preview_reports_unreadable_record_and_lists_other_records(client, record_path):
    with intercept_disk(
        client,
        lambda operation: operation.path == record_path and raise_os_error(errno.EIO, record_path),
        include_reads=True,
    ):
        preview = client.call("undo", preview=True)
    assert "a.md" in preview and "c.md" in preview and record_path.name in preview


def test_undo_ignores_unrelated_files_in_history_directories(client, record_path):
    for directory in "undo", "pending":
        client.write(f"{client.state_directory}/{directory}/.DS_Store", "x")
        client.write(f"{client.state_directory}/{directory}/00000003 (conflicted copy).json", "x")
    assert [client.call("undo")[:14] for _ in range(2)] == ["Undid change 3", "Undid change 2"]


def test_small_edit_to_large_note_produces_small_undo_record(client):
    client.write("notes/a.md", "x" * 50_000 + " old " + "x" * 50_000)
    client.call("edit_note", filename="a", find="old", replace="newer")
    [record_path] = (client.state_directory / "undo").iterdir()
    assert record_path.stat().st_size < 1000


def test_write_exceeding_max_file_bytes_is_rejected(client, monkeypatch):
    monkeypatch.setattr(server, "MAX_FILE_BYTES", 1000)
    assert "limit" in client.expect_error("create_task", description="x" * 1000)
