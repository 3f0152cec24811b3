"""Tool schemas, annotations and argument validation."""

import json
import os
import random

import pytest
from mcp import MCPError
from support import ServerProcess

STABLE_SIGNATURES = {
    "get_upcoming_collections": "days_ahead",
    "get_next_collection": "bin_type",
    "get_bin_types": "",
    "create_task": "description* priority",
    "list_tasks": "",
    "complete_task": "taskId",
    "list_notes": "",
    "read_note": "filename*",
    "search_notes": "query*",
    "create_note": "filename* content*",
    "delete_note": "filename*",
    "save_note": "title* content*",
    "read_notes": "",
    "get_repo": "owner* repo*",
    "list_issues": "owner* repo* limit",
    "weather": "city",
}


def test_stable_tool_names_and_arguments_are_unchanged(client):
    schemas = {tool.name: tool.input_schema for tool in client.list_tools()}
    for tool_name, arguments in STABLE_SIGNATURES.items():
        assert set(arguments.replace("*", "").split()) <= set(schemas[tool_name]["properties"])
        assert schemas[tool_name].get("required", []) == [
            argument[:-1] for argument in arguments.split() if argument.endswith("*")
        ]


def test_tool_schemas_are_flat_and_listing_is_within_size_limit(tmp_path):
    with ServerProcess(tmp_path) as process:
        listing = process.call_method("tools/list")
    assert len(listing["tools"]) == 28 and len(json.dumps(listing, separators=",:")) <= 20_000
    for tool in listing["tools"]:
        assert set(tool) == {"name", "title", "description", "inputSchema", "annotations"}
        assert set(tool["inputSchema"]) <= {"type", "properties", "required"}
        for schema in tool["inputSchema"]["properties"].values():
            assert set(schema) <= {"type", "description", "enum", "items"}
            scalar_schema = schema["items"] if schema["type"] == "array" else schema
            assert scalar_schema["type"] in ("string", "integer", "boolean")
            assert set(scalar_schema) <= {"type", "description", "enum"}


def test_tool_annotations_and_documented_limits_are_accurate(make_client):
    tools = {tool.name: tool for tool in make_client().list_tools()}
    read_only_tools = {
        tool_name
        for tool_name in tools
        if tool_name.startswith(("get_", "list_", "read_", "search_", "weather"))
    }
    assert {
        tool_name for tool_name, tool in tools.items() if tool.annotations.read_only_hint
    } == read_only_tools
    assert {
        tool_name for tool_name, tool in tools.items() if tool.annotations.destructive_hint is False
    } == {
        "create_task",
        "create_note",
    }
    open_world_tools = {
        tool_name for tool_name, tool in tools.items() if tool.annotations.open_world_hint
    }
    assert open_world_tools == {
        "get_repo",
        "list_issues",
        "get_issue",
        "search_github",
        "weather",
        "set_location",
    }
    assert (
        tools["list_issues"].input_schema["properties"]["limit"]["description"]
        == "1 to 20; default 5"
    )


def test_tool_groups_restrict_listed_and_callable_tools(make_client):
    client = make_client(tool_groups=frozenset(["github"]))
    assert [tool.name for tool in client.list_tools()] == [
        "get_repo",
        "list_issues",
        "get_issue",
        "search_github",
    ]
    assert client.session.server_capabilities.resources is None
    for tool_name in "list_tasks", "no_such_tool":
        with pytest.raises(MCPError) as exception_info:
            client.call(tool_name)
        assert exception_info.value.code == -32602


@pytest.mark.parametrize("days", [7, "7", 7.0])
def test_integer_argument_accepts_int_string_and_float(client, days):
    assert "to Mon 2027-01-11" in client.call(
        "get_upcoming_collections", days_ahead=days, start=None
    )


@pytest.mark.parametrize(
    ("tool_name", "arguments", "expected_error"),
    [
        ("get_upcoming_collections", {"days_ahead": 7.5}, "days_ahead: should be a valid integer"),
        ("get_upcoming_collections", {"days_ahead": True}, "days_ahead: should be a number"),
        ("get_upcoming_collections", {"days_ahead": 367}, "less than or equal to 366"),
        (
            "get_upcoming_collections",
            {"days": 1},
            "Unknown argument days. get_upcoming_collections takes: days_ahead",
        ),
        ("create_task", {"description": ""}, "description: is required"),
        ("create_task", {"description": " "}, "blank"),
        ("create_task", {"description": "a", "priority": "urgent"}, "'low', 'medium' or 'high'"),
    ],
)
def test_invalid_argument_error_reports_cause(client, tool_name, arguments, expected_error):
    assert expected_error in client.expect_error(tool_name, **arguments)


def test_omitted_arguments_and_lone_surrogate_do_not_crash_server(tmp_path):
    (tmp_path / "tasks.json").write_text(
        '[{"id": 1, "description": "cut \\ud83d", "tags": ["\\ud83d"]}]'
    )
    with ServerProcess(tmp_path) as process:
        assert (
            "#1 [ ] cut ?"
            in process.call_method("tools/call", name="list_tasks")["content"][0]["text"]
        )
        process.call("create_task", description="é")
    assert json.loads((tmp_path / "tasks.json").read_bytes())[0]["description"] == "cut \ud83d"


def test_non_utf8_file_name_is_listed_searchable_and_readable(tmp_path):
    (tmp_path / "notes").mkdir()
    try:
        (tmp_path / "notes" / os.fsdecode(b"caf\xe9.md")).write_text("word")
    except OSError, UnicodeError:
        pytest.skip("the file system requires Unicode file names")
    with ServerProcess(tmp_path) as process:
        for tool_name, arguments in (
            ("list_notes", {}),
            ("read_notes", {}),
            ("search_notes", {"query": "word"}),
        ):
            assert "caf?.md" in process.call(tool_name, **arguments)
        [resource] = process.call_method("resources/list")["resources"]
        assert (
            process.call_method("resources/read", uri=resource["uri"])["contents"][0]["text"]
            == "word"
        )


EDGE_CASE_VALUES = [
    None,
    "",
    " ",
    "none",
    0,
    -1,
    1,
    2**70,
    1.5,
    True,
    [],
    [""],
    [None],
    [[1]],
    [1, 1],
    {},
    {"a": 1},
    "[",
    "[" * 1500,
]
EDGE_CASE_VALUES += [
    "\0",
    "a\0b",
    "\u202e",
    "😀" * 70,
    "é" * 1999,
    "x" * 2001,
    "x" * 300,
    "²",
    "٣",
    "\n",
    ".",
    "..",
    "/",
    "a/",
    "~x",
    "*",
    '"',
    "%",
    "\\",
    ".md",
    ",",
    ">",
]
EDGE_CASE_VALUES += [
    "1900-01-01",
    "2199-12-31",
    "9999-12-31",
    "in 9999 days",
    "every 9999 years",
    "every 5th monday",
    "a.md/b",
    "02-29..02-29",
    366,
    -366,
]
VALID_ARGUMENTS = {
    "owner": "octo",
    "repo": "kettle",
    "number": 9,
    "taskId": 1,
    "date": "friday",
    "start": "friday",
    "repeat": "weekly",
    "shift_days": 1,
    "city": "Leeds",
}


@pytest.mark.parametrize("seed", range(3))
def test_edge_case_arguments_cause_no_internal_error(client, seed):
    rng = random.Random(seed)
    client.call("create_task", description="a")
    client.call("set_bin", bin_type="a", repeat="every friday")
    for tool in client.list_tools():
        parameter_names, required_names = (
            list(tool.input_schema["properties"]),
            tool.input_schema.get("required", []),
        )
        for parameter_name in parameter_names:
            for value in rng.sample(EDGE_CASE_VALUES, 25):
                client.write("notes/a.md", "# a\n[[a]]")
                other_names = required_names + [
                    other_name
                    for other_name in parameter_names
                    if other_name in VALID_ARGUMENTS and rng.random() < 0.7
                ]
                text, _ = client.get_result(
                    tool.name,
                    **{
                        other_name: VALID_ARGUMENTS.get(other_name, "a")
                        for other_name in other_names
                    }
                    | {parameter_name: value},
                )
                assert text.strip(), (tool.name, parameter_name, value)
    assert client.call("list_tasks") and client.call("get_bin_types") and client.call("list_notes")
