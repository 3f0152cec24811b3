import re

import pytest
from samples import make_forecast, make_location

LOCATIONS = [
    make_location("Newport", "Rhode Island", "United States", "US", 1),
    make_location("Newport", "Nova Scotia", "Canada", "CA", 2),
    make_location("Newport", "Wales", "United Kingdom", "GB", 3),
    make_location("Newport", "Oregon", "United States", "US", 4),
    make_location("Newport Beach", "California", "United States", "US", 5),
]


def test_weather_defaults_to_current_and_two_day_forecast_for_default_location(make_client):
    assert make_client(city="Leeds").call("weather").splitlines() == [
        "Leeds, England, United Kingdom",
        "Now (09:00): light rain, 5°C, wind 12 km/h, feels like 2°C",
        "Mon 2027-01-04: overcast, 0 to 9°C, precip 40% 1.5 mm, wind 20 km/h",
        "Tue 2027-01-05: overcast, 0 to 9°C, precip 40% 1.5 mm, wind 20 km/h",
        "Weather data by Open-Meteo.com (https://open-meteo.com/), CC BY 4.0",
    ]
    assert "No default location" in make_client().expect_error("weather")


@pytest.mark.parametrize(
    ("city", "latitude"),
    [
        ("Newport", 1),
        ("Newport, Wales", 3),
        ("newport,U.K.", 3),
        ("Newport, OR", 4),
        ("Newport, Oregon, USA", 4),
        ("Newport, CA", 5),
        ("Newport, Canada", 2),
    ],
)
def test_weather_with_region_qualifier_selects_matching_location(client, service, city, latitude):
    service.routes["/v1/search"] = {"results": LOCATIONS}
    response = client.call("weather", city=city)
    assert (
        service.requests[-1].query["latitude"] == str(latitude)
        and LOCATIONS[latitude - 1]["admin1"] in response.split("\n")[0]
    )
    assert ("Others of that name: Newport, " in response) == (latitude != 5)


def test_weather_rejects_unmatched_city_or_qualifier(client, service):
    assert "Matches elsewhere: Leeds, England" in client.expect_error(
        "weather", city="Leeds, France"
    )
    service.routes["/v1/search"] = {"generationtime_ms": 0.1}
    assert "No location is named" in client.expect_error("weather", city="x&count=1")
    assert service.requests[-1].query == {"name": "x&count=1", "count": "100"}


def test_weather_for_date_lists_day_periods_and_assigns_rain_to_preceding_hour(client, service):
    service.routes["/v1/forecast"] = make_forecast(rain_hours=["2027-01-05T12:00"])
    assert client.call("weather", city="Leeds", date="tomorrow").splitlines()[3:5] == [
        "morning 06-12: rain, 6 to 11°C, precip 90% 2 mm, wind 10 km/h",
        "afternoon 12-18: mainly clear, 12 to 17°C, dry, wind 10 km/h",
    ]
    assert "covers Mon 2027-01-04 to Tue 2027-01-19" in client.expect_error(
        "weather", city="Leeds", date="in 3 weeks"
    )


def test_hourly_forecast_applies_dst_transition_of_location(client, service):
    service.routes["/v1/forecast"] = make_forecast("2027-03-26", rain_hours=["2027-03-28T12:00"])
    assert "afternoon 12-18: rain, 11 to 16°C" in client.set_clock("2027-03-26T09:00").call(
        "weather", city="Leeds", date="sunday"
    )


def test_cached_forecast_resolves_dates_in_location_zone_across_midnight(client, service):
    service.routes["/v1/forecast"] = make_forecast("2027-01-05", "Pacific/Auckland", 13 * 3600)
    assert "\nWed 2027-01-06" in client.set_clock("2027-01-05T10:58").call(
        "weather", city="x", date="tomorrow"
    )
    assert "\nThu 2027-01-07" in client.set_clock("2027-01-05T11:02").call(
        "weather", city="x", date="tomorrow"
    )


def test_weekly_forecast_fits_in_one_kilobyte_and_is_cached_across_calls(client, service):
    assert len(client.call("weather", city="Leeds", days=7).encode()) < 1000
    assert (
        client.set_clock("2027-01-04T09:09")
        .call("weather", city="leeds", days=16)
        .count("2027-01-")
        == 16
    )
    assert len(service.requests) == 2
    client.set_clock("2027-01-04T09:11").call("weather", city="Leeds")
    assert [request.path for request in service.requests[2:]] == ["/v1/forecast"]


def test_weather_handles_imperial_units_null_values_and_zero_coordinate(make_client, service):
    forecast = service.routes["/v1/forecast"]
    forecast["daily_units"]["temperature_2m_max"] = "°F"
    forecast["daily"] |= {
        "weather_code": [None, 42],
        "temperature_2m_min": [None, None],
        "time": forecast["daily"]["time"][:2],
    }
    service.routes["/v1/search"] = {"results": [{"name": "Greenwich", "latitude": 51.5}]}
    response = make_client(imperial=True).call("weather", city="Greenwich")
    assert (
        "Mon 2027-01-04: 9°F, precip 40% 1.5 in, wind 20 mph\nTue 2027-01-05: weather code 42,"
        in response
    )
    assert (
        service.requests[1].query.items()
        >= {"temperature_unit": "fahrenheit", "longitude": "0", "timezone": "auto"}.items()
    )


def test_weather_api_key_is_sent_and_redacted_from_errors(make_client, service):
    service.routes["/v1/forecast"] = 400, {"error": True, "reason": "Bad key k3y"}, {}
    response = make_client(weather_key="k3y").expect_error("weather", city="Leeds")
    assert (
        "Bad key" in response
        and "k3y" not in response
        and service.requests[1].query["apikey"] == "k3y"
    )


def test_day_period_reports_most_severe_weather_code(client, service):
    service.routes["/v1/forecast"]["hourly"]["weather_code"][13:15] = [75, 80]
    assert "afternoon 12-18: heavy snow" in client.call("weather", city="Leeds", date="today")


def test_failed_geocoding_is_not_cached_permanently(client, service):
    geocoding_response = service.routes.pop("/v1/search")
    client.expect_error("weather", city="Leeds")
    service.routes["/v1/search"] = geocoding_response
    assert "overcast" in client.set_clock("2027-01-04T09:02").call("weather", city="Leeds")


def test_weather_for_tonight_extends_past_midnight(client, service):
    service.routes["/v1/forecast"] = make_forecast(rain_hours=["2027-01-05T03:00"])
    response = client.call("weather", city="Leeds", date="tonight")
    assert "evening 18-24: mainly clear" in response and "Tue 2027-01-05 00-06: rain" in response
    assert "morning" not in response


def test_weather_before_dawn_includes_current_night_only_for_tonight(client):
    client.set_clock("2027-01-04T02:00")
    assert "the rest of this night" in client.call("weather", city="Leeds", date="tonight")
    assert "the rest of this night" not in client.call("weather", city="Leeds", date="friday night")


@pytest.mark.parametrize(
    ("date", "expected_day", "expected_period"),
    [
        ("tomorrow afternoon", "Tue 2027-01-05", "afternoon"),
        ("this evening", "Mon 2027-01-04", "evening"),
        ("Friday morning", "Fri 2027-01-08", "morning"),
    ],
)
def test_weather_for_day_period_returns_only_that_period(
    client, date, expected_day, expected_period
):
    response = client.call("weather", city="Leeds", date=date)
    assert re.findall(r"(?m)^(\w+ [\d-]{10}):", response) == [expected_day]
    assert re.findall(r"(?m)^(\w+) \d\d-\d\d:", response) == [expected_period]


@pytest.mark.parametrize(
    ("date", "expected_days"), [("this weekend", range(9, 11)), ("next week", range(11, 18))]
)
def test_weather_for_date_range_lists_every_day(client, date, expected_days):
    response = client.call("weather", city="Leeds", date=date)
    assert list(map(int, re.findall(r"2027-01-(\d\d):", response))) == list(expected_days)
    assert len(response.encode()) < 2000


def test_weather_for_in_progress_date_range_starts_today(client, service):
    service.routes["/v1/forecast"] = make_forecast("2027-01-05")
    service.routes["/v1/forecast"]["current"]["time"] = "2027-01-06T09:00"
    response = client.set_clock("2027-01-06T09:00").call("weather", city="Leeds", date="this week")
    assert "Wed 2027-01-06" in response and "2027-01-05" not in response


def test_weather_code_96_is_reported_as_thunderstorm_without_hail(client, service):
    service.routes["/v1/forecast"]["daily"]["weather_code"][0] = 96
    response = client.call("weather", city="Leeds")
    assert "thunderstorm" in response and "hail" not in response


def test_weather_in_half_hour_offset_zone_includes_today_until_midnight(client, service):
    def serve_forecast(request):
        start_date = "2027-01-04" if request.query.get("past_days") == "1" else "2027-01-05"
        forecast = make_forecast(start_date, "America/St_Johns", -12_600)
        forecast["current"]["time"] = "2027-01-04T23:45"
        return forecast

    service.routes["/v1/forecast"] = serve_forecast
    response = client.set_clock("2027-01-05T03:15").call("weather", city="Leeds", date="today")
    assert "Mon 2027-01-04: overcast" in response


def test_weather_accepts_explicit_date_and_hour_ranges(client, service):
    service.routes["/v1/forecast"] = make_forecast(rain_hours=["2027-01-05T12:00"])
    dates = re.findall(
        r"(?m)^\w+ ([\d-]{10}):", client.call("weather", city="x", date="6 to 8 Jan")
    )
    assert dates == ["2027-01-06", "2027-01-07", "2027-01-08"]
    assert "hours 11-14: rain" in client.call("weather", city="x", date="tomorrow 11 to 1:30pm")
    assert "hours 13-15: mainly clear" in client.call("weather", city="x", date="tomorrow 1-3pm")
