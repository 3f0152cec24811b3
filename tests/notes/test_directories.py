"""Moving a directory with rename_note, and the links that delete_note leaves."""

import json
import os

import pytest
from faults import intercept_disk, make_crash_hook, requires_posix, simulate_restart

import server

FILES = {
    "Index.md": "[[Recipes/Soup]] [[Soup]] [pie](Recipes/Sweet/Pie.md) ![[Recipes/soup.jpg]]\n",
    "Recipes/Soup.md": "[i](../Index.md) ![](soup.jpg) [[Sweet/Pie]] [later](Sweet/Tart.md)\n",
    "Recipes/Sweet/Pie.md": "Pie\n",
    "Recipes/soup.jpg": "\0\xff",
    "Recipes/.DS_Store": "hidden",
    "Recipes 2/Stew.md": "Stew\n",
}
MOVED_FILES = {
    "Index.md": FILES["Index.md"].replace("Recipes/", "Old/Meals/"),
    "Old/Meals/Soup.md": "[i](../../Index.md) ![](soup.jpg) [[Sweet/Pie]] [later](Sweet/Tart.md)\n",
    "Old/Meals/Sweet/Pie.md": "Pie\n",
    "Old/Meals/soup.jpg": "\0\xff",
    "Old/Meals/.DS_Store": "hidden",
    "Recipes 2/Stew.md": "Stew\n",
}
MOVE_ARGUMENTS = {"filename": "Recipes/", "new_name": "Old/Meals/"}


def write_vault(client):
    for path, text in FILES.items():
        client.write(f"notes/{path}", text)
    return client


def read_vault(client):
    files = client.read_files()
    return {path.removeprefix("notes/"): data.decode() for path, data in files.items()}


def list_directories(client):
    directories = (path for path in client.notes.rglob("*") if path.is_dir())
    return sorted(path.relative_to(client.notes).as_posix() for path in directories)


def test_directory_move_rewrites_links_and_is_one_undoable_change(client):
    write_vault(client)
    (client.notes / "Recipes/Empty").mkdir()
    old_directories = list_directories(client)
    response = client.call("rename_note", **MOVE_ARGUMENTS)
    assert response == "Renamed Recipes/ to Old/Meals/; rewrote 4 links in 2 notes."
    new_directories = ["Old", "Old/Meals", "Old/Meals/Empty", "Old/Meals/Sweet", "Recipes 2"]
    assert (read_vault(client), list_directories(client)) == (MOVED_FILES, new_directories)
    client.call("undo")
    assert (read_vault(client), list_directories(client)) == (FILES, old_directories)
    client.call("undo", redo=True)
    assert (read_vault(client), list_directories(client)) == (MOVED_FILES, new_directories)


def test_crash_at_any_step_leaves_directory_wholly_moved_or_unmoved(make_client):
    client = write_vault(make_client("reference"))
    client.call("list_tasks")
    with intercept_disk(client, partial_writes=True) as operations:
        client.call("rename_note", **MOVE_ARGUMENTS)
    outcomes = set()
    for operation in operations:
        client = write_vault(make_client(f"crash{operation.sequence_number}"))
        client.call("list_tasks")
        with intercept_disk(
            client, make_crash_hook(operation.sequence_number), partial_writes=True
        ):
            client.get_result("rename_note", **MOVE_ARGUMENTS)
        simulate_restart(client)
        client.call("list_tasks")
        assert read_vault(client) in (FILES, MOVED_FILES)
        outcomes.add(read_vault(client) == FILES)
    assert outcomes == {False, True}


def test_attachment_above_file_size_limit_is_moved(client):
    with write_vault(client).write("notes/Recipes/film.mp4", b"").open("wb") as file:
        file.truncate(server.MAX_FILE_BYTES + 1)
    client.call("rename_note", filename="Recipes/", new_name="Meals")
    assert (client.notes / "Meals/film.mp4").stat().st_size == server.MAX_FILE_BYTES + 1


@pytest.mark.parametrize(
    ("filename", "new_name", "expected_error"),
    [
        ("Recipes/", "recipes 2/", "such as Recipes 2/Recipes/"),
        ("Recipes/", "Index.md", "already exists"),
        ("Recipes/", "Index.md/Recipes/", "Nothing was changed"),
        ("Recipes/", "Recipes/Old/", "into itself"),
        ("Recipes/", "../Recipes/", "outside the notes directory"),
        ("Recipes/", ".trash/Recipes/", "hidden directory"),
        ("Recipes/", "C# food/", "Choose another name"),
        ("Recipies/", "Meals/", "There is no directory"),
        ("./", "Meals/", "cannot be moved"),
    ],
)
def test_invalid_directory_move_changes_nothing(client, filename, new_name, expected_error):
    message = write_vault(client).expect_error("rename_note", filename=filename, new_name=new_name)
    assert expected_error in message


@requires_posix
def test_directory_with_symbolic_link_is_not_moved(client):
    (write_vault(client).notes / "Recipes/Home.md").symlink_to("../Index.md")
    assert "symbolic link" in client.expect_error("rename_note", **MOVE_ARGUMENTS)


def test_directory_rename_can_change_only_case(client):
    write_vault(client).call("rename_note", filename="Recipes/Sweet/", new_name="sweet")
    assert "Recipes/sweet" in list_directories(client)
    client.call("undo")
    assert read_vault(client) == FILES


def test_directory_move_preserves_destination_of_ambiguous_name(client):
    for path in "A/Soup.md", "Meals/Soup.md":
        client.write(f"notes/{path}", "")
    client.write("notes/Index.md", "[[Soup]]")
    client.call("rename_note", filename="A/", new_name="Archived")
    assert client.read("notes/Index.md") == "[[Archived/Soup]]"


def test_directory_move_updates_settings_and_canvas(client):
    client.write("notes/Log/Template.md", "")
    client.write("notes/.obsidian/daily-notes.json", {"folder": "Log", "template": "Log/Template"})
    client.write("notes/Map.canvas", {"nodes": [{"file": "Log/Template.md"}]})
    client.call("rename_note", filename="Log/", new_name="Diary/")
    assert "Created Diary/2027-01-04.md" in client.call("edit_note", filename="daily", append="a")
    assert json.loads(client.read("notes/Map.canvas"))["nodes"] == [{"file": "Diary/Template.md"}]


def test_directory_move_preserves_exclusion_mtimes_and_directory_references(client):
    client.write("notes/.obsidian/app.json", {"userIgnoreFilters": ["/x/", "Private/", "Other/"]})
    client.write("notes/Private/List.md", "- [ ] Secret 📅 2027-01-04\n[here](./)")
    os.utime(client.write("notes/Private/Old.md", ""), (1e9, 1e9))
    client.write("notes/Index.md", "[all](Private/)")
    client.write("notes/All.base", 'filters: file.inFolder("Private")')
    client.call("rename_note", filename="Private/", new_name="Old/Mine/")
    assert "Secret" not in client.call("get_agenda")
    assert (client.notes / "Old/Mine/Old.md").stat().st_mtime == 1e9
    assert client.read("notes/Old/Mine/List.md").endswith("[here](./)")
    assert client.read("notes/Index.md") == "[all](Old/Mine/)"
    assert client.read("notes/All.base") == 'filters: file.inFolder("Old/Mine")'


def test_undo_fails_if_moved_attachment_was_deleted_or_replaced(client):
    write_vault(client).call("rename_note", **MOVE_ARGUMENTS)
    client.write("notes/Recipes/soup.jpg", "new")
    assert "a new file exists" in client.expect_error("undo")
    for path in "Recipes/soup.jpg", "Old/Meals/soup.jpg":
        (client.notes / path).unlink()
    assert "moved or deleted" in client.expect_error("undo")


def test_delete_note_names_notes_that_still_link_to_it(client):
    write_vault(client).write("notes/Code.md", "`[[Pie]]` and Pie")
    response = client.call("delete_note", filename="Pie")
    assert response.endswith("These still link to it: Index.md, Recipes/Soup.md")
    assert "link" not in client.call("delete_note", filename="Stew")


def test_save_note_with_empty_content_clears_note(client):
    client.write("notes/Shopping.md", "- [x] milk\n")
    client.call("save_note", title="Shopping", content="")
    assert read_vault(client) == {"Shopping.md": "", ".trash/Shopping.md": "- [x] milk\n"}
