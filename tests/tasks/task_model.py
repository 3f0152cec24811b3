"""Reference model of recurring tasks: an explicit list of all occurrences and their states.

The server stores a recurrence rule and its overrides. The model stores no rule: all occurrences are
generated in advance, and an edit modifies only those that it targets. Datetimes are naive local
times.
"""

import datetime as dt
from copy import copy
from dataclasses import dataclass, replace
from itertools import cycle, pairwise

NOON = dt.time(12)
CLOSED_STATES = ("done", "skipped", "missed")


@dataclass
class Occurrence:
    scheduled_at: dt.datetime
    day: dt.date
    time: dt.time | None
    assignee: str
    rotation_assignee: str
    state: str = "open"  # or done, skipped, missed, or passed for an event
    has_assignee_override: bool = False
    was_reopened: bool = False
    completed_at: dt.datetime | None = None
    completed_by: str | None = None

    @property
    def due_at(self):
        return dt.datetime.combine(self.day, self.time or NOON)

    def complete(self, now, completed_by):
        # Completing a missed occurrence records an unreported completion at its due time.
        self.completed_at = self.due_at if self.state == "missed" else now
        self.state = "done"
        self.completed_by = completed_by or self.assignee

    def override_assignee(self, assignee):
        self.assignee = assignee
        self.has_assignee_override = assignee != self.rotation_assignee

    def skip(self):
        self.state = "skipped"
        self.completed_at = self.completed_by = None

    def reopen(self):
        self.state = "open"
        self.was_reopened = True
        self.completed_at = self.completed_by = None


@dataclass
class RecurringTask:
    id: int
    name: str
    kind: str  # on expiry, a "chore" is missed, a "bill" stays open, an "event" is passed
    occurrences: list
    preceding_due_at: dt.datetime | None = None
    is_twice_daily: bool = False
    is_daily: bool = False

    def copy(self):
        return replace(self, occurrences=[copy(occurrence) for occurrence in self.occurrences])

    def filter_by_state(self, *states):
        return sort_by_due_time(
            occurrence for occurrence in self.occurrences if occurrence.state in states
        )

    def filter_by_date_range(self, first_day, last_day):
        return sort_by_due_time(
            occurrence for occurrence in self.occurrences if first_day <= occurrence.day <= last_day
        )

    def expire_occurrences(self, now):
        """Set open occurrences that expired by `now` to "passed" (events) or "missed" (chores)."""
        if self.kind == "event":
            for occurrence in self.filter_by_state("open"):
                if occurrence.day < now.date():
                    occurrence.state = "passed"
        if self.kind == "chore":
            for occurrence, next_occurrence in pairwise(sort_by_due_time(self.occurrences)):
                if occurrence.state == "open" and now >= self.get_missed_time(
                    occurrence, next_occurrence
                ):
                    occurrence.state = "missed"

    def get_missed_time(self, occurrence, next_occurrence):
        if self.is_daily or (next_occurrence.day - occurrence.day).days <= 1:
            return next_occurrence.due_at - (next_occurrence.due_at - occurrence.due_at) / 4
        return dt.datetime.combine(next_occurrence.day, dt.time())

    def count_recent_misses(self, now):
        return sum(
            now - dt.timedelta(days=7) < self.get_missed_time(occurrence, next_occurrence) <= now
            for occurrence, next_occurrence in pairwise(sort_by_due_time(self.occurrences))
            if occurrence.state == "missed"
        )

    def find_preceding_miss(self, occurrence):
        """Return the missed occurrence that the line of `occurrence` must report, or None."""
        unskipped_occurrences = self.filter_by_state("open", "done", "missed")
        earlier_occurrences = [
            other for other in unskipped_occurrences if other.due_at < occurrence.due_at
        ]
        if earlier_occurrences and earlier_occurrences[-1].state == "missed" and not self.is_daily:
            return earlier_occurrences[-1]
        return None

    def complete_next_occurrence(self, now, completed_by):
        """Complete and return the earliest open occurrence at `now`, recording `completed_by`.

        Return None for an event, or if the completion probably duplicates the previous one.
        """
        if self.kind == "event":
            return None
        completion_dates = [
            occurrence.completed_at.date() for occurrence in self.filter_by_state("done")
        ]
        earliest_open = self.filter_by_state("open")[0]
        is_due_later = earliest_open.day > now.date() and not self.is_daily
        if (self.kind == "bill" or is_due_later) and now.date() in completion_dates:
            return None
        previous_end_time = self.get_previous_end_time(earliest_open)
        if (
            previous_end_time
            and now < previous_end_time + (earliest_open.due_at - previous_end_time) / 2
        ):
            return None
        earliest_open.complete(now, completed_by)
        return earliest_open

    def get_previous_end_time(self, occurrence):
        """Return the later of the due and completion times of the predecessor of `occurrence`."""
        earlier_occurrences = sort_by_due_time(
            other for other in self.occurrences if other.due_at < occurrence.due_at
        )
        if not earlier_occurrences:
            return self.preceding_due_at
        previous = earlier_occurrences[-1]
        return max(previous.due_at, previous.completed_at or previous.due_at)

    def postpone_next_occurrence(self, today, day, time):
        """Move the earliest open occurrence to `day` and `time`.

        Occurrences from `today` onward that then precede it, or that it replaces, are skipped,
        unless the task is a bill.
        """
        postponed, *later_occurrences = self.filter_by_state("open")
        previous_due_at = postponed.due_at
        postponed.day, postponed.time = day, time
        if self.kind == "bill":
            return
        # A short postponement does not replace an occurrence that is due much later on `day`.
        replacement_cutoff = postponed.due_at + abs(postponed.due_at - previous_due_at) / 4
        for occurrence in later_occurrences:
            is_replaced = (
                occurrence.day == day
                and occurrence.due_at <= replacement_cutoff
                and not self.is_twice_daily
            )
            if occurrence.day >= today and (occurrence.due_at < postponed.due_at or is_replaced):
                occurrence.skip()

    def set_rotation(self, now, rotation):
        """Assign `rotation` in scheduled date order, starting at the next open occurrence."""
        next_occurrence = self.filter_by_state("open")[0]
        start_index = self.occurrences.index(next_occurrence)
        for index, occurrence in enumerate(self.occurrences):
            is_past = (
                occurrence.due_at < now or occurrence.scheduled_at < next_occurrence.scheduled_at
            )
            is_historical = occurrence.state == "done" or (
                occurrence.state in CLOSED_STATES and is_past
            )
            occurrence.rotation_assignee = rotation[(index - start_index) % len(rotation)]
            if not is_historical and not occurrence.has_assignee_override:
                occurrence.assignee = occurrence.rotation_assignee


def sort_by_due_time(occurrences):
    return sorted(occurrences, key=lambda occurrence: occurrence.due_at)


def generate_occurrences(days, times, rotation):
    """Return one occurrence per pair of `days` and `times`, assigned by cycling `rotation`."""
    slots = [(day, time) for day in days for time in times]
    return [
        Occurrence(
            dt.datetime.combine(day, time or NOON),
            day,
            time,
            assignee=assignee,
            rotation_assignee=assignee,
        )
        for (day, time), assignee in zip(slots, cycle(rotation))
    ]
