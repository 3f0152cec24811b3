"""The supported basics of a Logseq graph."""

import pytest

BASIL_PATH = "pages/Garden___Basil.md"
LINKING_TEXT = (
    "## Beds\n\t- Sow [[Garden/Basil]] #spring\n\t\t- ```\n\t\t  [[Garden/Basil]]\n\t\t  ```\n"
)


@pytest.fixture
def client(client):
    client.write("notes/logseq/config.edn", '{;; :pages-directory "other"\n :meta/version 1}')
    client.write(f"notes/{BASIL_PATH}", "type:: herb\n\n- TODO Water\n")
    client.write("notes/logseq/bak/pages/Garden___Basil/2026.md", "- [[Garden/Basil]] Water\n")
    client.write("notes/journals/2027_01_03.md", LINKING_TEXT)
    return client


def test_daily_note_is_journal_file(client):
    assert "Sow" in client.call("read_note", filename="daily yesterday")
    client.call("edit_note", filename="daily", append="- Frost")
    assert client.read("notes/journals/2027_01_04.md") == "- Frost\n"


def test_configured_directories_and_journal_format_are_used(client):
    config = '{:journals-directory "log"\n :journal/file-name-format "yyyy-MM-dd"}'
    client.write("notes/logseq/config.edn", config)
    assert "Created log/2027-01-04.md" in client.call("edit_note", filename="daily", append="- a")


@pytest.mark.parametrize("name", ["Garden/Basil", "[[garden/basil]]", BASIL_PATH])
def test_page_name_selects_its_file(client, name):
    assert client.call("read_note", filename=name).startswith(BASIL_PATH)
    assert client.call("save_note", title=name, content="- a").startswith(f"Replaced {BASIL_PATH}")


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [("Garden/Mint", "pages/Garden___Mint.md"), ("Why?", "pages/Why%3F.md"), ("./A", "A.md")],
)
def test_new_page_uses_logseq_file_name(client, name, expected_path):
    assert client.call("create_note", filename=name, content="- a") == f"Created {expected_path}"
    assert client.call("read_note", filename=name).startswith(expected_path)


def test_backlinks_and_tags_include_tab_indented_bullets_but_not_backups(client):
    for query in "[[Garden/Basil]]", "tag:spring":
        assert "1 note found, best first:\njournals/" in client.call("search_notes", query=query)
    assert "No notes match" in client.call("search_notes", query="[[Basil]]")
    response = client.call("delete_note", filename="Garden/Basil")
    assert response.endswith("These still link to it: journals/2027_01_03.md")
    assert "a #tag does not count as a link" in response


def test_rename_writes_page_name_in_links_outside_code(client):
    client.call("rename_note", filename="Garden/Basil", new_name="Herbs/Basil?")
    assert (client.notes / "pages/Herbs___Basil%3F.md").exists()
    expected_text = LINKING_TEXT.replace("Garden/Basil", "Herbs/Basil?", 1)
    assert client.read("notes/journals/2027_01_03.md") == expected_text
    client.call("rename_note", filename="Herbs/Basil?", new_name="Garden/Basil")
    assert client.read("notes/journals/2027_01_03.md") == LINKING_TEXT


def test_editing_properties_is_error(client):
    message = client.expect_error("edit_note", filename="Garden/Basil", properties=["type: weed"])
    assert "key:: value" in message


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("search_notes", {"query": "[type:herb]"}),
        ("search_notes", {"query": "type:herb"}),
        ("search_notes", {"query": "task-todo:water"}),
        ("search_notes", {"query": "water", "tag": "herb"}),
        ("list_notes", {"tag": "herb"}),
        ("list_tasks", {}),
        ("list_tasks", {"in_notes": "/"}),
        ("complete_task", {"match": "water"}),
        ("get_agenda", {}),
    ],
)
def test_tag_property_and_task_queries_state_what_is_not_read(client, tool_name, arguments):
    response, _ = client.get_result(tool_name, **arguments)
    assert "key:: values and TODO markers are not read" in response


@pytest.mark.parametrize("name", ["Jan 3rd, 2027", "[[Jan 3rd, 2027]]", "2027-01-03"])
def test_journal_title_selects_journal_file(client, name):
    assert "journals/2027_01_03.md" in client.call("edit_note", filename=name, append="- a")


def test_org_journal_is_not_duplicated(client):
    client.write("notes/journals/2027_01_04.org", "* Frost")
    assert "2027_01_04.org" in client.expect_error("edit_note", filename="daily", append="- a")


def test_rename_rewrites_labelled_link(client):
    client.write("notes/pages/Index.md", "- [herb]([[Garden/Basil]])")
    client.call("rename_note", filename="Garden/Basil", new_name="Thai basil")
    assert client.read("notes/pages/Index.md") == "- [herb]([[Thai basil]])"


@pytest.mark.parametrize("name", ["Titled", "journals/"])
def test_rename_of_titled_page_or_required_directory_is_rejected(client, name):
    client.write("notes/pages/Titled.md", "title:: Titled\n")
    assert "Logseq" in client.expect_error("rename_note", filename=name, new_name="Other")
