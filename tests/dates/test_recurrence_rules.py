"""Parsing of recurrence rules and their expansion into dates."""

import datetime as dt
import random
from itertools import islice

import pytest
from dateutil import rrule
from dateutil.relativedelta import relativedelta

from server import Repeat, ToolError, list_repeat_dates, parse_repeat

WEDNESDAY = dt.date(2027, 1, 6)
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
ORDINALS = {1: "first", 2: "second", 3: "third", 4: "fourth", 5: "fifth", -1: "last"}
FREQUENCIES = {
    "day": rrule.DAILY,
    "week": rrule.WEEKLY,
    "month": rrule.MONTHLY,
    "year": rrule.YEARLY,
}
parse_iso_date = dt.date.fromisoformat


def format_first_dates(text):
    """Return up to four MM-DD dates of the rule `text` from WEDNESDAY onward, or "rejected"."""
    try:
        repeat = parse_repeat(text, WEDNESDAY)
    except ToolError:
        return "rejected"
    assert parse_repeat(str(repeat)) == repeat
    dates = list_repeat_dates(repeat, WEDNESDAY, WEDNESDAY, parse_iso_date("2040-01-01"))
    return " ".join(f"{date:%m-%d}" for date in islice(dates, 4))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("daily", Repeat("day")),
        ("Fortnightly", Repeat("week", 2)),
        ("yearly", Repeat("year")),
        ("every 3 months", Repeat("month", 3)),
        ("every mon, thu", Repeat("week", 1, (0, 3))),
        ("every 2 weeks on friday", Repeat("week", 2, (4,))),
        ("every other Friday", Repeat("week", 2, (4,))),
        ("every 1st, 3rd tuesday", Repeat("month", 1, (1,), (1, 3))),
        ("every last friday of the month", Repeat("month", 1, (4,), (-1,))),
        ("every 2 months on the 4th friday", Repeat("month", 2, (4,), (4,))),
        ("6 weeks after done", Repeat("week", 6, after_done=True)),
    ],
)
def test_parse_repeat_round_trips_through_str(text, expected):
    assert parse_repeat(text) == expected == parse_repeat(str(expected))


@pytest.mark.parametrize(
    "text",
    [
        "sometimes",
        "every",
        "every 0 days",
        "every 9999 fortnights",
        "every 2 days on friday",
        "every 6th monday",
        "every month on friday",
    ],
)
def test_parse_repeat_rejects_invalid_rule_with_examples(text):
    with pytest.raises(ToolError, match="Examples"):
        parse_repeat(text)


@pytest.mark.parametrize(
    ("text", "anchor", "expected_dates"),
    [
        ("monthly", "2027-01-31", ["2027-01-31", "2027-02-28", "2027-03-31"]),
        (
            "yearly",
            "2028-02-29",
            ["2028-02-29", "2029-02-28", "2030-02-28", "2031-02-28", "2032-02-29"],
        ),
        (
            "fortnightly",
            "2026-12-25",
            ["2026-12-11", "2026-12-25", "2027-01-08"],
        ),  # crosses ISO week 53
    ],
)
def test_repeat_dates_are_computed_from_anchor(text, anchor, expected_dates):
    actual_dates = list_repeat_dates(
        parse_repeat(text),
        parse_iso_date(anchor),
        parse_iso_date(expected_dates[0]),
        parse_iso_date(expected_dates[-1]),
    )
    assert list(map(str, actual_dates)) == expected_dates


@pytest.mark.parametrize(
    ("expected_dates", "inputs"),
    [
        ("01-06 01-07 01-08 01-11", ["every weekday", "mon-fri", "Monday to Friday", "workdays"]),
        ("01-06 01-08 01-10 01-12", ["every other day", "every second day", "alternate days"]),
        ("01-06 01-20 02-03 02-17", ["biweekly", "every 2nd week", "once a fortnight"]),
        ("01-06 02-03 03-03 03-31", ["4-weekly", "every four weeks"]),
        ("01-06 04-06 07-06 10-06", ["quarterly", "every third month"]),
        ("01-06 07-06 01-06 07-06", ["twice a year", "every six months"]),
        ("01-06 01-08 01-11 01-13", ["mon/wed/fri", "Mondays, Wednesdays & Fridays"]),
        ("01-08 01-09 01-10 01-11", ["fri-mon"]),
        ("01-09 01-10 01-16 01-17", ["every weekend", "sat + sun"]),
        ("01-08 01-29 02-19 03-12", ["every 3 fridays", "every 3 weeks on fri"]),
        ("02-01 03-01 04-01 05-01", ["monthly on the 1st", "start of every month"]),
        ("01-15 02-01 02-15 03-01", ["every 1st and 15th", "15th and 1st of each month"]),
        ("01-31 02-28 03-31 04-30", ["last day of the month", "every 31st", "end of the month"]),
        ("01-30 01-31 02-28 03-30", ["every 30th and 31st"]),
        ("02-05 03-05 04-02 05-07", ["first friday of the month", "monthly on the 1st fri"]),
        ("01-29 02-26 03-31 04-30", ["last working day of the month"]),
        ("01-29 04-30 07-30 10-29", ["every fifth friday of the month"]),
        ("01-15 03-15 05-15 07-15", ["every other month on the 15th"]),
        ("03-15 03-15 03-15 03-15", ["every 15 march", "yearly on March 15"]),
        ("05-09 05-14 05-13 05-12", ["second sunday of may"]),
        ("03-01 09-01 03-01 09-01", ["every 1 march and 1 september"]),
        ("01-08 01-22 02-05 02-19", ["every friday in odd weeks"]),
        ("01-15 01-29 02-12 02-26", ["fridays of even-numbered weeks"]),
        ("01-06 01-07 01-08", ["daily for 3 days", "daily 3 times", "daily until friday"]),
        ("01-06 01-13 01-20", ["weekly until 20 January", "weekly for three weeks"]),
        ("01-08 01-15", ["every friday for a fortnight", "every friday, 2 times"]),
        ("01-12 01-13 01-14", ["daily starting next tuesday for 3 days"]),
        ("01-11 01-12 01-13", ["daily from next week until wednesday"]),
        ("03-03 03-10 03-17 03-24", ["weekly from March to November", "weekly in march"]),
        ("01-06 02-06 11-06 12-06", ["monthly from nov to feb"]),
        ("01-06 01-13 01-15 01-20", ["weekly; every 15th", "every 15th; weekly; every 20th"]),
    ],
)
def test_natural_language_rule_expands_to_expected_dates(expected_dates, inputs):
    assert {text: format_first_dates(text) for text in inputs} == dict.fromkeys(
        inputs, expected_dates
    )


@pytest.mark.parametrize(
    "text",
    [
        "bimonthly",
        "twice a week",
        "3 times a week",
        "every 4 hours",
        "every day except sunday",
        "every monday and every other friday",
        "first monday and third friday",
        "every 1 march and 15 june",
        "every friday the 13th",
        "every 32nd",
        "weekly in summer",
        "weekly in june and august",
        "weekly or so",
        "daily 0 times",
        "daily for 0 days",
        "weekly; sometimes",
        "weekly; 2 days after done",
        "weekly until pigs fly",
        "weekly until 1 march until 1 june",
    ],
)
def test_parse_repeat_rejects_partially_parsed_rule_with_current_date(text):
    with pytest.raises(ToolError, match="Today is Wed 2027-01-06"):
        parse_repeat(text, WEDNESDAY)


@pytest.mark.parametrize(
    ("text", "expected_dates"),
    [
        ("every 2 weekdays", "01-06 01-08 01-12 01-14"),
        ("every 3 working days", "01-06 01-11 01-14 01-19"),
        ("second last day of the month", "01-30 02-27 03-30 04-29"),
        ("second last friday of the month", "01-22 02-19 03-19 04-23"),
        ("daily from monday to friday", "01-06 01-07 01-08 01-11"),
    ],
)
def test_uncommon_rule_is_expanded_correctly_or_rejected(text, expected_dates):
    assert format_first_dates(text) in (expected_dates, "rejected")


def test_format_month_only_rule_omits_dangling_preposition():
    assert "on of" not in str(parse_repeat("every march"))


@pytest.mark.parametrize(
    "text", ["every 6 months when done", "6 months after completion", "6 months from last time"]
)
def test_parse_repeat_accepts_after_completion_synonyms(text):
    assert parse_repeat(text) == Repeat("month", 6, after_done=True)


def test_odd_weeks_use_iso_week_numbers_across_week_53():
    repeat = parse_repeat("every friday in odd weeks")
    actual_dates = list_repeat_dates(
        repeat, WEDNESDAY, parse_iso_date("2026-12-14"), parse_iso_date("2027-01-22")
    )
    assert list(map(str, actual_dates)) == ["2026-12-18", "2027-01-01", "2027-01-08", "2027-01-22"]


def test_set_bin_with_multiple_clauses_schedules_union_of_dates(client):
    repeat = "every 2 weeks; weekly from June to August"
    client.call("set_bin", bin_type="garden", repeat=repeat, start="2027-05-07")
    expected_spring_dates = ["2027-05-07", "2027-05-21", "2027-06-04", "2027-06-11"]
    expected_autumn_dates = ["2027-08-20", "2027-08-27", "2027-09-10", "2027-09-24"]
    assert list(client.list_collections("2027-05-01", 44)) == expected_spring_dates
    assert list(client.list_collections("2027-08-16", 44)) == expected_autumn_dates


def test_set_bin_accepts_month_names_in_season(client):
    client.call("set_bin", bin_type="garden", repeat="every friday", season="March to November")
    assert list(client.list_collections("2027-11-20", 107)) == ["2027-11-26", "2028-03-03"]


def generate_pattern(rng):
    """Return the text of a random recurrence pattern and the equivalent rrule arguments."""
    unit, interval = rng.choice(list(FREQUENCIES)), rng.choice([1, 1, 2, 3, 5])
    weekdays = rng.sample(range(7), rng.randint(1, 3))
    weekday_names = " and ".join(WEEKDAYS[index] for index in weekdays)
    ordinals = rng.sample(list(ORDINALS), rng.randint(1, 2))
    ordinals.sort(key=list(ORDINALS).index)
    ordinal_names, first_ordinal = (
        " and ".join(ORDINALS[ordinal] for ordinal in ordinals),
        ordinals[0],
    )
    day_of_month, month = rng.randint(4, 20), rng.randint(1, 12)  # rrule never clamps
    nth_weekdays = [
        rrule.weekday(weekday_index, ordinal) for weekday_index in weekdays for ordinal in ordinals
    ]
    patterns_by_unit = {
        "day": {},
        "week": {
            f"on {weekday_names}": {"byweekday": weekdays},
            "on mon-fri": {"byweekday": range(5)},
        },
        "month": {
            f"on the {ordinal_names} {weekday_names}": {"byweekday": nth_weekdays},
            f"on the 1st and {day_of_month}th": {"bymonthday": [1, day_of_month]},
            "on the last day": {"bymonthday": -1},
            f"on the {ORDINALS[first_ordinal]} weekday": {
                "byweekday": range(5),
                "bysetpos": first_ordinal,
            },
        },
        "year": {
            f"on {day_of_month} {MONTHS[month - 1]}": {
                "bymonth": month,
                "bymonthday": day_of_month,
            },
            f"on the {ordinal_names} {weekday_names} of {MONTHS[month - 1]}": {
                "bymonth": month,
                "byweekday": nth_weekdays,
            },
        },
    }
    text, rrule_arguments = rng.choice([("", {}), *patterns_by_unit[unit].items()])
    return f"every {interval} {unit}s {text}", {
        "freq": FREQUENCIES[unit],
        "interval": interval,
    } | rrule_arguments


def generate_clause(rng, anchor, last_date):
    """Return a random bounded clause's text and its rrule dates from `anchor` to `last_date`."""
    text, rrule_arguments = generate_pattern(rng)
    dates = [
        timestamp.date()
        for timestamp in rrule.rrule(dtstart=anchor, until=last_date, wkst=0, **rrule_arguments)
    ]
    if rrule_arguments["freq"] == rrule.WEEKLY and rng.random() < 0.3:
        parity = rng.randrange(2)
        text += f" in {('even', 'odd')[parity]} weeks"
        dates = [date for date in dates if int(f"{date:%V}") % 2 == parity]
    if rng.random() < 0.3:
        start_month_index, month_count = rng.randrange(12), rng.randint(2, 10)
        months = [(start_month_index + offset) % 12 for offset in range(month_count)]
        text += f" from {MONTHS[months[0]]} to {MONTHS[months[-1]]}"
        dates = [date for date in dates if date.month - 1 in months]
    count, unit = rng.randint(1, 20), rng.choice(["days", "weeks", "months"])
    bound_date = anchor + relativedelta(**{unit: count})
    dates_by_bound = {
        "": dates,
        f"until {bound_date}": [date for date in dates if date <= bound_date],
        f"starting {bound_date}": [date for date in dates if date >= bound_date],
        f"for {count} {unit}": [date for date in dates if date < bound_date],
        f"{count} times": dates[:count],
    }
    bound = rng.choice(list(dates_by_bound))
    return f"{text} {bound}", dates_by_bound[bound]


@pytest.mark.parametrize("seed", range(5))
def test_random_rules_match_rrule_and_round_trip_through_str(seed):
    rng = random.Random(seed)
    for _ in range(150):
        anchor = dt.date(rng.randint(2020, 2030), rng.randint(1, 12), rng.randint(1, 28))
        first_date = anchor + dt.timedelta(rng.choice([0, rng.randint(0, 900)]))
        last_date = first_date + dt.timedelta(rng.randint(0, 900))
        clauses = [generate_clause(rng, anchor, last_date) for _ in range(rng.choice([1, 1, 2, 3]))]
        text = "; ".join(clause_text for clause_text, _ in clauses)
        expected = sorted(
            {date for _, clause_dates in clauses for date in clause_dates if date >= first_date}
        )
        repeat = parse_repeat(text, anchor)
        assert list(list_repeat_dates(repeat, anchor, first_date, last_date)) == expected, (
            text,
            anchor,
        )
        assert parse_repeat(str(repeat)) == repeat, text
