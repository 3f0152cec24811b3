import json
from zoneinfo import ZoneInfo

import pytest
from support import ROOT

import server

BASE_SCHEDULE = {
    "collections": [
        {"date": "2027-01-05", "day": "Tuesday", "types": ["garden", "general"], "notes": "By 7am"},
        {"date": "2027-01-12", "day": "Tuesday", "types": ["general"], "notes": ""},
    ],
    "binTypes": {
        "garden": {"colour": "brown", "description": "Grass"},
        "general": {"colour": "black"},
    },
}


@pytest.fixture
def weekly_client(client):
    client.call("set_bin", bin_type="general", colour="black", repeat="every friday")
    return client


def test_example_schedule_never_expires_and_is_labeled_as_example(client):
    assert list(client.list_collections(days=12).values()) == [
        "garden (brown)",
        "recycling (blue)",
        "general (black)",
        "recycling (blue)",
    ]
    for tool_name in "get_upcoming_collections", "get_next_collection", "get_bin_types":
        assert "example dates" in client.set_clock("2060-01-01").call(tool_name)
    assert len(client.list_collections(days=13)) == 4
    assert "example dates" in client.expect_error("get_next_collection", bin_type="pink")
    assert "example dates" in client.expect_error("move_collections", date="friday", cancel=True)
    assert str(ROOT / "bin_days.json") in client.call("get_bin_types")
    assert client.read_files() == {}


@pytest.mark.parametrize("file_name", ["bin_days.json", "bin-days.json"])
def test_base_format_loads_and_is_saved_to_same_file(client, file_name):
    client.write(file_name, BASE_SCHEDULE | {"council": "Mine"})
    expected = (
        "Tue 2027-01-05 (tomorrow: put it out tonight): garden (brown), general (black) - By 7am"
    )
    assert client.call("get_next_collection") == expected
    client.call("set_bin", bin_type="food", dates=["friday"])
    assert (
        list(client.read_files()) == [file_name]
        and client.read_json(file_name)["council"] == "Mine"
    )
    assert list(client.list_collections()) == ["2027-01-05", "2027-01-08", "2027-01-12"]


@pytest.mark.parametrize(
    "bin_query", ["garden", "GARDEN", "Brown", "the brown bin", "garden waste"]
)
def test_next_collection_resolves_bin_by_name_or_colour(client, bin_query):
    assert client.call("get_next_collection", bin_type=bin_query).startswith(
        "Fri 2027-01-08: garden (brown)"
    )


@pytest.mark.parametrize(
    ("zone", "time_of_day"),
    [("America/Los_Angeles", "07:00"), ("Etc/GMT-11", "08:30"), ("America/Los_Angeles", "23:59")],
)
def test_next_collection_on_collection_day_lists_today_and_next_date(
    make_client, zone, time_of_day
):
    client = make_client(zone=ZoneInfo(zone)).set_clock(f"2027-01-05T{time_of_day}")
    client.write("bin_days.json", BASE_SCHEDULE)
    assert client.call("get_next_collection", bin_type="general").splitlines() == [
        "Tue 2027-01-05 (today): general (black) - By 7am",
        "Tue 2027-01-12: general (black)",
    ]
    assert list(client.list_collections(days=7)) == ["2027-01-05", "2027-01-12"]
    assert list(client.list_collections(days=0)) == ["2027-01-05"]


def test_expired_schedule_is_reported_instead_of_no_collections(client):
    client.write("bin_days.json", BASE_SCHEDULE)
    for tool_name in "get_next_collection", "get_upcoming_collections", "get_agenda":
        response = client.set_clock("2027-02-01").call(tool_name)
        assert (
            "end for garden after Tue 2027-01-05, general after Tue 2027-01-12" in response
            and "no collections" not in response.lower()
        )


def test_external_schedule_edit_is_visible_in_next_call(client):
    for colour in "black", "green":
        client.write("bin_days.json", json.dumps(BASE_SCHEDULE).replace("black", colour))
        assert f"general ({colour})" in client.call("get_next_collection")


def test_hand_edited_schedule_parses_same_as_canonical_schedule(client):
    client.write("bin_days.json", BASE_SCHEDULE)
    expected_collections = client.list_collections()
    collections = [
        {"date": "12 Jan 2027", "types": "General"},
        {"date": "2027/1/5", "day": "tue", "types": ["GENERAL", "Garden"], "notes": "By 7am"},
    ]
    hand_edited_schedule = {
        "binTypes": {"general": {"color": "black"}, "garden": {"color": "brown"}},
        "collections": collections,
    }
    client.write(
        "bin_days.json", "\ufeff" + json.dumps(hand_edited_schedule, indent=1).replace("\n", "\r\n")
    )
    assert client.list_collections() == expected_collections and "Check" not in client.call(
        "get_next_collection"
    )


def test_next_collection_reports_weekday_and_date_mismatch(client):
    client.write("bin_days.json", json.dumps(BASE_SCHEDULE).replace("Tuesday", "Monday", 1))
    assert "entry 1 says Monday, but its date is Tue 2027-01-05" in client.call(
        "get_next_collection"
    )


@pytest.mark.parametrize(
    ("document", "expected_error"),
    [
        (
            {
                "collections": [
                    BASE_SCHEDULE["collections"][0],
                    {"date": "03/04/2027", "types": ["a"]},
                ]
            },
            "collections entry 2 date",
        ),
        ({"collections": [{"date": "2027-01-05"}]}, "collections entry 1 types: is required"),
        ({"collections": [{"date": "tomorrow", "types": ["a"]}]}, "collections entry 1 date"),
        (
            {"binTypes": {"garden": {"repeat": "fortnightly"}}},
            "binTypes garden: 'every 2 weeks' requires `start`",
        ),
        ({"moves": [{"date": "2027-01-05"}]}, "moves entry 1"),
        (
            {"moves": [{"date": "2027-01-05", "type": "a", "cancel": True}]},
            '"type" should be "types"',
        ),
        ({"binTypes": {"a": {"Repeat": "weekly"}}}, '"Repeat" should be "repeat"'),
        ({"bins": []}, "neither"),
        ([], "should be a JSON object"),
    ],
)
def test_invalid_schedule_error_identifies_entry(client, document, expected_error):
    client.write("bin_days.json", document)
    assert expected_error in client.expect_error("get_next_collection")
    assert expected_error in client.expect_error("set_bin", bin_type="a")


def test_first_set_bin_creates_file_without_example_data(client):
    response = client.call(
        "set_bin", bin_type="Food", colour="green", repeat="fortnightly", start="19 Jan 2027"
    )
    assert (
        "Next: Tue 2027-01-05, Tue 2027-01-19, Tue 2027-02-02" in response
        and str(client.path) in response
    )
    expected_bin = {"colour": "green", "repeat": "every 2 weeks", "start": "2027-01-19"}
    assert client.read_json("bin_days.json") == {
        "binTypes": {"Food": expected_bin},
        "collections": [],
    }
    client.call("set_bin", bin_type="food", description="Peelings", colour="none")
    assert client.call("get_bin_types").startswith(
        "Food: Peelings; every 2 weeks (such as Tue 2027-01-19)\n"
    )


def test_first_write_migrates_edited_schedule_from_install_directory(make_client, tmp_path):
    installed_path = tmp_path / "bin_days.json"
    installed_path.write_text(json.dumps(BASE_SCHEDULE))
    client = make_client(install_directory=tmp_path)
    assert f"bin_days.json to {client.path / 'bin_days.json'}" in client.call(
        "set_bin", bin_type="garden", colour="green"
    )
    assert (
        client.read_json("bin_days.json")["collections"]
        == json.loads(installed_path.read_text())["collections"]
    )


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (
            {"repeat": "every 2 weeks on Tuesday", "start": "saturday"},
            "Sat 2027-01-09 conflicts with 'every 2 weeks on Tuesday'",
        ),
        ({"repeat": "fortnightly"}, "requires `start`"),
        ({"repeat": "2 weeks after done"}, "only for tasks"),
        ({"season": "03-01..11-30"}, "require `repeat`"),
        ({"effective": "friday"}, "requires `repeat`"),
        ({"remove": True}, "no bin"),
    ],
)
def test_set_bin_rejects_invalid_rule(client, arguments, expected_error):
    assert expected_error in client.expect_error("set_bin", bin_type="food", **arguments)


def test_set_bin_preserves_previous_rule_only_with_effective_date(weekly_client):
    for _ in range(2):
        weekly_client.call(
            "set_bin", bin_type="general", repeat="every tuesday", effective="2027-01-18"
        )
    assert list(weekly_client.list_collections(days=21)) == [
        "2027-01-08",
        "2027-01-15",
        "2027-01-19",
    ]
    assert "every Friday, then every Tuesday from Mon 2027-01-18" in weekly_client.call(
        "get_bin_types"
    )
    weekly_client.call("set_bin", bin_type="general", repeat="every wednesday")
    assert list(weekly_client.list_collections(days=13)) == ["2027-01-06", "2027-01-13"]


def test_season_suspends_collections_outside_annual_range(weekly_client):
    assert "Next: Fri 2027-03-05" in weekly_client.call(
        "set_bin", bin_type="general", season="03-01..11-30"
    )
    assert (
        weekly_client.set_clock("2027-11-27").call("get_next_collection")
        == "Fri 2028-03-03: general (black)"
    )


def test_set_bin_remove_deletes_one_off_dates_or_entire_bin(weekly_client):
    weekly_client.call("set_bin", bin_type="tree", dates="2027-01-06, 2027-01-07")
    weekly_client.call("set_bin", bin_type="tree", dates=["2027-01-06"], remove=True)
    assert list(weekly_client.list_collections(days=6)) == ["2027-01-07", "2027-01-08"]
    assert "listed dates end" not in weekly_client.call("get_upcoming_collections")
    weekly_client.call("move_collections", date="2027-01-07", shift_days=2)
    weekly_client.call("set_bin", bin_type="tree", remove=True)
    assert "tree" not in weekly_client.read("bin_days.json")


def test_chained_moves_apply_once_per_collection_and_are_idempotent(client):
    for bin_name, scheduled_date in ("a", "2027-12-25"), ("b", "2027-12-29"), ("c", "2027-12-31"):
        client.call("set_bin", bin_type=bin_name, dates=[scheduled_date])
    snapshots = []
    for _ in range(2):
        for scheduled_date, target_date in (
            ("2027-12-25", "2027-12-29"),
            ("2027-12-29", "2027-12-31"),
            ("2027-12-31", "2028-01-03"),
        ):
            client.call("move_collections", date=scheduled_date, to=target_date)
        snapshots.append((client.read_files(), client.call("undo", preview=True)))
    assert snapshots[0] == snapshots[1]
    assert client.list_collections("2027-12-20") == {
        "2027-12-29": "a (moved from Sat 2027-12-25)",
        "2027-12-31": "b (moved from Wed 2027-12-29)",
        "2028-01-03": "c (moved from Fri 2027-12-31)",
    }


@pytest.mark.parametrize(("shift_days", "expected_date"), [(-2, "2027-01-06"), (2, "2027-01-10")])
def test_move_shifts_earlier_or_to_sunday_and_zero_shift_reverts(
    weekly_client, shift_days, expected_date
):
    weekly_client.call(
        "move_collections", date="today", until="sunday", shift_days=shift_days, notes="Snow"
    )
    assert weekly_client.list_collections(expected_date, 0) == {
        expected_date: "general (black; moved from Fri 2027-01-08) - Snow"
    }
    assert weekly_client.list_collections("friday", 0) == {}
    weekly_client.call("move_collections", date="friday", shift_days=0)
    assert weekly_client.list_collections(days=6) == {"2027-01-08": "general (black)"}


def test_cancel_date_range_affects_only_specified_bin(weekly_client):
    weekly_client.call("set_bin", bin_type="garden", repeat="every friday")
    weekly_client.call(
        "move_collections", date="2027-01-01", until="2027-01-31", cancel=True, bin_type="garden"
    )
    assert weekly_client.call("get_next_collection", bin_type="garden") == "Fri 2027-02-05: garden"
    assert set(weekly_client.list_collections(days=27).values()) == {"general (black)"}
    assert "Fri 2027-01-08: garden cancelled" in weekly_client.call("get_bin_types")


def test_invalid_move_error_states_cause(weekly_client):
    assert "Nearby dates: Fri 2026-12-25" in weekly_client.expect_error(
        "move_collections", date="tuesday", shift_days=1
    )
    assert "exactly one" in weekly_client.expect_error(
        "move_collections", date="friday", shift_days=0, cancel=True
    )
    assert "`until` must be 0 to 366 days after `date`" in weekly_client.expect_error(
        "move_collections", date="friday", until="yesterday", cancel=True
    )


def test_rule_change_reports_orphaned_move_and_omits_its_collection(weekly_client):
    weekly_client.call("move_collections", date="friday", shift_days=1)
    assert "no longer match" in weekly_client.call(
        "set_bin", bin_type="general", repeat="every thursday"
    )
    assert list(weekly_client.list_collections(days=6)) == ["2027-01-07"]


def test_rule_change_does_not_report_past_orphaned_move(weekly_client):
    weekly_client.call("move_collections", date="friday", shift_days=1)
    response = weekly_client.set_clock("2027-01-11").call(
        "set_bin", bin_type="general", repeat="every thursday"
    )
    assert "no longer match" not in response


def test_set_bin_does_not_overwrite_existing_bin_with_same_colour(weekly_client):
    weekly_client.call("set_bin", bin_type="black waste", repeat="every monday")
    weekly_client.call("set_bin", bin_type="black", colour="black", repeat="every tuesday")
    assert list(weekly_client.list_collections(days=6)) == [
        "2027-01-04",
        "2027-01-05",
        "2027-01-08",
    ]


def test_cancelled_bin_is_restored_by_one_off_date_but_not_by_move(weekly_client):
    weekly_client.call("set_bin", bin_type="garden", repeat="every friday")
    weekly_client.call("move_collections", date="friday", cancel=True, bin_type="garden")
    weekly_client.call("move_collections", date="today", until="sunday", shift_days=1)
    assert list(weekly_client.list_collections(days=6).values()) == [
        "general (black; moved from Fri 2027-01-08)"
    ]
    weekly_client.call("set_bin", bin_type="garden", dates=["friday"])
    assert weekly_client.list_collections(days=6)["2027-01-08"] == "garden"


def test_move_replaces_cancellation_of_all_bins(weekly_client):
    weekly_client.call("move_collections", date="friday", cancel=True)
    weekly_client.call("move_collections", date="friday", to="saturday")
    assert weekly_client.list_collections(days=6) == {
        "2027-01-09": "general (black; moved from Fri 2027-01-08)"
    }


def test_move_resolves_target_weekday_relative_to_scheduled_date(weekly_client):
    assert "moved to Sat 2027-03-27" in weekly_client.call(
        "move_collections", date="2027-03-26", to="saturday"
    )


def test_season_change_preserves_rule_end_date(weekly_client):
    weekly_client.call("set_bin", bin_type="general", repeat="none", effective="2027-01-20")
    weekly_client.call("set_bin", bin_type="general", season="01-10..12-31")
    assert list(weekly_client.list_collections()) == ["2027-01-15"]


def test_later_one_off_date_does_not_suppress_expired_schedule_notice(client):
    client.write("bin_days.json", json.dumps(BASE_SCHEDULE).replace('"garden":', '"garden ":'))
    client.call("set_bin", bin_type="tree", dates=["2028-01-10"])
    client.call("set_bin", bin_type="garden", description="Leaves")
    assert "garden after Tue 2027-01-05" in client.set_clock("2027-02-01").call(
        "get_upcoming_collections"
    )
    assert list(client.read_json("bin_days.json")["binTypes"]) == ["garden ", "general", "tree"]


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [("set_bin", {"bin_type": "food", "start": "today"}), ("create_task", {"description": "a"})],
)
def test_save_rejects_repeat_rule_that_cannot_be_reloaded(
    client, monkeypatch, tool_name, arguments
):
    # Simulate a parser that accepts a rule whose normalized form exceeds MAX_COUNT.
    monkeypatch.setattr(server, "MAX_COUNT", 10_000)
    assert "10000 weeks" in client.expect_error(
        tool_name, repeat="every 5000 fortnights", **arguments
    )


def test_one_off_date_overrides_cancellation_of_all_bins(client):
    moves = [{"date": "2027-01-15", "cancel": True}]
    client.write(
        "bin_days.json", {"binTypes": {"food": {"repeat": "every friday"}}, "moves": moves}
    )
    client.call("set_bin", bin_type="bulky", dates=["2027-01-15"])
    assert client.list_collections("2027-01-11", 6) == {"2027-01-15": "bulky"}


@pytest.mark.parametrize(
    ("dates", "expected_dates"),
    [
        (["Tuesday 29 December"], "Tue 2026-12-29"),
        (["Wednesday 29 December"], "Wed 2027-12-29"),
        (["Tuesday 3 November"], "Tue 2026-11-03"),
        (["29 December", "12 January"], "Tue 2026-12-29, Tue 2027-01-12"),
        (["12 January", "28 December"], "Tue 2027-01-12, Tue 2027-12-28"),
        (["16 November"], "Tue 2027-11-16"),
        (["14 December", "28 December"], "Tue 2027-12-14, Tue 2027-12-28"),
    ],
)
def test_set_bin_infers_year_of_dates_including_recent_past(client, dates, expected_dates):
    assert f"Added: {expected_dates}\n" in client.set_clock("2027-01-05").call(
        "set_bin", bin_type="a", dates=dates
    )


@pytest.mark.parametrize(("colour", "expected_prefix"), [("red", "food (red):"), ("none", "food:")])
def test_set_bin_updates_both_colour_and_color_keys(make_client, colour, expected_prefix):
    client = make_client()
    client.write("bin_days.json", {"binTypes": {"food": {"colour": "blue", "color": "blue"}}})
    client.call("set_bin", bin_type="food", colour=colour)
    assert make_client().call("get_bin_types").startswith(expected_prefix)


def test_agenda_reports_recent_end_of_rule(client):
    client.call("set_bin", bin_type="general", repeat="every monday until 22 January")
    assert "dates end" not in client.call("get_agenda")
    assert "general after Fri 2027-01-22" in client.set_clock("2027-01-24").call("get_agenda")
    assert "dates end" not in client.set_clock("2027-03-24").call("get_agenda")
