"""Helpers that build and import a council's calendar file, and read the resulting bins."""

import datetime as dt

from samples import make_event, make_ics


def import_calendar(client, content, file_name="council.ics", **arguments):
    """Write `content` to `file_name`, import it with `arguments`, and return the response text.

    If `arguments` includes a non-empty `bin_mapping`, first assert that the import fails and
    requests a mapping, then retry with `bin_mapping` as the `bins` argument.
    """
    path = str(client.write(file_name, content))
    if bin_mapping := arguments.pop("bin_mapping", None):
        error_message = client.expect_error("import_calendar", path=path, **arguments)
        assert "Which bins do these event titles" in error_message
        arguments["bins"] = bin_mapping
    return client.call("import_calendar", path=path, **arguments)


def expect_import_error(client, content, file_name="council.ics", **arguments):
    """Write `content` to `file_name`, assert that its import fails, and return the message."""
    path = str(client.write(file_name, content))
    return client.expect_error("import_calendar", path=path, **arguments)


def get_week_date(week_index):
    """Return the ISO date of the Tuesday `week_index` weeks after 2027-01-12."""
    return str(dt.date(2027, 1, 12) + dt.timedelta(weeks=week_index))


def make_weekly_calendar(*event_texts):
    """Return iCalendar text with one event per item of `event_texts`, a week apart from week 0.

    The first line of an item is the event's summary, and each further line is a description.
    """
    events = []
    for week_index, text in enumerate(event_texts):
        summary, *descriptions = text.replace(",", r"\,").replace(";", r"\;").split("\n")
        description_lines = [f"DESCRIPTION:{description}" for description in descriptions]
        events.append(make_event(summary, get_week_date(week_index), *description_lines))
    return make_ics(*events)


def read_imported_dates(client):
    """Return {bin name: sorted ISO dates} for all imports in `client`'s bin_days.json.

    The response text is ambiguous: its comma separator can also occur within a bin name.
    """
    dates_by_bin = {}
    for entry in client.read_json("bin_days.json")["imports"]:
        for bin_name, dates in entry["dates"].items():
            dates_by_bin[bin_name] = sorted([*dates_by_bin.get(bin_name, []), *dates])
    return dates_by_bin


def convert_weeks_to_dates(weeks_by_bin):
    """Convert `weeks_by_bin`, {bin name: week indexes}, to {bin name: ISO dates}."""
    return {
        bin_name: [get_week_date(week_index) for week_index in week_indexes]
        for bin_name, week_indexes in weeks_by_bin.items()
    }
