"""Search index refresh: every edit is detected, and deleted content is purged from disk."""

import random
import string
import time

import pytest
from faults import requires_posix
from support import ServerProcess, run_cli

import server

NANOSECONDS_PER_SECOND = 1_000_000_000
SENSITIVE_NOTE = "---\nsafe: zqcode\n---\nThe zqword is #zqtag, see [[zqlink]].\n- [ ] zqtask\n"


@pytest.fixture
def vault_client(client):
    """Return `client` with enough notes for the search index to be persisted."""
    for note_index in range(80):
        client.write(f"notes/{note_index}.md", f"plain words {note_index}")
    client.write("notes/Diary.md", SENSITIVE_NOTE)
    client.write("notes/zqname.md", "plain")
    return client


def find_state_files_containing(client, term, glob_pattern="*"):
    files = (path for path in client.state_directory.rglob(glob_pattern) if path.is_file())
    return [path.name for path in files if term.encode() in path.read_bytes()]


def delete_sensitive_content(client):
    client.write("notes/Diary.md", "Nothing to see")
    (client.notes / "zqname.md").unlink()


def assert_sensitive_terms_purged(client, glob_pattern="*"):
    for term in "zqcode", "zqword", "zqtag", "zqlink", "zqtask", "zqname":
        assert not find_state_files_containing(client, term, glob_pattern), term


@pytest.mark.parametrize(
    "shutdown_mode", ["end of input", pytest.param("terminated", marks=requires_posix)]
)
def test_server_shutdown_purges_deleted_terms_from_disk(vault_client, shutdown_mode):
    with ServerProcess(vault_client.path, **vault_client.environment) as server_process:
        server_process.call("search_notes", query="zqword")
        assert find_state_files_containing(vault_client, "zqword")
        delete_sensitive_content(vault_client)
        if shutdown_mode == "terminated":
            server_process.process.terminate()
        else:
            server_process.process.stdin.close()
        server_process.process.wait(30)
    assert_sensitive_terms_purged(vault_client)


def test_cli_search_purges_terms_deleted_since_last_run(vault_client):
    vault_client.call("search_notes", query="zqword")
    delete_sensitive_content(vault_client)
    assert (
        run_cli(
            vault_client.path, "search_notes", "query=plain", **vault_client.environment
        ).returncode
        == 0
    )
    assert_sensitive_terms_purged(vault_client)


@pytest.mark.parametrize(
    "command",
    [
        ("delete_note", "filename=Diary"),
        ("edit_note", "filename=Diary", "find=zqword", "replace="),
    ],
)
def test_cli_edit_or_delete_purges_removed_terms_from_index(vault_client, command):
    vault_client.call("search_notes", query="zqword")
    assert find_state_files_containing(vault_client, "zqword", "index*")
    assert run_cli(vault_client.path, *command, **vault_client.environment).returncode == 0
    assert not find_state_files_containing(vault_client, "zqword", "index*")


def test_terms_removed_by_tool_are_purged_from_index_on_shutdown(vault_client):
    vault_client.call("search_notes", query="zqword")
    vault_client.call("save_note", title="Diary", content="Nothing to see")
    vault_client.call("delete_note", filename="zqname")
    server.shut_down_services(vault_client.context)
    assert_sensitive_terms_purged(vault_client, "*index*")
    assert find_state_files_containing(vault_client, "plain", "index*")


def test_shutdown_without_prior_search_purges_deleted_terms(vault_client, make_client):
    vault_client.call("search_notes", query="zqword")
    delete_sensitive_content(vault_client)
    server.shut_down_services(make_client().context)
    assert_sensitive_terms_purged(vault_client)


def test_repeated_note_rewrites_do_not_grow_index(vault_client):
    rng, index_sizes = random.Random(1), []
    index = vault_client.context.get_service(server.Index)
    for _ in range(10):
        terms = ["".join(rng.choices(string.ascii_lowercase, k=15)) for _ in range(5000)]
        vault_client.write("notes/Large.md", " ".join(terms))
        assert "Large.md" in vault_client.call("search_notes", query=terms[0])
        index_sizes.append(len(index.database.serialize()) + len(index.vocabulary))
    assert max(index_sizes[5:]) < 1.3 * max(index_sizes[:3])


@pytest.mark.parametrize(
    ("mtime_ns", "ctime_ns", "now_ns"),
    [
        (
            100 * NANOSECONDS_PER_SECOND,
            100 * NANOSECONDS_PER_SECOND,
            101.9 * NANOSECONDS_PER_SECOND,
        ),
        (
            100.01 * NANOSECONDS_PER_SECOND,
            100.01 * NANOSECONDS_PER_SECOND,
            100.025 * NANOSECONDS_PER_SECOND,
        ),
        (
            5.5 * NANOSECONDS_PER_SECOND,
            100.01 * NANOSECONDS_PER_SECOND,
            100.025 * NANOSECONDS_PER_SECOND,
        ),
        (
            101 * NANOSECONDS_PER_SECOND,
            101 * NANOSECONDS_PER_SECOND,
            100.5 * NANOSECONDS_PER_SECOND,
        ),
    ],
    ids=["FAT", "coarse kernel clock", "mtime preserved by sync", "network share clock skew"],
)
def test_index_detects_edits_within_filesystem_timestamp_resolution(
    client, monkeypatch, mtime_ns, ctime_ns, now_ns
):
    monkeypatch.setattr(
        server, "get_file_signature", lambda stat_result: (int(mtime_ns), int(ctime_ns), 30)
    )
    monkeypatch.setattr(time, "time_ns", lambda: int(now_ns))
    for term in "apple", "lemon", "mango":
        client.write("notes/a.md", f"- [ ] {term} 📅 2027-01-04")
        client.write(f"notes/new {term[::-1]}.md", "x")
        assert "a.md" in client.call("search_notes", query=term)
        assert term in client.call("list_tasks")
        assert term[::-1] in client.call("list_notes")
