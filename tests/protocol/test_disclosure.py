"""Responses disclose no private text under default settings."""

import subprocess

import httpx2
import pytest
from samples import make_event, make_ics
from support import SERVER_COMMAND, make_minimal_environment

SECRET = "hunter2-s3cret"


@pytest.mark.parametrize(
    "content",
    [
        {"token": SECRET},
        {"bins": [{"type": SECRET, "collectionDate": SECRET}]},
        make_ics(make_event(SECRET, f":{SECRET}")),
        f"user,address,note\na,{SECRET},2027-01-12\nb,other,x\nc,third,y\n",
        f"Date,Bin\n2027-02-31,{SECRET}\n",
        f"TOKEN={SECRET}\n",
    ],
)
def test_import_error_quotes_no_value_from_file_without_dated_events(client, content):
    error = client.expect_error("import_calendar", path=str(client.write("unrelated", content)))
    assert "Cannot use" in error and SECRET not in error


def test_import_quotes_no_non_date_json_value(client):
    client.write("config.json", {"token": SECRET, "expires": "2027-01-12"})
    response = client.call("import_calendar", path="config.json", bins=["expires"])
    assert "Skipped 1" in response and SECRET not in response


def test_import_over_http_reads_only_inside_data_directory(tmp_path):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    for directory in tmp_path, data_directory:
        (directory / "bins.ics").write_text(make_ics(make_event("Refuse", "2027-01-12")))
    (data_directory / "link.ics").symlink_to(tmp_path / "bins.ics")
    token = "a-long-random-t0ken"
    environment = make_minimal_environment(data_directory, HOUSEHOLD_TOKEN=token)
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    command = [*SERVER_COMMAND, "--http", "0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:

        def import_calendar(path):
            params = {"name": "import_calendar", "arguments": {"path": str(path)}}
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return httpx2.post(url, json=body, headers=headers, timeout=60, trust_env=False).text

        try:
            url = process.stderr.readline().split()[5].rstrip(";")
            for path in tmp_path / "bins.ics", "../bins.ics", "../missing.ics", "link.ics":
                assert "must be inside the data directory" in import_calendar(path)
            assert "Imported 1 collection" in import_calendar("bins.ics")
        finally:
            process.kill()


@pytest.mark.parametrize(
    "edit_arguments", [{"find": SECRET, "replace": "reset"}, {"find": SECRET, "append": "Moved"}]
)
def test_undo_preview_omits_text_removed_from_note(client, edit_arguments):
    client.call("create_note", filename="Bank", content="Login\n")
    client.call("edit_note", filename="Bank", append=SECRET)
    client.call("edit_note", filename="Bank", append="Branch: Leeds")
    client.call("edit_note", filename="Bank", **edit_arguments)
    preview = client.call("undo", preview=True)
    assert SECRET not in preview
    assert "Added … to Bank.md" in preview and 'Added "Branch: Leeds" to Bank.md' in preview


def test_undo_preview_omits_heading_removed_from_note(client):
    client.call("create_note", filename="House", content=f"# {SECRET}\n\n# Garden\n")
    client.call("edit_note", filename="House", section=SECRET, append="Hall")
    client.call("edit_note", filename="House", section="Garden", append="Shed")
    client.call("edit_note", filename="House", find=SECRET, replace="Alarm")
    preview = client.call("undo", preview=True)
    assert SECRET not in preview
    assert "House.md under Garden" in preview


def test_undo_preview_omits_text_removed_from_tasks(client):
    client.call("create_task", description="Feed the cat", details=SECRET)
    client.call("create_task", description=SECRET)
    client.call("update_task", taskId=1, details="none")
    client.call("update_task", taskId=2, status="deleted")
    preview = client.call("undo", preview=True)
    assert SECRET not in preview
    assert "Added #1 [ ] Feed the cat" in preview and "Deleted #2" in preview


def test_undo_discloses_no_change_of_disabled_tool_group(client, make_client):
    client.call("create_task", description="Vet")
    client.call("create_note", filename=SECRET, content="x")
    tasks_only_client = make_client(tool_groups=frozenset(["tasks"]))
    assert tasks_only_client.call("undo", preview=True).splitlines()[1:] == [
        "1 Mon 2027-01-04 09:00 Added #1 [ ] Vet"
    ]
    assert SECRET not in tasks_only_client.expect_error("undo")
