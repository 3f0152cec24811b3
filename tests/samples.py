"""Builders for minimal synthetic GitHub responses, Open-Meteo responses and iCalendar files."""

import datetime as dt


def make_repo(name="octo/kettle", **overrides):
    """Return the GitHub repository object for `name`, updated with `overrides`."""
    return {
        "full_name": name,
        "html_url": f"https://github.com/{name}",
        "description": "Boils water",
        "stargazers_count": 1234,
        "forks_count": 56,
        "open_issues_count": 7,
        "language": "Python",
        "license": {"spdx_id": "MIT", "name": "MIT License"},
        "topics": ["tea", "kitchen"],
        "pushed_at": "2027-01-02T10:00:00Z",
        "archived": False,
        "has_issues": True,
    } | overrides


def make_issue(number, **overrides):
    """Return the GitHub issue object for issue `number`, updated with `overrides`."""
    return {
        "number": number,
        "title": f"Leak {number}",
        "state": "open",
        "html_url": f"https://github.com/octo/kettle/issues/{number}",
        "created_at": "2027-01-01T10:00:00Z",
        "user": {"login": "reporter"},
        "comments": 0,
        "labels": [],
        "body": "It drips.",
    } | overrides


def make_comment(number):
    return {"created_at": "2027-01-02T10:00:00Z", "user": None, "body": f"Comment {number}"}


def make_location(name, region, country, country_code, latitude=53.8):
    """Return an Open-Meteo geocoding result."""
    coordinates = {"latitude": latitude, "longitude": -1.5}
    names = {"name": name, "admin1": region, "country": country, "country_code": country_code}
    return names | coordinates


def make_forecast(
    start_date="2027-01-04", zone="Europe/London", utc_offset_seconds=0, rain_hours=()
):
    """Return an Open-Meteo forecast in time zone `zone` for 16 identical days from `start_date`.

    Each hourly temperature equals the hour of the day. `rain_hours` lists the ISO timestamps at
    which hours with rain end.
    """
    days = [str(dt.date.fromisoformat(start_date) + dt.timedelta(index)) for index in range(16)]
    hours = [f"{day}T{hour:02}:00" for day in days for hour in range(24)]
    daily = {
        "weather_code": 3,
        "temperature_2m_min": -0.2,
        "temperature_2m_max": 8.6,
        "precipitation_sum": 1.5,
    }
    daily |= {"precipitation_probability_max": 40, "wind_speed_10m_max": 20.2}
    current = {
        "temperature_2m": 5.4,
        "apparent_temperature": 2.1,
        "weather_code": 61,
        "wind_speed_10m": 12,
    }
    return {
        "utc_offset_seconds": utc_offset_seconds,
        "timezone": zone,
        "current": {"time": f"{start_date}T09:00", "relative_humidity_2m": None} | current,
        "daily_units": {"temperature_2m_max": "°C"},
        "daily": {"time": days} | {name: [value] * 16 for name, value in daily.items()},
        "hourly": {
            "time": hours,
            "temperature_2m": [int(hour[11:13]) for hour in hours],
            "weather_code": [63 if hour in rain_hours else 1 for hour in hours],
            "precipitation": [2.0 if hour in rain_hours else 0 for hour in hours],
            "precipitation_probability": [90 if hour in rain_hours else 0 for hour in hours],
            "wind_speed_10m": [10] * len(hours),
        },
    }


def make_default_routes(start_date="2027-01-04"):
    """Return MockHttpService routes for GitHub and Open-Meteo, forecasting from `start_date`."""
    return {
        "/repos/octo/kettle": make_repo(),
        "/repos/octo/kettle/releases/latest": {
            "tag_name": "v2.0",
            "published_at": "2026-12-25T10:00:00Z",
        },
        "/repos/octo/kettle/issues": [make_issue(9), make_issue(8)],
        "/repos/octo/kettle/issues/9": make_issue(9, comments=2),
        "/repos/octo/kettle/issues/9/comments": [make_comment(1), make_comment(2)],
        "/search/issues": {"total_count": 1, "items": [make_issue(9)]},
        "/v1/search": {"results": [make_location("Leeds", "England", "United Kingdom", "GB")]},
        "/v1/forecast": make_forecast(start_date),
    }


def make_event(summary, start, *property_lines):
    """Return a VEVENT with `summary` and the additional `property_lines`.

    `start` is an ISO date, or the text that follows "DTSTART", beginning with ";" or ":".
    """
    start = start if start[0] in ";:" else f";VALUE=DATE:{start.replace('-', '')}"
    return "\r\n".join(
        ["BEGIN:VEVENT", f"SUMMARY:{summary}", f"DTSTART{start}", *property_lines, "END:VEVENT"]
    )


def make_ics(*components):
    """Return the text of a VCALENDAR that contains `components`."""
    return "\r\n".join(
        ["BEGIN:VCALENDAR", "VERSION:2.0", "PRODID:-//test//EN", *components, "END:VCALENDAR", ""]
    )
