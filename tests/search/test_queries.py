"""Obsidian query syntax, typo correction, and exclusion of notes from search results."""

import os
import re
import time

import pytest

NOTES = {
    "Food/Curry": "---\nstatus: active\nrating: 5\nmade: 2026-12-01\n---\nChicken, rice #meal/hot",
    "Food/Soup": "---\nstatus: inactive\nrating: 3\nserves with:\n---\nChicken, leek #meal",
    "Food/Salad": '---\nstatus: [on hold, cold]\nrating: 10\nby: "[[Sam Smith]]"\n---\nLeek #mealy',
    "Home/Boiler": "---\naliases: [Combi]\n---\n- [ ] call the plumber\n- [x] bleed the radiators",
    "Home/Jobs list": "See [[Boiler|it]].\n- [x] call the roofer\n\nThe plumber is away at 10:30.",
    "Diary": "[heat](Home/Boiler.md) `[[Curry]]` <!-- [[Soup]] --> %% [[Salad]] %% the boiler",
}


@pytest.fixture
def vault_client(client):
    for note_name, content in NOTES.items():
        client.write(f"notes/{note_name}.md", content)
    return client


def search_joined_names(client, query, **arguments):
    """Return the first word of each note name matching `query`, sorted and space-separated."""
    response = client.call("search_notes", query=query, limit=20, **arguments)
    return " ".join(sorted(re.findall(r"(?m)^(?:[\w ]+/)*(\w+)[\w ]*\.md", response)))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("chicken -rice", "Soup"),
        ("-chicken path:Food", "Salad"),
        ('chicken -"chicken leek"', "Curry"),
        ("leek -#meal", "Salad"),
        ("leek -tag:#meal", "Salad"),
        ("rice OR roofer", "Curry Jobs"),
        ("chicken rice OR roofer", "Curry Jobs"),
        ("chicken (rice OR roofer)", "Curry"),
        ("path:food -(rice OR chicken)", "Salad"),
        ("tag:meal", "Curry Soup"),
        ("tag:#Meal/hot", "Curry"),
        ("tag: meal", "Curry Soup"),
        ("tag:meal leek", "Soup"),
        ("tag:(mealy OR meal/hot)", "Curry Salad"),
        ("path:home/ plumber", "Boiler Jobs"),
        ('file:"jobs list"', "Jobs"),
        ("file:food", ""),
        ("file:boiler.md", "Boiler"),
        ("task-todo:call", "Boiler"),
        ("task-todo:", "Boiler"),
        ('task-todo:""', "Boiler"),
        ("task-todo: roofer", ""),
        ("task-done:call", "Jobs"),
        ("task:plumber", "Boiler"),
        ("task:(call radiators)", ""),
        ("[status]", "Curry Salad Soup"),
        ("[status:active]", "Curry"),
        ("[Status: Active]", "Curry"),
        ("status: active", "Curry"),
        ("status:active", "Curry"),
        ('status: "on hold"', "Salad"),
        ("[status:active OR cold]", "Curry Salad"),
        ("[status] -[status:active]", "Salad Soup"),
        ("[status:-active]", "Salad Soup"),
        ("[serves with:null]", "Soup"),
        ("[rating:>3]", "Curry Salad"),
        ("[rating:<=5]", "Curry Soup"),
        ("rating: >3", "Curry Salad"),
        ("rating: > 3", "Curry Salad"),
        ("[rating:1]", ""),
        ("[made:<2027-01-01]", "Curry"),
        ("[by:Sam Smith]", "Salad"),
        ("[by:[[Sam Smith]]]", "Salad"),
        ('[by:"[[Sam Smith]]"]', "Salad"),
        ("by: [[Sam Smith]]", "Salad"),
        ("[[Boiler]]", "Diary Jobs"),
        ("[[home/boiler#Parts|it]]", "Diary Jobs"),
        ("[[Combi]]", "Diary Jobs"),
        ("[[Sam Smith]]", "Salad"),
        ("[[Curry]] OR [[Soup]]", ""),
        ("[[Salad]]", "Diary"),
        ("[[Boiler]] -roofer", "Diary"),
        ("10:30", "Jobs"),
        ("question: who is the roofer", "Jobs"),
    ],
)
def test_search_supports_obsidian_query_syntax(vault_client, query, expected):
    assert search_joined_names(vault_client, query) == expected


@pytest.mark.parametrize(
    ("query", "expected_operator"),
    [
        ("line:(chicken rice)", "line:"),
        ("block:rice", "block:"),
        ("-section:rice", "section:"),
        ("match-case:Rice", "match-case:"),
        ("line: rice", "line:"),
        ("colour:red", "colour:"),
        (r"/\d{4}/", "regex"),
        ("/(rice|leek)/", "regex"),
        ("/chicken, r.*e/", "regex"),
        (r"path:/^Food/", "regex"),
        ("[status:/^act/]", "regex"),
    ],
)
def test_search_rejects_and_names_unsupported_operator(vault_client, query, expected_operator):
    assert expected_operator in vault_client.expect_error("search_notes", query=query)


def test_search_since_includes_only_notes_modified_on_or_after_date(vault_client):
    for note_name, age_days in ("Curry", 1), ("Soup", 2):
        os.utime(
            vault_client.notes / f"Food/{note_name}.md", (0, vault_client.now - age_days * 86400)
        )
    assert search_joined_names(vault_client, "chicken", since="yesterday") == "Curry"


def test_search_since_includes_note_modified_at_current_time(client):
    client.now = time.time()
    os.utime(client.write("notes/Fresh.md", "chicken"), (0, int(client.now)))
    assert search_joined_names(client, "chicken", since="yesterday") == "Fresh"


@pytest.mark.parametrize(
    ("typo", "expected_correction"),
    [
        ("chiken", "chicken"),
        ("chikcen", "chicken"),
        ("plummber", "plumber"),
        ("xoofer", "roofer"),
        ("radaitros", "radiators"),
        ("rcie", "rice"),
    ],
)
def test_search_corrects_typo_to_nearest_term_and_reports_correction(
    vault_client, typo, expected_correction
):
    notice = vault_client.call("search_notes", query=typo).splitlines()[0]
    assert typo in notice and expected_correction in notice
    assert (
        search_joined_names(vault_client, typo)
        == search_joined_names(vault_client, expected_correction)
        != ""
    )


def test_typo_correction_prefers_more_frequent_term_at_equal_distance(client):
    for note_name, content in ("a", "batter"), ("b", "butter"), ("c", "butter"):
        client.write(f"notes/{note_name}.md", content)
    assert 'so "butter" was used' in client.call("search_notes", query="botter")


@pytest.mark.parametrize("query", ['"chiken"', "zeppelin", "10:31"])
def test_typo_correction_skips_phrases_numbers_and_dissimilar_terms(vault_client, query):
    assert "was used" not in vault_client.call("search_notes", query=query)


def test_typo_correction_excludes_terms_of_deleted_note(vault_client):
    assert search_joined_names(vault_client, "rooffer") == "Jobs"
    vault_client.call("delete_note", filename="Jobs list")
    assert "roofer" not in vault_client.call("search_notes", query="rooffer")


def test_snippet_of_frontmatter_only_note_contains_matching_property(client):
    padding = "".join(f"field{index}: some value\n" for index in range(100))
    director_property = 'director:\n  - "[[Ridley Scott]]"\n'
    client.write("notes/Blade Runner.md", f"---\n{padding}{director_property}{padding}---\n")
    assert "Ridley Scott" in client.call(
        "search_notes", query="who is the director of Blade Runner"
    )


@pytest.mark.parametrize(
    ("settings_file", "settings"),
    [
        ("templates.json", {"folder": "Home"}),
        ("plugins/templater-obsidian/data.json", {"templates_folder": "Home"}),
        ("app.json", {"userIgnoreFilters": ["home/"]}),
        ("app.json", {"userIgnoreFilters": ["/(/", "/^h.me/", None]}),
    ],
)
def test_templates_and_excluded_files_require_explicit_directory_filter(
    vault_client, settings_file, settings
):
    vault_client.write(f"notes/.obsidian/{settings_file}", settings)
    assert search_joined_names(vault_client, "boiler") == "Diary"
    assert "Home" not in vault_client.call("list_notes")
    assert search_joined_names(vault_client, "plumber", folder="Home") == "Boiler Jobs"
    assert "Home/Boiler.md" in vault_client.call("list_notes", folder="Home")
    assert "plumber" in vault_client.call("read_note", filename="Boiler")


def test_search_includes_note_prefixed_with_template_directory_name(client):
    client.write("notes/.obsidian/templates.json", {"folder": "Forms"})
    client.write("notes/Forms to sign.md", "passport")
    assert "Forms to sign.md: passport" in client.call("search_notes", query="passport")


def test_unfiltered_list_notes_starts_with_directory_and_tag_counts(vault_client):
    directories_line, tags_line, *_ = vault_client.call("list_notes").splitlines()
    assert directories_line == "Directories: Food 3, Home 2"
    assert tags_line.startswith("Tags: meal ") and "mealy 1" in tags_line
    assert "Folders" not in vault_client.call("list_notes", tag="meal")


def search_note_names(client, query, **arguments):
    return re.findall(r"(?m)^(.+?)\.md", client.call("search_notes", query=query, **arguments))


def test_also_terms_add_matches_ranked_below_query_matches(client):
    for note_name, content in {
        "A": "car due",
        "B": "MOT due",
        "C": "motor due",
        "D": "garage due",
    }.items():
        client.write(f"notes/{note_name}.md", content)
    assert search_note_names(client, "car", also=["MOT", "garrage", "otor", "the"]) == ["A", "B"]


@pytest.mark.parametrize("query", ["car -old", "car tag:new", '"car"', "car OR van", "tag:new"])
def test_also_terms_do_not_bypass_query_operators(client, query):
    client.write("notes/A.md", "car #new")
    client.write("notes/B.md", "old MOT")
    assert search_note_names(client, query, also=["MOT"]) == ["A"]


@pytest.mark.parametrize("query", ["gas boiler", "Combi"])
def test_search_ranks_exact_name_or_alias_match_first(client, query):
    client.write("notes/Gas boiler.md", "---\naliases: [Combi]\n---\n" + "Other words. " * 400)
    for index in range(5):
        client.write(f"notes/Gas boiler combi {index}.md", "[[Gas boiler|Combi]]")
    assert search_note_names(client, query)[0] == "Gas boiler"


def test_search_retains_stop_word_used_as_or_operand(client):
    client.write("notes/A.md", "The can opener is in the drawer")
    client.write("notes/B.md", "A meeting about the candles")
    assert search_note_names(client, "can OR tin") == ["A"]


@pytest.mark.parametrize("query", ["[version:1.2.3]", "[due:<2025-12-15]"])
def test_property_filter_matches_version_and_linked_date_values(client, query):
    client.write("notes/A.md", '---\nversion: 1.2.3\ndue: "[[2025-12-01]]"\n---\n')
    client.write("notes/B.md", '---\nversion: 1.2.3.4\ndue: "[[Days/2025-12-20]]"\n---\n')
    assert search_note_names(client, query) == ["A"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [("[due:<=2026-12-01]", ["A"]), ("[due:>2026-12-01]", ["B"]), ("[due:<=2026]", ["A"])],
)
def test_property_filter_compares_dates_at_query_precision(client, query, expected):
    client.write("notes/A.md", "---\ndue: 2026-12-01T18:30\n---\n")
    client.write("notes/B.md", "---\ndue: 2027-01-01\n---\n")
    assert search_note_names(client, query) == expected


def test_task_todo_operator_matches_in_progress_checkbox(client):
    client.write("notes/A.md", "- [/] paint the fence")
    client.write("notes/B.md", "- [x] paint the shed")
    assert search_note_names(client, "task-todo:paint") == ["A"]
    assert search_note_names(client, "task-done:paint") == ["B"]


def test_property_date_filter_matches_datetime_on_same_date(client):
    client.write("notes/Dentist.md", "---\nwhen: 2027-01-04T10:00\n---\n")
    client.write("notes/Vet.md", "---\nwhen: 2027-01-05T10:00\n---\n")
    response = client.call("search_notes", query="[when:2027-01-04]")
    assert "Dentist.md" in response and "Vet.md" not in response
