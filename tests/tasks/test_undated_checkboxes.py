"""Listing and completing the checkboxes of shopping and to-do lists."""

import pytest

SHOPPING_LIST = "# Shop\r\n- [x] bread\r\n- [ ] milk\r\n- [ ] oat milk #vegan\r\n- [ ] \r\n"
PLUGIN_SETTINGS = "notes/.obsidian/plugins/obsidian-tasks-plugin/data.json"


@pytest.fixture
def client(client):
    client.write("notes/Shopping.md", SHOPPING_LIST)
    client.write(
        "notes/Home/Jobs.md", "- [ ] Fix gate\n\t- [-] Buy hinge\n- [ ] MOT 📅 2027-01-09\n"
    )
    client.write("notes/Templates/List.md", "- [ ] milk\n")
    client.write("notes/.obsidian/templates.json", {"folder": "Templates"})
    return client


def test_list_tasks_counts_undated_checkboxes_and_agenda_omits_them(client):
    response = client.call("list_tasks")
    assert response.startswith("Tasks: 1 open") and "3 open items with an undated" in response
    assert "in_notes" in response and "milk" not in response + client.call("get_agenda", days=7)


def test_in_notes_lists_open_checkboxes_first_in_note_order(client):
    assert client.call("list_tasks", in_notes="shopping").splitlines() == [
        "Checkboxes in shopping: 2 open, 1 done.",
        "Shopping.md [ ] milk",
        "Shopping.md [ ] oat milk #vegan",
        "Shopping.md [x] bread",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        ({"in_notes": "Home"}, ["Fix gate", "MOT 📅 2027-01-09", "Buy hinge"]),
        ({"in_notes": "Templates/"}, ["milk"]),
        ({"in_notes": "/", "status": "done"}, ["bread"]),
        ({"in_notes": "/", "status": "skipped"}, ["Buy hinge"]),
        ({"in_notes": "/", "tag": "vegan"}, ["oat milk #vegan"]),
        ({"in_notes": "/", "query": "the gates"}, ["Fix gate"]),
        ({"in_notes": "/", "offset": 2, "limit": 1}, ["milk"]),
    ],
)
def test_in_notes_applies_scope_filters_and_paging(client, arguments, expected_texts):
    lines = client.call("list_tasks", **arguments).splitlines()
    assert [line.partition("] ")[2] for line in lines if "] " in line] == expected_texts
    assert ("use offset=3" in lines[-1]) == ("offset" in arguments)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"in_notes": "Shoping"}, "Did you mean Shopping.md"),
        ({"in_notes": "Hom/"}, "There is no directory"),
        ({"in_notes": "/", "due_by": "friday"}, "do not apply"),
    ],
)
def test_in_notes_rejects_unknown_name_and_date_filter(client, arguments, expected_error):
    assert expected_error in client.expect_error("list_tasks", **arguments)


@pytest.mark.parametrize(
    ("plugin_settings", "expected_line"),
    [
        ({}, "[x] milk"),
        ({"setDoneDate": True}, "[x] milk ✅ 2027-01-04"),
        ({"globalFilter": "#task"}, "[x] milk"),
    ],
)
def test_repeated_completion_completes_only_best_match(client, plugin_settings, expected_line):
    client.write(PLUGIN_SETTINGS, plugin_settings)
    assert client.call("complete_task", match="the milk").startswith(
        "Completed Shopping.md [x] milk"
    )
    response = client.call("complete_task", match="the milk")
    assert response.startswith("Already done") and '"Shopping.md: oat milk #vegan"' in response
    assert client.read("notes/Shopping.md") == SHOPPING_LIST.replace("[ ] milk", expected_line)


def test_several_matches_are_listed_and_each_can_be_selected(client):
    client.write("notes/Camping.md", "- [ ] Milk\n")
    message = client.expect_error("complete_task", match="milk")
    assert message.splitlines()[1:] == ["Camping.md: Milk", "Shopping.md: milk"]
    for _ in range(2):
        client.call("complete_task", match="Shopping.md: milk")
    assert client.read("notes/Shopping.md") == SHOPPING_LIST.replace("[ ] milk", "[x] milk")
    assert client.read("notes/Camping.md") == "- [ ] Milk\n"


def test_task_has_priority_until_day_after_its_completion(client):
    client.call("create_task", description="Buy milk")
    for expected_start in "Completed #1", "Already done":
        response = client.call("complete_task", match="milk")
        assert response.startswith(expected_start) and 'open: "Shopping.md: milk"' in response
    assert client.read("notes/Shopping.md") == SHOPPING_LIST
    assert "Shopping.md [x] milk" in client.set_clock("2027-01-05").call(
        "complete_task", match="milk"
    )


def test_item_added_again_is_completed_again(client):
    client.call("edit_note", filename="Shopping", append="- [ ] bread")
    client.call("complete_task", match="bread")
    assert client.read("notes/Shopping.md").count("[x] bread") == 2


def test_completed_exact_match_prevents_completion_of_longer_checkbox(client):
    client.call("create_task", description="Gate")
    client.call("complete_task", taskId=1)
    client.write("notes/Bills.md", "- [x] rent 📅 2027-01-04\n- [ ] garage rent\n")
    files_before = client.set_clock("2027-01-05").read_files()
    for match in "gate", "rent":
        assert client.call("complete_task", match=match).startswith("Already done")
    assert client.read_files() == files_before


def test_checkboxes_that_differ_by_tag_have_distinct_keys(client):
    client.write("notes/Tea.md", "- [ ] tea #a\n- [ ] tea #b\n")
    _, _, second_key = client.expect_error("complete_task", match="tea").splitlines()
    for _ in range(2):
        client.call("complete_task", match=second_key)
    assert client.read("notes/Tea.md") == "- [ ] tea #a\n- [x] tea #b\n"


def test_identical_lines_are_never_completed_by_match(client):
    client.write("notes/Trip/Packing.md", "## Sam\n- [ ] comb\n## Jo\n- [ ] comb\n- [ ] milk\n")
    assert "edit_note" in client.expect_error("complete_task", match="Trip/Packing.md: comb")
    assert "Trip/Packing.md [x] milk" in client.call("complete_task", match="packing: milk")


def test_completion_dated_today_prevents_completion_of_older_duplicate(client):
    client.write("notes/2027-01-01.md", "- [ ] Vitamins\n")
    client.write("notes/2027-01-04.md", "- [x] Vitamins ✅ 2027-01-04\n")
    assert client.call("complete_task", match="vitamins").startswith("Already done")
    assert client.call("complete_task", match="2027-01-01.md: Vitamins").startswith("Completed")
