"""Resolution of note names to existing files, and path selection for new notes."""

import pytest

APP_SETTINGS_PATH = "notes/.obsidian/app.json"
BOILER_NOTE = (
    "---\naliases:\n  - Combi\n  - Worcester, the\n---\n# A\n## Parts\none\n# B\n## Parts\ntwo\n"
)


@pytest.mark.parametrize(
    "note_name",
    [
        "[[Boiler]]",
        "[[Boiler|the boiler]]",
        "[[Boiler\\|the boiler]]",
        "![[Home/Boiler.md]]",
        "[[Boiler#^id]]",
        "combi",
        "Worcester, the",
        "{notes}/Home/Boiler.md",
    ],
)
def test_read_note_resolves_wikilink_alias_and_absolute_path(client, note_name):
    client.write("notes/Home/Boiler.md", BOILER_NOTE)
    response = client.call("read_note", filename=note_name.format(notes=client.notes))
    assert response == f"Home/Boiler.md\n{BOILER_NOTE}"


def test_name_takes_precedence_over_alias_and_ambiguous_alias_is_rejected(client):
    for note_name in "A", "B":
        client.write(f"notes/{note_name}.md", "---\naliases: [Combi, Heater]\n---\n")
    client.write("notes/Home/Heater.md", "")
    assert client.call("read_note", filename="Heater").startswith("Home/Heater.md")
    assert "A.md, B.md" in client.expect_error("delete_note", filename="Combi")


def test_scalar_alias_is_not_split_and_is_reloaded_after_edit(client):
    client.write("notes/Sam.md", "---\naliases: Smith, Sam\n---\n")
    assert client.call("read_note", filename="Smith, Sam").startswith("Sam.md")
    assert "no note" in client.expect_error("read_note", filename="Smith")
    client.write("notes/Sam.md", "")
    assert "no note" in client.expect_error("read_note", filename="Smith, Sam")


@pytest.mark.parametrize(
    "arguments",
    [
        {"filename": "Boiler", "section": "B#Parts"},
        {"filename": "Boiler", "section": "#b#parts"},
        {"filename": "[[Boiler#B#Parts|parts]]"},
    ],
)
def test_read_section_accepts_heading_path(client, arguments):
    client.write("notes/Boiler.md", BOILER_NOTE)
    assert client.call("read_note", **arguments).endswith("\n## Parts\ntwo\n")


def test_read_section_matches_kanban_heading_without_card_limit(client):
    client.write("notes/Board.md", "## Doing (5)\n- [ ] a\n## Done\n")
    assert client.call("read_note", filename="Board", section="doing").endswith("- [ ] a\n")


def test_delete_note_rejects_section_link(client):
    client.write("notes/Boiler.md", BOILER_NOTE)
    client.expect_error("delete_note", filename="[[Boiler#B]]")


def test_save_note_with_section_link_preserves_other_sections(client):
    client.write("notes/Boiler.md", BOILER_NOTE)
    client.get_result("save_note", title="[[Boiler#B]]", content="new")
    assert "one" in client.read("notes/Boiler.md")


@pytest.mark.parametrize(
    ("note_name", "expected_path"), [("./Boiler", "Boiler"), ("Old/Boiler", "Old/Boiler")]
)
def test_create_note_with_duplicate_name_requires_explicit_path(client, note_name, expected_path):
    client.write("notes/Home/Boiler.md", "")
    assert "Home/Boiler.md" in client.expect_error("create_note", filename="boiler", content="x")
    assert (
        client.call("create_note", filename=note_name, content="x") == f"Created {expected_path}.md"
    )


@pytest.mark.parametrize(
    ("new_file_location", "note_name", "expected_path"),
    [
        ("folder", "Idea", "Inbox/Idea"),
        ("folder", "[[Idea]]", "Inbox/Idea"),
        ("folder", "./Idea", "Idea"),
        ("folder", "Home/Idea", "Home/Idea"),
        ("root", "Idea", "Idea"),
        ("current", "Idea", "Idea"),
    ],
)
def test_create_note_with_unqualified_name_uses_new_note_directory(
    client, new_file_location, note_name, expected_path
):
    client.write(
        APP_SETTINGS_PATH, {"newFileLocation": new_file_location, "newFileFolderPath": "Inbox"}
    )
    assert (
        client.call("create_note", filename=note_name, content="x") == f"Created {expected_path}.md"
    )


def test_create_in_new_note_directory_rejects_duplicate_of_root_note(client):
    client.write(APP_SETTINGS_PATH, {"newFileLocation": "folder", "newFileFolderPath": "Inbox"})
    client.write("notes/Boiler.md", "")
    assert "Boiler.md" in client.expect_error("create_note", filename="Boiler", content="x")


def test_second_save_replaces_note_in_new_note_directory(client):
    client.write(APP_SETTINGS_PATH, {"newFileLocation": "folder", "newFileFolderPath": "Inbox"})
    for expected_action in "Created", "Replaced":
        assert client.call("save_note", title="Plan: May", content=expected_action).startswith(
            f"{expected_action} Inbox/"
        )


@pytest.mark.parametrize(
    ("note_name", "expected_stem"), [("C# notes", "C sharp notes"), ("BUG#12", "BUG 12")]
)
def test_create_note_converts_hash_to_sharp_only_after_single_letter(
    client, note_name, expected_stem
):
    assert (
        client.call("create_note", filename=note_name, content="x") == f"Created {expected_stem}.md"
    )


@pytest.mark.parametrize(
    "note_name", ["C# notes", "Bug #12", "Plan [draft]", "2^10", "A|B", "Why?"]
)
def test_create_note_produces_linkable_path_resolvable_by_title(client, note_name):
    created_path = client.call("create_note", filename=note_name, content="x").removeprefix(
        "Created "
    )
    assert not set(created_path) & set("#^[]|?")
    for note_reference in note_name, f"[[{created_path.removesuffix('.md')}]]":
        assert client.call("read_note", filename=note_reference) == f"{created_path}\nx"


@pytest.mark.parametrize(
    ("note_name", "expected_path"),
    [
        ("Meeting 05/01/2027", "Meeting 05-01-2027"),
        ("Work/Meeting 5/1/27 notes", "Work/Meeting 5-1-27 notes"),
        ("05/01/2027 Meeting", "05-01-2027 Meeting"),
        ("Meeting 2027/01/05", "Meeting 2027-01-05"),
        ("Tax 2026/27", "Tax 2026-27"),
        ("Budget 2026/2027", "Budget 2026-2027"),
        ("Journal/2027/01/05", "Journal/2027/01/05"),
    ],
)
def test_create_note_does_not_treat_date_slashes_as_path_separators(
    client, note_name, expected_path
):
    assert (
        client.call("create_note", filename=note_name, content="x") == f"Created {expected_path}.md"
    )
    assert client.call("read_note", filename=note_name) == f"{expected_path}.md\nx"


def test_rename_to_name_with_date_preserves_directory(client):
    client.write("notes/Work/a.md", "")
    client.call("rename_note", filename="a", new_name="Meeting 05/01/2027")
    assert list(client.read_files()) == ["notes/Work/Meeting 05-01-2027.md"]


def test_append_creates_missing_note_unless_similar_name_exists(client):
    client.write("notes/Shopping list.md", "")
    assert "Did you mean Shopping list.md" in client.expect_error(
        "edit_note", filename="Shopping", append="x"
    )
    response = client.call("edit_note", filename="Gifts", section="Mum", append="- Scarf")
    assert (
        response.startswith("Created Gifts.md")
        and client.read("notes/Gifts.md") == "## Mum\n- Scarf\n"
    )


def test_read_note_with_partial_name_fails_with_suggestion(client):
    client.write("notes/Gas boiler service.md", "")
    assert "Did you mean Gas boiler service.md" in client.expect_error(
        "read_note", filename="boiler"
    )


def test_save_with_colliding_sanitized_title_reports_trash_path(client):
    client.call("save_note", title="A > B", content="first")
    response = client.call("save_note", title="A < B", content="second")
    assert response == "Replaced A - B.md. Its earlier text is in .trash/A - B.md"
    assert client.read("notes/.trash/A - B.md") == "first"


@pytest.mark.parametrize(
    "note_name", ["Recipes/", "Recipes\\", "./Recipes/ ", "[[Recipes/]]", "{root}/Recipes/"]
)
def test_directory_name_never_selects_note_with_same_name(client, note_name):
    client.write("notes/Recipes.md", "Index")
    client.write("notes/Recipes/Soup.md", "Leeks")
    note_name = note_name.format(root=client.notes)
    errors = [
        client.expect_error("delete_note", filename=note_name),
        client.expect_error("read_note", filename=note_name),
        client.expect_error("edit_note", filename=note_name, append="x"),
        client.expect_error("save_note", title=note_name, content="x"),
        client.expect_error("create_note", filename=note_name, content="x"),
    ]
    assert all("is a directory, but" in error for error in errors)
    client.call("rename_note", filename=note_name, new_name="Archive/")
    assert sorted(client.read_files()) == ["notes/Archive/Soup.md", "notes/Recipes.md"]


def test_rename_to_absolute_directory_path_moves_note_into_it(client):
    client.write("notes/Soup.md", "Leeks")
    client.call("rename_note", filename="Soup", new_name=f"{client.notes}/Recipes/")
    assert list(client.read_files()) == ["notes/Recipes/Soup.md"]
