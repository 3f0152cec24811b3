"""Check the README against the server's behavior and source."""

import json
import re
import shlex

from support import ROOT

README = (ROOT / "README.md").read_text(encoding="utf-8")


def list_code_blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", README)


def get_section(title):
    return README.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_readme_tool_table_matches_list_tools(client):
    assert re.findall(r"(?m)^\| `[a-z_]+` \|.*", get_section("Tools")) == [
        f"| `{tool.name}` | {tool.description} |" for tool in client.list_tools()
    ]


def test_readme_lists_every_environment_variable():
    variable_pattern = re.compile(r"\b(?:HOUSEHOLD|GITHUB|OPEN_METEO)_[A-Z_]+")
    settings_section = get_section("Settings")
    assert set(variable_pattern.findall(settings_section)) == set(
        variable_pattern.findall((ROOT / "server.py").read_text(encoding="utf-8"))
    )


def test_readme_transcript_matches_actual_responses(client):
    [transcript] = list_code_blocks("console")
    for exchange in transcript.split("$ python server.py ")[1:]:
        command, _, expected = exchange.strip().partition("\n")
        tool_name, *pairs = shlex.split(command)
        response = client.call(tool_name, **dict(pair.split("=") for pair in pairs))
        assert (
            response.replace(str(client.path / "bin_days.json"), "~/Household/bin_days.json")
            == expected
        )


def test_readme_sample_files_produce_documented_dates(client):
    *_, schedule, tasks = map(json.loads, list_code_blocks("json"))
    client.write("bin_days.json", schedule)
    client.write("tasks.json", tasks)
    expected = "01-08 01-29 02-26 03-05 03-19 04-03 04-30 05-14 05-28 06-04 06-17 06-25".split()
    assert [date[5:] for date in client.list_collections(days=175)] == expected
    assert "due Wed 2027-03-31" in client.call("complete_task", taskId=1)
