"""Information that task responses must include to prevent misinterpretation by the caller."""

import re

import pytest


@pytest.fixture
def client(make_client):
    return make_client(tool_groups=frozenset(["tasks"])).set_clock("2027-02-01 07:00")


def update_task(client, **arguments):
    return client.call("update_task", taskId=1, **arguments)


def list_times(client, date, days):
    return [
        f"{row['date'][5:]} {row['times'][0]}"
        for row in client.list_open_rows(date=date, days=days)
    ]


@pytest.mark.parametrize(
    ("original_rule", "temporary_rule", "expected_times"),
    [
        (
            "daily at 8am and 7pm",
            "daily at 5am and 6pm from 8 Feb to 9 March",
            ["03-09 05:00", "03-09 18:00", "03-10 08:00", "03-10 19:00"],
        ),
        ("daily at 8am", "daily at 5am until 9 March", ["03-09 05:00", "03-10 08:00"]),
        (
            "every wednesday at 6pm until 30 June",
            "every tuesday until 9 March",
            ["03-09 18:00", "03-10 18:00"],
        ),
    ],
)
def test_temporary_rule_response_includes_call_to_restore_original_rule(
    client, original_rule, temporary_rule, expected_times
):
    client.call("create_task", description="Tablet", repeat=original_rule)
    response = update_task(client, repeat=temporary_rule)
    assert "ends on Tue 2027-03-09, and the old rule does not resume" in response
    assert "does not resume" not in update_task(
        client, repeat=re.search(r'repeat="(.*)"', response)[1]
    )
    assert list_times(client, "9 March", 2) == expected_times


def test_adding_end_date_does_not_suggest_restoring_rule(client):
    client.call("create_task", description="Tablet", repeat="daily at 8am")
    assert "does not resume" not in update_task(client, repeat="daily until 9 March")


def test_occurrence_of_previous_rule_reports_start_of_new_rule(client):
    client.call("create_task", description="Swim", repeat="every tuesday")
    response = update_task(client, repeat="every friday starting 1 March")
    assert "due Tue 2027-02-02, from 2027-03-05 every Friday)" in response
    assert "due Fri 2027-03-05, every Friday, Tue 2027-02-23 was missed)" in client.set_clock(
        "2027-03-05 07:00"
    ).call("list_tasks")


def test_history_explains_missed_as_no_recorded_completion(client):
    client.call("create_task", description="Tablet", repeat="daily at 8am")
    assert "no completion was recorded" not in client.call("list_tasks")
    client.set_clock("2027-02-04 07:00")
    assert "no completion was recorded" in client.call("list_tasks", since="1 February")
    assert "no completion was recorded" not in client.call("list_tasks", status="open")


def test_postpone_does_not_report_target_date_as_skipped(client):
    client.call("create_task", description="Club", repeat="every monday at 6pm")
    assert "moved past 1 more, now skipped: Mon 2027-02-08." in update_task(
        client, due="15 February"
    )


def test_weekly_rotation_of_daily_task_is_formatted_compactly(client):
    response = client.call(
        "create_task", description="Dishes", repeat="daily", who=["Al"] * 7 + ["Bo"] * 7
    )
    assert "who: Al (7 turns) then Bo (7 turns))" in response
    assert "Dishes (Bo: Mon to Sun)" in client.call("get_agenda", date="next week")


@pytest.mark.parametrize("unit", ["sessions", "doses", "classes", "times"])
def test_repeat_count_accepts_unit_noun(client, unit):
    response = client.call("create_task", description="Course", repeat=f"every monday for 4 {unit}")
    assert "until Mon 2027-02-22" in response


def test_repeat_rejects_duration_as_count(client):
    assert "Cannot parse" in client.expect_error(
        "create_task", description="Run", repeat="daily for 30 minutes"
    )


def test_after_done_completion_details_apply_only_to_completed_occurrence(client):
    client.call("create_task", description="Boiler", repeat="6 weeks after done", details="Call Jo")
    completed_line, next_line = update_task(client, status="done", details="New valve").splitlines()
    assert "details: New valve" in completed_line
    assert "details: Call Jo" in next_line


def test_update_assignee_of_single_after_done_occurrence_is_rejected(client):
    client.call("create_task", description="Mow", repeat="2 weeks after done", who=["Al", "Bo"])
    assert "whole task" in client.expect_error("update_task", taskId=1, on="today", who=["Cy"])
    assert "who: Al then Bo" in client.call("list_tasks")


def test_query_lists_past_occurrences_of_recurring_event(client):
    client.call("create_task", description="Physio", repeat="every tuesday at 10am", event=True)
    client.set_clock("2027-02-11 07:00")
    update_task(client, place="Clinic")  # this write persists the first two occurrences
    client.set_clock("2027-02-18 07:00")
    event_dates = re.findall(r"event on \w+ 2027-(\S+)", client.call("list_tasks", query="physio"))
    assert event_dates == ["02-23", "02-16", "02-09", "02-02"]
    assert "2 past" in client.call("list_tasks", query="physio", since="8 February")
    assert "Physio" not in client.call("list_tasks", since="8 February")


def test_update_rotation_response_lists_full_rotation(client):
    client.call("create_task", description="Bath", repeat="every sunday", who=["Tom", "Jess"])
    assert "from 2027-02-07 on: Tom then Marek." in update_task(client, who=["-Jess", "+Marek"])


def test_query_for_yearly_event_omits_occurrences_before_creation(client):
    client.call("create_task", description="Jo", due="1990-02-20", repeat="yearly", event=True)
    assert client.call("list_tasks", query="jo").count("#1") == 1


def test_moved_occurrence_shows_time_of_its_series(client):
    client.call("create_task", description="Rent", due="27 February 6pm", repeat="monthly")
    client.call("update_task", taskId=1, due="27 February 12:30")
    assert "2027-02-27 12:30, every month, otherwise at 18:00" in client.call("list_tasks")


@pytest.mark.parametrize("query", ["landlord", "boiler attic", "plumber"])
def test_query_matches_details_location_and_occurrence_text(client, query):
    fields = {"details": "Landlord pays", "place": "Attic", "repeat": "monthly"}
    client.call("create_task", description="Boiler", due="today", **fields)
    client.call("create_task", description="Rent")
    update_task(client, status="done", details="The plumber came")
    response = client.call("list_tasks", query=query)
    assert "#1" in response and "#2" not in response


@pytest.mark.parametrize("repeat", ["every mon at 9am; every fri", "every mon 9am; every fri 5pm"])
def test_time_in_an_earlier_part_of_repeat_is_rejected(client, repeat):
    assert "share one time" in client.expect_error("create_task", description="a", repeat=repeat)


@pytest.mark.parametrize("times", ["at 5pm", "at 8am and 8pm"])
def test_displayed_repeat_with_several_parts_is_accepted_again(client, times):
    client.call("create_task", description="a", repeat=f"every mon; every fri {times}")
    expected_times = list_times(client, "today", 7)
    update_task(client, repeat=client.read_json("tasks.json")[0]["repeat"])
    assert list_times(client, "today", 7) == expected_times != []


def test_agenda_for_long_range_names_the_remaining_dates(client):
    response = client.call("get_agenda", date="1 February to 31 March")
    assert 'first 31 of 59 days. For the rest, use date="2027-03-04 to 2027-03-31"' in response
