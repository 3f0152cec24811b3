"""Setting and removing a note's properties, checked against PyYAML."""

import datetime as dt
import random

import pytest
import yaml

import server

# Raw YAML source that follows the colon of a frontmatter key.
INITIAL_YAML_VALUES = [
    *("", " text", " 3.5", " true", " 2027-01-08", ' "[[Link]]"', " 'it''s'", " a # why", " []"),
    *(" [a, b]", "\n  - a\n  - b", "\n- a\n- b", "\n  - a\n\n  # why\n  - b", " [\n  a,\n  b\n]"),
    *(" |\n  one\n\n  two: 2", " >-\n  one\n  two", " one\n  two", ' "one\n  two"', " # why"),
    *("\n  inner: 1\n  other: 2", " |\n  one\n  # two", " {a: 1}", " http://example.org/#top"),
]
STRING_VALUES = [
    *("read", "two words", "a: b", "a #b", "#a", "[[Link]]", "[[A|b]] and [[C]]", "it's", "yes"),
    *('say "hi"', "007", "12:30", "1e3", "1_000", "0x1F", "- a", "*a", "&a", "!a", "@a", "%a", "~"),
    *(
        "{a}",
        "a, b",
        "é😀",
        "C:\\new",
        "null",
        "2027-02-30",
        "a:",
        "|",
        "=",
        ".5",
        "+44 1632",
        "? a",
    ),
]
TYPED_VALUES = {"7": 7, "-3.5": -3.5, "true": True, "2027-01-08": dt.date(2027, 1, 8), "": None}
PROPERTY_KEYS = ["status", "due date", "é", "a-b", "x.y", "n1"]


def edit_properties(client, original_text, *properties):
    client.write("notes/a.md", original_text)
    client.call("edit_note", filename="a", properties=list(properties))
    return client.read("notes/a.md")


def load_frontmatter(text):
    return yaml.safe_load(text.split("---")[1]) or {}


@pytest.mark.parametrize(
    ("original_text", "assignment", "expected_text"),
    [
        ("Text", "status: read", "---\nstatus: read\n---\nText"),
        ("\ufeffText\r\n", "a: 1", "\ufeff---\r\na: 1\r\n---\r\nText\r\n"),
        ("---\n---\n", "a: 1", "---\na: 1\n---\n"),
        ("---\n# c\nb:   'x'\na: 1 # why\n---", "a: 2", "---\n# c\nb:   'x'\na: 2 # why\n---"),
        ('---\na: "x" # why\n---', "a: 2", "---\na: 2 # why\n---"),
        ("---\nStatus: new\n---\nstatus: x", "status: read", "---\nStatus: read\n---\nstatus: x"),
        ("---\nyear:\n  - 1\n\n# c\nb: [\n---\n", "year: none", "---\n\n# c\nb: [\n---\n"),
        ("---\nb:\n  a: 1\n---\n", "a: 2", "---\nb:\n  a: 1\na: 2\n---\n"),
        ("---\nog:title: x\n---\n", "og:title: y", "---\nog:title: y\n---\n"),
        ("---\na: x\n---\n", "a:", "---\na:\n---\n"),
    ],
)
def test_set_or_remove_property_preserves_other_bytes(
    client, original_text, assignment, expected_text
):
    assert edit_properties(client, original_text, assignment) == expected_text


@pytest.mark.parametrize(
    ("initial_yaml", "assignment", "expected"),
    [
        ("", "tags: a, b", ["a", "b"]),
        ("tags: [a, b]\n", "tags: +c", ["a", "b", "c"]),
        ("tags: a\n", "tags: +c", ["a", "c"]),
        ("tags: [a, b]\n", "tags: -a", ["b"]),
        ("", 'aliases: "Smith, Sam", Sam', ["Smith, Sam", "Sam"]),
        ("", "cast: [[A, B]], [[C]]", ["[[A, B]]", "[[C]]"]),
        ("", "sizes: [1, 2]", [1, 2]),
        ("by: [a]\n", "by: b", ["b"]),
        ("phones: [a]\n", "phones: [+44 1632 960000]", ["+44 1632 960000"]),
        ("lows: [1]\n", "lows: [-3, -5]", [-3, -5]),
        ('codes: ["12", "true"]\n', "codes: +x", ["12", "true", "x"]),
        ("people:\n  - name: A\n    age: 3\n", "people: +B", [{"name": "A", "age": 3}, "B"]),
        ("scores:\n  - 5\n  - 5\n  - 7\n", "scores: +3, +3", [5, 5, 7, 3]),
        ("codes: [A, a, yes, x]\n", "codes: -x", ["A", "a", True]),
        ("people:\n  - name: A\n  - x\n", "people: -x", [{"name": "A"}]),
        ("pairs:\n- - a\n  - b\n- x\n", "pairs: -x, +y", [["a", "b"], "y"]),
        ("people:\n  - x\n", "people: -x", []),
        ("tags: a, b\n", "tags: -a, +c", ["b", "c"]),
        ("cast: [[A]]\n", "cast: +B", ["[[A]]", "B"]),
        ("author: Ann\n", "author: +Bob", ["Ann", "Bob"]),
        ("author: Ann\n", "author: -Ann", []),
        ("attendees:\n", "attendees: +Sam", ["Sam"]),
        ("up: [[Home]]\n", "up: +[[Work]]", ["[[Home]]", "[[Work]]"]),
        ("by: Herbert, Frank\n", 'by: +"Le Guin, Ursula"', ["Herbert, Frank", "Le Guin, Ursula"]),
        ("by:\n  - Herbert, Frank\n  - Ann\n", 'by: -"Herbert, Frank"', ["Ann"]),
        ("low: 1\n", "low: -3", -3),
        ("test: x\n", 'test: "-ve"', "-ve"),
        ("tags: [inbox, done]\n", "tags: -inbox, +done", ["done"]),
        ("tags: [a, b]\n", "tags: c, -a", ["b", "c"]),
        ("tags:\n  a\n", "tags: +c", ["a", "c"]),
        ("by: [x]\n", 'by: +"Big" Band', ["x", '"Big" Band']),
        ("by: [x]\n", "by: +'Tis so, +Rock 'n' roll", ["x", "'Tis so", "Rock 'n' roll"]),
        ("", "site: [Home](https://example.org)", "[Home](https://example.org)"),
        ('n: "7"\n', "n: 7", 7),
        ("", 'word: "none"', "none"),
    ],
)
def test_set_property_infers_scalar_or_list_type(client, initial_yaml, assignment, expected):
    client.write("notes/.obsidian/types.json", {"types": {"cast": "multitext"}})
    assert list(
        load_frontmatter(edit_properties(client, f"---\n{initial_yaml}---\n", assignment)).values()
    ) == [expected]


@pytest.mark.parametrize(
    ("original_text", "assignment"),
    [
        ("x", "status"),
        ("#inbox text", "tags: -inbox"),
        ("---\nby:\n  - Herbert, Frank\n---\n", "by: -Herbert, Frank"),
        ("---\na:\n  b: 1\n---\n", "a: +x"),
        ("---\na: |\n  one\n  - two\n---\n", "a: +x"),
        ("---\na: [{b: 1, c: 2}, x]\n---\n", "a: +y"),
        ("---\na: [x, [b, c]]\n---\n", "a: -x"),
        ("---\na: 1\na: 2\n---\n", "a: 3"),
        ('---\n{"a": 1}\n---\n', "a: 2"),
    ],
)
def test_invalid_or_ambiguous_assignment_rejects_entire_edit(client, original_text, assignment):
    client.write("notes/a.md", original_text)
    client.expect_error("edit_note", filename="a", properties=["fine: 1", assignment])


@pytest.mark.parametrize("seed", range(3))
def test_set_property_changes_only_target_key_as_parsed_by_pyyaml(seed):
    rng = random.Random(seed)
    for _ in range(300):
        line_ending = rng.choice(["\n", "\r\n"])
        entries = {
            key: f"{key}:{rng.choice(INITIAL_YAML_VALUES)}\n".replace("\n", line_ending)
            for key in rng.sample(PROPERTY_KEYS, 4)
        }
        original_text = f"---{line_ending}{''.join(entries.values())}---{line_ending}Text"
        key, value = (
            rng.choice(PROPERTY_KEYS),
            rng.choice([*STRING_VALUES, *TYPED_VALUES, *["none"] * 9]),
        )
        expected = load_frontmatter(original_text)
        if value == "none":
            expected.pop(key, None)
        elif isinstance(expected.get(key), list):
            value, expected[key] = "[one, 2]", ["one", 2]
        else:
            expected[key] = TYPED_VALUES.get(value, value)
        edited_text = server.set_property(original_text, f"{key}: {value}", ())
        assert load_frontmatter(edited_text) == expected, (original_text, key, value)
        assert all(entry in edited_text for entry_key, entry in entries.items() if entry_key != key)
        assert edited_text.endswith(f"{line_ending}---{line_ending}Text")


@pytest.mark.parametrize("flow_style", [None, False])
def test_parse_properties_round_trips_pyyaml_output(flow_style):
    rng = random.Random(0)
    for _ in range(200):
        expected_values = {
            key: rng.sample(STRING_VALUES, rng.randint(1, 3)) for key in PROPERTY_KEYS
        }
        document = {
            key: key_values if key_values[1:] else key_values[0]
            for key, key_values in expected_values.items()
        }
        source = yaml.safe_dump(document, default_flow_style=flow_style, allow_unicode=True)
        properties = server.parse_properties(f"---\n{source}---\n")
        assert {entry.key: entry.values for entry in properties} == expected_values, source


def test_edit_rejects_fully_indented_frontmatter(client):
    client.write("notes/a.md", "---\n  a: 1\n  b: 2\n---\n")
    assert "indented" in client.expect_error("edit_note", filename="a", properties=["a: 3"])


def test_set_property_prefers_exact_case_key(client):
    edited_text = edit_properties(client, "---\nStatus: new\nstatus: new\n---\n", "status: read")
    assert edited_text == "---\nStatus: new\nstatus: read\n---\n"
