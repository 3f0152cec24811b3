"""Tests of household.ics and its URL under --http, using an independent iCalendar parser."""

import datetime as dt
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from zoneinfo import ZoneInfo

import httpx2
import icalendar
import pytest
from faults import intercept_disk, make_copy_on_write_disk_full_hook, make_disk_full_hook
from support import SERVER_COMMAND, make_minimal_environment, run_cli

import server

TOKEN = "a-long-random-t0ken"
parse_date = dt.date.fromisoformat


def parse_events(ics_bytes):
    calendar = icalendar.Calendar.from_ical(ics_bytes)
    assert not any(component.errors for component in calendar.walk())
    events = calendar.walk("VEVENT")
    assert len({event["UID"] for event in events}) == len(events)
    return sorted(events, key=lambda event: (str(event.start), event["SUMMARY"]))


def read_events(client):
    """Flush any pending calendar update, and return the events in household.ics."""
    server.shut_down_services(client.context)
    return parse_events((client.path / "household.ics").read_bytes())


def export_events(client):
    client.call("export_calendar")
    return read_events(client)


def list_summaries(events):
    return [event["SUMMARY"] for event in events]


def get_starts_by_uid(events):
    return {event["UID"]: event.start for event in events}


def list_alarm_offsets(event):
    return [alarm["TRIGGER"].dt for alarm in event.walk("VALARM")]


def test_calendar_file_is_not_created_before_export(client):
    client.call("create_task", description="a", due="friday")
    server.shut_down_services(client.context)
    assert "household.ics" not in client.read_files()


def test_export_without_events_writes_valid_calendar_with_refresh_interval(client):
    assert export_events(client) == []
    calendar = icalendar.Calendar.from_ical(client.read("household.ics"))
    assert calendar.subcomponents
    assert {"VERSION", "PRODID", "REFRESH-INTERVAL", "X-PUBLISHED-TTL"} <= set(calendar)


def test_export_response_includes_subscription_instructions(client):
    response = client.call("export_calendar")
    assert "household.ics" in response and "--http" in response and "synced folder" in response


def test_export_includes_every_occurrence_within_one_year(client):
    client.call("create_task", description="Rent", repeat="monthly", due="2027-01-31")
    client.call("create_task", description="Undated")
    client.call("set_bin", bin_type="food", repeat="every friday")
    events = export_events(client)
    rent_dates = [event.start for event in events if event["SUMMARY"] == "Rent"]
    assert [date.day for date in rent_dates] == [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
    assert list_summaries(events).count("Bins: food") == 52
    assert len(events) == 12 + 52


def test_export_includes_non_recurring_task_beyond_one_year(client):
    client.call("create_task", description="Renew the passport", due="2031-05-06")
    assert [event.start for event in export_events(client)] == [parse_date("2031-05-06")]


def test_export_preserves_local_time_across_dst_transition(make_client):
    client = make_client(zone=ZoneInfo("Europe/London"))
    client.call("create_task", description="Choir", due="2027-03-23 7pm", repeat="weekly 2 times")
    events = export_events(client)
    assert [event.start for event in events] == [
        dt.datetime(2027, 3, 23, 19, tzinfo=dt.UTC),
        dt.datetime(2027, 3, 30, 18, tzinfo=dt.UTC),
    ]
    assert [list_alarm_offsets(event) for event in events] == [[dt.timedelta(0)]] * 2


@pytest.mark.parametrize("due", ["20 January", "20 January 3pm"])
def test_export_converts_remind_days_to_alarm_offset(client, due):
    client.call("create_task", description="MOT", due=due, remind_days=7)
    [event] = export_events(client)
    assert sorted(offset.days for offset in list_alarm_offsets(event)) == [-7, 0]


def test_export_moves_overdue_task_to_today_and_omits_past_event(client):
    client.call("create_task", description="Tax", due="tuesday")
    client.call("create_task", description="Dentist", due="tuesday", event=True)
    [event] = export_events(client.set_clock("2027-01-08"))
    assert (event["SUMMARY"], event.start) == ("Tax", parse_date("2027-01-08"))


def test_export_event_includes_end_location_details_and_advance_alarm(client):
    event_fields = {"event": True, "place": "Mill Lane, Leeds", "details": "Bring the form"}
    client.call("create_task", description="Dentist", due="tuesday 3 to 3:45pm", **event_fields)
    [event] = export_events(client)
    assert event.end - event.start == dt.timedelta(minutes=45)
    assert (event["LOCATION"], event["DESCRIPTION"]) == ("Mill Lane, Leeds", "Bring the form")
    assert list_alarm_offsets(event) == [dt.timedelta(minutes=-30)]


def test_export_in_progress_multi_day_event_preserves_date_range(client):
    client.call("create_task", description="Away", due="13 to 17 February", event=True)
    [event] = export_events(client.set_clock("2027-02-15"))
    assert (event.start, event.end) == (parse_date("2027-02-13"), parse_date("2027-02-18"))


def test_export_aggregates_low_priority_backlog_into_one_event_without_alarm(client):
    client.write(
        "notes/Old.md", "".join(f"- [ ] Job {index} 📅 2025-03-01\n" for index in range(200))
    )
    client.call("create_task", description="Tax", due="2026-06-01", priority="high")
    client.call("create_task", description="Shed", due="2026-06-01", priority="low")
    backlog_event, *urgent_events = export_events(client)
    assert (backlog_event["SUMMARY"], list_alarm_offsets(backlog_event)) == (
        "199 more overdue tasks",
        [],
    )
    assert list_summaries(urgent_events) == ["Job 0", "Job 1", "Tax"]


def test_export_does_not_aggregate_single_excess_overdue_task(client):
    descriptions = ["Gutter", "Hedge", "Shed", "Tax"]
    for description in descriptions:
        client.call("create_task", description=description, due="yesterday")
    assert list_summaries(export_events(client)) == descriptions


def test_time_zone_change_does_not_move_events_until_next_export(make_client):
    london_client = make_client(zone=ZoneInfo("Europe/London"))
    london_client.call("create_task", description="Dentist", due="2027-07-06 15:00", event=True)
    [original_event] = export_events(london_client)
    new_york_client = make_client(zone=ZoneInfo("America/New_York"))
    new_york_client.call("create_task", description="Undated")
    assert read_events(new_york_client) == [original_event]
    assert export_events(new_york_client)[0].start - original_event.start == dt.timedelta(hours=5)


def test_find_zone_name_matches_unnamed_zone_by_utc_offsets():
    class UnnamedZone(dt.tzinfo):
        sydney = ZoneInfo("Australia/Sydney")
        utcoffset, dst = sydney.utcoffset, sydney.dst

    zone_name = server.find_zone_name(UnnamedZone(), dt.datetime(2027, 1, 4, tzinfo=dt.UTC), "")
    offsets = [
        dt.datetime(2027, month, 1, tzinfo=ZoneInfo(zone_name)).strftime("%z") for month in (1, 7)
    ]
    assert offsets == ["+1100", "+1000"]


def test_calendar_syncs_moved_vault_without_duplicate_events(make_client, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/Car.md").write_text("- [ ] MOT 📅 2027-01-09\n", encoding="utf-8")
    original_events = export_events(make_client(notes_directory=tmp_path / "old"))
    client = make_client(notes_directory=(tmp_path / "old").rename(tmp_path / "new"))
    client.call("update_task", match="MOT", due="sunday")
    assert get_starts_by_uid(read_events(client)) == {
        original_events[0]["UID"]: parse_date("2027-01-10")
    }
    client.call("complete_task", match="MOT")
    assert read_events(client) == []


def test_calendar_update_preserves_inode(client):
    export_events(client)
    original_inode = (client.path / "household.ics").stat().st_ino
    for tool_name, arguments in (
        ("create_task", {"description": "Tax", "due": "friday"}),
        ("undo", {}),
    ):
        client.call(tool_name, **arguments)
        assert len(read_events(client)) == (tool_name == "create_task")
        assert (client.path / "household.ics").stat().st_ino == original_inode


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1", "which no phone can reach. For that, use --http 0.0.0.0:8000"),
        ("0.0.0.0", "subscribe to http://kitchen.local:8000/c.ics"),
        ("192.168.1.5", "subscribe to http://192.168.1.5:8000/c.ics"),
    ],
)
def test_format_calendar_address_returns_reachable_url_or_loopback_hint(
    monkeypatch, address, expected
):
    monkeypatch.setattr("socket.gethostname", lambda: "kitchen.lan")
    assert expected in server.format_calendar_address(address, 8000, "/c.ics")


def test_export_includes_rotation_assignee_in_event_summary(client):
    client.call("create_task", description="Dishes", repeat="daily 3 times", who=["Sam", "Jo"])
    assert list_summaries(export_events(client)) == ["Dishes (Sam)", "Dishes (Jo)", "Dishes (Sam)"]


def test_export_round_trips_special_characters_and_folds_long_lines(client):
    description = "Buy milk, eggs; 牛乳 \\ ☕ " * 9 + "END:VEVENT"
    client.call("create_task", description=description, due="friday")
    assert list_summaries(export_events(client)) == [description]
    lines = client.read_files()["household.ics"].split(b"\r\n")
    assert all(len(line) <= 75 and b"\n" not in line for line in lines)


def test_calendar_syncs_after_task_change_bin_change_and_undo(client):
    export_events(client)
    client.call("create_task", description="Tax", due="tuesday")
    assert list_summaries(read_events(client)) == ["Tax"]
    client.call("set_bin", bin_type="tree", dates=["friday"])
    assert list_summaries(read_events(client)) == ["Tax", "Bins: tree"]
    client.call("complete_task", taskId=1)
    assert list_summaries(read_events(client)) == ["Bins: tree"]
    for expected in ["Tax", "Bins: tree"], ["Tax"], []:
        client.call("undo")
        assert list_summaries(read_events(client)) == expected


def test_calendar_syncs_after_complete_task_by_match(client):
    client.call("create_task", description="Tax", due="tuesday")
    export_events(client)
    client.call("complete_task", match="tax")
    assert read_events(client) == []


def test_calendar_syncs_in_background_before_shutdown(client):
    client.call("export_calendar")
    client.call("create_task", description="Tax", due="tuesday")
    deadline = time.monotonic() + 30
    while "SUMMARY:Tax" not in client.read("household.ics"):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_export_does_not_create_undo_entry(client):
    client.call("export_calendar")
    assert client.call("undo") == "Nothing to undo."
    assert "household.ics" in client.read_files()


def test_tool_call_does_not_block_on_calendar_lock(client):
    client.call("export_calendar")
    with server.open_locked_file(client.state_directory / "calendar-lock", "ab"):
        client.call("create_task", description="Tax", due="tuesday")
        client.call("create_task", description="Vet", due="friday")
        assert "Tax" not in client.read("household.ics")
    assert list_summaries(read_events(client)) == ["Tax", "Vet"]


def test_calendar_sync_does_not_recreate_deleted_file(client):
    export_events(client)
    (client.path / "household.ics").unlink()
    client.call("create_task", description="Tax", due="tuesday")
    server.shut_down_services(client.context)
    assert "household.ics" not in client.read_files()


def test_calendar_sync_with_invalid_tasks_file_preserves_task_events(client):
    client.call("create_task", description="Tax", due="tuesday")
    export_events(client)
    client.write("tasks.json", "[")
    client.call("set_bin", bin_type="tree", dates=["friday"])
    assert list_summaries(read_events(client)) == ["Tax", "Bins: tree"]


@pytest.mark.parametrize("status", ["done", "skipped"])
def test_occurrence_uid_is_stable_when_other_occurrences_close_or_reopen(client, status):
    client.call("create_task", description="Hoover", repeat="every friday 4 times")
    original_starts = get_starts_by_uid(export_events(client))
    for occurrence_date in "8 January", "15 January":
        client.call("update_task", taskId=1, on=occurrence_date, status=status)
    assert get_starts_by_uid(read_events(client)) == dict(list(original_starts.items())[2:])
    client.call("update_task", taskId=1, status="open")
    assert get_starts_by_uid(read_events(client)) == dict(list(original_starts.items())[1:])


@pytest.mark.parametrize("repeat", ["", "weekly 2 times", "2 weeks after done"])
def test_reschedule_task_preserves_uid_and_increments_sequence(client, repeat):
    client.call("create_task", description="Hoover", due="friday", repeat=repeat)
    old_event, *old_other_events = export_events(client)
    client.call("update_task", taskId=1, due="saturday")
    new_event, *new_other_events = read_events(client)
    assert (new_event["UID"], new_event.start) == (old_event["UID"], parse_date("2027-01-09"))
    assert new_event["SEQUENCE"] > old_event["SEQUENCE"]
    assert new_other_events == old_other_events


def test_event_uids_differ_between_data_directories(make_client):
    clients = make_client("one"), make_client("other")
    for client in clients:
        client.call("create_task", description="Tax", due="friday")
        client.call("set_bin", bin_type="tree", dates=["friday"])
    assert len({event["UID"] for client in clients for event in export_events(client)}) == 4


def test_export_of_unchanged_data_is_identical_across_times_and_servers(client, make_client):
    client.call("create_task", description="Tax, " * 30, due="fri 9am", repeat="weekly")
    client.call("set_bin", bin_type="food", repeat="every friday")
    export_events(client)
    original_calendar = client.read("household.ics")
    export_events(make_client().set_clock("2027-01-05T17:00"))
    assert client.read("household.ics") == original_calendar


def test_calendar_syncs_after_cli_commands(tmp_path):
    path = tmp_path / "household.ics"
    run_cli(tmp_path, "export_calendar")
    run_cli(tmp_path, "create_task", "description=Tax", "due=in 3 days")
    assert list_summaries(parse_events(path.read_bytes())) == ["Tax"]
    run_cli(tmp_path, "undo")
    assert parse_events(path.read_bytes()) == []


@pytest.mark.parametrize(
    "make_fault_hook", [make_disk_full_hook, make_copy_on_write_disk_full_hook]
)
def test_full_disk_at_any_step_leaves_complete_calendar(client, make_fault_hook):
    client.call("create_task", description="Tax", due="friday")
    client.call("export_calendar")
    old_calendar = client.read("household.ics")
    client.write("tasks.json", [{"id": 1, "description": "Vet " * 50, "due": "2027-01-08"}])
    with intercept_disk(client, partial_writes=True) as disk_operations:
        client.call("export_calendar")
    new_calendar = client.read("household.ics")
    for disk_operation in disk_operations:
        client.write("household.ics", old_calendar)
        with intercept_disk(
            client, make_fault_hook(disk_operation.sequence_number), partial_writes=True
        ):
            _, is_error = client.get_result("export_calendar")
        assert client.read("household.ics") == (old_calendar if is_error else new_calendar)
        assert not list(client.path.glob(".*.tmp"))


def test_failed_background_update_is_reported_until_retry_succeeds(client):
    client.call("export_calendar")
    client.write("tasks.json", [{"id": 1, "description": "Vet", "due": "2027-01-08"}])
    phone_calendar = client.context.get_service(server.PhoneCalendar)
    with intercept_disk(client, make_disk_full_hook(0)):
        phone_calendar.schedule_update()
        server.run_in_background(phone_calendar.flush_update).result()
        response = client.call("list_tasks")
    assert "household.ics is out of date, and so is the phone: No space left" in response
    phone_calendar.schedule_update()
    assert list_summaries(read_events(client)) == ["Vet"]
    assert "out of date" not in client.call("list_tasks")


@pytest.mark.parametrize(
    ("due", "expected_minutes"),
    [
        ("2027-03-28 01:45", 30),
        ("2027-03-28 01:45 to 02:15", 30),
        ("2027-03-28 00:30 to 02:30", 60),
        ("2027-10-31 01:45", 30),
    ],
)
def test_export_event_across_dst_transition_has_positive_duration(
    make_client, due, expected_minutes
):
    client = make_client(zone=ZoneInfo("Europe/London"))
    client.call("create_task", description="Flight", due=due)
    [event] = export_events(client)
    assert event.end - event.start == dt.timedelta(minutes=expected_minutes)


def test_timed_task_in_other_zone_reports_calendar_zone(make_client):
    london_client = make_client(zone=ZoneInfo("Europe/London"))
    assert "Times are in Europe/London." in london_client.call("export_calendar")
    assert "phone calendar uses" not in london_client.call(
        "create_task", description="Vet", due="friday 3pm"
    )
    new_york_client = make_client(zone=ZoneInfo("America/New_York"))
    response = new_york_client.call("create_task", description="Call", due="friday 3pm")
    assert (
        "Europe/London, so it shows 15:00 in that zone, which is Fri 2027-01-08 10:00" in response
    )
    assert "Europe/London" in new_york_client.call("update_task", taskId=1, due="4pm")
    assert "phone" not in new_york_client.call("create_task", description="Untimed", due="friday")


@contextmanager
def run_http_server(data_directory, token=TOKEN, **settings):
    """Run the server with --http on `data_directory`, and yield the calendar URL that it prints.

    `token` is the bearer token, and `settings` are additional environment variables.
    """
    environment = make_minimal_environment(data_directory, HOUSEHOLD_TOKEN=token, **settings)
    command = [*SERVER_COMMAND, "--http", "0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            startup_output = process.stderr.readline() + process.stderr.readline()
            yield re.search(r"http://127\.0\.0\.1:\d+/calendar/\w+\.ics", startup_output)[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def calendar_url(data_directory):
    with run_http_server(data_directory) as calendar_url:
        yield calendar_url


@pytest.fixture(scope="module")
def http_client():
    with httpx2.Client(timeout=60, trust_env=False) as client:
        yield client


def test_calendar_url_serves_current_data_and_returns_304_if_unchanged(
    data_directory, calendar_url, http_client
):
    initial_response = http_client.get(calendar_url)
    assert initial_response.headers["content-type"] == "text/calendar; charset=utf-8"
    assert parse_events(initial_response.content) == []
    run_cli(data_directory, "create_task", "description=Tax", "due=in 3 days")
    modified_response = http_client.get(
        calendar_url, headers={"If-None-Match": initial_response.headers["etag"]}
    )
    assert list_summaries(parse_events(modified_response.content)) == ["Tax"]
    unmodified_response = http_client.get(
        calendar_url, headers={"If-None-Match": modified_response.headers["etag"]}
    )
    assert (unmodified_response.status_code, unmodified_response.content) == (304, b"")
    assert not (data_directory / "household.ics").exists()


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_calendar_url_rejects_write_methods_with_405(calendar_url, http_client, method):
    assert http_client.request(method, calendar_url).status_code == 405


def test_calendar_url_neither_exposes_token_nor_authorizes_mcp_requests(calendar_url, http_client):
    origin, _, secret = calendar_url.removesuffix(".ics").partition("/calendar/")
    assert TOKEN not in calendar_url and TOKEN.encode().hex() not in calendar_url
    auth_headers = {"Authorization": f"Bearer {secret}"}
    assert http_client.post(f"{origin}/mcp", json={}, headers=auth_headers).status_code == 401
    assert http_client.get(f"{origin}/calendar/{secret[:-1]}.ics").status_code in (401, 404)


def test_calendar_url_is_stable_across_restart_and_changes_with_token(data_directory, calendar_url):
    path = httpx2.URL(calendar_url).path
    with (
        run_http_server(data_directory) as restarted_url,
        run_http_server(data_directory, "another-random-t0ken") as new_token_url,
    ):
        assert httpx2.URL(restarted_url).path == path
        assert httpx2.URL(new_token_url).path != path


def test_http_server_closes_idle_connection(calendar_url):
    parsed_url = httpx2.URL(calendar_url)
    with socket.create_connection((parsed_url.host, parsed_url.port), timeout=30) as idle_socket:
        assert idle_socket.recv(1) == b""


@pytest.mark.parametrize("is_linked", [False, True])
def test_http_serves_external_vault_only_while_exported(tmp_path, http_client, is_linked):
    data_directory, vault = tmp_path / "data", tmp_path / "vault"
    data_directory.mkdir()
    vault.mkdir()
    (vault / "Private.md").write_text("- [ ] Therapy 📅 2199-01-08\n", encoding="utf-8")
    settings = {"HOUSEHOLD_NOTES": str(vault)}
    if is_linked:
        (data_directory / "notes").symlink_to(vault)
        settings = {}
    with run_http_server(data_directory, **settings) as calendar_url:
        assert "Therapy" not in http_client.get(calendar_url).text
        run_cli(data_directory, "export_calendar", **settings)
        assert "Therapy" in http_client.get(calendar_url).text
        # An earlier version left the same events in the private copy.
        [private_copy] = data_directory.glob("**/household-mcp/*/household.ics")
        (data_directory / "household.ics").replace(private_copy)
        assert "Therapy" not in http_client.get(calendar_url).text


@pytest.mark.parametrize(
    ("include", "expected_summaries"),
    [
        (["events"], {"Clinic"}),
        ("Bins, tasks", {"Bins: food", "Tablet"}),
        (["checkboxes"], {"MOT"}),
    ],
)
def test_export_include_selects_kinds_for_later_updates_by_any_server(
    make_client, include, expected_summaries
):
    client = make_client()
    client.call("set_bin", bin_type="food", repeat="every friday")
    client.write("notes/Car.md", "- [ ] MOT 📅 2027-01-09\n")
    client.call("export_calendar")
    assert "It omits" in client.call("export_calendar", include=include)
    other_client = make_client()
    other_client.call("create_task", description="Tablet", repeat="daily at 8am")
    other_client.call("create_task", description="Clinic", due="friday 2pm", event=True)
    assert set(list_summaries(read_events(other_client))) == expected_summaries
    assert set(list_summaries(export_events(client))) == expected_summaries
    client.call("export_calendar", include=["bins", "events", "tasks", "checkboxes"])
    assert set(list_summaries(read_events(client))) == {"Bins: food", "Tablet", "Clinic", "MOT"}


def test_export_without_checkboxes_revokes_sharing_of_external_vault(make_client, tmp_path):
    owner, partner = make_client(notes_directory=tmp_path / "vault"), make_client()
    owner.write(owner.notes / "Diary.md", "- [ ] Therapy 📅 2027-01-09\n")
    owner.call("export_calendar")
    assert "Anyone" not in owner.call("export_calendar", include=["tasks"])
    partner.call("export_calendar", include=["tasks", "checkboxes"])
    owner.call("create_task", description="Mow", due="friday")
    assert list_summaries(read_events(owner)) == ["Mow"]


def test_export_rejects_unknown_kind(client):
    assert "'bins', 'events'" in client.expect_error("export_calendar", include=["chores"])
