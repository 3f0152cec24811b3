"""Conflicted copies of tasks.json and of notes, and the calendar that two computers write."""

import shutil

import pytest

import server

COPY_NAME = "tasks (Jo's conflicted copy 2027-01-11).json"


@pytest.fixture
def fork(make_client, tmp_path):
    """Return a function that copies the data directory, and returns a client an hour later."""

    def fork_client(client):
        shutil.copytree(client.path, tmp_path / "other")
        other_client = make_client("other", tmp_path / "other-state")
        other_client.now = client.now + 3_600
        client.now += 60
        return other_client

    return fork_client


def exchange_copies(client, other_client):
    """Give each client the other's tasks.json as a conflicted copy."""
    client.write(COPY_NAME, other_client.read("tasks.json"))
    other_client.write(COPY_NAME, client.read("tasks.json"))
    client.now = other_client.now


def list_task_lines(client):
    return sorted(line for line in client.call("list_tasks").splitlines() if line.startswith("#"))


@pytest.mark.parametrize(
    "suffix",
    [
        " (PC の競合コピー 2027-01-11).json",
        " (Копия с конфликтом на Jo 2027-01-11 (1)).json",
        " (conflicted copy 2027-01-11 101500).json",
        ".sync-conflict-20270111-101500-ABCDEFG.json",
        "_conflict-20270111-101500.json",
        " 2.json",
        " (1).json",
        "-DESKTOP-4F7K2.json",
        "-old-laptop-2.json",
        "-Jo’s MacBook Air.json",
        "-居間.json",
    ],
)
def test_copy_is_merged_in_memory_until_next_write_which_undo_reverts(client, fork, suffix):
    client.call("create_task", description="Shared")
    other_client = fork(client)
    client.call("create_task", description="Ours")
    other_client.call("create_task", description="Theirs")
    client.write(f"tasks{suffix}", other_client.read("tasks.json"))
    files_before = client.read_files()
    response = client.call("list_tasks")
    assert "#2 [ ] Ours" in response and "#3 Theirs (was #2)" in response
    assert client.read_files() == files_before
    assert client.call("complete_task", taskId=3).startswith("Completed #3 [x] Theirs")
    assert list(client.read_files()) == ["tasks.json"]
    assert client.read(f".trash/tasks{suffix}") == other_client.read("tasks.json")
    assert "conflicted" not in client.call("list_tasks")
    client.call("undo")
    assert client.read_files() == files_before
    assert client.call("create_task", description="Next").startswith("Added #4")


@pytest.mark.parametrize(
    ("name", "content", "expected_notice"),
    [
        (COPY_NAME, "[{", "is not valid JSON"),
        (COPY_NAME, {"a": 1}, "must contain a JSON array"),
        (COPY_NAME, [{"id": 5}], "description: is required"),
        ("tasks-work.json", [{"id": 1, "description": "Report"}], "has 1 other task"),
    ],
)
def test_invalid_or_unrelated_copy_is_reported_and_untouched(
    client, name, content, expected_notice
):
    client.call("create_task", description="Ours")
    copy_content = client.write(name, content).read_bytes()
    response = client.call("create_task", description="Next")
    assert name in response and expected_notice in response
    assert client.read_files()[name] == copy_content and len(client.read_json("tasks.json")) == 2


@pytest.mark.parametrize(
    "name",
    ["tasks-backup-2.json", "tasks-2027-01-03.json", "tasks (before cleanup 2027-01-03).json"],
)
def test_manual_backup_does_not_restore_deleted_task(client, name):
    for description in "Kept", "Deleted":
        client.call("create_task", description=description)
    client.write(name, client.read("tasks.json"))
    client.call("update_task", taskId=2, status="deleted")
    response = client.call("list_tasks")
    assert "Deleted" not in response and f"{name} is not read, and has 1 other task" in response


@pytest.mark.parametrize(
    ("task", "earlier_change", "later_change", "expected_lines", "expected_notice"),
    [
        (
            {},
            {"status": "done", "by": "Jo"},
            {"description": "Mow lawn"},
            ["#1 [x] Mow lawn (medium, done Mon 2027-01-04 by Jo)"],
            "#1 Mow lawn (has the completions",
        ),
        (
            {},
            {"details": "Front"},
            {"details": "Back"},
            ["#1 [ ] Mow (medium, details: Back)"],
            'the earlier edit had details "Front"',
        ),
        (
            {},
            {"priority": "low"},
            {"status": "deleted"},
            ["#1 [ ] Mow (low)"],
            "either new or deleted on the other computer: #1 Mow",
        ),
        (
            {"repeat": "weekly", "who": "Al, Bo"},
            {"status": "done"},
            {"status": "skipped"},
            [
                "#1 [ ] Mow (medium, due Mon 2027-01-11, every week, who: Bo then Al)",
                "#1 [x] Mow (medium, due Mon 2027-01-04, done Mon 2027-01-04 by Al)",
            ],
            "has the completions",
        ),
        (
            {"repeat": "weekly", "who": "Al, Bo"},
            {"status": "done"},
            {"priority": "low"},
            [
                "#1 [ ] Mow (low, due Mon 2027-01-11, every week, who: Bo then Al)",
                "#1 [x] Mow (low, due Mon 2027-01-04, done Mon 2027-01-04 by Al)",
            ],
            "has the completions",
        ),
        (
            {"repeat": "2 weeks after done", "who": "Al, Bo"},
            {"status": "done"},
            {"priority": "low"},
            [
                "#1 [ ] Mow (low, due Mon 2027-01-18, 2 weeks after done, who: Bo then Al)",
                "#1 [x] Mow (low, due Mon 2027-01-04, done Mon 2027-01-04 by Al)",
            ],
            "has the completions",
        ),
        (
            {"due": "today"},
            {"status": "done"},
            {"repeat": "weekly"},
            [
                "#1 [ ] Mow (medium, due Mon 2027-01-11, every week)",
                "#1 [x] Mow (medium, due Mon 2027-01-04, done Mon 2027-01-04)",
            ],
            "has the completions",
        ),
    ],
)
def test_concurrent_changes_give_same_result_whichever_file_is_the_copy(
    client, fork, task, earlier_change, later_change, expected_lines, expected_notice
):
    client.call("create_task", description="Mow", **task)
    other_client = fork(client)
    client.call("update_task", taskId=1, **earlier_change)
    other_client.call("update_task", taskId=1, **later_change)
    exchange_copies(client, other_client)
    for replica in client, other_client:
        assert expected_notice in replica.call("list_tasks")
        assert list_task_lines(replica) == expected_lines
        replica.call("create_task", description="Next")
    assert client.read("tasks.json") == other_client.read("tasks.json")
    assert list_task_lines(client)[:-1] == expected_lines


@pytest.mark.parametrize(
    ("repeat", "earlier_change", "later_change", "expected_text"),
    [
        (
            "daily at 8pm",
            {"repeat": "daily at 9pm", "who": "Kit"},
            {"status": "done"},
            'the earlier edit had dueTime "21:00", who',
        ),
        (
            "every friday",
            {"on": "friday", "due": "thursday"},
            {"on": "friday", "details": "Front"},
            "due Thu 2027-01-07, every Friday, details: Front",
        ),
        (
            "every friday",
            {"on": "friday", "due": "thursday"},
            {"on": "friday", "due": "saturday"},
            "the earlier edit had another change for 2027-01-08",
        ),
        (
            "6 weeks after done",
            {"status": "done"},
            {"repeat": "2 weeks after done", "who": "Kit"},
            "due Mon 2027-01-18, 2 weeks after done, who: Kit",
        ),
    ],
)
def test_concurrent_edit_of_series_is_applied_or_reported(
    client, fork, repeat, earlier_change, later_change, expected_text
):
    client.call("create_task", description="Mow", repeat=repeat)
    other_client = fork(client)
    client.call("update_task", taskId=1, **earlier_change)
    other_client.call("update_task", taskId=1, **later_change)
    exchange_copies(client, other_client)
    assert expected_text in client.call("list_tasks")


def test_tasks_created_in_one_second_or_without_created_are_paired_correctly(client, fork):
    created = {"created": "2026-12-01T09:00:00+00:00"}
    tasks = [{"id": 1, "description": "A"} | created, {"id": 2, "description": "B"} | created]
    client.write("tasks.json", [*tasks, {"id": 3, "description": "C"}])
    other_client = fork(client)
    client.call("update_task", taskId=1, description="A2")
    other_client.call("update_task", taskIds=[2, 3], priority="low")
    exchange_copies(client, other_client)
    assert list_task_lines(client) == ["#1 [ ] A2 (medium)", "#2 [ ] B (low)", "#3 [ ] C (low)"]


def test_edit_after_sync_takes_precedence_despite_clock_skew(client, fork):
    client.call("create_task", description="Mow")
    client.call("update_task", taskId=1, priority="high")
    other_client = fork(client).set_clock("2027-01-04T08:00")
    other_client.call("update_task", taskId=1, priority="low")
    exchange_copies(client, other_client)
    assert list_task_lines(client) == ["#1 [ ] Mow (low)"]


def test_user_defined_modified_value_is_preserved(client):
    client.write("tasks.json", [{"id": 1, "description": "Mow", "modified": "by Jo"}])
    assert "modified" not in client.call("complete_task", taskId=1)
    assert client.read_json("tasks.json")[0]["modified"] == "by Jo"


def test_two_computers_write_identical_calendar_at_different_times(client, fork):
    client.call("set_bin", bin_type="food", repeat="every friday")
    for index in range(6):
        client.call("create_task", description=f"Overdue {index}", due="today")
    client.call("create_task", description="Hoover", repeat="weekly")
    client.write("notes/Car.md", "- [ ] MOT 📅 2027-01-05\n")
    client.call("export_calendar")
    other_client = fork(client)

    def update_calendar(replica, timestamp):
        replica.set_clock(timestamp).context.get_service(server.PhoneCalendar).schedule_update()
        server.shut_down_services(replica.context)
        return replica.read("household.ics")

    calendars = [update_calendar(client, f"2027-01-{day:02}T08:00") for day in range(5, 13)]
    assert len(set(calendars)) == len(calendars)
    assert update_calendar(other_client, "2027-01-12T21:30") == calendars[-1]


@pytest.mark.parametrize(
    "copy_name",
    [
        "Shop (Jo's conflicted copy 2027-01-11)",
        "Shop (PC の競合コピー 2027-01-11)",
        "Shop 2",
        "Shop-PC",
    ],
)
def test_conflicted_note_is_named_and_its_checkboxes_count_once(client, copy_name):
    shared_text = "# Shop\n- [ ] Milk\n- [ ] Tea\n- [ ] Tax 📅 2027-01-04\n"
    client.write("notes/Shop.md", shared_text)
    client.write(f"notes/{copy_name}.md", f"{shared_text}- [ ] Vet 📅 2027-01-04\n")
    assert f"{copy_name}.md looks like" in client.call("read_note", filename="Shop")
    assert f"{copy_name}.md looks like" in client.call("edit_note", filename="Shop", append="a")
    assert "4 open" in client.call("list_tasks", in_notes="/")
    client.call("complete_task", match="tax")
    assert [row["text"] for row in client.list_open_rows()] == ["Vet"]


def test_different_note_with_similar_name_is_not_conflicted_copy(client):
    client.write("notes/Team.md", "# Plan\n- [ ] Meet\n- [ ] Hire\n")
    client.write("notes/Team-Done.md", "# Plan\n- [x] Meet\n- [x] Hire\n")
    for name in "Team 2", "Team (conflict resolution)", "Team conflict":
        client.write(f"notes/{name}.md", "# Plan\n- [ ] Meet\n- [ ] Book\n- [ ] Pay\n")
    response = client.call("read_note", filename="Team") + client.call("list_tasks", in_notes="/")
    assert "looks like" not in response and "11 open" in response
