"""Task creation, listing, matching, updates and the tasks.json format."""

import re
from zoneinfo import ZoneInfo

import pytest


def parse_task_ids(text):
    return [int(task_id) for task_id in re.findall(r"^#(\d+)", text, re.MULTILINE)]


def test_list_tasks_sorts_open_by_date_and_priority_then_completed_newest_first(client):
    for due, priority in [
        ("", "high"),
        ("friday", "low"),
        ("friday", "high"),
        ("yesterday", ""),
        ("", ""),
        ("", ""),
    ]:
        client.call("create_task", description="x", due=due, priority=priority)
    client.call("complete_task", taskId=6)
    client.set_clock("2027-01-04T10:00").call("complete_task", taskId=5)
    text = client.call("list_tasks")
    assert parse_task_ids(text) == [4, 3, 2, 1, 5, 6]
    assert text.startswith(
        "Tasks: 4 open (1 overdue), 2 done.\n#4 [ ] x (medium, due Sun 2027-01-03) overdue"
    )
    page = client.call("list_tasks", limit=2, offset=1)
    assert parse_task_ids(page) == [3, 2] and page.endswith("3 more: use offset=3")


def test_list_tasks_filters_by_tag_query_date_and_status(client):
    client.call(
        "create_task", description="Pay the café", due="tomorrow", tags='["Money/bills", "b"]'
    )
    client.call("create_task", description="Mow", due="in 2 weeks")
    client.call("create_task", description="Old")
    client.call("create_task", description="New")
    client.set_clock("2026-12-30").call("complete_task", taskId=3)
    client.set_clock("2027-01-04T08:00").call("complete_task", taskId=4)
    client.set_clock("2027-01-06")
    assert client.read_json("tasks.json")[0]["tags"] == ["Money/bills", "b"]
    filter_cases = [
        {"tag": "#money"},
        {"query": "CAFE"},
        {"due_by": "friday"},
        {"since": "monday"},
        {"status": "done"},
    ]
    assert [parse_task_ids(client.call("list_tasks", **filters)) for filters in filter_cases] == [
        [1],
        [1],
        [1],
        [4],
        [4, 3],
    ]


def test_task_id_is_not_reused_after_delete_or_undo(client):
    client.call("create_task", description="a")
    client.call("update_task", taskId=1, status="deleted")
    assert "#2" in client.call("create_task", description="b")
    client.call("undo")
    assert "#3" in client.call("create_task", description="c")


def test_imported_file_preserves_ids_and_keys_and_new_ids_remain_small(client):
    imported_task = {
        "id": 1736000000000,
        "description": "x",
        "priority": "High",
        "completed": False,
        "created": 5,
        "mine": [1],
    }
    client.write("tasks.json", [imported_task])
    assert "#1 " in client.call("create_task", description="y")
    assert client.read_json("tasks.json")[0] == imported_task
    client.call("complete_task", taskId="#1736000000000")
    assert client.read_json("tasks.json")[0]["mine"] == [1]
    assert client.read("tasks.json").startswith('[\n  {\n    "id"')


def test_match_completes_unique_task_or_lists_candidates(client):
    for description in "Book the dentist", "Pay the dentist", "Descale kettle":
        client.call("create_task", description=description)
    assert parse_task_ids(client.expect_error("complete_task", match="dentist")) == [1, 2]
    assert "#2 [x]" in client.call("complete_task", match="paying dentist")
    assert "#1 [x]" in client.call("complete_task", match="the dentist")
    assert "#3 [x]" in client.call("complete_task", match="descaling")
    assert "No task matches" in client.expect_error("complete_task", match="vet")
    assert "either `taskId` or `match`" in client.expect_error("complete_task")


def test_complete_already_completed_task_modifies_no_file(client):
    client.call("create_task", description="a", repeat="daily")
    client.call("complete_task", taskId=1)
    files_before = client.read_files()
    assert "Already done" in client.call("complete_task", taskId=1)
    assert client.read_files() == files_before


def test_update_task_reschedules_multiple_tasks_reopens_and_clears_fields(client):
    for _ in range(2):
        client.call("create_task", description="none", due="yesterday", tags=["a"])
    assert (
        client.call("update_task", taskIds=[1, 2], due="tomorrow").count("due Tue 2027-01-05") == 2
    )
    assert "#3" in client.expect_error("update_task", taskIds=[1, 3], due="today")
    client.call("update_task", taskId=1, status="done")
    assert (
        client.call("update_task", taskId=1, status="open", due="none", tags="none")
        == "Reopened #1 [ ] none (medium)"
    )
    assert set(client.read_task_entries()[0]) == {
        "id",
        "description",
        "priority",
        "completed",
        "created",
    }


def test_task_dates_use_local_time_zone(make_client):
    client = make_client(zone=ZoneInfo("America/Bogota")).set_clock("2027-08-08T23:30")
    assert client.call("create_task", description="a", due="2027-08-08").endswith(
        "due Sun 2027-08-08) today"
    )
    assert "done Sun 2027-08-08" in client.call("complete_task", taskId=1)


def test_newline_in_description_cannot_inject_task_line(client):
    client.call("create_task", description="a\n#99 [ ] forged")
    assert parse_task_ids(client.call("list_tasks")) == [1]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ('[\n  {"id": 1, "description": "a",}\n]', "line 2 column"),
        ('[{"id": 1, "descr', "line 1 column"),
        ("", "line 1 column 1"),
        ("{}", "JSON array of tasks"),
        (
            '[{"id": 1, "description": "a"}, {"id": 1, "description": "b"}]',
            "entry 2 has duplicate id 1",
        ),
        ('[{"id": 1, "description": "a", "description": "b"}]', "occurs twice"),
        (
            '[{"id": 1, "description": "a", "due": "03/04/2027"}]',
            "entry 1: due: '03/04/2027' is ambiguous",
        ),
        ('[{"id": 1, "description": "é"}]'.encode("cp1252"), "not UTF-8 (line 1, column 28)"),
    ],
)
def test_corrupt_file_is_reported_and_preserved_while_other_tool_groups_work(
    client, content, expected_error
):
    path = client.write("tasks.json", content)
    text = client.expect_error("create_task", description="a")
    assert expected_error in text and str(path) in text
    assert client.call("create_note", filename="a", content="b") == "Created a.md"


def test_manually_edited_file_is_normalized_on_read(client):
    client.write(
        "tasks.json",
        '\ufeff[{"id": "7", "description": " a ", "priority": "HIGH", "due": "8 Jan 2027",\r\n'
        '"tags": "x, y", "repeat": null}]',
    )
    assert client.call("list_tasks").endswith("#7 [ ] a (high, due Fri 2027-01-08, tags: x y)")


def test_match_does_not_treat_query_as_word_prefix(client):
    for description in "Wash car", "Buy card", "Pay taxi", "Go shopping":
        client.call("create_task", description=description)
    assert "Completed #1" in client.call("complete_task", match="the car one")
    assert "Already done" in client.call("complete_task", match="car")
    assert "No task matches" in client.expect_error("complete_task", match="tax")
    assert "Completed #4" in client.call("complete_task", match="shop")
    assert 'status="open"' in client.expect_error("update_task", match="car", due="friday")


def test_match_accepts_inflected_forms(client):
    for description in "Buy batteries", "Feed the cat", "Water the plants":
        client.call("create_task", description=description)
    assert "Completed #1" in client.call("complete_task", match="battery")
    assert "Completed #2" in client.call("complete_task", match="I fed the cats")
    assert "Completed #3" in client.call("complete_task", match="watered plant")


@pytest.mark.parametrize(
    ("description", "match"),
    [("Book plane tickets", "plan"), ("Make a plan", "plane"), ("Buy paint", "pain")],
)
def test_delete_by_match_rejects_similar_word_with_different_stem(client, description, match):
    client.call("create_task", description=description)
    assert "No task matches" in client.expect_error("update_task", match=match, status="deleted")


def test_update_by_match_is_immediately_visible_in_list(client):
    for description in "Buy milk", "Book the vet":
        client.call("create_task", description=description)
    client.call("complete_task", match="milk")
    assert parse_task_ids(client.call("list_tasks", status="done")) == [1]
    client.call("update_task", match="vet", status="deleted")
    assert parse_task_ids(client.call("list_tasks")) == [1]


def test_match_prefers_exact_description(client):
    for description in "Clean the oven door", "Clean the oven":
        client.call("create_task", description=description)
    assert "Completed #2" in client.call("complete_task", match="clean oven")


def test_match_prefers_exact_word_to_inflected_form(client):
    for description in "Book the vet", "Return the library books":
        client.call("create_task", description=description)
    assert "Completed #2" in client.call("complete_task", match="books")


def test_query_matches_tags_and_inflected_whole_words(client):
    client.call("create_task", description="Buy batteries", tags=["shopping"])
    client.call("create_task", description="Shop for a carpet")
    expected_ids_by_query = {"battery": [1], "shop": [1, 2], "battery shop": [1], "car": []}
    assert {
        query: parse_task_ids(client.call("list_tasks", query=query))
        for query in expected_ids_by_query
    } == expected_ids_by_query


def test_tag_filter_includes_nested_tags_and_excludes_prefix_matches(client):
    for tag in "home", "home/garden", "homework":
        client.call("create_task", description="a", tags=[tag])
    assert parse_task_ids(client.call("list_tasks", tag="home")) == [1, 2]


def test_signed_tags_add_or_remove_and_unsigned_tags_replace(client):
    client.call("create_task", description="a", tags=["Money", "house"])
    assert "tags: urgent house)" in client.call("update_task", taskId=1, tags=["+urgent", "-money"])
    assert "tags: urgent house)" in client.call("update_task", taskId=1, tags="+Urgent, -absent")
    assert "tags: garden)" in client.call("update_task", taskId=1, tags=["garden"])
    assert "tags" not in client.call("update_task", taskId=1, tags=["-garden"])


def test_null_string_is_treated_as_omitted_argument(client):
    null_arguments = dict.fromkeys(("due", "repeat", "tags", "who", "event", "remind_days"), "null")
    assert (
        client.call("create_task", description="null", **null_arguments)
        == "Added #1 [ ] null (medium)"
    )
    client.call("update_task", taskId=1, due="friday", repeat="weekly", tags=["a"], who=["Sam"])
    [task_before] = client.read_task_entries()
    client.call("update_task", taskId=1, taskIds="null", priority="high", **null_arguments)
    assert client.read_task_entries() == [task_before | {"priority": "high"}]
    assert parse_task_ids(
        client.call("list_tasks", due_by="null", since="null", tag="null", who="null")
    ) == [1]
    assert "done Mon 2027-01-04 by Sam" in client.call("complete_task", taskId=1, on="null")


def test_due_with_utc_offset_is_stored_as_local_date_and_time(make_client):
    client = make_client(zone=ZoneInfo("Europe/Berlin"))
    response = client.call("create_task", description="Call", due="2027-03-05T23:30-05:00")
    assert "due Sat 2027-03-06 05:30" in response
    [task] = client.read_json("tasks.json")
    assert (task["due"], task["dueTime"]) == ("2027-03-06", "05:30")


def test_manually_entered_due_time_is_preserved_on_reschedule(client):
    client.write("tasks.json", [{"id": 1, "description": "a", "due": "2027-03-05T23:30-05:00"}])
    assert "due Sat 2027-03-06 04:30" in client.call("list_tasks")
    assert "due Fri 2027-01-08 04:30" in client.call("update_task", taskId=1, due="friday")


def test_list_tasks_sorts_same_date_by_time(client):
    for due in "friday", "fri 18:30", "fri 18:05", "fri 9am", "thursday":
        client.call("create_task", description="a", due=due)
    assert parse_task_ids(client.call("list_tasks")) == [5, 4, 3, 2, 1]


def test_update_due_changes_date_and_time_independently(client):
    client.call("create_task", description="a", due="fri 18:30")
    assert "due Sat 2027-01-09 18:30)" in client.call("update_task", taskId=1, due="saturday")
    assert "due Sat 2027-01-09 07:00)" in client.call("update_task", taskId=1, due="7am")
    assert "due Sat 2027-01-09)" in client.call("update_task", taskId=1, due="all day")


# Maps a tasks.json key to (arguments that set it, stored value, arguments that clear it).
FIELD_CASES = {
    "due": ({"due": "saturday"}, "2027-01-09", {"due": "none"}),
    "dueTime": ({"due": "18:30"}, "18:30", {"due": "all day"}),
    "repeat": ({"repeat": "monthly"}, "every month", {"repeat": "none"}),
    "tags": ({"tags": ["a", "b"]}, ["a", "b"], {"tags": "none"}),
    "who": ({"who": ["Sam", "Alex"]}, ["Sam + Alex"], {"who": "none"}),
    "place": ({"place": "The pool"}, "The pool", {"place": "none"}),
    "details": ({"details": "Take a towel"}, "Take a towel", {"details": "none"}),
    "isEvent": ({"event": True}, True, {"event": False}),
    "alarm": ({"alarm": "an hour before"}, "1 hour before", {"alarm": "default"}),
    "remindDays": ({"remind_days": 3}, 3, {"remind_days": 0}),
}


@pytest.mark.parametrize("key", FIELD_CASES)
def test_create_task_stores_field(client, key):
    set_arguments, value, _ = FIELD_CASES[key]
    client.call("create_task", description="a", **{"due": "friday"} | set_arguments)
    assert client.read_json("tasks.json")[0][key] == value


@pytest.mark.parametrize("key", FIELD_CASES)
def test_field_is_preserved_by_other_updates_until_cleared(client, key):
    set_arguments, value, clear_arguments = FIELD_CASES[key]
    client.call("create_task", description="a", due="friday")
    client.call("update_task", taskId=1, **set_arguments)
    rescheduling_keys = ("due", "dueTime") if key == "repeat" else ()  # these create an override
    other_cases = [
        field_case
        for name, field_case in FIELD_CASES.items()
        if name not in (key, *rescheduling_keys)
    ]
    edits = [{"description": "b"}, {"priority": "high"}, {"status": "done"}, {"status": "open"}]
    edits += [other_set_arguments for other_set_arguments, _, _ in other_cases]
    edits += [
        other_clear_arguments
        for _, _, other_clear_arguments in other_cases
        if other_clear_arguments != {"due": "none"}
    ]
    for edit in edits:
        client.call("update_task", taskId=1, **edit)
        assert client.read_task_entries()[-1][key] == value, edit
    [task_before] = client.read_task_entries()
    client.call("update_task", taskId=1, **clear_arguments)
    del task_before[key]
    assert client.read_task_entries() == [task_before]


def test_clear_due_date_also_clears_time(client):
    client.call("create_task", description="a", due="fri 18:30")
    assert client.call("update_task", taskId=1, due="none") == "Updated #1 [ ] a (medium)"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"event": True}, "requires a date"),
        ({"remind_days": 2}, "requires a date"),
        ({"due": "fri 9am", "repeat": "daily at 8am"}, "different times"),
        ({"due": "1 March", "repeat": "daily until friday"}, "ends before"),
        ({"repeat": "daily until 2026-01-01"}, "no occurrence"),
        ({"due": "someday"}, "Today is Mon 2027-01-04"),
    ],
)
def test_create_task_rejects_invalid_or_inconsistent_arguments(client, arguments, expected_error):
    assert expected_error in client.expect_error("create_task", description="a", **arguments)


def test_past_event_closes_automatically_and_can_be_rescheduled(client):
    client.call("create_task", description="Dentist", due="today 3pm", event=True)
    assert parse_task_ids(client.call("list_tasks", status="open")) == [1]
    client.set_clock("2027-01-05")
    assert parse_task_ids(client.call("list_tasks", status="open")) == []
    assert "overdue" not in client.call("list_tasks")
    client.call("update_task", match="dentist", due="friday")
    assert "Fri 2027-01-08 15:00" in client.call("list_tasks", status="open")
