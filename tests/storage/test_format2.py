"""Backward compatibility with format2/, an exact copy of a version 2.0.0 data directory."""

import shutil
import socket

import pytest
from support import ROOT


@pytest.fixture
def client(make_client, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "kitchen")  # the host that wrote format2/
    shutil.copytree(ROOT / "tests/storage/format2", tmp_path / "home")
    return make_client()


def list_upcoming_occurrences(client, task_id, count):
    """Return the next `count` occurrences of task `task_id` as "MM-DD assignee" strings."""
    rows = [
        *client.list_open_rows(date=start_date, days=31)
        for start_date in ("2027-01-04", "2027-02-04")
    ]
    task_rows = [row for row in rows if row["label"] == f"#{task_id}"]
    return [f"{row['date'][5:]} {row['who']}".strip() for row in task_rows[:count]]


def test_read_returns_every_format2_task_and_changes_no_file(client):
    files_before = client.read_files()
    lines = client.call("list_tasks").splitlines()
    assert [int(line.split()[0][1:]) for line in lines[1:]] == [
        *(14, 6, 4, 5, 10, 13, 2),
        *(12, 11, 9, 3, 8, 7, 1),
    ]
    assert lines[0] == "Tasks: 7 open, 6 done, 1 skipped."
    client.call("get_agenda", days=31)
    assert client.read_files() == files_before


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_rotations_moves_and_pauses_match_version_2_output(client, make_client, is_rewritten):
    if is_rewritten:
        client.call("create_task", description="New")
        client = make_client()
    assert list_upcoming_occurrences(client, 14, 3) == ["01-04 Sam", "01-05 Alex", "01-06 Jo"]
    assert list_upcoming_occurrences(client, 6, 3) == ["01-05 Sam", "01-12 Alex", "01-19 Sam"]
    assert list_upcoming_occurrences(client, 4, 3) == ["01-07 Jo", "01-22 Sam", "02-05 Jo"]
    assert list_upcoming_occurrences(client, 2, 3) == ["02-02 Sam", "02-05 Alex", "02-12 Sam"]
    assert list_upcoming_occurrences(client, 13, 2) == ["02-02", "02-28"]


def test_complete_rescheduled_monthly_task_preserves_month_end_anchor(client):
    client.set_clock("2027-02-02").call("complete_task", match="rent")
    assert "due Wed 2027-03-31" in client.set_clock("2027-02-28").call(
        "complete_task", match="rent"
    )


def test_history_counts_legacy_closed_rows_and_new_completions(client):
    client.set_clock("2027-01-04T18:00").call("complete_task", match="cat")
    assert client.call("list_tasks", since="1 January", query="cat").splitlines()[1:3] == [
        "By person: Sam 2 done; Jo 1 done, 1 skipped.",
        "By task: Feed the cat 3 done, 1 skipped.",
    ]


def test_agenda_assignee_filter_matches_event_with_multiple_assignees(client):
    assert "Parents' evening" in client.call("get_agenda", date="14 January", who="Alex")


def test_bins_notes_and_units_are_preserved(client, service):
    assert client.list_collections(days=40) == {
        "2027-01-05": " (tomorrow: put it out tonight): food (green)",
        "2027-01-13": "food (green; moved from Tue 2027-01-12), Glass",
        "2027-01-20": "Paper",
        "2027-02-10": "Glass - delayed",
        **dict.fromkeys(["2027-01-19", "2027-01-26", "2027-02-02", "2027-02-09"], "food (green)"),
    }
    assert "Paid" in client.call("read_note", filename="Tax: 2026")
    client.call("weather", city="Leeds")
    assert service.requests[-1].query["temperature_unit"] == "fahrenheit"


def test_entire_history_can_be_redone_and_undone_after_new_write(client):
    assert "Taken back" in client.call("undo", redo=True)
    client.call("complete_task", match="mow")
    for change_number in range(29, 0, -1):
        assert client.call("undo", change=change_number).startswith("Undid")
    assert client.read_files() == {}


def test_complete_task_rejects_overwriting_custom_dates_key(client):
    task = {"id": 1, "description": "a", "due": "2027-01-04", "repeat": "daily", "dates": ["x"]}
    client.write("tasks.json", [task | {"place": {"room": 4}}])
    assert "today" in client.call("list_tasks")
    assert 'user-defined key "dates"' in client.expect_error("complete_task", taskId=1)
