"""A data directory replicated between two computers by a last-writer-wins sync client."""

import os
import random
import re
import shutil
import socket
import stat
import time

import pytest
from faults import intercept_disk, make_crash_hook, requires_posix, simulate_restart
from support import ROOT, run_cli

import server


class MockSyncClient:
    """Synchronizes two directories by mtime. A conflict's older version is saved as a copy."""

    def __init__(self, *directories):
        self.directories = directories
        self.synced_versions = {}  # {relative path: (mtime_ns, bytes)} at the last sync

    def scan_directory(self, directory):
        files = (path for path in directory.rglob("*") if path.is_file())
        return {
            path.relative_to(directory): (path.stat().st_mtime_ns, path.read_bytes())
            for path in files
        }

    def __call__(self):
        """Propagate every creation, modification and deletion since the last sync."""
        snapshots = [self.scan_directory(directory) for directory in self.directories]
        for relative_path in {*snapshot for snapshot in snapshots}:
            versions = [snapshot.get(relative_path) for snapshot in snapshots]
            changed_versions = [
                version
                for version in versions
                if version != self.synced_versions.get(relative_path)
            ]
            if changed_versions == [None] or (
                None in versions
                and max(filter(None, versions)) == self.synced_versions.get(relative_path)
            ):
                self.remove_file(relative_path)
                continue
            newest_version = max(filter(None, versions))
            if (
                len(changed_versions) > 1
                and None not in changed_versions
                and min(changed_versions)[1] != newest_version[1]
            ):
                copy_stem = f"{relative_path.stem}.sync-conflict-{newest_version[0]}"
                self.write_version(relative_path.with_stem(copy_stem), min(changed_versions))
            self.write_version(relative_path, newest_version)

    def write_version(self, relative_path, version):
        mtime_ns, content = self.synced_versions[relative_path] = version
        for path in (directory / relative_path for directory in self.directories):
            if not path.exists() or (path.stat().st_mtime_ns, path.read_bytes()) != version:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                os.utime(path, ns=(mtime_ns, mtime_ns))

    def remove_file(self, relative_path):
        del self.synced_versions[relative_path]
        for directory in self.directories:
            (directory / relative_path).unlink(missing_ok=True)


@pytest.fixture
def replicas(make_client, tmp_path):
    """Return (laptop client, desktop client, sync client).

    The laptop's notes directory is private: it is outside the synchronized data directory.
    """
    (tmp_path / "vault").mkdir()
    laptop = make_client("laptop", tmp_path / "private-laptop", notes_directory=tmp_path / "vault")
    desktop = make_client("desk", tmp_path / "private-desk")
    return laptop, desktop, MockSyncClient(laptop.path, desktop.path)


def read_all_bytes(*directories):
    paths = (path for directory in directories for path in directory.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in paths)


def test_undone_deletion_remains_undone_after_sync(replicas):
    laptop, desktop, sync_replicas = replicas
    laptop.call("create_task", description="Mow")
    for tool_name, arguments in ("update_task", {"taskId": 1, "status": "deleted"}), ("undo", {}):
        time.sleep(0.02)  # mtime resolution is coarse
        laptop.call(tool_name, **arguments)
        sync_replicas()
    assert "Mow" in desktop.call("list_tasks")


def test_undo_after_sync_reverts_only_local_change(replicas):
    laptop, desktop, sync_replicas = replicas
    laptop.call("create_task", description="Mow")
    desktop.call("set_bin", bin_type="food")
    sync_replicas()
    simulate_restart(laptop)
    assert "Mow" in laptop.call("undo") and "food" in desktop.call("undo")


def test_export_on_other_computer_does_not_disclose_private_notes(replicas):
    laptop, desktop, sync_replicas = replicas
    laptop.write(laptop.notes / "Diary.md", "- [ ] zqsecret 📅 2027-01-09\n")
    desktop.call("export_calendar")
    sync_replicas()
    laptop.call("create_task", description="Mow", due="friday")
    server.shut_down_services(laptop.context)
    assert "Mow" in laptop.read("household.ics") and b"zqsecret" not in read_all_bytes(laptop.path)
    assert "Anyone with access to the data directory" in laptop.call("export_calendar")


def test_calendar_deletion_revokes_export_of_private_notes(replicas):
    laptop, desktop, sync_replicas = replicas
    laptop.write(laptop.notes / "Diary.md", "- [ ] zqsecret 📅 2027-01-09\n")
    laptop.context.get_service(server.PhoneCalendar).update_file(laptop.context)  # like --http
    laptop.call("export_calendar")
    (laptop.path / "household.ics").unlink()
    desktop.call("export_calendar")
    sync_replicas()
    laptop.call("create_task", description="Mow", due="friday")
    server.shut_down_services(laptop.context)
    assert "Mow" in laptop.read("household.ics") and b"zqsecret" not in read_all_bytes(laptop.path)


def test_calendar_refresh_without_feed_url_preserves_exported_collections(
    make_client, service, tmp_path
):
    service.routes["/bins.csv"] = b"Date,Bin\n2027-01-28,Cans\n2027-01-29,Cans & Food\n"
    make_client(feed_url=f"{service.url}/bins.csv").call("export_calendar")
    other_client = make_client(state=tmp_path / "private-other")
    for current_date, has_bins in ("2027-01-05", True), ("2027-01-20", False):
        other_client.set_clock(current_date).call("create_task", description="Mow")
        server.shut_down_services(other_client.context)
        calendar = other_client.read("household.ics")
        assert ("Bins: Cans" in calendar, "Bins? Cans & Food" in calendar) == (has_bins, has_bins)


def choose_write_call(rng, client, token):
    """Return (token, tool name, arguments) for a random call that stores `token`.

    A token written to the private notes directory is prefixed with "secret".
    """
    if client.notes.parent != client.path and rng.random() < 0.5:
        token = f"secret{token}"
    elif client.notes.parent != client.path or rng.random() < 0.5:
        return token, "create_task", {"description": token}
    if rng.random() < 0.3:
        return token, "save_note", {"title": "List", "content": token}
    return token, "edit_note", {"filename": "daily", "append": token}


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_undos_crashes_and_syncs_cause_no_data_loss_or_disclosure(replicas, seed):
    *clients, sync_replicas = replicas
    rng = random.Random(seed)
    acknowledged_tokens = set()
    for index in range(120):
        client, random_value = rng.choice(clients), rng.random()
        token, tool_name, arguments = choose_write_call(rng, client, f"zq{index}q")
        local_directories = client.path, client.notes
        if random_value < 0.5:
            text, is_error = client.get_result(tool_name, **arguments)
            assert (token.encode() in read_all_bytes(*local_directories)) != is_error, text
            acknowledged_tokens |= set() if is_error else {token}
        elif random_value < 0.65:
            content_before = read_all_bytes(*local_directories)
            text, is_error = client.get_result("undo")
            if is_error or "Nothing" in text:
                assert read_all_bytes(*local_directories) == content_before, text
            elif "already as before" not in text:
                # An undo removes only the token that the reverted change added.
                content_after = read_all_bytes(*local_directories)
                removed_tokens = {
                    stored_token
                    for stored_token in acknowledged_tokens
                    if stored_token.encode() in content_before
                }
                removed_tokens = {
                    stored_token
                    for stored_token in removed_tokens
                    if stored_token.encode() not in content_after
                }
                assert len(removed_tokens) <= 1, text
                acknowledged_tokens -= removed_tokens
        elif random_value < 0.8:
            with intercept_disk(client, make_crash_hook(rng.randrange(16)), partial_writes=True):
                client.get_result(tool_name, **arguments)
            simulate_restart(client)
            text, _ = client.get_result("search_notes", query="anything")
            stored_content = read_all_bytes(client.notes) + client.read_files().get(
                "tasks.json", b""
            )
            assert "was reverted" not in text or token.encode() not in stored_content, text
            assert "fully applied" not in text or token.encode() in stored_content, text
        else:
            sync_replicas()
        all_content = read_all_bytes(*(replica.path for replica in clients), clients[0].notes)
        assert {
            token for token in acknowledged_tokens if token.encode() not in all_content
        } == set()
        assert b"secret" not in read_all_bytes(*(replica.path for replica in clients))
    assert len(acknowledged_tokens) > 20


def list_tokens_and_completions(client):
    """Return the task tokens that `client` lists, and each completion as (token, due date)."""
    response = client.call("list_tasks", limit=500)
    assert "offset=" not in response and "not merged" not in response
    rows = re.findall(r"(?m)^#(\d+) \[(.)\] (zq\d+q)(.*)", response)
    tokens = {token for _, _, token, _ in rows}
    id_pairs = {(task_id, token) for task_id, _, token, _ in rows}
    assert len(id_pairs) == len(dict(id_pairs)) == len(tokens)
    # Both computers may complete one occurrence, so a completion is identified by its due date.
    completions = {
        (token, "".join(re.findall(r"due \w+ ([\d-]+)", details)))
        for _, symbol, token, details in rows
        if symbol == "x"
    }
    return tokens | completions


def choose_task_call(rng, facts, new_token):
    """Return (tool name, arguments) for a random write, given the current `facts`."""
    tokens = sorted(fact for fact in facts if isinstance(fact, str))
    if not tokens or rng.random() < 0.25:
        repeat = rng.choice(["", "", "daily", "weekly", "3 days after done"])
        return "create_task", {"description": new_token, "repeat": repeat, "who": ["Al", "Bo"]}
    match = {"match": rng.choice(tokens)}
    calls = [
        ("complete_task", match),
        ("update_task", match | {"details": f"edit{rng.randrange(100)}"}),
        ("update_task", match | {"status": "deleted"}),
        ("undo", {}),
    ]
    return rng.choices(calls, weights=[5, 3, 1, 1])[0]


@pytest.mark.parametrize("seed", range(6))
def test_random_task_changes_persist_after_conflicts_and_converge(replicas, seed):
    *clients, sync_replicas = replicas
    rng = random.Random(seed)
    # A deletion or an undo may remove a fact, although a merge may also restore it.
    required_facts = set()
    conflict_count = 0
    for index in range(150):
        for replica in clients:
            replica.now += 3_600
        client = rng.choice(clients)
        if rng.random() < 0.15:
            sync_replicas()
            conflict_count += any(client.path.glob("tasks.sync-conflict*"))
            first_facts, second_facts = map(list_tokens_and_completions, clients)
            assert first_facts == second_facts >= required_facts
            continue
        facts_before = list_tokens_and_completions(client)
        tool_name, arguments = choose_task_call(rng, facts_before, f"zq{index}q")
        is_killed = rng.random() < 0.15
        hook = make_crash_hook(rng.randrange(30)) if is_killed else lambda _: None
        with intercept_disk(client, hook, partial_writes=True):
            client.get_result(tool_name, **arguments)
        if is_killed:
            simulate_restart(client)
        facts_after = list_tokens_and_completions(client)
        removed_facts = facts_before - facts_after
        assert not removed_facts or tool_name == "undo" or "status" in arguments
        required_facts = (required_facts | (facts_after - facts_before)) - removed_facts
    sync_replicas()
    clients[0].call("create_task", description="zq999q")
    sync_replicas()
    assert clients[0].read_files() == clients[1].read_files()
    assert list(clients[0].read_files()) == ["tasks.json"]
    assert list_tokens_and_completions(clients[1]) >= required_facts
    assert conflict_count > 3 and len(required_facts) > 20


@pytest.mark.parametrize(
    ("file_name", "write_call", "read_tool_name", "empty_json"),
    [
        ("tasks.json", ("create_task", {"description": "a"}), "list_tasks", "[]"),
        ("bin_days.json", ("set_bin", {"bin_type": "a"}), "get_bin_types", "{}"),
        ("location.json", ("set_location", {"city": "Leeds"}), "weather", "{}"),
    ],
)
def test_previously_existing_file_that_is_missing_causes_error(
    make_client, file_name, write_call, read_tool_name, empty_json
):
    tool_name, arguments = write_call
    client = make_client()
    client.call(tool_name, **arguments)
    conflicted_copy = (client.path / file_name).rename(client.path / f"{file_name}.conflict1")
    assert f"{conflicted_copy.name} may be its conflicted copy" in make_client().expect_error(
        read_tool_name
    )
    conflicted_copy.unlink()
    assert (
        make_client().expect_error(tool_name, **arguments).endswith(f"that contains {empty_json}")
    )
    client.write(file_name, empty_json)
    client.call(tool_name, **arguments)


def test_file_removed_by_undo_is_not_reported_as_missing(client):
    client.call("create_task", description="Mow")
    client.call("undo")
    assert client.call("list_tasks") == "Tasks: none."
    client.call("undo", redo=True)
    (client.path / "tasks.json").unlink()
    assert "is missing" in client.expect_error("list_tasks")


def test_copied_or_recreated_data_directory_has_no_undo_history(make_client, tmp_path):
    make_client().call("create_task", description="Mow")
    shutil.copytree(tmp_path / "home", tmp_path / "copy")
    assert make_client("copy").call("undo") == "Nothing to undo."
    (tmp_path / "home").rename(tmp_path / "away")
    assert "is missing" in make_client().expect_error("list_tasks")
    (tmp_path / "home").mkdir()
    assert make_client().call("undo") == "Nothing to undo."
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "away").rename(tmp_path / "home")
    assert "Mow" in make_client().call("undo")


def test_undo_history_location_ignores_platform_state_variables(tmp_path):
    data_variables = {"HOUSEHOLD_HOME": str(tmp_path / "home")}
    platform_variables = dict.fromkeys(
        ("XDG_STATE_HOME", "LOCALAPPDATA"), str(tmp_path / "elsewhere")
    )
    run_cli(tmp_path, "create_task", "description=Mow", **data_variables, **platform_variables)
    assert "Mow" in run_cli(tmp_path, "undo", **data_variables).stdout
    run_cli(
        tmp_path,
        "create_task",
        "description=Mow",
        **data_variables,
        HOUSEHOLD_STATE=str(tmp_path / "own"),
    )
    assert b"Mow" in read_all_bytes(tmp_path / "own")


@pytest.mark.parametrize(
    ("hostname", "is_originating_host"),
    [("kitchen", True), ("Kitchen-2.local", True), ("laptop", False)],
)
def test_legacy_history_migrates_only_on_originating_host(
    make_client, tmp_path, monkeypatch, hostname, is_originating_host
):
    monkeypatch.setattr(socket, "gethostname", lambda: hostname)
    shutil.copytree(ROOT / "tests/storage/format2", tmp_path / "home")
    client = make_client()
    client.write(".state/index-0", "words")
    assert ("Nothing to undo" not in client.call("undo", preview=True)) == is_originating_host
    assert (read_all_bytes(client.path / ".state") == b"") == is_originating_host
    assert not (client.path / ".state/index-0").exists()


@requires_posix
def test_trash_copy_preserves_note_permissions(client):
    client.write("notes/a.md", "secret").chmod(0o600)
    client.call("save_note", title="a", content="new")
    assert stat.S_IMODE((client.notes / ".trash/a.md").stat().st_mode) == 0o600


def test_edit_note_writes_through_single_locked_file_handle(client):
    client.write("notes/a.md", "x\n")
    with intercept_disk(client) as operations:
        client.call("edit_note", filename="a", append="y")
    assert [operation.kind for operation in operations if operation.path.name == "a.md"].count(
        "open"
    ) == 1


def test_unsupported_sqlite_version_is_reported_and_fails_only_search(client, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 37, 2))
    client.write("notes/a.md", "x")
    assert "need SQLite 3.43" in client.expect_error("search_notes", query="x")
    assert "a.md" in client.call("list_notes")
