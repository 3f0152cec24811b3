"""Calls execute in request order, and a slow read does not block writes."""

import json
import re
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anyio
import httpx2
import pytest
from faults import intercept_disk, make_one_shot_hook
from support import SERVER_COMMAND, ServerProcess, make_minimal_environment

import server

HEADERS = {
    "Authorization": "Bearer a-long-random-t0ken",
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}


def acquire_write_lock(data_directory):
    """Lock `data_directory`, simulating a write in progress in another server process."""
    (data_directory / ".state").mkdir(parents=True, exist_ok=True)
    return server.open_locked_file(data_directory / ".state/lock", "ab")


def collect_responses(process, count):
    """Receive `count` responses from `process`, and return their texts in request order."""
    responses = {}
    while len(responses) < count:
        if "result" in (response := process.receive_message()):
            responses[response["id"]] = response["result"]["content"][0]["text"]
    return [responses[request_id] for request_id in sorted(responses)]


def cancel_request(process, request_id):
    process.send_message({"method": "notifications/cancelled", "params": {"requestId": request_id}})


def wait_until_received(process):
    """Block until the server has read every message sent to `process`.

    A ping bypasses the call queue, so its response confirms that earlier messages were read.
    """
    for _ in range(3):
        process.send_request("ping")
        while (response := process.receive_message()).get("id") != process.last_request_id:
            assert "result" not in response, "a tool call completed ahead of a blocked earlier call"


def start_call(client, tool_name, **arguments):
    return client.portal.start_task_soon(client.session.call_tool, tool_name, arguments)


def get_response_text(future):
    return future.result(20).content[0].text


def test_every_read_tool_observes_preceding_pipelined_write(tmp_path):
    with ServerProcess(tmp_path) as process:
        for index in range(4):
            token = f"word{index}x"
            for tool_name in "get_agenda", "list_tasks":
                process.send_tool_call(
                    "create_task", description=f"{tool_name} {token}", due="today"
                )
                process.send_tool_call(tool_name)
                assert f"{tool_name} {token}" in collect_responses(process, 2)[1]
            process.send_tool_call("create_note", filename=token, content=token)
            process.send_tool_call("search_notes", query=f'"{token}"')
            assert f"{token}.md" in collect_responses(process, 2)[1]
            process.send_tool_call("create_task", description=f"phone {token}", due="tomorrow")
            process.send_tool_call("export_calendar")
            collect_responses(process, 2)
            assert f"phone {token}".encode() in (tmp_path / "household.ics").read_bytes()


def test_cancelled_queued_call_is_skipped_and_order_is_preserved(tmp_path):
    with ServerProcess(tmp_path) as process:
        process.call("create_task", description="Kept")
        with acquire_write_lock(tmp_path):
            process.send_tool_call("create_task", description="Undone")
            process.send_tool_call("create_task", description="Cancelled")
            queued_request_id = process.last_request_id
            wait_until_received(process)
            cancel_request(process, queued_request_id)
            process.send_tool_call("list_tasks")
            process.send_tool_call("undo")
            wait_until_received(process)
        _, task_listing, undo_response = collect_responses(process, 3)
        assert "Undone" in task_listing and "Undone" in undo_response
        assert re.findall(r"\] (\w+)", process.call("list_tasks")) == ["Kept"]


def test_write_cancelled_after_start_completes_before_next_call(tmp_path):
    with ServerProcess(tmp_path) as process:
        process.call("create_task", description="Kept")
        with acquire_write_lock(tmp_path):
            process.send_tool_call("create_task", description="Begun")
            write_request_id = process.last_request_id
            wait_until_received(process)
            cancel_request(process, write_request_id)
            process.send_tool_call("list_tasks")
            list_request_id = process.last_request_id
            wait_until_received(process)
        while (response := process.receive_message())["id"] != list_request_id:
            pass
        assert "Begun" in response["result"]["content"][0]["text"]


@pytest.mark.parametrize(
    "read_tool_name", ["get_upcoming_collections", "get_bin_types", "get_agenda"]
)
def test_unresponsive_feed_does_not_block_write_or_undo(
    make_client, service, monkeypatch, read_tool_name
):
    monkeypatch.setattr(server, "AGENDA_TIMEOUT", 10)
    request_event = threading.Event()
    service.routes["/bins.ics"] = lambda request: (
        request_event.set() or service.block_until_shutdown(request)
    )
    client = make_client(feed_url=f"{service.url}/bins.ics")
    read_future = start_call(client, read_tool_name)
    assert request_event.wait(20)
    client.call("create_task", description="Mow")
    client.call("set_bin", bin_type="food", repeat="every friday")
    assert "food" in client.call("undo") and "Mow" in client.call("undo")
    assert not read_future.done()
    service.shutdown_event.set()
    read_future.result(20)


@contextmanager
def pause_during_read(client, file_name, tool_name, **arguments):
    """Start `tool_name` and yield its future while the call is blocked reading `file_name`."""
    paused_event, resume_event = threading.Event(), threading.Event()
    hook = make_one_shot_hook(
        lambda operation: operation.path.name == file_name,
        lambda: paused_event.set() or resume_event.wait(10),
    )
    with intercept_disk(client, hook, include_reads=True):
        future = start_call(client, tool_name, **arguments)
        try:
            assert paused_event.wait(20)
            yield future
        finally:
            resume_event.set()


@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [("search_notes", {"query": "boiler"}), ("list_notes", {}), ("get_agenda", {})],
)
def test_full_notes_scan_does_not_block_write_or_undo(client, tool_name, arguments):
    for index in range(150):
        client.write(f"notes/{index}.md", "boiler")
    with pause_during_read(client, "75.md", tool_name, **arguments) as first_future:
        second_future = start_call(client, tool_name, **arguments)
        client.call("create_note", filename="New", content="x")
        client.call("edit_note", filename="3", append="x")
        client.call("create_task", description="Mow")
        assert "Mow" in client.call("undo")
        assert not first_future.done()
    assert not first_future.result(20).is_error and not second_future.result(20).is_error


def test_search_observes_write_committed_during_index_build(client):
    for index in range(5):
        client.write(f"notes/{index}.md", "boiler")
    with pause_during_read(client, "2.md", "search_notes", query="boiler"):
        for index in range(5):
            client.call("edit_note", filename=str(index), find="boiler", replace="heater")
        search_future = start_call(client, "search_notes", query="heater")
    assert get_response_text(search_future).startswith("5 notes")


def make_request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def post_create_task(port, description, protocol_version):
    """POST a create_task call to `port`, and return the open socket without reading from it."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    arguments = {"description": description}
    request = make_request("tools/call", name="create_task", arguments=arguments)
    if protocol_version == "2026-07-28":
        request["params"]["_meta"] = meta
    body = json.dumps(request)
    headers = HEADERS | {"Host": f"127.0.0.1:{port}", "Content-Length": len(body)}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "create_task"}
    headers |= {"MCP-Protocol-Version": protocol_version}
    lines = ["POST /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall("\r\n".join([*lines, "", body]).encode())
    return connection


@pytest.fixture
def http_port(tmp_path):
    """Start a server with the HTTP transport on an ephemeral port, and yield the port."""
    environment = make_minimal_environment(tmp_path, HOUSEHOLD_TOKEN="a-long-random-t0ken")
    command = [*SERVER_COMMAND, "--http", "0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r":(\d+)/mcp", process.stderr.readline())[1])
        finally:
            process.kill()


@pytest.mark.parametrize("protocol_version", ["2025-06-18", "2026-07-28"])
def test_http_disconnect_cancels_queued_call(tmp_path, http_port, protocol_version):
    with httpx2.Client(headers=HEADERS, timeout=30) as client:

        def post_request(method, **params):
            url = f"http://127.0.0.1:{http_port}/mcp"
            return client.post(url, json=make_request(method, **params)).raise_for_status().text

        def wait_until_received():
            for _ in range(5):
                post_request("ping")

        with acquire_write_lock(tmp_path):
            first_connection = post_create_task(http_port, "Awaited", protocol_version)
            wait_until_received()
            with post_create_task(http_port, "Abandoned", protocol_version):
                wait_until_received()
            wait_until_received()
        with first_connection:
            task_listing = post_request("tools/call", name="list_tasks")
    assert "Awaited" in task_listing and "Abandoned" not in task_listing


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::", "192.0.2.7"])
def test_http_rejects_foreign_origin_on_every_bind_address(make_client, address):
    """The ASGI app is called directly, so no socket is bound to `address`."""
    app = server.build_http_app(make_client(http_token="a-long-random-t0ken").context, address)
    origins = ["http://other.invalid", "null", "http://localhost.other.invalid", "http://[", ""]

    async def assert_origins_rejected():
        transport = httpx2.ASGITransport(app)
        async with httpx2.AsyncClient(transport=transport, headers=HEADERS) as client:
            for origin in origins:
                response = await client.post("http://127.0.0.1:80/mcp", headers={"Origin": origin})
                assert response.status_code == 403, origin

    anyio.run(assert_origins_rejected)


def test_concurrent_get_service_constructs_one_instance(client):
    instances = []
    barrier = threading.Barrier(2)

    def make_service(_context):
        instances.append(object())
        with suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)  # passes only if both threads are constructing
        return instances[-1]

    with ThreadPoolExecutor(2) as executor:
        services = list(executor.map(client.context.get_service, [make_service] * 2))
    assert services == instances * 2
