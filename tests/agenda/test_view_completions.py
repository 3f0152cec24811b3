"""Tests of completing and reopening rows with `tick_agenda_row`, without a browser."""

import pytest

DAILY_CHECKBOX = "- [ ] Water 🔁 every day 📅 2027-01-04"


def get_row_arguments(row):
    return {"id": row["id"], "label": row["label"], "row_date": row["date"], "days": 7}


def list_completed_rows(view_data):
    return [row for row in view_data["rows"] if row["state"] == "done"]


def set_row_completion(client, row, done=True):
    """Complete or reopen `row`, and return the rows that thereby become completed."""
    earlier_rows = list_completed_rows(client.get_view_data("get_agenda_view", days=7))
    view_data = client.get_view_data("tick_agenda_row", done=done, **get_row_arguments(row))
    assert view_data["rows"] == client.get_view_data("get_agenda_view", days=7)["rows"]
    return [row for row in list_completed_rows(view_data) if row not in earlier_rows]


def get_reopen_error(client, row):
    return client.expect_error("tick_agenda_row", done=False, **get_row_arguments(row))


@pytest.mark.parametrize("recurs_on_next_line", [False, True])
@pytest.mark.parametrize(
    "note",
    [
        DAILY_CHECKBOX,
        f"\ufeff{DAILY_CHECKBOX}\r\nEnd\r\n",
        f"# Top\n{DAILY_CHECKBOX} 🏁 delete\nEnd",
        "# Top\n- [/] Water 🏁 delete 📅 2027-01-04\nEnd\n",
    ],
)
def test_reopen_checkbox_restores_original_bytes(client, note, recurs_on_next_line):
    settings = {"recurrenceOnNextLine": recurs_on_next_line}
    client.write("notes/.obsidian/plugins/obsidian-tasks-plugin/data.json", settings)
    client.write("notes/a.md", note)
    [completed_row] = set_row_completion(client, client.list_open_rows()[0])
    assert client.read("notes/a.md") != note
    set_row_completion(client, completed_row, done=False)
    assert client.read("notes/a.md") == note


def test_reopen_recurring_checkbox_requires_later_completions_reopened_first(client):
    client.write("notes/a.md", f"{DAILY_CHECKBOX}\n")
    first_row, second_row = [
        set_row_completion(client, client.list_open_rows(date=day)[0])[0]
        for day in ("today", "tomorrow")
    ]
    client.write("notes/a.md", "# Plants\n" + client.read("notes/a.md"))
    assert "Reopen the later occurrences first" in get_reopen_error(client, first_row)
    set_row_completion(client, second_row, done=False)
    set_row_completion(client, first_row, done=False)
    assert client.read("notes/a.md") == f"# Plants\n{DAILY_CHECKBOX}\n"


def test_complete_externally_completed_row_does_not_complete_its_duplicate(client):
    client.write("notes/a.md", "- [ ] Water 📅 2027-01-04\n" * 2)
    first_row, _ = client.list_open_rows()
    client.write("notes/a.md", client.read("notes/a.md").replace("[ ]", "[x]", 1))
    arguments = get_row_arguments(first_row)
    assert "completed or changed" in client.expect_error("tick_agenda_row", done=True, **arguments)


def test_reopen_checkbox_edited_after_completion_is_rejected(client):
    client.write("notes/a.md", "- [ ] Water 📅 2027-01-04\n")
    [completed_row] = set_row_completion(client, client.list_open_rows()[0])
    client.write("notes/a.md", client.read("notes/a.md").replace("Water", "Water well"))
    assert "changed since" in get_reopen_error(client, completed_row)


def test_reopen_restores_undated_task_and_after_done_task(client):
    client.call("create_task", description="Passport", priority="high")
    client.call("create_task", description="Haircut", due="yesterday", repeat="6 weeks after done")
    original_tasks = client.call("list_tasks")
    completed_rows = [set_row_completion(client, row)[0] for row in client.list_open_rows()]
    assert "2 done" in client.call("list_tasks")
    for row in completed_rows:
        set_row_completion(client, row, done=False)
    assert client.call("list_tasks") == original_tasks


def test_reopen_distinguishes_duplicate_checkboxes_by_preceding_lines(client):
    client.write("notes/a.md", "# Mia\n- [ ] Bag 📅 2027-01-04\n# Tom\n- [ ] Bag 📅 2027-01-04\n")
    _, second_row = [set_row_completion(client, client.list_open_rows()[0])[0] for _ in range(2)]
    client.write("notes/a.md", "One\nTwo\n" + client.read("notes/a.md"))
    set_row_completion(client, second_row, done=False)
    assert client.read("notes/a.md").endswith("# Tom\n- [ ] Bag 📅 2027-01-04\n")


def test_reopen_deleted_checkbox_already_restored_by_undo_is_rejected(client):
    client.write("notes/a.md", "- [ ] Water 🏁 delete 📅 2027-01-04\n")
    [completed_row] = set_row_completion(client, client.list_open_rows()[0])
    client.call("undo")
    assert "changed since" in get_reopen_error(client, completed_row)


def test_reopen_after_done_row_requires_later_completions_reopened_first(client):
    client.call("create_task", description="Water", repeat="2 days after done")
    first_row, second_row = [
        set_row_completion(client, client.list_open_rows(days=7)[0])[0] for _ in range(2)
    ]
    assert [first_row["state"], second_row["state"]] == ["done", "done"]
    assert "Reopen these occurrences first" in get_reopen_error(client, first_row)
    set_row_completion(client, second_row, done=False)
    set_row_completion(client, first_row, done=False)
    assert [row["date"] for row in client.list_open_rows(days=7)] == ["2027-01-04"]
    assert "0 done" in client.call("list_tasks")


def test_completed_row_retains_position_for_one_hour(client):
    for description, due in ("Tax", "2026-12-01"), ("Vet", "2026-12-01"), ("Passport", ""):
        client.call("create_task", description=description, due=due, priority="high")
    client.call("create_task", description="MOT", due="20 January", remind_days=30)
    client.write("notes/a.md", "- [ ] Zip 📅 2026-12-01\n- [ ] Bag 📅 2026-12-01\n")

    def list_positions():
        rows = client.get_view_data("get_agenda_view")["rows"]
        return [(row["group"], row["text"]) for row in rows]

    positions = list_positions()
    assert len(positions) == 6
    for row in client.list_open_rows():
        set_row_completion(client, row)
        assert list_positions() == positions
    client.set_clock("2027-01-04T10:01")
    assert list_positions() == []


def test_reopen_checkbox_after_restart_names_its_note(make_client):
    client = make_client()
    client.write("notes/a.md", "- [ ] Water 📅 2027-01-04\n")
    [completed_row] = set_row_completion(client, client.list_open_rows()[0])
    assert "Edit it in a.md" in get_reopen_error(make_client(), completed_row)
