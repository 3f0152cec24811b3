"""Completing occurrences and reopening them restores an equivalent task."""

import datetime as dt
from itertools import permutations

import pytest

import server


def list_schedule(client, task_id):
    rows = [*client.list_open_rows(date=f"2027-{month:02}-01", days=28) for month in range(1, 8)]
    return [
        (row["date"], row["times"], row["who"]) for row in rows if row["label"] == f"#{task_id}"
    ]


@pytest.mark.parametrize(
    ("due", "repeat", "dates"),
    [
        ("2027-01-10", "weekly", ["2027-01-10", "2027-01-17", "2027-01-24"]),
        ("2027-01-10", "weekly 3 times", ["2027-01-10", "2027-01-17", "2027-01-24"]),
        ("2027-01-05", "every friday", ["2027-01-05", "2027-01-08", "2027-01-15"]),
        ("2027-01-31", "monthly", ["2027-01-31", "2027-02-28", "2027-03-31"]),
        ("2027-01-05", "daily at 8am and 8pm", ["5 Jan 8am", "5 Jan 8pm", "6 Jan 8am"]),
    ],
)
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_reopen_in_any_order_restores_stored_task(client, due, repeat, dates, order):
    client.call("create_task", description="Hoover", due=due, repeat=repeat, who=["Al", "Bo"])
    expected = list_schedule(client, 1)[:20] if "8am" in repeat else client.read_task_entries()
    for date in dates:
        client.call("update_task", taskId=1, on=date, status="done")
    for index in order:
        client.call("update_task", taskId=1, on=dates[index], status="open")
    assert "dates" not in client.read_task_entries()[0]
    assert (
        list_schedule(client, 1)[:20] if "8am" in repeat else client.read_task_entries()
    ) == expected


def test_update_who_after_reopening_oldest_first_starts_at_earliest_occurrence(client):
    client.call(
        "create_task", description="Hoover", due="sunday", repeat="weekly", who=["Al", "Bo"]
    )
    for status in "done", "open":
        for date in "10 January", "17 January":
            client.call("update_task", taskId=1, on=date, status=status)
    client.call("update_task", taskId=1, who=["Cy", "Di", "Ed"])
    assert [row["who"] for row in client.list_open_rows(days=28)] == ["Cy", "Di", "Ed", "Cy"]


@pytest.mark.parametrize("repeat", ["3 days after done", "3 days after done 2 times"])
def test_reopen_after_done_requires_later_completions_reopened_first(client, repeat):
    client.call("create_task", description="Water", due="today", repeat=repeat, who=["A", "B", "C"])
    expected = client.read_task_entries()
    for today in "2027-01-04", "2027-01-07":
        client.set_clock(today).call("complete_task", taskId=1)
    error = client.expect_error("update_task", taskId=1, on="4 January", status="open")
    assert "Reopen these occurrences first:\n#1 [x] Water (medium, due Thu 2027-01-07" in error
    client.call("update_task", taskId=1, on="4 to 7 January", status="open")
    assert client.read_task_entries() == expected


@pytest.mark.parametrize(
    "arguments",
    [{"status": "skipped"}, {"who": ["Al", "Bo"]}, {"due": "7pm"}, {"status": "open"}],
    ids=str,
)
@pytest.mark.parametrize("event", [False, True])
def test_update_date_range_has_linear_complexity(client, monkeypatch, arguments, event):
    """Count generated keys: one pass per occurrence would make the count quadratic."""
    original_list_keys = server.list_scheduled_keys
    key_counts = []

    def count_keys(task):
        for key in original_list_keys(task):
            key_counts[-1] += 1
            yield key

    monkeypatch.setattr(server, "list_scheduled_keys", count_keys)
    for task_id, day_count in enumerate([60, 600], 1):
        key_counts.append(0)
        client.call("create_task", description="a", due="tomorrow 9am", repeat="daily", event=event)
        date_range = f"2027-01-05 to {dt.date(2027, 1, 4) + dt.timedelta(days=day_count)}"
        if arguments.get("status") == "open":
            client.call("update_task", taskId=task_id, on=date_range, status="skipped")
        key_counts[-1] = 0
        client.call("update_task", taskId=task_id, on=date_range, **arguments)
        client.call("update_task", taskId=task_id, status="deleted")
    assert key_counts[1] < 12 * key_counts[0]
