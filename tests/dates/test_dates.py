"""Parsing of dates, times, date ranges and seasons."""

import datetime as dt
import random
from zoneinfo import ZoneInfo

import pytest
from dateutil.relativedelta import relativedelta, weekday

from server import ToolError, parse_date, parse_date_range, parse_season

MONDAY = dt.date(2027, 1, 4)
WEDNESDAY = dt.datetime(2027, 1, 6, 9, tzinfo=dt.UTC)
WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
parse_iso_date = dt.date.fromisoformat


def resolve_date(text, now=WEDNESDAY, *, looks_back=False):
    """Parse `text` relative to `now`. Return its ISO date and optional time, or "rejected"."""
    try:
        date_range = parse_date_range(text, now, now.tzinfo, looks_back=looks_back)
    except ToolError:
        return "rejected"
    return f"{date_range.day} {date_range.time:%H:%M}" if date_range.time else str(date_range.day)


@pytest.mark.parametrize(
    ("expected", "inputs"),
    [
        ("2027-01-04", ["today", " Today ", "monday", "in 0 days"]),
        ("2027-01-03", ["yesterday", "1 day ago"]),
        ("2027-01-05", ["tomorrow", "Tues"]),
        ("2027-01-10", ["sunday"]),
        ("2027-01-25", ["in 3 weeks", "in three weeks", "25/01/2027", "1/25/2027", "25.1.2027"]),
        ("2027-04-04", ["in 3 months", "04/04/2027"]),
        (
            "2027-01-08",
            [
                "2027-01-08",
                "8 Jan 2027",
                "January 8th, 2027",
                "Fri 2027-01-08",
                "2027/1/8",
                "20270108",
            ],
        ),
        (
            "2027-01-08",
            ["Friday, 8th of January 2027", "08-Jan-2027", "2027-01-08T00:00:00", "2027‑01‑08"],
        ),
    ],
)
def test_parse_date_accepts_unambiguous_formats(expected, inputs):
    assert {text: parse_date(text, MONDAY) for text in inputs} == dict.fromkeys(
        inputs, parse_iso_date(expected)
    )


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("03/04/2027", "ambiguous"),
        ("2027-02-30", "not a valid date"),
        ("Sat 2027-01-08", "wrong weekday"),
        ("8 Janissary", "Cannot parse"),
        ("8/1/27", "Cannot parse"),
        ("next friday or so", "Cannot parse.*Today is Mon 2027-01-04"),
        ("0001-01-01", "outside"),
        ("in 9999 years", "not a valid date"),
    ],
)
def test_parse_date_rejects_invalid_input_with_cause(text, expected_error):
    with pytest.raises(ToolError, match=expected_error):
        parse_date(text, MONDAY)


def test_parse_weekday_with_looks_back_returns_past_date():
    assert parse_date("friday", MONDAY, looks_back=True) == parse_iso_date("2027-01-01")


def test_parse_season_supports_range_across_year_boundary():
    dates = ["2027-10-31", "2027-11-01", "2028-02-29", "2028-03-01"]
    assert [parse_season("11-01..02-29").contains_date(parse_iso_date(date)) for date in dates] == [
        False,
        True,
        True,
        False,
    ]
    with pytest.raises(ToolError, match="MM-DD"):
        parse_season("13-01..02-30")


@pytest.mark.parametrize(
    ("expected", "inputs"),
    [
        ("2026-12-28", ["last week", "start of last week"]),
        ("2026-12-30", ["last wednesday", "a week ago"]),
        ("2027-01-01", ["last friday", "friday last week"]),
        ("2027-01-06", ["weds", "this wednesday"]),
        ("2027-01-08", ["this friday", "by Friday", "day after tomorrow", "this coming fri"]),
        ("2027-01-09", ["this weekend", "at the weekend", "3 days from now"]),
        ("2027-01-10", ["end of the week", "this week"]),
        ("2027-01-11", ["next week", "beginning of next week", "next monday"]),
        ("2027-01-12", ["next tuesday", "tuesday next week", "next week on tues"]),
        ("2027-01-13", ["next wednesday", "in a week's time"]),
        ("2027-01-15", ["next friday", "a week on friday", "the 15th", "friday 15th"]),
        ("2027-01-16", ["next weekend"]),
        ("2027-01-20", ["in a fortnight", "2 weeks from now"]),
        ("2027-01-29", ["last friday of the month"]),
        ("2027-01-31", ["end of month", "31st", "last day of the month"]),
        ("2027-02-01", ["next month", "first monday of february"]),
        ("2027-02-28", ["end of next month", "1 month after 31 jan", "end of Feb"]),
        ("2027-03-15", ["15 March", "march 15th", "the 15th of March", "15/3"]),
        ("2027-12-23", ["2 days before christmas"]),
        ("2027-12-31", ["end of the year", "New Year's Eve"]),
        ("2028-01-05", ["5 january"]),
        ("2028-02-29", ["29 feb"]),
    ],
)
def test_natural_language_date_resolves_to_expected_date(expected, inputs):
    assert {text: resolve_date(text) for text in inputs} == dict.fromkeys(inputs, expected)


@pytest.mark.parametrize(
    ("expected", "inputs"),
    [
        ("2027-01-06 11:00", ["in 2 hours", "in 120 minutes", "11am"]),
        ("2027-01-06 12:00", ["12pm", "today at noon", "12:00 this afternoon"]),
        ("2027-01-06 20:00", ["tonight", "tonight at 8", "this evening at 8pm"]),
        ("2027-01-07 00:15", ["12:15am tomorrow"]),
        ("2027-01-07 09:00", ["tomorrow 9am", "9 a.m. tomorrow", "tomorrow morning at 9"]),
        ("2027-01-08 18:30", ["fri 18:30", "6.30pm friday", "Friday, 6:30 PM", "fri 18h30"]),
        ("2027-01-09 17:00", ["in 3 days at 5pm", "saturday at 17", "sat afternoon at 5"]),
        ("2027-03-06 04:30", ["2027-03-05T23:30-05:00", "2027-03-06T04:30:00.000Z"]),
        ("2027-03-15 19:15", ["15 march 2027 at 7:15 pm", "2027-03-15 19:15"]),
    ],
)
def test_time_is_parsed_before_or_after_date(expected, inputs):
    assert {text: resolve_date(text) for text in inputs} == dict.fromkeys(inputs, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("15 March", "2026-03-15"),
        ("the 15th", "2026-12-15"),
        ("wednesday", "2027-01-06"),
        ("the weekend", "2027-01-02"),
        ("this week", "2027-01-04"),
        ("last month", "2026-12-01"),
        ("3 days", "2027-01-03"),
    ],
)
def test_relative_date_with_looks_back_resolves_to_most_recent_match(text, expected):
    assert resolve_date(text, looks_back=True) == expected


def test_on_sunday_this_weekend_resolves_to_today_and_next_week_to_tomorrow():
    sunday = WEDNESDAY.replace(day=10)
    assert resolve_date("this weekend", sunday) == "2027-01-10"
    assert resolve_date("next week", sunday) == "2027-01-11"


def test_weekend_with_looks_back_on_saturday_resolves_to_current_weekend():
    assert resolve_date("the weekend", WEDNESDAY.replace(day=9), looks_back=True) == "2027-01-09"


def test_parse_29_february_skips_non_leap_century_year():
    assert parse_date("29 feb", parse_iso_date("2096-03-01")) == parse_iso_date("2104-02-29")


def test_relative_hours_use_elapsed_time_across_dst_transition():
    now = dt.datetime(2027, 3, 28, 0, 30, tzinfo=ZoneInfo("Europe/London"))
    assert resolve_date("in 2 hours", now) == "2027-03-28 03:30"


@pytest.mark.parametrize(
    "text",
    [
        "monday and tuesday",
        "not friday",
        "every friday",
        "mid march",
        "in 1.5 weeks",
        "in 3 working days",
        "friday 13th",
        "5th friday of february",
        "3/4",
        "12/11",
        "tomorrow at 7",
        "tomorrow at 12",
        "tomorrow 9-10",
        "tomorrow 9am or 10am",
        "tomorrow 9am EST",
        "tomorrow 13pm",
        "tomorrow 0pm",
        "friday 25:00",
    ],
)
def test_partially_parsed_date_is_rejected_with_current_date(text):
    with pytest.raises(ToolError, match="Today is Wed 2027-01-06"):
        parse_date_range(text, WEDNESDAY, dt.UTC)


@pytest.mark.parametrize(
    ("text", "accepted_results"),
    [
        ("tonight at 12", ["2027-01-06 23:59", "2027-01-07 00:00"]),
        ("tonight at 1", ["2027-01-07 01:00"]),
        ("friday night at 12:30", ["2027-01-09 00:30"]),
    ],
)
def test_night_time_after_midnight_is_not_parsed_as_midday(text, accepted_results):
    assert resolve_date(text) in [*accepted_results, "rejected"]


@pytest.mark.parametrize("text", ["tomorrow morning at 9pm", "tomorrow evening 7am"])
def test_time_contradicting_day_period_is_rejected(text):
    assert resolve_date(text) == "rejected"


@pytest.mark.parametrize("text", ["the 1st of the month", "first monday of the month"])
def test_elapsed_day_of_month_resolves_to_next_month(text):
    assert resolve_date(text) == "2027-02-01"


@pytest.mark.parametrize("seed", range(3))
def test_relative_dates_match_relativedelta(seed):
    rng = random.Random(seed)
    for _ in range(100):
        today = dt.date(2020, 1, 1) + dt.timedelta(rng.randrange(5000))
        count, weekday_index, ordinal_number = (
            rng.randint(1, 30),
            rng.randrange(7),
            rng.randint(1, 4),
        )
        unit = rng.choice(["days", "weeks", "months", "years"])
        weekday_name, next_monday = (
            WEEKDAY_NAMES[weekday_index],
            today + relativedelta(days=1, weekday=0),
        )
        ordinal = ("first", "second", "third", "fourth")[ordinal_number - 1]
        expected = {
            f"in {count} {unit}": today + relativedelta(**{unit: count}),
            f"{count} {unit} ago": today - relativedelta(**{unit: count}),
            weekday_name: today + relativedelta(weekday=weekday_index),
            f"last {weekday_name}": today
            + relativedelta(days=-1, weekday=weekday(weekday_index, -1)),
            f"next {weekday_name}": next_monday + relativedelta(weekday=weekday_index),
            "next week": next_monday,
            "end of month": today + relativedelta(day=31),
            "end of next month": today + relativedelta(months=1, day=31),
            f"{ordinal} {weekday_name} of next month": (
                today
                + relativedelta(months=1, day=1, weekday=weekday(weekday_index, ordinal_number))
            ),
        }
        assert {text: parse_date(text, today) for text in expected} == expected, today


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("March to November", "03-01..11-30"),
        ("mar-nov", "03-01..11-30"),
        ("from November until February", "11-01..02-29"),
        ("between 15 April and 3 October", "04-15..10-03"),
        ("June", "06-01..06-30"),
    ],
)
def test_parse_season_accepts_month_names(text, expected):
    assert str(parse_season(text)) == expected


def test_bins_weather_and_tasks_resolve_relative_dates_identically(make_client):
    client = make_client(city="Leeds")
    client.call("set_bin", bin_type="food", dates=["next tuesday"])
    assert list(client.list_collections(start="next week")) == ["2027-01-12"]
    assert "due Tue 2027-01-12" in client.call("create_task", description="a", due="next tuesday")
    assert "Tue 2027-01-12: overcast" in client.call("get_agenda", date="next tuesday")


def resolve_date_range(text, now=WEDNESDAY):
    """Parse `text` relative to `now`. Return its start and end dates and times, or "rejected"."""
    try:
        date_range = parse_date_range(text, now, now.tzinfo)
    except ToolError:
        return "rejected"
    times = [
        f"{time_of_day:%H:%M}"
        for time_of_day in (date_range.time, date_range.end_time)
        if time_of_day
    ]
    return " ".join([*dict.fromkeys([str(date_range.first), str(date_range.last)]), *times])


INPUTS_BY_DATE_RANGE = {
    "2027-02-13 2027-02-17": [
        "13 to 17 February",
        "from the 13th to the 17th of February",
        "13-17 Feb",
        "13–17 February 2027",
        "Feb 13-17",
        "February 13 through 17",
        "between 13 and 17 February",
        "Sat 13 to Wed 17 Feb",
        "13 Feb until wednesday",
        "2027-02-13 to 2027-02-17",
        "2027-02-13..2027-02-17",
        "Sat 2027-02-13 - Wed 2027-02-17",
    ],
    "2027-01-01 2027-01-10": ["1 to 10 January", "1 January to 10 January"],
    "2027-12-28 2028-01-03": ["28 December to 3 January", "28 December 2027 to 3 January"],
    "2027-01-30 2027-02-02": ["30 to 2 February"],
    "2027-01-11 2027-01-15": ["monday to friday", "mon-fri", "next monday to next friday"],
    "2027-01-07 2027-02-03": ["tomorrow to 3 February", "thursday until 3 feb"],
    "2027-01-08 2027-01-10 18:00 12:00": [
        "friday 6pm to sunday noon",
        "8 jan 6pm to 10 jan 12:00",
        "2027-01-08T18:00 to 2027-01-10T12:00",
    ],
    "2027-01-12 16:30 17:15": [
        "tuesday 4:30pm to 5:15pm",
        "tuesday 4:30 to 5:15pm",
        "tuesday 4:30pm to 5:15",
        "tuesday 4:30-5:15",
        "from 4.30 until 5.15pm on tuesday",
        "tuesday between 4:30 and 5:15pm",
        "12 January 16:30–17:15",
        "2027-01-12 16:30-17:15",
        "2027-01-12T16:30-17:15",
    ],
    "2027-01-06 11:00 13:00": ["11 to 1pm", "11am-1", "today 11:00 to 1:00"],
    "2027-01-06 17:30 18:15": ["5:30 to 6:15"],
    "2027-01-06 22:00 02:00": ["10pm to 2am", "22:00 to 2:00", "10 to 2am"],
    "2027-01-07 08:00 12:00": ["8am to noon"],
    "rejected": ["10 to 5", "8-jan-27", "8-1-27", "2027-02-17 to 2027-02-13", "friday to nowhere"],
}


@pytest.mark.parametrize("expected", INPUTS_BY_DATE_RANGE)
def test_parse_date_range_resolves_date_and_time_ranges(expected):
    actual = {text: resolve_date_range(text) for text in INPUTS_BY_DATE_RANGE[expected]}
    assert actual == dict.fromkeys(INPUTS_BY_DATE_RANGE[expected], expected)


def test_parse_date_rejects_date_range():
    with pytest.raises(ToolError, match="is a date range"):
        parse_date("13 to 17 February", MONDAY)


@pytest.mark.parametrize(
    ("text", "looks_back", "expected"),
    [
        ("7am", False, "2027-01-07 07:00"),
        ("10pm", False, "2027-01-06 22:00"),
        ("11pm", False, "2027-01-06 23:00"),
        ("morning", False, "2027-01-07 09:00"),
        ("evening", False, "2027-01-06 18:00"),
        ("today 7am", False, "2027-01-06 07:00"),
        ("7am", True, "2027-01-06 07:00"),
        ("11pm", True, "2027-01-05 23:00"),
    ],
)
def test_time_without_date_resolves_to_next_or_previous_match(text, looks_back, expected):
    assert resolve_date(text, WEDNESDAY.replace(hour=22), looks_back=looks_back) == expected


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [
        ("get_agenda", {"date": "this week"}),
        ("get_agenda", {"date": "the week"}),
        ("get_upcoming_collections", {"start": "This week"}),
    ],
)
def test_this_week_on_sunday_extends_through_next_sunday(client, tool_name, arguments):
    assert "Sun 2027-01-10 to Sun 2027-01-17" in client.set_clock("2027-01-10").call(
        tool_name, **arguments
    )
    assert "Sat 2027-01-09 to Sun 2027-01-10" in client.set_clock("2027-01-09").call(
        tool_name, **arguments
    )


def test_due_by_this_week_on_sunday_is_next_sunday(client):
    assert "due by Sun 2027-01-17" in client.set_clock("2027-01-10").call(
        "list_tasks", due_by="this week"
    )


@pytest.mark.parametrize(
    ("today", "date", "expected"),
    [
        ("2027-04-22", "6 to 21 April", "Tue 2027-04-06 to Wed 2027-04-21"),
        ("2027-04-10", "6 to 21 April", "Tue 2027-04-06 to Wed 2027-04-21"),
        ("2027-04-01", "6 to 21 April", "Tue 2027-04-06 to Wed 2027-04-21"),
        ("2027-04-22", "Wednesday 21 April", "Wed 2027-04-21"),
        ("2027-01-04", "20 to 27 December", "Sun 2026-12-20 to Sun 2026-12-27"),
        ("2027-01-04", "15 August", "Sun 2027-08-15"),
    ],
)
def test_agenda_date_without_year_is_recent_or_upcoming(client, today, date, expected):
    assert f"Agenda for {expected}." in client.set_clock(today).call("get_agenda", date=date)


@pytest.mark.parametrize(
    ("due", "expected"),
    [
        ("2027-01-12T15:00:00+00:00 to 2027-01-12T17:00:00+00:00", "Tue 2027-01-12 15:00-17:00"),
        ("2027-01-12T15:00:00.000Z/2027-01-12T17:00:00.000Z", "Tue 2027-01-12 15:00-17:00"),
        ("2027-01-12T10:00-05:00 - 2027-01-12T18:00+01:00", "Tue 2027-01-12 15:00-17:00"),
        ("2027-01-12T15:00:00 to 17:00:00", "Tue 2027-01-12 15:00-17:00"),
        ("2027-01-12T00:00:00Z to 2027-01-12T02:00:00Z", "Tue 2027-01-12 00:00-02:00"),
        ("2027-01-12T22:00Z to 2027-01-13T06:00Z", "Tue 2027-01-12 22:00 to Wed 2027-01-13 06:00"),
        ("2027-01-12T00:00:00Z to 2027-01-14T00:00:00Z", "Tue 2027-01-12 to Thu 2027-01-14"),
    ],
)
def test_create_task_accepts_range_of_iso_timestamps(client, due, expected):
    response = client.call("create_task", description="Review", due=due, event=True)
    assert f"event on {expected})" in response


def test_create_task_rejects_reversed_range_of_iso_timestamps(client):
    due = "2027-01-12T17:00Z to 2027-01-12T15:00Z"
    assert "ends before it starts" in client.expect_error(
        "create_task", description="Review", due=due
    )
