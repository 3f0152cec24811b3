"""Tests of the agenda view: the tools and resource advertised to hosts, and the page in Chromium.

If HOUSEHOLD_SCREENSHOTS is set to a directory, the layout test saves its screenshots there.
"""

import os
import shutil
from pathlib import Path

import pytest
from mcp.client import advertise
from playwright.sync_api import expect, sync_playwright
from samples import make_event, make_ics
from support import ROOT

UI_EXTENSION_ID = "io.modelcontextprotocol/ui"
APP_MIME_TYPE = "text/html;profile=mcp-app"
APP_EXTENSIONS = [advertise(UI_EXTENSION_ID, {"mimeTypes": [APP_MIME_TYPE]})]
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# An out-of-process iframe can start its timers before the mock clock is installed in its process.
DISABLE_SITE_ISOLATION_FLAG = "--disable-site-isolation-trials"


def read_view_resource(client):
    [agenda_tool] = [tool for tool in client.list_tools() if tool.name == "get_agenda"]
    uri = agenda_tool.meta["ui"]["resourceUri"]
    [contents] = client.portal.call(client.session.read_resource, uri).contents
    return contents


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_list_tools_includes_view_only_for_host_with_ui_extension(make_client, mode):
    base_tools = make_client(mode=mode).list_tools()
    assert not any(tool.meta for tool in base_tools)
    client = make_client(mode=mode, extensions=APP_EXTENSIONS, tool_groups=frozenset(["tasks"]))
    app_tools = [
        tool
        for tool in client.list_tools()
        if tool.name not in {base_tool.name for base_tool in base_tools}
    ]
    assert [tool.meta for tool in app_tools] == [{"ui": {"visibility": ["app"]}}] * 2
    assert read_view_resource(client).mime_type == APP_MIME_TYPE


def test_get_agenda_with_ui_extension_returns_unchanged_text_response(make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    client.call("create_task", description="Mow", due="today")
    result = client.portal.call(client.session.call_tool, "get_agenda", {})
    assert result.structured_content is None
    assert result.content[0].text == make_client().call("get_agenda")


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium browser, or skip the test if none is on PATH."""
    if not (executable_path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("the view needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable_path, args=[*OFFLINE_FLAGS, DISABLE_SITE_ISOLATION_FLAG]
        )
        yield browser
        browser.close()


@pytest.fixture
def populated_client(make_client):
    """Return a client with the UI extension, three bins, five tasks and a dated checkbox."""
    client = make_client(extensions=APP_EXTENSIONS, city="Leeds")
    client.call("set_bin", bin_type="Recycling", colour="blue", repeat="every tuesday")
    client.call("set_bin", bin_type="Garden", colour="brown", repeat="every friday")
    client.call("set_bin", bin_type="General", colour="black", repeat="every friday")
    tasks = [
        {"description": "Pay the water bill", "due": "2026-12-30", "priority": "high"},
        {"description": "Swimming kit", "due": "today 8:15am", "who": "Mia"},
        {"description": "Hoover", "repeat": "every mon, thu", "who": "Sam, Alex"},
        {"description": "Dentist", "due": "wed 3:30 to 4pm", "event": True, "place": "Mill Lane"},
        {"description": "Gran's birthday", "due": "15 jan", "event": True, "remind_days": 10},
    ]
    for task in tasks:
        client.call("create_task", **task)
    client.write("notes/Car.md", "- [ ] Book the MOT 📅 2027-01-09\n")
    return client


@pytest.fixture
def open_view(browser):
    """Yield `load_view`, then assert that the page raised no error and sent no request."""
    page = browser.new_page()
    errors_and_requests = []
    page.on("pageerror", lambda error: errors_and_requests.append(error))
    page.on("request", lambda request: errors_and_requests.append(request.url))

    def load_view(client, width=900, **options):
        """Load the view of `client` in the host page, and return (page, frame locator).

        `width` is the viewport width in pixels, and `options` override the host's default options.
        """

        def call_tool(tool_name, arguments):
            result = client.portal.call(client.session.call_tool, tool_name, arguments)
            return result.model_dump(mode="json", by_alias=True, exclude_none=True)

        page.clock.install(time=client.now)
        page.expose_function("callServerTool", call_tool)
        page.set_viewport_size({"width": width, "height": 400})
        page.set_content((ROOT / "tests/agenda/view_host.html").read_text(encoding="utf-8"))
        default_options = {
            "arguments": {"days": 7},
            "theme": "light",
            "capabilities": {"serverTools": {}},
        }
        default_options["dropped_messages"] = []
        page.evaluate(
            "loadView", default_options | options | {"html": read_view_resource(client).text}
        )
        return page, page.frame_locator("iframe")

    yield load_view
    page.close()
    assert errors_and_requests == []


def get_day_section(view, heading):
    return view.locator("section").filter(has=view.get_by_role("heading", name=heading))


def test_weekly_view_renders_bins_tasks_and_weather_by_day(open_view, populated_client):
    _, view = open_view(populated_client)
    expect(view.get_by_role("heading", level=1)).to_have_text("4 Jan to 10 Jan")
    expect(get_day_section(view, "Overdue")).to_contain_text(
        "Pay the water bill Important due 30 Dec 2026"
    )
    expect(get_day_section(view, "Today")).to_contain_text("08:15 Swimming kit Mia")
    expect(get_day_section(view, "Today")).to_contain_text("Recycling (blue) out tonight")
    expect(get_day_section(view, "Tuesday")).to_contain_text("Recycling (blue) collected")
    expect(get_day_section(view, "Wednesday")).to_contain_text("15:30–16:00 Dentist Mill Lane")
    expect(get_day_section(view, "Thursday")).to_contain_text("Hoover Alex")
    expect(get_day_section(view, "Thursday")).to_contain_text("Garden (brown) put out")
    expect(get_day_section(view, "Thursday")).not_to_contain_text("tonight")
    expect(get_day_section(view, "Saturday")).to_contain_text("Book the MOT Car.md")
    expect(get_day_section(view, "Sunday")).to_contain_text("0 to 9°C")
    expect(get_day_section(view, "Coming up")).to_contain_text("Gran's birthday")
    expect(view.locator("footer")).to_contain_text("Weather data by Open-Meteo.com")
    icon = get_day_section(view, "Tuesday").locator(".bin")
    colour = icon.evaluate("icon => getComputedStyle(icon, '::after').backgroundColor")
    assert colour == "rgb(43, 111, 201)"


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [320, 900])
def test_view_fits_viewport_width_and_applies_theme(open_view, populated_client, width, theme):
    page, view = open_view(populated_client, width, theme=theme)
    expect(get_day_section(view, "Sunday")).to_contain_text("°C")
    body = view.locator("body")
    assert body.evaluate("body => body.parentElement.scrollWidth") <= width
    background_colours = {"light": "rgb(253, 251, 246)", "dark": "rgb(32, 31, 29)"}
    expect(body).to_have_css("background-color", background_colours[theme])
    height = body.evaluate("body => Math.ceil(body.getBoundingClientRect().height)")
    expect(page.locator("iframe")).to_have_css("height", f"{height}px")
    if screenshot_directory := os.environ.get("HOUSEHOLD_SCREENSHOTS"):
        page.set_viewport_size({"width": width, "height": height})
        page.screenshot(path=Path(screenshot_directory, f"agenda-{width}-{theme}.png"))


def test_keyboard_toggle_completes_and_reopens_tasks_and_updates_model_context(
    open_view, populated_client
):
    page, view = open_view(populated_client)
    original_tasks = populated_client.call("list_tasks")
    for label in "Hoover Sam", "Swimming kit", "Book the MOT":
        view.get_by_role("checkbox", name=label).press("Space")
        expect(view.get_by_role("status")).to_have_text(f"Done: {label.removesuffix(' Sam')}")
        expect(view.get_by_role("checkbox", name=label)).to_be_focused()
    assert "2 done" in populated_client.call("list_tasks")
    assert (
        populated_client.read("notes/Car.md") == "- [x] Book the MOT 📅 2027-01-09 ✅ 2027-01-04\n"
    )
    page.wait_for_function("modelContext.length == 3")
    assert page.evaluate("modelContext[2]").count("Completed") == 3
    for label in "Hoover Sam", "Book the MOT", "Swimming kit":
        view.get_by_role("checkbox", name=label).press("Space")
        expect(view.get_by_role("status")).to_contain_text(f"Reopened: {label[:6]}")
    assert populated_client.call("list_tasks") == original_tasks
    page.wait_for_function("modelContext.length == 6")
    assert page.evaluate("modelContext[5]").count("Reopened") == 3


def get_task_row(view, text):
    return view.get_by_role("listitem").filter(has_text=text)


def click_checkbox(view, checkbox, expected_status):
    checkbox.click()
    expect(view.get_by_role("status")).to_contain_text(expected_status)


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        ({"due": "4 February"}, "has been moved or changed"),
        ({"description": "Rent and rates"}, "has been moved or changed"),
        ({"status": "done", "by": "Jo"}, "#1 was already done by Jo."),
        ({"status": "skipped"}, "has been skipped."),
        ({"status": "deleted"}, "#1 has been deleted."),
        ({"event": True}, "is now an event"),
    ],
)
def test_complete_stale_row_is_rejected_with_inline_error(
    open_view, make_client, change, expected_error
):
    client = make_client(extensions=APP_EXTENSIONS)
    client.call("create_task", description="Rent", repeat="monthly")
    page, view = open_view(client)
    expect(get_task_row(view, "Rent")).to_be_visible()
    client.call("update_task", taskId=1, **change)
    client.call("create_task", description="Fresh", due="today")
    files_before = client.read_files()
    view.get_by_role("checkbox").click()
    # The error is beside the row, or names the row if that is no longer listed.
    error_container = view.locator("li, #error").filter(has_text=expected_error)
    expect(error_container).to_contain_text("Rent")
    expect(view.get_by_role("status")).to_be_empty()
    expect(get_task_row(view, "Fresh")).to_be_visible()
    assert client.read_files() == files_before
    assert page.evaluate("modelContext") == []


def test_complete_later_rotation_occurrence_preserves_overdue_group_and_filter(
    open_view, populated_client
):
    populated_client.call("create_task", description="Old", due="2026-12-01", who="Alex")
    _, view = open_view(populated_client, arguments={"date": "next week", "who": "Alex"})
    expected_texts = ["Old Alex due 1 Dec 2026", "Hoover Alex"]
    task_rows = view.get_by_role("listitem").filter(has=view.get_by_role("checkbox"))
    expect(task_rows).to_have_text(expected_texts)
    click_checkbox(view, view.get_by_role("checkbox", name="Hoover"), "Done")
    expect(task_rows).to_have_text(expected_texts)
    expect(get_day_section(view, "Thursday").get_by_role("checkbox")).to_be_checked()


@pytest.mark.parametrize(
    ("label", "tool_name", "arguments", "expected_count"),
    [
        ("water bill", "update_task", {"taskId": 1, "status": "open"}, 1),
        ("water bill", "update_task", {"taskId": 1, "status": "open", "due": "1 March"}, 0),
        ("water bill", "update_task", {"taskId": 1, "status": "deleted"}, 0),
        ("MOT", "undo", {}, 1),
        ("MOT", "delete_note", {"filename": "Car"}, 0),
    ],
)
def test_completion_renders_stored_state_of_row_changed_by_chat(
    open_view, populated_client, label, tool_name, arguments, expected_count
):
    _, view = open_view(populated_client)
    click_checkbox(view, view.get_by_role("checkbox", name=label), "Done")
    populated_client.call(tool_name, **arguments)
    click_checkbox(view, view.get_by_role("checkbox", name="Swimming"), "Done: Swimming")
    expect(view.get_by_role("checkbox", checked=True)).to_have_count(1)
    expect(view.get_by_role("checkbox", name=label)).to_have_count(expected_count)


def test_quick_clicks_are_all_stored_while_forecast_hangs(open_view, populated_client):
    _, view = open_view(populated_client, dropped_messages=["forecast"])
    checkboxes = view.get_by_role("checkbox")
    expect(checkboxes).to_have_count(5)
    # The last row is completed, reopened and completed.
    checkboxes.evaluate_all("inputs => [0, 1, 2, 4, 4, 4].forEach(index => inputs[index].click())")
    expect(view.get_by_role("status")).to_have_text("Done: Book the MOT")
    expect(view.get_by_role("checkbox", checked=True)).to_have_count(4)
    expect(view.locator(".error")).to_have_count(0)
    assert "3 done" in populated_client.call("list_tasks")
    assert populated_client.read("notes/Car.md").startswith("- [x]")


def test_response_to_earlier_click_preserves_click_in_progress(open_view, populated_client):
    page, view = open_view(populated_client)
    expect(get_day_section(view, "Sunday")).to_contain_text("°C")
    view.get_by_role("checkbox", name="Hoover Sam").hover()
    page.mouse.down()
    view.get_by_role("checkbox", name="Swimming").evaluate(
        "input => { input.checked = true; input.dispatchEvent(new Event('change')); }"
    )
    page.wait_for_function("modelContext.length == 1")
    page.mouse.up()
    expect(view.get_by_role("status")).to_have_text("Done: Hoover")


@pytest.mark.parametrize("date", ["last week", "1 June"])
def test_range_without_forecast_has_no_warning(open_view, populated_client, date):
    page, view = open_view(populated_client, arguments={"date": date})
    page.wait_for_function("toolCallCount == 2")
    click_checkbox(view, view.get_by_role("checkbox", name="water bill"), "Done")
    expect(view.get_by_role("alert")).to_be_empty()
    expect(view.locator("footer")).not_to_contain_text("forecast")


def test_forecast_failure_is_reported_in_footer(open_view, populated_client, service):
    service.routes["/v1/forecast"] = 503, {}, {}
    _, view = open_view(populated_client)
    expect(view.locator("footer")).to_contain_text("The forecast is unavailable")


def test_view_counts_tasks_on_other_days_without_naming_tools(open_view, make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    for due in "1 March", "":
        client.call("create_task", description="Later", due=due)
    _, view = open_view(client)
    expect(view.locator("footer")).to_contain_text("2 other open tasks")
    text = view.locator("body").inner_text()
    assert "Nothing is planned" not in text and "_" not in text


def test_narrow_view_has_unbroken_title_and_retains_focus_on_today(open_view, populated_client):
    _, view = open_view(populated_client, 320, arguments={"date": "last week", "who": "Alex"})
    title = view.get_by_role("heading", level=1)
    expect(title).to_have_text("28 Dec 2026 to 3 Jan, for Alex")
    assert title.bounding_box()["width"] == 320 - 2 * 16
    today_button = view.get_by_role("button", name="Today")
    today_button.press("Enter")
    expect(title).to_have_text("4 Jan to 10 Jan, for Alex")
    expect(today_button).to_be_focused()


def test_completed_overdue_task_remains_visible_and_can_be_reopened(open_view, populated_client):
    _, view = open_view(populated_client)
    checkbox = get_day_section(view, "Overdue").get_by_role("checkbox")
    click_checkbox(view, checkbox, "Done")
    click_checkbox(view, checkbox, "Reopened")
    assert "1 overdue" in populated_client.call("list_tasks")


def test_duplicate_checkboxes_complete_and_reopen_in_any_order(open_view, make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    note = "# Front\n- [ ] Water 📅 2027-01-04\n# Back\n- [ ] Water 📅 2027-01-04\n"
    client.write("notes/a.md", note)
    _, view = open_view(client)
    checkboxes = view.get_by_role("checkbox")
    click_checkbox(view, checkboxes.nth(1), "Done")
    assert client.read("notes/a.md").splitlines()[1::2] == [
        "- [ ] Water 📅 2027-01-04",
        "- [x] Water 📅 2027-01-04 ✅ 2027-01-04",
    ]
    click_checkbox(view, checkboxes.nth(0), "Done")
    expect(view.get_by_role("checkbox", checked=True)).to_have_count(2)
    click_checkbox(view, checkboxes.nth(1), "Reopened")
    assert client.read("notes/a.md").splitlines()[3] == "- [ ] Water 📅 2027-01-04"
    click_checkbox(view, view.get_by_role("checkbox", checked=True), "Reopened")
    expect(checkboxes).to_have_count(2)
    assert client.read("notes/a.md") == note


def test_view_collapses_large_backlog_so_today_is_visible(open_view, populated_client):
    overdue_task = {"description": "An old job with a fairly long name", "due": "2026-12-01"}
    populated_client.write("tasks.json", [{"id": task_id, **overdue_task} for task_id in range(60)])
    _, view = open_view(populated_client, 320)
    assert view.get_by_role("heading", name="Today").bounding_box()["y"] < 400
    view.get_by_text("57 more").click()
    click_checkbox(view, get_day_section(view, "Overdue").get_by_role("checkbox").last, "Done")
    expect(view.get_by_role("checkbox", checked=True)).to_be_visible()


def test_view_renders_missed_occurrences_and_multi_day_events(open_view, make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    client.call("create_task", description="Tablet", repeat="daily at 10am and 8pm")
    client.call("create_task", description="Away", due="tue 6pm to thu noon", event=True)
    _, view = open_view(client.set_clock("2027-01-04T19:00"))
    expect(get_day_section(view, "Today")).to_contain_text("10:00 Tablet Missed")
    expect(get_day_section(view, "Tuesday")).to_contain_text("from 18:00 Away to 7 Jan")
    expect(get_day_section(view, "Wednesday")).to_contain_text("Away")
    expect(get_day_section(view, "Thursday")).to_contain_text("until 12:00 Away")


def test_completion_error_is_rendered_after_date_rollover(open_view, populated_client):
    _, view = open_view(populated_client, arguments={})
    expect(get_task_row(view, "Swimming kit")).to_be_visible()
    populated_client.set_clock("2027-01-05T00:01").call("update_task", taskId=2, due="friday")
    view.get_by_role("checkbox", name="Swimming kit").click()
    expect(view.get_by_role("alert")).to_contain_text("Swimming kit: Task #2 has been moved")
    expect(view.get_by_role("alert")).to_be_focused()


def test_open_view_refreshes_after_date_rollover(open_view, populated_client):
    page, view = open_view(populated_client, arguments={})
    expect(get_day_section(view, "Today")).to_contain_text("out tonight")
    populated_client.set_clock("2027-01-05T09:00")
    # Simulate resuming from suspend: each expired timer fires once.
    page.clock.pause_at(populated_client.now)
    expect(view.get_by_role("heading", level=1)).to_have_text("5 Jan")
    expect(get_day_section(view, "Today")).to_contain_text("Recycling (blue) collected")


@pytest.mark.parametrize(
    ("arguments", "expected_next_title", "expected_today_title"),
    [
        ({}, "5 Jan", "4 Jan"),
        ({"days": 7}, "11 Jan to 17 Jan", "4 Jan to 10 Jan"),
        ({"date": "february"}, "1 Mar to 31 Mar", "4 Jan to 3 Feb"),
    ],
)
def test_navigation_advances_by_range_length_and_returns_to_today(
    open_view, populated_client, arguments, expected_next_title, expected_today_title
):
    _, view = open_view(populated_client, arguments=arguments)
    title = view.get_by_role("heading", level=1)
    view.get_by_role("button", name="Later").click()
    expect(title).to_have_text(expected_next_title)
    view.get_by_role("button", name="Today").click()
    expect(title).to_have_text(expected_today_title)


def test_navigation_of_31_day_range_starting_mid_month_advances_by_days(
    open_view, populated_client
):
    _, view = open_view(populated_client, arguments={"days": 31})
    view.get_by_role("button", name="Later").click()
    expect(view.get_by_role("heading", level=1)).to_have_text("4 Feb to 6 Mar")


def test_click_on_checkbox_with_duplicate_label_completes_only_clicked_line(open_view, make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    client.write("notes/a.md", "- [ ] Water 📅 2027-01-05\n- [ ] Water 📅 2027-01-08\n")
    _, view = open_view(client)
    get_day_section(view, "Friday").get_by_role("checkbox").click()
    expect(view.get_by_role("status")).to_have_text("Done: Water")
    assert client.read("notes/a.md").startswith("- [ ] Water 📅 2027-01-05\n- [x] Water")


def test_view_data_redacts_weather_api_key(make_client, service):
    service.routes["/v1/forecast"] = 400, {"reason": "Bad key k3y"}, {}
    client = make_client(extensions=APP_EXTENSIONS, city="Leeds", weather_key="k3y")
    message = client.expect_error("get_agenda_view", forecast=True)
    assert "Bad key" in message and "k3y" not in message


def test_view_escapes_markup_in_user_text(open_view, make_client):
    markup = "<img src=x> </script> &amp;"
    client = make_client(extensions=APP_EXTENSIONS)
    client.call("set_bin", bin_type=markup, colour="url(x); constructor", repeat="daily")
    client.call("create_task", description=markup, due="today", who=[markup])
    _, view = open_view(client, 320, arguments={})
    expect(view.get_by_role("checkbox")).to_have_accessible_name(f"{markup} {markup}")
    expect(view.locator("img")).to_have_count(0)


@pytest.mark.parametrize("dropped_messages", [["tool-result"], ["tool-input", "tool-result"]])
def test_view_renders_when_host_sends_no_tool_result(open_view, populated_client, dropped_messages):
    _, view = open_view(populated_client, dropped_messages=dropped_messages)
    expect(get_day_section(view, "Today")).to_contain_text("Swimming kit")


def test_view_times_out_when_host_does_not_respond_to_tool_calls(open_view, populated_client):
    page, view = open_view(populated_client, dropped_messages=["responses"])
    expect(view.get_by_role("status")).to_have_text("Loading…")
    page.wait_for_function("toolCallCount > 0")
    page.clock.fast_forward("01:00")
    expect(view.get_by_role("alert")).to_contain_text("did not respond")


def test_empty_view_renders_nothing_planned_status(open_view, make_client):
    _, view = open_view(make_client(extensions=APP_EXTENSIONS, tool_groups=frozenset(["tasks"])))
    expect(view.get_by_role("status")).to_contain_text("Nothing is planned")


def test_view_renders_error_message_when_tool_call_fails(open_view, populated_client):
    _, view = open_view(populated_client, arguments={"date": "whenever"})
    expect(view.get_by_role("alert")).to_contain_text("Cannot parse 'whenever'")


def test_view_renders_failed_source_warning_above_agenda(open_view, populated_client):
    populated_client.write("tasks.json", "[")
    _, view = open_view(populated_client)
    warning = view.get_by_role("alert")
    expect(warning).to_contain_text("Missing tasks")
    assert warning.bounding_box()["y"] < view.get_by_role("main").bounding_box()["y"]
    expect(view.locator("body")).not_to_contain_text("Nothing")


def test_view_falls_back_to_text_when_host_disallows_tool_calls(open_view, populated_client):
    _, view = open_view(populated_client, capabilities={})
    expect(view.get_by_role("main")).to_contain_text("#2 [ ] 08:15 Swimming kit")


def test_view_responds_to_ping_and_applies_theme_change(open_view, populated_client):
    page, view = open_view(populated_client)
    expect(get_day_section(view, "Sunday")).to_be_visible()
    page.evaluate("sendMessage({id: 'a', method: 'ping'})")
    page.wait_for_function("responses[0]?.id == 'a'")
    context_change = {"styles": {"variables": {"--color-background-primary": "rgb(1, 2, 3)"}}}
    page.evaluate(
        "sendMessage", {"method": "ui/notifications/host-context-changed", "params": context_change}
    )
    expect(view.locator("body")).to_have_css("background-color", "rgb(1, 2, 3)")


@pytest.mark.usefixtures("long_calendar_timeouts")
def test_view_shows_external_overnight_event_and_bin_duty(open_view, make_client):
    client = make_client(extensions=APP_EXTENSIONS)
    shift = make_event("Shift", ":20270104T210000Z", "DURATION:PT10H")
    client.write("calendars/Work.ics", make_ics(shift, make_event("Run", ":20270105T060000Z")))
    client.call("set_bin", bin_type="refuse", repeat="every tuesday", who=["Tom"])
    _, view = open_view(client, arguments={"days": 2})
    expect(get_day_section(view, "Tuesday").get_by_role("listitem")).to_contain_text(
        ["refuse collected Tom", "until 07:00 Shift Work", "06:00 Run Work"]
    )
    expect(view.get_by_role("checkbox")).to_have_count(0)
