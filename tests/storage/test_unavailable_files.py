"""An unavailable file or directory causes an error and is never treated as empty."""

import pytest
from faults import requires_posix
from support import run_cli

import server

NOTE_CALLS = [
    ("search_notes", {"query": "boiler"}),
    ("list_notes", {}),
    ("read_notes", {}),
    ("read_note", {"filename": "Boiler"}),
    ("create_note", {"filename": "New", "content": "x"}),
    ("save_note", {"title": "Boiler", "content": "x"}),
    ("edit_note", {"filename": "daily", "append": "x"}),
    ("rename_note", {"filename": "Boiler", "new_name": "Heater"}),
    ("delete_note", {"filename": "Boiler"}),
]
JSON_CALLS = {
    "tasks.json": [("list_tasks", {}), ("create_task", {"description": "x"})],
    "bin_days.json": [("get_upcoming_collections", {}), ("set_bin", {"bin_type": "glass"})],
}
DATA_DIRECTORY_CALLS = [
    *NOTE_CALLS,
    *JSON_CALLS["tasks.json"],
    *JSON_CALLS["bin_days.json"],
    ("undo", {}),
]


def evict_to_icloud(path):
    """Replace `path` with a placeholder file, as iCloud does on older macOS versions."""
    path.rename(path.with_name(f".{path.name}.icloud"))


@pytest.fixture
def populated_client(client):
    client.call("create_task", description="Mow")
    client.call("set_bin", bin_type="food", repeat="every friday")
    return client


@pytest.mark.parametrize("notes_path", ["home/notes", "drive"])
@pytest.mark.parametrize("first_tool_name", ["list_notes", "get_agenda", "create_note"])
def test_note_tools_fail_when_previously_used_notes_directory_is_missing(
    make_client, tmp_path, notes_path, first_tool_name
):
    client = make_client(notes_directory=tmp_path / notes_path)
    if first_tool_name == "create_note":
        client.call(first_tool_name, filename="Boiler", content="boiler")
    else:
        client.write(client.notes / "Boiler.md", "boiler")
        client.call(first_tool_name)
    moved_directory = client.notes.rename(tmp_path / "away")
    for current_client in client, make_client(notes_directory=client.notes):
        for tool_name, arguments in NOTE_CALLS:
            assert str(client.notes) in current_client.expect_error(tool_name, **arguments)
    assert not client.notes.exists()
    moved_directory.rename(client.notes)
    assert "Boiler.md" in client.call("search_notes", query="boiler")


def test_running_server_does_not_recreate_missing_data_directory(client, tmp_path):
    client.call("create_note", filename="Boiler", content="boiler")
    client.path.rename(tmp_path / "away")
    for tool_name, arguments in NOTE_CALLS:
        assert str(client.path) in client.expect_error(tool_name, **arguments)
    assert not client.path.exists()


def test_undo_and_redo_do_not_treat_missing_notes_directory_as_deleted_note(client, tmp_path):
    for note_name in "ab":
        client.call("create_note", filename=note_name, content="x")
    client.call("undo")
    client.notes.rename(tmp_path / "away")
    assert "is missing" in client.expect_error("undo") and "is missing" in client.expect_error(
        "undo", redo=True
    )
    assert not client.notes.exists()


@pytest.mark.parametrize("tool_name", ["get_agenda", "list_tasks"])
def test_task_listing_reports_missing_notes_directory(client, tmp_path, tool_name):
    client.write("notes/a.md", "- [ ] Pay 📅 2027-01-04")
    assert "Pay" in client.call(tool_name)
    client.notes.rename(tmp_path / "away")
    assert str(client.notes) in client.get_result(tool_name)[0]


def test_new_data_and_notes_directories_are_treated_as_empty(make_client, tmp_path):
    client = make_client(notes_directory=tmp_path / "vault")
    assert client.call("list_notes").startswith("0 notes")
    assert client.call("list_tasks") == "Tasks: none."
    client.call("create_note", filename="a", content="x")
    client.call("undo")
    assert client.call("list_notes").startswith("0 notes")


UNRESOLVABLE_PATHS = [
    "drive/Vault",
    "%OneDrive%",
    "$VAULT",
    "${VAULT}",
    "%OneDrive%/Notes",
    "$env:Sync",
]


@pytest.mark.parametrize("directory", UNRESOLVABLE_PATHS)
def test_unresolvable_notes_directory_error_reports_setting(make_client, tmp_path, directory):
    client = make_client(notes_directory=tmp_path / directory)
    for tool_name, arguments in NOTE_CALLS:
        assert "HOUSEHOLD_NOTES" in client.expect_error(tool_name, **arguments)
    assert {path.name for path in tmp_path.iterdir()} <= {"home"}


@pytest.mark.parametrize("directory", UNRESOLVABLE_PATHS)
def test_unresolvable_data_directory_error_reports_setting(make_client, tmp_path, directory):
    client = make_client(directory)
    for tool_name, arguments in [
        *DATA_DIRECTORY_CALLS,
        ("get_agenda", {}),
        ("export_calendar", {}),
    ]:
        assert "HOUSEHOLD_HOME" in client.expect_error(tool_name, **arguments)
    assert not list(tmp_path.iterdir())


def test_path_variable_is_expanded_if_set_and_reported_if_unset(tmp_path):
    arguments = "create_note", "filename=a", "content=x"
    environment = {"HOUSEHOLD_NOTES": str(tmp_path / "$VAULT")}
    unset_result = run_cli(tmp_path, *arguments, **environment)
    assert unset_result.returncode and "$VAULT" in unset_result.stdout + unset_result.stderr
    assert not (tmp_path / "$VAULT").exists()
    assert run_cli(tmp_path, *arguments, **environment, VAULT="Mine").returncode == 0
    assert (tmp_path / "Mine/a.md").exists()


@pytest.mark.parametrize("file_name", JSON_CALLS)
def test_icloud_placeholder_is_not_treated_as_empty_file(populated_client, file_name):
    evict_to_icloud(populated_client.path / file_name)
    for tool_name, arguments in [*JSON_CALLS[file_name], ("export_calendar", {})]:
        text = populated_client.expect_error(tool_name, **arguments)
        assert file_name in text and "iCloud" in text
    assert file_name in populated_client.get_result("get_agenda")[0]


@pytest.mark.parametrize(
    ("file_name", "tool_name", "arguments"),
    [
        ("tasks.json", "create_task", {"description": "Mow"}),
        ("notes/a.md", "create_note", {"filename": "a", "content": "x"}),
    ],
)
def test_undo_fails_when_file_is_evicted_to_icloud(client, file_name, tool_name, arguments):
    client.call(tool_name, **arguments)
    evict_to_icloud(client.path / file_name)
    assert "iCloud" in client.expect_error("undo")


def test_search_does_not_skip_downloaded_note_with_stale_placeholder(client):
    evict_to_icloud(client.write("notes/Back.md", "boiler"))
    client.write("notes/Back.md", "boiler")
    text = client.call("search_notes", query="boiler")
    assert "Back.md" in text and "Skipped" not in text


def test_evicted_note_is_reported_as_skipped_and_cannot_be_overwritten(client):
    client.write("notes/Here.md", "boiler")
    evict_to_icloud(client.write("notes/Sub/Away.md", "boiler [[Here]]"))
    for tool_name, arguments in [
        ("search_notes", {"query": "boiler"}),
        ("list_notes", {}),
        ("read_notes", {}),
        ("rename_note", {"filename": "Here", "new_name": "There"}),
    ]:
        assert "Sub/Away.md" in client.call(tool_name, **arguments).partition("Skipped")[2]
    client.expect_error("create_note", filename="Sub/Away", content="x")
    client.expect_error("save_note", title="Sub/Away", content="x")
    assert "download" in client.expect_error("read_note", filename="Sub/Away").lower()


@pytest.mark.parametrize("file_name", JSON_CALLS)
@pytest.mark.parametrize(
    "conflict_suffix",
    [
        " (Sam's conflicted copy 2027-01-03)",
        " (In Konflikt stehende Kopie von Sam 2027-01-03)",
        ".sync-conflict-20270103-101500-ABCDEFG",
        " 2",
        " (1)",
        "-DESKTOP-4F7K2",
        "-Sam’s MacBook Air",
    ],
)
def test_conflicted_copy_is_reported_only_by_tools_that_use_original_file(
    populated_client, file_name, conflict_suffix
):
    copy_name = file_name.replace(".json", f"{conflict_suffix}.json")
    for tool_name, arguments in [*JSON_CALLS[file_name], ("get_agenda", {})]:
        populated_client.write(copy_name, populated_client.read(file_name))
        assert copy_name in populated_client.call(tool_name, **arguments)
    assert copy_name not in populated_client.call("list_notes")


@pytest.mark.parametrize("file_name", ["tasks-old.json", "tasks.backup.json", "tasks 2.txt"])
def test_manual_backup_is_not_reported_as_conflicted_copy(populated_client, file_name):
    populated_client.write(file_name, "[]")
    assert file_name not in populated_client.call("list_tasks")


@requires_posix
@pytest.mark.parametrize("file_name", JSON_CALLS)
def test_dangling_symlink_is_not_treated_as_empty_file(client, tmp_path, file_name):
    client.path.mkdir()
    (client.path / file_name).symlink_to(tmp_path / file_name)
    for tool_name, arguments in JSON_CALLS[file_name]:
        assert file_name in client.expect_error(tool_name, **arguments)


@pytest.mark.parametrize("file_name", ["tasks 2026.json", "tasks-Work.json"])
def test_similarly_named_file_does_not_block_first_create_task(client, file_name):
    client.write(file_name, [])
    assert client.call("create_task", description="Mow").startswith("Added #1 ")


def test_concurrent_marker_lookup_does_not_change_new_state_directory_path(client, monkeypatch):
    state = client.context.get_service(server.PrivateState)
    monkeypatch.setattr(server, "sync_directory", lambda _: state.find_marker())
    client.write("notes/Boiler.md", "boiler")
    client.call("read_note", filename="Boiler")
    assert list(state.state_directory.iterdir()) == [client.state_directory]
    assert not client.state_directory.name.endswith("-")
