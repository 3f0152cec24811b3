"""Searching while a large backlog of notes is indexed in the background."""

import pytest
from support import wait_until

import server

NOTE_COUNT = 200


@pytest.fixture
def vault_client(client, monkeypatch):
    """Return `client` with a vault that counts as large, of which a call indexes a few notes."""
    monkeypatch.setattr(server, "MAX_IMMEDIATE_BYTES", 10_000)
    monkeypatch.setattr(server, "BATCH_BYTES", 1_000)
    for note_index in range(NOTE_COUNT):
        client.write(f"notes/{note_index}.md", f"common words {note_index}")
    return client


@pytest.fixture
def paused_build(monkeypatch):
    monkeypatch.setattr(server.Index, "index_backlog", lambda _: None)


@pytest.mark.usefixtures("paused_build")
@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("The Boilers were common", {"query": "common boiler"}),
        ("We were happy", {"query": "happiness"}),
        ("I bought it", {"query": "what did I buy"}),
        ("ЧАЙНИК", {"query": "чайник"}),
        ("给植物浇水", {"query": "浇水时间"}),
        ("furnace", {"query": "boiler", "also": ["furnace"]}),
        ("#garden", {"query": "tag:garden"}),
        ("---\nstatus: active\n---\n", {"query": "status:active"}),
    ],
)
def test_first_search_finds_match_and_counts_uncovered_notes(vault_client, text, arguments):
    vault_client.write("notes/Target.md", text)
    response = vault_client.call("search_notes", **arguments)
    assert response.splitlines()[1].startswith("Target.md")
    indexed_count = len(vault_client.context.get_service(server.Index).notes)
    assert 0 < indexed_count < 20
    assert f"does not cover {NOTE_COUNT + 1 - indexed_count} of 201 notes" in response


def test_background_build_completes_and_indexes_edits(vault_client, make_client):
    vault_client.call("search_notes", query="common")
    (vault_client.notes / "7.md").unlink()
    vault_client.write("notes/8.md", "other")
    wait_until(lambda: "being indexed" not in vault_client.call("search_notes", query="common"))
    for client in vault_client, make_client():
        response = client.call("search_notes", query="common")
        assert response.startswith("198 notes found") and "being indexed" not in response
    vocabulary = vault_client.context.get_service(server.Index).vocabulary
    assert vocabulary.split().count("common") == 1


@pytest.mark.usefixtures("paused_build")
def test_partial_index_omits_tag_counts_and_qualifies_empty_results(vault_client):
    assert "Tags are omitted" in vault_client.call("list_notes")
    assert "does not cover 200 of 200" in vault_client.call("list_notes", tag="garden")
    assert "No notes match, of 0 in" in vault_client.call("search_notes", query="zzz")


@pytest.mark.usefixtures("paused_build")
def test_call_stops_indexing_at_timeout_but_omits_deleted_note(client, monkeypatch):
    client.write("notes/Old.md", "boiler")
    client.call("search_notes", query="boiler")
    (client.notes / "Old.md").rename(client.notes / "New.md")
    monkeypatch.setattr(server, "INDEX_TIMEOUT", 0)
    response = client.call("search_notes", query="boiler")
    assert "Old.md" not in response and "does not cover 1 of 1" in response


@pytest.mark.usefixtures("paused_build")
def test_shutdown_saves_partial_index_for_next_server(vault_client, make_client, monkeypatch):
    monkeypatch.setattr(server, "PRIORITY_FRACTION", 0.5)
    vault_client.call("search_notes", query="common")
    indexed_count = len(vault_client.context.get_service(server.Index).notes)
    server.shut_down_services(vault_client.context)
    next_client = make_client()
    next_client.call("search_notes", query="zzz")
    assert len(next_client.context.get_service(server.Index).notes) == indexed_count > 90


def test_unreadable_notes_do_not_make_results_partial(client, monkeypatch):
    client.write("notes/Large.md", "a" * (server.MAX_NOTE_BYTES + 1))
    client.write("notes/Wide.md", ("a" * 10_000).encode("utf-16"))
    assert "being indexed" not in client.call("search_notes", query="boiler")
    monkeypatch.setattr(server, "MAX_IMMEDIATE_BYTES", 10_000)
    client.write("notes/New.md", "text")
    response = client.call("search_notes", query="boiler")
    assert "Skipped: Large.md" in response and "being indexed" not in response
