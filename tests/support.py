"""Shared by the tests and the benchmark: an SDK client, a server process and a mock HTTP server."""

import datetime as dt
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from mcp import Client

import server

ROOT = Path(__file__).resolve().parent.parent
SERVER_COMMAND = [sys.executable, str(ROOT / "server.py")]


class HouseholdClient:
    """An SDK client connected to an in-process server, with access to its data directory.

    The server's clock is fixed at 09:00 UTC on Monday 2027-01-04 until `set_clock` is called.
    """

    def __init__(self, path, connect, state, mode="auto", extensions=None, **settings):
        """Start a server with data directory `path` and state directory `state`.

        `connect` takes an SDK client, built with `mode` and `extensions`, and returns a blocking
        portal and the connected session. In `settings`, `zone` and `http_timeout` are passed to
        `server.Context`, and all other keys to `server.Settings`.
        """
        self.path = path
        self.now = dt.datetime(2027, 1, 4, 9, tzinfo=dt.UTC).timestamp()
        context_options = {
            name: settings.pop(name) for name in ("zone", "http_timeout") if name in settings
        }
        directories = {"notes_directory": path / "notes", "state_directory": state}
        self.context = server.Context(
            settings=server.Settings(data_directory=path, **directories | settings),
            **{"zone": dt.UTC, "clock": lambda: self.now} | context_options,
        )
        self.notes = self.context.settings.notes_directory
        # Lets a subprocess share the state directory, as a process on the same computer does.
        self.environment = {"HOUSEHOLD_STATE": str(state)}
        self.portal, self.session = connect(
            Client(server.build_server(self.context), mode=mode, extensions=extensions)
        )

    @property
    def state_directory(self):
        """The data directory's private state directory. It exists once a call has created it."""
        return self.context.get_service(server.PrivateState).directory

    def set_clock(self, timestamp):
        """Set the clock to the ISO 8601 `timestamp` in the server's time zone, and return self."""
        local_time = dt.datetime.fromisoformat(timestamp).replace(tzinfo=self.context.zone)
        self.now = local_time.timestamp()
        return self

    def get_result(self, tool_name, /, **arguments):
        """Call `tool_name` with `arguments` and return (response text, is_error).

        Assert that the response is within the size limit and reports no internal error.
        """
        result = self.portal.call(self.session.call_tool, tool_name, arguments)
        [content] = result.content
        assert len(content.text) <= 20_000, (tool_name, arguments)
        assert "Internal error" not in content.text, (tool_name, arguments)
        return content.text, result.is_error

    def call(self, tool_name, /, **arguments):
        """Call `tool_name` with `arguments`, assert success, and return the response text."""
        text, is_error = self.get_result(tool_name, **arguments)
        assert not is_error, text
        return text

    def expect_error(self, tool_name, /, **arguments):
        """Assert that `tool_name` fails and modifies no user file. Return the error message."""
        files_before = self.read_files()
        text, is_error = self.get_result(tool_name, **arguments)
        assert is_error, text
        assert self.read_files() == files_before
        return text

    def get_view_data(self, tool_name, /, **arguments):
        """Call the view tool `tool_name`, assert success, and return its structured content."""
        result = self.portal.call(self.session.call_tool, tool_name, arguments)
        assert not result.is_error, result.content
        return result.structured_content

    def list_open_rows(self, **arguments):
        """Return the get_agenda_view rows that are neither completed nor missed, sorted by date."""
        rows = self.get_view_data("get_agenda_view", **arguments)["rows"]
        open_rows = [row for row in rows if row["state"] in ("open", "past")]
        return sorted(open_rows, key=lambda row: row["date"])

    def list_tools(self):
        return self.portal.call(self.session.list_tools).tools

    def write(self, relative_path, content):
        """Write `content` to `relative_path` in the data directory, and return the full path.

        `content` that is neither str nor bytes is serialized as JSON.
        """
        path = self.path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, relative_path):
        """Return the text of `relative_path` in the data directory, with line endings unchanged."""
        return (self.path / relative_path).read_bytes().decode()

    def read_json(self, relative_path):
        return json.loads(self.read(relative_path))

    def read_task_entries(self):
        """Return the entries of tasks.json without `modified`, which every write changes."""
        return [
            {key: value for key, value in entry.items() if key != "modified"}
            for entry in self.read_json("tasks.json")
        ]

    def read_files(self):
        """Return {relative path: bytes} for the user's files in the data directory.

        Top-level names that start with a dot hold the server's internal state and are excluded.
        """
        paths = {
            path.relative_to(self.path).as_posix(): path
            for path in self.path.rglob("*")
            if path.is_file()
        }
        return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(".")}

    def list_collections(self, start="today", days=30):
        """Return the collections from `start` to `days` days later as {ISO date: rest of line}."""
        lines = self.call("get_upcoming_collections", start=start, days_ahead=days).splitlines()
        return {line[4:14]: line[14:].removeprefix(": ") for line in lines if line[4:8].isdigit()}


def make_minimal_environment(data_directory, **variables):
    """Return the minimal environment that an MCP host passes, updated with `variables`.

    HOME is also set to `data_directory`, to isolate the process from the real home directory.
    """
    system_variables = {name: os.environ[name] for name in ("SYSTEMROOT",) if name in os.environ}
    directories = dict.fromkeys(("HOME", "USERPROFILE", "HOUSEHOLD_HOME"), str(data_directory))
    return system_variables | directories | variables


def run_cli(data_directory, *arguments, command=SERVER_COMMAND, stdin="", **variables):
    """Run `command` with `arguments` on `data_directory`, and return the CompletedProcess.

    `stdin` is the input text, and `variables` are additional environment variables.
    """
    return subprocess.run(
        [*command, *arguments],
        env=make_minimal_environment(data_directory, **variables),
        check=False,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
        cwd="/",
        input=stdin,
    )


def wait_until(get_value, timeout_seconds=30, poll_seconds=0.02):
    """Poll `get_value` until it returns a truthy value, and return that."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"no result within {timeout_seconds} s"
        time.sleep(poll_seconds)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_daemon(program, arguments, port, directory):
    """Run `program` with `arguments` in `directory`, and yield once it listens on `port`.

    The test is skipped if `program` is not on PATH.
    """
    if not (executable_path := shutil.which(program)):
        pytest.skip(f"this test needs {program} on PATH")

    def is_listening():
        assert process.poll() is None, log_path.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    log_path = directory / f"{program}.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [executable_path, *arguments],
            cwd=directory,
            env=make_minimal_environment(directory),
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):
        try:
            wait_until(is_listening)
            yield
        finally:
            process.kill()


class ServerProcess:
    """A server subprocess driven with raw JSON-RPC over stdio, so that calls can be pipelined."""

    def __init__(self, data_directory, command=SERVER_COMMAND, preexec_fn=None, **variables):
        """Start `command` on `data_directory` and complete the MCP initialization handshake.

        `preexec_fn` is passed to Popen, and `variables` are additional environment variables.
        """
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = make_minimal_environment(data_directory, **variables)
        self.process = subprocess.Popen(
            command, cwd="/", env=environment, preexec_fn=preexec_fn, **pipes
        )
        self.last_request_id = 0
        client_info = {"name": "test", "version": "0"}
        self.call_method(
            "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client_info
        )
        self.send_message({"method": "notifications/initialized"})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for pipe in self.process.stdout, self.process.stderr, self.process.stdin.raw:
            pipe.close()

    def send_message(self, message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def send_request(self, method, **params):
        self.last_request_id += 1
        self.send_message({"id": self.last_request_id, "method": method, "params": params})

    def receive_message(self):
        return json.loads(self.process.stdout.readline())

    def call_method(self, method, **params):
        """Send a request for `method` with `params`, and return the next response's result."""
        self.send_request(method, **params)
        return self.receive_message()["result"]

    def send_tool_call(self, tool_name, /, **arguments):
        """Request `tool_name` with `arguments`, without waiting for the response."""
        self.send_request("tools/call", name=tool_name, arguments=arguments)

    def receive_tool_result(self):
        """Wait for the next response, and return (response text, is_error)."""
        result = self.receive_message()["result"]
        return result["content"][0]["text"], result.get("isError", False)

    def call(self, tool_name, /, **arguments):
        """Call `tool_name` with `arguments`, assert success, and return the response text."""
        self.send_tool_call(tool_name, **arguments)
        text, is_error = self.receive_tool_result()
        assert not is_error, text
        return text


class MockHttpService:
    """An HTTP server on the loopback interface that records each request in `requests`.

    `routes` maps a URL path to a body, a (status, body, headers) tuple, or a function that takes
    the request and returns either. A body other than bytes is serialized as JSON. A function that
    writes to `request.wfile` itself returns None.
    """

    def __init__(self):
        """Start serving at `self.url`, on an ephemeral port, in a daemon thread."""
        self.routes = {}
        self.requests = []
        self.shutdown_event = threading.Event()
        service = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                """Record the request and send its route's response, or 404 if it has no route."""
                url = urlsplit(self.path)
                request = SimpleNamespace(
                    method=self.command,
                    body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                    path=url.path,
                    query=dict(parse_qsl(url.query)),
                    headers=self.headers,
                    port=self.client_address[1],
                    wfile=self.wfile,
                )
                service.requests.append(request)
                route = service.routes.get(url.path, (404, {"message": "Not Found"}, {}))
                response = route(request) if callable(route) else route
                if response is None:  # The route has handled the connection itself.
                    self.close_connection = True
                    return
                if not isinstance(response, tuple):
                    response = (200, response, {})
                status, body, headers = response
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_DELETE = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # Suppress tracebacks: in several tests the client disconnects before the response ends.
        self.server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.005], daemon=True).start()

    def block_until_shutdown(self, _request):
        """Block until `close` is called. As a route, this simulates an unresponsive server."""
        self.shutdown_event.wait()

    def close(self):
        self.shutdown_event.set()
        self.server.shutdown()
        self.server.server_close()
