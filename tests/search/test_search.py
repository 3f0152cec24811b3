import os
import re
import shutil

import pytest

NOTES = {
    "Boiler": "Bought in 2019.\n\n"
    + "The flue is on the north wall. " * 60
    + "\nHeatwell serviced it in March.\n",
    "meetings": "# Meeting Notes",
    "zh": "即适者生存的道理",
    "ja": "明日はゴミを出します",
    "ko": "어제 보일러를 수리했다",
    "th": "วันนี้อากาศดีมาก",
    "Method": "My zettelkasten at the Café Ørsted",
    "Code": 'I write C++ AND a"b, 2 * 3',
    "Letters": "Plan C is the green door, not the hall paint",
    "Decorating": "Paint: hall is green, but a door is white. #home",
}


def search_note_names(client, query, **arguments):
    return re.findall(
        r"^(.*?)\.md:", client.call("search_notes", query=query, **arguments), re.MULTILINE
    )


@pytest.fixture
def vault_client(client):
    for note_name, content in NOTES.items():
        client.write(f"notes/{note_name}.md", content)
    return client


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("who serviced the boiler?", ["Boiler"]),
        ("servicing", ["Boiler"]),
        ("what did I buy", ["Boiler"]),
        ("meetings", ["meetings"]),
        ("生存", ["zh"]),
        ("生存是什么道理", ["zh"]),
        ("ゴミ", ["ja"]),
        ("보일러가", ["ko"]),
        ("อากาศ", ["th"]),
        ("kasten", ["Method"]),
        ("CAFE orsted", ["Method"]),
        ("C++", ["Code"]),
        ("AND", ["Code"]),
        ('a"b', ["Code"]),
        ("*", ["Code"]),
        ('"green door"', ["Letters"]),
        ('"door green" paint', []),
        ("NEAR(xx yy) OR ^zz -", []),
    ],
)
def test_search_matches_stemmed_multilingual_and_literal_queries(vault_client, query, expected):
    assert search_note_names(vault_client, query) == expected


def test_search_snippet_contains_matching_sentence(vault_client):
    assert "Heatwell serviced it in March." in vault_client.call(
        "search_notes", query="who serviced the boiler"
    )


def test_search_ranks_name_then_whole_word_then_substring_matches(client):
    for note_name, content in (
        ("Garage", "the paint is on the shelf"),
        ("Paint", "on the shelf"),
        ("Hobby", "repainted"),
    ):
        client.write(f"notes/{note_name}.md", content)
    assert search_note_names(client, "paint") == ["Paint", "Garage", "Hobby"]


def test_search_filters_by_directory_and_tag(vault_client):
    vault_client.write("notes/Shed/Tins.md", "paint")
    assert (
        search_note_names(vault_client, "paint", tag="home"),
        search_note_names(vault_client, "paint", folder="shed"),
    ) == (
        ["Decorating"],
        ["Shed/Tins"],
    )


def test_search_with_thousands_of_matches_limits_response_and_reports_total(client):
    for note_index in range(5000):
        client.write(
            f"notes/{note_index}.md",
            "common 共通の言葉がここにあります。" * (100 if note_index < 9 else 1),
        )
    response = client.call("search_notes", query="common")
    assert response.startswith("5,000 notes found") and len(response.encode()) < 4000
    assert len(search_note_names(client, "common", limit=50)) == 50


def test_search_reflects_external_file_changes_immediately(vault_client):
    path = vault_client.notes / "New.md"
    for revision in range(100, 130):
        vault_client.write("notes/New.md", f"word{revision}")
        # Size and mtime are unchanged, as they can be after a sync client's write.
        os.utime(path, (1e9, 1e9))
        assert (
            search_note_names(vault_client, f"word{revision}"),
            search_note_names(vault_client, f"word{revision - 1}"),
        ) == (["New"], [])
    path.rename(path := vault_client.notes / "Moved.md")
    assert search_note_names(vault_client, "word129") == ["Moved"]
    path.unlink()
    assert search_note_names(vault_client, "word129") == []


def test_search_reports_skipped_notes_and_returns_other_matches(vault_client):
    vault_client.write("notes/Huge.md", b"kasten " * 800_000)
    vault_client.write("notes/Wide.md", "kasten".encode("utf-16"))
    vault_client.write("notes/Latin.md", b"caf\xe9 kasten")
    response = vault_client.call("search_notes", query="kasten")
    assert response.startswith("2 notes found") and re.search(
        r"Skipped: Huge.md .*5 MB.*Wide.md .*UTF-16", response
    )
    assert "not UTF-8" in vault_client.call("read_note", filename="Latin")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_search_skips_and_reports_named_pipe(vault_client):
    os.mkfifo(vault_client.notes / "Pipe.md")
    response = vault_client.call("search_notes", query="kasten")
    assert response.startswith("1 note found") and "Skipped: Pipe.md" in response


@pytest.mark.parametrize(
    "corruption", ["none", "modified", "truncated", "empty", "deleted", "other vault"]
)
def test_search_results_are_correct_with_stale_or_corrupt_saved_index(make_client, corruption):
    client = make_client()
    for note_index in range(80):
        client.write(f"notes/{note_index}.md", f"mine{note_index}x")
        client.write(f"other/{note_index}.md", f"theirs{note_index}x")
    assert search_note_names(client, "mine7x") == ["7"]
    [index_path] = client.state_directory.glob("index-*")
    assert search_note_names(make_client(notes_directory=client.path / "other"), "mine7x") == []
    [other_index_path] = set(client.state_directory.glob("index-*")) - {index_path}
    index_bytes = index_path.read_bytes()
    corrupted_bytes = {
        "modified": index_bytes.replace(b'"7.md"', b'"8.md"'),
        "truncated": index_bytes[:-5000],
        "empty": b"",
        "other vault": other_index_path.read_bytes(),
    }
    index_path.write_bytes(corrupted_bytes.get(corruption, index_bytes))
    if corruption == "deleted":
        shutil.rmtree(client.state_directory)
    client.write("notes/9.md", "changed")
    for search_client in make_client(), client:
        assert [
            search_note_names(search_client, term)
            for term in ("mine7x", "mine9x", "changed", "theirs7x")
        ] == [
            ["7"],
            [],
            ["9"],
            [],
        ]


@pytest.mark.parametrize(
    ("note_term", "query"),
    [("Wi-Fi", "wifi"), ("wifi", "Wi-Fi"), ("e-mail", "email"), ("£1,200", "1200")],
)
def test_search_ignores_hyphens_and_thousands_separators(client, note_term, query):
    client.write("notes/a.md", f"about {note_term} here")
    assert search_note_names(client, query) == ["a"]


@pytest.mark.parametrize("limit", [5, 50])
def test_snippet_contains_match_at_any_offset_in_note_without_spaces(client, limit):
    for match_offset in [*range(100, 200, 3), 7998, 16001]:
        client.write("notes/a.md", "的" * match_offset + "适者生存" + "的" * 25_000)
        assert "适者生存" in client.call("search_notes", query="适者生存", limit=limit)


@pytest.mark.parametrize(
    ("arguments", "expected_paths"),
    [
        ({"query": "boiler warranty"}, "Home/boiler-warranty.pdf, Boiler_2026.JPG"),
        ({"query": "where are the warranties?"}, "Home/boiler-warranty.pdf"),
        ({"query": "guarantee", "also": ["warranty"]}, "Home/boiler-warranty.pdf"),
        ({"query": "file:jpg"}, "Boiler_2026.JPG"),
        ({"query": "boiler", "folder": "Home"}, "Home/boiler-warranty.pdf"),
        ({"query": "boiler tag:home"}, ""),
        ({"query": "tenancy"}, "TenancyAgreement2026.docx"),
        ({"query": "home"}, ""),
    ],
)
def test_search_matches_attachments_by_file_name(client, arguments, expected_paths):
    for path in (
        "Home/boiler-warranty.pdf",
        "Boiler_2026.JPG",
        "TenancyAgreement2026.docx",
        ".trash/boiler.pdf",
    ):
        client.write(f"notes/{path}", b"\0")
    response = client.call("search_notes", **arguments)
    assert response.partition("Attachments, matched only by name: ")[2] == expected_paths
