"""The command line, the environment settings, and the stdio and HTTP transports."""

import json
import re
import signal
import subprocess
import sys
from contextlib import suppress

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from support import SERVER_COMMAND, ServerProcess, make_minimal_environment, run_cli

import server


async def create_task_via_sdk(target, mode):
    async with Client(target, mode=mode) as client:
        tools = (await client.list_tools()).tools
        model_tools = [tool for tool in tools if tool.meta != {"ui": {"visibility": ["app"]}}]
        assert "get_agenda" in client.instructions and len(model_tools) == 28
        return (await client.call_tool("create_task", {"description": "é"})).content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_sdk_client_calls_tool_over_stdio(tmp_path, mode):
    server_parameters = StdioServerParameters(
        command=SERVER_COMMAND[0],
        args=SERVER_COMMAND[1:],
        env=make_minimal_environment(tmp_path),
        cwd="/",
    )
    assert anyio.run(create_task_via_sdk, server_parameters, mode) == "Added #1 [ ] é (medium)"


def test_stdio_server_logs_one_line_to_stderr_and_exits_at_eof(tmp_path):
    result = run_cli(tmp_path, HOUSEHOLD_HOME="", XDG_DATA_HOME="/elsewhere")
    assert (result.returncode, result.stdout) == (0, "")
    data_directory = tmp_path / "Household"
    assert (
        result.stderr
        == f"household-mcp {server.__version__} is running on stdio; data in {data_directory}\n"
    )


def test_calls_sent_before_eof_receive_responses(tmp_path):
    with ServerProcess(tmp_path) as process:
        for index in range(50):
            process.send_tool_call("create_task", description=str(index))
        process.process.stdin.close()
        assert [process.receive_tool_result()[0] for _ in range(50)] == [
            f"Added #{task_index + 1} [ ] {task_index} (medium)" for task_index in range(50)
        ]
        assert process.process.wait(10) == 0 and process.process.stdout.read() == b""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_sigint_exits_zero_without_traceback(tmp_path):
    with ServerProcess(tmp_path) as process:
        process.process.send_signal(signal.SIGINT)
        assert process.process.wait(10) == 0 and b"Traceback" not in process.process.stderr.read()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_second_signal_during_shutdown_does_not_deadlock(tmp_path):
    tasks = [
        {"id": task_index, "description": "a", "due": "2020-01-01", "repeat": "daily"}
        for task_index in range(50)
    ]
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    with ServerProcess(tmp_path) as process:
        process.call("export_calendar")
        process.call("create_task", description="Last", due="today")
        process.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):  # lets the calendar export start
            process.process.wait(0.02)
        process.process.send_signal(signal.SIGTERM)
        assert process.process.wait(20) == 0
    assert b"SUMMARY:Last" in (tmp_path / "household.ics").read_bytes()


def test_cli_tool_call_prints_response_and_sets_exit_code(tmp_path):
    result = run_cli(tmp_path, "create_task", "description=a=b ☕", "tags=x,y")
    assert (result.returncode, result.stdout, result.stderr) == (
        0,
        "Added #1 [ ] a=b ☕ (medium, tags: x y)\n",
        "",
    )
    result = run_cli(tmp_path, "complete_task", "taskId=2")
    assert result.returncode == 1 and "no task #2" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "expected_error"),
    [
        (["nope"], {}, "Unknown tool"),
        (["list_tasks", "open"], {}, "key=value"),
        (["list_tasks"], {"HOUSEHOLD_TOOLS": "Bins, notes"}, "Unknown tool"),
        (["--http", "0"], {}, "needs HOUSEHOLD_TOKEN"),
        (
            ["--http", "0"],
            {"HOUSEHOLD_TOKEN": "t" * 15},
            "at least 16 characters. Generate one with",
        ),
        (["--http", "x"], {"HOUSEHOLD_TOKEN": "t"}, "HOST:PORT"),
    ],
)
def test_usage_error_exits_2_with_message(tmp_path, arguments, environment, expected_error):
    result = run_cli(tmp_path, *arguments, **environment)
    assert result.returncode == 2 and expected_error in result.stderr


@pytest.mark.parametrize(
    "variable_name",
    ["HOUSEHOLD_TOOLS", "HOUSEHOLD_UNITS", "HOUSEHOLD_BIN_FEED", "GITHUB_TOKEN", "GITHUB_API_URL"],
)
def test_invalid_setting_error_reports_variable_name(tmp_path, variable_name):
    with pytest.raises(server.ToolError, match=variable_name):
        server.read_settings({"HOUSEHOLD_HOME": str(tmp_path), variable_name: "not right"})


def test_webcal_feed_url_is_converted_to_https(tmp_path):
    environment = {
        "HOUSEHOLD_HOME": str(tmp_path),
        "HOUSEHOLD_BIN_FEED": "webcal://council.invalid/a.ics",
    }
    assert server.read_settings(environment).feed_url == "https://council.invalid/a.ics"


def test_config_help_and_version_options_print_expected_output(tmp_path):
    config = json.loads(run_cli(tmp_path, "--config", "claude-desktop").stdout)
    assert config["mcpServers"]["household"]["env"]["HOUSEHOLD_HOME"] == str(tmp_path)
    assert run_cli(tmp_path, "--version").stdout == f"household-mcp {server.__version__}\n"
    assert "get_agenda" in run_cli(tmp_path, "--help").stdout


@pytest.fixture(scope="module")
def http_url(tmp_path_factory):
    """Start a server with the HTTP transport on an ephemeral port, and yield its URL."""
    environment = make_minimal_environment(
        tmp_path_factory.mktemp("http"), HOUSEHOLD_TOKEN="a-long-random-t0ken"
    )
    with subprocess.Popen(
        [*SERVER_COMMAND, "--http", "0"], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/mcp", process.stderr.readline())[0]
        finally:
            process.kill()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_sdk_client_calls_tool_over_http(http_url, mode):
    async def call_over_http():
        async with httpx2.AsyncClient(
            headers={"Authorization": "Bearer a-long-random-t0ken"}
        ) as http_client:
            return await create_task_via_sdk(
                streamable_http_client(http_url, http_client=http_client), mode
            )

    assert anyio.run(call_over_http).startswith("Added #")


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer t0ke"}, 401),
        ({"Authorization": "Basic a-long-random-t0ken"}, 401),
        ({"Authorization": b"Bearer \xff"}, 401),
        ({"Authorization": "Bearer a-long-random-t0ken", "Host": "other.invalid"}, 421),
        ({"Authorization": "Bearer a-long-random-t0ken", "Origin": "http://other.invalid"}, 403),
    ],
)
def test_http_rejects_invalid_token_host_or_origin(http_url, headers, expected_status):
    assert httpx2.post(http_url, json={}, headers=headers).status_code == expected_status
