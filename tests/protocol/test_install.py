"""Host configuration, the bundle, help output, prompts and resource templates."""

import base64
import json
import re
import shutil
import subprocess
import tomllib
import zipfile
from urllib.parse import unquote, urlsplit

import pytest
from mcp import MCPError
from support import ROOT, SERVER_COMMAND, ServerProcess, make_minimal_environment, run_cli

SETTINGS = {
    "HOUSEHOLD_CITY": "St John's, NL",
    "HOUSEHOLD_NOTES": "~/Vault",
    "GITHUB_TOKEN": "s3cret",
    "HOUSEHOLD_BIN_FEED": "https://council.invalid/s3cret.ics",
}


def make_expected_entry(data_directory):
    """Return the host configuration entry expected for `data_directory` and SETTINGS."""
    environment = {
        "PYTHONPATH": str(ROOT),
        "HOUSEHOLD_HOME": str(data_directory),
        "HOUSEHOLD_NOTES": str(data_directory / "Vault"),
        "HOUSEHOLD_CITY": "St John's, NL",
        "HOUSEHOLD_BIN_FEED": "<your HOUSEHOLD_BIN_FEED>",
        "GITHUB_TOKEN": "<your GITHUB_TOKEN>",
    }
    return {"command": SERVER_COMMAND[0], "args": ["-P", "-m", "server"], "env": environment}


@pytest.mark.parametrize(
    ("host", "config_path"),
    [
        ("claude-desktop", r"Packages\Claude_*"),
        ("vscode", ".vscode/mcp.json"),
        ("cursor", ".cursor/mcp.json"),
        ("claude-code", ".claude.json"),
    ],
)
def test_config_output_includes_settings_and_redacts_secrets(tmp_path, host, config_path):
    result = run_cli(tmp_path, "--config", host, **SETTINGS)
    assert "HOUSEHOLD_CITY" in result.stdout and "<your GITHUB_TOKEN>" in result.stdout
    assert "s3cret" not in result.stdout + result.stderr
    assert config_path in result.stderr


def test_vscode_install_link_contains_config_entry(tmp_path):
    result = run_cli(tmp_path, "--config", "vscode", **SETTINGS)
    entry = make_expected_entry(tmp_path)
    assert json.loads(result.stdout) == {"servers": {"household": {"type": "stdio"} | entry}}
    link = result.stderr.split("vscode:mcp/install?")[1]
    assert json.loads(unquote(link)) == {"name": "household"} | entry


def test_cursor_install_link_contains_config_entry(tmp_path):
    result = run_cli(tmp_path, "--config", "cursor", **SETTINGS)
    assert json.loads(result.stdout) == {"mcpServers": {"household": make_expected_entry(tmp_path)}}
    link = result.stderr.split("install?name=household&config=")[1]
    assert json.loads(base64.b64decode(unquote(link))) == make_expected_entry(tmp_path)


@pytest.fixture(scope="module")
def bundle_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    environment = make_minimal_environment(directory, GITHUB_TOKEN="s3cret")
    subprocess.run([*SERVER_COMMAND, "--bundle"], cwd=directory, env=environment, check=True)
    with zipfile.ZipFile(directory / "household.mcpb") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_bundle_contains_server_and_icon_but_no_secret(bundle_files):
    manifest = json.loads(bundle_files["manifest.json"])
    assert bundle_files[manifest["server"]["entry_point"]] == (ROOT / "server.py").read_bytes()
    assert bundle_files[manifest["icon"]].startswith(b"\x89PNG")
    assert "bin_days.json" in bundle_files
    assert not any(b"s3cret" in data for data in bundle_files.values())


def test_bundle_requirements_include_project_requirements(bundle_files):
    project_metadata = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bundle_metadata = tomllib.loads(bundle_files["pyproject.toml"].decode())["project"]
    project_dependencies = (
        project_metadata["dependencies"] + project_metadata["optional-dependencies"]["calendar"]
    )
    assert set(project_dependencies) < set(bundle_metadata["dependencies"])
    assert bundle_metadata["requires-python"] == project_metadata["requires-python"]


def test_bundle_user_config_fields_are_all_optional(bundle_files, tmp_path):
    manifest = json.loads(bundle_files["manifest.json"])
    user_config = manifest["user_config"]
    assert [key for key in user_config if user_config[key]["sensitive"]] == [
        "feed",
        "calendars",
        "ntfy_url",
        "ntfy_token",
        "github_token",
    ]
    assert not any(field["required"] for field in user_config.values())
    with ServerProcess(tmp_path, **manifest["server"]["mcp_config"]["env"]) as process:
        process.call("create_note", filename="a", content="b")
        assert "eather" not in process.call("get_agenda")
    assert (tmp_path / "Household/notes/a.md").exists()


def test_bundle_declares_served_prompts_and_privacy_policies(bundle_files, client):
    manifest = json.loads(bundle_files["manifest.json"])
    prompts = client.portal.call(client.session.list_prompts).prompts
    for declared_prompt, prompt in zip(manifest["prompts"], prompts, strict=True):
        [message] = client.portal.call(client.session.get_prompt, prompt.name).messages
        assert prompt.description and declared_prompt == {
            "name": prompt.name,
            "description": prompt.description,
            "text": message.content.text,
        }
    assert {urlsplit(url).hostname for url in manifest["privacy_policies"]} == {
        "docs.github.com",
        "open-meteo.com",
        "docs.ntfy.sh",
    }


def test_tool_help_lists_parameters_without_calling_tool(tmp_path):
    result = run_cli(tmp_path, "create_task", "--help")
    assert result.returncode == 0
    assert "description=string (required): What to do" in result.stdout
    assert "priority=low|medium|high: default medium" in result.stdout
    assert not (tmp_path / "tasks.json").exists()


def get_agenda_open_world_hint(client):
    [agenda_tool] = [tool for tool in client.list_tools() if tool.name == "get_agenda"]
    return agenda_tool.annotations.open_world_hint


def test_agenda_open_world_hint_is_set_only_when_network_is_used(make_client, service):
    assert not get_agenda_open_world_hint(make_client())
    assert not get_agenda_open_world_hint(
        make_client(city="Leeds", tool_groups=frozenset(["tasks"]))
    )
    assert get_agenda_open_world_hint(make_client(city="Leeds"))
    assert get_agenda_open_world_hint(make_client(feed_url=service.url))
    make_client().call("set_location", city="Leeds")
    assert get_agenda_open_world_hint(make_client())


def test_prompts_reference_only_existing_tools(client):
    prompts = client.portal.call(client.session.list_prompts).prompts
    assert [prompt.title for prompt in prompts] == ["Set up my household", "Plan my week"]
    for prompt in prompts:
        [message] = client.portal.call(client.session.get_prompt, prompt.name).messages
        referenced_tools = set(re.findall(r"[a-z]+(?:_[a-z]+)+", message.content.text))
        assert "get_agenda" in referenced_tools and referenced_tools <= {
            tool.name for tool in client.list_tools()
        }
    with pytest.raises(MCPError, match="plan_my_week"):
        client.portal.call(client.session.get_prompt, "other")


def test_note_resource_template_resolves_to_note_content(client):
    client.write("notes/Home/Boiler.md", "text")
    [template] = client.portal.call(client.session.list_resource_templates).resource_templates
    uri = template.uri_template.replace("{+path}", "Home/Boiler.md")
    assert client.portal.call(client.session.read_resource, uri).contents[0].text == "text"


def test_cli_tool_call_imports_neither_sdk_nor_http_client(tmp_path):
    command = [SERVER_COMMAND[0], "-X", "importtime", SERVER_COMMAND[1]]
    import_log = run_cli(tmp_path, "list_tasks", command=command).stderr
    assert "pydantic" in import_log
    assert "mcp" not in import_log and "httpx2" not in import_log


def test_claude_code_config_uses_user_scope(tmp_path):
    assert " --scope user " in run_cli(tmp_path, "--config", "claude-code").stdout


def test_config_entry_caches_bytecode_detects_source_edit_and_ignores_cwd(tmp_path):
    (clone_directory := tmp_path / "clone").mkdir()
    script_path = shutil.copy(ROOT / "server.py", clone_directory)
    (tmp_path / "server.py").write_text("raise SystemExit('another server')")
    config_output = run_cli(
        tmp_path, "--config", "cursor", command=[SERVER_COMMAND[0], script_path]
    ).stdout
    entry = json.loads(config_output)["mcpServers"]["household"]

    def get_version():
        command = [entry["command"], *entry["args"], "--version"]
        environment = make_minimal_environment(tmp_path) | entry["env"]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    assert get_version().startswith("household-mcp ")
    assert list(clone_directory.glob("__pycache__/server.*.pyc"))
    with open(script_path, "r+b") as file:
        edited_source = file.read().replace(b'__version__ = "', b'__version__ = "edited ')
        file.seek(0)
        file.write(edited_source)
    assert "edited" in get_version()


def test_installed_module_import_has_no_global_side_effects(tmp_path):
    (tmp_path / "household_mcp").mkdir()
    shutil.copy(ROOT / "server.py", tmp_path / "household_mcp")
    script = """if True:
        import gc, sys, pydantic
        def get_global_state():
            return gc.isenabled(), sys.get_lazy_imports(), dict(pydantic.BaseModel.model_config)
        state_before = get_global_state()
        import household_mcp.server
        assert get_global_state() == state_before
    """
    result = run_cli(tmp_path, command=[SERVER_COMMAND[0], "-c", script], PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
