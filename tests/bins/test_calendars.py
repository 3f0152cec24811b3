import json
import sys
from zoneinfo import ZoneInfo

import icalendar
import pytest
from councils import expect_import_error, import_calendar, make_weekly_calendar, read_imported_dates
from samples import make_event, make_ics
from support import ROOT, run_cli

import server

WEEKLY_RRULE = "RRULE:FREQ=WEEKLY;COUNT=3"


def get_bins_by_date(client):
    """Return {ISO date: comma-separated bin names} for 366 days from 2027-01-01."""
    return {
        date: bins.rpartition("): ")[2]
        for date, bins in client.list_collections("2027-01-01", 366).items()
    }


@pytest.mark.parametrize(
    ("components", "expected"),
    [
        ([make_event("Cans", ";TZID=Europe/Berlin:20270701T000000")], {"2027-07-01": "Cans"}),
        ([make_event("Cans", ":20270630T230000Z")], {"2027-07-01": "Cans"}),
        (
            ["X-WR-TIMEZONE:Europe/Berlin", make_event("Cans", ":20270630T220000Z")],
            {"2027-07-01": "Cans"},
        ),
        ([make_event("Cans", ":20270701T233000")], {"2027-07-01": "Cans"}),
        ([make_event("Cans", "2027-07-01", "DTEND;VALUE=DATE:20270705")], {"2027-07-01": "Cans"}),
        ([make_event("Cans", "2027-07-01", "DTEND:soon", "SEQUENCE:x")], {"2027-07-01": "Cans"}),
        (
            [make_event("Cans", "2027-07-01", "BEGIN:VALARM", "TRIGGER:-P1Q", "END:VALARM")],
            {"2027-07-01": "Cans"},
        ),
        (
            [
                make_event("Cans", "2027-07-01"),
                make_event("Food", "2027-07-02", "STATUS:CANCELLED"),
            ],
            {"2027-07-01": "Cans"},
        ),
        (
            [make_event("Cans", "2027-07-01", "UID:1"), make_event("Food", "2027-07-01", "UID:1")],
            {"2027-07-01": "Cans, Food"},
        ),
        (
            [make_event("Cans", "2027-07-01", "UID:1"), make_event("Cans", "2027-07-08", "UID:1")],
            {"2027-07-01": "Cans", "2027-07-08": "Cans"},
        ),
        (
            [make_event("Cans", "2027-07-01", "BEGIN:VALARM", "ACTION:DISPLAY")],
            {"2027-07-01": "Cans"},
        ),
        (
            [
                "X-WR-TIMEZONE:",
                "LAST-MODIFIED:2027-01-01",
                "stray words",
                make_event("Cans", "2027-07-01"),
            ],
            {"2027-07-01": "Cans"},
        ),
        (
            [
                make_event(
                    "Cans", ";TZID=Europe/London:20270701T070000", "RRULE:FREQ=DAILY;UNTIL=20270702"
                )
            ],
            {"2027-07-01": "Cans", "2027-07-02": "Cans"},
        ),
        (
            [make_event("Cans", "2027-07-01", "RRULE:FREQ=YEARLY;UNTIL=99991231")],
            {"2027-07-01": "Cans"},
        ),
        (
            [make_event("Cans", "2027-07-01", WEEKLY_RRULE, "EXDATE;VALUE=DATE:20270708")],
            {"2027-07-01": "Cans", "2027-07-15": "Cans"},
        ),
        (
            [
                make_event("Cans", "2027-07-01", WEEKLY_RRULE, "UID:1"),
                make_event("Cans", "2027-07-09", "UID:1", "RECURRENCE-ID;VALUE=DATE:20270708"),
                make_event(
                    "Cans",
                    "2027-07-15",
                    "UID:1",
                    "RECURRENCE-ID;VALUE=DATE:20270715",
                    "STATUS:CANCELLED",
                ),
            ],
            {"2027-07-01": "Cans", "2027-07-09": "Cans"},
        ),
    ],
)
def test_import_maps_events_to_local_date_and_bin(make_client, components, expected):
    client = make_client(zone=ZoneInfo("Europe/London"))
    assert "Skipped" not in import_calendar(client, make_ics(*components))
    assert get_bins_by_date(client) == expected


@pytest.mark.parametrize(
    "transform_bytes",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data.replace(b"\r\n", b"  \r"),
        lambda data: b"\r\n" + data + b"\r\n\r\n",
        lambda data: data.replace(b"\xc3\xbc", b"\xc3\r\n \xbc"),
    ],
)
def test_import_tolerates_bom_line_ending_and_line_folding_variants(client, transform_bytes):
    import_calendar(client, transform_bytes(make_ics(make_event("Müll", "2027-07-01")).encode()))
    assert get_bins_by_date(client) == {"2027-07-01": "Müll"}


@pytest.mark.parametrize(
    "malformed_event",
    [
        make_event("Bad", ":tuesday"),
        make_event("Bad", "2027-07-02").removesuffix("\r\nEND:VEVENT"),
        make_event("Bad", "2027-07-02", "RRULE:FREQ=DAILY;INTERVAL=0"),
        make_event("Bad", "2027-07-02", "RRULE:FREQ=OFTEN"),
        "BEGIN:VEVENT\r\nSUMMARY:Bad\r\nEND:VEVENT",
    ],
)
def test_import_reports_malformed_event_and_imports_valid_events(client, malformed_event):
    assert 'Skipped 1: "Bad"' in import_calendar(
        client, make_ics(malformed_event, make_event("Cans", "2027-07-01"))
    )
    assert get_bins_by_date(client) == {"2027-07-01": "Cans"}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (
            make_ics(make_event("Cans", ":20270701T000000", "RRULE:FREQ=SECONDLY")),
            "more than once a day",
        ),
        (
            {"bins": [{"type": "Cans", "collectionDate": "01/07/2027"}] * 20_001},
            "more than 20,000 dates",
        ),
        (b" " * 2_000_001, "limit is 2 MB"),
        (make_ics(), "no dated events"),
        (make_ics(make_event("Cans", "2027-07-01"))[:-20], "END:VCALENDAR is missing"),
        ("<html>Sorry</html>", "iCalendar"),
        ('{"a": 1}', '"bins" list'),
    ],
    ids=range(7),
)
def test_import_rejects_invalid_file_and_states_cause(client, content, expected_error):
    assert expected_error in expect_import_error(client, content)


def test_import_rejects_url_without_sending_request(client, service):
    assert "must be a local file" in client.expect_error(
        "import_calendar", path=f"{service.url}/bins.ics"
    )
    assert service.requests == []


def test_import_retains_past_dates_and_expands_unbounded_rule_for_two_years(client):
    response = import_calendar(
        client, make_ics(make_event("Cans", "2026-12-28", "RRULE:FREQ=DAILY"))
    )
    assert "Mon 2026-12-28 to Thu 2029-01-04: Cans 739" in response


def test_import_expands_all_occurrences_of_rule_with_count(client):
    import_calendar(
        client, make_ics(make_event("Trees", "2027-01-12", "RRULE:FREQ=YEARLY;COUNT=4"))
    )
    assert read_imported_dates(client) == {"Trees": [f"{year}-01-12" for year in range(2027, 2031)]}


def test_import_parses_council_json_dates_as_day_first(client):
    bins = [
        {"type": "Recycling", "collectionDate": "03/04/2027"},
        {"type": "X", "collectionDate": "31/02/2027"},
        5,
    ]
    assert "Skipped 2" in import_calendar(client, "\ufeff" + json.dumps({"bins": bins}))
    assert get_bins_by_date(client) == {"2027-04-03": "Recycling"}


def test_import_overrides_rules_and_older_imports_but_not_manual_changes(client):
    client.call("set_bin", bin_type="a", repeat="every friday", dates=["2027-01-17"])
    client.call("set_bin", bin_type="b", repeat="every 3rd saturday")
    first_calendar = make_ics(*(make_event("a", f"2027-01-{day}") for day in (12, 19, 26)))
    import_calendar(client, first_calendar)
    client.call("move_collections", date="2027-01-12", shift_days=1)
    files_before = client.read_files()
    assert (
        "nothing changed" in import_calendar(client, first_calendar)
        and client.read_files() == files_before
    )
    import_calendar(client, make_ics(make_event("a", "2027-01-18"), make_event("a", "2027-01-20")))
    assert [date[8:] for date in client.list_collections(days=27)] == [
        "08",
        "13",
        "16",
        "17",
        "18",
        "20",
        "26",
        "29",
    ]
    client.call("undo")
    assert client.read_files()["bin_days.json"] == files_before["bin_days.json"]


def export_events_by_uid(client):
    """Call export_calendar and return {UID: event} parsed from household.ics."""
    client.call("export_calendar")
    return {
        str(event["UID"]): event
        for event in icalendar.Calendar.from_ical(client.read_files()["household.ics"]).events
    }


def test_export_has_alarms_stable_uids_and_escaped_text(client):
    unescaped_description = "Pay; a, b\\c\r\nEND:VEVENT"
    client.call("set_bin", bin_type="food", repeat="every friday")
    for description, due in (unescaped_description, "tomorrow"), ("undated", ""), ("done", "today"):
        client.call("create_task", description=description, due=due)
    client.call("complete_task", taskId=3)
    events_before = export_events_by_uid(client)
    *bin_events, task_event = events_before.values()
    assert len(bin_events) == 52 and task_event["SUMMARY"] == "Pay; a, b\\c END:VEVENT"
    assert (
        str(bin_events[0].start) == "2027-01-08"
        and str(bin_events[0].alarms.times[0].trigger) == "2027-01-07 19:00:00"
    )
    client.set_clock("2027-01-04T12:00").call("move_collections", date="friday", shift_days=1)
    events_after = export_events_by_uid(client)
    moved_event = events_after[bin_events[0]["UID"]]
    assert (
        events_after.keys() == events_before.keys()
        and str(moved_event.start) == "2027-01-09"
        and moved_event.sequence > bin_events[0].sequence
    )


def test_export_excludes_example_dates(client):
    client.call("create_task", description="a", due="today")
    assert [event["SUMMARY"] for event in export_events_by_uid(client).values()] == ["a"]


def test_missing_icalendar_reports_install_command_and_other_tools_succeed(tmp_path):
    script = (
        "import sys, runpy; sys.modules['icalendar'] = None; "
        "runpy.run_path(sys.argv.pop(1), None, '__main__')"
    )
    command = [sys.executable, "-c", script, str(ROOT / "server.py")]
    (tmp_path / "council.ics").write_text(make_ics(make_event("Cans", "2027-07-01")))
    import_result = run_cli(tmp_path, "import_calendar", "path=council.ics", command=command)
    assert "-m pip install icalendar recurring-ical-events" in import_result.stdout
    assert run_cli(tmp_path, "get_next_collection", command=command).returncode == 0


def test_reimport_removes_cancelled_first_date(client):
    import_calendar(
        client, make_ics(make_event("Cans", "2027-01-08"), make_event("Cans", "2027-01-15"))
    )
    import_calendar(
        client,
        make_ics(
            make_event("Cans", "2027-01-08", "STATUS:CANCELLED"), make_event("Cans", "2027-01-15")
        ),
    )
    assert get_bins_by_date(client) == {"2027-01-15": "Cans"}


def test_import_rejects_calendar_with_only_cancelled_events(client):
    import_calendar(client, make_ics(make_event("Cans", "2027-01-08")))
    assert "no dated events" in expect_import_error(
        client, make_ics(make_event("Cans", "2027-01-08", "STATUS:CANCELLED"))
    )


def test_import_uses_highest_sequence_and_reports_superseded_event(client):
    response = import_calendar(
        client,
        make_ics(
            make_event("Cans", "2027-07-01", "UID:1"),
            make_event("Cans", "2027-07-02", "UID:1", "SEQUENCE:1"),
        ),
    )
    assert "later SEQUENCE" in response and get_bins_by_date(client) == {"2027-07-02": "Cans"}


def test_rule_without_occurrences_does_not_block_import(client):
    rule = "RRULE:FREQ=DAILY;BYMONTH=2;BYMONTHDAY=30"
    calendar = make_ics(
        make_event("Never", "2027-07-01", rule),
        make_event("Cans", "2027-07-02", "RRULE:FREQ=WEEKLY;COUNT=2"),
    )
    import_calendar(client, calendar)
    assert get_bins_by_date(client) == {"2027-07-02": "Cans", "2027-07-09": "Cans"}


def test_import_that_exceeds_worker_timeout_is_rejected(client, monkeypatch):
    monkeypatch.setattr(server, "CALENDAR_TIMEOUT", 0.001)
    calendar = make_ics(make_event("Cans", "2027-07-02", "RRULE:FREQ=WEEKLY"))
    assert "takes more than 0.001 s" in expect_import_error(client, calendar)


def test_import_of_distant_date_does_not_override_rules_of_other_bins(client):
    client.call("set_bin", bin_type="Rubbish", repeat="fortnightly", start="2027-01-07")
    client.call("set_bin", bin_type="Cans", repeat="fortnightly", start="2027-01-14")
    date_by_bin = {"Rubbish": "07/01/2027", "Cans": "14/01/2027", "Leaves": "25/11/2027"}
    import_calendar(
        client,
        {
            "bins": [
                {"type": bin_name, "collectionDate": date_by_bin[bin_name]}
                for bin_name in date_by_bin
            ]
        },
        bin_mapping=["Leaves"],
    )
    bins_by_date = get_bins_by_date(client)
    assert (bins_by_date["2027-01-21"], bins_by_date["2027-01-28"]) == ("Rubbish", "Cans")
    assert "Leaves" in bins_by_date["2027-11-25"]


def test_import_accepts_json_object_mapping_bin_names_to_dates(client):
    import_calendar(
        client, {"Rubbish": "07/01/2027", "Slop bin": "07/01/2027", "Cans": "14/01/2027"}
    )
    assert get_bins_by_date(client) == {"2027-01-07": "Rubbish, Slop bin", "2027-01-14": "Cans"}


def test_import_reports_trailing_comma_as_json_error_not_csv(client):
    invalid_json = '{"bins": [\n{"type": "Cans", "collectionDate": "14/01/2027"},\n]}'
    assert "JSON" in expect_import_error(client, invalid_json, "council.json")


def test_import_of_separate_file_per_bin_retains_all_bins(client):
    import_calendar(
        client, make_ics(make_event("Cans", "2027-01-14"), make_event("Cans", "2027-02-11"))
    )
    import_calendar(
        client,
        make_ics(
            *(
                make_event("Textiles", f"2027-{month_day}")
                for month_day in ("01-07", "02-11", "03-18")
            )
        ),
        bin_mapping=["Textiles"],
    )
    assert get_bins_by_date(client) == {
        "2027-01-07": "Textiles",
        "2027-01-14": "Cans",
        "2027-02-11": "Cans, Textiles",
        "2027-03-18": "Textiles",
    }


def test_import_overrides_rule_only_within_per_bin_date_range(client):
    client.call("set_bin", bin_type="Garden", repeat="every monday")
    cans_events = make_event("Cans", "2027-01-07"), make_event("Cans", "2027-03-25")
    import_calendar(
        client,
        make_ics(
            *cans_events, make_event("Garden", "2027-02-02"), make_event("Garden", "2027-02-09")
        ),
        bin_mapping=["Cans"],
    )
    collection_dates = list(client.list_collections("2027-02-01", 14))
    assert collection_dates == ["2027-02-01", "2027-02-02", "2027-02-09", "2027-02-15"]


def test_import_response_includes_bin_counts_and_correction_hint(client):
    response = import_calendar(
        client,
        make_ics(make_event("Cans", "2026-12-29", WEEKLY_RRULE), make_event("Food", "2027-01-07")),
    )
    assert "Cans 3 (next Tue 2027-01-05)" in response
    assert "Food 1 (next Thu 2027-01-07)" in response
    assert "import again with bins" in response


def test_import_tool_description_directs_pdf_dates_to_set_bin(client):
    [tool] = [tool for tool in client.list_tools() if tool.name == "import_calendar"]
    assert all(keyword in tool.description for keyword in ("CSV", "PDF", "photo", "set_bin"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
@pytest.mark.parametrize(
    "bin_name", ["Déchets mêlés", "Sperrmüll – groß", "Grå tunna", "Children’s"]
)
def test_import_decodes_icalendar_in_windows_encodings(client, encoding, bin_name):
    byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""
    import_calendar(
        client,
        (byte_order_mark + make_weekly_calendar(bin_name, "Cans")).encode(encoding),
        bins=[bin_name, "Cans"],
    )
    assert read_imported_dates(client).keys() == {bin_name, "Cans"}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
def test_import_decodes_council_json_in_windows_encodings(client, encoding):
    import_calendar(client, '{"Sperrmüll": "14/01/2027"}'.encode(encoding), "council.json")
    assert get_bins_by_date(client) == {"2027-01-14": "Sperrmüll"}


def test_import_accepts_date_with_trailing_time_separator(client):
    import_calendar(
        client, make_ics(make_event("Cans", ":20270107T"), make_event("Food", ":20270114T"))
    )
    assert get_bins_by_date(client) == {"2027-01-07": "Cans", "2027-01-14": "Food"}


@pytest.mark.parametrize("order_events", [list, reversed])
def test_import_uses_highest_sequence_regardless_of_summary_or_order(client, order_events):
    old_revision = make_event("Cans", "2027-07-01", "UID:1", "SEQUENCE:2")
    new_revision = make_event("Food", "2027-07-02", "UID:1", "SEQUENCE:10")
    import_calendar(client, make_ics(*order_events([old_revision, new_revision])))
    assert get_bins_by_date(client) == {"2027-07-02": "Food"}


def test_import_uses_highest_sequence_of_occurrence_override(client):
    shared_properties = "UID:1", "RECURRENCE-ID;VALUE=DATE:20270708"
    second_revision = make_event("Cans", "2027-07-10", *shared_properties, "SEQUENCE:2")
    first_revision = make_event("Cans", "2027-07-09", *shared_properties, "SEQUENCE:1")
    import_calendar(
        client,
        make_ics(
            make_event("Cans", "2027-07-01", WEEKLY_RRULE, "UID:1"), second_revision, first_revision
        ),
    )
    assert list(get_bins_by_date(client)) == ["2027-07-01", "2027-07-10", "2027-07-15"]


@pytest.mark.parametrize(
    ("zone", "until"),
    [
        ("Europe/London", "20270715T230000Z"),
        ("Europe/Berlin", "20270715T220000Z"),
        ("Australia/Sydney", "20270715T140000Z"),
        ("America/Chicago", "20270716T050000Z"),
        ("America/Chicago", "20270716T000000Z"),
        ("Europe/Berlin", "20270722T215959Z"),
        ("Europe/Berlin", "20270722T235959Z"),
    ],
)
def test_all_day_rule_with_utc_until_includes_last_collection(make_client, zone, until):
    client = make_client(zone=ZoneInfo(zone))
    import_calendar(
        client, make_ics(make_event("Cans", "2027-07-02", f"RRULE:FREQ=WEEKLY;UNTIL={until}"))
    )
    assert list(get_bins_by_date(client)) == ["2027-07-02", "2027-07-09", "2027-07-16"]


@pytest.mark.parametrize(
    ("zone", "exdate_suffix", "recurrence_id_suffix"),
    [
        ("Europe/Berlin", ":20270125T230000Z", ":20270118T230000Z"),
        ("America/New_York", ":20270126T050000Z", ":20270119T050000Z"),
        ("America/New_York", ":20270126T000000Z", ":20270119T000000Z"),
        ("UTC", ";TZID=Europe/Berlin:20270126T000000", ";TZID=Europe/Berlin:20270119T000000"),
    ],
)
def test_all_day_series_applies_timestamp_exceptions(
    make_client, zone, exdate_suffix, recurrence_id_suffix
):
    client = make_client(zone=ZoneInfo(zone))
    series = make_event(
        "Refuse", "2027-01-12", "UID:r", "RRULE:FREQ=WEEKLY;COUNT=4", f"EXDATE{exdate_suffix}"
    )
    import_calendar(
        client,
        make_ics(
            series,
            make_event("Refuse", "2027-01-20", "UID:r", f"RECURRENCE-ID{recurrence_id_suffix}"),
        ),
    )
    assert list(client.list_collections(days=60)) == ["2027-01-12", "2027-01-20", "2027-02-02"]
