"""Outbound HTTP requests: connection reuse, timeouts, size limits, caching and proxies."""

import gzip
import socket

import pytest
from samples import make_repo
from support import ServerProcess

import server

REPO_PATH = "/repos/octo/kettle"


def test_sequential_requests_reuse_one_connection(client, service):
    client.call("get_repo", owner="octo/kettle")
    client.call("weather", city="Leeds")
    assert len(service.requests) == 4 and len({request.port for request in service.requests}) == 1


@pytest.mark.parametrize(
    "response_prefix",
    [b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n", b"HTTP/1.1 200 OK\r\nX-Slow: "],
)
def test_timeout_applies_to_slowly_streamed_response(make_client, service, response_prefix):
    def stream_slowly(request):
        request.wfile.write(response_prefix)
        while not service.shutdown_event.wait(0.02):
            request.wfile.write(b"x")

    service.routes[REPO_PATH] = stream_slowly
    assert "did not respond within 0.3 s" in make_client(http_timeout=0.3).expect_error(
        "get_repo", owner="octo/kettle"
    )


@pytest.mark.parametrize("is_compressed", [False, True])
def test_oversized_response_body_is_rejected(client, service, is_compressed):
    body = b" " * (server.MAX_HTTP_BODY_BYTES + 1)
    service.routes[REPO_PATH] = (
        (200, gzip.compress(body), {"Content-Encoding": "gzip"}) if is_compressed else body
    )
    assert "limit of 8 MB" in client.expect_error("get_repo", owner="octo/kettle")


def test_redirect_loop_returns_error(client, service):
    service.routes[REPO_PATH] = 302, b"", {"Location": REPO_PATH}
    assert "redirected more than" in client.expect_error("get_repo", owner="octo/kettle")


def test_cache_evicts_oldest_response_when_full(client, service):
    for repo_name in "abcda":
        service.routes[f"/repos/octo/{repo_name}"] = make_repo(padding="x" * 5_000_000)
        client.call("get_repo", owner="octo", repo=repo_name)
    assert [request.path for request in service.requests].count("/repos/octo/a") == 2


def test_cached_response_expires_when_clock_moves_backward(client, service):
    client.call("get_repo", owner="octo/kettle")
    service.routes[REPO_PATH] = make_repo(description="Makes tea")
    assert "Makes tea" in client.set_clock("2027-01-03T09:00").call("get_repo", owner="octo/kettle")


def test_connection_failure_error_reports_service_name(make_client):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        client = make_client(
            geocoding_url=f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}",
            http_timeout=3,
        )
        assert "Cannot reach Open-Meteo" in client.expect_error("weather", city="Leeds")


def test_request_uses_http_proxy_variable(tmp_path, service):
    with ServerProcess(
        tmp_path, GITHUB_API_URL="http://github.invalid", HTTP_PROXY=service.url
    ) as process:
        assert "Boils water" in process.call("get_repo", owner="octo/kettle")


def test_unresponsive_service_does_not_block_other_tools(tmp_path, service):
    service.routes["/v1/search"] = service.block_until_shutdown
    with ServerProcess(
        tmp_path, OPEN_METEO_GEOCODING_URL=service.url, GITHUB_API_URL=service.url
    ) as process:
        for _ in range(60):
            process.send_tool_call("weather", city="Leeds")
        assert process.call("list_tasks") == "Tasks: none."
        assert "Boils water" in process.call("get_repo", owner="octo/kettle")


def test_concurrent_identical_calls_share_one_request(tmp_path, service):
    with ServerProcess(
        tmp_path, OPEN_METEO_GEOCODING_URL=service.url, OPEN_METEO_URL=service.url
    ) as process:
        for _ in range(7):
            process.send_tool_call("weather", city="Leeds")
        assert not any(process.receive_tool_result()[1] for _ in range(7))
    assert [request.path for request in service.requests] == ["/v1/search", "/v1/forecast"]


def test_unsupported_proxy_error_reports_variable_name(client, service, monkeypatch):
    monkeypatch.setenv("all_proxy", service.url.replace("http", "socks"))
    assert "ALL_PROXY" in client.expect_error("get_repo", owner="octo/kettle")


def test_queue_time_counts_toward_timeout(make_client, service):
    service.routes["/v1/search"] = service.block_until_shutdown
    client = make_client(http_timeout=0.5)
    futures = [
        client.portal.start_task_soon(
            client.session.call_tool, "weather", {"city": f"Town {index}"}
        )
        for index in range(30)
    ]
    assert all("did not respond" in future.result().content[0].text for future in futures)
    assert len(service.requests) < 30  # calls that timed out in the queue sent no request
