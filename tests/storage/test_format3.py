"""Backward compatibility with format3/, the data and state directories of version 3.0.0."""

import re
import shutil
from zoneinfo import ZoneInfo

import pytest
from support import ROOT

FIXTURE_DIRECTORY = ROOT / "tests/storage/format3"


@pytest.fixture
def client(make_client, tmp_path):
    """Return a client for a copy of the format3/ data and state directories."""
    shutil.copytree(FIXTURE_DIRECTORY / "home", tmp_path / "home")
    client = make_client(zone=ZoneInfo("Europe/London")).set_clock("2027-01-30T09:00")
    # The state directory's name derives from the data directory's path and its marker file.
    [marker_file] = (client.path / ".state").glob("known-as-*")
    marker_id = marker_file.name.removeprefix("known-as-")
    shutil.copytree(FIXTURE_DIRECTORY / "state", f"{client.state_directory}{marker_id}")
    return client


def test_read_returns_every_format3_task_and_changes_no_file(client):
    files_before = client.read_files()
    lines = client.call("list_tasks").splitlines()
    assert lines[0] == "Tasks: 8 open, 4 done, 1 skipped, 6 missed."
    assert "#8 [!] Pay nursery (high, missed Fri 2027-01-08)" in lines
    assert "#7 [ ] Renew passport (medium, details: Photos first)" in lines
    assert [
        (row["date"][5:], row["text"], row["who"]) for row in client.list_open_rows(days=21)
    ] == [
        ("01-31", "Rent", ""),
        ("01-31", "Hoover", "Sam"),
        ("02-02", "Swimming", ""),
        ("02-05", "Pay nursery", ""),
        ("02-07", "Hoover", "Maya"),
        ("02-10", "Swimming", ""),
        ("02-10", "Book service", ""),
        ("02-14", "Hoover", "Jo"),
        ("02-15", "Half term", ""),
        ("02-17", "Haircut", ""),
    ]
    assert client.read_files() == files_before


def test_bins_notes_trash_and_location_are_preserved(client):
    assert client.list_collections(days=21) == {
        "2027-02-03": "Paper",
        "2027-02-06": "Garden (brown; moved from Fri 2027-02-05) - Snow",
        "2027-02-17": "Paper",
        "2027-02-19": "Garden (brown)",
    }
    assert "Serviced in June" in client.call("read_note", filename="Boiler")
    assert "Restored Old.md" in client.call("rename_note", filename=".trash/Old.md", new_name="Old")
    assert "Leeds, England, United Kingdom, in imperial" in client.call(
        "set_location", units="imperial"
    )


def test_occurrence_stored_as_missed_can_be_reopened(client):
    client.call("update_task", match="nursery", on="8 January", status="open")
    assert "Pay nursery (due Fri 2027-01-08" in client.call("get_agenda")


def test_export_preserves_calendar_uids(client):
    expected = re.findall(r"UID:.*", client.read("household.ics"))
    client.call("export_calendar")
    assert re.findall(r"UID:.*", client.read("household.ics")) == expected
    assert len(expected) == 28 + 84


def test_entire_history_can_be_redone_and_undone(client):
    assert "Undone" in client.call("undo", redo=True)
    for change_number in range(25, 0, -1):
        assert client.call("undo", change=change_number).startswith("Undid")
    assert sorted(client.read_files()) == ["household.ics", "notes/.household-calendar"]
