"""A one-week scenario, one call per request, that covers every tool in both protocol modes."""

import os

import pytest
from samples import make_event, make_ics


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_weekly_scenario_succeeds_and_calls_every_tool(make_client, mode):
    client, called_tools = make_client(mode=mode, city="Leeds, UK"), set()
    client.write("notes/Boiler.md", "Heatwell serviced the boiler in March.\n")
    client.write(
        "notes/Shopping list.md",
        "## Food\n- [ ] milk\n\n## Home\n- [ ] filter for the [[Boiler]]\n",
    )
    client.write("council.ics", make_ics(make_event("Garden waste", "2027-03-06")))
    os.utime(client.notes / "Boiler.md", (0, client.now - 30 * 86400))

    def assert_response_contains(expected, name, **arguments):
        called_tools.add(name)
        assert expected in client.call(name, **arguments)

    assert_response_contains(
        "Next: Tue 2027-01-05",
        "set_bin",
        bin_type="recycling",
        colour="blue",
        description="Glass, cans",
        repeat="every tuesday",
    )
    assert_response_contains(
        "Next: Fri 2027-01-08",
        "set_bin",
        bin_type="garden",
        colour="brown",
        repeat="fortnightly",
        start="friday",
    )
    assert_response_contains(
        "Next: Fri 2027-01-15",
        "set_bin",
        bin_type="general",
        colour="black",
        repeat="fortnightly",
        start="15 Jan 2027",
    )
    assert_response_contains("put it out tonight): recycling (blue)", "get_next_collection")
    assert_response_contains("recycling (blue): Glass", "get_bin_types")
    assert_response_contains(
        "moved to Sat 2027-01-09", "move_collections", date="today", until="sunday", shift_days=1
    )
    assert_response_contains(
        "Next: Fri 2027-03-05", "set_bin", bin_type="garden", season="03-01..11-30"
    )
    assert_response_contains(
        "Wed 2027-01-06: recycling (blue; moved from Tue 2027-01-05)", "get_upcoming_collections"
    )
    assert_response_contains("forecast is for Leeds", "get_agenda")
    assert_response_contains(
        "every 3 months", "create_task", description="Descale the kettle", repeat="every 3 months"
    )
    assert_response_contains(
        "6 weeks after done", "create_task", description="Haircut", repeat="6 weeks after done"
    )
    assert_response_contains("#3", "create_task", description="Book the dentist")
    assert_response_contains("Completed #3", "complete_task", match="dentist")
    assert_response_contains(
        "due Sat 2027-01-09, every 3 months", "update_task", match="descaling", due="saturday"
    )
    client.set_clock("2027-01-07T09:00")
    assert_response_contains("1 open (1 overdue).\n#2", "list_tasks", due_by="yesterday")
    assert_response_contains("due Fri 2027-01-08", "update_task", taskIds=[2], due="tomorrow")
    assert_response_contains("1 done.\n#3", "list_tasks", since="monday")
    assert_response_contains("Updated #2", "undo")
    assert_response_contains(
        "Boiler.md: Heatwell serviced", "search_notes", query="What did I write about the boiler?"
    )
    assert_response_contains(
        "Created Hall paint.md", "create_note", filename="Hall paint", content="Sage green"
    )
    assert_response_contains(
        "under Food", "edit_note", filename="shopping list", section="Food", append="- [ ] butter"
    )
    assert_response_contains(
        "Replaced", "edit_note", filename="shopping list", find="[ ] milk", replace="[x] milk"
    )
    assert_response_contains("rewrote 1 link", "rename_note", filename="Boiler", new_name="Heating")
    assert_response_contains(
        "- [x] milk\n- [ ] butter\n\n## Home\n- [ ] filter for the [[Heating]]",
        "read_note",
        filename="Shopping list",
    )
    assert_response_contains("Deleted", "delete_note", filename="Hall paint")
    assert_response_contains("Deleted Hall paint.md", "undo")
    assert_response_contains("Sage green", "read_notes")
    assert_response_contains("Replaced", "save_note", title="Hall paint", content="Moss green")
    for name in "Hall paint", "Shopping list", "Heating":
        os.utime(client.notes / f"{name}.md", (0, client.now))
    assert_response_contains("3 notes changed since Mon 2027-01-04", "list_notes", since="monday")
    assert_response_contains('Latest release: "v2.0"', "get_repo", owner="octo", repo="kettle")
    assert_response_contains(
        '#9 "Leak 9"', "list_issues", owner="octo", repo="kettle", query="leak"
    )
    assert_response_contains("> Comment 2", "get_issue", owner="octo", repo="kettle", number=9)
    assert_response_contains(
        "afternoon 12-18: mainly clear, 12 to 17°C, dry", "weather", date="tomorrow"
    )
    assert_response_contains("garden 1", "import_calendar", path="council.ics")
    assert_response_contains("octo/kettle#9", "search_github", query="is:issue leak")
    assert_response_contains("The default location is Leeds", "set_location", city="Leeds")
    assert_response_contains("iPhone", "export_calendar")
    assert called_tools == {tool.name for tool in client.list_tools()}
