"""Fetching and caching the calendars in HOUSEHOLD_CALENDARS."""

import pytest
from samples import make_event, make_ics

import server

FEED_PATH = "/calendar/ical/jo%40example.org/private-s3cret/basic.ics"
MINUTE = 60

pytestmark = pytest.mark.usefixtures("long_calendar_timeouts")


def make_feed(summary, *property_lines):
    return make_ics(make_event(summary, "2027-01-04", *property_lines)).encode()


@pytest.fixture
def make_subscriber(make_client, service):
    service.routes[FEED_PATH] = make_feed("Gala")
    subscriptions = server.parse_subscriptions(f"Family={service.url}{FEED_PATH}")
    return lambda **settings: make_client(subscriptions=subscriptions, **settings)


def test_setting_accepts_optional_names_and_webcal():
    text = "Year 5=webcal://a.example/1?key=x\n https://b.example/2?key=y"
    assert server.read_settings({"HOUSEHOLD_CALENDARS": text}).subscriptions == (
        ("Year 5", "https://a.example/1?key=x"),
        ("Calendar 2", "https://b.example/2?key=y"),
    )


@pytest.mark.parametrize(
    "text",
    ["Family=example.org/s3cret", "ftp://example.org/s3cret", "https://a.example/s3cret " * 21],
)
def test_invalid_setting_is_rejected_without_quoting_it(text):
    with pytest.raises(server.ToolError, match="HOUSEHOLD_CALENDARS") as error:
        server.read_settings({"HOUSEHOLD_CALENDARS": text})
    assert "s3cret" not in str(error.value)


def test_copy_is_shared_and_refreshed_after_30_minutes(make_subscriber, service):
    client = make_subscriber()
    assert "Gala (Family)" in client.call("get_agenda")
    service.routes[FEED_PATH] = make_feed("Concert")
    client.now += 29 * MINUTE
    assert "Gala" in client.call("get_agenda") and "Gala" in make_subscriber().call("get_agenda")
    assert len(service.requests) == 1
    client.now += 2 * MINUTE
    assert "Concert (Family)" in client.call("get_agenda")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((404, b"", {}), "HTTP 404"),
        ((500, b"", {}), "HTTP 500"),
        (b"<html>Sign in</html>", "HTML page"),
    ],
)
def test_failed_refresh_serves_last_good_copy_with_age(
    make_subscriber, service, response, expected
):
    client = make_subscriber()
    client.call("get_agenda")
    service.routes[FEED_PATH] = response
    client.now += 180 * MINUTE
    agenda = client.call("get_agenda")
    assert "Gala (Family)" in agenda and "calendar Family, 3 hours old" in agenda
    assert expected in agenda and "s3cret" not in agenda


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("retry_after", ["7200", "Mon, 04 Jan 2027 11:00:00 GMT"])
def test_retry_after_delays_next_request(make_subscriber, service, status, retry_after):
    service.routes[FEED_PATH] = status, b"", {"Retry-After": retry_after}
    client = make_subscriber()
    agenda = client.call("get_agenda")
    assert "Missing calendar Family" in agenda and "No tasks are due" not in agenda
    service.routes[FEED_PATH] = make_feed("Gala")
    assert "Missing calendar Family" in client.set_clock("2027-01-04T10:59").call("get_agenda")
    assert len(service.requests) == 1
    assert "Gala" in client.set_clock("2027-01-04T11:01").call("get_agenda")


def test_unresponsive_calendar_is_named_in_agenda_search_and_overlap_check(
    make_subscriber, service
):
    service.routes[FEED_PATH] = lambda _request: service.shutdown_event.wait() and None
    client = make_subscriber(http_timeout=0.2)
    assert "Missing calendar Family" in client.call("get_agenda")
    assert "Not checked against calendar Family" in client.call("list_tasks", query="gala")
    response = client.call("create_task", description="Vet", due="3pm", event=True)
    assert response.startswith("Added") and "Not checked against calendar Family" in response


def test_url_names_owner_and_appears_in_no_response_or_data_file(make_subscriber, service):
    service.routes[FEED_PATH] = make_feed(
        "Gala",
        f"LOCATION:{service.url}{FEED_PATH}",
        "ATTENDEE;PARTSTAT=DECLINED:mailto:jo@example.org",
    )
    client = make_subscriber()
    client.call("export_calendar")
    assert "Gala (Family, declined, at [hidden])" in client.call("get_agenda")
    data_files = [path for path in client.path.rglob("*") if path.is_file()]
    assert data_files and not any(b"s3cret" in path.read_bytes() for path in data_files)


def test_import_cannot_remove_subscription(make_subscriber):
    error = make_subscriber().expect_error("import_calendar", path="none", name="family")
    assert "is a subscription" in error
