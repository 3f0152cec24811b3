"""Recurrence rules and their overrides: completions, misses, single occurrences and history."""

import re

import pytest


@pytest.fixture
def client(make_client):
    return make_client(tool_groups=frozenset(["tasks"]))


def create_task(client, repeat, **fields):
    return client.call("create_task", **{"description": "Job", "repeat": repeat} | fields)


def update_task(client, **arguments):
    return client.call("update_task", taskId=1, **arguments)


def complete_at(client, timestamp, **arguments):
    """Call complete_task at `timestamp` in 2027. Return the completed due date, or None."""
    files_before = client.set_clock(f"2027-{timestamp}").read_files()
    response = client.call("complete_task", match="job", **arguments)
    completion_match = re.match(r"Completed .*?due \w+ \d{4}-([\d: -]+),", response)
    assert bool(completion_match) == (client.read_files() != files_before)
    return completion_match and completion_match[1]


def summarize_task_lines(text):
    """Return the date, time and assignee of each task line in `text`."""
    matches = re.findall(r"(?m)^#\d+ .*?\d{4}-([\d: -]+)\b(?:.*(?:who:|by) (\w+))?", text)
    return [" ".join(groups).strip() for groups in matches]


def list_agenda_entries(client, date="today", days=31):
    lines = []
    for row in client.list_open_rows(date=date, days=days):
        time_range = "-".join(filter(None, row["times"]))
        lines.append(" ".join(filter(None, [row["date"][5:], time_range, row["who"]])))
    return lines


def list_history(client, status):
    return summarize_task_lines(client.call("list_tasks", status=status))


def test_complete_after_midnight_applies_to_previous_evening_occurrence(client):
    create_task(client, "daily at 10pm")
    assert complete_at(client, "01-05T00:10") == "01-04 22:00"
    assert complete_at(client, "01-05T22:00") == "01-05 22:00"


def test_early_evening_completion_leaves_morning_occurrence_missed(client):
    create_task(client.set_clock("2027-01-04T07:00"), "daily at 8am and 8pm")
    assert complete_at(client, "01-04T17:00") == "01-04 20:00"
    assert list_history(client, "missed") == ["01-04 08:00"]


@pytest.mark.parametrize(
    ("first_timestamp", "second_timestamp"),
    [("01-04T20:05", "01-05T00:30"), ("01-04T16:00", "01-04T16:05")],
)
def test_duplicate_completion_does_not_complete_next_occurrence(
    client, first_timestamp, second_timestamp
):
    create_task(client.set_clock("2027-01-04T07:00"), "daily at 8am and 8pm")
    assert complete_at(client, first_timestamp, by="Jo")
    assert not complete_at(client, second_timestamp)
    assert "by Jo" in client.call("complete_task", taskId=1)


def test_complete_shortly_after_creation_does_not_apply_to_evening_occurrence(client):
    assert "due Mon 2027-01-04 20:00" in create_task(client, "daily at 8am and 8pm")
    assert not complete_at(client, "01-04T09:05")


def test_weekly_completion_on_saturday_applies_to_overdue_occurrence_once(client):
    create_task(client, "every sunday")
    assert complete_at(client, "01-16T10:00") == "01-10"
    assert not complete_at(client, "01-16T23:30")
    assert complete_at(client, "01-18T10:00") == "01-17"
    assert list_history(client, "missed") == []


def test_complete_monthly_task_closes_one_overdue_occurrence_per_day_and_none_early(client):
    create_task(client, "monthly", due="2026-12-01")
    completed_dates = [
        complete_at(client, f"01-{timestamp}") for timestamp in ("04T10:00", "04T11:00", "05T09:00")
    ]
    assert completed_dates == ["12-01", None, "01-01"]
    assert not complete_at(client, "01-06T09:00")


def test_after_done_task_accepts_one_completion_per_day_and_records_history(client):
    create_task(client, "3 days after done", who=["Al", "Bo"])
    assert [complete_at(client, timestamp) for timestamp in ("01-05T09:00", "01-05T19:00")] == [
        "01-04",
        None,
    ]
    assert complete_at(client, "01-20T09:00") == "01-08"
    assert list_history(client, "done") == ["01-08 Bo", "01-04 Al"]
    assert list_history(client, "missed") == []


def test_last_daily_occurrence_is_missed_at_threshold_of_hypothetical_next(client):
    create_task(client, "daily at 10pm for 2 days")
    assert list_history(client.set_clock("2027-01-06T15:59"), "open") == ["01-05 22:00"]
    assert list_history(client.set_clock("2027-01-06T16:00"), "missed") == [
        "01-05 22:00",
        "01-04 22:00",
    ]


def test_rule_with_later_weekday_change_does_not_mark_occurrence_missed_early(client):
    create_task(client, "every monday until 31 January; every tuesday starting 1 February")
    assert list_history(client.set_clock("2027-01-08"), "open") == ["01-04"]


def test_missed_occurrences_are_derived_from_clock_without_write(client):
    create_task(client, "daily", who=["Al", "Bo"])
    files_before = client.read_files()
    assert list_history(client.set_clock("2027-01-06T09:00"), "missed") == ["01-05 Bo", "01-04 Al"]
    assert client.read_files() == files_before


def test_missed_occurrence_does_not_shift_rotation(client):
    create_task(client, "weekly", who=["A", "B", "C"])
    assert list_agenda_entries(client.set_clock("2027-01-11T09:00"), days=15) == [
        "01-11 B",
        "01-18 C",
        "01-25 A",
    ]


def test_rotation_preserves_duplicates_and_replacement_inherits_all_positions(client):
    create_task(client, "daily", who=["Ann", "Ann", "Bo"])
    assert list_agenda_entries(client, days=4) == [
        "01-04 Ann",
        "01-05 Ann",
        "01-06 Bo",
        "01-07 Ann",
    ]
    assert "who: Kit then Kit then Bo" in update_task(client, who=["-Ann", "+Kit"])


def test_complete_with_on_selects_occurrence_and_records_completion_time(client):
    create_task(client.set_clock("2027-01-04T07:00"), "daily at 8am and 8pm")
    assert complete_at(client, "01-05T21:00", on="yesterday 8:10am") == "01-04 08:00"
    assert "done Mon 2027-01-04 08:10" in client.call("list_tasks", status="done")
    assert complete_at(client, "01-05T21:00", on="this morning") == "01-05 08:00"
    assert complete_at(client, "01-05T21:00", on="last night") == "01-04 20:00"
    assert summarize_task_lines(client.expect_error("complete_task", taskId=1, on="today")) == [
        "01-05 08:00",
        "01-05 20:00",
    ]


def test_update_occurrence_time_preserves_duration(client):
    create_task(client, "weekly", due="tuesday 4:30pm to 5:15pm", event=True)
    update_task(client, on="the 26th", due="5:30pm")
    assert list_agenda_entries(client, "19 January", 15) == [
        "01-19 16:30-17:15",
        "01-26 17:30-18:15",
        "02-02 16:30-17:15",
    ]
    update_task(client, on="26 January", due="4:30pm")
    assert "dates" not in client.read_json("tasks.json")[0]


def test_update_due_affects_next_occurrence_only_unless_repeat_is_passed(client):
    create_task(client, "every tuesday at 5pm")
    update_task(client, due="thursday 6pm")
    assert list_agenda_entries(client, days=9) == ["01-07 18:00", "01-12 17:00"]
    update_task(client, due="thursday 6pm", repeat="weekly")
    assert list_agenda_entries(client, days=11) == ["01-07 18:00", "01-14 18:00"]


def test_update_occurrence_clears_time_and_location(client):
    create_task(client, "weekly at 5pm", place="Pool")
    assert "(medium, due Mon 2027-01-11, every week, otherwise at 17:00)" in update_task(
        client, on="11 January", due="all day", place="none"
    )
    assert client.call("get_agenda", days=15).count("at Pool") == 2


def test_shortening_postponement_restores_skipped_occurrences(client):
    create_task(client, "every friday", who=["Al", "Bo"])
    update_task(client, due="2 February")
    assert list_agenda_entries(client, "10 January") == ["02-02 Al", "02-05 Al"]
    update_task(client, due="20 January")
    assert list_agenda_entries(client) == ["01-20 Al", "01-22 Al", "01-29 Bo"]


def test_postpone_evening_occurrence_to_morning_preserves_next_evening(client):
    create_task(client, "daily at 10pm")
    update_task(client.set_clock("2027-01-05T07:00"), due="today 9am")
    assert list_agenda_entries(client, days=1) == ["01-05 09:00", "01-05 22:00"]


def test_complete_after_postponement_does_not_apply_to_missed_occurrence(client):
    create_task(client, "daily at 10pm")
    update_task(client.set_clock("2027-01-05T17:00"), due="2027-01-07 22:00")
    assert "nothing was completed" in client.call("complete_task", taskId=1)


def test_skip_date_range_ignores_task_without_occurrence_in_range(client):
    create_task(client, "every tuesday", event=True)
    create_task(client, "monthly")
    arguments = {"on": "15 to 19 February", "status": "skipped", "details": "Half term"}
    assert "#2 Job has no occurrence on those dates" in client.call(
        "update_task", taskIds=[1, 2], **arguments
    )
    assert list_agenda_entries(client, "8 February", 21) == ["02-09", "02-23"]
    assert "skipped Tue 2027-02-16, details: Half term" in client.call("list_tasks")
    update_task(client, on="15 to 19 February", status="open", details="none")
    assert "dates" not in client.read_json("tasks.json")[0]


def test_update_rotation_starts_at_next_occurrence_and_preserves_override(client):
    create_task(client, "every sunday", who=["Al", "Bo"])
    update_task(client, on="17 January", who=["Maya"])
    assert list_agenda_entries(client) == ["01-10 Al", "01-17 Maya", "01-24 Al", "01-31 Bo"]
    update_task(client, who=["Cy", "Di", "Ed"])
    assert list_agenda_entries(client) == ["01-10 Cy", "01-17 Maya", "01-24 Ed", "01-31 Cy"]


def test_complete_and_reopen_in_any_order_restores_occurrences(client):
    create_task(client, "daily", who=["Al", "Bo"])
    entries_before = client.read_task_entries()
    for selector in "wednesday", "today", "tuesday":
        update_task(client, on=selector, status="done", by="Jo")
    assert list_agenda_entries(client, days=4) == ["01-07 Bo"]
    for selector in "wednesday", "tuesday", "today":
        update_task(client, on=selector, status="open")
    assert list_agenda_entries(client, days=4) == ["01-04 Al", "01-05 Bo", "01-06 Al", "01-07 Bo"]
    complete_at(client, "01-04T10:00")
    update_task(client, status="open")
    assert client.read_task_entries() == entries_before


def test_update_by_corrects_completed_occurrence_only(client):
    create_task(client, "daily", who=["Al", "Bo"])
    assert 'status="done"' in client.expect_error("update_task", taskId=1, by="Jo")
    complete_at(client, "01-04T10:00")
    assert "by Jo" in update_task(client, by="Jo")


def test_missed_occurrence_can_be_completed_or_rescheduled(client):
    create_task(client, "every monday")
    client.set_clock("2027-01-19T09:00")
    assert "done Mon 2027-01-04" in update_task(client, on="4 January", status="done")
    update_task(client, on="11 January", due="thursday")
    assert list_history(client, "missed") == []
    assert list_agenda_entries(client, days=3) == ["01-18", "01-21"]


@pytest.mark.parametrize(
    "edit",
    [
        {"who": ["Zed"]},
        {"who": "none"},
        {"repeat": "every friday at 7am"},
        {"repeat": "daily at 8am and 9pm"},
        {"repeat": "2 days after done"},
        {"repeat": "none"},
        {"description": "Other job", "place": "Shed", "details": "20 mg"},
        {"event": True},
        {"status": "deleted"},
    ],
)
@pytest.mark.parametrize("fields", [{}, {"who": ["Al", "Bo"], "due": "6pm", "details": "10 mg"}])
def test_update_task_preserves_history(client, fields, edit):
    create_task(client, "daily", **fields)
    complete_at(client, "01-05T18:00")
    client.set_clock("2027-01-08T13:00")
    history_before = [list_task_lines(client, status) for status in ("done", "missed")]
    update_task(client, **edit)
    assert [list_task_lines(client, status) for status in ("done", "missed")] == history_before
    assert list(map(len, history_before)) == [1, 3]


def list_task_lines(client, status):
    return re.findall(r"(?m)^#.*", client.call("list_tasks", status=status))


def test_update_repeat_preserves_past_event_occurrences(client):
    create_task(client, "every tuesday at 4pm", event=True)
    update_task(client.set_clock("2027-01-13T09:00"), repeat="every thursday at 5pm")
    assert list_agenda_entries(client, "2027-01-04", 14) == [
        "01-05 16:00",
        "01-12 16:00",
        "01-14 17:00",
    ]


def test_update_repeat_reports_dropped_overrides_and_time_change_preserves_them(client):
    create_task(client, "every tuesday")
    update_task(client, on="16 February", status="skipped", details="Half term")
    assert "dropped" not in update_task(client, repeat="every tuesday at 6pm")
    assert "02-16 18:00" not in list_agenda_entries(client, "1 February")
    assert "skipped Tue 2027-02-16 18:00, details: Half term" in update_task(
        client, repeat="wednesdays"
    )


def test_update_repeat_preserves_overdue_occurrences(client):
    create_task(client, "monthly", due="2026-11-01")
    update_task(client, due="15 January", repeat="monthly")
    assert list_agenda_entries(client) == ["11-01", "12-01", "01-15"]


def test_update_repeat_adds_time_from_today_and_new_bound_preserves_times(client):
    create_task(client.set_clock("2027-01-04T07:00"), "daily at 8am")
    complete_at(client, "01-04T08:00")
    update_task(client.set_clock("2027-01-04T12:00"), repeat="morning and evening")
    update_task(client, repeat="daily until tomorrow")
    assert list_agenda_entries(client) == ["01-04 18:00", "01-05 09:00", "01-05 18:00"]


def test_delete_recurring_task_preserves_history_until_second_delete(client):
    create_task(client, "daily")
    complete_at(client, "01-04T10:00")
    update_task(client, status="deleted")
    assert client.set_clock("2027-02-01").call("list_tasks").startswith("Tasks: 0 open, 1 done.")
    update_task(client, status="deleted")
    assert client.read_json("tasks.json") == []


def test_list_history_starts_with_totals(client):
    create_task(client, "daily", who=["Al", "Bo + Cy"])
    complete_at(client, "01-04T10:00")
    complete_at(client, "01-05T10:00")
    update_task(client, status="skipped")
    assert client.set_clock("2027-01-08T09:00").call("list_tasks", since="1 week ago").splitlines()[
        :3
    ] == [
        "Tasks since Fri 2027-01-01: 2 done, 1 skipped, 1 missed.",
        "By person: Bo 1 done, 1 missed; Cy 1 done, 1 missed; Al 1 done, 1 skipped.",
        "By task: Job 2 done, 1 skipped, 1 missed.",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"on": "13 January", "status": "skipped"}, "due Tue 2027-01-12"),
        ({"on": "January", "status": "done"}, "matches several occurrences"),
        ({"on": "January", "due": "friday"}, "matches several occurrences"),
        ({"on": "12 January", "status": "deleted"}, 'status="skipped"'),
        ({"on": "12 January", "repeat": "daily"}, "whole task"),
        ({"on": "12 January", "tags": ["a"]}, "whole task"),
        ({"on": "12 January", "due": "12 to 14 January"}, "is a date range"),
        ({"repeat": "twice a day"}, "Specify the times"),
        ({"repeat": "every 12 hours"}, "Specify the times"),
        ({"repeat": "every mon at 6pm and thu at 7pm"}, "Cannot parse"),
        ({"repeat": "daily at 8am and 8pm 14 times"}, "Specify a duration"),
    ],
)
def test_update_task_rejects_invalid_occurrence_or_repeat_arguments(
    client, arguments, expected_error
):
    create_task(client, "every tuesday")
    assert expected_error in client.expect_error("update_task", taskId=1, **arguments)


@pytest.mark.parametrize(
    "repeat",
    [
        "daily at 8am and 8pm",
        "twice a day at 8pm & 8am",
        "every 12 hours, at 08:00, 20:00",
        "at 8am and 8pm every day",
        "8am and 8pm",
    ],
)
def test_create_task_accepts_alternative_syntax_for_multiple_daily_times(client, repeat):
    assert "every day at 08:00, 20:00" in create_task(client, repeat)


def test_set_bin_rejects_repeat_with_times(make_client):
    assert "Cannot parse" in make_client().expect_error(
        "set_bin", bin_type="a", repeat="daily at 8am and 8pm"
    )


def test_manually_edited_overrides_are_applied_and_keep_unknown_keys(client):
    overrides = {"2027-01-12": {"dueTime": "5:30pm", "mine": 1}, "2027-01-19": {"skipped": True}}
    task = {"id": 1, "description": "Job", "repeat": "every Tuesday", "due": "2027-01-05"}
    client.write(
        "tasks.json", [task | {"dueTime": "16:30", "endTime": "17:15", "dates": overrides}]
    )
    assert list_agenda_entries(client, "12 January", 15) == [
        "01-12 17:30-18:15",
        "01-26 16:30-17:15",
    ]
    update_task(client, on="12 January", status="done")
    assert client.read_json("tasks.json")[0]["dates"]["2027-01-12"]["mine"] == 1
    client.write("tasks.json", [task | {"dates": overrides | {"2027-02-30": {}}}])
    assert "2027-02-30" in client.expect_error("list_tasks")


def test_update_repeat_with_start_date_keeps_old_rule_until_start(client):
    create_task(client, "every thursday 4:30 to 5pm", event=True)
    update_task(client, repeat="every tuesday at 5pm starting 19 January")
    assert list_agenda_entries(client, days=17) == [
        "01-07 16:30-17:00",
        "01-14 16:30-17:00",
        "01-19 17:00-17:30",
    ]


def test_move_series_to_later_date_reports_dropped_occurrences(client):
    create_task(client, "every thursday")
    text = update_task(client, due="12 January", repeat="every tuesday")
    assert "were dropped" in text and "Thu 2027-01-07" in text and "starting DATE" in text


def test_update_time_from_tomorrow_preserves_current_day_occurrence(client):
    create_task(client, "daily at 10am")
    update_task(client, due="tomorrow 9pm", repeat="daily")
    assert list_agenda_entries(client, days=2) == ["01-04 10:00", "01-05 21:00"]


def test_update_assignees_for_date_range_applies_rotation(client):
    create_task(client, "every sunday", who=["Al"])
    update_task(client, on="10 to 24 January", who=["Bo", "Cy"])
    assert list_agenda_entries(client) == ["01-10 Bo", "01-17 Cy", "01-24 Bo", "01-31 Al"]


def test_create_task_rejects_ambiguous_every_second_monday(client):
    assert "Use one of those forms" in client.expect_error(
        "create_task", description="a", repeat="every second Monday"
    )
    assert "2nd Monday" in create_task(client, "every second monday of the month")


def test_skip_date_range_preserves_completed_occurrences(client):
    create_task(client, "daily")
    complete_at(client, "01-04T09:00")
    update_task(client, on="4 to 6 January", status="skipped")
    assert list_history(client, "done") == ["01-04"]
    assert list_history(client, "skipped") == ["01-06", "01-05"]


def test_location_passed_with_completion_applies_only_to_that_occurrence(client):
    client.call("create_task", description="Walk", repeat="daily", place="the park")
    completed_line, next_line = client.call(
        "update_task", taskId=1, status="done", place="the beach"
    ).splitlines()
    assert "at the beach" in completed_line and "at the park" in next_line
    assert "at the beach) / Next: #1" in client.call("undo")


def test_old_rule_ends_at_start_date_not_at_first_new_occurrence(client):
    client.call("create_task", description="Swim", repeat="every wednesday")
    client.call("update_task", taskId=1, repeat="every thursday starting 11 January")
    assert [row["date"][5:] for row in client.list_open_rows(days=21)] == [
        "01-06",
        "01-14",
        "01-21",
    ]


def test_update_occurrence_response_identifies_scheduled_date(client):
    client.call("create_task", description="Swim", repeat="every wednesday")
    response = client.call("update_task", taskId=1, on="13 January", due="15 January")
    assert "due Fri 2027-01-15" in response and response.endswith("This is only for 2027-01-13.")
