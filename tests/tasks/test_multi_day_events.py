"""Recurring events that last past midnight, shift cycles and anniversaries."""

import re

import icalendar
import pytest


def create_event(client, due, repeat="", description="Custody"):
    return client.call("create_task", description=description, due=due, repeat=repeat, event=True)


def list_date_ranges(client, date="2027-01-04", days=31):
    rows = client.list_open_rows(date=date, days=days)
    return [(row["date"][5:], row["lastDate"][5:], *row["times"]) for row in rows]


def list_day_entries(client, date):
    """Return the agenda's task lines for `date`, without their details."""
    return re.findall(r"(?m)^#\d+ ([^(\n]*\w)", client.call("get_agenda", date=date))


@pytest.fixture
def custody_client(client):
    create_event(client, "friday 5pm to sunday 6pm", "every 2 weeks")
    return client


@pytest.mark.parametrize("today", ["2027-01-04", "2027-01-23", "2027-03-01"])
def test_recurring_range_appears_on_each_of_its_days(custody_client, today):
    custody_client.set_clock(today).call("update_task", taskId=1, place="Dad's")
    entries = [list_day_entries(custody_client, f"2027-01-{day}") for day in range(21, 26)]
    assert entries == [[], ["from 17:00 Custody"], ["Custody"], ["until 18:00 Custody"], []]


def test_recurring_range_has_one_record_and_one_exported_event(custody_client):
    custody_client.set_clock("2027-01-12").call("update_task", taskId=1, place="Dad's")
    [task] = custody_client.read_json("tasks.json")
    assert list(task["dates"]) == ["2027-01-08"]
    assert (task["due"], task["endDate"]) == ("2027-01-22", "2027-01-24")
    custody_client.call("export_calendar")
    calendar = icalendar.Calendar.from_ical((custody_client.path / "household.ics").read_bytes())
    january_events = [event for event in calendar.events if str(event.start) < "2027-02"]
    assert [f"{event.start:%d %H}-{event.end:%d %H}" for event in january_events] == ["22 17-24 18"]


@pytest.mark.parametrize("selected_date", ["22 January", "23 January", "24 January"])
def test_move_selected_by_any_day_preserves_duration(custody_client, selected_date):
    custody_client.call("update_task", taskId=1, on=selected_date, due="29 January")
    assert list_date_ranges(custody_client) == [
        ("01-08", "01-10", "17:00", "18:00"),
        ("01-29", "01-31", "17:00", "18:00"),
    ]


def test_new_range_for_one_occurrence_changes_no_other(custody_client):
    custody_client.call("update_task", taskId=1, on="9 January", due="8 Jan 5pm to 11 Jan 8am")
    assert list_date_ranges(custody_client) == [
        ("01-08", "01-11", "17:00", "08:00"),
        ("01-22", "01-24", "17:00", "18:00"),
    ]


@pytest.mark.parametrize(
    "change", [{"status": "deleted"}, {"due": "saturday 9am to 5pm", "repeat": "weekly"}]
)
def test_series_change_preserves_past_duration(custody_client, change):
    custody_client.set_clock("2027-01-12").call("update_task", taskId=1, **change)
    assert list_date_ranges(custody_client, "2027-01-10", 1) == [
        ("01-08", "01-10", "17:00", "18:00")
    ]


def test_range_longer_than_interval_is_rejected(client):
    error = client.expect_error(
        "create_task", description="Camp", due="13 to 17 May", repeat="daily", event=True
    )
    assert "must end before the next" in error


@pytest.mark.parametrize("repeat", ["", "weekly"])
def test_overnight_event_in_progress_appears_first_on_next_day(client, repeat):
    create_event(client, "23 January 7am", description="Run")
    create_event(client, "22 January 9pm to 7:30am", repeat, "Shift")
    client.set_clock("2027-01-23T06:00")
    assert list_day_entries(client, "today") == ["until 07:30 Shift", "07:00 Run"]


def test_event_that_ends_at_midnight_adds_no_day(client):
    create_event(client, "22 January 21:00 to 00:00")
    assert list_date_ranges(client) == [("01-22", "01-22", "21:00", "00:00")]


def test_move_after_overnight_event_ends_selects_next_occurrence(client):
    create_event(client, "monday 9pm to 7:30am", "weekly")
    response = client.set_clock("2027-01-05T10:00").call("update_task", taskId=1, due="12 January")
    assert "Tue 2027-01-12 21:00 to Wed 2027-01-13 07:30" in response
    assert [row[0] for row in list_date_ranges(client, days=15)] == ["01-04", "01-12", "01-18"]


@pytest.mark.parametrize("repeat", ["4 days on, 4 off", "4 on 4 off", "four nights on, four off"])
@pytest.mark.parametrize("today", ["2027-01-04", "2027-01-06", "2027-01-14"])
def test_on_off_cycle_retains_phase_after_writes(client, repeat, today):
    assert "4 days on, 4 off" in create_event(client, "monday 7am to 7pm", repeat)
    client.set_clock(today).call("update_task", taskId=1, place="Ward 3")
    days = [int(row[0][3:]) for row in list_date_ranges(client, days=24)]
    assert days == [4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23]


def test_birthday_states_age_and_stores_no_earlier_year(client):
    assert "event on Tue 2027-02-02, every year, 8 years" in create_event(
        client, "2 February 2019", "yearly"
    )
    assert "dates" not in client.read_json("tasks.json")[0]
    client.set_clock("2027-06-01").call("update_task", taskId=1, remind_days=7)
    assert "Custody (9 years)" in client.call("get_agenda", date="2028-02-02")


def test_update_due_with_earlier_year_corrects_age(client):
    create_event(client, "2 February 2019", "yearly")
    assert "2027-02-02, every year, 9 years" in client.call(
        "update_task", taskId=1, due="2 February 2018"
    )


def test_leap_day_birthday_returns_to_29_february(client):
    assert "2027-02-28, every year, 7 years" in create_event(client, "2020-02-29", "yearly")
    assert "(8 years)" in client.call("get_agenda", date="2028-02-29")


def test_yearly_event_without_past_year_states_no_age(client):
    create_event(client, "2 February", "yearly")
    assert "year" not in client.call("get_agenda", date="2029-02-02")


@pytest.mark.parametrize(
    ("dates", "expected"), [("6 January", [4, 5, 7]), ("5 to 6 January", [4, 7])]
)
def test_skip_selects_night_shifts_by_start_date(client, dates, expected):
    create_event(client, "monday 7pm to 7am", "4 days on, 4 off")
    client.call("update_task", taskId=1, on=dates, status="skipped")
    assert [int(row[0][3:]) for row in list_date_ranges(client, days=7)] == expected


@pytest.mark.parametrize(
    ("due", "repeat", "expected"),
    [
        ("5 March 1990", "yearly", "Fri 2027-03-05, every year, 37 years"),
        ("2026-12-29", "weekly", "Tue 2027-01-05, every week"),
    ],
)
def test_repeat_added_to_past_event_preserves_its_day(client, due, repeat, expected):
    create_event(client, due)
    assert expected in client.call("update_task", taskId=1, repeat=repeat)


def test_skip_before_later_rule_can_be_reopened(custody_client):
    custody_client.call("update_task", taskId=1, on="22 January", status="skipped")
    response = custody_client.call(
        "update_task", taskId=1, repeat="every 3 weeks starting 26 March"
    )
    assert "dropped" not in response
    custody_client.call("update_task", taskId=1, on="22 January", status="open")
    assert list_date_ranges(custody_client)[1] == ("01-22", "01-24", "17:00", "18:00")
