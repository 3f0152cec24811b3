import re

import pytest

import server


def parse_task_dates(response):
    """Return (description, ISO date) for each task line in `response`.

    A line without a date uses the date of the preceding day heading.
    """
    task_dates, heading_date = [], None
    for line in response.splitlines():
        date_match = re.search(r"\d{4}-\d\d-\d\d", line)
        if task_match := re.match(r"#\d+ (?:\[ \] )?(?:[\d:-]+ )?([^(]*\w)", line):
            task_dates.append((task_match[1], date_match[0] if date_match else heading_date))
        elif date_match:
            heading_date = date_match[0]
    return task_dates


@pytest.fixture
def tasks_client(make_client):
    return make_client("empty", tool_groups=frozenset(["tasks"]))


@pytest.fixture
def client(make_client, monkeypatch):
    """Return a client with a default location, a weekly bin and three dated tasks."""
    monkeypatch.setattr(server, "AGENDA_TIMEOUT", 60)  # Prevent source timeouts on slow machines.
    client = make_client(city="Leeds")
    client.call("set_bin", bin_type="food", colour="green", repeat="every tuesday")
    for description, due in ("Late", "yesterday"), ("Now", "today"), ("Soon", "friday"):
        client.call("create_task", description=description, due=due)
    return client


def test_agenda_for_today_lists_overdue_tasks_weather_and_bins(client):
    assert client.call("get_agenda").splitlines()[:-1] == [
        "Today is Mon 2027-01-04.",
        "Overdue:",
        "#1 [ ] Late (due Sun 2027-01-03)",
        "Mon 2027-01-04 (today): overcast, 0 to 9°C, precip 40% 1.5 mm, wind 20 km/h",
        "#2 [ ] Now",
        "Bins to put out tonight: food (green)",
        "1 other open task, on other days or undated.",
    ]


def test_weekly_agenda_groups_by_day_and_lists_daily_tasks_once(tasks_client):
    tasks_client.call("create_task", description="Wash up", repeat="daily", who=["Sam", "Alex"])
    tasks_client.call("create_task", description="Feed the cat", repeat="daily at 10am and 6pm")
    tasks_client.call("create_task", description="Walk the dog", repeat="every weekday")
    tasks_client.call("update_task", taskId=3, on="friday", status="skipped")
    tasks_client.call("create_task", description="Post the form", due="today 9:30am")
    for index in range(10):
        due = f"2027-01-{index % 7 + 4:02} {19 - index}:00 to {19 - index}:45"
        event_fields = {"event": True, "who": ["Mia"], "place": "High Street"}
        tasks_client.call(
            "create_task", description=f"Appointment {index}", due=due, **event_fields
        )
    response = tasks_client.call("get_agenda", days=7)
    assert response.splitlines()[1:9] == [
        "On most days:",
        "#2 [ ] Feed the cat (10:00: Mon to Sun; 18:00: Mon to Sun)",
        "#1 [ ] Wash up (Sam: Mon, Wed, Fri, Sun; Alex: Tue, Thu, Sat)",
        "#3 [ ] Walk the dog (Mon to Thu)",
        "Mon 2027-01-04 (today):",
        "#12 12:00-12:45 Appointment 7 (Mia, at High Street)",
        "#5 19:00-19:45 Appointment 0 (Mia, at High Street)",
        "#4 [ ] 09:30 Post the form",
    ]
    assert len(response.encode()) <= 1500


def test_agenda_over_seven_days_adds_day_numbers_to_weekdays(tasks_client):
    tasks_client.call("create_task", description="Cook", repeat="daily")
    assert "Cook (Mon 04 to Mon 11)" in tasks_client.call("get_agenda", days=8)


def test_agenda_lists_overridden_daily_occurrence_under_its_date(tasks_client):
    tasks_client.call("create_task", description="Cook", repeat="daily")
    tasks_client.call("update_task", taskId=1, on="friday", description="Order pizza")
    assert tasks_client.call("get_agenda", days=7).splitlines()[1:] == [
        "On most days:",
        "#1 [ ] Cook (Mon to Thu, Sat, Sun)",
        "Fri 2027-01-08:",
        "#1 [ ] Order pizza",
    ]


def test_agenda_lists_missed_occurrence_and_omits_completed_occurrence(tasks_client):
    tasks_client.call("create_task", description="Tablet", repeat="daily at 10am and 3pm and 8pm")
    tasks_client.set_clock("2027-01-04T15:00").call("complete_task", taskId=1)
    lines = tasks_client.call("get_agenda").splitlines()
    assert lines[2:] == [
        "#1 [!] 10:00 Tablet (missed)",
        "#1 [ ] 20:00 Tablet",
        "1 missed in the last 7 days: #1 Tablet (1).",
    ]


def test_agenda_lists_undated_tasks_only_if_high_priority(tasks_client):
    tasks_client.call("create_task", description="Renew the passport", priority="high")
    tasks_client.call("create_task", description="Tidy the shed")
    response = tasks_client.call("get_agenda")
    assert "Undated:\n#1 [ ] Renew the passport (high)" in response
    assert "shed" not in response and "1 other open task" in response


def test_agenda_filtered_by_assignee_counts_only_matching_tasks(tasks_client):
    for assignee in "Sam", "Jo", "Jo":
        tasks_client.call("create_task", description="Tidy", due="friday", who=[assignee])
    assert "\n1 other open task," in tasks_client.call("get_agenda", who="Sam")


def test_agenda_without_bin_schedule_omits_example_bins(make_client):
    client = make_client("new")
    response = client.call("get_agenda", days=14)
    assert "recycling" not in response and response.count("No bins are set up") == 1
    assert not any(day["bins"] for day in client.get_view_data("get_agenda_view", days=14)["days"])


def test_agenda_for_future_date_does_not_say_tonight(client):
    response = client.call("get_agenda", date="next monday")
    assert "Bins to put out that evening: food (green)" in response and "tonight" not in response


def test_agenda_with_invalid_tasks_file_omits_no_tasks_message(tasks_client):
    tasks_client.write("tasks.json", "[")
    assert "No tasks" not in tasks_client.call("get_agenda")


def test_agenda_for_future_range_lists_tasks_weather_and_next_collection(client):
    response = client.call("get_agenda", date="thursday", days=2)
    assert (
        "Agenda for Thu 2027-01-07 to Fri 2027-01-08" in response
        and "after 2027-01-08: Tue 2027-01-12" in response
    )
    assert "Soon" in response and response.count("overcast") == 2


def test_agenda_with_large_backlog_truncates_overdue_tasks_and_lists_today(client):
    client.write(
        "tasks.json",
        [
            {
                "id": task_id,
                "description": f"Job {task_id}",
                "due": "2026-12-01" if task_id else "2027-01-04",
            }
            for task_id in range(99)
        ],
    )
    response = client.call("get_agenda")
    assert "Job 0\n" in response and "93 more" in response and len(response.encode()) < 1000


def test_agenda_reports_failed_sources_and_returns_remaining_sources(client, service, monkeypatch):
    monkeypatch.setattr(server, "AGENDA_TIMEOUT", 0.5)
    service.routes["/v1/search"] = service.block_until_shutdown
    client.write("tasks.json", "[")
    response = client.call("get_agenda")
    assert "food (green)" in response
    assert "Missing tasks: " in response
    assert "Missing weather: " in response


def test_agenda_omits_disabled_tool_groups(client, make_client, service):
    response = make_client(city="Leeds", tool_groups=frozenset(["tasks"])).call("get_agenda")
    assert "Late" in response and "Bins" not in response and service.requests == []


def test_agenda_for_next_week_lists_every_occurrence_by_date(tasks_client):
    tasks_client.call("create_task", description="Gym", repeat="every mon, thu")
    tasks_client.call("create_task", description="Pills", repeat="daily for 9 days")
    assert parse_task_dates(tasks_client.call("get_agenda", date="next week")) == [
        ("Gym", "2027-01-11"),
        ("Pills", "2027-01-11"),
        ("Pills", "2027-01-12"),
        ("Gym", "2027-01-14"),
    ]


def test_agenda_lists_rescheduled_occurrence_only_on_new_date(tasks_client):
    tasks_client.call("create_task", description="Hoover", repeat="every friday")
    tasks_client.call("update_task", taskId=1, due="tuesday")
    response = tasks_client.call("get_agenda", days=14)
    assert parse_task_dates(response) == [("Hoover", "2027-01-05"), ("Hoover", "2027-01-15")]


def test_agenda_lists_overdue_monthly_but_not_overdue_daily_occurrences(tasks_client):
    tasks_client.call("create_task", description="Rent", repeat="monthly", due="2026-12-01")
    tasks_client.call("create_task", description="Sweep", repeat="daily", due="2026-12-20")
    assert parse_task_dates(tasks_client.call("get_agenda", days=2)) == [
        ("Rent", "2026-12-01"),
        ("Sweep", "2027-01-04"),
        ("Sweep", "2027-01-05"),
    ]


def test_agenda_sorts_tasks_within_day_by_time_then_priority(tasks_client):
    tasks_client.call("create_task", description="Dust", due="today")
    tasks_client.call("create_task", description="Tax", due="today", priority="high")
    tasks_client.call("create_task", description="Dinner", due="today 7pm", priority="high")
    tasks_client.call("create_task", description="Vet", due="today 10am", priority="low")
    descriptions = [
        description for description, _ in parse_task_dates(tasks_client.call("get_agenda"))
    ]
    assert descriptions == ["Vet", "Dinner", "Tax", "Dust"]


def test_agenda_truncation_preserves_high_priority_overdue_task(tasks_client):
    stale_task = {"description": "Stale", "priority": "low", "due": "2026-06-01"}
    tasks_client.write("tasks.json", [{"id": task_id, **stale_task} for task_id in range(1, 41)])
    tasks_client.call("create_task", description="Urgent", priority="high", due="yesterday")
    response = tasks_client.call("get_agenda")
    assert ("Urgent", "2027-01-03") in parse_task_dates(response)
    assert "36 more" in response


def test_agenda_lists_task_from_remind_days_before_due_date(tasks_client):
    tasks_client.call("create_task", description="MOT", due="2027-01-20", remind_days=7)
    assert parse_task_dates(tasks_client.set_clock("2027-01-12").call("get_agenda")) == []
    assert parse_task_dates(tasks_client.call("get_agenda", date="tomorrow")) == [
        ("MOT", "2027-01-20")
    ]
    assert "in 7 days" in tasks_client.set_clock("2027-01-13").call("get_agenda")


def test_agenda_sorts_upcoming_reminders_by_due_date(tasks_client):
    tasks_client.call("create_task", description="MOT", due="2027-01-20", remind_days=30)
    tasks_client.call("create_task", description="Tax", due="2027-01-10", remind_days=30)
    assert parse_task_dates(tasks_client.call("get_agenda")) == [
        ("Tax", "2027-01-10"),
        ("MOT", "2027-01-20"),
    ]


def test_agenda_lists_yearly_event_before_its_date_and_never_as_overdue(tasks_client):
    event_fields = {"due": "1960-03-15", "repeat": "yearly", "event": True, "remind_days": 3}
    tasks_client.call("create_task", description="Mum", **event_fields)
    assert parse_task_dates(tasks_client.set_clock("2029-03-12").call("get_agenda")) == [
        ("Mum", "2029-03-15")
    ]
    assert parse_task_dates(tasks_client.set_clock("2029-03-16").call("get_agenda")) == []


def test_agenda_neither_lists_nor_counts_past_event(tasks_client):
    tasks_client.call("create_task", description="Dentist", due="today 3pm", event=True)
    assert tasks_client.set_clock("2027-01-05").call("get_agenda").endswith("No tasks are due.")


def test_agenda_with_300_tasks_fits_in_one_kilobyte(client):
    tasks = [
        {
            "id": task_id,
            "description": f"Household job number {task_id}",
            "due": f"2027-01-{task_id % 25 + 1:02}",
        }
        for task_id in range(1, 301)
    ]
    for task in tasks[:60]:
        task["repeat"] = "every week"
    client.write("tasks.json", tasks)
    response = client.call("get_agenda")
    assert "food (green)" in response and "overcast" in response
    assert len(response.encode()) <= 1024
