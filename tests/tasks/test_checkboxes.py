"""Dated checkboxes in notes: agenda, task list, calendar export and completion."""

import threading

import pytest

import server

TASKS_SETTINGS_PATH = "notes/.obsidian/plugins/obsidian-tasks-plugin/data.json"
KANBAN_SETTINGS_PATH = "notes/.obsidian/plugins/obsidian-kanban/data.json"
BOARD_HEADER = "---\nkanban-plugin: board\n---\n\n## To do\n\n"
COMPLETION_FIELD = "✅ 2027-01-04"


def find_line(text, substring="Book the MOT"):
    return next((line for line in text.splitlines() if substring in line), "")


def test_dated_checkbox_appears_with_path_in_agenda_list_and_calendar(client):
    client.write("notes/Home/Car.md", "- [ ] Book the MOT 📅 2027-01-04\n")
    for tool_name in "get_agenda", "list_tasks":
        assert "Home/Car.md" in find_line(client.call(tool_name))
    client.call("export_calendar")
    calendar = client.read("household.ics")
    assert "Book the MOT" in calendar and "Home/Car.md" in calendar and "20270104" in calendar


@pytest.mark.parametrize(
    "line",
    [
        "- [ ] Book the MOT 📅 2027-01-08",
        "* [ ] Book the MOT 📆2027-01-08",
        "+ [/] Book the MOT 🗓\ufe0f 2027-01-08",
        "1) [?] Book the MOT ⏳ 2027-01-08",
        "- Car\n\t- [ ] Book the MOT ⌛ 2027-01-08 #car ^abc",
        "> [!todo]\n> - [ ] Book the MOT 📅 2027-01-08",
        "\ufeff- [ ] Book the MOT 📅 2027-01-08  \r\n",
        "- [ ] Book the MOT 🆔 a1 ⛔ b2,c3 ⏫ 🛫 2027-01-02 ⏳ 2027-01-06 📅 2027-01-08",
        "- [ ] Book the MOT 📅 2027-01-08 🔁 every year",
        "- [ ] Book the MOT 📅 2027-01-08 or later",
        "- [ ] 📅 2027-01-08 Book the MOT",
        "- [ ] Book the MOT\xa0📅\xa02027-01-08",
        "- [ ] Book the MOT 📅 [[2027-01-08]]",
        "- [ ] Book the MOT @[2027-01-08](Days/2027-01-08.md)",
        BOARD_HEADER + "- [ ] Book the MOT\n\tat the garage @{2027-01-08}\n- [ ] Other",
        BOARD_HEADER
        + '- [ ] Book the MOT !{2027-01-08}\n\n%% kanban:settings\n{"date-trigger":"!"}\n%%',
        "- [ ] Book the MOT [due:: 2027-01-08]",
        "- [ ] (scheduled:: 2027-01-08) Book the MOT",
        "- [ ] Book the MOT [due:: [[2027-01-08]]]",
        "- [ ] Book the MOT @{2027-01-08} @@{16:00}",
        "- [ ] Book the MOT @[[2027-01-08]]",
        "- [ ] Book the MOT (@2027-01-08)",
        "- [ ] Book the MOT (@[[2027-01-08]] 09:00)",
        "- [ ] Book the MOT (@2027-01-08 🔁every month)",
        "- [ ] Book the MOT ⏰ 2027-01-08 09:00",
        "- [ ] Dine out ($$)\n- [ ] Book the MOT 📅 2027-01-08\n- [ ] Hotel ($$)",
    ],
)
def test_list_tasks_parses_date_in_all_plugin_syntaxes(client, line):
    client.write("notes/Car.md", line)
    assert "2027-01-08" in find_line(client.call("list_tasks"))


@pytest.mark.parametrize("date_syntax", ["@{2027-01-08} @@{16:00}", "(@2027-01-08 16:00)"])
def test_list_tasks_includes_checkbox_time_of_day(client, date_syntax):
    client.write("notes/Car.md", f"- [ ] Book the MOT {date_syntax}")
    assert "2027-01-08 16:00" in client.call("list_tasks")


@pytest.mark.parametrize(
    "text",
    [
        "- [x] Book the MOT 📅 2027-01-04",
        "- [-] Book the MOT 📅 2027-01-04",
        "- [ ] Book the MOT",
        "- [ ] Book the MOT 🛫 2027-01-04",
        "- [ ] Book the MOT `[due:: 2027-01-04]`",
        "- Book the MOT 📅 2027-01-04",
        "```tasks\n- [ ] Book the MOT 📅 2027-01-04\n```",
        "Like so:\n\n    - [ ] Book the MOT 📅 2027-01-04",
        "%%\n- [ ] Book the MOT 📅 2027-01-04\n%%",
        "<!--\n- [ ] Book the MOT 📅 2027-01-04\n-->",
        BOARD_HEADER + "***\n\n## Archiv\n\n- [ ] Book the MOT @{2027-01-04}",
    ],
)
def test_closed_undated_or_hidden_checkbox_is_not_listed(client, text):
    client.write("notes/Car.md", text)
    assert "MOT" not in client.call("list_tasks") + client.call("get_agenda")


@pytest.mark.parametrize(
    ("settings_path", "settings"),
    [
        ("templates.json", {"folder": "Forms"}),
        ("plugins/templater-obsidian/data.json", {"templates_folder": "/Forms/"}),
        ("daily-notes.json", {"template": "Forms/Car"}),
        ("app.json", {"userIgnoreFilters": ["forms/"]}),
    ],
)
def test_checkbox_in_template_or_excluded_file_is_not_listed(client, settings_path, settings):
    client.write("notes/Forms/Car.md", "- [ ] Book the MOT 📅 2027-01-04")
    assert "MOT" in client.call("list_tasks")
    client.write(f"notes/.obsidian/{settings_path}", settings)
    assert "MOT" not in client.call("list_tasks")


def test_list_tasks_applies_global_filter_and_custom_statuses(client):
    statuses = {"customStatuses": [{"symbol": ">", "type": "DONE"}]}
    client.write(TASKS_SETTINGS_PATH, {"globalFilter": "#task", "statusSettings": statuses})
    lines = "- [ ] #task Tax", "- [ ] Wash", "- [>] #task Polish"
    client.write("notes/Car.md", "".join(f"{line} 📅 2027-01-08\n" for line in lines))
    text = client.call("list_tasks")
    assert [word for word in ("Tax", "Wash", "Polish") if word in text] == ["Tax"]
    for tool_name in "list_tasks", "get_agenda":
        assert "global filter, #task: 1, in Car.md" in client.call(tool_name)


@pytest.mark.parametrize("date", ["2027-02-30", "08/01/2027", "tomorrow", "[[Next week]]"])
def test_agenda_with_unparsable_date_warns_instead_of_reporting_no_tasks(client, date):
    client.write(
        "notes/Odd.md", f"- [ ] Tax 📅 {date}\n- [ ] 📅 Buy a calendar\n- [ ] Vet 📅 {date}"
    )
    text = client.call("get_agenda")
    assert "the date cannot be parsed: 2, in Odd.md" in text and "No tasks" not in text


def test_filename_sets_scheduled_date_in_configured_directories(client):
    client.write("notes/Days/2027-01-04.md", "- [ ] Book the MOT\n")
    client.write("notes/Other/2027-01-04.md", "- [ ] Vet\n")
    assert "MOT" not in client.call("get_agenda")
    settings = {"useFilenameAsScheduledDate": True, "filenameAsDateFolders": ["Days"]}
    client.write(TASKS_SETTINGS_PATH, settings)
    text = client.call("get_agenda")
    assert "MOT" in text and "Vet" not in text
    client.call("complete_task", match="MOT")
    assert client.read("notes/Days/2027-01-04.md") == f"- [x] Book the MOT {COMPLETION_FIELD}\n"


def test_duplicate_status_symbol_uses_first_definition(client):
    statuses = [{"symbol": ">", "type": "TODO"}, {"symbol": ">", "type": "DONE"}]
    client.write(TASKS_SETTINGS_PATH, {"statusSettings": {"customStatuses": statuses}})
    client.write("notes/Car.md", "- [>] Book the MOT 📅 2027-01-08")
    assert "MOT" in client.call("list_tasks")


DATAVIEW_SETTINGS = {"taskFormat": "dataview"}


@pytest.mark.parametrize(
    ("settings", "initial_fields", "expected_next_fields", "expected_completed_fields"),
    [
        (
            {},
            "🔁 every day 📅 2027-01-08 ❌ 2026-01-01 ✅ 2026-01-02",
            "🔁 every day 📅 2027-01-09",
            f"🔁 every day 📅 2027-01-08 {COMPLETION_FIELD}",
        ),
        (
            DATAVIEW_SETTINGS,
            "⏫ now [repeat:: every day], [due:: 2027-01-08]",
            "⏫ now [repeat:: every day], [due:: 2027-01-09]",
            "⏫ now [repeat:: every day], [due:: 2027-01-08]  [completion:: 2027-01-04]",
        ),
        (
            {"removeScheduledDateOnRecurrence": True, "setCreatedDate": True},
            "🔁 every day 🛫 2027-01-06 ⏳ 2027-01-07 📅 2027-01-08",
            "🔁 every day ➕ 2027-01-04 🛫 2027-01-07 📅 2027-01-09",
            f"🔁 every day 🛫 2027-01-06 ⏳ 2027-01-07 📅 2027-01-08 {COMPLETION_FIELD}",
        ),
    ],
)
def test_complete_recurring_checkbox_matches_tasks_plugin_output(
    client, settings, initial_fields, expected_next_fields, expected_completed_fields
):
    client.write(TASKS_SETTINGS_PATH, settings)
    client.write("notes/Car.md", f"- [ ] MOT {initial_fields}")
    client.call("complete_task", match="MOT")
    assert (
        client.read("notes/Car.md")
        == f"- [ ] MOT {expected_next_fields}\n- [x] MOT {expected_completed_fields}"
    )


def test_complete_two_recurring_checkboxes_in_same_note_and_day_succeeds(client):
    descriptions = "Sweep", "Dust"
    client.write(
        "notes/a.md", "".join(f"- [ ] {name} 🔁 every day 📅 2027-01-04\n" for name in descriptions)
    )
    for name in descriptions:
        assert client.call("complete_task", match=name).startswith("Completed")
    assert client.read("notes/a.md").count(COMPLETION_FIELD) == 2


def test_complete_recurring_checkbox_preserves_scheduled_date_if_only_date(client):
    client.write(TASKS_SETTINGS_PATH, {"removeScheduledDateOnRecurrence": True})
    client.write("notes/Car.md", "- [ ] MOT 🔁 every day ⏳ 2027-01-08")
    client.call("complete_task", match="MOT")
    assert client.read("notes/Car.md").splitlines()[0] == "- [ ] MOT 🔁 every day ⏳ 2027-01-09"


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "- [ ] MOT 🔁 every day 📅 2027-01-08 or later"),
        (DATAVIEW_SETTINGS, "- [ ] MOT [repeat:: every day],, [due:: 2027-01-08]"),
        (DATAVIEW_SETTINGS, "- [ ] MOT 🔁 every day 📅 2027-01-08"),
        ({"setDoneDate": True}, "- [ ] MOT [repeat:: every day] [due:: 2027-01-08]"),
        ({}, BOARD_HEADER + "- [ ] MOT\n\tsoon @{2027-01-08}"),
    ],
)
def test_complete_rejects_checkbox_if_plugin_output_would_differ(client, settings, text):
    client.write(TASKS_SETTINGS_PATH, settings)
    client.write("notes/Car.md", text)
    assert "Change it in Obsidian" in client.expect_error("complete_task", match="MOT")


def test_card_date_format_precedence_is_board_then_plugin_then_daily_notes(client):
    card = BOARD_HEADER + "- [ ] Book the MOT @{02-03-2027}\n"
    client.write("notes/Board.md", card)
    client.write("notes/.obsidian/daily-notes.json", {"format": "DD-MM-YYYY"})
    assert "2027-03-02" in client.call("list_tasks")
    client.write(KANBAN_SETTINGS_PATH, {"date-format": "MM-DD-YYYY"})
    assert "2027-02-03" in client.call("list_tasks")
    settings = '\n%% kanban:settings\n```\n{"date-format":"DD-MM-YYYY"}\n```\n%%'
    client.write("notes/Board.md", card + settings)
    assert "2027-03-02" in client.call("list_tasks")


@pytest.mark.parametrize("day", ["2027-02-30", "0000-00-00", "9999-12-31", "0001-01-01"])
def test_invalid_or_extreme_date_does_not_affect_other_checkboxes(client, day):
    client.write("notes/Odd.md", f"- [ ] Never 🔁 every day 📅 {day}")
    client.write("notes/Car.md", "- [ ] Book the MOT 📅 2027-01-04")
    assert "MOT" in client.call("get_agenda") and "MOT" in client.call("list_tasks")
    client.call("export_calendar")
    assert "MOT" in client.read("household.ics")


def test_list_tasks_reports_note_with_invalid_date(client):
    client.write("notes/Odd.md", "- [ ] Never 📅 2027-02-30")
    assert "Odd.md" in client.call("list_tasks")


def test_agenda_on_note_scan_timeout_reports_missing_checkboxes(make_client, monkeypatch):
    release_event = threading.Event()
    monkeypatch.setattr(server, "extract_checkboxes", lambda _, **__: release_event.wait(30) and [])
    client = make_client(http_timeout=0.2)
    client.call("create_task", description="Feed the cat", due="today")
    client.write("notes/Car.md", "- [ ] Book the MOT 📅 2027-01-04")
    try:
        text = client.call("get_agenda")
    finally:
        release_event.set()
    assert "Feed the cat" in text and "checkboxes" in text.lower()


@pytest.mark.parametrize(
    ("original_content", "expected_content"),
    [
        ("- [ ] MOT 📅 2027-01-08", f"- [x] MOT 📅 2027-01-08 {COMPLETION_FIELD}"),
        (
            "> 1. [/] MOT 📅 2027-01-08 ^a\r\nb",
            f"> 1. [x] MOT 📅 2027-01-08 {COMPLETION_FIELD} ^a\r\nb",
        ),
        ("\ufeff- [ ] MOT ⏳ 2027-01-08\n", f"\ufeff- [x] MOT ⏳ 2027-01-08 {COMPLETION_FIELD}\n"),
        ("- [ ] MOT [due:: 2027-01-08]", "- [x] MOT [due:: 2027-01-08]  [completion:: 2027-01-04]"),
        ("a\n- [ ] MOT 🏁 delete 📅 2027-01-08\nb", "a\nb"),
        (
            "```\n- [ ] MOT 📅 2027-01-08\n```\n- [ ] MOT 📅 2027-01-08",
            f"```\n- [ ] MOT 📅 2027-01-08\n```\n- [x] MOT 📅 2027-01-08 {COMPLETION_FIELD}",
        ),
        (
            "- [ ] MOT 🆔 a1 ⛔ b2 🔁 every week 📅 2027-01-08 ^a\r\n",
            "- [ ] MOT 🔁 every week 📅 2027-01-15\r\n"
            f"- [x] MOT 🆔 a1 ⛔ b2 🔁 every week 📅 2027-01-08 {COMPLETION_FIELD} ^a\r\n",
        ),
        (
            "- [ ] MOT 🔁 every day 🏁 delete 🛫 2027-01-01 ⏳ 2027-01-03 📅 2027-01-08",
            "- [ ] MOT 🔁 every day 🏁 delete 🛫 2027-01-02 ⏳ 2027-01-04 📅 2027-01-09",
        ),
    ],
)
def test_complete_checkbox_writes_plugin_format_and_undo_restores_content(
    client, original_content, expected_content
):
    client.write("notes/Car.md", original_content)
    client.call("complete_task", match="mot")
    assert client.read("notes/Car.md") == expected_content
    client.call("undo")
    assert client.read("notes/Car.md") == original_content


@pytest.mark.parametrize(
    ("rule", "due", "expected_next_date"),
    [
        ("every week", "2026-12-01", "2026-12-08"),
        ("every week when done", "2026-12-01", "2027-01-11"),
        ("every 3 days", "2027-01-08", "2027-01-11"),
        ("every weekday", "2027-01-08", "2027-01-11"),
        ("every week on Monday", "2027-01-08", "2027-01-11"),
        ("every week on Tuesday, Friday", "2027-01-08", "2027-01-12"),
        ("every week on Sunday when done", "2027-01-20", "2027-01-10"),
        ("every 2 weeks on Friday", "2027-01-08", "2027-01-22"),
        ("every month", "2027-01-31", "2027-02-28"),
        ("every month on the 31st", "2027-01-31", "2027-03-31"),
        ("every month on the last", "2027-02-28", "2027-03-31"),
        ("every month on the 1st and 15th", "2027-01-01", "2027-01-15"),
        ("every month on the last Friday", "2027-01-29", "2027-02-26"),
        ("every 6 months on the 2nd Wednesday", "2027-01-13", "2027-07-14"),
        ("every January on the 15th", "2027-01-15", "2028-01-15"),
        ("every year", "2028-02-29", "2029-02-28"),
    ],
)
def test_complete_recurring_checkbox_advances_one_interval(client, rule, due, expected_next_date):
    client.write("notes/Car.md", f"- [ ] MOT 🔁 {rule} 📅 {due}")
    assert expected_next_date in client.call("complete_task", match="MOT")
    assert client.read("notes/Car.md").startswith(
        f"- [ ] MOT 🔁 {rule} 📅 {expected_next_date}\n- [x]"
    )


def test_complete_checkbox_applies_done_date_and_next_line_settings(client):
    client.write(TASKS_SETTINGS_PATH, {"setDoneDate": False, "recurrenceOnNextLine": True})
    client.write("notes/Car.md", "- [ ] MOT 🔁 every day 📅 2027-01-08\n")
    client.call("complete_task", match="MOT")
    assert client.read("notes/Car.md").splitlines() == [
        "- [x] MOT 🔁 every day 📅 2027-01-08",
        "- [ ] MOT 🔁 every day 📅 2027-01-09",
    ]


@pytest.mark.parametrize(
    "date_syntax", ["[repeat:: every week] [due:: 2027-01-08]", "(@2027-01-08 09:00 🔁every week)"]
)
def test_complete_recurring_checkbox_preserves_date_syntax(client, date_syntax):
    client.write("notes/Car.md", f"- [ ] MOT {date_syntax}")
    client.call("complete_task", match="MOT")
    assert client.read("notes/Car.md").startswith(
        f"- [ ] MOT {date_syntax.replace('01-08', '01-15')}\n"
    )


def test_complete_recurring_reminder_preserves_time(client):
    client.write("notes/Car.md", "- [ ] MOT 🔁 every week ➕ 2027-01-01 ⏰ 2027-01-08 09:00")
    client.call("complete_task", match="MOT")
    assert "2027-01-15 09:00" in client.call("list_tasks")


def test_complete_rejects_checkbox_with_unparsable_recurrence(client):
    client.write("notes/Car.md", "- [ ] MOT 🔁 every blue moon 📅 2027-01-08")
    assert "blue moon" in client.expect_error("complete_task", match="MOT")


def test_retried_completion_does_not_complete_next_occurrence(client):
    client.write("notes/Car.md", "- [ ] MOT 🔁 every week 📅 2027-01-04")
    client.call("complete_task", match="MOT")
    files_before = client.read_files()
    assert "Already" in client.call("complete_task", match="MOT")
    assert client.read_files() == files_before


def test_ambiguous_match_lists_candidates_and_path_disambiguates(client):
    for name in "Car", "Van":
        client.write(f"notes/{name}.md", "- [ ] Book the MOT 📅 2027-01-08")
    text = client.expect_error("complete_task", match="MOT")
    assert "Car.md" in text and "Van.md" in text
    client.call("complete_task", match="Van.md MOT")
    assert "[x]" in client.read("notes/Van.md") and "[ ]" in client.read("notes/Car.md")


def test_complete_rejects_checkbox_in_non_utf8_note(client):
    client.write("notes/Car.md", b"- [ ] MOT caf\xe9 (@2027-01-08)\n")
    assert "not UTF-8" in client.expect_error("complete_task", match="MOT")


def test_person_link_is_not_parsed_as_card_date(client):
    client.write("notes/Car.md", "- [ ] Ring @[[Sam Smith]] about the MOT 📅 2027-01-08")
    assert "Sam Smith" in find_line(client.call("list_tasks"), "2027-01-08")


def test_complete_rejects_second_last_friday_recurrence(client):
    client.write("notes/Car.md", "- [ ] MOT 🔁 every month on the 2nd last Friday 📅 2027-01-22")
    assert "cannot parse the repeat" in client.expect_error("complete_task", match="MOT")


@pytest.mark.parametrize(
    "date",
    [
        "⏳ 2027-1-4",
        "⏳ tomorrow",
        "⏰ 2027-1-4 09:00",
        "(@2027-01-04 9:00am)",
        "📅 Jan 4, 2027",
        "📅 4th January",
        "📅 **2027-01-04**",
        "[Due:: 2027-01-04]",
    ],
)
def test_unsupported_date_format_is_counted_as_unparsable(client, date):
    client.write("notes/Odd.md", f"- [ ] Pay {date}\n- [ ] Boil ⏳ 10 minutes\n")
    assert "cannot be parsed: 1, in Odd.md" in client.call("list_tasks")
    assert not client.get_view_data("get_agenda_view")["isComplete"]


def test_agenda_omits_short_month_for_checkbox_recurring_on_31st(client):
    client.write("notes/Flat.md", "- [ ] Rent 🔁 every month on the 31st 📅 2027-01-31\n")
    assert client.list_open_rows(date="february") == []
    assert [row["date"] for row in client.list_open_rows(date="march")] == ["2027-03-31"]


@pytest.mark.parametrize("completion_date", ["", "yesterday"])
@pytest.mark.parametrize("first_in_note", [True, False])
@pytest.mark.parametrize("second_in_note", [True, False])
def test_repeated_match_does_not_complete_other_matching_task(
    client, completion_date, first_in_note, second_in_note
):
    for name, in_note in ("Pay rent", first_in_note), ("Pay garage rent", second_in_note):
        if in_note:
            client.write(f"notes/{name}.md", f"- [ ] {name} 📅 2027-01-04\n")
        else:
            client.call("create_task", description=name, due="today")
    assert "[x] Pay rent" in client.call("complete_task", match="pay rent", on=completion_date)
    files_before = client.read_files()
    assert client.call("complete_task", match="pay rent", on=completion_date).startswith(
        "Already done"
    )
    assert client.read_files() == files_before
    assert "[x] Pay garage rent" in client.set_clock("2027-01-05").call(
        "complete_task", match="pay rent"
    )


def test_match_prefers_open_checkbox_to_completed_duplicate(client):
    client.write(
        "notes/A.md",
        f"- [x] Post it 📅 2027-01-04 {COMPLETION_FIELD}\n- [ ] Post it 📅 2027-01-09\n",
    )
    assert client.call("complete_task", match="post it").startswith("Completed")


def test_recent_completion_does_not_block_update_and_is_ignored_in_excluded_file(client):
    client.write("notes/.obsidian/app.json", {"userIgnoreFilters": ["Archive/"]})
    client.write("notes/Archive/A.md", f"- [x] Jo 📅 2027-01-04 {COMPLETION_FIELD}\n")
    client.call("create_task", description="Dentist")
    client.call("create_task", description="Book the dentist for Jo")
    client.call("complete_task", match="dentist")
    assert "Updated #2" in client.call("update_task", match="dentist", due="friday")
    assert "Completed #2" in client.call("complete_task", match="Jo")


@pytest.mark.parametrize(
    ("fields", "expected_suffix"),
    [
        ("⏰ 2027-01-09 10:00 📅 2027-01-09", "due Sat 2027-01-09 10:00)"),
        ("⏰ 2027-01-05 10:00 📅 2027-01-09", "due Sat 2027-01-09, remind 4 days ahead)"),
        ("[due:: 2027-01-09T14:30]", "due Sat 2027-01-09 14:30)"),
        ("[due:: 2027-01-09T00:00:00]", "due Sat 2027-01-09)"),
        ("🛫 2027-01-02 📅 2027-01-09", "due Sat 2027-01-09)"),
    ],
)
def test_checkbox_time_applies_only_to_its_date_field(client, fields, expected_suffix):
    client.write("notes/Pets.md", f"- [ ] Vet {fields}\n")
    assert client.call("list_tasks").endswith(expected_suffix)
    assert "done Mon 2027-01-04)" in client.call("complete_task", match="vet")


def test_agenda_lists_checkbox_from_scheduled_date_before_due_date(client):
    client.write("notes/Work.md", "- [ ] Report ⏳ 2027-01-05 📅 2027-01-29\n")
    assert "Report" not in client.call("get_agenda")
    assert "Report (Fri 2027-01-29, in 24 days)" in client.set_clock("2027-01-05").call(
        "get_agenda"
    )


def test_reschedule_checkbox_response_matches_list_tasks_line(client):
    client.write("notes/Pets.md", "- [ ] Vet ⏰ 2027-01-09 10:00 📅 2027-01-09\n")
    updated_line = client.call("update_task", match="vet", due="12 January").removeprefix(
        "Updated "
    )
    assert updated_line.endswith("due Tue 2027-01-12, remind 3 days ahead)")
    assert updated_line in client.call("list_tasks")
