"""Time every tool over stdio, HTTP and the command line, with baselines from the same run.

    python tests/benchmark.py [--vault DIR]... [--cranfield DIR]... [--only NAMES] [--seed N]

The baselines are a minimal low-level SDK server with one empty tool and, if they are on PATH,
mcpvault and ripgrep. A --vault directory is never modified. Reported values are medians.
"""

import argparse
import base64
import datetime as dt
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import httpx2

sys.path.append(str(Path(__file__).resolve().parent.parent))

from samples import make_default_routes, make_event, make_ics
from support import (
    SERVER_COMMAND,
    MockHttpService,
    ServerProcess,
    make_minimal_environment,
    run_cli,
)

BASELINE_SOURCE = """
import sys, anyio, uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="empty", input_schema={"type": "object"})])

async def call_tool(context, params):
    return types.CallToolResult(content=[types.TextContent(type="text", text="")])

async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

server = Server("bare", on_list_tools=list_tools, on_call_tool=call_tool)
anyio.run(main)
"""
BASELINE_COMMAND = [sys.executable, "-c", BASELINE_SOURCE]
TODAY = dt.date.today()
SIZES = {
    "small": (100, 1, 100),
    "large": (10_000, 10, 60_000),
}  # (task count, years of collections, note count)


def time_call(function, *arguments, **options):
    """Call `function` with `arguments` and `options`, and return the elapsed milliseconds."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return (time.perf_counter() - start_time) * 1000


def print_row(label, *cells):
    texts = [
        cell if isinstance(cell, str) else f"{cell:,.{2 if cell < 100 else 0}f}" for cell in cells
    ]
    print(f"{label:<44}" + "".join(f"{text:>13}" for text in texts), flush=True)


class DataGenerator:
    """A seeded generator of text with Zipf-distributed word frequencies and some Chinese."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
        random_words = (
            "".join(self.rng.choices(syllables, k=self.rng.randint(2, 5))) for _ in range(60_000)
        )
        self.words = list(dict.fromkeys(random_words))
        self.weights = list(accumulate(1 / (rank + 10) for rank in range(len(self.words))))

    def make_sentence(self, word_count=12):
        return " ".join(self.rng.choices(self.words, cum_weights=self.weights, k=word_count))

    def write_vault(self, directory, note_count):
        """Write `note_count` linked and tagged notes under `directory`, and return it."""
        for index in range(note_count):
            path = directory / f"Area {index % (note_count // 50)}" / f"Note {index}.md"
            path.parent.mkdir(parents=True, exist_ok=True)
            lines = [
                f"# {self.make_sentence(3)}",
                *(self.make_sentence() + "." for _ in range(self.rng.randint(3, 40))),
            ]
            lines.append(f"See [[Note {self.rng.randrange(note_count)}]] #tag{index % 20}")
            lines += ["".join(self.rng.choices("同步笔记文件设置搜索插件", k=40))] * (
                index % 10 == 0
            )
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return directory

    def make_calendar(self, first_offset):
        """Return a 2 MB calendar of 2,000 events, from `first_offset` days to a year from today.

        One event in 50 repeats weekly for ten weeks.
        """
        events = []
        for index in range(2000):
            day = TODAY + dt.timedelta(self.rng.randint(first_offset, 365))
            start = f";TZID=Europe/London:{day:%Y%m%d}T{self.rng.randint(8, 20):02}"
            lines = [
                f"DTEND{start}4500",
                f"UID:{self.rng.getrandbits(128):x}",
                f"LOCATION:{self.make_sentence(2)}",
                "DESCRIPTION:" + "\r\n ".join(self.make_sentence(9) for _ in range(10)),
            ]
            if index % 50 == 0:
                lines.append(f"RRULE:FREQ=WEEKLY;UNTIL={day + dt.timedelta(weeks=9):%Y%m%d}")
            events.append(make_event(self.make_sentence(3), f"{start}0000", *lines))
        return make_ics(*events).encode()

    def make_search_queries(self):
        """Return {label: query} for searching a vault written by `write_vault`."""
        rare_word, common_word, longest_word = (
            self.words[5000],
            self.words[20],
            max(self.words[:3000], key=len),
        )
        return make_queries(
            rare_word,
            common_word,
            f"{self.words[200]} {self.words[300]}",
            longest_word[1:-1],
            f"how is the {self.make_sentence(9)}",
        )

    def write_data_directory(self, data_directory, task_count, year_count, note_count):
        """Write tasks, a bin schedule, council files and notes to `data_directory`."""
        self.write_vault(data_directory / "notes", note_count)
        entries = [
            {
                "id": index + 1,
                "description": self.make_sentence(5),
                "priority": self.rng.choice(["low", "medium", "high"]),
            }
            | {"completed": self.rng.random() < 0.5, "created": f"{TODAY}T08:00:00+00:00"}
            | (
                {"due": str(TODAY + dt.timedelta(self.rng.randint(-30, 300)))}
                if index % 3 == 0
                else {}
            )
            for index in range(task_count)
        ]
        days = [
            TODAY + dt.timedelta(index)
            for index in range(-180 * year_count, 185 * year_count)
            if index % 7 < 3
        ]
        collections = [
            {"date": str(day), "types": [self.rng.choice(["general", "garden", "glass"])]}
            for day in days
        ]
        bins = {name: {"colour": "grey"} for name in ("general", "garden", "glass")} | {
            "food": {"repeat": "every monday"}
        }
        (data_directory / "tasks.json").write_text(json.dumps(entries, indent=2))
        (data_directory / "bin_days.json").write_text(
            json.dumps({"binTypes": bins, "collections": collections}, indent=2)
        )
        (data_directory / "council.ics").write_text(
            make_ics(*(make_event("Paper", str(day)) for day in days)), newline=""
        )
        (data_directory / "council.csv").write_text(
            "date,bin\n" + "".join(f"{day},Paper\n" for day in days)
        )
        (data_directory / "notes/Car.md").write_text(
            f"- [ ] Book the MOT 📅 {TODAY}\n", encoding="utf-8"
        )

    def write_recurring_tasks(self, data_directory):
        """Create `data_directory` with 300 open tasks, 60 of them recurring."""
        repeats = ["daily", "weekly", "every mon, thu", "every 2 weeks", "monthly", "yearly"]
        entries = []
        for index in range(300):
            day_offset = self.rng.randint(0, 6) if index < 60 else self.rng.randint(-20, 200)
            entry = {"id": index + 1, "description": self.make_sentence(4)}
            entry["due"] = str(TODAY + dt.timedelta(day_offset if index else 0))
            entries.append(entry | ({"repeat": repeats[index % 6]} if index < 60 else {}))
        data_directory.mkdir()
        (data_directory / "tasks.json").write_text(json.dumps(entries, indent=2))
        (data_directory / "bin_days.json").write_text(
            '{"binTypes": {"food": {"repeat": "every monday"}}}'
        )

    def write_task_history(self, data_directory):
        """Create `data_directory` with ten daily tasks that have an assignee rotation.

        Each has five years of completions, with about 5% of occurrences missed.
        """
        entries = []
        for index in range(10):
            dates = {}
            for days_ago in range(1, 5 * 365):
                day, assignee = TODAY - dt.timedelta(days_ago), self.rng.choice(["Sam", "Alex"])
                is_missed = self.rng.random() < 0.05
                outcome = {"missed": True} if is_missed else {"completedAt": f"{day}T09:00:00"}
                dates[str(day)] = {"who": [assignee]} | outcome
            entry = {"id": index + 1, "description": self.make_sentence(3), "repeat": "every day"}
            entries.append(entry | {"due": str(TODAY), "who": ["Sam", "Alex"], "dates": dates})
        data_directory.mkdir()
        (data_directory / "tasks.json").write_text(json.dumps(entries, indent=2))
        (data_directory / "bin_days.json").write_text(
            '{"binTypes": {"food": {"repeat": "every monday"}}}'
        )


def make_queries(rare_word, common_word, two_words, substring, question):
    """Return {label: query} for the arguments and for three fixed queries."""
    word_queries = {"rare word": rare_word, "common word": common_word, "two words": two_words}
    return word_queries | {
        "no hit": "qzxwvk",
        "part of a word": substring,
        "Chinese": "同步",
        "long question": question,
        "symbol": "*",
    }


class Case(NamedTuple):
    label: str  # Starts with the tool name.
    arguments: dict
    needs_undo: bool = False  # Undo after each timed call, so that the data is unchanged.

    @property
    def tool(self):
        return self.label.partition(",")[0]


def list_cases(data_directory, generator):
    """Return the Cases for every tool, with arguments valid for `data_directory`."""
    tasks = json.loads((data_directory / "tasks.json").read_text())
    open_task = next(task for task in tasks if not task["completed"])
    note_path, repo_arguments = "Area 0/Note 0.md", {"owner": "octo", "repo": "kettle"}
    read_cases = {
        "get_upcoming_collections": {},
        "get_next_collection": {},
        "get_bin_types": {},
        "list_tasks": {},
        "list_tasks, by words": {"query": generator.words[30]},
        "list_tasks, in_notes": {"in_notes": "/"},
        "get_agenda": {},
        "get_agenda, a week": {"days": 7},
        "list_notes": {},
        "read_note": {"filename": note_path},
        "read_notes": {},
        "search_notes": {"query": generator.make_sentence(2)},
        "weather": {},
        "weather, tonight": {"date": "tonight"},
        "get_repo": repo_arguments,
        "get_repo, README": repo_arguments | {"path": "README"},
        "get_repo, release": repo_arguments | {"show": "release"},
        "list_issues": repo_arguments,
        "get_issue": repo_arguments | {"number": 9},
        "search_github": {"query": "is:issue leak"},
    }
    write_cases = {
        "create_task": {"description": "New", "due": "friday"},
        "create_task, after an outside edit": {"description": "New", "due": "friday"},
        "complete_task": {"taskId": open_task["id"]},
        "complete_task, by words": {"match": open_task["description"]},
        "complete_task, a checkbox": {"match": "book the MOT"},
        "update_task": {"taskId": open_task["id"], "due": "in 2 years"},
        "set_bin": {"bin_type": "food", "repeat": "every tuesday"},
        "move_collections": {"date": "today", "until": "in 6 days", "shift_days": 1},
        "import_calendar": {"path": "council.ics", "bins": "Paper"},
        "import_calendar, CSV": {"path": "council.csv", "bins": "Paper"},
        "set_location": {"city": "Leeds"},
        "create_note": {"filename": "Area 0/New", "content": generator.make_sentence(100)},
        "save_note": {"title": note_path, "content": generator.make_sentence(100)},
        "edit_note": {"filename": note_path, "append": "More"},
        "edit_note, after an outside edit": {"filename": note_path, "append": "More"},
        "edit_note, a property": {"filename": note_path, "properties": '["status: read"]'},
        "edit_note, the daily note": {"filename": "daily", "append": "More"},
        "rename_note": {"filename": note_path, "new_name": "Renamed"},
        "rename_note, a directory": {"filename": "Area 1/", "new_name": "Archive/Area 1/"},
        "delete_note": {"filename": note_path},
    }
    return [
        *(Case(label, arguments) for label, arguments in read_cases.items()),
        *(Case(label, arguments, needs_undo=True) for label, arguments in write_cases.items()),
        Case("export_calendar", {}),
        Case(
            "create_task, once exported", {"description": "New", "due": "friday"}, needs_undo=True
        ),
    ]


def edit_externally(data_directory, case):
    """Modify the file that `case` is about to write, as an external editor would."""
    path = data_directory / (
        "tasks.json" if case.tool == "create_task" else "notes/Area 0/Note 0.md"
    )
    data = path.read_bytes()
    path.write_bytes(data[:-1] if data.endswith(b"\n\n") else data + b"\n")


def time_case(data_directory, call_tool, time_baseline, case, round_count):
    """Run `case` up to `round_count` times, and return (call, baseline, undo) times in ms."""
    times, baseline_times, undo_times = [], [], []
    deadline = math.inf
    while len(times) < min(4, round_count) or (
        len(times) < round_count and time.monotonic() < deadline
    ):
        # Precede a task write with another server write, unless the case is an external edit.
        is_external_edit = "outside" in case.label
        is_primed = (
            times and case.tool.endswith("_task") and not is_external_edit and round_count > 3
        )
        if is_primed:
            call_tool("create_task", description="Before")
        if is_external_edit:
            edit_externally(data_directory, case)
        times.append(time_call(call_tool, case.tool, **case.arguments))
        baseline_times.append(time_baseline())
        if case.needs_undo:
            undo_times.append(time_call(call_tool, "undo"))
            if is_primed:
                call_tool("undo")
            if round_count > 3:  # Reload the files that undo restored.
                call_tool("list_tasks", status="done")
                call_tool("get_bin_types")
        deadline = min(deadline, time.monotonic() + 1.5)
    return times, baseline_times, undo_times


@contextmanager
def connect_stdio(data_directory, settings):
    """Start a stdio server, and yield (tool call function, baseline timer, round count)."""
    with (
        ServerProcess(data_directory, **settings) as household_server,
        ServerProcess(data_directory, BASELINE_COMMAND) as baseline_server,
    ):
        yield (
            household_server.call,
            lambda: min(time_call(baseline_server.call, "empty") for _ in range(2)),
            200,
        )


@contextmanager
def connect_http(data_directory, settings):
    """Start an HTTP server, and yield (tool call function, baseline timer, round count)."""
    environment = make_minimal_environment(
        data_directory, HOUSEHOLD_TOKEN="benchmark-secret-token", **settings
    )
    headers = {
        "Authorization": "Bearer benchmark-secret-token",
        "Accept": "application/json, text/event-stream",
    }
    command = [*SERVER_COMMAND, "--http", "0"]

    def call_tool(tool_name, /, **arguments):
        params = {"name": tool_name, "arguments": arguments}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        result = http_client.post(url, json=message).json()["result"]
        assert not result.get("isError"), result
        return result["content"][0]["text"]

    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process,
        httpx2.Client(headers=headers, trust_env=False, timeout=120) as http_client,
        ServerProcess(data_directory, BASELINE_COMMAND) as baseline_server,
    ):
        url = re.search(r"http://\S+/mcp", process.stderr.readline())[0]
        try:
            yield (
                call_tool,
                lambda: min(time_call(baseline_server.call, "empty") for _ in range(2)),
                50,
            )
        finally:
            process.kill()


@contextmanager
def connect_shell(data_directory, settings):
    """Yield (tool call function, baseline timer, round count) for command-line calls.

    The baseline is the startup time of the baseline server.
    """

    def call_tool(tool_name, /, **arguments):
        pairs = [f"{key}={value}" for key, value in arguments.items()]
        result = run_cli(data_directory, tool_name, *pairs, **settings)
        assert result.returncode == 0, result

    baseline_ms = median(
        time_call(start_and_list_tools, data_directory, BASELINE_COMMAND) for _ in range(5)
    )
    yield call_tool, lambda: baseline_ms, 2


def time_tools(title, connect, data_directories, generator, settings):
    """Print the time of every Case on each of `data_directories`, using transport `connect`."""
    results = defaultdict(list)
    for data_directory in data_directories.values():
        all_undo_times, all_baseline_times = [], []
        with connect(data_directory, settings) as (call_tool, time_baseline, round_count):
            for case in list_cases(data_directory, generator):
                (first_ms, *times), baseline_times, undo_times = time_case(
                    data_directory, call_tool, time_baseline, case, round_count
                )
                if case.tool == "list_notes" and round_count > 3:  # it starts the first index
                    wait_for_index(call_tool)
                results[case.label] += [
                    median(times),
                    median(times) / median(baseline_times),
                    first_ms,
                ]
                all_undo_times += undo_times
                all_baseline_times += baseline_times
        (data_directory / "household.ics").unlink()
        undo_ms, baseline_ms = median(all_undo_times), median(all_baseline_times)
        results["undo"] += [undo_ms, undo_ms / baseline_ms, all_undo_times[0]]
        results["(bare server)"] += [baseline_ms, 1, ""]
    units = ("ms", "x bare", "first")
    print_row(
        f"\nTools, {title}", *(f"{size} {unit}" for size in data_directories for unit in units)
    )
    for label, cells in results.items():
        print_row(label, *cells)


def time_recurring_tasks(title, data_directory, settings):
    """Print the times and response sizes of the task and agenda tools on `data_directory`."""
    print_row(f"\n{title}", "ms", "x bare", "bytes")
    cases = [
        Case("get_agenda", {}),
        Case("get_agenda, a week", {"days": 7}),
        Case("get_agenda_view, a week", {"days": 7}),
        Case("list_tasks", {}),
        Case("list_tasks, three weeks' history", {"since": "3 weeks ago"}),
        Case("complete_task", {"taskId": 1}, needs_undo=True),
        Case("export_calendar", {}),
    ]
    with connect_stdio(data_directory, settings) as (call_tool, time_baseline, round_count):
        for case in cases:
            times, baseline_times, _ = time_case(
                data_directory, call_tool, time_baseline, case, round_count
            )
            response_bytes = len(call_tool(case.tool, **case.arguments).encode())
            print_row(
                case.label, median(times), median(times) / median(baseline_times), response_bytes
            )


def time_merge(root_directory, source_directory):
    """Print the time to read the tasks of `source_directory`, alone and with a conflicted copy."""
    tasks = json.loads((source_directory / "tasks.json").read_bytes())

    def time_first_read(edited_count):
        data_directory = Path(tempfile.mkdtemp(dir=root_directory))
        with ServerProcess(data_directory) as process:
            process.call("create_task", description="Loads the code")
            (data_directory / "tasks.json").write_text(json.dumps(tasks, indent=2))
            if edited_count:
                edit = {"place": "Shed", "modified": f"{TODAY}T00:00:00+00:00"}
                copy = [task | edit for task in tasks[:edited_count]] + tasks[edited_count:]
                (data_directory / "tasks (1).json").write_text(json.dumps(copy, indent=2))
            return time_call(process.call, "list_tasks", limit=1)

    print_row(f"\nFirst read of {len(tasks):,} tasks", "ms", "x one file")
    times = {
        count: median(time_first_read(count) for _ in range(3)) for count in (0, 10, len(tasks))
    }
    for count, elapsed_ms in times.items():
        label = f"with a copy in which {count:,} differ" if count else "one file"
        print_row(label, elapsed_ms, elapsed_ms / times[0])


def measure_cli_cpu(data_directory, *arguments):
    """Return the CPU seconds of one shell call with `arguments`, including its worker process."""
    start_times = os.times()
    run_cli(data_directory, *arguments).check_returncode()
    end_times = os.times()
    return sum(end_times[2:4]) - sum(start_times[2:4])


def time_calendars(title, data_directory, service, calendars):
    """Print the times of the tools that read `calendars`, served as subscriptions by `service`."""
    print_row(f"\n{title}", "ms", "x bare", "first", "bytes")
    paths = [f"/{data_directory.name}/{index}.ics" for index in range(len(calendars))]
    service.routes |= dict(zip(paths, calendars, strict=True))
    settings = {"HOUSEHOLD_CALENDARS": " ".join(service.url + path for path in paths)}
    appointment = {"description": "Vet", "due": "tomorrow 3pm", "event": True}
    cases = [
        Case("get_agenda, a week", {"days": 7}),
        Case("get_agenda_view, a week", {"days": 7}),
        Case("list_tasks, a query", {"query": "half term"}),
        Case("create_task, an appointment", appointment, needs_undo=True),
    ]
    with connect_stdio(data_directory, settings) as (call_tool, time_baseline, round_count):
        print_row("get_agenda, nothing cached", time_call(call_tool, "get_agenda", days=7))
        while "Missing calendar" in call_tool("get_agenda"):
            time.sleep(0.1)
        for case in cases:
            (first_ms, *times), baseline_times, _ = time_case(
                data_directory, call_tool, time_baseline, case, round_count
            )
            response_bytes = len(str(call_tool(case.tool, **case.arguments)).encode())
            ratio = median(times) / median(baseline_times)
            print_row(case.label, median(times), ratio, first_ms, response_bytes)
    (data_directory / "feed.ics").write_bytes(calendars[0])
    import_arguments = "import_calendar", "path=feed.ics", "kind=events"
    cpu_seconds = median(
        measure_cli_cpu(data_directory, *import_arguments) - measure_cli_cpu(data_directory, "undo")
        for _ in range(3)
    )
    print_row(f"CPU to load {len(calendars[0]) / 1e6:.1f} MB", cpu_seconds * 1000)


def start_and_list_tools(data_directory, command, **settings):
    with ServerProcess(data_directory, command, **settings) as process:
        return process.call_method("tools/list")


def time_startup(data_directory):
    """Print the startup time and memory of each launch method, relative to the baseline."""
    host_config = json.loads(run_cli(data_directory, "--config", "cursor").stdout)
    server_config = host_config["mcpServers"]["household"]
    launch_commands = {
        "python server.py": SERVER_COMMAND,
        "as --config prints": [server_config["command"], *server_config["args"]],
    }
    if installed_path := shutil.which("household-mcp"):
        launch_commands["installed"] = [installed_path]

    def measure_memory(command):
        with ServerProcess(data_directory, command, **server_config["env"]) as process:
            process.call_method("tools/list")
            return get_resident_memory(process)

    def list_mcpvault_tools():
        with start_mcpvault(data_directory, data_directory / "notes") as process:
            process.call_method("tools/list")

    actions = {"(bare server)": partial(start_and_list_tools, data_directory, BASELINE_COMMAND)}
    for launch_method, command in launch_commands.items():
        actions[f"{launch_method}, to tools/list"] = partial(
            start_and_list_tools, data_directory, command, **server_config["env"]
        )
        run_shell_command = partial(
            run_cli, data_directory, "list_tasks", command=command, **server_config["env"]
        )
        actions[f"{launch_method}, shell list_tasks"] = run_shell_command
    if shutil.which("mcpvault"):
        actions["mcpvault, start to tools/list"] = list_mcpvault_tools
    samples = [list(map(time_call, actions.values())) for _ in range(15)]
    times = dict(zip(actions, map(median, zip(*samples, strict=True)), strict=True))
    print_row("\nStart", "ms", "x bare")
    for label, elapsed_ms in times.items():
        print_row(label, elapsed_ms, elapsed_ms / times["(bare server)"])
    baseline_mib = measure_memory(BASELINE_COMMAND)
    for launch_method, command in launch_commands.items():
        memory_mib = measure_memory(command)
        print_row(f"{launch_method}, memory in MiB", memory_mib, memory_mib / baseline_mib)
    print_row(
        "tools/list, bytes",
        len(json.dumps(start_and_list_tools(data_directory, SERVER_COMMAND), separators=",:")),
    )


def start_mcpvault(data_directory, vault):
    command = shutil.which("mcpvault")
    return command and ServerProcess(data_directory, [command, str(vault)], PATH=os.environ["PATH"])


def get_resident_memory(process):
    """Return the resident set size of `process` in MiB."""
    ps_result = subprocess.run(
        ["ps", "-o", "rss=", "-p", str(process.process.pid)], capture_output=True, check=True
    )
    return int(ps_result.stdout) / 1024


def wait_for_index(call_tool):
    """Return when the search index of the server behind `call_tool` covers every note."""
    while "being indexed" in call_tool("list_notes", limit=1):
        time.sleep(2)


def time_search(label, data_directory, vault, queries):
    """Print search times for `queries` on `vault`, compared with mcpvault and ripgrep."""

    def print_comparison(name, household_ms, mcpvault_ms, *extra_cells):
        speedup = mcpvault_ms and mcpvault_ms / household_ms
        print_row(name, household_ms, mcpvault_ms or "", speedup or "", *extra_cells)

    def time_query(process, query, round_count=1):
        return process and median(
            time_call(process.call, "search_notes", query=query, limit=5)
            for _ in range(round_count)
        )

    print_row(f"\nSearch, {label}", "ms", "mcpvault ms", "x faster", "ripgrep ms")
    first_query_times = []
    build_times = []
    for _ in range(4):
        with ServerProcess(data_directory, HOUSEHOLD_NOTES=str(vault)) as household_server:
            first_query_times.append(time_query(household_server, queries["rare word"]))
            build_times.append(time_call(wait_for_index, household_server.call))
    with (
        ServerProcess(data_directory, HOUSEHOLD_NOTES=str(vault)) as household_server,
        ExitStack() as stack,
    ):
        mcpvault_server = (
            mcpvault_process := start_mcpvault(data_directory, vault)
        ) and stack.enter_context(mcpvault_process)
        mcpvault_first_ms, _ = (
            time_query(mcpvault_server, queries["rare word"]),
            time_query(household_server, queries["rare word"]),
        )
        speedups = []
        for name, query in queries.items():
            command = ["rg", "-ilF", "--glob=*.md", query, str(vault)]
            ripgrep_ms = shutil.which("rg") and median(
                time_call(subprocess.run, command, capture_output=True) for _ in range(3)
            )
            household_ms, mcpvault_ms = (
                time_query(household_server, query, 11),
                time_query(mcpvault_server, query, 3),
            )
            print_comparison(name, household_ms, mcpvault_ms, ripgrep_ms or "")
            speedups.append((mcpvault_ms or 0) / household_ms)
        if mcpvault_server:
            print_row("x faster: median, worst", median(speedups), min(speedups))
        words = [*re.findall(r"[a-z]{4,}", query) for query in queries.values()]
        search_two_words = partial(
            household_server.call, "search_notes", query=queries["two words"]
        )
        base_query_ms = median(time_call(search_two_words) for _ in range(11))
        expanded_query_ms = median(time_call(search_two_words, also=words[-10:]) for _ in range(11))
        print_row(
            "two words, with ten in also; x without",
            expanded_query_ms,
            expanded_query_ms / base_query_ms,
        )
        print_row(
            "get_agenda", median(time_call(household_server.call, "get_agenda") for _ in range(11))
        )
        print_comparison("first after a restart", median(first_query_times[1:]), mcpvault_first_ms)
        print_comparison("first ever", first_query_times[0], mcpvault_first_ms)
        print_row("until the index is complete", first_query_times[0] + build_times[0])
        print_row(
            "memory after searching, MiB",
            get_resident_memory(household_server),
            get_resident_memory(mcpvault_server) if mcpvault_server else "",
        )
    # Without .state, the server treats the data directory as new and has no search index.
    shutil.rmtree(data_directory / ".state")
    with ServerProcess(data_directory, HOUSEHOLD_NOTES=str(vault)) as household_server:
        household_server.send_tool_call("search_notes", query="anything")
        print_row(
            "list_tasks while the index is built",
            median(time_call(household_server.call, "list_tasks") for _ in range(20)),
        )
        household_server.receive_tool_result()
        wait_for_index(household_server.call)
        print_row("memory after building the index, MiB", get_resident_memory(household_server))


def sample_queries(vault, rng):
    """Return {label: query} with one typical query of each type.

    Terms are sampled from `vault` with `rng`, so that search cannot be tuned to fixed queries.
    """
    paths = sorted(vault.rglob("*.md"))
    texts = [path.read_text("utf-8", "replace") for path in rng.sample(paths, min(300, len(paths)))]
    document_frequencies = Counter(
        word for text in texts for word in set(re.findall(r"[a-z]{5,}", text.lower()))
    )
    words = [word for word, _ in document_frequencies.most_common(2000)]
    sentences = [*re.findall(r"(?:[A-Za-z]+ ){11}[a-z]+", text) for text in texts]
    long_word = rng.choice([word for word in words[100:] if len(word) > 7])
    choose_word = partial(rng.choice, words[20:400])
    return {
        "rare word": rng.choice(words[1000:]),
        "common word": rng.choice(words[:20]),
        "two words": f"{choose_word()} {choose_word()}",
        "a note's name": re.sub(r"\W+", " ", rng.choice(paths).stem),
        "no hit": "qzxwvk",
        "part of a word": long_word[1:-1],
        "typo": long_word[:3] + long_word[4:],
        "long question": f"how {rng.choice(sentences)}",
        "phrase": '"{} {}"'.format(*rng.choice(sentences).split()),
        "-word": f"{choose_word()} -{choose_word()}",
        "OR": f"{choose_word()} OR {choose_word()}",
        "path:": f"path:{rng.choice(paths).parent.name.split()[-1]} {choose_word()}",
        "[property]": f"[tags] {choose_word()}",
        "[[link]]": f"[[{rng.choice(paths).stem}]]",
    }


def evaluate_cranfield(source_directory, data_directory):
    """Print nDCG@10 for the test collection in `source_directory`.

    Each abstract becomes a note with its title as the heading. Queries are numbered in file order,
    and grades 1 to 4 count as relevant. An optional also.json in `source_directory` contains a list
    of expansion terms for each of the first queries.
    """
    (data_directory / "notes").mkdir(parents=True)
    for entry in re.split(r"(?m)^\.I ", (source_directory / "cran.all.1400").read_text())[1:]:
        number, title, *_, abstract = re.split(r"(?m)^\.[TABW]\s", entry, maxsplit=4)
        (data_directory / f"notes/{int(number)}.md").write_text(
            f"# {' '.join(title.split())}\n\n{abstract}"
        )
    queries = [
        " ".join(entry.split(".W")[1].split())
        for entry in (source_directory / "cran.qry").read_text().split(".I ")[1:]
    ]
    relevant_documents = defaultdict(set)
    for query, number, grade in map(
        str.split, (source_directory / "cranqrel").read_text().strip().splitlines()
    ):
        relevant_documents[int(query)] |= {number} if 1 <= int(grade) <= 4 else set()

    def compute_ndcg(process, pattern, query_count=None, expansion_terms=()):
        """Return the formatted mean nDCG@10 of `process` on the first `query_count` queries.

        `pattern` extracts document ids from a response, and `expansion_terms` contains the `also`
        argument of each query.
        """
        ndcg_scores = []
        for number, query in enumerate(queries[:query_count], 1):
            extra_arguments = {"also": expansion_terms[number - 1]} if expansion_terms else {}
            result_ids = re.findall(
                pattern, process.call("search_notes", query=query, limit=10, **extra_arguments)
            )
            ideal_dcg = sum(
                1 / math.log2(rank + 2) for rank in range(min(10, len(relevant_documents[number])))
            )
            ranks = [
                rank
                for rank, document_id in enumerate(result_ids)
                if document_id in relevant_documents[number]
            ]
            ndcg_scores.append(sum(1 / math.log2(rank + 2) for rank in ranks) / ideal_dcg)
        return f"{mean(ndcg_scores):.3f}"

    with ServerProcess(data_directory) as household_server, ExitStack() as stack:
        mcpvault_server = (
            mcpvault_process := start_mcpvault(data_directory, data_directory / "notes")
        ) and stack.enter_context(mcpvault_process)
        compute_household_ndcg = partial(compute_ndcg, household_server, r"(?m)^(\d+)\.md")
        print_row(f"\n{source_directory.name}", "ours", "mcpvault")
        print_row(
            "nDCG@10",
            compute_household_ndcg(),
            compute_ndcg(mcpvault_server, r'"(\d+)\.md"') if mcpvault_server else "",
        )
        if (source_directory / "also.json").exists():
            expansion_terms = json.loads((source_directory / "also.json").read_text())
            print_row(
                f"first {len(expansion_terms)} queries",
                compute_household_ndcg(len(expansion_terms)),
            )
            print_row(
                "the same, with also", compute_household_ndcg(len(expansion_terms), expansion_terms)
            )


def main():
    """Generate the test data, and run the benchmarks selected on the command line."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument(
        "--vault", type=Path, action="append", default=[], help="directory of a real vault"
    )
    parser.add_argument(
        "--cranfield",
        type=Path,
        action="append",
        default=[],
        help="test collection in the format of olivernn/cranfield's data/cran",
    )
    parser.add_argument(
        "--only",
        default="start,chores,merge,calendars,stdio,http,shell,search",
        help="comma-separated benchmarks to run",
    )
    parser.add_argument(
        "--sizes", default="small,large", help="sizes of the generated data directories"
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    benchmark_names = set(options.only.split(",")) - {""}
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(MockHttpService()) as service,
    ):
        root_directory, generator = Path(temporary_directory), DataGenerator(options.seed)
        data_directories = {
            size: root_directory / size for size in options.sizes.split(",") if benchmark_names
        }
        for size, data_directory in data_directories.items():
            generator.write_data_directory(data_directory, *SIZES[size])
        readme = base64.b64encode(generator.make_sentence(300).encode()).decode()
        service.routes |= make_default_routes(str(TODAY))
        service.routes["/repos/octo/kettle/readme"] = {"encoding": "base64", "content": readme}
        url_variables = "GITHUB_API_URL", "OPEN_METEO_URL", "OPEN_METEO_GEOCODING_URL"
        settings = dict.fromkeys(url_variables, service.url) | {"HOUSEHOLD_CITY": "Leeds"}
        if "start" in benchmark_names:
            time_startup(data_directories["small"])
        if "chores" in benchmark_names:
            generator.write_recurring_tasks(root_directory / "chores")
            time_recurring_tasks(
                "300 open tasks, 60 repeating", root_directory / "chores", settings
            )
            generator.write_task_history(root_directory / "history")
            time_recurring_tasks(
                "Ten daily chores, five years", root_directory / "history", settings
            )
        for data_directory in data_directories.values() if "merge" in benchmark_names else ():
            time_merge(root_directory, data_directory)
        if "calendars" in benchmark_names:
            for label, first_offset in ("six years", -5 * 365), ("one year", 0):
                calendars = [generator.make_calendar(first_offset) for _ in range(5)]
                title = f"Five calendars, 10,000 events in {label}"
                time_calendars(title, root_directory / str(first_offset), service, calendars)
        for transport, connect in (
            ("stdio", connect_stdio),
            ("http", connect_http),
            ("shell", connect_shell),
        ):
            if transport in benchmark_names:
                time_tools(transport, connect, data_directories, generator, settings)
        if "search" in benchmark_names:
            vault = data_directories["large"] / "notes"
            time_search(
                "60,000 generated notes",
                root_directory / "search",
                vault,
                generator.make_search_queries(),
            )
        for index, vault in enumerate(options.vault):
            queries = sample_queries(vault, generator.rng)
            time_search(vault.name, root_directory / f"vault{index}", vault.resolve(), queries)
        for index, collection in enumerate(options.cranfield):
            evaluate_cranfield(collection, root_directory / f"collection{index}")


if __name__ == "__main__":
    main()
