"""The rotation of people who put the bins out."""

import re

import pytest


def list_assignees(client, start="today", days=27):
    """Return "MM-DD name" for each collection with an assignee."""
    response = client.call("get_upcoming_collections", start=start, days_ahead=days)
    return [
        f"{line[9:14]} {name}"
        for line in response.splitlines()
        for name in re.findall(r"\b(?:Tom|Ann|Kit)\b", line)
    ]


@pytest.fixture
def duty_client(client):
    client.call("set_bin", bin_type="refuse", repeat="fortnightly", start="2027-01-05")
    client.call("set_bin", bin_type="paper", repeat="every 4 weeks", start="2027-01-08")
    client.call("set_bin", bin_type="all", who=["Tom", "Ann"])
    return client


def test_household_rotation_advances_only_in_weeks_with_a_collection(duty_client):
    assert list_assignees(duty_client, days=32) == [
        "01-05 Tom",
        "01-08 Tom",
        "01-19 Ann",
        "02-02 Tom",
        "02-05 Tom",
    ]


def test_move_or_cancellation_changes_no_assignee(duty_client):
    response = duty_client.call("move_collections", date="5 January", to="12 January")
    assert "refuse (Tom) moved" in response
    duty_client.call("move_collections", date="19 January", cancel=True)
    assert list_assignees(duty_client, days=29) == ["01-08 Tom", "01-12 Tom", "02-02 Tom"]


def test_bin_rotation_overrides_household_rotation_until_cleared(duty_client):
    assert "Fri 2027-01-08 (Kit)" in duty_client.call("set_bin", bin_type="paper", who=["Kit"])
    assert list_assignees(duty_client) == ["01-05 Tom", "01-08 Kit", "01-19 Ann"]
    duty_client.call("set_bin", bin_type="paper", who=["none"])
    assert list_assignees(duty_client) == ["01-05 Tom", "01-08 Tom", "01-19 Ann"]


def test_new_rule_preserves_next_assignee(duty_client):
    duty_client.set_clock("2027-01-18").call("set_bin", bin_type="refuse", repeat="every tuesday")
    assert list_assignees(duty_client, days=13) == ["01-19 Ann", "01-26 Tom"]


def test_name_swap_preserves_rotation_position(duty_client):
    duty_client.set_clock("2027-01-18").call("set_bin", bin_type="all", who=["-Ann", "+Kit"])
    assert list_assignees(duty_client, days=15) == ["01-19 Kit", "02-02 Tom"]


def test_first_name_is_assigned_collection_moved_from_previous_week(duty_client):
    duty_client.call("move_collections", date="8 January", to="11 January")
    duty_client.set_clock("2027-01-11").call("set_bin", bin_type="all", who=["Kit", "Ann"])
    assert list_assignees(duty_client, days=8) == ["01-11 Kit", "01-19 Ann"]


def test_first_name_is_assigned_collection_after_cancelled_one(duty_client):
    duty_client.call("move_collections", date="this week", cancel=True)
    duty_client.call("set_bin", bin_type="all", who=["Kit", "Ann"])
    duty_client.call("set_bin", bin_type="paper", colour="blue")
    assert list_assignees(duty_client, days=29) == ["01-19 Kit", "02-02 Ann"]


def test_rotation_continues_across_years(client):
    client.call("set_bin", bin_type="refuse", repeat="every friday", who=["Tom", "Ann", "Kit"])
    assert list_assignees(client, "2027-12-31", 7) == ["12-31 Tom", "01-07 Ann"]


def test_assignee_appears_in_agenda_view_and_phone_calendar(duty_client):
    assert "put out tonight: refuse (Tom)" in duty_client.call("get_agenda")
    assert (
        duty_client.get_view_data("get_agenda_view")["days"][0]["binsToPutOut"][0]["who"] == "Tom"
    )
    assert "all bins, by week from Tue 2027-01-05: Tom then Ann" in duty_client.call(
        "get_bin_types"
    )
    duty_client.call("export_calendar")
    assert "SUMMARY:Bins: refuse (Ann)" in (duty_client.path / "household.ics").read_text()


def test_agenda_who_filter_omits_other_peoples_collections(duty_client):
    agenda = duty_client.call("get_agenda", days=21, who="ann")
    assert "refuse (Ann)" in agenda and "Tom" not in agenda and "No task is for" not in agenda


def test_set_bin_all_rejects_other_fields(duty_client):
    error = duty_client.expect_error("set_bin", bin_type="all", who=["Tom"], repeat="weekly")
    assert "accepts only `who`" in error


def test_manually_edited_who_without_start_assigns_collections(client):
    client.write(
        "bin_days.json", {"binTypes": {"refuse": {"repeat": "every friday", "who": "Tom"}}}
    )
    assert list_assignees(client, days=7) == ["01-08 Tom"]


@pytest.mark.parametrize(
    ("bin_type", "who", "expected"),
    [("all", ["-Anne", "+Kit"], "rotation is Tom then Ann"), ("refus", ["Kit"], "There is no bin")],
)
def test_misspelled_person_or_bin_is_rejected(duty_client, bin_type, who, expected):
    assert expected in duty_client.expect_error("set_bin", bin_type=bin_type, who=who)
