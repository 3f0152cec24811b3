"""Events with an end time, a location, multiple attendees or a date range."""

import pytest


@pytest.fixture
def client(make_client):
    return make_client(tool_groups=frozenset(["tasks"]))


def create_event(client, due, description="Dentist", **fields):
    return client.call("create_task", description=description, due=due, event=True, **fields)


def test_reschedule_event_preserves_duration_location_and_details(client):
    create_event(client, "tuesday 4:30 to 5:15pm", place="High Street", details="Bring the form")
    assert client.call("update_task", taskId=1, due="friday 9am") == (
        "Updated #1 [ ] Dentist (medium, event on Fri 2027-01-08 09:00-09:45, at High Street, "
        "details: Bring the form)"
    )


def test_multi_day_event_is_listed_on_all_dates_and_keeps_duration_when_rescheduled(client):
    create_event(client, "13 to 17 February", "Away")
    listed_days = [
        day for day in range(12, 19) if "Away" in client.call("get_agenda", date=f"{day} Feb")
    ]
    assert listed_days == [13, 14, 15, 16, 17]
    assert "1 open." in client.set_clock("2027-02-17T23:00").call("list_tasks", status="open")
    assert "to Wed 2027-02-24" in client.call("update_task", taskId=1, due="20 February")


def test_create_event_accepts_date_range_with_times_or_weekend(client):
    assert "Fri 2027-01-08 18:00 to Sun 2027-01-10 12:00" in create_event(
        client, "fri 6pm to sun noon"
    )
    assert "Fri 2027-01-15 19:00 to Sun 2027-01-17 13:00" in client.call(
        "update_task", taskId=1, due="15 Jan 7pm"
    )
    assert "Sat 2027-01-09 to Sun 2027-01-10" in create_event(client, "this weekend")


@pytest.mark.parametrize("fields", [{}, {"repeat": "yearly"}])
def test_create_task_rejects_date_range_unless_event(client, fields):
    assert "is a date range" in client.expect_error(
        "create_task", description="a", due="3 to 5 May", **fields
    )


def test_update_repeat_on_multi_day_event_preserves_duration(client):
    client.call("create_task", description="Camp", due="3 to 5 May", event=True)
    client.call("update_task", taskId=1, repeat="yearly")
    assert "Wed 2028-05-03 to Fri 2028-05-05" in client.call("get_agenda", date="2028-05-04")


@pytest.mark.parametrize("repeat", ["", "weekly"])
def test_event_with_multiple_assignees_is_listed_for_all_assignees(client, repeat):
    create_event(client, "today 6pm", who=["Priya", "Tom"], repeat=repeat)
    assert all(
        "Dentist" in client.call("get_agenda", who=assignee) for assignee in ("Priya", "tom")
    )
    assert "who: Priya + Kit" in client.call("update_task", taskId=1, who=["-Tom", "+Kit"])


def test_recurring_event_with_rotation_alternates_assignees(client):
    create_event(client, "today 6pm", who="Priya then Tom", repeat="weekly")
    assert "Dentist" not in client.call("get_agenda", who="Tom")
    assert "Dentist" in client.call("get_agenda", date="next monday", who="Tom")


@pytest.mark.parametrize(
    ("due", "fields", "expect_overlap"),
    [
        ("12 January 5pm", {"who": ["Mia"]}, True),
        ("12 January 5pm", {"who": ["Tom", "mia"]}, True),
        ("12 January 5pm", {}, True),
        ("12 January 5pm", {"who": ["Tom"]}, False),
        ("12 January 5:15pm", {}, False),
        ("12 January 3 to 4:30pm", {}, False),
        ("11 January 10pm to 5pm", {}, True),
        ("11 to 13 January", {}, True),
        ("12 January", {"repeat": "yearly"}, False),
        ("10 January 5pm", {"repeat": "daily"}, True),
    ],
)
def test_create_event_reports_overlapping_event(client, due, fields, expect_overlap):
    create_event(client, "tuesday 4:30 to 5:15pm", "Swimming", repeat="weekly", who=["Mia"])
    assert ("It overlaps #1 [ ] Swimming" in create_event(client, due, **fields)) == expect_overlap


def test_reschedule_occurrence_reports_overlapping_event(client):
    create_event(client, "tuesday 4:30 to 5:15pm", "Swimming", repeat="weekly")
    create_event(client, "26 January 6pm")
    assert "Dentist" in client.call("update_task", taskId=1, on="26 January", due="5:30pm")


def test_complete_event_modifies_no_file(client):
    create_event(client, "today 3pm")
    files_before = client.read_files()
    assert "An event cannot be completed" in client.call("complete_task", taskId=1)
    assert client.read_files() == files_before


def test_create_task_with_time_only_uses_next_matching_time(client):
    client.set_clock("2027-01-04T22:00")
    assert "Tue 2027-01-05 07:00" in client.call("create_task", description="a", due="7am")


@pytest.mark.parametrize("tool_name", ["get_agenda", "list_tasks"])
def test_filter_by_unknown_assignee_lists_existing_assignees(client, tool_name):
    create_event(client, "friday", who=["Priya", "Tom"])
    assert 'No task is for "Pria". The names in use are Priya, Tom.' in client.call(
        tool_name, who="Pria"
    )
    assert "No task is for" not in client.call(tool_name, who="tom")
