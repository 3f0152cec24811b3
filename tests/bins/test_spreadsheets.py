import pytest
from councils import (
    convert_weeks_to_dates,
    expect_import_error,
    get_week_date,
    import_calendar,
    read_imported_dates,
)

CSV_ROWS = ["Date,Bin", "14/01/2027,Rubbish", "21/01/2027,Cans", "04/02/2027,Rubbish"]
EXPECTED_DATES_BY_BIN = {"Rubbish": ["2027-01-14", "2027-02-04"], "Cans": ["2027-01-21"]}


def make_csv(*rows):
    return "\r\n".join([*rows, ""])


def import_and_read_dates(client, content, file_name="council.csv", **arguments):
    assert "Skipped" not in import_calendar(client, content, file_name, **arguments)
    return read_imported_dates(client)


def make_csv_with_dates(*dates, header="Date,Bin"):
    bin_names = "Rubbish", "Cans", "Rubbish"
    return make_csv(
        header, *(f"{date},{bin_name}" for date, bin_name in zip(dates, bin_names, strict=True))
    )


CSV_LAYOUTS = {
    "one bin per row": make_csv(*CSV_ROWS),
    "no header": make_csv(*CSV_ROWS[1:]),
    "bin first": "Service,When\nRubbish,2027-01-14\nCans,2027-01-21\nRubbish,2027-02-04",
    "numeric flags": make_csv(
        "Route,Date,Rubbish,Cans,Mattresses",
        "East,01/14/27,1,0,0",
        "East,01/21/27,0,1,0",
        "East,02/04/27,1,0,0",
    ),
    "x flags": "Date,Rubbish,Cans\n14/01/2027,x,\n21/01/2027,,X\n04/02/2027,x,",
    "yes/no flags": "Date,Rubbish,Cans\n14/01/2027,Yes,No\n21/01/2027,No,Yes\n04/02/2027,Yes,No",
    "flag with comment": make_csv(
        "Date,Rubbish,Cans", "14/01/2027,Yes,", "21/01/2027,,Yes", "04/02/2027,Yes (late),"
    ),
    "second header row": make_csv(
        "Date,Rubbish,Cans", ",(grey),(blue)", "14/01/2027,x,", "21/01/2027,,x", "04/02/2027,x,"
    ),
    "date column per bin": "Rubbish,Cans\n14/01/2027,21/01/2027\n04/02/2027,",
    "date row per bin": "Rubbish,14/01/2027,04/02/2027\nCans,21/01/2027,",
    "dates in header": "Bin,14/01/2027,21/01/2027,04/02/2027\nRubbish,x,,x\nCans,,x,",
    "weekdays": make_csv(
        '"Jour";"Date";"Bac"',
        '"jeu.";"14.01.2027";"Rubbish"',
        '"jeu.";"21.01.2027";"Cans"',
        '"jeu.";"04.02.2027";"Rubbish"',
    ),
    "outlook": make_csv(
        "Subject,Start Date,Start Time,End Date,All day event,Reminder on/off,Reminder Date",
        "Rubbish,1/14/2027,12:00:00 AM,1/15/2027,True,True,1/13/2027",
        "Cans,1/21/2027,12:00:00 AM,1/22/2027,True,True,1/20/2027",
        "Rubbish,2/4/2027,12:00:00 AM,2/5/2027,True,True,2/3/2027",
    ),
    "scheduled and revised dates": make_csv(
        "Bin,Usual date,Revised date",
        "Rubbish,13/01/2027,14/01/2027",
        "Cans,20/01/2027,21/01/2027",
        "Rubbish,03/02/2027,04/02/2027",
    ),
    "calendar date": make_csv_with_dates(
        "14/01/2027", "21/01/2027", "04/02/2027", header="Calendar date,Bin"
    ),
    "title row": make_csv("Thistlewick bins,", ",", *CSV_ROWS),
    "title row with date": make_csv("Printed,20/12/2026", "", *CSV_ROWS),
    "empty rows": make_csv("", CSV_ROWS[0], ",", CSV_ROWS[1], "", *CSV_ROWS[2:], ",", ","),
    "footer row": make_csv(*CSV_ROWS, "", "Put bins out by 7am"),
    "repeated header": make_csv(*CSV_ROWS[:3], CSV_ROWS[0], CSV_ROWS[3]),
    "excel separator line": make_csv("sep=;", *CSV_ROWS).replace(",", ";"),
    "tabs": make_csv(*CSV_ROWS).replace(",", "\t"),
    "pipes": make_csv(*CSV_ROWS).replace(",", " | "),
}


@pytest.mark.parametrize("layout_name", CSV_LAYOUTS)
def test_import_returns_same_dates_for_all_supported_layouts(client, layout_name):
    bin_mapping = list(EXPECTED_DATES_BY_BIN) if layout_name == "flag with comment" else None
    import_calendar(client, CSV_LAYOUTS[layout_name], "council.csv", bin_mapping=bin_mapping)
    assert read_imported_dates(client) == EXPECTED_DATES_BY_BIN


@pytest.mark.parametrize(
    "dates",
    [
        ("14/1/27", "21/1/27", "4/2/27"),
        ("1-14-2027", "1-21-2027", "2-4-2027"),
        ("2027/01/14", "2027/01/21", "2027/02/04"),
        ("20270114", "20270121", "20270204"),
        ("14-Jan-27", "21-Jan-27", "04-Feb-27"),
        ("Thursday 14th January 2027", "Thursday 21st January 2027", "Thursday 4th February 2027"),
        ('"Jan 14, 2027"', '"Jan 21, 2027"', '"Feb 4, 2027"'),
        ("2027-01-14T00:00:00", "2027-01-21 07:00", "2027-02-04T00:00:00+01:00"),
        ("Torsdag den 14-01-2027", "Torsdag den 21-01-2027", "Torsdag den 04-02-2027"),
        ("Do. 14.01.2027", "Do. 21.01.2027", "Do. 04.02.2027"),
    ],
)
def test_import_parses_common_date_formats(client, dates):
    assert import_and_read_dates(client, make_csv_with_dates(*dates)) == EXPECTED_DATES_BY_BIN


def test_import_accepts_multiple_bins_per_date_or_cell(client):
    rows = "2027-01-14,Rubbish", "2027-01-14,Food", '2027-01-21,"Glass and jars, Food"'
    assert import_and_read_dates(
        client, make_csv("day,what", *rows), bin_mapping=["Rubbish", "Food", "Glass and jars"]
    ) == {
        "Rubbish": ["2027-01-14"],
        "Food": ["2027-01-14", "2027-01-21"],
        "Glass and jars": ["2027-01-21"],
    }


def test_import_reads_bins_from_multiple_columns(client):
    content = make_csv("Date,Bin 1,Bin 2", "2027-01-14,Rubbish,Food", "2027-01-21,Cans,Food")
    assert import_and_read_dates(client, content).keys() == {"Rubbish", "Cans", "Food"}


def test_import_reports_row_with_empty_date_from_merged_cell(client):
    response = import_calendar(
        client, make_csv("Date,Bin", "2027-01-14,Rubbish", ",Food"), "council.csv"
    )
    assert "Food" in response


def test_import_accepts_arbitrary_bin_name_as_date_column_header(client):
    content = make_csv("Black,Blue", "14/01/2027,21/01/2027", "28/01/2027,")
    assert import_and_read_dates(client, content, bin_mapping=["Black", "Blue"]) == {
        "Black": ["2027-01-14", "2027-01-28"],
        "Blue": ["2027-01-21"],
    }


def test_import_retains_bin_column_with_street_in_header(client):
    content = make_csv("Date,Rubbish,Street leaves", "14/01/2027,x,", "21/01/2027,,x")
    assert import_and_read_dates(client, content).keys() == {"Rubbish", "Street leaves"}


def test_import_treats_any_flag_column_header_as_event_summary(client):
    content = make_csv(
        "Date,Weekly food,Glass (monthly),Blue round bin", "2027-01-12,x,x,", "2027-01-19,x,,x"
    )
    dates_by_bin = import_and_read_dates(client, content, bin_mapping=["Food", "Glass", "Blue"])
    assert {bin_name: len(dates) for bin_name, dates in dates_by_bin.items()} == {
        "Food": 2,
        "Glass": 1,
        "Blue": 1,
    }


@pytest.mark.parametrize("header", ["", "Date"])
def test_import_of_dates_only_derives_bin_name_from_file_name(client, header):
    dates_by_bin = import_and_read_dates(
        client, make_csv(header, "14/01/2027", "04/02/2027"), "Garden_waste.csv"
    )
    assert dates_by_bin == {"Garden waste": ["2027-01-14", "2027-02-04"]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_import_decodes_csv_in_windows_encodings(client, encoding):
    content = make_csv("Wochentag;Datum;Art", "Mi;13.01.2027;Sperrmüll", "Do;21.01.2027;Grüngut")
    dates_by_bin = import_and_read_dates(client, content.encode(encoding))
    assert dates_by_bin == {"Sperrmüll": ["2027-01-13"], "Grüngut": ["2027-01-21"]}


@pytest.mark.parametrize(
    "dates", [("01/02/2027", "08/02/2027", "01/03/2027"), ("14/01/2027", "01/21/2027", "4/2/2027")]
)
def test_import_rejects_ambiguous_day_month_order(client, dates):
    assert "ambiguous" in expect_import_error(client, make_csv_with_dates(*dates), "council.csv")


def test_import_infers_day_first_order_from_weekdays(client):
    content = make_csv("Day,Date,Bin", "Monday,01/02/2027,Cans", "Monday,08/02/2027,Cans")
    assert import_and_read_dates(client, content) == {"Cans": ["2027-02-01", "2027-02-08"]}


def test_import_reports_invalid_dates_and_imports_valid_rows(client):
    response = import_calendar(
        client, make_csv(*CSV_ROWS, "31/02/2027,Cans", "tbc,Cans"), "council.csv"
    )
    assert "Skipped 2" in response
    assert read_imported_dates(client) == EXPECTED_DATES_BY_BIN


def test_import_attaches_notes_column_to_collection(client):
    import_and_read_dates(
        client, make_csv("Date,Bin,Notes", "2027-01-14,Cans,", '2027-01-22,Cans,"Late, for snow"')
    )
    assert read_imported_dates(client).keys() == {"Cans"}
    assert "Late, for snow" in client.list_collections()["2027-01-22"]


def test_import_does_not_create_bin_from_repeated_note(client):
    rows = [f"2027-01-{day_of_month},Cans,Out by 6am" for day_of_month in (14, 21, 28)]
    assert import_and_read_dates(
        client, make_csv("Date,Bin,Notes", "2027-01-07,Cans,", *rows)
    ).keys() == {"Cans"}


MULTI_AREA_CSV = make_csv("Round,Date,Bin", "East,2027-01-14,Cans", "West,2027-01-15,Cans")


def test_import_with_multiple_areas_requires_area_argument(client):
    error_message = expect_import_error(client, MULTI_AREA_CSV, "council.csv")
    assert all(keyword in error_message for keyword in ("East", "West", "area"))
    assert "East, West" in expect_import_error(client, MULTI_AREA_CSV, "council.csv", area="North")
    assert import_and_read_dates(client, MULTI_AREA_CSV, area="west") == {"Cans": ["2027-01-15"]}


@pytest.mark.parametrize("header", ["Village", "Town", "Suburb", "Ort", "Gemeinde"])
def test_import_with_multiple_values_in_location_column_requires_area(client, header):
    assert "area" in expect_import_error(
        client, MULTI_AREA_CSV.replace("Round", header), "council.csv"
    )


def test_import_does_not_treat_area_columns_as_bins(client):
    content = make_csv(
        "Bin,Zone 1,Zone 2", "Cans,14/01/2027,15/01/2027", "Food,21/01/2027,22/01/2027"
    )
    assert "area" in expect_import_error(client, content, "council.csv")


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (make_csv("Date,Bin", *["2027-01-14,Cans"] * 20_001), "more than 20,000 dates"),
        (make_csv("Date,Bin", *(f"2027-01-14,Thing{index}" for index in range(110))), "Which bins"),
        (make_csv(*CSV_ROWS) + " " * 2_000_000, "limit is 2 MB"),
        (make_csv("Date,Bin", "14 January,Cans"), "year"),
        ("", "it is empty"),
        (b"PK\x03\x04\x14\x00\x81\x8d\x90\x00\xff", "Cannot use"),
    ],
    ids=["dates", "bins", "bytes", "no year", "empty", "workbook"],
)
def test_import_rejects_invalid_spreadsheet_without_modifying_files(
    client, content, expected_error
):
    client.call("set_bin", bin_type="Cans", repeat="every friday")
    assert expected_error in expect_import_error(client, content, "council.csv")


def test_import_accepts_letter_as_collection_flag(client):
    content = make_csv("Date,Green Bin,Garbage", "2027-01-12,T,T", "2027-01-19,T,0")
    dates_by_bin = import_and_read_dates(client, content)
    assert {bin_name: len(dates) for bin_name, dates in dates_by_bin.items()} == {
        "Green Bin": 2,
        "Garbage": 1,
    }


def test_import_matches_bin_name_in_description_column(client):
    rows = "Cans/Food,2027-01-12,With the green bin", "Rubbish,2027-01-19,With the green bin"
    dates_by_bin = import_and_read_dates(
        client,
        make_csv("Subject,Date,Description", *rows),
        bin_mapping=["Cans", "Rubbish", "Green"],
    )
    assert dates_by_bin["Green"] == ["2027-01-12", "2027-01-19"]


def test_import_with_compound_area_selects_rows_matching_all_components(client):
    content = make_csv(
        "Town,Street,Date,Bin",
        "Otley,Mill Lane,2027-01-14,Cans",
        "Otley,High Street,2027-01-15,Cans",
        "Ilkley,Mill Lane,2027-01-16,Cans",
    )
    assert import_and_read_dates(client, content, area="Otley; Mill Lane") == {
        "Cans": ["2027-01-14"]
    }


def test_import_normalizes_case_and_unicode_form_of_area_names(client):
    content = make_csv("Round,Date,Bin", "Côte,2027-01-14,Cans", "CO\u0302TE,2027-01-21,Cans")
    assert import_and_read_dates(client, content) == {"Cans": ["2027-01-14", "2027-01-21"]}


def test_import_accepts_flag_column_with_comments(client):
    rows = [
        "Date,Refuse,Caddy",
        f"{get_week_date(0)},1,0 REFUSE",
        f"{get_week_date(1)},0,1 CADDY",
        f"{get_week_date(2)},1,1 ALL",
    ]
    response = import_calendar(client, "\n".join(rows), "rounds.csv")
    assert read_imported_dates(client) == convert_weeks_to_dates(
        {"Refuse": [0, 2], "Caddy": [1, 2]}
    )
    assert 'the text after the 0 or 1 in column "Caddy"' in response


@pytest.mark.parametrize(
    "content",
    [
        "Date,Refuse,Crew\n2027-01-12,1,North team\n2027-01-19,1,South team",
        "Date,Bin,Crew\n2027-01-12,Refuse,North team\n2027-01-19,Refuse,South team",
    ],
)
def test_import_reports_ignored_column(client, content):
    assert 'Skipped 1: the unrecognized column "Crew"' in import_calendar(
        client, content, "rounds.csv"
    )


@pytest.mark.parametrize("note", ["No. 5 ✓", "Nº 2", "½ load", "→ 7"])
def test_import_decodes_valid_utf8_as_utf8(client, note):
    rows = [f"{get_week_date(index)},Recycling,{'' if index else note}" for index in range(5)]
    import_calendar(client, "\n".join(["Date,Bin,Notes", *rows]), "rounds.csv")
    assert client.list_collections()[get_week_date(0)] == f"Recycling - {note}"
