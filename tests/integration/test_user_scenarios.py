"""Tests of typical user requests whose literal interpretation differs from the intent."""

import pytest


@pytest.mark.parametrize("repeat", ["every three weeks on Wednesday", "every 3 weeks"])
def test_set_bin_with_december_start_in_january_uses_previous_year(client, repeat):
    client.call("set_bin", bin_type="rubbish", repeat=repeat, start="23 December")
    assert list(client.list_collections(days=31)) == ["2027-01-13", "2027-02-03"]


def test_set_bin_with_future_effective_date_reports_first_dates_of_new_rule(client):
    client.call("set_bin", bin_type="cans", repeat="every wednesday")
    response = client.call("set_bin", bin_type="cans", repeat="every thursday", effective="1 March")
    assert "Under the new rule: Thu 2027-03-04" in response


def test_next_collection_omits_colour_already_in_bin_name(client):
    client.call("set_bin", bin_type="Black bin", colour="black", repeat="every friday")
    assert client.call("get_next_collection") == "Fri 2027-01-08: Black bin"


def test_update_task_replaces_assignee_at_same_rotation_index(client):
    client.call("create_task", description="Bathroom", repeat="weekly", who=["Al", "Jo", "Bo"])
    assert "due Mon 2027-01-11, every week, who: Jo" in client.call("list_tasks", who="Jo")
    assert "who: Al then Kit then Bo" in client.call("update_task", taskId=1, who=["-Jo", "+Kit"])


def test_append_skips_duplicate_of_open_checkbox(client):
    client.write("notes/Shopping.md", "- [ ] Loo roll\n- [x] milk\n")
    assert "nothing changed" in client.call(
        "edit_note", filename="Shopping", append="- [ ] loo roll"
    )
    client.call("edit_note", filename="Shopping", append="- [ ] milk")
    assert client.read("notes/Shopping.md") == "- [ ] Loo roll\n- [x] milk\n- [ ] milk\n"


def test_task_history_reports_skips_and_exclusion_of_note_checkboxes(client):
    client.write("notes/Shopping.md", "- [x] milk\n")
    client.call("create_task", description="Swim", repeat="daily")
    client.call("update_task", taskId=1, status="skipped")
    response = client.call("list_tasks", since="today")
    assert (
        "Swim 1 skipped" in response and "Completed checkboxes in notes are not counted" in response
    )


def test_search_excerpt_separates_lines_with_slash(client):
    client.write("notes/Wifi.md", "Password: purple-otter-42\nRouter is under the stairs")
    assert "purple-otter-42 / Router" in client.call("search_notes", query="password")


def test_weather_units_argument_applies_without_being_saved(client, service):
    client.call("weather", city="Leeds", units="imperial")
    assert service.requests[-1].query["temperature_unit"] == "fahrenheit"
    assert client.read_files() == {}


@pytest.mark.parametrize(
    ("input_time", "expected_time"), [("3:40", "15:40"), ("03:40", "03:40"), ("9:15", "09:15")]
)
def test_task_time_resolves_to_daytime_and_is_preserved_on_reschedule(
    client, input_time, expected_time
):
    assert expected_time in client.call(
        "create_task", description="Dentist", due=f"19 Jan at {input_time}"
    )
    assert f"2027-01-21 {expected_time}" in client.call(
        "update_task", taskId=1, due="the 21st, same time"
    )


def test_update_rotation_reports_effect_on_all_future_occurrences(client):
    client.call("create_task", description="Bins", repeat="weekly", who=["Al", "Jo"])
    assert "The rotation from" in client.call("update_task", taskId=1, who=["Jo", "Al"])


def test_remove_table_row_leaves_no_blank_line(client):
    client.write("notes/Owed.md", "| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n")
    client.call("edit_note", filename="Owed", find="| 1 | 2 |", replace="")
    assert client.read("notes/Owed.md") == "| a | b |\n|---|---|\n| 3 | 4 |\n"


def test_move_checkbox_between_sections_is_single_undo_step(client):
    board = "## To do\n- [ ] Paint\n- [ ] Sand\n\n## Done\n- [x] Buy\n"
    client.write("notes/Board.md", board)
    client.call(
        "edit_note", filename="Board", find="- [ ] Paint", section="Done", append="- [x] Paint"
    )
    assert (
        client.read("notes/Board.md") == "## To do\n- [ ] Sand\n\n## Done\n- [x] Buy\n- [x] Paint\n"
    )
    client.call("undo")
    assert client.read("notes/Board.md") == board


def test_update_checkbox_due_date_rewrites_note(client):
    client.write("notes/Car.md", "- [ ] MOT ⏳ 2027-01-02 📅 2027-01-05 ^id\n")
    assert "due Fri 2027-01-08" in client.call("update_task", match="MOT", due="friday")
    assert client.read("notes/Car.md") == "- [ ] MOT ⏳ 2027-01-02 📅 2027-01-08 ^id\n"
    assert "edit_note" in client.expect_error("update_task", match="MOT", due="friday 9am")


def test_read_trashed_note_reports_trash_path_and_rename_restores_it(client):
    client.write("notes/.trash/Tech/Ports.md", "3306")
    assert "The trash has .trash/Tech/Ports.md" in client.expect_error(
        "read_note", filename="ports"
    )
    client.call("rename_note", filename=".trash/Tech/Ports.md", new_name="Ports")
    assert client.read_files() == {"notes/Tech/Ports.md": b"3306"}
    client.write("notes/.trash/Tech/Ports.md", "older")
    assert "exists" in client.expect_error(
        "rename_note", filename=".trash/Tech/Ports.md", new_name="Ports"
    )


def test_complete_past_yearly_event_does_not_complete_next_occurrence(client):
    client.call("create_task", description="Birthday", due="yesterday", repeat="yearly", event=True)
    assert "An event cannot be completed" in client.call(
        "update_task", match="birthday", status="done"
    )
    assert "event on Mon 2028-01-03" in client.call("list_tasks")


def test_assignee_filter_matches_name_in_checkbox_text(client):
    client.write(
        "notes/Party.md", "- [ ] playlist (Mo) 📅 2027-01-04\n- [ ] Move sofa 📅 2027-01-04"
    )
    for tool_name in "list_tasks", "get_agenda":
        response = client.call(tool_name, who="Mo")
        assert "playlist" in response and "sofa" not in response


def test_change_weekday_of_fortnightly_bin_preserves_week_parity(client):
    client.call("set_bin", bin_type="black", repeat="every other thursday", start="7 Jan")
    client.call("set_bin", bin_type="black", repeat="every other friday", effective="1 February")
    assert list(client.list_collections(days=50)) == [
        "2027-01-07",
        "2027-01-21",
        "2027-02-05",
        "2027-02-19",
    ]


def test_set_bin_formats_whole_month_season_with_month_names(client):
    response = client.call(
        "set_bin", bin_type="garden", repeat="every friday", season="03-01..11-30"
    )
    assert "from March to November every year" in response
