"""Changes to the system time zone while the server is running."""

import time

import pytest
from faults import requires_posix


@pytest.fixture
def timezone_patch():
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    time.tzset()


@requires_posix
def test_next_call_after_zone_change_uses_new_system_zone(make_client, timezone_patch):
    task = {"id": 1, "description": "Call", "due": "2027-01-05T12:00:00+00:00"}
    client = make_client(zone=None)
    client.write("tasks.json", [task])
    timezone_patch.setenv("TZ", "Europe/London")
    assert "Today is Mon 2027-01-04" in client.call("get_agenda")
    timezone_patch.setenv("TZ", "Pacific/Honolulu")
    assert "Today is Sun 2027-01-03" in client.call("get_agenda")
    assert "due Tue 2027-01-05 02:00" in client.call("list_tasks")
