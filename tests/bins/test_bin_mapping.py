"""Mapping of event summaries to bins: inferred, stored, or requested from the caller.

Integers in expected values are week indexes (see `councils.get_week_date`).
"""

import pytest
from councils import (
    convert_weeks_to_dates,
    expect_import_error,
    get_week_date,
    import_calendar,
    make_weekly_calendar,
    read_imported_dates,
)
from samples import make_event, make_ics

DEADLINES_CALENDAR = make_weekly_calendar(
    "Refuse", "Bulky waste - last day to book", "Bulky waste", "Residents meeting"
)
DEADLINES_BIN_MAPPING = ["Refuse", "Bulky waste", "none: last day to book, meeting"]


def assert_imported_weeks(client, summaries, expected_weeks, **arguments):
    import_calendar(client, make_weekly_calendar(*summaries), **arguments)
    assert read_imported_dates(client) == convert_weeks_to_dates(expected_weeks)


@pytest.mark.parametrize(
    ("first_summary", "second_summary"),
    [
        ("Food", "Garden waste"),
        ("Gelbe Tonne", "Altpapier 4wö"),
        ("Blue bin", "Black bin"),
        ("可燃ごみ", "不燃ごみ"),
    ],
)
def test_import_of_unambiguous_summaries_needs_no_mapping(client, first_summary, second_summary):
    assert_imported_weeks(
        client,
        [first_summary, second_summary, first_summary],
        {first_summary: [0, 2], second_summary: [1]},
    )


def test_import_strips_emoji_and_collection_suffix_from_bin_name(client):
    assert_imported_weeks(
        client, ["♻️ Glass collection", "FOOD", "Food"], {"Glass": [0], "Food": [1, 2]}
    )


@pytest.mark.parametrize("summary_template", ["{} - 8 Mill Lane", "Bin collection: {}"])
def test_import_strips_common_prefix_or_suffix_from_bin_names(client, summary_template):
    assert_imported_weeks(
        client,
        [summary_template.format("Food"), summary_template.format("Glass")],
        {"Food": [0], "Glass": [1]},
    )


@pytest.mark.parametrize(
    "summaries",
    [
        ["First day of term", "Half term", "Report cards"],
        ["Biology"],
        ["Hull v Cardiff"],
        ["Cardio", "Rest day"],
        ["Refuse", "No garden waste"],
        ["Refuse", "Recycling centre closed"],
        ["Papier", "Termin płatności"],
        ["Rubbish", "No collection"],
        ["Rubbish", "No rubbish"],
        ["Rubbish", "Rubbish (late)"],
        ["Rubbish and Recycling"],
        ["Papier / Gelber Sack"],
        ["Waste", "Garden waste"],
        ["Glass", "Recycling", "Glass recycling"],
        ["Restmüll 2-wöchentlich", "Restmüll 4-wöchentlich"],
        ["Cans 12.01.2027"],
        ["Bin day"],
        ["Odbiór odpadów\nBio, papier"],
        ["Müllabfuhr\nPapier", "Müllabfuhr\nGlas"],
        ["Put the garden waste out"],
        [f"{letter * 3} waste" for letter in "abcdefghijklm"],
    ],
)
def test_import_of_ambiguous_summaries_requests_mapping_without_writing(client, summaries):
    assert "Which bins" in expect_import_error(client, make_weekly_calendar(*summaries))


def test_mapping_request_lists_unmapped_events_bins_and_argument_syntax(client):
    client.call("set_bin", bin_type="General", colour="black")
    error_message = expect_import_error(
        client, make_weekly_calendar("Cans 12/01/2027\nRinse them", "Fair", "Cans 26 January")
    )
    assert error_message.splitlines()[1:4] == [
        '"Cans 12/01/2027" or "Cans 26 January": 2, Tue 2027-01-12 to Tue 2027-01-26; '
        'described as "Rinse them"',
        '"Fair": 1, Tue 2027-01-19',
        "The user's bins: General (black).",
    ]
    assert "bins=[" in error_message


def test_mapping_request_with_many_summaries_reports_omitted_count(client):
    names = ["".join(chr(97 + int(digit)) for digit in f"{index:04}") for index in range(900)]
    error_message = expect_import_error(
        client, make_ics(*(make_event(f"Lesson {name}", get_week_date(0)) for name in names))
    )
    assert "more: the next call lists them" in error_message and "bins=[" in error_message


@pytest.mark.parametrize(
    ("summaries", "bin_mapping", "expected_weeks"),
    [
        (["Trash", "Trash & Cans"], ["trash", "Cans"], {"trash": [0, 1], "Cans": [1]}),
        (["Tubs, tins & cartons"], ["Tubs, tins & cartons"], {"Tubs, tins & cartons": [0]}),
        (["GRÜN-GUT (Tour 2)"], ["Garden: grun gut"], {"Garden": [0]}),
        (
            ["Recycling", "Non-recycling"],
            ["Recycling", "General: non recycling"],
            {"Recycling": [0], "General": [1]},
        ),
        (["Both, please"], ["Food: both", "Cans: both"], {"Food": [0], "Cans": [0]}),
        (["Bulky waste", "No bulky waste"], ["Bulky waste", "none: no"], {"Bulky waste": [0]}),
        (
            [
                "Bin day\nRefuse",
                "Bin day\nRefuse, Cans",
                "Bin day\nNo refuse",
                "Bin day\nFair, Cans",
            ],
            ["Refuse", "Cans", "none: no refuse, fair"],
            {"Refuse": [0, 1], "Cans": [1, 3]},
        ),
        (
            ["Cans (blue)\nRinse off any food", "Food"],
            ["Cans", "Food"],
            {"Cans": [0], "Food": [1]},
        ),
    ],
)
def test_bin_mapping_assigns_summaries_to_bins(client, summaries, bin_mapping, expected_weeks):
    assert_imported_weeks(client, summaries, expected_weeks, bin_mapping=bin_mapping)


def test_mapping_matches_whole_words_and_reports_remaining_unmapped_events(client):
    error_message = expect_import_error(
        client, make_weekly_calendar("Food", "Seafood"), bins=["Food"]
    )
    assert '"Seafood"' in error_message and '"Food"' not in error_message


def test_import_reports_ignored_events_and_unmatched_phrases(client):
    response = import_calendar(
        client, DEADLINES_CALENDAR, bins=[*DEADLINES_BIN_MAPPING, "Garden: green waste"]
    )
    assert "Bulky waste 1 (next Tue 2027-01-26), Refuse 1" in response
    assert 'Ignored: "Bulky waste - last day to book" 1, "Residents meeting" 1' in response
    assert "No event title contains: green waste" in response


def test_import_stores_infrequent_summary_as_collection_note(client):
    import_calendar(
        client,
        make_weekly_calendar("Rubbish", "Rubbish", "Rubbish (one day late)"),
        bin_mapping=["Rubbish"],
    )
    assert list(client.list_collections().values()) == [
        *["Rubbish"] * 2,
        "Rubbish - Rubbish (one day late)",
    ]


def test_stored_mapping_applies_to_later_import(client, make_client):
    import_calendar(
        client,
        make_weekly_calendar("Cans - Mill Lane 12 Jan 2027", "Fair"),
        bin_mapping=["Cans", "none: fair"],
    )
    later_calendar = make_ics(
        make_event("Cans - Mill Lane 7 March 2028", "2028-03-07"), make_event("Fair", "2028-03-08")
    )
    import_calendar(make_client(), later_calendar, "next.ics")
    assert read_imported_dates(client) == {"Cans": [get_week_date(0), "2028-03-07"]}


@pytest.mark.parametrize("summary", ["No refuse", "Refuse - last day to pay", "Refuse & Textiles"])
def test_import_requests_mapping_for_known_bin_name_with_new_tokens(client, summary):
    import_calendar(client, DEADLINES_CALENDAR, bin_mapping=DEADLINES_BIN_MAPPING)
    assert summary in expect_import_error(
        client, make_weekly_calendar("Refuse", summary), "next.ics"
    )


def test_stored_mapping_does_not_accept_context_tokens_individually(client):
    import_calendar(
        client, make_weekly_calendar("Refuse", "Cans (no glass)"), bin_mapping=["Refuse", "Cans"]
    )
    assert "No refuse" in expect_import_error(
        client, make_weekly_calendar("Cans (no glass)", "No refuse"), "next.ics"
    )


def test_later_mapping_extends_stored_mapping(client):
    import_calendar(client, make_weekly_calendar("Trash & Cans"), bin_mapping=["Trash", "Cans"])
    import_calendar(
        client,
        make_weekly_calendar("Trash & Cans", "Cans, Textiles"),
        "next.ics",
        bin_mapping=["Textiles"],
    )
    assert read_imported_dates(client) == convert_weeks_to_dates(
        {"Trash": [0], "Cans": [0, 1], "Textiles": [1]}
    )


def test_import_stops_matching_descriptions_once_summaries_contain_bin_name(client):
    import_calendar(
        client,
        make_weekly_calendar("Bin day\nRefuse", "Bin day\nCans"),
        bin_mapping=["Refuse", "Cans"],
    )
    later_calendar = make_ics(
        make_event("Cans", get_week_date(4)),
        make_event("Refuse", get_week_date(5), "DESCRIPTION:Keep cans out"),
    )
    import_calendar(client, later_calendar, "next.ics", bins=["Refuse", "Cans"])
    assert read_imported_dates(client) == convert_weeks_to_dates({"Refuse": [0, 5], "Cans": [1, 4]})


@pytest.mark.parametrize(
    "incorrect_mapping",
    [["Pots and jars", "Rubbish"], ["Rubbish", "none: pots"], ["Rubbish: pots"]],
)
def test_reimport_with_new_mapping_corrects_previous_mapping(client, incorrect_mapping):
    calendar = make_weekly_calendar("Pots and jars", "Rubbish")
    import_calendar(client, calendar, bin_mapping=incorrect_mapping)
    import_calendar(client, calendar, bins=["Plastic: pots", "Glass: jars"])
    expected_dates = convert_weeks_to_dates({"Plastic": [0], "Glass": [0], "Rubbish": [1]})
    assert read_imported_dates(client) == expected_dates
    assert "nothing changed" in import_calendar(client, calendar)


def test_reimport_remaps_inferred_bin_to_configured_bin(client):
    assert_imported_weeks(client, ["Refuse", "Cans"], {"Refuse": [0], "Cans": [1]})
    client.call("set_bin", bin_type="General")
    assert_imported_weeks(
        client, ["Refuse", "Cans"], {"General": [0], "Cans": [1]}, bins=["general: refuse"]
    )


def test_import_matches_configured_bins_by_name_keyword_and_colour(client):
    client.call("set_bin", bin_type="Garden")
    client.call("set_bin", bin_type="Paper", colour="blue")
    client.call("set_bin", bin_type="Rubbish", colour="green", keywords=["non-recycling"])
    summaries = ["Garden waste", "Blue bin collection", "Non-recycling & Paper", "Green waste"]
    assert_imported_weeks(
        client,
        summaries,
        {"Garden": [0], "Paper": [1, 2], "Rubbish": [2], "Green waste": [3]},
        bin_mapping=["Green waste"],
    )


def test_colour_shared_by_two_bins_matches_neither(client):
    for bin_name in "Garden", "Glass":
        client.call("set_bin", bin_type=bin_name, colour="green")
    assert_imported_weeks(
        client,
        ["Green bin", "Glass"],
        {"Green bin": [0], "Glass": [1]},
        bin_mapping=["Green bin: green"],
    )


def test_ignore_phrase_takes_precedence_over_longer_bin_name(client):
    client.call("set_bin", bin_type="Garden waste")
    assert_imported_weeks(
        client, ["Refuse", "Garden waste"], {"Refuse": [0]}, bins=["Refuse", "none: garden"]
    )


def test_colour_in_mapping_resolves_to_configured_bin(client):
    client.call("set_bin", bin_type="Paper", colour="purple")
    assert_imported_weeks(
        client, ["Purple and Black"], {"Paper": [0], "Black": [0]}, bin_mapping=["Purple", "Black"]
    )


def test_import_rejects_mapping_that_ignores_all_events(client):
    assert "no event that maps to a bin" in expect_import_error(
        client, make_weekly_calendar("Half term"), bins=["none: term"]
    )


def test_import_rejects_bin_count_above_limit(client):
    bin_names = [f"Thing{index}" for index in range(101)]
    assert "more than 100 bins" in expect_import_error(
        client, make_weekly_calendar(*bin_names), bins=bin_names
    )


def test_import_requests_mapping_for_new_bin_when_bins_exist(client):
    client.call("set_bin", bin_type="Papier", repeat="weekly", start=get_week_date(0))
    import_calendar(
        client,
        make_weekly_calendar("Papiertonne", "Papiertonne"),
        bin_mapping=["Papier: Papiertonne"],
    )
    assert read_imported_dates(client) == convert_weeks_to_dates({"Papier": [0, 1]})
