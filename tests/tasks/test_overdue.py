"""When an uncompleted occurrence is overdue or missed, and how responses report it."""

import re

import pytest


def create_task(client, **arguments):
    return client.call("create_task", **{"description": "Hoover"} | arguments)


def list_overdue_dates(client):
    return [row["date"] for row in client.list_open_rows() if row["group"] == "overdue"]


@pytest.mark.parametrize(
    ("today", "expected"),
    [("2027-02-06", ["2027-01-15"]), ("2027-02-20", ["2027-01-15", "2027-02-12"])],
)
def test_unpaid_four_weekly_bill_remains_overdue(client, today, expected):
    response = create_task(client, repeat="every 4 weeks from 15 January")
    assert "if_missed=keep" in response
    assert list_overdue_dates(client.set_clock(today)) == expected
    assert "Overdue:\n#1 [ ] Hoover (" in client.call("get_agenda")


@pytest.mark.parametrize(
    ("today", "arguments"),
    [("2027-02-06", {}), ("2027-02-12", {"on": "today"}), ("2027-02-13", {"on": "yesterday"})],
)
def test_late_payment_completes_earliest_occurrence(client, today, arguments):
    create_task(client, repeat="every 4 weeks from 15 January")
    completed_line, next_line = (
        client.set_clock(today).call("complete_task", taskId=1, **arguments).splitlines()
    )
    assert "due Fri 2027-01-15, done" in completed_line
    assert "Next: #1 [ ] Hoover (medium, due Fri 2027-02-12" in next_line


@pytest.mark.parametrize(
    ("repeat", "expected"),
    [("every 27 days", "skip"), ("every 28 days", "keep"), ("every 1st and 15th", "skip")],
)
def test_default_if_missed_depends_on_interval(client, repeat, expected):
    assert f"if_missed={expected}:" in create_task(client, repeat=repeat)


def test_weekly_task_is_overdue_until_next_due_date_then_reported_missed(client):
    create_task(client, due="2027-01-31", repeat="weekly", who=["Sam", "Alex"])
    assert list_overdue_dates(client.set_clock("2027-02-06T23:59")) == ["2027-01-31"]
    assert list_overdue_dates(client.set_clock("2027-02-07T00:00")) == []
    agenda = client.call("get_agenda")
    assert "#1 [ ] Hoover (Alex, Sun 2027-01-31 was missed by Sam)" in agenda
    assert "1 missed in the last 7 days: #1 Hoover (1)." in agenda
    assert "Sun 2027-01-31 was missed by Sam) today" in client.call("list_tasks", status="open")
    assert "Sun 2027-01-31 was missed by Sam" in client.list_open_rows()[0]["details"]


def test_missed_count_uses_miss_time_and_applies_filters(client):
    create_task(client, due="2027-01-10", repeat="fortnightly", who=["Sam"])
    client.set_clock("2027-01-24").call("complete_task", taskId=1)
    client.set_clock("2027-01-30")
    assert "1 missed in the last 7 days" in client.call("list_tasks", due_by="yesterday")
    assert "missed in" not in client.call("list_tasks", due_by="yesterday", who="Alex")
    assert "missed in" not in client.set_clock("2027-01-31T00:01").call(
        "list_tasks", due_by="yesterday"
    )


def test_weekly_task_with_keep_accumulates_overdue_occurrences(client):
    create_task(client, due="2027-01-10", repeat="weekly", if_missed="keep")
    assert list_overdue_dates(client.set_clock("2027-01-25")) == [
        "2027-01-10",
        "2027-01-17",
        "2027-01-24",
    ]
    client.call("complete_task", taskId=1)
    assert "Already done" in client.call("complete_task", taskId=1)
    assert list_overdue_dates(client) == ["2027-01-17", "2027-01-24"]


def test_update_if_missed_to_skip_reports_missed_occurrences(client):
    create_task(client, due="2027-01-15", repeat="monthly")
    response = client.set_clock("2027-03-20").call("update_task", taskId=1, if_missed="skip")
    assert "Missed 2: 2027-02-15, 2027-01-15" in response
    assert list_overdue_dates(client) == ["2027-03-15"]


def test_missed_occurrence_is_reopened_only_with_keep(client):
    create_task(client, due="2027-01-10", repeat="weekly")
    reopen_arguments = {"taskId": 1, "on": "10 January", "status": "open"}
    assert 'only with if_missed="keep"' in client.set_clock("2027-01-17").call(
        "update_task", **reopen_arguments
    )
    client.call("update_task", taskId=1, if_missed="keep")
    client.call("update_task", **reopen_arguments)
    assert list_overdue_dates(client) == ["2027-01-10"]


@pytest.mark.parametrize("arguments", [{}, {"repeat": "2 weeks after done"}])
def test_if_missed_without_fixed_repeat_is_reported_as_ineffective(client, arguments):
    assert "has no effect" in create_task(client, due="friday", if_missed="skip", **arguments)


def test_last_occurrence_of_weekly_series_remains_overdue(client):
    create_task(client, due="2027-01-10", repeat="weekly 2 times")
    assert list_overdue_dates(client.set_clock("2027-03-01")) == ["2027-01-17"]


def test_update_repeat_without_due_preserves_unpaid_occurrence(client):
    create_task(client, due="2027-01-01", repeat="monthly")
    client.call("update_task", taskId=1, repeat="monthly on the 15th")
    assert list_overdue_dates(client.set_clock("2027-01-16")) == ["2027-01-01", "2027-01-15"]


def test_update_repeat_with_due_reports_replaced_overdue_occurrence(client):
    create_task(client, due="2027-01-01", repeat="monthly")
    response = client.call("update_task", taskId=1, due="15 January", repeat="monthly")
    assert "were dropped:\n#1 [ ] Hoover (medium, due Fri 2027-01-01" in response


@pytest.mark.parametrize("new_date", ["2027-02-01", "2027-02-10"])
def test_postponing_unpaid_occurrence_preserves_later_ones(client, new_date):
    create_task(client, due="2027-01-01", repeat="monthly")
    client.call("update_task", taskId=1, due=new_date)
    assert list_overdue_dates(client.set_clock("2027-02-20")) == ["2027-02-01", new_date]


def test_agenda_lists_each_overdue_task_once(client):
    create_task(client, description="Tax return", due="2026-10-01")
    create_task(
        client, description="Dinner money", due="2026-11-02", repeat="weekly", if_missed="keep"
    )
    agenda = client.call("get_agenda")
    assert "#2 [ ] Dinner money (9 overdue, the oldest due Mon 2026-11-02)\n#1 [ ] Tax" in agenda


def test_new_dose_times_add_no_dose_today_and_report_removed_end(client):
    client.set_clock("2027-01-04T07:55")
    create_task(client, repeat="daily at 8am and 8pm for 7 days")
    client.call("complete_task", taskId=1)
    client.set_clock("2027-01-04T08:30")
    response = client.call("update_task", taskId=1, repeat="daily at 9am and 9pm")
    assert "due Mon 2027-01-04 21:00" in response
    suggested_repeat = re.search(r'no longer ends on Sun 2027-01-10.*repeat="(.*)"', response)[1]
    client.call("update_task", taskId=1, repeat=suggested_repeat)
    assert len(client.list_open_rows(days=31)) == 13


@pytest.mark.parametrize("repeat", ["daily", "every weekday"])
def test_duplicate_completion_after_midnight_completes_one_occurrence(client, repeat):
    create_task(client, due="2027-01-04 22:00", repeat=repeat)
    assert "due Mon 2027-01-04 22:00" in client.set_clock("2027-01-05T00:10").call(
        "complete_task", taskId=1
    )
    assert "Already done" in client.set_clock("2027-01-05T00:30").call("complete_task", taskId=1)
    response = client.set_clock("2027-01-05T22:00").call("complete_task", taskId=1)
    assert response.startswith("Completed #1 [x] Hoover (medium, due Tue 2027-01-05 22:00")


def test_rotation_with_past_due_date_starts_at_that_date(client):
    create_task(client, due="2026-12-20", repeat="weekly", who=["Sam", "Alex", "Jo"])
    assert [(row["date"], row["who"]) for row in client.list_open_rows(days=7)] == [
        ("2027-01-03", "Jo"),
        ("2027-01-10", "Sam"),
    ]


@pytest.mark.parametrize("now", ["07:00", "09:00", "19:00", "21:00"])
@pytest.mark.parametrize(
    ("repeat", "dose_count"),
    [("daily at 8am and 8pm for 7 days", 14), ("daily at 8am, 2pm and 8pm for a week", 21)],
)
def test_bounded_repeat_has_full_occurrence_count_regardless_of_creation_time(
    make_client, now, repeat, dose_count
):
    create_task(make_client().set_clock(f"2027-01-04T{now}"), repeat=repeat)
    restarted_client = make_client().set_clock(f"2027-01-04T{now}")
    assert len(restarted_client.list_open_rows(days=31)) == dose_count
    assert f"{dose_count} missed" in restarted_client.set_clock("2027-02-01").call("list_tasks")


@pytest.mark.parametrize("writes_after_correction", [False, True])
def test_write_with_clock_one_year_ahead_preserves_future_occurrences(
    client, writes_after_correction
):
    create_task(client, due="2027-01-10", repeat="weekly", who=["Sam", "Alex", "Jo"])
    create_task(client, description="Swim", due="2027-01-05 16:00", repeat="weekly", event=True)
    expected = client.list_open_rows(days=31)
    client.set_clock("2028-01-04").call("complete_task", taskId=1)
    client.call("update_task", taskId=2, priority="low")
    assert client.set_clock("2027-01-04T09:00").list_open_rows(days=31) == expected
    if writes_after_correction:
        client.call("update_task", taskId=1, who=["Kit"])
        assert {row["who"] for row in client.list_open_rows(days=31)} == {"Kit", ""}
        assert "missed" not in client.read("tasks.json")
    assert list_overdue_dates(client.set_clock("2027-01-16")) == ["2027-01-10"]


def test_new_rule_records_overdue_occurrence_as_missed(client):
    create_task(client, due="today 7pm", repeat="every 2 days")
    client.set_clock("2027-01-07T10:00")
    assert "dropped" not in client.call("update_task", taskId=1, due="today 7pm", repeat="daily")
    missed_dates = re.findall(r"missed \w+ (\S+)", client.call("list_tasks", status="missed"))
    assert missed_dates == ["2027-01-06", "2027-01-04"]
