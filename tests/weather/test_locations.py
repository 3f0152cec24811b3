import unicodedata

import pytest
from samples import make_location

LOCATIONS = []


def add_location(name, region, country, country_code, population, postcodes=(), **localized_names):
    """Append a geocoder result to LOCATIONS, with `localized_names` keyed by language code.

    Its id is also its latitude. Empty fields are omitted, as in the real geocoding API.
    """
    location_id = len(LOCATIONS) + 1
    fields = {"id": location_id, "population": population, "postcodes": list(postcodes)}
    fields |= make_location(name, region, country, country_code, location_id) | {
        "feature_code": "PPL"
    }
    LOCATIONS.append(({key: value for key, value in fields.items() if value}, localized_names))


add_location("Warsaw", "Masovia", "Poland", "PL", 1_700_000, pl="Warszawa")
add_location("Warszawa", "Ohio", "United States", "US", 0)
add_location("Moscow", "Moscow", "Russia", "RU", 10_000_000, ru="Москва")
add_location("Munich", "Bavaria", "Germany", "DE", 1_200_000, de="München")
add_location("München", "Brandenburg", "Germany", "DE", 0, de="München")
add_location("Rome", "Lazio", "Italy", "IT", 2_300_000, it="Roma")
add_location("Roma", "Queensland", "Australia", "AU", 6_800)
add_location("Gothenburg", "Västra Götaland", "Sweden", "SE", 570_000, sv="Göteborg")
add_location("Tokyo", "Tokyo", "Japan", "JP", 9_700_000, ja="東京")
add_location("Portland", "Oregon", "United States", "US", 650_000, ["97201"])
add_location("Portland", "Maine", "United States", "US", 66_000, ["04101"])
add_location("San Juan", "San Juan", "Argentina", "AR", 447_000)
add_location("San Juan", "San Juan", "", "PR", 418_000)
add_location("Douglas", "Georgia", "United States", "US", 11_000)
add_location("Douglas", "Douglas", "", "IM", 26_000)
add_location("Paris", "Île-de-France", "France", "FR", 2_100_000, ["75001"])
add_location("Addison", "Texas", "United States", "US", 15_000, ["75001"])
add_location("Leeds", "England", "United Kingdom", "GB", 455_000)
add_location("Salt Lake City", "Utah", "United States", "US", 200_000)
add_location("Ottawa", "Ontario", "Canada", "CA", 810_000)
add_location("Washington", "District of Columbia", "United States", "US", 690_000)


def normalize_text(text):
    characters = unicodedata.normalize("NFD", text.lower())
    return "".join(character for character in characters if not unicodedata.combining(character))


def search_locations(request):
    """Return locations whose postcode, or name in the requested language, has the query prefix."""
    language, prefix = request.query.get("language", "en"), normalize_text(request.query["name"])
    localized_locations = [
        fields | {"name": localized_names.get(language, fields["name"])}
        for fields, localized_names in LOCATIONS
    ]
    results = [
        location
        for location in localized_locations
        if any(
            normalize_text(text).startswith(prefix)
            for text in [location["name"], *location.get("postcodes", [])]
        )
    ]
    return {"results": results} if results else {"generationtime_ms": 0.1}


@pytest.fixture(autouse=True)
def mock_geocoder(service):
    service.routes["/v1/search"] = search_locations
    service.routes["/v1/get"] = lambda request: LOCATIONS[int(request.query["id"]) - 1][0]


def get_forecast_location(client, **arguments):
    return client.call("weather", **arguments).splitlines()[0]


@pytest.mark.parametrize(
    ("city", "expected"),
    [
        ("Warszawa", "Warsaw, Masovia"),
        ("Warszawa, Poland", "Warsaw, Masovia"),
        ("Warszawa, Ohio", "Warszawa, Ohio"),
        ("Москва", "Moscow"),
        ("München", "Munich"),
        ("München, Germany", "Munich"),
        ("Roma", "Rome"),
        ("Roma Italy", "Rome"),
        ("Göteborg", "Gothenburg"),
        ("東京", "Tokyo"),
    ],
)
def test_weather_with_native_city_name_resolves_location_or_requests_english_name(
    client, city, expected
):
    response, is_error = client.get_result("weather", city=city)
    assert "English name" in response if is_error else response.startswith(expected), response


@pytest.mark.parametrize(
    ("city", "expected"),
    [
        ("Portland ME", "Portland, Maine"),
        ("Portland, ME 04101", "Portland, Maine"),
        ("portland maine usa", "Portland, Maine"),
        ("Portland 04101", "Portland, Maine"),
        ("04101", "Portland, Maine"),
        ("04101-2345", "Portland, Maine"),
        ("Salt Lake City UT", "Salt Lake City"),
        ("Washington D.C.", "Washington"),
        ("San Juan, Puerto Rico", "San Juan, Puerto Rico"),
        ("San Juan PR", "San Juan, Puerto Rico"),
        ("Douglas, Isle of Man", "Douglas, Isle of Man"),
        ("Leeds LS1 4DY", "Leeds"),
        ("Ottawa, ON K1A 0B1", "Ottawa"),
        ("75001, US", "Addison"),
        ("75001 Paris", "Paris"),
    ],
)
def test_weather_resolves_postal_address_formats(client, city, expected):
    assert get_forecast_location(client, city=city).startswith(expected)


def test_weather_with_ambiguous_postcode_lists_other_countries(client):
    response = client.call("weather", city="75001")
    assert response.startswith("Paris") and "Addison, Texas, United States" in response


def test_weather_rejects_partial_postcode(client):
    assert "No location" in client.expect_error("weather", city="0410")


def test_weather_resolves_small_city_when_localized_search_fails(client, service):
    rate_limit_response = 429, {"error": True, "reason": "Too many concurrent requests"}, {}
    service.routes["/v1/search"] = lambda request: (
        rate_limit_response if "language" in request.query else search_locations(request)
    )
    assert get_forecast_location(client, city="Addison").startswith("Addison")


def test_set_location_writes_indented_json_and_lists_alternative_matches(
    client, make_client, service
):
    response = client.call("set_location", city="Portland", units="imperial")
    assert "Portland, Oregon" in response and "Portland, Maine" in response
    assert '\n  "city": "Portland, Oregon' in client.read("location.json")
    assert get_forecast_location(make_client()).startswith("Portland, Oregon")
    assert service.requests[-1].query["temperature_unit"] == "fahrenheit"


def test_agenda_uses_saved_location(client):
    client.call("set_location", city="Leeds")
    assert "overcast" in client.call("get_agenda")


def test_set_location_updates_units_and_city_independently(client):
    client.call("set_location", city="Leeds")
    assert "Leeds" in client.call("set_location", units="imperial")
    assert "imperial" in client.call("set_location", city="Paris")


def test_set_location_can_be_undone_or_cleared(client):
    client.call("set_location", city="Leeds")
    client.call("set_location", city="Paris")
    client.call("undo")
    assert get_forecast_location(client).startswith("Leeds")
    client.call("set_location", city="none")
    assert "set_location" in client.expect_error("weather")


def test_set_location_with_unknown_city_is_rejected(client):
    client.call("set_location", city="Leeds")
    assert "No location" in client.expect_error("set_location", city="Atlantis", units="imperial")


def test_set_location_reports_overriding_environment_variables(make_client, service):
    client = make_client(city="Leeds", imperial=False)
    response = client.call("set_location", city="Paris", units="imperial")
    assert "HOUSEHOLD_CITY" in response and "HOUSEHOLD_UNITS" in response
    assert get_forecast_location(client).startswith("Leeds")
    assert "temperature_unit" not in service.requests[-1].query


def test_externally_edited_location_is_geocoded_and_unknown_keys_are_preserved(client):
    client.call("set_location", city="Leeds")
    client.write("location.json", client.read_json("location.json") | {"city": "Paris", "flat": 4})
    assert get_forecast_location(client).startswith("Paris")
    client.call("set_location", units="imperial")
    assert client.read_json("location.json")["flat"] == 4


def test_invalid_location_file_is_reported_and_not_overwritten(client):
    client.write("location.json", '{"city": "Leeds"')
    assert "location.json" in client.expect_error("weather")
    assert "location.json" in client.expect_error("set_location", city="Paris")
