from contextlib import ExitStack, closing

import pytest
from anyio.from_thread import start_blocking_portal
from samples import make_default_routes
from support import HouseholdClient, MockHttpService

import server


@pytest.fixture(autouse=True)
def disable_loopback_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def service():
    """Yield a MockHttpService with the default GitHub and Open-Meteo routes."""
    with closing(MockHttpService()) as service:
        service.routes |= make_default_routes()
        yield service


@pytest.fixture
def make_client(tmp_path, tmp_path_factory, service):
    """Yield a factory that starts a server and returns its HouseholdClient.

    The factory takes `directory_name` (the data directory, relative to `tmp_path`), `state` (the
    state directory, by default shared by all servers in the test) and HouseholdClient's other
    keyword arguments. Every external API URL defaults to `service`, on the loopback interface.
    """
    # faults.DiskOperation.is_internal_state matches this directory's name.
    state_directory = tmp_path_factory.mktemp("private")
    with start_blocking_portal() as portal, ExitStack() as stack:

        def connect_session(sdk_client):
            return portal, stack.enter_context(portal.wrap_async_context_manager(sdk_client))

        def create_client(directory_name="home", state=state_directory, **settings):
            urls = dict.fromkeys(("github_url", "forecast_url", "geocoding_url"), service.url)
            data_directory = tmp_path / directory_name
            client = HouseholdClient(data_directory, connect_session, state, **(urls | settings))
            stack.callback(server.shut_down_services, client.context)
            return client

        yield create_client


@pytest.fixture
def client(make_client):
    return make_client()


@pytest.fixture
def long_calendar_timeouts(monkeypatch):
    """Make calls wait for the calendar worker, which can be slow on a loaded computer."""
    for name in "AGENDA_TIMEOUT", "INDEX_WAIT_SECONDS", "OVERLAP_TIMEOUT":
        monkeypatch.setattr(server, name, 30)
