"""Replay recorded API responses and real calendars, which are stored outside the repository.

HOUSEHOLD_RECORDINGS is a directory with github/ and open-meteo/. Each contains response bodies as
NAME.json, and an _index.json that maps those file names to {"request", "status", "headers"}.

HOUSEHOLD_COUNCIL_FILES is a directory of NAME.ics files, each with a NAME.expected.json containing
{"window_start", "window_end_exclusive", "timezone", "events": [[date, summary], ...]}.
"""

import datetime as dt
import json
import os
import re
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest


def list_recording_params(variable_name, pattern):
    if not os.environ.get(variable_name):
        return []
    paths = sorted(Path(os.environ[variable_name]).glob(pattern))
    assert paths, f"{variable_name} contains no file matching {pattern}"
    return [pytest.param(path, id=path.stem) for path in paths if not path.name.startswith("_")]


def extract_words(text):
    return set(re.findall(r"\w+", text))


def load_recording(path):
    """Return (request, parsed body, mock response) for the recording at `path`.

    The Link header is removed, because it points to a host other than loopback.
    """
    entry = json.loads(path.with_name("_index.json").read_bytes())[path.name]
    headers = {name: value for name, value in entry["headers"].items() if name != "link"}
    return (
        entry["request"],
        json.loads(path.read_bytes()),
        (entry["status"], path.read_bytes(), headers),
    )


@pytest.mark.parametrize("path", list_recording_params("HOUSEHOLD_RECORDINGS", "github/*.json"))
def test_recorded_github_response_is_formatted_correctly(client, service, path):
    request, body, http_response = load_recording(path)
    repo_path, status = "/repos/octo/kettle", http_response[0]

    def call_tool(route, tool_name, **arguments):
        service.routes[route] = http_response
        return client.get_result(tool_name, owner="octo/kettle", **arguments)[0]

    if "/releases/" in request:
        expected = f'"{body["tag_name"]}"' if status == 200 else "none"
        assert f"Latest release: {expected}" in call_tool(
            f"{repo_path}/releases/latest", "get_repo"
        )
    elif status == 301:
        redirect_path = http_response[2]["location"].removeprefix("https://api.github.com")
        http_response[2]["location"], service.routes[redirect_path] = (
            service.url + redirect_path,
            service.routes[repo_path],
        )
        assert (
            "Boils water" in call_tool(repo_path, "get_repo")
            and service.requests[1].path == redirect_path
        )
    elif status != 200:
        assert {401: "credentials", 403: "rate limit", 404: "private", 451: "legal"}[
            status
        ] in call_tool(repo_path, "get_repo")
    elif "/comments" in request:
        service.routes[f"{repo_path}/issues/9"]["comments"] = len(body)
        response = call_tool(f"{repo_path}/issues/9/comments", "get_issue", number=9)
        assert (
            f"of {len(body)} comments" in response
            and f"> {body[-1]['body'].splitlines()[0].rstrip()}" in response
        )
    elif re.search(r"/issues/\d", request):
        response = call_tool(f"{repo_path}/issues/9", "get_issue", number=9)
        assert f'#{body["number"]} "{body["title"]}"' in response and (
            "(pull request" in response
        ) == ("pull_request" in body)
    elif "/issues" in request:
        route, items, query = (
            ("/search/issues", body["items"], "x")
            if "/search" in request
            else (f"{repo_path}/issues", body, "")
        )
        issue_numbers = re.findall(
            r"^#(\d+)", call_tool(route, "list_issues", limit=20, query=query), re.MULTILINE
        )
        assert (
            issue_numbers
            == [str(item["number"]) for item in items if "pull_request" not in item][:20]
        )
    else:
        response = call_tool(repo_path, "get_repo")
        assert (
            response.startswith(body["full_name"])
            and f"Stars: {body['stargazers_count']:,};" in response
            and "None" not in response
        )


@pytest.mark.parametrize("path", list_recording_params("HOUSEHOLD_RECORDINGS", "open-meteo/*.json"))
def test_recorded_open_meteo_response_is_formatted_correctly(client, service, path):
    request, body, http_response = load_recording(path)
    service.routes["/v1/search" if "/search" in request else "/v1/forecast"] = http_response
    if "/forecast" in request:
        daily_forecast, unit = body["daily"], body["daily_units"]["temperature_2m_max"]
        for day, max_temperature in zip(
            daily_forecast["time"], daily_forecast["temperature_2m_max"], strict=True
        ):
            response = client.call("weather", city="Leeds", date=day)
            [line] = [line for line in response.splitlines() if f"{day}:" in line]
            assert (
                "no forecast yet" if max_temperature is None else f"{round(max_temperature)}{unit}"
            ) in line and "None" not in response
    elif "results" not in body:
        assert "No location is named" in client.expect_error("weather", city="Nowhere")
    for location in body.get("results", []):
        qualifiers = [
            location[key] for key in ("admin2", "admin1", "country_code") if key in location
        ]
        response = client.call("weather", city=", ".join([location["name"], *qualifiers]))
        assert (
            response.startswith(location["name"])
            and location.get("admin1", "") in response.split("\n")[0]
            and "None" not in response
        )


@pytest.mark.parametrize("path", list_recording_params("HOUSEHOLD_COUNCIL_FILES", "*.ics"))
def test_import_recorded_calendar_produces_expected_collections(make_client, path):
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    client = make_client(zone=ZoneInfo(expected["timezone"]))
    bin_names = sorted({summary.rpartition(": ")[2] for _, summary in expected["events"]})
    assert "Skipped" not in client.call("import_calendar", path=str(path.resolve()), bins=bin_names)
    start_date, end_date = (
        dt.date.fromisoformat(expected[key]) for key in ("window_start", "window_end_exclusive")
    )
    actual_collections, expected_summaries = {}, {}
    for offset in range(0, (end_date - start_date).days, 100):
        actual_collections |= client.list_collections(
            str(start_date + dt.timedelta(offset)),
            min(99, (end_date - start_date).days - offset - 1),
        )
    for date, summary in expected["events"]:
        expected_summaries.setdefault(date, []).append(summary)
    assert actual_collections.keys() == expected_summaries.keys()
    for date, line in actual_collections.items():
        # A date's bins and notes contain the same words as its summaries, excluding any prefix.
        summaries = " ".join(summary.rpartition(": ")[2] for summary in expected_summaries[date])
        assert extract_words(line) == extract_words(summaries), date
