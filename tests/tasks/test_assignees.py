"""Tasks with multiple assignees: rotation, completion attribution and completion dates."""

import re

import pytest


def parse_assignments(text):
    return re.findall(r"due \w+ \d{4}-([\d-]+).*?who: (\w+)", text)


def parse_task_ids(text):
    return [int(task_id) for task_id in re.findall(r"^#(\d+)", text, re.MULTILINE)]


@pytest.fixture
def client(make_client):
    client = make_client(tool_groups=frozenset(["tasks"]))
    client.call(
        "create_task", description="Feed the cat", repeat="daily", who=["Sam", "Alex", "Jo"]
    )
    return client


def test_rotation_advances_one_assignee_per_occurrence(client):
    responses = [
        client.set_clock(f"2027-01-0{day}T09:00").call("complete_task", taskId=1) for day in "456"
    ]
    assert parse_assignments("\n".join(responses)) == [
        ("01-05", "Alex"),
        ("01-06", "Jo"),
        ("01-07", "Sam"),
    ]


@pytest.mark.parametrize("assignees", ["Ann, Bo", "Ann and Bo", '["Ann", "Bo"]', ["Ann & Bo"]])
def test_update_who_accepts_delimited_json_and_list_formats(client, assignees):
    client.call("update_task", taskId=1, who=assignees)
    assert client.read_json("tasks.json")[0]["who"] == ["Ann", "Bo"]


def test_add_existing_assignee_does_not_duplicate_rotation_entry(client):
    client.call("update_task", taskId=1, who=["+alex", "+Kit"])
    assert client.read_json("tasks.json")[0]["who"] == ["Sam", "Alex", "Jo", "Kit"]


def test_agenda_lists_assignee_per_occurrence(client):
    assert "(Sam: Mon, Thu; Alex: Tue; Jo: Wed)" in client.call("get_agenda", days=4)


def test_agenda_filtered_by_assignee_lists_only_their_occurrences(client):
    client.call("create_task", description="Tax", due="today", who="Alexandra")
    rows = client.list_open_rows(days=7, who="alex")
    assert [row["date"][5:] for row in rows] == ["01-05", "01-08"]


def test_list_filtered_by_assignee_includes_assignments_and_completions(client):
    client.call("complete_task", taskId=1, by="Zoë")
    expected_ids_by_assignee = {"zoe": [1], "Alex": [1], "Sam": [], "Al": []}
    assert {
        assignee: parse_task_ids(client.call("list_tasks", who=assignee))
        for assignee in expected_ids_by_assignee
    } == expected_ids_by_assignee


def test_list_filtered_by_assignee_includes_later_rotation_position(client):
    assert "Feed the cat" in client.call("list_tasks", who="Jo")


def test_late_completion_is_attributed_to_assignee_in_agenda(client):
    [agenda_row] = client.set_clock("2027-01-06T09:00").list_open_rows()
    assert f"done Wed 2027-01-06 by {agenda_row['who']}" in client.call("complete_task", taskId=1)


def test_reschedule_preserves_assignee_and_reopen_restores_assignee(client):
    assert parse_assignments(client.call("update_task", taskId=1, due="tomorrow")) == [
        ("01-05", "Sam")
    ]
    client.call("complete_task", taskId=1, by="Jo")
    assert parse_assignments(client.call("update_task", taskId=1, status="open")) == [
        ("01-05", "Sam")
    ]
    assert "by Sam" in client.call("complete_task", taskId=1)


def test_event_rotation_advances_without_completion(client):
    client.call("update_task", taskId=1, event=True)
    assert "who: Jo" in client.set_clock("2027-01-06").call("list_tasks")


@pytest.mark.parametrize(
    ("tool_name", "arguments"), [("complete_task", {}), ("update_task", {"status": "done"})]
)
def test_duplicate_completion_modifies_no_file_and_reports_completed_by(
    client, tool_name, arguments
):
    client.call("complete_task", match="I fed the cat", by="Jo")
    files_before = client.read_files()
    assert "by Jo" in client.set_clock("2027-01-04T23:00").call(
        tool_name, match="fed the cat", **arguments
    )
    assert client.read_files() == files_before


def test_duplicate_completion_by_id_modifies_no_file_and_suggests_update_call(client):
    client.call("complete_task", match="cat")
    files_before = client.read_files()
    response = client.call("complete_task", taskId=1)
    assert client.read_files() == files_before
    assert response.endswith('update_task taskId=1 on="2027-01-05" status="done"')
    assert "Completed" in client.call("update_task", taskId=1, on="2027-01-05", status="done")


def test_complete_on_next_day_applies_to_next_occurrence(client):
    client.call("complete_task", match="cat")
    assert "Completed #1" in client.set_clock("2027-01-05").call("complete_task", match="cat")


def test_backdated_completion_leaves_current_day_occurrence_open(client):
    response = client.set_clock("2027-01-05T09:00").call(
        "complete_task", match="cat", on="yesterday"
    )
    assert "done Mon 2027-01-04" in response
    assert parse_assignments(response) == [("01-05", "Alex")]
    assert "Completed #1" in client.call("complete_task", match="cat")


def test_complete_before_task_start_is_rejected_with_candidates(client):
    text = client.expect_error("complete_task", match="cat", on="yesterday", by="Jo")
    assert parse_assignments(text) == [("01-04", "Sam"), ("01-05", "Alex")]


def test_complete_weekly_task_one_day_early_applies_to_current_occurrence(client):
    client.call("create_task", description="Hoover", repeat="weekly")
    assert "due Mon 2027-01-11" in client.call("complete_task", match="hoover", on="yesterday")


def test_complete_postponed_occurrence_on_scheduled_date_succeeds(client):
    client.call("update_task", taskId=1, due="tomorrow")
    assert "Completed #1" in client.set_clock("2027-01-05").call(
        "complete_task", taskId=1, on="yesterday"
    )


def test_complete_monthly_task_one_month_early_applies_to_open_occurrence(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2027-02-01")
    assert "due Mon 2027-03-01" in client.call("complete_task", match="rent", on="1 January")


def test_complete_rejects_future_date(client):
    assert "in the future" in client.expect_error("complete_task", taskId=1, on="tomorrow")
