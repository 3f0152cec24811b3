"""No response exceeds the size limit, regardless of the tool's output."""

import re

import pytest

import server


@pytest.fixture
def register_tool(monkeypatch):
    monkeypatch.setattr(server, "TOOLS", dict(server.TOOLS))
    return server.tool("tasks", "Generate text", "reads")


@pytest.mark.parametrize("is_error", [False, True])
def test_long_response_is_truncated_with_omitted_count_and_notices(client, register_tool, is_error):
    @register_tool
    def generate_text(context):
        context.add_notice("Mind the step.")
        if is_error:
            raise server.ToolError("z" * 50_000)
        return "z" * 50_000

    text, actual_is_error = client.get_result("generate_text")
    omitted_count = int(re.search(r"([\d,]+) more characters", text)[1].replace(",", ""))
    assert actual_is_error == is_error and len(text) <= 20_000
    assert text.count("z") + omitted_count == 50_000 and text.endswith("Mind the step.")


def test_response_with_many_notices_stays_within_size_limit(client, register_tool):
    @register_tool
    def generate_text(context):
        for index in range(100):
            context.add_notice(f"{index} " + "z" * 500)
        return "The answer"

    text = client.call("generate_text")
    assert text.startswith("The answer") and len(text) <= 20_000
