"""The connection to ntfy: settings, real delivery, authorization, rate limits and failures."""

import datetime as dt
import json
import socket
import time

import pytest
from ntfy_server import (
    MONDAY,
    SIMULATION_OPTIONS,
    Topic,
    flush_reminders,
    reconcile_reminders,
    run_ntfy,
)
from support import ServerProcess, run_cli, wait_until

import server

NTFY_TOKEN = "tk_" + "a" * 29
PASSWORD_HASH = "$2a$10$" + "a" * 53


@pytest.fixture(scope="module")
def ntfy_url(tmp_path_factory):
    """Yield the URL of a server with the default limits."""
    with run_ntfy(tmp_path_factory.mktemp("ntfy")) as url:
        yield url


@pytest.fixture
def mock_topic_url(service):
    """Return the URL of an always empty topic on `service`, which accepts each publish."""
    service.routes["/topic/json"] = b""
    service.routes["/"] = lambda request: {"event": "message", "time": 0} | json.loads(request.body)
    return f"{service.url}/topic"


def list_published_payloads(service):
    return [json.loads(request.body) for request in service.requests if request.method == "POST"]


def test_ntfy_delivers_reminder_after_server_has_stopped(make_client, ntfy_url):
    topic = Topic(f"{ntfy_url}/delivery")
    # A zone offset in seconds puts the next whole local minute 25 seconds ahead.
    delivery_time = int(time.time()) + 25
    zone = dt.timezone(dt.timedelta(seconds=-delivery_time % 60))
    client = make_client(ntfy_url=topic.url, zone=zone)
    client.now = time.time()
    due = f"{dt.datetime.fromtimestamp(delivery_time, zone):%Y-%m-%d %H:%M}"
    client.call("create_task", description="Take the cake out", due=due)
    server.shut_down_services(client.context)
    assert topic.list_entries(query="") == []
    time.sleep(max(delivery_time - time.time(), 0))
    wait_until(lambda: topic.list_entries(query=""), poll_seconds=1)
    client.now = time.time()
    reconcile_reminders(client)
    [message] = topic.list_entries(query="")
    assert message["message"] == "Take the cake out"
    assert sum(entry["message"] == message["message"] for entry in topic.list_messages()) == 1


def test_process_reconciles_at_startup_at_exit_and_after_shell_call(ntfy_url, tmp_path):
    topic = Topic(f"{ntfy_url}/process")

    def list_timed_texts():
        messages = topic.list_messages()
        return [message["message"] for message in messages if " at " in message["title"]]

    run_cli(tmp_path, "create_task", "description=First", "due=tomorrow 1pm")
    assert topic.list_entries() == []
    with ServerProcess(tmp_path, HOUSEHOLD_NTFY_URL=topic.url) as process:
        assert wait_until(list_timed_texts, poll_seconds=1) == ["First"]
        process.call("create_task", description="Second", due="tomorrow 2pm")
        process.process.stdin.close()
        assert process.process.wait(30) == 0
    assert list_timed_texts() == ["First", "Second"]
    run_cli(tmp_path, "complete_task", "taskId=1", HOUSEHOLD_NTFY_URL=topic.url)
    assert list_timed_texts() == ["Second"]


def test_protected_topic_requires_token(make_client, tmp_path):
    options = ["--auth-file=auth.db", "--auth-default-access=deny-all"]
    options += [f"--auth-users=jo:{PASSWORD_HASH}:admin", f"--auth-tokens=jo:{NTFY_TOKEN}"]
    with run_ntfy(tmp_path, *SIMULATION_OPTIONS, *options) as url:
        topic = Topic(f"{url}/private", Authorization=f"Bearer {NTFY_TOKEN}")
        client = make_client(ntfy_url=topic.url).set_clock(f"{MONDAY}T10:00")
        client.call("create_task", description="Mow", due="wed 3pm")
        flush_reminders(client)
        assert "HTTP 403. Set HOUSEHOLD_NTFY_TOKEN" in client.call("get_agenda")
        client = make_client(ntfy_url=topic.url, ntfy_token=NTFY_TOKEN).set_clock(f"{MONDAY}T10:00")
        reconcile_reminders(client)
        assert topic.list_reminders() == ["Wed 15:00 Mow"]
        assert "Push reminders" not in client.call("get_agenda")


def test_burst_stays_within_real_rate_limit_and_continues_nearest_first(make_client, tmp_path):
    tasks = [
        {"id": minute, "description": str(minute), "due": "2040-01-04", "isEvent": True}
        | {"dueTime": f"{12 - minute // 60}:{59 - minute % 60:02}"}
        for minute in range(80)
    ]
    with run_ntfy(tmp_path, SIMULATION_OPTIONS[0]) as url:
        topic = Topic(f"{url}/burst")
        clients = [make_client(ntfy_url=topic.url).set_clock(f"{MONDAY}T10:00") for _ in range(2)]
        clients[0].write("tasks.json", tasks)
        reconcile_reminders(*clients)
        texts = [message["message"] for message in topic.list_messages()]
        assert texts == [str(minute) for minute in range(79, 30, -1)]
        assert "rate limit delays the remaining" in clients[1].call("get_agenda")
        flush_reminders(clients[1])
        clients[0].set_clock(f"{MONDAY}T10:00:30").call("get_agenda")
        flush_reminders(clients[0])
        assert len(topic.list_messages()) == 49 + 4


def test_daily_message_limit_is_not_exceeded(make_client, service, mock_topic_url):
    client = make_client(ntfy_url=mock_topic_url)
    client.call("create_task", description="Drops", repeat="daily at 8am, 2pm and 8pm")
    for _ in range(30):  # the topic stays empty, so each update publishes everything
        reconcile_reminders(client)
        client.now += 600
    assert len(list_published_payloads(service)) == 240
    assert "240 messages a day" in client.call("get_agenda")


def test_failure_is_retried_with_backoff_and_reported_until_it_clears(
    make_client, service, mock_topic_url
):
    service.routes["/topic/json"] = 503, b"", {}
    client = make_client(ntfy_url=mock_topic_url)
    client.call("create_task", description="Oven", due="9:05")
    flush_reminders(client)
    start_time, attempt_seconds = client.now, []
    for elapsed_seconds in range(15, 2_000, 15):
        client.now = start_time + elapsed_seconds
        service.requests.clear()
        assert "Push reminders are out of date" in client.call("get_agenda")
        flush_reminders(client)
        attempt_seconds += [elapsed_seconds] * len(service.requests)
    assert attempt_seconds == [30, 60, 120, 240, 480, 960, 1_560]
    assert "HTTP 503" in client.call("create_task", description="Later", due="friday 3pm")
    flush_reminders(client)
    service.routes["/topic/json"] = b""
    reconcile_reminders(client)
    assert "Push reminders" not in client.call("get_agenda")
    # The alarm passed during the failure, so it is sent late.
    first_payload = list_published_payloads(service)[0]
    assert (first_payload["message"], int(first_payload["delay"])) == ("Oven", client.now + 20)


def test_retry_after_suspends_requests_from_writes_too(make_client, service, mock_topic_url):
    service.routes["/topic/json"] = 429, b"", {"Retry-After": 900}
    client = make_client(ntfy_url=mock_topic_url)
    for elapsed_seconds, expected_count in (0, 1), (899, 1), (1, 2):
        client.now += elapsed_seconds
        client.call("create_task", description="Mow", due="tomorrow")
        flush_reminders(client)
        assert len(service.requests) == expected_count


def test_write_does_not_wait_for_unresponsive_server(make_client, service, mock_topic_url):
    service.routes["/topic/json"] = service.block_until_shutdown
    client = make_client(ntfy_url=mock_topic_url, http_timeout=600)
    client.call("create_task", description="Mow", due="3pm")
    wait_until(lambda: service.requests)
    client.call("create_task", description="Shop", due="4pm")
    assert "Shop" in client.call("get_agenda")
    assert client.context.get_service(server.PushReminders).update_lock.locked()
    service.shutdown_event.set()


def test_connection_failure_is_reported_without_secrets(make_client, capsys):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}/s3cret"
        client = make_client(ntfy_url=url, ntfy_token="s3cret-token")
        client.call("create_task", description="Mow")
        flush_reminders(client)
        output = client.call("get_agenda") + capsys.readouterr().err
    assert "Cannot reach ntfy" in output and "s3cret" not in output
    assert not any(b"s3cret" in path.read_bytes() for path in client.state_directory.glob("ntfy*"))


def test_server_without_sequence_ids_receives_one_publish(make_client, service, mock_topic_url):
    def store_without_id(request):
        entry = json.loads(request.body) | {"event": "message", "time": 0, "sequence_id": ""}
        service.routes["/topic/json"] = entry
        return entry

    service.routes["/"] = store_without_id
    client = make_client(ntfy_url=mock_topic_url)
    client.call("create_task", description="Mow", due="3pm")
    reconcile_reminders(client, client, client)
    assert len(list_published_payloads(service)) == 1
    assert "Upgrade that server to 2.16" in client.call("get_agenda")


def test_create_timed_task_without_topic_names_setting_and_sends_nothing(client, service):
    response = client.call("create_task", description="Oven", due="3pm")
    assert response.endswith("\nThe phone will not ring: HOUSEHOLD_NTFY_URL is not set.")
    assert "phone" not in client.call("create_task", description="Mow", due="today")
    assert "will not ring" in client.call("update_task", taskId=2, due="4pm")
    server.shut_down_services(client.context)
    assert service.requests == []


@pytest.mark.parametrize(
    ("url", "token", "expected_url"),
    [
        ("ntfy.sh/0123456789abcdef", "", "https://ntfy.sh/0123456789abcdef"),
        ("https://ntfy.sh/bins/", NTFY_TOKEN, "https://ntfy.sh/bins"),
        ("http://push.invalid:8080/ntfy/bins", "", "http://push.invalid:8080/ntfy/bins"),
    ],
)
def test_topic_url_is_normalized(tmp_path, url, token, expected_url):
    environment = {"HOUSEHOLD_NTFY_URL": url, "HOUSEHOLD_NTFY_TOKEN": token}
    settings = server.read_settings(environment | {"HOUSEHOLD_HOME": str(tmp_path)})
    assert settings.ntfy_url == expected_url


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("https://ntfy.sh/s3cret789abcdef", "15 characters, which anyone could guess"),
        ("NTFY.sh.:443/s3cret", "anyone could guess"),
        ("https://ntfy.sh", "should be a topic's URL"),
        ("s3cret-0123456789abcdef", "should be a topic's URL"),
        ("https://ntfy.sh/s3cret-0123456789?auth=a", "should be a topic's URL"),
    ],
)
def test_invalid_or_guessable_topic_is_rejected(tmp_path, url, expected_error):
    with pytest.raises(server.ToolError, match=expected_error) as error:
        server.read_settings({"HOUSEHOLD_HOME": str(tmp_path), "HOUSEHOLD_NTFY_URL": url})
    assert "s3cret" not in str(error.value)
