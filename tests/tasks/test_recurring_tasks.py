"""Lifecycle of a recurring task: completion, rescheduling, skipping, reopening and termination."""

import re

import pytest


def list_open_dates(client):
    return re.findall(r"\[ \] .*? \w+ (\d{4}-\d\d-\d\d)", client.call("list_tasks", status="open"))


def complete_occurrences(client, max_count):
    """Complete up to `max_count` occurrences of task 1 on their due dates. Return those dates."""
    completed_dates = []
    while len(completed_dates) < max_count and (remaining_dates := list_open_dates(client)):
        completed_dates.append(remaining_dates[0])
        assert "Completed" in client.set_clock(f"{remaining_dates[0]}T12:00").call(
            "complete_task", taskId=1
        )
    return completed_dates


@pytest.mark.parametrize(
    ("repeat", "due", "completion_dates", "expected_next_dates"),
    [
        ("monthly", "2027-01-31", ["2027-01-31", "2027-02-28"], ["2027-02-28", "2027-03-31"]),
        ("daily", "2027-01-04", ["2027-01-09"], ["2027-01-10"]),
        ("weekly", "2027-01-08", ["2027-01-04", "2027-01-14"], ["2027-01-15", "2027-01-22"]),
        ("6 weeks after done", "2027-01-04", ["2027-01-06"], ["2027-02-17"]),
        ("6 weeks after done", "2027-01-20", ["2027-01-06"], ["2027-02-17"]),
        ("6 weeks after done", "2027-02-20", ["2027-01-04"], ["2027-02-15"]),
        ("every mon, thu", "", ["2027-01-04", "2027-01-07"], ["2027-01-07", "2027-01-11"]),
        ("every 2 weeks on friday", "", ["2027-01-08"], ["2027-01-22"]),
    ],
)
def test_complete_recurring_task_leaves_exactly_one_next_occurrence(
    client, repeat, due, completion_dates, expected_next_dates
):
    client.call("create_task", description="chore", repeat=repeat, due=due)
    for completion_date, expected in zip(completion_dates, expected_next_dates, strict=True):
        assert expected in client.set_clock(f"{completion_date}T09:00").call(
            "complete_task", match="chore"
        )
        assert [(task["id"], task["due"]) for task in client.read_json("tasks.json")] == [
            (1, expected)
        ]


@pytest.mark.parametrize(
    ("repeat", "expected_next_date"),
    [("every 3 months", "2027-04-08"), ("every 2 weeks on fri", "2027-01-22")],
)
def test_update_due_preserves_recurrence_rule(client, repeat, expected_next_date):
    client.call("create_task", description="a", repeat=repeat, due="friday")
    client.call("update_task", taskId=1, due="2027-01-11")
    assert expected_next_date in client.call("complete_task", taskId=1)


@pytest.mark.parametrize(
    ("repeat", "new_due", "expected_next_date"),
    [
        ("every fri", "2027-01-07", "2027-01-15"),
        ("every 2 weeks on fri", "2027-01-15", "2027-01-22"),
    ],
)
def test_rescheduled_occurrence_is_not_duplicated(client, repeat, new_due, expected_next_date):
    client.call("create_task", description="a", repeat=repeat)
    client.call("update_task", taskId=1, due=new_due)
    assert f"due Fri {expected_next_date}" in client.set_clock(new_due).call(
        "complete_task", taskId=1
    )


@pytest.mark.parametrize("repeat", ["monthly", "monthly on the 1st"])
@pytest.mark.parametrize(
    "new_due_dates", [["2027-02-04"], ["2027-01-20"], ["2027-01-29", "2027-02-10"]]
)
def test_update_due_reschedules_only_current_occurrence(client, repeat, new_due_dates):
    client.call("create_task", description="Rent", repeat=repeat, due="2027-02-01")
    for due in new_due_dates:
        assert "next is Mon 2027-03-01" in client.call("update_task", taskId=1, due=due)
    assert complete_occurrences(client, 3) == [new_due_dates[-1], "2027-03-01", "2027-04-01"]


def test_reschedule_clamped_month_end_preserves_day_31_anchor(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2027-01-31")
    client.call("complete_task", taskId=1)
    client.call("update_task", taskId=1, due="2027-02-26")
    assert complete_occurrences(client, 4) == [
        "2027-02-26",
        "2027-03-31",
        "2027-04-30",
        "2027-05-31",
    ]


def test_update_due_with_repeat_restarts_series(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2027-02-01")
    client.call("update_task", taskId=1, due="2027-02-02")
    client.call("update_task", taskId=1, due="2027-02-04", repeat="monthly")
    assert complete_occurrences(client, 3) == ["2027-02-04", "2027-03-04", "2027-04-04"]


def test_update_end_bound_after_reschedule_preserves_scheduled_dates(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2027-02-01")
    client.call("update_task", taskId=1, due="2027-02-04")
    client.call("update_task", taskId=1, repeat="monthly until 15 April")
    assert complete_occurrences(client, 9) == ["2027-02-04", "2027-03-01", "2027-04-01"]


def test_update_repeat_weekday_changes_due_date(client):
    client.call("create_task", description="Hoover", repeat="every tuesday")
    assert "due Fri 2027-01-08" in client.call("update_task", taskId=1, repeat="every friday")


def test_postpone_skips_intermediate_occurrences(client):
    client.call("create_task", description="Mow", repeat="every friday")
    assert "moved past 3" in client.call("update_task", taskId=1, due="2027-02-02")
    assert complete_occurrences(client, 2) == ["2027-02-02", "2027-02-05"]


def test_clear_due_is_rejected_for_recurring_task(client):
    client.call("create_task", description="Mow", repeat="weekly")
    assert 'repeat="none"' in client.expect_error("update_task", taskId=1, due="none")


@pytest.mark.parametrize(
    ("anchor", "expected_next_date"),
    [("2027-01-09", "2027-01-23"), ("2027-01-14", "2027-01-28"), ("2027-01-15", "2027-01-15")],
)
def test_format_1_anchor_under_one_week_ahead_is_treated_as_scheduled_date(
    client, anchor, expected_next_date
):
    weekday = {"09": "Saturday", "14": "Thursday", "15": "Friday"}[anchor[-2:]]
    task = {"id": 1, "description": "a", "due": "2027-01-08", "anchor": anchor}
    client.write("tasks.json", [task | {"repeat": f"every 2 weeks on {weekday}"}])
    assert complete_occurrences(client, 2) == ["2027-01-08", expected_next_date]


def test_manually_edited_due_date_overrides_stale_anchor(client):
    task = {"id": 1, "description": "a", "due": "2027-02-10", "anchor": "2027-01-31"}
    client.write("tasks.json", [task | {"repeat": "every month"}])
    assert complete_occurrences(client, 2) == ["2027-02-10", "2027-03-10"]


@pytest.mark.parametrize(
    ("repeat", "due", "expected_next_date"),
    [
        ("monthly", "2026-12-01", "2027-01-01"),
        ("every 30 days", "2026-12-01", "2026-12-31"),
        ("first friday of the month", "2026-12-04", "2027-01-01"),
        ("last working day of the month", "2026-11-30", "2026-12-31"),
        ("yearly", "2024-06-01", "2025-06-01"),
    ],
)
def test_late_completion_of_monthly_or_longer_repeat_misses_no_occurrence(
    client, repeat, due, expected_next_date
):
    client.call("create_task", description="Rent", repeat=repeat, due=due)
    assert "Missed" not in client.set_clock("2027-01-05").call("complete_task", taskId=1)
    assert list_open_dates(client)[0] == expected_next_date


@pytest.mark.parametrize(
    ("repeat", "missed_count", "expected_next_date"),
    [
        ("daily", 35, "2027-01-06"),
        ("weekly", 5, "2027-01-12"),
        ("every 3 weeks", 1, "2027-01-12"),
        ("every 1st and 15th", 2, "2027-01-15"),
        ("monthly; every friday", 5, "2027-01-08"),
    ],
)
def test_late_completion_of_shorter_repeat_advances_and_reports_missed_count(
    client, repeat, missed_count, expected_next_date
):
    client.set_clock("2026-12-01").call(
        "create_task", description="Sweep", repeat=repeat, due="today"
    )
    assert f"Missed {missed_count}:" in client.set_clock("2027-01-05T09:00").call(
        "complete_task", taskId=1
    )
    assert list_open_dates(client) == [expected_next_date]


def test_after_done_interval_starts_at_specified_completion_date(client):
    client.call("create_task", description="Descale", repeat="2 weeks after done", due="friday")
    client.call("complete_task", taskId=1, on="saturday")
    assert list_open_dates(client) == ["2027-01-16"]


def test_seasonal_task_completed_out_of_season_has_next_occurrence(client):
    repeat = "every year when done from March to May"
    client.call("create_task", description="Service the mower", repeat=repeat, due="1 May")
    client.set_clock("2027-06-02").call("complete_task", taskId=1)
    assert len(list_open_dates(client)) == 1


@pytest.mark.parametrize(
    ("repeat", "expected_dates"),
    [
        ("daily for 3 days", ["2027-01-04", "2027-01-05", "2027-01-06"]),
        ("every friday 2 times", ["2027-01-08", "2027-01-15"]),
        ("weekly until 11 January", ["2027-01-04", "2027-01-11"]),
        ("daily until today", ["2027-01-04"]),
        ("3 days after done 3 times", ["2027-01-04", "2027-01-07", "2027-01-10"]),
        ("weekly starting 10 March 2 times", ["2027-03-10", "2027-03-17"]),
    ],
)
def test_bounded_repeat_ends_after_last_occurrence(client, repeat, expected_dates):
    client.call("create_task", description="Pills", repeat=repeat)
    assert complete_occurrences(client, 9) == expected_dates


@pytest.mark.parametrize("count_clause", ["5 times", "for 2 weeks"])
def test_end_date_terminates_repeat_before_count_is_reached(client, count_clause):
    client.call("create_task", description="Pills", repeat=f"daily until tuesday {count_clause}")
    assert complete_occurrences(client, 9) == ["2027-01-04", "2027-01-05"]


def test_initial_due_date_counts_toward_occurrence_count(client):
    client.call("create_task", description="Physio", due="today", repeat="every friday 3 times")
    assert len(complete_occurrences(client, 9)) == 3


def test_seasonal_repeat_resumes_next_year(client):
    client.call("create_task", description="Feed", repeat="monthly from March to April")
    assert complete_occurrences(client, 3) == ["2027-03-04", "2027-04-04", "2028-03-04"]


def test_multiple_clauses_share_initial_anchor(client):
    client.call("create_task", description="a", repeat="every 2 weeks; every 6th")
    assert complete_occurrences(client, 4) == [
        "2027-01-04",
        "2027-01-06",
        "2027-01-18",
        "2027-02-01",
    ]


def test_next_occurrence_inherits_all_fields(client):
    fields = {"priority": "high", "tags": ["pets"], "who": ["Sam"], "remind_days": 2}
    client.call("create_task", description="Worm", due="fri 18:30", repeat="weekly", **fields)
    client.call("update_task", taskId=1, due="saturday")
    assert client.call("complete_task", taskId=1).splitlines()[1] == (
        "Next: #1 [ ] Worm (high, due Fri 2027-01-15 18:30, every week, who: Sam, "
        "remind 2 days ahead, tags: pets)"
    )


@pytest.mark.parametrize(
    ("repeat", "expected"),
    [
        ("every weekday at 7:15am", "due Tue 2027-01-05 07:15, every weekday"),
        ("every evening", "due Mon 2027-01-04 18:00, every day"),
        ("fridays at 6pm until 1 March", "due Fri 2027-01-08 18:00, every Friday until"),
    ],
)
def test_create_task_parses_time_in_repeat(client, repeat, expected):
    assert expected in client.call("create_task", description="a", repeat=repeat)


def test_skipped_occurrence_is_not_listed_as_completed(client):
    client.call("create_task", description="Mow", repeat="every friday")
    client.call("update_task", match="mow", status="skipped")
    assert list_open_dates(client) == ["2027-01-15"]
    assert client.call("list_tasks", status="done") == "Tasks: none."
    assert "skipped Fri 2027-01-08" in client.call("list_tasks", status="skipped")
    assert "due Fri 2027-01-15, done" in client.set_clock("2027-01-15").call(
        "complete_task", match="mow"
    )


def test_skip_previous_day_occurrence_leaves_current_day_open(client):
    client.call("create_task", description="Sweep", repeat="daily", due="yesterday")
    client.call("update_task", taskId=1, on="yesterday", status="skipped")
    assert list_open_dates(client) == ["2027-01-04"]


def test_early_skip_of_after_done_task_adds_interval_to_due_date(client):
    client.call("create_task", description="Descale", repeat="2 weeks after done", due="friday")
    client.call("update_task", taskId=1, status="skipped")
    assert list_open_dates(client) == ["2027-01-22"]


def test_late_skip_of_after_done_task_adds_interval_to_skip_date(client):
    client.call("create_task", description="Descale", repeat="2 weeks after done", due="friday")
    client.set_clock("2027-02-01").call("update_task", taskId=1, status="skipped")
    assert list_open_dates(client) == ["2027-02-15"]


@pytest.mark.parametrize("status", ["done", "skipped"])
@pytest.mark.parametrize(
    ("repeat", "expected_dates"),
    [
        ("monthly", ["2027-01-31", "2027-02-28", "2027-03-31"]),
        ("every 2 weeks on sunday", ["2027-01-31", "2027-02-14", "2027-02-28"]),
        ("2 days after done 2 times", ["2027-01-31", "2027-02-02"]),
        ("daily 1 time", ["2027-01-31"]),
    ],
)
def test_reopen_restores_occurrence_and_recurrence_rule(client, status, repeat, expected_dates):
    client.call("create_task", description="a", repeat=repeat, due="2027-01-31")
    client.call("update_task", taskId=1, status=status)
    client.call("update_task", taskId=1, status="open")
    assert complete_occurrences(client, 3) == expected_dates


def test_reopen_last_counted_after_done_occurrence_adds_no_occurrence(client):
    client.call("create_task", description="Spray", repeat="2 days after done 2 times")
    assert complete_occurrences(client, 9) == ["2027-01-04", "2027-01-06"]
    client.call("update_task", taskId=1, status="open")
    assert complete_occurrences(client, 9) == ["2027-01-06"]


def create_task_with_two_completions(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2026-12-01")
    client.call("complete_task", taskId=1)
    client.set_clock("2027-01-05").call("complete_task", taskId=1)


def test_reopen_older_occurrence_leaves_later_occurrence_completed(client):
    create_task_with_two_completions(client)
    client.call("update_task", taskId=1, on="1 December", status="open")
    assert complete_occurrences(client, 2) == ["2026-12-01", "2027-02-01"]


def test_reopen_twice_restores_both_occurrences(client):
    create_task_with_two_completions(client)
    for _ in range(2):
        client.call("update_task", taskId=1, status="open")
    open_dates = [row["date"] for row in client.list_open_rows()]
    assert open_dates == ["2026-12-01", "2027-01-01"]


def test_reopen_preserves_edits_to_next_occurrence(client):
    client.call("create_task", description="Rent", repeat="monthly")
    client.call("complete_task", taskId=1)
    client.call("update_task", taskId=1, description="Rent, to the new account 1234")
    client.call("update_task", taskId=1, status="open")
    assert "new account 1234" in client.call("get_agenda", date="4 February")


def test_reopen_preserves_other_task_with_same_description(client):
    client.call("create_task", description="Water the plants", due="today", who=["Sam"])
    client.call("complete_task", taskId=1)
    client.set_clock("2027-01-20")
    client.call("create_task", description="Water the plants", repeat="every friday", who=["Alex"])
    client.call("update_task", taskId=1, status="open")
    assert list_open_dates(client) == ["2027-01-04", "2027-01-22"]


def test_recurring_event_advances_without_write(client):
    client.call("create_task", description="Choir", repeat="every tuesday at 7pm", event=True)
    files_before = client.read_files()
    assert "event on Tue 2027-02-02 19:00" in client.set_clock("2027-01-27").call("list_tasks")
    assert client.set_clock("2027-02-02").call("list_tasks").endswith(" today")
    assert client.read_files() == files_before


def test_yearly_event_on_29_february_occurs_in_non_leap_years(client):
    client.call("create_task", description="Jo", due="2000-02-29", repeat="yearly", event=True)
    assert "2027-02-28" in client.call("update_task", taskId=1, priority="high")
    assert "2028-02-29" in client.set_clock("2027-03-01").call("list_tasks")


def test_skip_recurring_event_applies_to_upcoming_occurrence(client):
    client.call("create_task", description="Choir", repeat="every tuesday", event=True)
    client.set_clock("2027-01-27").call("update_task", match="choir", status="skipped")
    assert list_open_dates(client) == ["2027-02-09"]


def test_complete_past_yearly_event_preserves_next_occurrence(client):
    client.call(
        "create_task", description="Mum's birthday", due="today", repeat="yearly", event=True
    )
    client.set_clock("2027-01-05").get_result("complete_task", match="birthday", on="yesterday")
    assert "Mum's birthday" in client.call("get_agenda", date="2028-01-04")


def test_complete_event_twice_in_one_day_preserves_next_occurrence(client):
    client.call("create_task", description="Choir", repeat="weekly", event=True)
    client.get_result("complete_task", match="choir")
    client.get_result("complete_task", match="choir")
    assert "Choir" in client.call("get_agenda", date="next monday")
