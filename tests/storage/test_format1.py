"""Backward compatibility with format1/, an exact copy of a version 1.0.0 data directory."""

import shutil

import pytest
from samples import make_event, make_ics
from support import ROOT


@pytest.fixture
def client(make_client, tmp_path):
    shutil.copytree(ROOT / "tests/storage/format1", tmp_path / "home")
    return make_client()


def test_list_tasks_returns_every_format1_task(client):
    assert client.call("list_tasks").splitlines()[1:] == [
        "#5 [ ] Haircut (medium, due Mon 2027-01-04, 6 weeks after done) today",
        "#4 [ ] Hoover (medium, due Thu 2027-01-07, every Friday)",
        "#3 [ ] Pay the rent (high, due Sun 2027-02-28, every month, tags: money)",
        "#1736000000000 [ ] From another program (medium)",
        "#2 [x] Pay the rent (high, due Sun 2027-01-31, done Mon 2027-01-04, tags: money)",
        "#1 [x] Pay the rent (high, due Thu 2026-12-31, done Mon 2027-01-04, tags: money)",
    ]


def test_recurrence_anchors_and_id_counter_are_preserved(client):
    assert "#3 [ ] Pay the rent (high, due Wed 2027-03-31" in client.call("complete_task", taskId=3)
    assert "#7 " in client.call("create_task", description="New")
    assert "due Fri 2027-01-15" in client.call("complete_task", taskId=4)
    assert client.read_json("tasks.json")[0]["mine"] == {"a": 1}


def test_list_collections_returns_every_format1_collection(client):
    assert client.list_collections(days=40) == {
        "2027-01-09": "garden (brown; moved from Fri 2027-01-08) - Snow",
        "2027-01-11": "tree",
        "2027-01-13": "Glass",
        "2027-01-20": "Paper",
        "2027-02-02": "garden (brown)",
        "2027-02-09": "garden (brown)",
        "2027-02-10": "Glass",
    }


def test_search_notes_finds_format1_note(client):
    assert "Home/Heating.md: Heatwell" in client.call("search_notes", query="serviced", tag="house")


def test_undo_reverts_entire_format1_history(client):
    for _ in range(4):
        client.call("undo")
    assert client.read("notes/Old.md") == "Deleted text\n"
    assert client.read("notes/Index.md") == "See [[Boiler]].\n"
    assert client.read("notes/Home/Boiler.md") == "Heatwell serviced it. #house\n"
    for _ in range(15):
        assert client.call("undo").startswith("Undid")
    assert client.call("undo") == "Nothing to undo."
    assert list(client.read_files()) == ["tasks.json"]
    assert [task["id"] for task in client.read_json("tasks.json")] == [1736000000000]


def test_custom_keys_named_like_later_fields_load_and_are_preserved(client):
    custom_fields = {
        "who": {"a": 1},
        "skipped": 2,
        "dueTime": "after lunch",
        "remindDays": [1, 7],
        "DoneBy": 1,
    }
    client.write("tasks.json", [{"id": 1, "description": "a"} | custom_fields])
    assert client.call("update_task", taskId=1, priority="low") == "Updated #1 [ ] a (low)"
    assert client.read_json("tasks.json")[0].items() >= custom_fields.items()


@pytest.mark.parametrize(
    "due", ["2027-01-08T9:00", "2027/01/08T09:00", "Jan 2027 8", "2027-01-08T00:00:00+05:00"]
)
def test_legacy_date_and_repeat_syntax_is_parsed_unchanged(client, due):
    repeat = "every 2 months on the 2nd friday of the month"
    client.write("tasks.json", [{"id": 1, "description": "a", "due": due, "repeat": repeat}])
    assert "due Fri 2027-01-08" in client.call("list_tasks")
    assert "due Fri 2027-03-12" in client.call("complete_task", taskId=1)


SUMMARY = "Recycling collection"
CALENDAR = make_ics(make_event(SUMMARY, "2027-01-12"), make_event(SUMMARY, "2027-01-26"))
MOVES = [{"date": "2027-01-12", "types": [SUMMARY], "to": "2027-01-14"}]


def test_move_that_references_feed_event_summary_still_applies(make_client, service):
    service.routes["/bins.ics"] = CALENDAR.encode()
    client = make_client(feed_url=f"{service.url}/bins.ics")
    client.write("bin_days.json", {"moves": MOVES})
    assert list(client.list_collections()) == ["2027-01-14", "2027-01-26"]
    client.call("move_collections", date="2027-01-12", shift_days=0)
    assert list(client.list_collections()) == ["2027-01-12", "2027-01-26"]


def test_calendar_reimport_creates_no_duplicate_bin_and_preserves_moves(client):
    dates = {SUMMARY: ["2027-01-12", "2027-01-26"]}
    stored_import = {"start": "2027-01-12", "until": "2027-01-26", "dates": dates}
    client.write("bin_days.json", {"imports": [stored_import], "moves": MOVES})
    client.call("import_calendar", path=str(client.write("council.ics", CALENDAR)))
    assert client.list_collections() == {
        "2027-01-14": "Recycling (moved from Tue 2027-01-12)",
        "2027-01-26": "Recycling",
    }
