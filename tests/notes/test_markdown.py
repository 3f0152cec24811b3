"""Parsing of code blocks, headings and tags, compared with markdown-it-py where applicable."""

import random

import pytest
from markdown_it import MarkdownIt

import server

COMMONMARK_PARSER = MarkdownIt("commonmark")
LINE_PREFIXES = [
    *[""] * 9,
    " ",
    "  ",
    "   ",
    "    ",
    "\t",
    "- ",
    "1. ",
    "2) ",
    "> ",
    "> - ",
    "  - ",
]
LINE_BODIES = [
    *("", "", "", "text", "more text", "# One", "## Two ##", "#no", "####### no", "#", "==="),
    *("---", "***", "```", "```", "```py", "````", "~~~", "~~~ a`b", "``` a`b", "-"),
]


def generate_notes(seed):
    """Yield 500 random Markdown notes of 2 to 9 lines, determined by `seed`."""
    rng = random.Random(seed)
    for _ in range(500):
        lines = [
            rng.choice(LINE_PREFIXES) + rng.choice(LINE_BODIES) for _ in range(rng.randint(2, 9))
        ]
        yield "\n" + "\n".join(lines) + "\n"


@pytest.mark.parametrize("seed", range(3))
def test_scan_lines_code_blocks_match_markdown_it(seed):
    for note in generate_notes(seed):
        code_blocks = [
            token
            for token in COMMONMARK_PARSER.parse(note)
            if token.type in ("fence", "code_block")
        ]
        expected_indexes = {*range(*block.map) for block in code_blocks}
        actual_indexes = {
            line_index
            for line_index, line in enumerate(server.scan_lines(note))
            if line.kind == "code"
        }
        non_empty_indexes = {
            line_index for line_index, line in enumerate(note.split("\n")) if line.strip("> \t")
        }
        assert actual_indexes & non_empty_indexes == expected_indexes & non_empty_indexes, note


@pytest.mark.parametrize("seed", range(3))
def test_list_sections_headings_match_markdown_it(seed):
    for note in generate_notes(seed):
        expected = [
            (token.map[0], int(token.tag[1]))
            for token in COMMONMARK_PARSER.parse(note)
            if token.type == "heading_open" and token.level == 0
        ]
        sections = server.list_sections(note)
        assert [
            (note.count("\n", 0, section.start), section.level) for section in sections
        ] == expected, note


@pytest.mark.parametrize(
    ("content", "expected_headings"),
    [
        ("# A\n%%\n# No\n%%\n# B", "A, B"),
        ("# A\n<!--\n# No\n\n-->\n# B", "A, B"),
        ("# A\n$$\nx\n=\ny\n# No\n$$\n# B", "A, B"),
        ("# A\n$$\nx\n\ny\n=\nz\n$$\n# B", "A, B"),
        ("---\n# no\na: 1\n---\n# A", "A"),
        ("- item\n  ```\n  # No\n# A", "A"),
        ("# A\n`%%`\n# B\n`%%`", "A, B"),
        ("# A\nPrice: $$\n\n# B\nPrice: $$", "A, B"),
        ("# A\nPrice: $$\n# B\nPrice: $$", "A, B"),
        ("# A\r\nPrice: $$\r\n\r\n# B\r\nPrice: $$", "A, B"),
        ("`code` first\n===\n", "`code` first"),
        ("It`s\n---\nTom`s", "It`s"),
        ("# C#\n## B ##", "C#, B"),
    ],
)
def test_heading_list_includes_only_rendered_headings(client, content, expected_headings):
    client.write("notes/a.md", content)
    assert f"Headings: {expected_headings}." in client.expect_error(
        "read_note", filename="a", section="Missing"
    )


@pytest.mark.parametrize(
    ("content", "expected_tag_counts"),
    [
        ('<mark style="background: #FFB8EBA6;">x</mark> #a', "a 1"),
        ("---\ntags: null\n---\n#a", "a 1"),
        ("---\ntags: # none yet\n# about #no\nb: x #no\n---\n#a", "a 1"),
        ("---\ntags:\n  - a # no\n  - ~\n  -\n---\n", "a 1"),
        ('---\n{"tags": ["a", "b"]}\n---\n', "a 1, b 1"),
        ("<!-- #no --> %% #a %%", "a 1"),
        ("- item\n  ```\n  #no\n- next #a", "a 1"),
        ("[x](#no) \\#no a#no #1984 #y1984", "y1984 1"),
    ],
)
def test_list_notes_counts_only_valid_tags(client, content, expected_tag_counts):
    client.write("notes/a.md", content)
    assert client.call("list_notes").splitlines()[0] == f"Tags: {expected_tag_counts}"
