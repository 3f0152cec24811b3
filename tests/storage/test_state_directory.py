"""The state directory: its location, its migration, and failures to use it."""

import errno
import shutil

import pytest
from faults import intercept_disk, make_crash_before_hook, raise_os_error

import server


def test_write_with_unwritable_state_directory_reports_setting_and_creates_no_file(client):
    def deny_state_directory(operation):
        if operation.path.is_relative_to(client.context.settings.state_directory):
            raise_os_error(errno.EACCES, operation.path)

    client.path.mkdir()
    with intercept_disk(client, deny_state_directory):
        for _ in range(2):
            assert "HOUSEHOLD_STATE" in client.expect_error("create_task", description="Vet")
        assert client.call("list_tasks") == "Tasks: none."
    assert list(client.path.iterdir()) == []


def test_state_directory_under_regular_file_fails_only_writes(make_client, tmp_path):
    (tmp_path / "file").touch()
    client = make_client(state=tmp_path / "file" / "state")
    client.write("tasks.json", [{"id": 1, "description": "Vet"}])
    assert "Vet" in client.call("list_tasks")
    assert "HOUSEHOLD_STATE" in client.expect_error("complete_task", taskId=1)


def test_deleting_undo_directory_erases_history_under_running_server(client):
    client.call("create_task", description="Vet")
    shutil.rmtree(client.state_directory / "undo")
    assert client.call("undo", preview=True) == "Nothing to undo."
    client.call("create_task", description="Tax")
    assert client.call("undo") == "Undid change 1: Added #2 [ ] Tax (medium)"


@pytest.mark.parametrize("has_pending_change", [False, True])
def test_windows_histories_of_two_hosts_move_to_shared_directory(
    make_client, tmp_path, has_pending_change
):
    app_data = tmp_path / "AppData/Local"
    redirected_directory = app_data / "Packages/Claude_pzs8/LocalCache/Local"
    old_hosts = [
        make_client(state=directory / "household-mcp")
        for directory in (app_data, redirected_directory)
    ]
    for index in range(4):
        old_hosts[index % 2].set_clock(f"2027-01-04T10:0{index}")
        old_hosts[index % 2].call("create_task", description=f"Task {index}")
    if has_pending_change:
        with intercept_disk(old_hosts[1], make_crash_before_hook("replace", "tasks.json")):
            old_hosts[1].get_result("create_task", description="Interrupted")
    client = make_client(app_data_directory=app_data)
    assert ("was reverted" in client.call("list_tasks")) == has_pending_change
    assert not [path for path in app_data.rglob("*") if path.is_file()]
    for index in reversed(range(4)):
        assert f"Task {index}" in make_client(app_data_directory=app_data).call("undo")


def test_windows_state_directory_is_outside_app_data(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(server.sys, "platform", "win32")
    settings = server.read_settings({})
    assert settings.state_directory == tmp_path / ".local/state/household-mcp"
    assert settings.app_data_directory == tmp_path / "AppData/Local"
    assert server.read_settings({"HOUSEHOLD_STATE": str(tmp_path)}).app_data_directory is None
