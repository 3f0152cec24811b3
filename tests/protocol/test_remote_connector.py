"""The remote connector's secret URL, through a real TLS reverse proxy on the loopback interface."""

import re
import ssl
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import anyio
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from support import (
    SERVER_COMMAND,
    find_free_port,
    make_minimal_environment,
    run_daemon,
    wait_until,
)

import server

TOKEN = "a-long-random-t0ken"
PUBLIC_HOST = "home.example.net"
CADDY_CONFIG = """\
{{
    admin off
    auto_https disable_redirects
    skip_install_trust
    default_bind 127.0.0.1
    storage file_system storage
    servers {{
        protocols h1 h2
    }}
}}
https://{host}:{proxy_port} {{
    tls internal
    reverse_proxy {upstream}
}}
"""


@contextmanager
def run_http_server(data_directory, token=TOKEN, public_url=f"https://{PUBLIC_HOST}"):
    """Run the server with --http, and yield its origin and the paths that it prints."""
    environment = make_minimal_environment(
        data_directory, HOUSEHOLD_TOKEN=token, HOUSEHOLD_PUBLIC_URL=public_url
    )
    command = [*SERVER_COMMAND, "--http", "0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            output = "".join(process.stderr.readline() for _ in range(3 if public_url else 2))
            yield SimpleNamespace(
                origin=re.search(r"http://127\.0\.0\.1:\d+", output)[0],
                public_paths=re.findall(rf"https://{PUBLIC_HOST}(/\S+)", output),
            )
        finally:
            process.kill()


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    with run_http_server(tmp_path_factory.mktemp("remote")) as backend:
        yield backend


@pytest.fixture(scope="module")
def proxy(backend, tmp_path_factory):
    """Yield the origin of Caddy in front of `backend`, and a TLS context that trusts it."""
    directory, port = tmp_path_factory.mktemp("caddy"), find_free_port()
    config = CADDY_CONFIG.format(host=PUBLIC_HOST, proxy_port=port, upstream=backend.origin)
    (directory / "Caddyfile").write_text(config)
    with run_daemon("caddy", ["run"], port, directory):
        wait_until(lambda: "certificate obtained" in (directory / "caddy.log").read_text())
        root_certificate = directory / "storage/pki/authorities/local/root.crt"
        yield f"https://127.0.0.1:{port}", ssl.create_default_context(cafile=root_certificate)


async def set_public_host(request):
    """Give `request` the public name in its TLS handshake and Host header, without using DNS."""
    request.headers["Host"] = PUBLIC_HOST
    request.extensions["sni_hostname"] = PUBLIC_HOST


@pytest.mark.parametrize(("mode", "has_view"), [("auto", False), ("legacy", True)])
def test_sdk_client_calls_tools_through_tls_proxy_without_token(backend, proxy, mode, has_view):
    origin, tls_context = proxy
    connector_path, calendar_path = backend.public_paths

    async def use_connector():
        async with (
            httpx2.AsyncClient(
                verify=tls_context,
                headers={"Origin": f"https://{PUBLIC_HOST}"},
                event_hooks={"request": [set_public_host]},
            ) as http_client,
            Client(
                streamable_http_client(origin + connector_path, http_client=http_client), mode=mode
            ) as client,
        ):
            await client.call_tool("create_task", {"description": mode, "due": "tomorrow"})
            assert f"SUMMARY:{mode}" in (await http_client.get(origin + calendar_path)).text
            return {tool.name: tool for tool in (await client.list_tools()).tools}

    tools = anyio.run(use_connector)
    assert ("get_agenda_view" in tools) == bool(tools["get_agenda"].meta) == has_view


def get_ping_status(url, **headers):
    headers = {"Host": PUBLIC_HOST, "Accept": "application/json, text/event-stream"} | headers
    request = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    return httpx2.post(url, json=request, headers=headers).status_code


@pytest.mark.parametrize(
    ("path", "headers", "expected_status"),
    [
        ("{connector}/", {}, 200),
        ("{connector}", {"Host": "other.invalid"}, 421),
        ("{connector}", {"Origin": "https://other.invalid"}, 403),
        ("{connector}", {"Origin": f"http://{PUBLIC_HOST}"}, 403),
        ("{connector}0", {}, 404),
        ("/mcp/{calendar_secret}", {}, 404),
        (f"/mcp/{TOKEN}", {}, 404),
        ("/.well-known/oauth-protected-resource", {}, 404),
        ("/mcp", {}, 401),
        ("/mcp", {"Authorization": f"Bearer {TOKEN}"}, 200),
    ],
)
def test_public_host_requires_connector_secret_or_token(backend, path, headers, expected_status):
    connector_path, calendar_path = backend.public_paths
    calendar_secret = re.search(r"\w{32}", calendar_path)[0]
    path = path.format(connector=connector_path, calendar_secret=calendar_secret)
    assert get_ping_status(backend.origin + path, **headers) == expected_status


@pytest.mark.parametrize("change", [{"public_url": ""}, {"token": "another-random-t0ken"}])
def test_connector_url_is_revoked_by_new_token_or_unset_public_url(backend, tmp_path, change):
    with run_http_server(tmp_path, **change) as new_backend:
        url = new_backend.origin + backend.public_paths[0]
        assert get_ping_status(url, Host=httpx2.URL(url).netloc.decode()) == 404


@pytest.mark.parametrize(
    ("text", "expected_origin"),
    [
        ("https://Home.Example.net:443/", "https://home.example.net"),
        ("https://bücher.example:8443", "https://xn--bcher-kva.example:8443"),
    ],
)
def test_public_url_is_normalized(text, expected_origin):
    assert server.parse_public_origin(text) == expected_origin


@pytest.mark.parametrize("text", ["http://a.example", "a.example", "https://a.example/mcp"])
def test_public_url_must_be_https_origin(tmp_path, text):
    with pytest.raises(server.ToolError, match="HOUSEHOLD_PUBLIC_URL should be an https address"):
        server.read_settings({"HOUSEHOLD_HOME": str(tmp_path), "HOUSEHOLD_PUBLIC_URL": text})
