"""Check that no regex or parser hangs on long, repetitive input.

A backtracking regex cannot be interrupted in-process, so each test runs this file as a subprocess,
which exits when one input exceeds TIMEOUT_SECONDS, many times the expected duration.
"""

import ast
import datetime as dt
import faulthandler
import os
import random
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import pytest
from support import ROOT, ServerProcess, make_minimal_environment

import server

TIMEOUT_SECONDS = 10
ARGUMENT_LENGTH, NOTE_LENGTH = server.MAX_ARGUMENT_CHARS, 100_000  # characters
TODAY = dt.date(2027, 1, 4)
FRAGMENTS = [
    *" \t\n\r\\'\"`%$#*-_=~|:;,./@^<>()[]{}!?+a1é日📅🔁",
    *("[[", "]]", "](", "<a ", "<!--", "%%", "```", "{{", "- ", "- [ ] ", "> ", "# ", "a: ", "::"),
    *("\n\n", "\r\n", "\n  ", "%20", "2027-01-04", "every ", "and ", "on ", "monday ", "bin "),
]
PREFIXES = ["", "", "---\n", "---\na: ", "---\na: [", "---\ntags:\n", "- [ ] 📅 ", "# A\n", "[["]
SUFFIXES = ["", "!", "\n---\n", "]]", " [[a]]\n---\n"]


def generate_input_specs(rng, input_length, input_count, fragments=FRAGMENTS):
    """Yield `input_count` tuples of (prefix, repeated unit, repeat count, suffix).

    The repetitions total about `input_length` characters. The suffix may make a match fail, which
    forces backtracking.
    """
    for _ in range(input_count):
        prefix = rng.choice(PREFIXES) + "".join(rng.choices(fragments, k=rng.randint(0, 2)))
        unit = "".join(rng.choices(fragments, k=rng.choice([1, 1, 2, 3])))
        yield prefix, unit, input_length // len(unit), rng.choice(SUFFIXES)


def find_patterns():
    """Yield (name, regex) for each module-level pattern and each literal passed to `re`."""
    for name, value in list(vars(server).items()):
        if isinstance(value, server.LazyPattern):
            yield name, re.compile(value.source, value.compile_flags)
    for node in ast.walk(ast.parse((ROOT / "server.py").read_bytes())):
        match node:
            case ast.Call(ast.Attribute(ast.Name("re")), [ast.Constant(str(source)), *_]):
                yield f"line {node.lineno}", re.compile(source)


def append_item(text):
    return server.append_text(text, "- x", None)


def rewrite_links(text, origin="Index.md"):
    return server.LinkRewriter("a.md", "Mum's.md", ["a.md", origin]).rewrite_links(text, origin)


def search_name_prefilter(text):
    return server.compile_name_prefilter("a a b.md").search(text.encode())


def find_passage(text):
    return server.find_passage(text, {(server.Term(("a",)),): 1}, 640)


NOTE_PARSERS = {
    "metadata": lambda text: server.list_note_metadata("", text, server.parse_properties(text)),
    "sections": server.list_sections,
    "checkboxes": server.extract_checkboxes,
    "append": append_item,
    "property": lambda text: server.set_property(text, "a: 1", ()),
    "remove": lambda text: server.replace_text(text, "a", "", None, replaces_all=True),
    "links": rewrite_links,
    "base": partial(rewrite_links, origin="a.base"),
    "canvas": partial(rewrite_links, origin="a.canvas"),
    "name prefilter": search_name_prefilter,
    "passage": find_passage,
}
ARGUMENT_PARSERS = {
    "date range": partial(server.parse_date_range, now=dt.datetime(2027, 1, 4, 9), zone=dt.UTC),
    "date": server.parse_date,
    "repeat": partial(server.parse_repeat, today=TODAY),
    "season": server.parse_season,
    "query": lambda text: server.parse_query(text, bool),
    "name": server.list_candidate_paths,
    "list": lambda text: server.set_property("", f"tags: {text}", {"tags"}),
    "section": partial(server.select_section, "# a\n## a\n"),
    "checkbox": lambda text: server.parse_checkbox_fields(server.RawCheckbox(text)),
    "format": lambda text: server.parse_formatted_date("a" * 60 + "!", text),
    "template": lambda text: server.format_obsidian_date(text, dt.datetime(2027, 1, 4)),
    "summary": lambda text: server.find_simple_summaries(server.strip_common_segments([text])),
    "cell": server.match_date_cell,
    "table": server.parse_table,
    "location": server.parse_location_query,
    "repository": lambda text: server.split_address(text, "https://api.github.com"),
    "github query": server.sanitize_query,
}


def list_pattern_cases(rng):
    """Yield (name, matcher, input spec) cases built from each pattern's literals, using `rng`."""
    for name, pattern in find_patterns():
        literals = re.findall(r"(?<![\\<\w])[a-zA-Z]{2,}", pattern.pattern)
        pattern_fragments = [
            fragment for fragment in FRAGMENTS if fragment.strip() in pattern.pattern
        ] + literals[:20]
        for input_spec in generate_input_specs(
            rng, ARGUMENT_LENGTH // 2, 60, [*pattern_fragments, "a", "1"]
        ):
            yield name, pattern.finditer, input_spec


def list_parser_cases(parsers, input_length, input_count, rng):
    for name, parse in parsers.items():
        for input_spec in generate_input_specs(rng, input_length, input_count):
            yield name, parse, input_spec


CASE_GENERATORS = {
    "patterns": list_pattern_cases,
    "arguments": partial(list_parser_cases, ARGUMENT_PARSERS, ARGUMENT_LENGTH - 50, 60),
    "notes": partial(list_parser_cases, NOTE_PARSERS, NOTE_LENGTH, 4),
}


def run_cases(cases):
    """Print and parse each input in `cases`. Exit if one exceeds TIMEOUT_SECONDS."""
    for name, parse, (prefix, unit, repeat_count, suffix) in cases:
        print(ascii((name, prefix, unit, repeat_count, suffix)), flush=True)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        with suppress(server.ToolError, ValueError):
            result = parse(prefix + unit * repeat_count + suffix)
            deque(result if isinstance(result, Iterator) else (), 0)
    faulthandler.cancel_dump_traceback_later()


def run_cases_in_subprocess(data_directory, *arguments):
    """Run this file with `arguments`, assert success, and return the number of cases run."""
    environment = make_minimal_environment(
        data_directory, PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    )
    command = [sys.executable, __file__, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    case_lines = process.stdout.splitlines()
    assert process.returncode == 0, f"{case_lines[-1:]}\n{process.stderr[-1500:]}"
    return len(case_lines)


@pytest.mark.parametrize(
    ("suite_name", "min_case_count"), [("patterns", 5000), ("arguments", 500), ("notes", 40)]
)
def test_repetitive_input_is_parsed_within_timeout(tmp_path, suite_name, min_case_count):
    assert run_cases_in_subprocess(tmp_path, suite_name) > min_case_count


@pytest.mark.parametrize(
    ("parser_name", "input_spec"),
    [("format", ("", "a", 20, "")), ("append", ("x\n\n", "#a\n\n", 120_000, ""))],
    ids=["date format with many tokens", "note with many trailing tag lines"],
)
def test_known_pathological_input_is_parsed_within_timeout(tmp_path, parser_name, input_spec):
    assert run_cases_in_subprocess(tmp_path, parser_name, ascii(input_spec)) == 1


def test_rename_note_with_many_percent_signs_in_vault_finishes_within_timeout(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/Hot water.md").touch()
    (tmp_path / "notes/Sale.md").write_text("hot " + "%" * 52 + "\nhot " + "%20" * 500)
    with ServerProcess(tmp_path) as process:
        watchdog = threading.Timer(30, process.process.kill)
        watchdog.start()
        try:
            assert "Renamed" in process.call("rename_note", filename="Hot water", new_name="Tank")
        finally:
            watchdog.cancel()


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name]:
            run_cases(CASE_GENERATORS[name](random.Random(0)))
        case [name, input_spec]:
            run_cases(
                [(name, (ARGUMENT_PARSERS | NOTE_PARSERS)[name], ast.literal_eval(input_spec))]
            )
