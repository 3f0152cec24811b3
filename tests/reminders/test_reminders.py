"""The reminders that a real ntfy server holds, under a simulated clock."""

import datetime as dt
import os
import random
import re
import shutil
from collections import Counter
from zoneinfo import ZoneInfo

import httpx2
import pytest
from ntfy_server import (
    MONDAY,
    SIMULATION_OPTIONS,
    Topic,
    flush_reminders,
    format_time,
    reconcile_reminders,
    run_ntfy,
)

import server


@pytest.fixture(scope="module")
def ntfy_url(tmp_path_factory):
    with run_ntfy(tmp_path_factory.mktemp("ntfy"), *SIMULATION_OPTIONS) as url:
        yield url


@pytest.fixture
def topic(ntfy_url):
    return Topic(f"{ntfy_url}/{os.urandom(8).hex()}")


@pytest.fixture
def make_client(make_client, topic):
    """Return the client factory with `topic` configured, and the clock at 10:00 on MONDAY."""

    def create_client(*arguments, **settings):
        client = make_client(*arguments, ntfy_url=topic.url, **settings)
        return client.set_clock(f"{MONDAY}T10:00")

    return create_client


def call_and_flush(client, tool_name, **arguments):
    response = client.call(tool_name, **arguments)
    flush_reminders(client)
    return response


def test_reminders_group_bins_by_evening_and_untimed_tasks_by_day(client, topic):
    client.call("set_bin", bin_type="Recycling", colour="blue", repeat="every tuesday", who=["Tom"])
    client.call("set_bin", bin_type="Food", repeat="every tuesday")
    client.call("create_task", description="Hoover", due="wednesday", who=["Sam"])
    client.call("create_task", description="Gran", due="friday", event=True, remind_days=3)
    client.call("create_task", description="Ring Jo", due="tomorrow 3pm")
    client.call("create_task", description="Dentist", due="wed 00:15", event=True, place="Mill St")
    client.write("notes/Car.md", f"- [ ] MOT 📅 {MONDAY + dt.timedelta(days=2)}\n")
    flush_reminders(client)
    source = client.read("notes/.household-calendar")
    assert topic.list_reminders() == [
        "Mon 19:00 Food\nRecycling (blue; Tom)",
        "Tue 09:00 Gran - Fri 2040-01-06",
        "Tue 15:00 Ring Jo",
        "Tue 23:45 Dentist\nMill St",
        "Wed 09:00 Hoover (Sam)\nRing Jo - Overdue since Tue 2040-01-03\n\n"
        f"From notes ({source[-4:]}):\nMOT - Car.md",
    ]
    assert [message["title"] for message in topic.list_messages()] == [
        "Bins to put out tonight",
        "Tasks for Tue 2040-01-03",
        "Today at 15:00",
        "Wed 2040-01-04 at 00:15",
        "Tasks for Wed 2040-01-04",
        "Household reminders",
    ]
    assert "household.ics" not in client.read_files()


@pytest.mark.parametrize(
    ("tool_name", "arguments", "expected_reminders"),
    [
        ("complete_task", {"taskId": 1}, []),
        ("update_task", {"taskId": 1, "status": "skipped"}, []),
        ("update_task", {"taskId": 1, "status": "deleted"}, []),
        ("update_task", {"taskId": 1, "due": "friday"}, []),
        ("update_task", {"taskId": 1, "due": "wed 5pm"}, ["Wed 17:00 Ring Jo"]),
        ("update_task", {"taskId": 1, "due": "wed all day"}, ["Wed 09:00 Ring Jo"]),
        ("update_task", {"taskId": 1, "description": "Ring Al"}, ["Wed 15:00 Ring Al"]),
        ("undo", {}, []),
    ],
)
def test_write_cancels_or_replaces_reminder(
    client, topic, tool_name, arguments, expected_reminders
):
    call_and_flush(client, "create_task", description="Ring Jo", due="wed 3pm")
    assert topic.list_reminders() == ["Wed 15:00 Ring Jo"]
    call_and_flush(client, tool_name, **arguments)
    assert topic.list_reminders() == expected_reminders


@pytest.mark.parametrize(
    ("due", "alarm", "expected_reminders"),
    [
        ("wed 3pm", "90 mins before", ["Wed 13:30 Vet"]),
        ("wed 3pm", "8am", ["Wed 08:00 Vet"]),
        ("wed 3pm", "the evening before", ["Tue 18:00 Vet"]),
        ("wed 3pm", "night before at 9pm", ["Tue 21:00 Vet"]),
        ("wed 3pm", "at the start", ["Wed 15:00 Vet"]),
        ("17 January 3pm", "two weeks before", ["Tue 15:00 Vet"]),
        ("wednesday", "day before at 6pm", ["Tue 18:00 Vet"]),
        ("wed 3pm", "day before at 6pm and 1 hour before", ["Tue 18:00 Vet", "Wed 14:00 Vet"]),
        ("wednesday", "night before; 7am on the day", ["Tue 20:00 Vet", "Wed 07:00 Vet"]),
        ("wed 3pm", "2pm, and an hour before", ["Wed 14:00 Vet"]),
        ("wed 3pm", "none", []),
        ("tomorrow", "off", []),
    ],
)
def test_task_alarm_replaces_default_reminder(client, topic, due, alarm, expected_reminders):
    call_and_flush(client, "create_task", description="Vet", due=due, alarm=alarm)
    assert topic.list_reminders() == expected_reminders


@pytest.mark.parametrize(
    "alarm",
    ["soon", "29 days before", "1 hour before at 8am", "8am and soon", "1am;2am;3am;4am;5am"],
)
def test_invalid_alarm_is_rejected(client, alarm):
    message = client.expect_error("create_task", description="Vet", due="wed", alarm=alarm)
    assert "Cannot parse `alarm`" in message


def test_all_triggers_are_reported_and_follow_a_move(client, topic):
    alarm = "day before at 6pm and 8am"
    response = client.call("create_task", description="Vet", due="tue 3pm", alarm=alarm)
    assert "alarm 1 day before at 18:00 and on the day at 08:00" in response
    assert re.search(r"ring on Mon \S+ at 18:00 and on Tue \S+ at 08:00\.", response)
    call_and_flush(client, "update_task", taskId=1, due="wed")
    assert topic.list_reminders() == ["Tue 18:00 Vet", "Wed 08:00 Vet"]


@pytest.mark.parametrize(
    ("alarm", "expected_reminders"),
    [
        ("7pm and 6:30am", ["Mon 19:00 Food", "Tue 06:30 Food"]),
        ("1pm on the day", ["Tue 13:00 Food"]),
    ],
)
def test_bin_triggers_are_on_the_expected_days(client, topic, alarm, expected_reminders):
    call_and_flush(client, "set_bin", bin_type="Food", repeat="every tuesday", alarm=alarm)
    assert topic.list_reminders() == expected_reminders


def test_alarm_can_be_off_for_some_occurrences(client, topic):
    client.call("create_task", description="Shift", repeat="daily at 2pm", event=True)
    call_and_flush(client, "update_task", taskId=1, on="tomorrow", alarm="off")
    assert topic.list_reminders() == ["Mon 13:30 Shift", "Wed 13:30 Shift"]
    assert client.call("get_agenda", days=3).count("Shift (alarm off)") == 1


def test_bin_alarm_applies_to_reminders_and_phone_calendar(client, topic):
    for name, alarm in ("Food", "8pm"), ("Glass", "6:30am"), ("Paper", "off"), ("Cans", ""):
        response = client.call("set_bin", bin_type=name, repeat="every tuesday", alarm=alarm)
    assert response.endswith("The phone will ring 1 day before at 19:00.")
    assert "alarm 1 day before at 20:00" in client.call("get_bin_types")
    call_and_flush(client, "export_calendar")
    assert topic.list_reminders() == ["Mon 19:00 Cans", "Mon 20:00 Food", "Tue 06:30 Glass"]
    triggers = set(re.findall(r"TRIGGER:(\S+)", client.read("household.ics")))
    assert triggers == {"-PT300M", "-PT240M", "PT390M"}
    assert "needs one" in client.expect_error("set_bin", bin_type="Food", alarm="1 hour before")


@pytest.mark.parametrize(
    ("if_missed", "expected_times"),
    [("skip", ["Mon 17:00"]), ("keep", ["Mon 17:00", "Tue 09:00", "Wed 09:00"])],
)
def test_overdue_timed_occurrence_is_in_digest_only_if_kept(
    client, topic, if_missed, expected_times
):
    call_and_flush(
        client, "create_task", description="Dose", repeat="every monday at 5pm", if_missed=if_missed
    )
    assert [reminder[:9] for reminder in topic.list_reminders()] == expected_times


def test_bin_with_morning_alarm_is_not_put_out_tonight(client, topic):
    arguments = {"repeat": "every tuesday", "alarm": "6:30am", "description": "Edna's too"}
    call_and_flush(client, "set_bin", bin_type="Food", **arguments)
    assert topic.list_reminders() == ["Tue 06:30 Food - Edna's too"]
    for tool_name in "get_agenda", "get_next_collection":
        response = client.call(tool_name)
        assert "Food (goes out that morning)" in response and "tonight" not in response
    assert client.get_view_data("get_agenda_view")["days"][0]["binsToPutOut"] == []


def test_task_created_overdue_announces_its_daily_reminder(client, topic):
    response = call_and_flush(client, "create_task", description="Late", due="yesterday")
    assert response.endswith("which has passed. While overdue, it is in each 09:00 list.")
    assert topic.list_reminders()[0].startswith("Tue 09:00 Late")


def test_ending_series_with_skip_announces_no_alarm(client):
    client.call("create_task", description="Call", due="wed 8pm", repeat="weekly")
    assert "ring" not in client.call("update_task", taskId=1, repeat="none", status="skipped")


def test_completed_task_shows_its_alarm(client):
    client.call("create_task", description="Sofa", due="wed", alarm="day before at 8pm")
    assert "alarm 1 day before at 20:00" in client.call("complete_task", taskId=1)


def test_moved_collection_moves_reminder(client, topic):
    call_and_flush(client, "set_bin", bin_type="Food", repeat="every tuesday")
    call_and_flush(client, "move_collections", date="tuesday", shift_days=1)
    assert topic.list_reminders() == ["Tue 19:00 Food - moved from Tue 2040-01-03"]


@pytest.mark.parametrize(
    "text",
    [
        '=?UTF-8?B?YQ==?= \\n {{.x}} "q"',
        "  密 🗑️  \u2028 \x07 a ",
        "密" * 2_000,
        "From notes (abcd):",
    ],
    ids=["encodings", "whitespace", "long", "heading"],
)
def test_unchanged_data_causes_no_publish_for_any_text(client, topic, text):
    for due in ["wed 3pm", *["wed"] * 8]:
        client.call("create_task", description=text, due=due, details=text)
    flush_reminders(client)
    entries = topic.list_entries()
    reconcile_reminders(client)
    assert topic.list_entries() == entries
    assert topic.list_reminders()[1].startswith(f"Wed 15:00 {server.to_single_line(text)[:100]}")
    assert "Push reminders" not in client.call("get_agenda")


def test_delivered_reminder_is_resent_only_if_postponed(client, topic):
    call_and_flush(client, "create_task", description="Ring Jo", due="3pm")
    delivered_message = topic.list_messages()[0]
    client.set_clock(f"{MONDAY}T14:59:50")
    call_and_flush(client, "update_task", taskId=1, description="Ring Al")
    assert topic.list_messages()[0] == delivered_message
    client.set_clock(f"{MONDAY}T15:05")
    call_and_flush(client, "update_task", taskId=1, due="4pm")
    assert "Mon 16:00 Ring Al" in topic.list_reminders()


def test_imminent_alarm_is_published_once_with_minimum_delay(client, topic):
    client.set_clock(f"{MONDAY}T14:59:55")
    call_and_flush(client, "create_task", description="Oven", due="today 3pm")
    message = topic.list_messages()[0]
    reconcile_reminders(client, client.set_clock(f"{MONDAY}T15:00:05"))
    assert topic.list_messages()[0] == message and format_time(message) == "Mon 15:00"


def test_other_publishers_messages_are_untouched(make_client, topic):
    client, neighbor = make_client(), make_client("neighbor")
    headers = {"At": str(int(client.now) + 3_600), "X-Sequence-ID": "tasks-1"}
    httpx2.post(topic.url, content="Backup", headers=headers).raise_for_status()
    call_and_flush(neighbor, "create_task", description="Theirs", due="wed 3pm")
    call_and_flush(client, "create_task", description="Ours", due="wed 3pm")
    call_and_flush(client, "complete_task", taskId=1)
    assert topic.list_reminders() == ["Mon 11:00 Backup", "Wed 15:00 Theirs"]


@pytest.mark.parametrize(
    ("now", "expected_end"),
    [
        ("10:00", "Thu 08:00"),
        ("12:10", "Thu 12:00"),
        ("23:00", "Thu 20:00"),
        ("03:00", "Wed 20:00"),
    ],
)
def test_last_message_announces_end_of_window_in_daytime(client, topic, now, expected_end):
    client.set_clock(f"{MONDAY}T{now}")
    call_and_flush(client, "create_task", description="Tablet", repeat="daily at 7pm")
    last_message = topic.list_messages()[-1]
    assert format_time(last_message) == expected_end
    assert last_message["message"].startswith("Reminders stop now unless you open your assistant")


def test_agenda_advances_window_after_suspend(client, topic):
    call_and_flush(client, "create_task", description="Ring Jo", due="saturday 3pm")
    assert topic.list_reminders() == []
    call_and_flush(client.set_clock("2040-01-05T09:30"), "get_agenda")
    assert topic.list_reminders() == ["Sat 15:00 Ring Jo"]


def test_reminder_limit_ends_window_early(client, topic, monkeypatch):
    monkeypatch.setattr(server, "MAX_REMINDERS", 3)
    call_and_flush(client, "create_task", description="Drops", repeat="daily at 11am and 5pm")
    assert list(map(format_time, topic.list_messages())) == [
        "Mon 11:00",
        "Mon 17:00",
        "Tue 11:00",
        "Tue 17:00",
    ]
    assert topic.list_messages()[-1]["message"] == server.WINDOW_END_MESSAGE


def test_reminders_use_exported_zone_across_dst_transition(make_client, topic):
    client = make_client(zone=ZoneInfo("Europe/London")).set_clock("2040-03-23T21:00")
    client.call("export_calendar", include=["events"])
    call_and_flush(client, "create_task", description="Walk", repeat="daily at 7am", due="saturday")
    traveller = make_client(zone=ZoneInfo("Asia/Tokyo"))
    traveller.now = client.now
    reconcile_reminders(traveller)
    timed_reminders = [line for line in topic.list_reminders() if line.endswith("00 Walk")]
    assert timed_reminders == ["Sat 07:00 Walk", "Sun 06:00 Walk", "Mon 06:00 Walk"]


def test_external_vault_is_sent_only_while_exported(make_client, topic, tmp_path):
    owner, partner = make_client(notes_directory=tmp_path / "vault"), make_client()
    owner.write(
        owner.notes / "Diary.md", "- [ ] Therapy 📅 2040-01-04\n- [ ] Pill ⏰ 2040-01-04 12:00"
    )
    call_and_flush(owner, "create_task", description="Mow", due="wednesday")
    assert topic.list_reminders() == ["Wed 09:00 Mow"]
    owner.call("export_calendar")
    flush_reminders(owner)
    # A server without the vault updates its own lines, and retains the vault's.
    call_and_flush(partner, "create_task", description="Shop", due="wednesday")
    digest, timed_reminder = topic.list_reminders()
    assert digest.startswith("Wed 09:00 Mow\nShop\n\n") and digest.endswith("Therapy - Diary.md")
    assert timed_reminder == "Wed 12:00 Pill\nDiary.md"
    entries = topic.list_entries()
    reconcile_reminders(owner, partner)
    assert topic.list_entries() == entries
    (owner.path / "household.ics").unlink()
    reconcile_reminders(owner)
    assert topic.list_reminders() == ["Wed 09:00 Mow\nShop"]


def test_server_without_feed_retains_feed_reminders(make_client, topic, service):
    service.routes["/bins.csv"] = b"Date,Bin\n2040-01-04,Recycling\n"
    feed_client, other_client = make_client(feed_url=f"{service.url}/bins.csv"), make_client()
    call_and_flush(other_client, "set_bin", bin_type="Food", repeat="every wednesday")
    feed_client.call("import_calendar", path="feed", bins=["Recycling"])
    reconcile_reminders(feed_client, other_client)
    assert topic.list_reminders() == ["Tue 19:00 Food\nRecycling"]
    call_and_flush(other_client, "set_bin", bin_type="Glass", repeat="every tuesday")
    assert topic.list_reminders() == ["Mon 19:00 Glass", "Tue 19:00 Food\nRecycling"]


def test_unsynced_computer_retains_new_reminder_and_updates_after_sync(make_client, topic):
    laptop, desktop = make_client("laptop"), make_client("desktop")
    call_and_flush(laptop, "create_task", description="Old")
    shutil.copytree(laptop.path, desktop.path)
    call_and_flush(laptop, "create_task", description="Ring Jo", due="3pm")
    reminders = topic.list_reminders()
    reconcile_reminders(desktop)
    assert topic.list_reminders() == ["Mon 15:00 Ring Jo"]
    shutil.copy(laptop.path / "tasks.json", desktop.path)
    call_and_flush(desktop, "get_agenda")
    assert topic.list_reminders() == reminders


def test_replaced_calendar_id_leaves_no_duplicate(client, topic):
    call_and_flush(client, "create_task", description="Ring Jo", due="wed 3pm")
    client.write(".calendar-id", "0" * 16)
    reconcile_reminders(client)
    assert topic.list_reminders() == ["Wed 15:00 Ring Jo"] and len(topic.list_messages()) == 2


def test_unreadable_file_cancels_no_reminder(client, topic):
    for due in "wednesday", "wed 3pm":
        call_and_flush(client, "create_task", description="Mow", due=due)
    client.write("tasks.json", "[")
    reconcile_reminders(client.set_clock("2040-01-03T10:00"))
    assert topic.list_reminders() == ["Wed 09:00 Mow", "Wed 15:00 Mow"]
    assert format_time(topic.list_messages()[-1]) == "Thu 08:00"  # the window has not advanced
    assert "Push reminders are out of date" in client.call("get_agenda")


@pytest.mark.parametrize(
    ("arguments", "expected_notice"),
    [
        ({"due": "3pm"}, "Mon 2040-01-02 at 15:00. While overdue, it is in each 09:00 list."),
        ({"due": "tomorrow", "event": True}, "The phone will ring on Tue 2040-01-03 at 09:00."),
        ({"due": "3pm", "event": True}, "The phone will ring on Mon 2040-01-02 at 14:30."),
        (
            {"due": "today 8am", "repeat": "daily"},
            "The phone will ring on Tue 2040-01-03 at 08:00.",
        ),
        (
            {"due": "10:15", "event": True},
            "The phone will not ring for the alarm at 09:45, which has passed.",
        ),
        (
            {"due": "1 March 3:30pm", "remind_days": 1, "event": True},
            "The phone will ring on Wed 2040-02-29 at 15:00 and on Thu 2040-03-01 at 15:00, if the "
            "assistant is open at some time in the two days before.",
        ),
    ],
)
def test_create_timed_task_reports_alarm_time(client, arguments, expected_notice):
    assert client.call("create_task", description="a", **arguments).endswith(expected_notice)


def test_week_with_two_computers_misses_and_duplicates_nothing(make_client, topic, tmp_path):
    laptop = make_client("laptop", tmp_path / "laptop-state").set_clock(f"{MONDAY}T06:10")
    for bin_name, weekday in ("Food", "tuesday"), ("Glass", "tuesday"), ("Garden", "friday"):
        laptop.call("set_bin", bin_type=bin_name, repeat=f"every {weekday}")
    task_hours = range(10, 20)
    for hour in task_hours:
        laptop.call("create_task", description=f"Task {hour}", repeat=f"daily at {hour}:30")
    flush_reminders(laptop)
    desktop = make_client("desktop", tmp_path / "desktop-state")
    shutil.copytree(laptop.path, desktop.path)
    rng = random.Random(0)
    publish_dates = {}
    delivered_messages = {}
    expected_reminders = ["Mon 19:00 Food\nGlass", "Thu 19:00 Garden"]
    for hour_index in range(7, 7 * 24):
        now = dt.datetime.combine(MONDAY, dt.time()) + dt.timedelta(hours=hour_index, minutes=10)
        writer, reader = rng.sample([laptop.set_clock(str(now)), desktop.set_clock(str(now))], 2)
        for entry in topic.list_entries():
            publish_dates.setdefault(entry["id"], now.date())
            if entry["event"] == "message" and entry["time"] <= writer.now:
                delivered_messages[entry["id"]] = entry
        is_suspended = now.weekday() in (2, 3)  # both computers, for two days
        is_early = now.hour in task_hours and not is_suspended and rng.random() < 0.3
        if now.hour in task_hours and not is_early:
            expected_reminders.append(f"{now:%a %H}:30 Task {now.hour}")
        if is_suspended:
            continue
        for hour in {now.hour - 1, now.hour - (not is_early)}.intersection(task_hours):
            call_and_flush(writer, "update_task", match=f"Task {hour}", on="today", status="done")
        shutil.copy(writer.path / "tasks.json", reader.path)
        reconcile_reminders(writer, reader)
    reminders = [
        f"{format_time(message)} {message['message']}" for message in delivered_messages.values()
    ]
    assert sorted(reminders) == sorted(expected_reminders)
    assert max(Counter(publish_dates.values()).values()) < 100
