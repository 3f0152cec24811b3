"""Resolution of the note name `daily` from the vault's Obsidian settings."""

import pytest

DAILY_SETTINGS_PATH = "notes/.obsidian/daily-notes.json"
PERIODIC_SETTINGS_PATH = "notes/.obsidian/plugins/periodic-notes/data.json"


def append_to_note(client, note_name="daily", **arguments):
    return client.call("edit_note", filename=note_name, append="x", **arguments)


@pytest.mark.parametrize(
    ("note_name", "expected_date"),
    [
        ("daily", "2027-01-04"),
        ("Daily note", "2027-01-04"),
        ("daily yesterday", "2027-01-03"),
        ("daily tomorrow", "2027-01-05"),
        ("daily friday", "2027-01-01"),
        ("daily 2026-03-09", "2026-03-09"),
        ("daily note for 25 December", "2026-12-25"),
        ("daily 3 days ago", "2027-01-01"),
    ],
)
def test_daily_name_without_settings_resolves_to_date_in_vault_root(
    client, note_name, expected_date
):
    append_to_note(client, note_name)
    assert client.read_files() == {f"notes/{expected_date}.md": b"x\n"}
    assert client.call("read_note", filename=note_name) == f"{expected_date}.md\nx\n"


@pytest.mark.parametrize(
    ("settings", "expected_path"),
    [
        ({"folder": None, "format": ""}, "2027-01-03"),
        ({"folder": "/Journal\\Days/"}, "Journal/Days/2027-01-03"),
        ({"format": "YYYY/MMMM/YYYY-MMM-DD"}, "2027/January/2027-Jan-03"),
        ({"format": "YYYY/MM/DD"}, "2027/01/03"),
        ({"folder": "Log", "format": "DD/MM/YYYY"}, "Log/03/01/2027"),
        ({"format": "YYYY-MM-DD dddd (WW)"}, "2027-01-03 Sunday (53)"),
        ({"format": "[Daily]/MM-MMMM/ddd Do M.D.YY"}, "Daily/01-January/Sun 3rd 1.3.27"),
        ({"format": "GGGG-[W]WW gggg-ww [Q]Q"}, "2026-W53 2027-02 Q1"),
        ({"format": "YYYYMMDD"}, "20270103"),
        ({"format": "GGGG-[W]WW-E"}, "2026-W53-7"),
        ({"format": "YYYY-DDD"}, "2027-3"),
        ({"format": "LL"}, "January 3, 2027"),
        ({"folder": "[01] Days #log"}, "[01] Days #log/2027-01-03"),
    ],
)
def test_daily_path_uses_configured_directory_and_format(client, settings, expected_path):
    client.write(DAILY_SETTINGS_PATH, settings)
    append_to_note(client, "daily yesterday")
    append_to_note(client, "daily yesterday")
    assert (client.notes / f"{expected_path}.md").read_bytes() == b"x\nx\n"


@pytest.mark.parametrize(
    ("periodic_settings", "plugins", "expected_directory"),
    [
        ({"daily": {"enabled": True, "folder": "P"}}, ["periodic-notes"], "P"),
        ({"calendarSets": [{"day": {"enabled": True, "folder": "P"}}]}, ["periodic-notes"], "P"),
        ({"daily": {"enabled": False, "folder": "P"}}, ["periodic-notes"], "Core"),
        ({"daily": {"enabled": True, "folder": "P"}}, [], "Core"),
    ],
)
def test_periodic_notes_settings_take_precedence_only_when_enabled(
    client, periodic_settings, plugins, expected_directory
):
    client.write(DAILY_SETTINGS_PATH, {"folder": "Core"})
    client.write(PERIODIC_SETTINGS_PATH, periodic_settings)
    client.write("notes/.obsidian/community-plugins.json", plugins)
    assert f"{expected_directory}/2027-01-04.md" in append_to_note(client)


@pytest.mark.parametrize(
    ("template", "expected_text"),
    [
        ("{{title}} {{date}} {{time}}", "2027-01-03 2027-01-03 09:00"),
        ("{{date:dddd, MMMM Do}} {{ time:HH.mm }}", "Sunday, January 3rd 09.00"),
        ("[[{{yesterday}}]] [[{{tomorrow}}]]", "[[2027-01-02]] [[2027-01-04]]"),
        ("{{date+1d:DD}} {{date-1M:MMM}} {{date+1w:D}}", "04 Dec 10"),
        ("<% tp.date.now() %> {{weather}}", "<% tp.date.now() %> {{weather}}"),
    ],
)
def test_append_creates_daily_note_and_expands_template_for_its_date(
    client, template, expected_text
):
    client.write(DAILY_SETTINGS_PATH, {"template": "Forms/Day"})
    client.write("notes/Forms/Day.md", f"{template}\n")
    append_to_note(client, "daily yesterday")
    assert client.read("notes/2027-01-03.md") == f"{expected_text}\nx\n"


def test_undo_deletes_daily_note_created_with_section_and_properties(client):
    client.write(DAILY_SETTINGS_PATH, {"folder": "Days", "template": "Day.md"})
    client.write("notes/Forms/Day.md", "## Log\n\n## Ideas\n")
    files_before = client.read_files()
    append_to_note(client, section="Log", properties=["mood: good"])
    assert (
        client.read("notes/Days/2027-01-04.md") == "---\nmood: good\n---\n## Log\nx\n\n## Ideas\n"
    )
    client.call("undo")
    assert client.read_files() == files_before


def test_append_to_new_daily_note_extends_template_list(client):
    client.write(DAILY_SETTINGS_PATH, {"template": "Day"})
    client.write("notes/Day.md", "## Log\n- \n\n## Ideas\n")
    client.call("edit_note", filename="daily", section="Log", append="- Rang Sam")
    assert "- Rang Sam\n\n## Ideas" in client.read("notes/2027-01-04.md")


def test_missing_daily_note_or_section_fails_without_creating_file(client):
    assert "2027-01-04" in client.expect_error("read_note", filename="daily")
    assert "no heading" in client.expect_error(
        "edit_note", filename="daily", section="Log", append="x"
    )


def test_append_reports_missing_template_path(client):
    client.write(DAILY_SETTINGS_PATH, {"template": "Forms/Gone"})
    response, _ = client.get_result("edit_note", filename="daily", append="x")
    assert "Forms/Gone" in response


def test_malformed_daily_settings_return_error_instead_of_defaults(client):
    client.write(DAILY_SETTINGS_PATH, '{"folder": "Days",')
    assert "daily-notes.json" in client.expect_error("edit_note", filename="daily", append="x")


def test_daily_directory_outside_vault_is_rejected(client):
    client.write(DAILY_SETTINGS_PATH, {"folder": "../out"})
    assert "outside" in client.expect_error("edit_note", filename="daily", append="x")


def test_daily_name_does_not_resolve_to_template_named_daily(client):
    client.write(DAILY_SETTINGS_PATH, {"template": "Daily"})
    client.write("notes/Daily.md", "form\n")
    append_to_note(client)
    assert (client.read("notes/Daily.md"), client.read("notes/2027-01-04.md")) == (
        "form\n",
        "form\nx\n",
    )


@pytest.mark.parametrize(
    "note_path", ["Daily routine", "Work/Daily standup", "Work/Daily 2027-01-02"]
)
def test_name_with_daily_prefix_resolves_to_existing_note(client, note_path):
    client.write(f"notes/{note_path}.md", "")
    append_to_note(client, note_path.rpartition("/")[2])
    assert client.read_files() == {f"notes/{note_path}.md": b"x\n"}


def test_daily_name_without_settings_finds_existing_note_in_subdirectory(client):
    client.write("notes/Journal/2027-01-04.md", "")
    append_to_note(client)
    assert client.read_files() == {"notes/Journal/2027-01-04.md": b"x\n"}


def test_new_note_directory_setting_does_not_apply_to_daily_notes(client):
    client.write(
        "notes/.obsidian/app.json", {"newFileLocation": "folder", "newFileFolderPath": "In"}
    )
    assert "Created 2027-01-04.md" in append_to_note(client)


@pytest.mark.parametrize(
    ("date_format", "existing_names", "expected_path"),
    [
        ("YYYY-MM-DD dddd", ["2027-01-04 Montag"], "2027-01-04 Montag"),
        ("YYYY-MM-DD dddd", ["2027-01-04 Monday", "2027-01-04 Montag"], "2027-01-04 Montag"),
        ("YYYY-MM-DD dddd", ["2026-12-28 segunda-feira"], "2027-01-04 segunda-feira"),
        ("YYYY-MM-DD ddd", ["2026-12-28 lun."], "2027-01-04 lun."),
        ("YYYY/MM-MMMM/DD", ["2027/01-janvier/02"], "2027/01-janvier/04"),
        ("D MMMM YYYY", ["1 May 2026", "2 May 2026", "4 janvier 2027"], "4 janvier 2027"),
        ("YYYY/MMMM/MMM-DD", ["2027/enero/ene.-02"], "2027/enero/ene.-04"),
        ("D. MMMM YYYY", ["2. Januar 2027"], "4. Januar 2027"),
        ("YYYY-MM-DD dddd", ["2027-01-01 Friday"], "2027-01-04 Monday"),
    ],
)
def test_daily_note_name_uses_locale_of_existing_notes(
    client, date_format, existing_names, expected_path
):
    client.write(DAILY_SETTINGS_PATH, {"format": date_format, "folder": "Days"})
    for note_name in existing_names:
        client.write(f"notes/Days/{note_name}.md", "")
    append_to_note(client)
    assert [
        note_name for note_name, content in client.read_files().items() if content == b"x\n"
    ] == [f"notes/Days/{expected_path}.md"]


@pytest.mark.parametrize(
    ("date_format", "note_name"),
    [("YYYY-MM-DD dddd", "2027-01-01 Freitag"), ("D MMMM YYYY", "4 tammikuuta 2027")],
)
def test_daily_note_with_unknown_localized_date_name_returns_error(client, date_format, note_name):
    client.write(DAILY_SETTINGS_PATH, {"format": date_format})
    client.write(f"notes/{note_name}.md", "")
    assert note_name in client.expect_error("edit_note", filename="daily", append="x")


@pytest.mark.parametrize(
    ("date_text", "expected_date"),
    [
        ("5 January", "2027-01-05"),
        ("tuesday 5 January", "2027-01-05"),
        ("20 December", "2026-12-20"),
        ("1 June", "2026-06-01"),
    ],
)
def test_daily_date_without_year_resolves_to_past_unless_in_near_future(
    client, date_text, expected_date
):
    assert f"Created {expected_date}.md" in client.call(
        "edit_note", filename=f"daily {date_text}", append="x"
    )


def test_template_expands_ordinals_long_dates_and_unix_timestamp(client):
    client.write("notes/.obsidian/daily-notes.json", {"template": "T"})
    client.write("notes/T.md", "{{date:Wo DDDo Do [LL:] LL X}}\n")
    client.set_clock("2027-04-22 09:00").call("edit_note", filename="daily", append="x")
    assert client.read("notes/2027-04-22.md").startswith(
        "16th 112th 22nd LL: April 22, 2027 1808384400"
    )
