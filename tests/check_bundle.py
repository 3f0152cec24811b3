"""Run an unpacked bundle's manifest command through a client, with its user configuration unset.

python tests/check_bundle.py DIRECTORY

It requires uv on PATH and installs the bundle's dependencies, so pytest does not collect it.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters


async def check_bundle(bundle_directory, data_directory):
    """Start the server in `bundle_directory` on `data_directory`, and verify five tool calls."""
    config = json.loads((bundle_directory / "manifest.json").read_bytes())["server"]["mcp_config"]
    command_arguments = [
        argument.replace("${__dirname}", str(bundle_directory)) for argument in config["args"]
    ]
    environment = os.environ | config["env"] | {"HOUSEHOLD_HOME": str(data_directory)}
    environment["HOUSEHOLD_STATE"] = str(data_directory / ".private")
    server_parameters = StdioServerParameters(
        command=config["command"], args=command_arguments, env=environment
    )
    (data_directory / "bins.csv").write_text("date,type\n2099-01-12,Glass\n")
    calls = [
        ("get_next_collection", {}, "example dates"),
        ("import_calendar", {"path": "bins.csv"}, "Glass 1"),
        ("create_note", {"filename": "Boiler", "content": "a"}, "Created Boiler.md"),
        ("create_task", {"description": "Mow", "due": "today"}, "Added #1"),
        ("get_agenda", {}, "#1 [ ] Mow"),
    ]
    async with Client(server_parameters, mode="legacy") as client:
        for tool_name, tool_arguments, expected in calls:
            [content] = (await client.call_tool(tool_name, tool_arguments)).content
            assert expected in content.text and "Missing" not in content.text, content.text
    assert (data_directory / "notes/Boiler.md").exists()
    print(f"The bundle responded to {len(calls)} calls.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        anyio.run(check_bundle, Path(sys.argv[1]).resolve(), Path(temporary_directory))
