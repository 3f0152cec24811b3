"""Seeded sequences of writes, undos, external edits and faults, checked against a model."""

import random
import re
import shutil
from dataclasses import dataclass
from itertools import count

import pytest
from faults import intercept_disk, make_crash_hook, make_disk_full_hook, simulate_restart
from samples import make_event, make_ics

from server import PrivateState

NOTE_NAMES = [f"n{index}" for index in range(5)]


def write_initial_files(client):
    client.write("tasks.json", '\ufeff[ {"id": 1, "description": "t1", "x": 1.0} ]\r\n')
    client.write("notes/n0.md", b"\xef\xbb\xbf[[n1]]\r\n\xff")
    client.write(
        "council.ics", make_ics(make_event("food", "2027-01-12"), make_event("glass", "2027-02-02"))
    )


def list_task_ids(client):
    return set(map(int, re.findall(r"#(\d+)", client.call("list_tasks"))))


def list_note_names(client):
    return set(re.findall(r"(n\d)\.md", client.call("list_notes")))


def choose_write_call(rng, task_ids, note_names, has_bins):
    """Return a random (tool name, arguments, should_succeed) for the current state."""
    task_id, note_name, new_name = rng.randint(1, 9), rng.choice(NOTE_NAMES), rng.choice(NOTE_NAMES)
    text = f"[[{rng.choice(NOTE_NAMES)}]] é"
    can_rename = note_name in note_names and new_name not in note_names - {note_name}
    repeat = rng.choice(["every monday", "every friday"])
    move_arguments = {"date": "today", "until": "in 5 weeks", "shift_days": task_id - 1}
    return rng.choice(
        [
            ("create_task", {"description": text}, True),
            ("update_task", {"taskId": task_id, "status": "deleted"}, task_id in task_ids),
            ("create_note", {"filename": note_name, "content": text}, note_name not in note_names),
            ("save_note", {"title": note_name, "content": text}, True),
            ("edit_note", {"filename": note_name, "append": text}, True),
            ("rename_note", {"filename": note_name, "new_name": new_name}, can_rename),
            ("delete_note", {"filename": note_name}, note_name in note_names),
            ("set_bin", {"bin_type": "food", "repeat": repeat}, True),
            ("move_collections", move_arguments, has_bins),
            ("import_calendar", {"path": "council.ics", "bins": ["glass", "food"]}, True),
        ]
    )


def predict_note_names(note_names, tool_name, arguments):
    """Return the expected `note_names` after `tool_name` succeeds with `arguments`."""
    match tool_name:
        case "create_note" | "save_note" | "edit_note":
            return note_names | {arguments.get("filename") or arguments["title"]}
        case "delete_note":
            return note_names - {arguments["filename"]}
        case "rename_note":
            return note_names - {arguments["filename"]} | {arguments["new_name"]}
    return note_names


@pytest.mark.parametrize("seed", range(3))
def test_single_server_undo_restores_initial_bytes_and_redo_restores_final_bytes(client, seed):
    rng = random.Random(seed)
    write_initial_files(client)
    task_ids, note_names, history = {1}, {"n0"}, []
    for _ in range(60):
        files_before = client.read_files()
        if history and rng.random() < 0.17:
            client.call("undo")
            files, task_ids, note_names = history.pop()
            assert client.read_files() == files
            continue
        tool_name, arguments, should_succeed = choose_write_call(
            rng, task_ids, note_names, "bin_days.json" in files_before
        )
        response = (
            client.call(tool_name, **arguments)
            if should_succeed
            else client.expect_error(tool_name, **arguments)
        )
        if client.read_files() != files_before:
            history.append((files_before, task_ids, note_names))
            note_names = predict_note_names(note_names, tool_name, arguments)
            if tool_name.endswith("_task"):
                task_ids = task_ids ^ {int(re.search(r"#(\d+)", response)[1])}
        assert (list_task_ids(client), list_note_names(client)) == (task_ids, note_names)
    snapshots = [*(files for files, _, _ in history), client.read_files()]
    for files in reversed(snapshots[:-1]):
        client.call("undo")
        assert client.read_files() == files
    assert client.call("undo") == "Nothing to undo."
    for files in snapshots[1:]:
        client.call("undo", redo=True)
        assert client.read_files() == files


@dataclass
class Change:
    """A committed write, or the undo of one."""

    number: int
    client: object
    files: dict  # {relative path: (bytes before, bytes after)}


def diff_files(files_before, files_after):
    versions_by_path = {
        path: (files_before.get(path), files_after.get(path)) for path in files_before | files_after
    }
    return {
        path: versions for path, versions in versions_by_path.items() if versions[0] != versions[1]
    }


class Model:
    """The expected undo and redo stacks of two servers that share one data directory.

    `reference_client` runs on a copy of the directory, and provides the result of a call without
    faults.
    """

    def __init__(self, make_client, seed):
        self.rng = random.Random(seed)
        self.clients, self.reference_client = [make_client(), make_client()], make_client("copy")
        self.primary_client = self.clients[0]
        self.undo_stack, self.redo_stack = [], []
        self.commit_markers = set()  # (client, is_undo) for commits since the last restart
        self.change_numbers = count(1)
        write_initial_files(self.primary_client)

    def restart_server(self, client):
        """Simulate a restart of `client`'s server, which clears its ownership of changes."""
        simulate_restart(client)
        self.commit_markers -= {(client, False), (client, True)}
        for change in self.undo_stack + self.redo_stack:
            if change.client is client:
                change.client = None

    def run_reference_call(self, tool_name, arguments):
        """Call `tool_name` on a copy without faults, and return (files, disk operation count)."""
        shutil.rmtree(self.reference_client.path, ignore_errors=True)
        shutil.copytree(self.primary_client.path, self.reference_client.path)
        simulate_restart(self.reference_client)
        reference_state = self.reference_client.context.get_service(PrivateState)
        state_copy = self.primary_client.state_directory.with_name(
            reference_state.prefix + self.primary_client.state_directory.name.partition("-")[2]
        )
        shutil.rmtree(state_copy, ignore_errors=True)
        if self.primary_client.state_directory.exists():
            shutil.copytree(self.primary_client.state_directory, state_copy)
        with intercept_disk(self.reference_client, partial_writes=True) as operations:
            self.reference_client.call(tool_name, **arguments)
        return self.reference_client.read_files(), len(operations)

    def call_with_random_fault(self, client, tool_name, arguments, reference_arguments):
        """Call `tool_name` with `arguments`, randomly injecting a crash or a full disk.

        Return the client that owns the change, or None if it was committed before a crash.
        `reference_arguments` are used for the reference call and for the retry after a crash.
        """
        make_fault_hook = self.rng.choice(
            [None, None, make_crash_hook, make_crash_hook, make_disk_full_hook]
        )
        if not make_fault_hook:
            client.call(tool_name, **arguments)
            return client
        files_before = client.read_files()
        expected_files, operation_count = self.run_reference_call(tool_name, reference_arguments)
        counter_path = client.path / ".last-task-id"  # a failed write may consume an id
        last_id = counter_path.read_bytes() if counter_path.exists() else b""
        if make_fault_hook is make_crash_hook and expected_files != files_before:
            with intercept_disk(
                client, make_crash_hook(self.rng.randrange(operation_count)), partial_writes=True
            ):
                client.get_result(tool_name, **arguments)
            self.restart_server(client)
            self.rng.choice(self.clients).call("get_bin_types")
            assert client.read_files() in (files_before, expected_files)
            if client.read_files() == expected_files:
                return None
            arguments = reference_arguments
        for sequence_number in count():
            counter_path.write_bytes(last_id)
            with intercept_disk(client, make_disk_full_hook(sequence_number), partial_writes=True):
                text, is_error = client.get_result(tool_name, **arguments)
            assert client.read_files() == (files_before if is_error else expected_files), text
            if not is_error:
                return client
            assert "No space" in text and "Nothing was changed" in text

    def apply_random_write(self, client):
        """Make a random write call through `client`, and push its change onto `undo_stack`."""
        files_before, note_names = client.read_files(), list_note_names(client)
        current_state = list_task_ids(client), note_names, "bin_days.json" in files_before
        tool_name, arguments, should_succeed = choose_write_call(self.rng, *current_state)
        if not should_succeed:
            client.expect_error(tool_name, **arguments)
            return
        writer = self.call_with_random_fault(client, tool_name, arguments, arguments)
        assert list_note_names(self.rng.choice(self.clients)) == predict_note_names(
            note_names, tool_name, arguments
        )
        if changed_files := diff_files(files_before, client.read_files()):
            self.undo_stack.append(Change(next(self.change_numbers), writer, changed_files))
            self.commit_markers.add((writer, False))

    def undo_or_redo(self, client, redo):
        """Undo a change through `client`, or redo one if `redo`, and verify the file contents."""
        source_stack, target_stack = (
            (self.redo_stack, self.undo_stack) if redo else (self.undo_stack, self.redo_stack)
        )
        arguments = {"redo": redo}
        if not source_stack:
            assert client.call("undo", **arguments).startswith("Nothing to")
            return
        candidates = source_stack
        if self.rng.random() < 0.3:
            candidates = [self.rng.choice(source_stack)]
            arguments["change"] = candidates[0].number
        elif (client, redo) in self.commit_markers:
            candidates = [change for change in source_stack if change.client is client]
        if not candidates:
            assert f"\n{source_stack[-1].number} " in client.expect_error("undo", **arguments)
            return
        change, files_before = candidates[-1], client.read_files()
        writer = client
        if change.files and all(
            files_before.get(path) == new_content for path, (_, new_content) in change.files.items()
        ):
            writer = self.call_with_random_fault(
                client, "undo", arguments, arguments | {"change": change.number}
            )
        elif client.get_result("undo", **arguments)[1]:
            assert client.read_files() == files_before
            return
        files_after = client.read_files()
        assert all(
            files_after.get(path) == old_content for path, (old_content, _) in change.files.items()
        )
        changed_files = diff_files(files_before, files_after)
        assert all(
            change.files[path] == (new_content, old_content)
            for path, (old_content, new_content) in changed_files.items()
        )
        source_stack.remove(change)
        target_stack.append(Change(change.number, writer, changed_files))
        self.undo_stack.sort(key=lambda entry: entry.number)
        self.commit_markers.add((writer, not redo))

    def edit_note_externally(self):
        path = self.primary_client.notes / f"{self.rng.choice(NOTE_NAMES)}.md"
        with open(path, "ab") as file:
            file.write(f"typed {self.rng.random()}\n".encode())

    def assert_preview_matches(self, client):
        undo_section, _, redo_section = client.call("undo", preview=True).partition("redo")
        for text, changes in (undo_section, self.undo_stack), (redo_section, self.redo_stack):
            listed_numbers = list(map(int, re.findall(r"(?m)^(\d+) ", text)))
            assert listed_numbers == [change.number for change in reversed(changes)][:20]


@pytest.mark.parametrize("seed", range(3))
def test_two_servers_with_external_edits_crashes_and_full_disk_lose_no_data(make_client, seed):
    model = Model(make_client, seed)
    for _ in range(45):
        client = model.rng.choice(model.clients)
        match model.rng.choices(["write", "undo", "redo", "editor"], [10, 5, 3, 2]):
            case ["write"]:
                model.apply_random_write(client)
            case ["editor"]:
                model.edit_note_externally()
            case [action]:
                model.undo_or_redo(client, redo=action == "redo")
        model.assert_preview_matches(model.rng.choice(model.clients))
