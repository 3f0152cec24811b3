"""A real ntfy server on the loopback interface, and helpers for the reminder tests."""

import datetime as dt
import json
from contextlib import contextmanager

import httpx2
from support import find_free_port, run_daemon

import server

# With a clock in 2040, the server delivers nothing, and a test decides what counts as delivered.
MONDAY = dt.date(2040, 1, 2)
SIMULATION_OPTIONS = [
    "--message-delay-limit=7000d",
    "--visitor-request-limit-exempt-hosts=127.0.0.1",
]


class Topic:
    """A subscriber's view of the topic at `url`."""

    def __init__(self, url, **headers):
        self.url = url
        self.headers = headers

    def list_entries(self, query="&scheduled=1"):
        response = httpx2.get(f"{self.url}/json?poll=1{query}", headers=self.headers)
        return [json.loads(line) for line in response.raise_for_status().content.splitlines()]

    def list_messages(self):
        messages = [entry for entry in self.list_entries() if entry["event"] == "message"]
        return sorted(messages, key=lambda message: (message["time"], message["message"]))

    def list_reminders(self):
        """Return "Mon 09:00 message" in UTC for each message, except the window's last."""
        return [
            f"{format_time(message)} {message['message']}"
            for message in self.list_messages()
            if message["message"] != server.WINDOW_END_MESSAGE
        ]


def format_time(message):
    return f"{dt.datetime.fromtimestamp(message['time'], dt.UTC):%a %H:%M}"


@contextmanager
def run_ntfy(directory, *options):
    """Run ntfy with `options` and its files in `directory`, and yield its URL."""
    port = find_free_port()
    (directory / "server.yml").touch()
    arguments = ["serve", "--config=server.yml", f"--listen-http=127.0.0.1:{port}"]
    with run_daemon("ntfy", [*arguments, "--cache-file=cache.db", *options], port, directory):
        yield f"http://127.0.0.1:{port}"


def reconcile_reminders(*clients):
    """Run an update on each of `clients`, as at startup, and wait for it."""
    for client in clients:
        reminders = client.context.get_service(server.PushReminders)
        reminders.schedule_update()
        reminders.flush_update()


def flush_reminders(client):
    """Wait for any update that `client` has requested, without requesting one."""
    client.context.get_service(server.PushReminders).flush_update()
