"""A manually edited JSON key is either parsed or reported in a notice."""

import pytest

TASK = {"id": 1, "description": "Vet", "due": "2027-01-04"}


def test_due_time_with_dot_separator_is_parsed(client):
    client.write("tasks.json", [TASK | {"dueTime": "18.30", "endTime": "19.00"}])
    assert client.call("list_tasks").endswith("due Mon 2027-01-04 18:30-19:00) today")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"duetime": "18:30"}, '"duetime" should probably be "dueTime"'),
        ({"remind_days": 3}, '"remind_days" should probably be "remindDays"'),
        ({"event": True}, '"event" should probably be "isEvent"'),
        ({"repeats": "weekly"}, '"repeats" should probably be "repeat"'),
        ({"Due Time": "18:30"}, '"Due Time" should probably be "dueTime"'),
        ({"remindDays": "3 days"}, '"remindDays" has the invalid value "3 days"'),
        ({"ifMissed": "always"}, '"ifMissed" has the invalid value "always"'),
        ({"dueTime": 18.3}, '"dueTime" has the invalid value "18.3"'),
        (
            {"repeat": "daily", "dates": {"2027-01-05": {"dueTime": "late"}}},
            '"dueTime" has the invalid value "late"',
        ),
    ],
)
@pytest.mark.parametrize("tool_name", ["list_tasks", "get_agenda"])
def test_ignored_task_key_is_reported_in_notice(client, tool_name, fields, expected):
    client.write("tasks.json", [TASK | fields])
    assert f"Ignored in tasks.json: #1 {expected}." in client.call(tool_name)


def test_unrelated_keys_and_false_values_cause_no_notice(client):
    fields = {"project": "Pets", "isEvent": "false", "remindDays": "0", "tags": [], "place": None}
    client.write("tasks.json", [TASK | fields])
    assert "Ignored" not in client.call("list_tasks")


def test_update_task_clears_notice_for_updated_field(client):
    client.write("tasks.json", [TASK | {"remindDays": "3 days", "duetime": "18:30"}])
    client.call("update_task", taskId=1, remind_days=3, due="today 18:30")
    assert "Ignored" not in client.call("list_tasks")


def test_ignored_bin_key_is_reported_in_notice(client):
    bin_definition = {"repeat": "every friday", "seasons": "March to November"}
    client.write("bin_days.json", {"binTypes": {"garden": bin_definition}})
    assert 'garden "seasons" should probably be "season"' in client.call("get_next_collection")
