import pytest
from councils import import_calendar
from samples import make_event, make_ics


@pytest.fixture
def make_feed_client(make_client, service):
    """Serve a two-event feed, and return a factory of clients configured with its URL."""
    service.routes["/secret.ics"] = make_ics(
        make_event("Green bin", "2027-01-12"), make_event("Green bin", "2027-01-26")
    ).encode()
    return lambda: make_client(feed_url=f"{service.url}/secret.ics")


def test_feed_replaces_example_and_is_cached_for_one_day_across_restarts(make_feed_client, service):
    assert (
        make_feed_client().call("get_next_collection")
        == make_feed_client().call("get_next_collection")
        == "Tue 2027-01-12: Green bin"
    )
    assert len(service.requests) == 1
    service.routes["/secret.ics"] = make_ics(make_event("Green bin", "2027-01-13")).encode()
    assert (
        make_feed_client().set_clock("2027-01-05T09:01").call("get_next_collection")
        == "Wed 2027-01-13: Green bin"
    )


def test_feed_applies_bin_keywords_and_moves(make_feed_client):
    client = make_feed_client()
    client.call("set_bin", bin_type="garden", keywords=["green"])
    client.call("move_collections", date="2027-01-12", shift_days=1)
    assert (
        client.call("get_next_collection") == "Wed 2027-01-13: garden (moved from Tue 2027-01-12)"
    )
    assert (
        "secret"
        not in client.call("get_bin_types") + (client.state_directory / "feed.json").read_text()
    )


@pytest.mark.parametrize(
    "failure_response",
    [(503, b"", {}), (404, b"", {}), b"<html>Down for works</html>", make_ics().encode()],
)
def test_failed_refresh_returns_cached_feed_and_reports_age(
    make_feed_client, service, make_client, failure_response
):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = failure_response
    client = make_feed_client().set_clock("2027-01-07T10:00")
    for _ in range(2):
        response = client.call("get_next_collection")
        assert (
            response.startswith("Tue 2027-01-12: Green bin")
            and "3 days old" in response
            and "secret" not in response
        )
    assert len(service.requests) == 2
    uncached_error = make_client(feed_url=f"{service.url}/secret.ics?house=2").expect_error(
        "get_next_collection"
    )
    assert "has not been fetched yet" in uncached_error and "secret" not in uncached_error


def test_move_persists_after_feed_drops_scheduled_date(make_feed_client, service):
    make_feed_client().call("move_collections", date="2027-01-12", shift_days=3)
    service.routes["/secret.ics"] = make_ics(make_event("Green bin", "2027-01-26")).encode()
    assert (
        make_feed_client()
        .set_clock("2027-01-14")
        .call("get_next_collection")
        .startswith("Fri 2027-01-15")
    )


def test_feed_fetch_completes_after_timeout_and_serves_next_call(
    make_feed_client, make_client, service
):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = lambda request: (
        service.block_until_shutdown(request)
        or make_ics(make_event("Green bin", "2027-01-13")).encode()
    )
    short_timeout_client = make_client(
        feed_url=f"{service.url}/secret.ics", http_timeout=0.2
    ).set_clock("2027-01-06T10:00")
    assert "2 days old" in short_timeout_client.call("get_agenda")
    service.shutdown_event.set()
    assert (
        make_feed_client().set_clock("2027-01-06T10:01").call("get_next_collection")
        == "Wed 2027-01-13: Green bin"
    )


def make_feed_body(*entries):
    """Return iCalendar bytes for `entries`, each a summary and a date, e.g. "Cans 2027-01-12"."""
    return make_ics(*(make_event(*entry.rsplit(" ", 1)) for entry in entries)).encode()


def test_feed_preserves_bins_absent_from_feed(make_feed_client):
    client = make_feed_client()
    client.call("set_bin", bin_type="Food", repeat="every friday")
    import_calendar(client, make_ics(make_event("Glass", "2027-01-20")), bin_mapping=["Glass"])
    assert client.list_collections("2027-01-12", 9) == {
        "2027-01-12": "Green bin",
        "2027-01-15": "Food",
        "2027-01-20": "Glass",
    }


def test_feed_overrides_rule_only_within_date_range_of_bin(make_feed_client):
    client = make_feed_client()
    client.call("set_bin", bin_type="Green bin", repeat="every friday")
    assert [date[8:] for date in client.list_collections(days=26)] == ["08", "12", "26", "29"]


def test_refresh_with_later_start_date_preserves_collection_today(make_feed_client, service):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body("Green bin 2027-01-26")
    assert list(make_feed_client().set_clock("2027-01-12T06:00").list_collections()) == [
        "2027-01-12",
        "2027-01-26",
    ]


def test_refresh_with_later_start_date_preserves_intervening_collections(make_feed_client, service):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body("Green bin 2027-01-26")
    assert list(make_feed_client().set_clock("2027-01-08").list_collections()) == [
        "2027-01-12",
        "2027-01-26",
    ]


def test_refresh_with_new_start_date_of_other_bin_preserves_earlier_dates(
    make_feed_client, service
):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body("Glass 2027-01-14", "Green bin 2027-01-26")
    assert (
        make_feed_client()
        .set_clock("2027-01-11")
        .list_collections()["2027-01-12"]
        .endswith("Green bin")
    )


def test_refresh_lists_same_day_postponement_on_new_date(make_feed_client, service):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body("Green bin 2027-01-13", "Green bin 2027-01-26")
    assert "2027-01-13" in make_feed_client().set_clock("2027-01-12T06:00").list_collections()


@pytest.mark.parametrize(
    ("first_date", "retained_dates"), [("2027-01-15", []), ("2027-01-16", ["2027-01-12"])]
)
def test_refresh_treats_start_date_up_to_three_days_later_as_move(
    make_feed_client, service, first_date, retained_dates
):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body(
        f"Green bin {first_date}", "Green bin 2027-01-26"
    )
    assert list(make_feed_client().set_clock("2027-01-08").list_collections()) == [
        *retained_dates,
        first_date,
        "2027-01-26",
    ]


def test_refresh_removes_date_dropped_from_middle_of_feed(make_feed_client, service):
    make_feed_client().call("get_next_collection")
    service.routes["/secret.ics"] = make_feed_body("Green bin 2027-01-12", "Green bin 2027-02-02")
    assert list(make_feed_client().set_clock("2027-01-06").list_collections()) == [
        "2027-01-12",
        "2027-02-02",
    ]


@pytest.mark.parametrize(
    ("charset", "encoding", "bin_name"),
    [
        ("windows-1252", "cp1252", "Biodéchets"),
        ("ISO-8859-1", "latin-1", "Sperrmüll"),
        ("iso-8859-2", "iso-8859-2", "Szkło"),
        ("Shift_JIS", "shift_jis", "燃えるごみ"),
        ("utf8", "utf-8", "Sperrmüll"),
    ],
)
def test_feed_is_decoded_with_declared_charset(
    make_feed_client, service, charset, encoding, bin_name
):
    body = make_ics(make_event(bin_name, "2027-01-12")).encode(encoding)
    service.routes["/secret.ics"] = 200, body, {"Content-Type": f"text/calendar; charset={charset}"}
    assert make_feed_client().list_collections() == {"2027-01-12": bin_name}


def test_feed_accepts_csv_body(make_feed_client, service):
    service.routes["/secret.ics"] = b"Date,Bin\n14/01/2027,Cans\n"
    assert make_feed_client().list_collections() == {"2027-01-14": "Cans"}


@pytest.fixture
def yearly_feed_client(make_client, service):
    service.routes["/2027/bins.ics"] = make_feed_body("Cans 2027-01-14", "Cans 2027-12-23")
    return make_client(feed_url=service.url + "/{year}/bins.ics")


def test_feed_url_year_placeholder_expands_to_current_year(yearly_feed_client, service):
    assert list(yearly_feed_client.list_collections(days=360)) == ["2027-01-14", "2027-12-23"]
    assert [request.path for request in service.requests] == ["/2027/bins.ics"]


def test_next_year_feed_is_merged_in_december_once_available(yearly_feed_client, service):
    assert list(yearly_feed_client.set_clock("2027-12-18").list_collections()) == ["2027-12-23"]
    service.routes["/2028/bins.ics"] = make_feed_body("Cans 2028-01-06")
    assert list(yearly_feed_client.set_clock("2027-12-20").list_collections()) == [
        "2027-12-23",
        "2028-01-06",
    ]


def test_next_year_feed_is_fetched_when_current_year_feed_is_missing(yearly_feed_client, service):
    yearly_feed_client.set_clock("2027-12-18").list_collections()
    del service.routes["/2027/bins.ics"]
    service.routes["/2028/bins.ics"] = make_feed_body("Cans 2028-01-06")
    assert list(yearly_feed_client.set_clock("2027-12-22").list_collections()) == [
        "2027-12-23",
        "2028-01-06",
    ]


def test_previous_year_dates_persist_after_year_rollover(yearly_feed_client, service):
    yearly_feed_client.set_clock("2027-12-18").list_collections()
    service.routes["/2028/bins.ics"] = make_feed_body("Cans 2028-01-06")
    assert list(yearly_feed_client.set_clock("2028-01-02").list_collections("2027-12-20")) == [
        "2027-12-23",
        "2028-01-06",
    ]


def test_feed_lists_mapped_events_and_reports_unmapped_events_until_mapped(
    make_feed_client, service
):
    service.routes["/secret.ics"] = make_feed_body(
        "Refuse 2027-01-12", "Refuse (delayed) 2027-01-20", "Refuse 2027-01-26"
    )
    client = make_feed_client()
    assert list(client.list_collections()) == ["2027-01-12", "2027-01-26"]
    for tool_name in "get_agenda", "get_next_collection", "get_bin_types", "export_calendar":
        assert '"Refuse (delayed)"' in client.call(tool_name)
    assert "No collections" not in client.call("get_upcoming_collections", start="18 to 24 January")
    assert '"Refuse (delayed)": 1, Wed 2027-01-20' in client.expect_error(
        "import_calendar", path="feed"
    )
    assert "Refuse 3" in client.call("import_calendar", path="feed", bins=["Refuse"])
    assert make_feed_client().list_collections()["2027-01-20"] == "Refuse - Refuse (delayed)"
    assert "not shown" not in make_feed_client().call("get_agenda")
    assert "imports" not in client.read_json("bin_days.json")


def test_feed_with_only_unmapped_events_does_not_report_no_bins(make_feed_client, service):
    service.routes["/secret.ics"] = make_feed_body("Cans & Food 2027-01-05")
    response = make_feed_client().call("get_agenda")
    assert "Cans & Food" in response and "No bins" not in response
