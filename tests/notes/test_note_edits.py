"""edit_note: the insertion position of `append` and the range that `replace` overwrites."""

import pytest

TABLE = "| a | b |\n|---|---|\n| 1 | 2 |\n"
KANBAN_FRONTMATTER = "---\nkanban-plugin: board\n---\n\n"
KANBAN_SETTINGS = '%% kanban:settings\n```\n{"kanban-plugin":"board"}\n```\n%%'


def apply_edit(client, original_text, **arguments):
    """Write `original_text` to a note, edit it with `arguments`, and return its new text."""
    client.write("notes/a.md", original_text)
    client.call("edit_note", filename="a", **arguments)
    return client.read("notes/a.md")


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        ("# A\n- a\n", "\n## Sub\n- b\n"),
        ("# A\n- a\n  - b\n    more\n", "\nSome text.\n\n# B\n"),
        ("# A\n- a\n", "\n^list\n"),
        ("# A\n- a\n", "^list\n"),
        ("# A\n- a ^item\n", ""),
        ("# A\n- a[^1]\n", "\n[^1]: A footnote\n"),
        ("# A\n- a\n", "\n#shopping #home\n"),
        ("# A\n- a\n", "\n```\n- code\n```\n"),
        ("# A\n- a\n", "\n%%\n- old\n%%\n"),
        ("# A\n- a\n", "\n<!--\n- old\n-->\n"),
        ("# A\n- a\n", "\n> - quoted\n"),
        (KANBAN_FRONTMATTER + "## A\n\n- [ ] a\n", f"\n\n{KANBAN_SETTINGS}"),
        (
            KANBAN_FRONTMATTER + "## A (5)\n\n**Complete**\n- [x] a\n",
            f"\n***\n\n## Archive\n\n{KANBAN_SETTINGS}",
        ),
    ],
)
def test_append_item_to_section_extends_its_top_level_list(client, prefix, suffix, line_ending):
    original_text, expected_text = (
        f"{prefix}{inserted_text}{suffix}".replace("\n", line_ending)
        for inserted_text in ("", "- new\n")
    )
    assert apply_edit(client, original_text, section="A", append="- new") == expected_text


@pytest.mark.parametrize(
    ("prefix", "appended_text", "suffix"),
    [
        (TABLE, "| 3 | 4 |", "\nTotals follow.\n"),
        (TABLE, "| 3 | 4 |\n| 5 | 6 |", "\n^table\n"),
        (TABLE, "| - | - |", "\nTotals follow.\n"),
        ("a | b\n--|--\n1 | 2\n", "3 | 4", "\nTotals follow.\n"),
        ("> [!note]\n> a\n", "> b", ""),
        ("Text\n", "More", "\n[^1]: A footnote\n[r]: https://example.org\n"),
        ("Text\n\n---\n[[Home]] | [[Index]]\n", "More", ""),
        (KANBAN_FRONTMATTER + "## A\n\n- [ ] a\n", "- [ ] b", f"\n## B\n\n{KANBAN_SETTINGS}"),
        ("---\na: 1\n---\n", "- x", ""),
    ],
)
def test_append_without_section_inserts_after_matching_block(client, prefix, appended_text, suffix):
    assert (
        apply_edit(client, prefix + suffix, append=appended_text)
        == f"{prefix}{appended_text}\n{suffix}"
    )


@pytest.mark.parametrize(
    ("original_text", "appended_text"),
    [
        (TABLE, "Text"),
        (TABLE, "- item"),
        (TABLE, TABLE.strip()),
        ("> [!note]\n> a\n", "Text"),
        ("> [!note]\n> a\n", "> [!tip]"),
        ("Text\n", TABLE.strip()),
        ("Text\n", "---"),
        ("- a\n\n^list\n", "Text"),
    ],
)
def test_append_inserts_blank_line_between_incompatible_blocks(
    client, original_text, appended_text
):
    assert (
        apply_edit(client, original_text, append=appended_text)
        == f"{original_text}\n{appended_text}\n"
    )


def test_append_after_paragraph_preserves_trailing_block_id(client):
    assert "Text ^id\n\n" in apply_edit(client, "Text ^id\n", append="More")


def test_append_inserts_before_kanban_settings(client):
    edited_text = apply_edit(
        client, f"{KANBAN_FRONTMATTER}## A\n\n- [ ] a\n\n{KANBAN_SETTINGS}", append="## B"
    )
    assert "\n## B\n" in edited_text and edited_text.endswith(KANBAN_SETTINGS)


def test_append_subsection_inserts_after_existing_subsections(client):
    edited_text = apply_edit(client, "# A\n## One\nx\n# B\n", section="A", append="## Two")
    assert edited_text == "# A\n## One\nx\n## Two\n# B\n"


@pytest.mark.parametrize(
    ("original_text", "search_text", "expected_text"),
    [
        ("- a\n- milk\n- b\n", "- milk", "- a\n- b\n"),
        ("- a\r\n- [ ] milk\r\n- b\r\n", "milk", "- a\r\n- b\r\n"),
        ("1. a\n   - milk\n2. b\n", "- milk\n", "1. a\n2. b\n"),
        ("- a\n- milk", "- milk", "- a\n"),
        ("> - a\n> - milk\n> - b\n", "- milk", "> - a\n> - b\n"),
        ("\ufeff- milk\n- b\n", "- milk", "\ufeff- b\n"),
        ("- oat milk\n", " milk", "- oat\n"),
        ("- a\n\n- b\n", "\n\n", "- a- b\n"),
        ("- a\n- milk\n- b\n", "\n- milk", "- a\n- b\n"),
    ],
)
def test_remove_list_item_leaves_no_blank_line(client, original_text, search_text, expected_text):
    assert apply_edit(client, original_text, find=search_text, replace="") == expected_text


def test_replace_all_replaces_and_counts_matches_in_section(client):
    client.write("notes/a.md", "# A\nx\n# B\nx xx\n")
    response = client.call("edit_note", filename="a", section="B", find="x", replace="xy", all=True)
    assert "3 times" in response and client.read("notes/a.md") == "# A\nx\n# B\nxy xyxy\n"


def test_replace_all_with_empty_string_removes_matching_items(client):
    assert apply_edit(client, "- x\n- x\n- y\n- x\n", find="x", replace="", all=True) == "- y\n"


@pytest.mark.parametrize(
    ("original_text", "replacement", "expected_text"),
    [
        ("# A\n\nold\n\nolder\n\n# B\n", "new", "# A\n\nnew\n\n# B\n"),
        ("# A\r\nold\r\n# B\r\n", "1\n2", "# A\r\n1\r\n2\r\n# B\r\n"),
        ("# A\nold\n## Sub\nkept\n", "new", "# A\nnew\n## Sub\nkept\n"),
        ("# A\nold\n## Sub\nold\n# B\n", "new\n## Sub\nnew", "# A\nnew\n## Sub\nnew\n# B\n"),
        ("# A\nold\n# B\n", "# A\nnew", "# A\nnew\n# B\n"),
        ("# A", "new", "# A\nnew\n"),
        ("# A\nold\n# B\n", "", "# A\n# B\n"),
        (
            f"## A\n- [ ] old\n\n{KANBAN_SETTINGS}",
            "- [ ] new",
            f"## A\n- [ ] new\n\n{KANBAN_SETTINGS}",
        ),
        ("# A\nold[^1]\n\n[^1]: kept\n", "new[^1]", "# A\nnew[^1]\n\n[^1]: kept\n"),
    ],
)
def test_replace_without_find_replaces_section_body(
    client, original_text, replacement, expected_text
):
    assert apply_edit(client, original_text, section="A", replace=replacement) == expected_text


@pytest.mark.parametrize("section_suffix", ["\n#tag\n", "\n---\n", "\n[^1]: note\n"])
def test_section_read_and_replace_round_trip_preserves_content(client, section_suffix):
    original_text = f"# A\ntext\n{section_suffix}\n# B\n"
    client.write("notes/a.md", original_text)
    section = client.call("read_note", filename="a", section="A").partition("\n")[2]
    assert apply_edit(client, original_text, section="A", replace=section) == original_text


@pytest.mark.parametrize(
    "arguments",
    [
        {"find": "x", "replace": "x"},
        {"section": "A", "replace": "x"},
        {"properties": ["status: read", "year: none"]},
    ],
)
def test_no_op_edit_reports_nothing_changed(client, arguments):
    client.write("notes/a.md", "---\nstatus: 'read'\n---\n# A\nx\n")
    files_before = client.read_files()
    assert "nothing changed" in client.call("edit_note", filename="a", **arguments)
    assert client.read_files() == files_before


def test_append_with_empty_find_and_replace_preserves_section(client):
    edited_text = apply_edit(client, "# A\nx\n", section="A", append="y", find="", replace="")
    assert edited_text == "# A\nx\ny\n"


def test_replace_accepts_literal_null_string(client):
    assert apply_edit(client, "It gives zero.\n", find="zero", replace="null") == "It gives null.\n"


@pytest.mark.parametrize(
    ("list_item", "search_text", "expected_remainder"),
    [
        ("- [ ] milk chocolate\n", "- [ ] milk", "chocolate"),
        ("- [ ] Tax\n\t- [ ] find the P60\n", "- [ ] Tax", "- [ ] find the P60"),
        ("- [ ] Card\r\n  @{2027-01-08}\r\n", "Card", "@{2027-01-08}"),
        ("- milk chocolate\n", "\n- milk", "chocolate"),
        ("- Tax\n\n  - P60\n", "\n- Tax", "- P60"),
        ("> - Tax\n>   - P60\n", "- Tax", "> - P60"),
    ],
)
def test_move_or_delete_of_partial_list_item_is_rejected(
    client, list_item, search_text, expected_remainder
):
    client.write("notes/List.md", f"## To do\n- [ ] Trip\n{list_item}## Done\n")
    for edit_arguments in {"replace": ""}, {"append": "- [x] Done", "section": "Done"}:
        assert f'would orphan "{expected_remainder}"' in client.expect_error(
            "edit_note", filename="List", find=search_text, **edit_arguments
        )


@pytest.mark.parametrize(
    ("search_text", "expected_text"),
    [
        ("- Tax\n  - P60", "- Trip\n  - visa\n  - bag\n"),
        ("visa", "- Trip\n  - bag\n- Tax\n  - P60\n"),
    ],
)
def test_remove_deletes_complete_subtree_or_single_nested_item(client, search_text, expected_text):
    client.write("notes/List.md", "- Trip\n  - visa\n  - bag\n- Tax\n  - P60\n")
    client.call("edit_note", filename="List", find=search_text, replace="")
    assert client.read("notes/List.md") == expected_text


CAR_NOTE = "# Car\n## Service\nIn May\n## Parts\nTyres\n"


@pytest.mark.parametrize(
    ("argument_name", "expected_body"), [("replace", "In June\n"), ("append", "In May\nIn June\n")]
)
def test_section_edit_strips_repeated_leading_heading(client, argument_name, expected_body):
    client.write("notes/Car.md", CAR_NOTE)
    client.call(
        "edit_note", filename="Car", section="Service", **{argument_name: "## service\n\nIn June"}
    )
    assert client.read("notes/Car.md") == CAR_NOTE.replace("In May\n", expected_body)


@pytest.mark.parametrize("argument_name", ["replace", "append"])
@pytest.mark.parametrize(
    "text",
    [
        "In June\n## Parts\nOil",
        "In June\n## Service\nOil",
        "June\n### Service",
        "\nParts\n---\nOil",
    ],
)
def test_section_edit_rejects_duplicate_heading(client, argument_name, text):
    client.write("notes/Car.md", CAR_NOTE)
    error = client.expect_error(
        "edit_note", filename="Car", section="Service", **{argument_name: text}
    )
    assert "already has the heading" in error


def test_append_without_section_rejects_duplicate_heading(client):
    client.write("notes/Car.md", CAR_NOTE)
    assert "heading 'Parts'" in client.expect_error(
        "edit_note", filename="Car", append="## Parts\nOil"
    )


@pytest.mark.parametrize("text", ["### Parts\nOil", "```\n## Parts\n```", "## Insurance\nPaid"])
def test_section_edit_accepts_non_duplicate_heading(client, text):
    client.write("notes/Car.md", CAR_NOTE)
    client.call("edit_note", filename="Car", section="Service", replace=text)
    assert client.read("notes/Car.md") == CAR_NOTE.replace("In May", text)


@pytest.mark.parametrize(
    ("note", "arguments", "expected_suffix"),
    [
        ("- a\n\nOther text\n", {}, 'a.md, not at the end: before "Other text"'),
        ("Other text\n\n- a\n\n", {}, "to a.md"),
        ("- a", {}, "to a.md"),
        ("# One\n- a\n# Two\nText\n", {"section": "One"}, "under One"),
        ("# One\n- a\n\nText\n", {"section": "One"}, 'under One, not at the end: before "Text"'),
    ],
)
def test_append_reports_position_unless_at_end(client, note, arguments, expected_suffix):
    client.write("notes/a.md", note)
    assert client.call("edit_note", filename="a", append="- b", **arguments).endswith(
        expected_suffix
    )
