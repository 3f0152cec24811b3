"""Check the section map in server.py's module docstring against the code."""

import ast
import re
import symtable
from bisect import bisect_right

from support import ROOT

SERVER_SOURCE = (ROOT / "server.py").read_text(encoding="utf-8")
SERVER_AST = ast.parse(SERVER_SOURCE)
SECTION_TITLES_BY_LINE = {
    line_number: line.strip("#= ")
    for line_number, line in enumerate(SERVER_SOURCE.split("\n"), 1)
    if line.startswith("# ====")
}


def list_symbols(table):
    yield from ((table, symbol) for symbol in table.get_symbols())
    for child in table.get_children():
        yield from list_symbols(child)


def split_sections():
    """Yield (title, defined names, referenced names) for each section, for module-level names."""
    statements = {title: [] for title in SECTION_TITLES_BY_LINE.values()}
    titles = list(statements)
    for node in SERVER_AST.body:
        if position := bisect_right(list(SECTION_TITLES_BY_LINE), node.lineno):
            statements[titles[position - 1]].append(node)
    for title, nodes in statements.items():
        module_table = symtable.symtable(ast.unparse(ast.Module(nodes, [])), title, "exec")
        symbols = list(list_symbols(module_table))
        defined_names = {
            symbol.get_name()
            for table, symbol in symbols
            if table is module_table and symbol.is_assigned()
        }
        referenced_names = {
            symbol.get_name()
            for _, symbol in symbols
            if symbol.is_global() and symbol.is_referenced()
        }
        yield title, defined_names, referenced_names


def test_sections_reference_only_earlier_sections():
    later_names = set()
    forward_references = {}
    for title, defined_names, referenced_names in reversed(list(split_sections())):
        if names := referenced_names & later_names - defined_names:
            forward_references[title] = names
        later_names |= defined_names
    assert forward_references == {}


def test_module_docstring_lists_every_section_in_order():
    rows = re.findall(
        r"(?m)^    (\S.*?)  ", ast.get_docstring(SERVER_AST).partition("A tool group")[0]
    )
    documented_titles = [title.strip() for row in rows for title in row.split(",") if title.strip()]
    assert documented_titles == list(SECTION_TITLES_BY_LINE.values())
