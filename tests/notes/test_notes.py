import datetime as dt
import os
import re
import unicodedata
from zoneinfo import ZoneInfo

import pytest
from mcp import MCPError

import server


def test_create_rejects_overwrite_and_save_reports_created_or_replaced(client):
    assert (
        client.call("create_note", filename="Home/Boiler", content="a") == "Created Home/Boiler.md"
    )
    for note_name in "Home/Boiler.md", "home/BOILER":
        assert "Home/Boiler.md already exists" in client.expect_error(
            "create_note", filename=note_name, content="b"
        )
    assert "Duplicate note name: Home/Boiler.md" in client.expect_error(
        "save_note", title="boiler", content="c"
    )
    assert "no note" in client.expect_error("delete_note", filename="./Boiler")
    assert client.call("save_note", title="home/boiler", content="c").startswith(
        "Replaced Home/Boiler.md."
    )
    assert client.call("save_note", title="123", content="[1]") == "Created 123.md"
    assert client.read_files() == {
        "notes/Home/Boiler.md": b"c",
        "notes/.trash/Home/Boiler.md": b"a",
        "notes/123.md": b"[1]",
    }


def test_sync_placeholder_reserves_note_name(client):
    client.write("notes/.Boiler.md.icloud", "")
    client.write("notes/Other.md", "")
    assert "already exists" in client.expect_error("create_note", filename="boiler", content="a")
    assert "already exists" in client.expect_error(
        "rename_note", filename="Other", new_name="Boiler"
    )
    assert "cloud storage" in client.expect_error("save_note", title="Boiler", content="a")


@pytest.mark.parametrize(
    ("title", "expected_file_name"),
    [
        ("Enable/Disable", "Enable-Disable.md"),
        ("Governance: X", "Governance - X.md"),
        ('Why "this"?', "Why - this.md"),
        ("CON", "CON_.md"),
        (".NET notes.", "NET notes.md"),
        ("v1.2 日本語", "v1.2 日本語.md"),
    ],
)
def test_save_sanitizes_title_to_portable_file_name_resolvable_by_title(
    client, title, expected_file_name
):
    assert client.call("save_note", title=title, content="a") == f"Created {expected_file_name}"
    assert client.call("save_note", title=title, content="b").startswith(
        f"Replaced {expected_file_name}."
    )
    assert client.call("read_note", filename=title) == f"{expected_file_name}\nb"


def test_read_note_ignores_directory_case_and_unicode_normalization(client):
    client.write(unicodedata.normalize("NFD", "notes/a/b/démarche.md"), "text")
    for note_name in "démarche", "DÉMARCHE.MD", "A/b/Démarche", "b/démarche", "a\\b\\démarche.md":
        assert client.call("read_note", filename=note_name).endswith("\ntext")


def test_ambiguous_name_lists_candidates_and_misspelled_name_gets_suggestion(client):
    for note_name in "a/List.md", "b/List.md", "Shopping.md":
        client.write(f"notes/{note_name}", "x")
    assert "a/List.md, b/List.md" in client.expect_error("read_note", filename="list")
    assert "a/List.md, b/List.md" in client.expect_error("save_note", title="list", content="y")
    assert "Did you mean Shopping.md?" in client.expect_error(
        "edit_note", filename="Shoping", append="y"
    )


@pytest.mark.parametrize(
    "note_name",
    [
        "../secret.md",
        "a/../../secret",
        "..\\secret",
        "{data_directory}/secret.md",
        "link",
        "out/secret",
    ],
)
def test_note_tools_reject_paths_outside_notes_directory(client, note_name):
    client.write("notes/Mine.md", "mine")
    (client.notes / "link.md").symlink_to(client.write("secret.md", "hidden"))
    (client.notes / "out").symlink_to(client.path)
    note_name = note_name.format(data_directory=client.path)
    arguments_by_tool = {
        "read_note": {"filename": note_name},
        "read_notes": {"filenames": [note_name]},
        "create_note": {"filename": note_name, "content": "x"},
        "save_note": {"title": note_name, "content": "x"},
        "edit_note": {"filename": note_name, "append": "x"},
        "delete_note": {"filename": note_name},
        "rename_note": {"filename": "Mine", "new_name": note_name},
    }
    for tool_name, arguments in arguments_by_tool.items():
        assert "outside the notes directory" in client.expect_error(tool_name, **arguments)
    with pytest.raises(MCPError, match="outside"):
        client.portal.call(client.session.read_resource, f"note:///{note_name}")
    response = client.call("search_notes", query="hidden")
    assert (
        response.startswith("No notes match")
        and "link.md (a symbolic link whose target is outside" in response
    )


def test_symlinked_notes_directory_exposes_only_non_hidden_markdown(client):
    for file_name in "a.md", "b.png", ".obsidian/c.md", ".hidden.md":
        client.write(f"vault/{file_name}", "word")
    client.notes.symlink_to(client.path / "vault")
    assert client.call("list_notes").startswith("1 note,")
    assert "hidden directory" in client.expect_error("read_note", filename=".obsidian/c")
    client.call("delete_note", filename="a")
    assert client.read("vault/.trash/a.md") == "word"


def test_delete_note_does_not_overwrite_existing_trash_file(client):
    for content in "first", "second":
        client.call("create_note", filename="a", content=content)
        client.call("delete_note", filename="a")
    assert client.read_files() == {"notes/.trash/a.md": b"first", "notes/.trash/a 2.md": b"second"}


def test_delete_note_avoids_case_insensitive_collision_in_trash(client):
    client.write("notes/.trash/Boiler.md", "first")
    client.write("notes/boiler.md", "second")
    client.call("delete_note", filename="boiler")
    assert set(client.read_files()) == {"notes/.trash/Boiler.md", "notes/.trash/boiler 2.md"}


def test_list_notes_sorts_newest_first_and_applies_filters(client):
    for age_days, note_name, content in (
        (0, "a/New.md", "#x"),
        (3, "Mid.md", "---\ntags: [X/y]\n---\n"),
        (9, "a/Old.md", ""),
    ):
        os.utime(client.write(f"notes/{note_name}", content), (0, client.now - age_days * 86400))

    def list_note_names(**arguments):
        return re.findall(r"(\w+)\.md", client.call("list_notes", **arguments))

    assert (
        client.call("list_notes", limit=1) == "Directories: a 2\nTags: x 1, x/y 1\n"
        "3 notes, newest first:\na/New.md (Mon 2027-01-04)\n… 2 more: use offset=1"
    )
    assert [
        list_note_names(offset=1),
        list_note_names(folder="A"),
        list_note_names(tag="x"),
        list_note_names(since="friday"),
    ] == [
        ["Mid", "Old"],
        ["New", "Old"],
        ["New", "Mid"],
        ["New", "Mid"],
    ]
    assert re.findall(r"=== \S*?(\w+)\.md", client.call("read_notes")) == ["New", "Mid", "Old"]
    assert "no directory" in client.expect_error("list_notes", folder="b")


@pytest.mark.parametrize(
    ("content", "expected_tags"),
    [
        ("\ufeff---\r\ntags: [a]\r\n---\r\n", ["a"]),
        (
            '---\ntags:\n  - A\n  - "#b"\nother:\n  - c\nbad: [\n---\n#d, #e/f.',
            ["a", "b", "d", "e/f"],
        ),
        ("---\ntags: [\n  a,\n\n  b\n] #note\n---\n[[N #no]] #c»", ["a", "b", "c"]),
        ("---\ntags: a, b # comment\n---", ["a", "b"]),
        (
            "# Heading\n## Two\nhttp://x.org/#no [[N#no]] #12 `x #no`\n"
            "```\n#no\n```\n\n    #no\n\n#日本。",
            ["日本"],
        ),
        ("````\n```\n#no\n````\n- item\n\n    #yes", ["yes"]),
    ],
)
def test_find_tags_parses_frontmatter_and_inline_tags(content, expected_tags):
    assert (
        server.find_tags(server.parse_properties(content), server.mask_code(content))
        == expected_tags
    )


def test_read_notes_returns_complete_notes_and_reports_omitted_count(client):
    for index in range(5):
        client.write(f"notes/{index}.md", "x" * 7000 + "END")
    response = client.call("read_notes")
    assert response.count("END") == response.count("===") == 2 and "3 more" in response
    assert "no note 'nine'" in client.call("read_notes", filenames=["1", "nine"])


def test_read_note_pages_concatenate_to_original_content(client):
    content = "".join(f"line {line_index} é😀\r\n" for line_index in range(5000))
    client.write("notes/Long.md", content)
    pages, offset = [], "0"
    while offset:
        header, _, page = client.call("read_note", filename="Long", offset=offset).partition("\n")
        pages.append(page)
        offset = "".join(re.findall(r"offset=(\d+)", header))
    assert len(pages) > 3 and "".join(pages) == content


SHOPPING_NOTE = (
    "# List\n\n## Food\n- milk\n```\n# not a heading\n```\n### Frozen\n- peas\n\n## Home\n- soap"
)


def test_read_section_includes_subsections(client):
    client.write("notes/a.md", SHOPPING_NOTE)
    assert client.call("read_note", filename="a", section="## food").endswith(
        SHOPPING_NOTE[8 : SHOPPING_NOTE.index("## Home")]
    )
    assert "Headings: List, Food, Frozen, Home" in client.expect_error(
        "read_note", filename="a", section="Toys"
    )


@pytest.mark.parametrize(
    ("original_bytes", "arguments", "expected_bytes"),
    [
        (
            b"# A\n1. x\n---\n\n***\n# B",
            {"append": "y", "section": "A"},
            b"# A\n1. x\n---\ny\n\n***\n# B",
        ),
        (b"# A\n## A\n## B\n", {"append": "y", "section": "## A"}, b"# A\n## A\ny\n## B\n"),
        (b"a", {"append": "b"}, b"a\nb\n"),
        (b"", {"append": "b\n"}, b"b\n"),
        (
            b"\xef\xbb\xbf---\r\ntags: [a]\r\n---\r\n",
            {"append": "b\nc"},
            b"\xef\xbb\xbf---\r\ntags: [a]\r\n---\r\nb\r\nc\r\n",
        ),
        (b"# A\n- x  \n\n# B\n", {"append": "- y", "section": "a"}, b"# A\n- x  \n- y\n\n# B\n"),
        (b"# A\r\n# B", {"append": "y", "section": "B"}, b"# A\r\n# B\r\ny\r\n"),
        (
            b"# A\n## C\n# B\n## C\n",
            {"append": "y", "section": "A > C"},
            b"# A\n## C\ny\n# B\n## C\n",
        ),
        (
            b"---\ndate: 2026-03-16 # c\n: [\n---\nx",
            {"find": "x", "replace": "$$100 $& \\1"},
            b"---\ndate: 2026-03-16 # c\n: [\n---\n$$100 $& \\1",
        ),
        (b"caf\xe9 x\n", {"find": " x", "replace": ""}, b"caf\xe9\n"),
        (b"a\r\nb\r\nc\r\n", {"find": "a\nb", "replace": "1\n2"}, b"1\r\n2\r\nc\r\n"),
        (b"a\r\nb\r\n", {"find": "\nb", "replace": ""}, b"a\r\n"),
        (b"e\xcc\x81t\n", {"find": "ét", "replace": "x"}, b"x\n"),
        (b"# A\nx\n# B\nx\n", {"find": "x", "replace": "y", "section": "B"}, b"# A\nx\n# B\ny\n"),
    ],
)
def test_edit_note_preserves_bytes_outside_edited_range(
    client, original_bytes, arguments, expected_bytes
):
    path = client.write("notes/a.md", original_bytes)
    client.call("edit_note", filename="a", **arguments)
    assert path.read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("content", "arguments", "expected_error"),
    [
        ("x x", {"find": "x", "replace": "y"}, "occurs 2 times"),
        ("aaa", {"find": "aa", "replace": "y"}, "occurs 2 times"),
        ("x", {"find": "z", "replace": "y"}, "does not occur"),
        ("# C++\n", {"append": "x", "section": "C#"}, "no heading"),
        ("- [ ] Milk", {"find": "[ ] milk", "replace": "y"}, "Did you mean '[ ] Milk'?"),
        ("x", {"find": "x"}, "`find` with `replace`"),
        ("# A\n# A\n", {"append": "x", "section": "A"}, "2 headings"),
        ("x".encode("utf-16"), {"append": "x"}, "UTF-16"),
    ],
)
def test_edit_note_rejects_ambiguous_or_invalid_edit(client, content, arguments, expected_error):
    client.write("notes/a.md", content)
    assert expected_error in client.expect_error("edit_note", filename="a", **arguments)


def test_list_resources_paginates_notes_with_unique_uris(client):
    reserved_characters = "#%" if os.name == "nt" else "#?"
    for index in range(501):
        client.write(f"notes/a b/{index}{reserved_characters}.md", f"text {index}")
    first_page = client.portal.call(client.session.list_resources)
    second_page = client.portal.call(
        lambda: client.session.list_resources(cursor=first_page.next_cursor)
    )
    assert (
        len({resource.uri for resource in first_page.resources + second_page.resources}) == 501
        and second_page.next_cursor is None
    )
    assert (
        client.portal.call(client.session.read_resource, first_page.resources[0].uri)
        .contents[0]
        .text
        == "text 0"
    )


def test_name_lookup_normalizes_whitespace_but_not_distinct_letters(client):
    client.write("notes/two\xa0 words.md", "a")
    client.write("notes/Maße.md", "b")
    assert client.call("read_note", filename="two words").endswith("\na")
    assert client.call("save_note", title="Masse", content="c") == "Created Masse.md"


def test_list_notes_since_starts_at_local_midnight_on_dst_transition(make_client):
    sydney_zone = ZoneInfo("Australia/Sydney")
    client = make_client(zone=sydney_zone)
    for note_name, local_time in ("Before", "2026-04-04 23:30"), ("After", "2026-04-05 00:30"):
        mtime = dt.datetime.fromisoformat(local_time).replace(tzinfo=sydney_zone).timestamp()
        os.utime(client.write(f"notes/{note_name}.md", "x"), (0, mtime))
    assert re.findall(r"(\w+)\.md", client.call("list_notes", since="2026-04-05")) == ["After"]


def test_trash_is_not_listable_and_restore_needs_no_file_extension(client):
    client.write("notes/Car.md", "x")
    client.call("delete_note", filename="Car")
    assert "There is no directory" in client.expect_error("list_notes", folder=".trash")
    assert "Restored Car.md" in client.call("rename_note", filename=".trash/Car", new_name="Car")


@pytest.mark.parametrize(
    ("note_name", "expected_error"),
    [("a.md/b", "a.md is a file"), ("a.md/b/c", "Nothing was changed")],
)
def test_create_note_under_regular_file_fails_without_partial_write(
    client, note_name, expected_error
):
    client.write("notes/a.md", "x")
    assert expected_error in client.expect_error("create_note", filename=note_name, content="x")
    assert client.call("list_tasks") == "Tasks: none."
