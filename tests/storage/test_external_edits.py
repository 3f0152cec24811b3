"""Concurrent modification of notes and JSON files by external programs."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults import intercept_disk, iterate_fault_points, make_one_shot_hook, requires_posix

import server

EDIT_CALLS = {
    "append": ("edit_note", {"filename": "Log", "append": "Ours"}),
    "lengthen": ("edit_note", {"filename": "Log", "find": "one", "replace": "Ours, at length"}),
    "same size": ("edit_note", {"filename": "Log", "find": "[[Hub]]", "replace": "Ours..."}),
    "shorten": ("edit_note", {"filename": "Log", "find": "one [[Hub]]", "replace": "Ours"}),
    "save": ("save_note", {"title": "Log", "content": "Ours"}),
    "rewrite link": ("rename_note", {"filename": "Hub", "new_name": "Ours"}),
}
LOG_CONTENT = "Line one [[Hub]]\nLine two\n"


@pytest.fixture
def log_path(client):
    client.write("notes/Hub.md", "hub")
    path = client.write("notes/Log.md", LOG_CONTENT)
    client.call("create_task", description="Mow")
    client.call("read_note", filename="Log")
    return path


def append_text(path, text):
    with open(path, "ab", buffering=0) as file:
        file.write(text.encode())


def is_pending_record_fsync(operation):
    """Return True for the fsync between the server's read of a file and its first write to it."""
    return operation.kind == "fsync" and operation.path.parent.name == "pending"


def inject_before_write(client, action):
    return intercept_disk(client, make_one_shot_hook(is_pending_record_fsync, action))


@pytest.mark.parametrize("edit_name", EDIT_CALLS)
def test_edit_and_undo_preserve_note_inode(client, log_path, edit_name):
    tool_name, arguments = EDIT_CALLS[edit_name]
    os.link(log_path, hard_link := client.path / "twin.md")
    client.call(tool_name, **arguments)
    assert hard_link.samefile(log_path) and b"Ours" in hard_link.read_bytes()
    client.call("undo")
    assert hard_link.samefile(log_path) and hard_link.read_bytes() == LOG_CONTENT.encode()


def test_rename_and_restore_preserve_note_inode(client):
    path = client.write("notes/a.md", "[[a]]")
    os.link(path, hard_link := client.path / "twin.md")
    client.call("rename_note", filename="a", new_name="Sub/b")
    client.call("delete_note", filename="b")
    client.call("undo")
    assert hard_link.samefile(client.notes / "Sub/b.md")


@requires_posix
@pytest.mark.parametrize("edit_name", ["append", "lengthen", "same size", "rewrite link"])
def test_external_append_at_any_operation_of_edit_is_preserved(client, log_path, edit_name):
    tool_name, arguments = EDIT_CALLS[edit_name]
    for operation, expected_files in iterate_fault_points(client, tool_name, arguments):
        with intercept_disk(
            client, make_one_shot_hook(operation.__eq__, lambda: append_text(log_path, "Theirs\n"))
        ):
            client.call(tool_name, **arguments)
        text = client.read("notes/Log.md")
        assert text.count("Theirs\n") == 1, operation
        assert text.replace("Theirs\n", "").encode() == expected_files["notes/Log.md"], operation


@pytest.mark.parametrize("edit_name", ["shorten", "save"])
def test_external_append_before_note_truncation_is_preserved(client, log_path, edit_name):
    tool_name, arguments = EDIT_CALLS[edit_name]
    with inject_before_write(client, lambda: append_text(log_path, "Theirs\n")):
        client.call(tool_name, **arguments)
    assert any(b"Theirs\n" in data for data in client.read_files().values())
    assert "Ours" in client.read("notes/Log.md") and "one" not in client.read("notes/Log.md")


@requires_posix
def test_external_atomic_replace_at_any_operation_is_preserved(client, log_path):
    tool_name, arguments = EDIT_CALLS["append"]

    def replace_note():
        os.replace(client.write("notes/.swap", "Rewritten\n"), log_path)

    for operation, _ in iterate_fault_points(client, tool_name, arguments):
        with intercept_disk(
            client, make_one_shot_hook(operation.__eq__, replace_note)
        ) as operations:
            client.call(tool_name, **arguments)
        write_operations = [
            candidate
            for candidate in operations
            if candidate.kind == "write" and candidate.path == log_path
        ]
        expected = (
            "Rewritten\nOurs\n"
            if operation.sequence_number <= write_operations[-1].sequence_number
            else "Rewritten\n"
        )
        assert client.read("notes/Log.md") == expected, operation


@pytest.mark.parametrize(
    ("initial_content", "external_content", "expected"),
    [
        ("- eggs\n", "- hams\n", "- hams\n- milk\n"),
        ("- eggs\n- ham\n", "- eggs\n", "- eggs\n- milk\n"),
        ("- eggs", "- eggs, six", "- eggs, six\n- milk"),
        ("- eggs", "- eggs\n- mi", "- eggs\n- mi\n- milk"),
    ],
    ids=["same size", "shorter", "last line extended", "line with same prefix"],
)
def test_external_write_between_read_and_write_is_preserved_and_edit_is_retried(
    client, initial_content, external_content, expected
):
    client.write("notes/List.md", initial_content)
    with inject_before_write(client, lambda: client.write("notes/List.md", external_content)):
        client.call("edit_note", filename="List", append="- milk")
    assert client.read("notes/List.md").rstrip() == expected.rstrip()
    client.call("undo")
    assert client.read("notes/List.md") == external_content


def test_identical_concurrent_appends_from_two_data_directories_are_both_stored(
    client, make_client
):
    other_client = make_client("other", notes_directory=client.notes)
    client.write("notes/Cat.md", "# Meals")
    with inject_before_write(
        client, lambda: other_client.call("edit_note", filename="Cat", append="Fed")
    ):
        client.call("edit_note", filename="Cat", append="Fed")
    assert client.read("notes/Cat.md").count("Fed") == 2


def test_task_added_externally_during_write_is_preserved(client):
    client.write("tasks.json", [])
    with inject_before_write(
        client, lambda: client.write("tasks.json", [{"id": 1, "description": "By hand"}])
    ):
        assert "#2" in client.call("create_task", description="Ours")
    assert [task["description"] for task in client.read_json("tasks.json")] == ["By hand", "Ours"]
    assert client.call("undo", preview=True).count("Ours") == 1


def test_repeated_write_conflict_fails_and_preserves_last_external_write(client, monkeypatch):
    monkeypatch.setattr(server, "MAX_WRITE_ATTEMPTS", 3)
    client.write("notes/a.md", "start")
    external_writes = []

    def write_externally(operation):
        if is_pending_record_fsync(operation):
            external_writes.append(f"save {len(external_writes)}")
            client.write("notes/a.md", external_writes[-1])

    with intercept_disk(client, write_externally):
        text, is_error = client.get_result("edit_note", filename="a", append="Ours")
    assert is_error and "a.md" in text and "another program" in text
    assert (
        client.read("notes/a.md") == external_writes[-1]
        and client.call("undo") == "Nothing to undo."
    )


@pytest.mark.parametrize("external_content", ["Theirs", "", "Ours"])
@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("create_note", {"filename": "New", "content": "Ours, in full"}),
        ("rename_note", {"filename": "Hub", "new_name": "New"}),
    ],
)
def test_concurrently_created_note_is_not_overwritten(
    client, log_path, tool_name, arguments, external_content
):
    initial_files = client.read_files()
    with inject_before_write(client, lambda: client.write("notes/New.md", external_content)):
        text, is_error = client.get_result(tool_name, **arguments)
    assert is_error and "New.md" in text
    assert client.read_files() == initial_files | {"notes/New.md": external_content.encode()}


def test_edit_note_does_not_recreate_concurrently_deleted_note(client, log_path):
    with inject_before_write(client, log_path.unlink):
        text, is_error = client.get_result("edit_note", filename="Log", find="one", replace="1")
    assert is_error and "no note" in text and not log_path.exists()


def test_undo_create_note_preserves_concurrently_modified_note(client):
    client.call("create_note", filename="a", content="Ours")
    with inject_before_write(client, lambda: client.write("notes/a.md", "Theirs")):
        _, is_error = client.get_result("undo")
    assert is_error and client.read("notes/a.md") == "Theirs"


def test_undo_delete_note_restores_concurrently_written_content(client, log_path):
    with inject_before_write(client, lambda: client.write("notes/Log.md", "Theirs")):
        client.call("delete_note", filename="Log")
    client.call("undo")
    assert client.read("notes/Log.md") == "Theirs"


def test_300_appends_with_concurrent_external_appender_lose_at_most_one_line(client):
    path = client.write("notes/Log.md", "start\n")
    stop_event, lines = threading.Event(), ["start"]

    def append_until_stopped():
        for index in itertools.count():
            append_text(path, f"theirs-{index}\n")
            lines.append(f"theirs-{index}")
            if stop_event.wait(0.01):
                return

    with ThreadPoolExecutor() as pool:
        appender_future = pool.submit(append_until_stopped)
        try:
            for index in range(300):
                client.call("edit_note", filename="Log", append=f"ours-{index}")
                lines.append(f"ours-{index}")
        finally:
            stop_event.set()
        appender_future.result()
    stored_tokens = client.read("notes/Log.md").split()
    assert len(set(lines) - set(stored_tokens)) <= 1 and len(stored_tokens) == len(
        set(stored_tokens)
    )


@pytest.mark.parametrize("section", ["", "First"])
def test_two_data_directories_sharing_notes_directory_lose_no_append(
    make_client, tmp_path, section
):
    clients = [
        make_client(directory_name, notes_directory=tmp_path / "vault")
        for directory_name in ("one", "two")
    ]
    clients[0].call("create_note", filename="Log", content="# First\n\n# Last\n")

    def append_lines(client):
        """Append 60 lines through `client`, and return those that were acknowledged."""
        lines = [f"{client.path.name}-{index}" for index in range(60)]
        return [
            line
            for line in lines
            if not client.get_result("edit_note", filename="Log", append=line, section=section)[1]
        ]

    with ThreadPoolExecutor() as pool:
        acknowledged_lines = [*lines for lines in pool.map(append_lines, clients)]
    stored_tokens = (tmp_path / "vault/Log.md").read_text().split()
    assert len(acknowledged_lines) > 100
    assert sorted(stored_tokens) == sorted(["#", "First", "#", "Last", *acknowledged_lines])


def test_in_progress_note_write_blocks_server_with_other_data_directory(
    client, log_path, make_client, monkeypatch
):
    other_client = make_client("other", notes_directory=client.notes)
    monkeypatch.setattr(server, "LOCK_TIMEOUT", 0.01)
    responses = []

    def edit_from_other_client():
        responses.append(
            other_client.get_result("edit_note", filename="Log", find="two", replace="2")
        )

    with intercept_disk(
        client,
        make_one_shot_hook(
            lambda operation: operation.kind == "write" and not operation.is_internal_state,
            edit_from_other_client,
        ),
    ):
        client.call("edit_note", filename="Log", find="one", replace="1")
    [(text, is_error)] = responses
    assert is_error and "another server" in text
    assert client.read("notes/Log.md") == LOG_CONTENT.replace("one", "1")


@pytest.mark.parametrize(
    "initial_content", ["Café\n", "£5 – that’s all\n", "Schöne Grüße, „Gruß“\n"]
)
@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("edit_note", {"filename": "Old", "append": "é"}),
        ("edit_note", {"filename": "Old", "properties": ["by: Zoë"]}),
        ("rename_note", {"filename": "Hub", "new_name": "Hôtel"}),
    ],
    ids=["append", "property", "link"],
)
def test_non_ascii_edit_does_not_mix_encodings_in_windows_1252_note(
    client, initial_content, tool_name, arguments
):
    client.write("notes/Hub.md", "hub")
    path = client.write("notes/Old.md", f"[[Hub]] {initial_content}".encode("cp1252"))
    text, is_error = client.get_result(tool_name, **arguments)
    assert "Ã" not in path.read_bytes().decode("cp1252")
    assert not is_error or ("Old.md" in text and "UTF-8" in text)


def test_ascii_append_to_windows_1252_note_succeeds(client):
    path = client.write("notes/Old.md", "Café\n".encode("cp1252"))
    client.call("edit_note", filename="Old", append="Tea")
    assert path.read_bytes().decode("cp1252") == "Café\nTea\n"
