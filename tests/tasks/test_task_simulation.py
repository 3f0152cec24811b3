"""Apply one year of random edits to recurring tasks in the server and in a reference model."""

import datetime as dt
import random
import re
from collections import Counter, namedtuple
from zoneinfo import ZoneInfo

import icalendar
import pytest
from task_model import CLOSED_STATES, RecurringTask, generate_occurrences

LONDON = ZoneInfo("Europe/London")
START_TIME = dt.datetime(2027, 1, 4, 9)
# The first two stages end shortly before a DST transition, so that their calendars include it.
STAGE_END_DATES = [dt.date(2027, 3, 10), dt.date(2027, 10, 10), dt.date(2028, 1, 4)]
DAY = dt.timedelta(days=1)
ASSIGNEES = ["Ann", "Bob", "Cleo", "Dev", "Maya"]
PAGE_SIZE = 150  # a larger page might exceed the response size limit
STATE_BY_SYMBOL = {" ": "open", "x": "done", "-": "skipped", "!": "missed"}
TASK_LINE_PATTERN = re.compile(
    r"#(?P<id>\d+) \[(?P<status_symbol>.)\] .*?"
    r"(?P<day>\d{4}-\d\d-\d\d)(?: (?P<time>\d\d:\d\d))?"
    r".*?(?:who: | by )(?P<assignee>\w+)"
)

Row = namedtuple("Row", "id due state assignee")


def generate_dates(interval_days, first_date, last_date="2028-03-31"):
    first_date, last_date = dt.date.fromisoformat(first_date), dt.date.fromisoformat(last_date)
    return [
        first_date + DAY * offset
        for offset in range(0, (last_date - first_date).days + 1, interval_days)
    ]


def create_recurring_tasks(client):
    """Create six tasks through `client`, and return their models keyed by task id."""
    arguments_by_name = {"Tablet": {"due": "2027-01-04 22:00", "repeat": "daily", "who": ["Ann"]}}
    tablet_occurrences = generate_occurrences(
        generate_dates(1, "2027-01-04"), [dt.time(22)], ["Ann"]
    )

    arguments_by_name["Drops"] = {"repeat": "daily at 8am and 8pm", "who": ["Bob", "Cleo", "Dev"]}
    # The first 08:00 occurrence precedes the task's creation, so Bob is assigned the one at 20:00.
    dose_times = [dt.time(8), dt.time(20)]
    preceding_occurrence, *drops_occurrences = generate_occurrences(
        generate_dates(1, "2027-01-04"), dose_times, ["Dev", "Bob", "Cleo"]
    )

    arguments_by_name["Hoover"] = {
        "due": "2027-01-10",
        "repeat": "weekly",
        "who": ["Ann", "Ann", "Bob"],
    }
    hoover_occurrences = generate_occurrences(
        generate_dates(7, "2027-01-10"), [None], ["Ann", "Ann", "Bob"]
    )

    arguments_by_name["Rent"] = {"due": "2027-01-31", "repeat": "monthly", "who": ["Cleo", "Dev"]}
    month_ends = [
        day for day in generate_dates(1, "2027-01-31", "2029-12-31") if (day + DAY).day == 1
    ]
    rent_occurrences = generate_occurrences(month_ends, [None], ["Cleo", "Dev"])

    arguments_by_name["Swimming"] = {
        "due": "2027-01-05 16:30 to 17:15",
        "repeat": "weekly until 2027-11-30",
        "event": True,
        "who": ["Maya"],
    }
    swimming_occurrences = generate_occurrences(
        generate_dates(7, "2027-01-05", "2027-11-30"), [dt.time(16, 30)], ["Maya"]
    )

    arguments_by_name["Cleaner"] = {
        "due": "2026-12-25",
        "repeat": "weekly",
        "if_missed": "keep",
        "who": ["Dev", "Ann", "Bob"],
    }
    cleaner_occurrences = generate_occurrences(
        generate_dates(7, "2026-12-25"), [None], ["Dev", "Ann", "Bob"]
    )

    for name, arguments in arguments_by_name.items():
        client.call("create_task", description=name, **arguments)
    return {
        1: RecurringTask(1, "Tablet", "chore", tablet_occurrences, is_daily=True),
        2: RecurringTask(
            2,
            "Drops",
            "chore",
            drops_occurrences,
            preceding_due_at=preceding_occurrence.due_at,
            is_twice_daily=True,
            is_daily=True,
        ),
        3: RecurringTask(3, "Hoover", "chore", hoover_occurrences),
        4: RecurringTask(4, "Rent", "bill", rent_occurrences),
        5: RecurringTask(5, "Swimming", "event", swimming_occurrences),
        6: RecurringTask(6, "Cleaner", "bill", cleaner_occurrences),
    }


def format_due(day, time):
    return f"{day} {time:%H:%M}" if time else str(day)


def make_row(task, occurrence):
    """Return the model's `occurrence` of `task` in the format that `parse_rows` returns."""
    due = format_due(occurrence.day, occurrence.time)
    return Row(task.id, due, occurrence.state, occurrence.completed_by or occurrence.assignee)


def parse_rows(response):
    """Return a Row (id, due, state, assignee) for each task line in `response`."""
    rows = []
    for line in response.splitlines():
        if match := TASK_LINE_PATTERN.search(line):
            due = " ".join(filter(None, match.group("day", "time")))
            rows.append(
                Row(
                    int(match["id"]),
                    due,
                    STATE_BY_SYMBOL[match["status_symbol"]],
                    match["assignee"],
                )
            )
    return rows


def parse_agenda(response):
    """Return {task id: assignees on that task's lines} for the agenda `response`."""
    assignees_by_task_id = {}
    for line in response.splitlines():
        if "missed in the last 7 days" in line:
            continue
        for task_id in re.findall(r"#(\d+)", line):
            assignees_by_task_id.setdefault(int(task_id), set()).update(
                name for name in ASSIGNEES if name in line
            )
    return assignees_by_task_id


def parse_calendar(text):
    """Return (summary, date, time or None) in London time for each event in iCalendar `text`."""
    entries = []
    for event in icalendar.Calendar.from_ical(text).events:
        if isinstance(event.start, dt.datetime):
            start = event.start.astimezone(LONDON)
            entries.append((str(event["SUMMARY"]), start.date(), start.time()))
        else:
            entries.append((str(event["SUMMARY"]), event.start, None))
    return entries


def assert_same_rows(actual, expected):
    """Compare `actual` and `expected` as multisets, so that a duplicate row is a difference."""
    actual, expected = Counter(actual), Counter(expected)
    extra_rows, missing_rows = list(actual - expected), list(expected - actual)
    assert not extra_rows and not missing_rows, (
        f"only in the server: {extra_rows}; only in the model: {missing_rows}"
    )


class Simulation:
    """Applies edits with random arguments to the server and then to the model."""

    def __init__(self, client, seed):
        self.client = client
        self.random = random.Random(seed)
        self.now = START_TIME
        self.tasks = create_recurring_tasks(client)
        self.undo_stack = []

    @property
    def today(self):
        return self.now.date()

    def run_step(self):
        """Advance the clock, apply one random edit and run one random check."""
        self.advance_clock()
        self.apply_random_edit()
        # One check per step is faster, and an incorrect occurrence persists until it is detected.
        checks = [
            self.check_open_list,
            self.check_recent_history,
            self.check_agenda,
            self.check_misses_are_reported,
        ]
        self.random.choice(checks)()

    def advance_clock(self):
        """Advance the clock by a random duration, and expire occurrences in the model.

        Most durations are minutes or hours, so that consecutive edits target the same occurrence.
        Some are days.
        """
        [max_hours] = self.random.choices([1, 14, 48, 240], weights=[6, 10, 5, 1.5])
        self.now += dt.timedelta(minutes=self.random.randrange(1, max_hours * 60))
        if self.now.hour == 1:  # a DST transition skips or repeats this hour
            self.now += dt.timedelta(hours=1)
        self.client.set_clock(self.now.isoformat())
        self.expire_occurrences()

    def expire_occurrences(self):
        for task in self.tasks.values():
            task.expire_occurrences(self.now)

    def apply_random_edit(self):
        """Apply an edit, selected by weight, to a random task."""
        weights = {
            self.complete_next_occurrence: 8,
            self.complete_task_twice: 2,
            self.complete_selected_occurrence: 2,
            self.reopen_occurrence: 2,
            self.complete_and_reopen_occurrences: 1,
            self.skip_occurrence: 1,
            self.skip_date_range: 1,
            self.reschedule_occurrence: 2,
            self.postpone_next_occurrence: 1,
            self.override_assignee: 2,
            self.set_rotation: 1,
            self.undo_writes: 2,
            self.check_date_without_occurrence_rejected: 1,
            self.check_ambiguous_completion_rejected: 1,
        }
        [edit] = self.random.choices(list(weights), list(weights.values()))
        edit(self.random.choice(list(self.tasks.values())))
        self.expire_occurrences()  # a reopened or rescheduled occurrence may expire immediately

    def call_write_tool(self, tool_name, task, **arguments):
        """Call `tool_name` on `task`. If tasks.json changed, push `task` onto `undo_stack`."""
        print(self.now, tool_name, task.id, arguments)  # pytest prints this output on failure
        stored_json = self.client.read("tasks.json")
        response = self.client.call(tool_name, taskId=task.id, **arguments)
        if self.client.read("tasks.json") != stored_json:
            self.undo_stack.append(task.copy())
        return response

    def choose_occurrence(self, task, *states):
        """Return a random one of the five occurrences in `states` nearest to now, or None."""
        candidates = sorted(
            task.filter_by_state(*states), key=lambda occurrence: abs(occurrence.due_at - self.now)
        )[:5]
        candidates = [
            occurrence for occurrence in candidates if self.has_unique_selector(task, occurrence)
        ]
        return self.random.choice(candidates) if candidates else None

    def has_unique_selector(self, task, occurrence):
        """Return a truthy value if the `on` argument can select `occurrence` unambiguously.

        An all-day occurrence is ambiguous once another is rescheduled to its date.
        """
        return (
            occurrence.time or len(task.filter_by_date_range(occurrence.day, occurrence.day)) == 1
        )

    def update_occurrence(self, task, occurrence, **arguments):
        selector = format_due(occurrence.day, occurrence.time)
        return self.call_write_tool("update_task", task, on=selector, **arguments)

    # Edits

    def complete_next_occurrence(self, task):
        """Call complete_task, and assert that it completes the model's occurrence or none."""
        completed_by = self.random.choice([None, *ASSIGNEES])
        stored_json = self.client.read("tasks.json")
        response = self.call_write_tool(
            "complete_task", task, **({"by": completed_by} if completed_by else {})
        )
        if completed_occurrence := task.complete_next_occurrence(self.now, completed_by):
            assert parse_rows(response)[0] == make_row(task, completed_occurrence), response
        else:
            assert self.client.read("tasks.json") == stored_json, response

    def complete_task_twice(self, task):
        self.complete_next_occurrence(task)
        self.complete_next_occurrence(task)

    def complete_selected_occurrence(self, task):
        occurrence = self.choose_occurrence(task, "open", "missed")
        if occurrence and task.kind != "event":
            completed_by = self.random.choice(ASSIGNEES)
            self.update_occurrence(task, occurrence, status="done", by=completed_by)
            occurrence.complete(self.now, completed_by)

    def reopen_occurrence(self, task):
        if occurrence := self.choose_occurrence(task, "done", "skipped"):
            self.update_occurrence(task, occurrence, status="open")
            occurrence.reopen()

    def complete_and_reopen_occurrences(self, task):
        """Complete and then reopen several occurrences of `task`, in random order.

        The model ends unchanged, so every later check requires an equivalent task in the server.
        """
        upcoming_occurrences = task.filter_by_state("open")[:5]
        upcoming_occurrences = [
            occurrence
            for occurrence in upcoming_occurrences
            if self.has_unique_selector(task, occurrence)
        ]
        if task.kind == "event" or len(upcoming_occurrences) < 2:
            return
        selected_occurrences = self.random.sample(
            upcoming_occurrences, self.random.randint(2, len(upcoming_occurrences))
        )
        for status in "done", "open":
            self.random.shuffle(selected_occurrences)
            for occurrence in selected_occurrences:
                self.update_occurrence(task, occurrence, status=status)
                occurrence.state = status
                occurrence.completed_at = self.now if status == "done" else None

    def skip_occurrence(self, task):
        if occurrence := self.choose_occurrence(task, "open", "missed"):
            self.update_occurrence(task, occurrence, status="skipped")
            occurrence.skip()

    def skip_date_range(self, task):
        """Skip the open, missed and passed occurrences of `task` in a random date range."""
        first_date = self.today + DAY * self.random.randint(-3, 10)
        last_date = first_date + DAY * self.random.randint(0, 8)
        skippable_occurrences = task.filter_by_state("open", "missed", "passed")
        occurrences_in_range = [
            occurrence
            for occurrence in skippable_occurrences
            if first_date <= occurrence.day <= last_date
        ]
        if occurrences_in_range:
            selector = (
                str(first_date) if first_date == last_date else f"{first_date} to {last_date}"
            )
            self.call_write_tool("update_task", task, on=selector, status="skipped")
        for occurrence in occurrences_in_range:
            occurrence.skip()

    def choose_unused_slot(self, task, first_day, max_offset_days):
        """Return a random future (date, time) at which `task` has no occurrence.

        The date is at most `max_offset_days` after the later of `first_day` and today.
        """
        used_due_times = {occurrence.due_at for occurrence in task.occurrences}
        while True:
            day = max(first_day, self.today) + DAY * self.random.randint(0, max_offset_days)
            time = dt.time(self.random.randint(6, 21), self.random.choice([10, 40]))
            due_at = dt.datetime.combine(day, time)
            if due_at > self.now and due_at not in used_due_times:
                return day, time

    def reschedule_occurrence(self, task):
        if occurrence := self.choose_occurrence(task, "open"):
            day, time = self.choose_unused_slot(task, occurrence.day - DAY, max_offset_days=3)
            self.update_occurrence(task, occurrence, due=format_due(day, time))
            occurrence.day, occurrence.time = day, time

    def postpone_next_occurrence(self, task):
        if not task.filter_by_state("open"):
            return
        next_occurrence = task.filter_by_state("open")[0]
        day, time = self.choose_unused_slot(task, next_occurrence.day + DAY, max_offset_days=8)
        self.call_write_tool("update_task", task, due=format_due(day, time))
        task.postpone_next_occurrence(self.today, day, time)

    def override_assignee(self, task):
        if occurrence := self.choose_occurrence(task, "open"):
            assignee = self.random.choice(
                [assignee for assignee in ASSIGNEES if assignee != occurrence.assignee]
            )
            self.update_occurrence(task, occurrence, who=[assignee])
            occurrence.override_assignee(assignee)

    def set_rotation(self, task):
        # It is unspecified whether a reopened occurrence counts as the next occurrence.
        has_reopened = any(occurrence.was_reopened for occurrence in task.filter_by_state("open"))
        if task.kind != "event" and not has_reopened:
            rotation = self.random.choices(ASSIGNEES, k=self.random.randint(1, 3))
            self.call_write_tool("update_task", task, who=rotation)
            task.set_rotation(self.now, rotation)

    def undo_writes(self, _task):
        for _ in range(min(self.random.randint(1, 2), len(self.undo_stack))):
            print(self.now, "undo")
            self.client.call("undo")
            restored_task = self.undo_stack.pop()
            self.tasks[restored_task.id] = restored_task

    # Invalid calls. `client.expect_error` asserts that no file is modified.

    def check_date_without_occurrence_rejected(self, task):
        """Assert that `on` with a date that has no occurrence fails and lists valid choices."""
        day = self.today + DAY * self.random.randint(-5, 20)
        used_dates = {
            day
            for occurrence in task.occurrences
            for day in (occurrence.day, occurrence.scheduled_at.date())
        }
        if day in used_dates or not task.filter_by_state("open"):
            return
        response = self.client.expect_error(
            "update_task", taskId=task.id, on=str(day), status="skipped"
        )
        choices = {choice.due for choice in parse_rows(response)}
        assert choices, response
        assert choices <= {
            format_due(occurrence.day, occurrence.time) for occurrence in task.occurrences
        }, response

    def check_ambiguous_completion_rejected(self, task):
        """Assert that completing a date with several occurrences fails and lists them."""
        day = self.today + DAY * self.random.randint(-1, 3)
        candidates = [
            occurrence
            for occurrence in task.filter_by_date_range(day, day)
            if occurrence.state in ("open", "missed")
        ]
        if len(candidates) < 2 or task.kind == "event":
            return
        response = self.client.expect_error(
            "update_task", taskId=task.id, on=str(day), status="done"
        )
        assert {make_row(task, occurrence) for occurrence in candidates} <= set(
            parse_rows(response)
        ), response

    # Checks

    def list_expected_rows(self, *states):
        return [
            make_row(task, occurrence)
            for task in self.tasks.values()
            for occurrence in task.filter_by_state(*states)
        ]

    def fetch_all_rows(self, **filters):
        """Return the rows of all list_tasks pages for `filters`."""
        rows = []
        while True:
            response = self.client.call("list_tasks", limit=PAGE_SIZE, offset=len(rows), **filters)
            page = parse_rows(response)
            rows += page
            if len(page) < PAGE_SIZE:
                return rows

    def is_overdue(self, task):
        return any(
            occurrence.state == "open" and occurrence.day < self.today
            for occurrence in task.occurrences
        )

    def check_open_list(self):
        """Assert that list_tasks returns each task's open occurrences up to today, or its next."""
        expected = []
        for task in self.tasks.values():
            open_occurrences = task.filter_by_state("open")
            due_occurrences = [
                occurrence for occurrence in open_occurrences if occurrence.day <= self.today
            ]
            expected += [
                make_row(task, occurrence) for occurrence in due_occurrences or open_occurrences[:1]
            ]
        assert_same_rows(self.fetch_all_rows(status="open"), expected)

    def check_misses_are_reported(self):
        """Assert that missed occurrences are counted and, unless daily, reported by date."""
        for task in self.tasks.values():
            response = self.client.call("list_tasks", status="open", query=task.name)
            match = re.search(r"(\d+) missed in the last 7 days", response)
            assert (int(match[1]) if match else 0) == task.count_recent_misses(self.now), response
            for occurrence in task.filter_by_state("open")[:1]:
                if missed_occurrence := task.find_preceding_miss(occurrence):
                    assert (
                        f"{missed_occurrence.day} was missed by {missed_occurrence.assignee}"
                        in response
                    )

    def check_recent_history(self):
        """Assert that closed occurrences dated four days ago or later match the model."""
        first_day = self.today - 4 * DAY
        recent_occurrences = [
            (task, occurrence)
            for task in self.tasks.values()
            for occurrence in task.filter_by_state(*CLOSED_STATES)
            if occurrence.day >= first_day
        ]
        # An occurrence that was completed early is listed under its completion date.
        since = min(
            [
                first_day,
                *(
                    occurrence.completed_at.date()
                    for _, occurrence in recent_occurrences
                    if occurrence.completed_at
                ),
            ]
        )
        actual = [row for row in self.fetch_all_rows(since=str(since)) if row.due >= str(first_day)]
        assert_same_rows(
            actual, [make_row(task, occurrence) for task, occurrence in recent_occurrences]
        )

    def check_full_history(self):
        assert_same_rows(
            self.fetch_all_rows(since=str(START_TIME.date())),
            self.list_expected_rows(*CLOSED_STATES),
        )

    def check_history_by_status(self):
        for state in CLOSED_STATES:
            assert_same_rows(self.fetch_all_rows(status=state), self.list_expected_rows(state))

    def check_agenda(self):
        """Assert that the agenda for a random date lists the model's tasks and assignees."""
        day = self.today + DAY * self.random.choice([0, 0, 1, 2, 3, 5, 8, 13])
        response = self.client.call("get_agenda", date=str(day), days=1)
        assignees_by_task_id = parse_agenda(response)
        for task in self.tasks.values():
            assignees = {
                occurrence.assignee
                for occurrence in task.filter_by_date_range(day, day)
                if occurrence.state == "open"
            }
            was_missed = any(
                occurrence.state == "missed" for occurrence in task.filter_by_date_range(day, day)
            )
            if assignees:
                assert assignees <= assignees_by_task_id.get(task.id, set()), (task.name, response)
            elif not was_missed and not self.is_overdue(task):  # otherwise a warning may list it
                assert task.id not in assignees_by_task_id, (task.name, response)

    def check_calendar(self):
        """Assert that the next 60 days of the exported calendar match the model."""
        self.client.call("export_calendar")
        calendar_entries = parse_calendar(self.client.read("household.ics"))
        (self.client.path / "household.ics").unlink()  # prevents a re-export after every edit
        last_day = self.today + 60 * DAY
        for task in self.tasks.values():
            # Overdue occurrences are exported with today's date, which this check excludes.
            first_day = self.today + DAY if self.is_overdue(task) else self.today
            entries = [
                (summary, day, time)
                for summary, day, time in calendar_entries
                if summary.startswith(task.name) and first_day <= day <= last_day
            ]
            expected = [
                (f"{task.name} ({occurrence.assignee})", occurrence.day, occurrence.time)
                for occurrence in task.filter_by_date_range(first_day, last_day)
                if occurrence.state == "open"
            ]
            assert_same_rows(entries, expected)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_edits_over_one_year_match_reference_model_in_all_views(make_client, seed):
    client = make_client(zone=LONDON)
    simulation = Simulation(client, seed)
    for last_day in STAGE_END_DATES:
        while simulation.today < last_day:
            simulation.run_step()
        simulation.check_full_history()
        simulation.check_calendar()
    simulation.check_history_by_status()


def test_export_calendar_preserves_duration_of_rescheduled_event(make_client):
    client = make_client(zone=LONDON)
    create_recurring_tasks(client)
    client.call("update_task", match="Swimming", on="2027-03-30", due="2027-03-31 18:10")
    client.call("export_calendar")
    events = icalendar.Calendar.from_ical(client.read("household.ics")).events
    durations = {event.duration for event in events if event["SUMMARY"].startswith("Swimming")}
    assert durations == {dt.timedelta(minutes=45)}
