import json

import pytest
import yaml


@pytest.mark.parametrize(
    ("original_text", "expected_text"),
    [
        (
            "[[Boiler]] [[boiler|it]] ![[Boiler#Parts]] [[Boiler#^id|x]]",
            "[[Hot water]] [[Hot water|it]] ![[Hot water#Parts]] [[Hot water#^id|x]]",
        ),
        (
            "| [[Home/Boiler\\|it]] | [[Boiler.md]] |",
            "| [[Plant/Hot water\\|it]] | [[Hot water.md]] |",
        ),
        (
            '[a](Boiler.md) [b](./Boiler.md#top "t")',
            '[a](../Plant/Hot%20water.md) [b](../Plant/Hot%20water.md#top "t")',
        ),
        (
            "[a](<../Home/Boiler.md>)\r\n\r\n[r]: Boiler.md\r\n",
            "[a](<../Plant/Hot water.md>)\r\n\r\n[r]: ../Plant/Hot%20water.md\r\n",
        ),
        ('---\nup: "[[Boiler]]"\n---\n', '---\nup: "[[Hot water]]"\n---\n'),
        ("`[[Boiler]]` ``a ` [[Boiler]]``\n```\n[[Boiler]]\n```\n\n    [[Boiler]]\n", None),
        (
            "[[Old/Boiler]] [a](../Old/Boiler.md) [[Boilers]] [b](https://x.org/Boiler.md) Boiler",
            None,
        ),
    ],
)
def test_rename_rewrites_only_links_to_renamed_note(client, original_text, expected_text):
    for note_name, content in (
        ("Home/Boiler", ""),
        ("Old/Boiler", ""),
        ("Old/Index", "[[Boiler]]"),
        ("Home/Index", original_text),
    ):
        client.write(f"notes/{note_name}.md", content)
    files_before = client.read_files()
    client.call("rename_note", filename="Home/Boiler", new_name="Plant/Hot water")
    assert (client.read("notes/Home/Index.md"), client.read("notes/Old/Index.md")) == (
        expected_text or original_text,
        "[[Boiler]]",
    )
    client.call("undo")
    assert client.read_files() == files_before and not (client.notes / "Plant").exists()


def test_rename_adds_dot_prefix_to_link_when_root_note_has_same_name(client):
    for note_name, content in ("Plans", ""), ("Home/Ideas", ""), ("Home/Index", "[a](Ideas.md)"):
        client.write(f"notes/{note_name}.md", content)
    client.call("rename_note", filename="Home/Ideas", new_name="Home/Plans")
    assert client.read("notes/Home/Index.md") == "[a](./Plans.md)"


def test_move_preserves_targets_of_outgoing_links(client):
    client.write("notes/b.md", "")
    client.write("notes/pic 1.png", "")
    client.write("notes/files/elsewhere.png", "")
    client.write(
        "notes/a.md",
        b"\xff [b](b.md) ![](pic%201.png) ![](elsewhere.png) [[b]] [me](a.md) [top](#top)",
    )
    assert "rewrote 2 links in 1 note" in client.call("rename_note", filename="a", new_name="x/y/")
    expected_content = (
        b"\xff [b](../../b.md) ![](../../pic%201.png) "
        b"![](elsewhere.png) [[b]] [me](a.md) [top](#top)"
    )
    assert client.read_files()["notes/x/y/a.md"] == expected_content


def test_rename_qualifies_links_that_new_name_would_shadow(client):
    for note_name, content in ("far/Plan", ""), ("Draft", ""), ("Index", "[[Plan]] [[Draft]]"):
        client.write(f"notes/{note_name}.md", content)
    client.call("rename_note", filename="Draft", new_name="Plan")
    assert client.read("notes/Index.md") == "[[far/Plan]] [[Plan]]"


def test_rename_allows_case_change_and_rejects_existing_or_unlinkable_name(client):
    for note_name in "a/Date", "a/hello":
        client.write(f"notes/{note_name}.md", "[[hello]]")
    assert "a/Date.md already exists" in client.expect_error(
        "rename_note", filename="hello", new_name="date"
    )
    assert "cannot target" in client.expect_error(
        "rename_note", filename="hello", new_name="C# notes"
    )
    client.call("rename_note", filename="hello", new_name="Hello")
    assert client.read_files() == {
        "notes/a/Date.md": b"[[Hello]]",
        "notes/a/Hello.md": b"[[Hello]]",
    }


@pytest.mark.parametrize(
    ("note_name", "original_text", "expected_text"),
    [
        ("Gießen", "[[Gießen]] [a](Gie%C3%9Fen.md)", "[[Mum's]] [a](Mum's.md)"),
        ("Éte Дом", "[a](e%CC%81te%20%D0%B4%D0%BE%D0%BC.md)", "[a](Mum's.md)"),
        ("Éte Дом", "[[e\u0301TE дОМ]]", "[[Mum's]]"),
        ("report.pdf", "![[report.pdf]] [[report.pdf.md]]", "![[report.pdf]] [[Mum's.md]]"),
        ("a", "---\nup: '[[a]]'\n---\n'[[a]]'", "---\nup: '[[Mum''s]]'\n---\n'[[Mum's]]'"),
        (
            "a",
            "- Tom`s [[a]]\n- Ann`s\n\n[^1]: x\n\n    [[a]]",
            "- Tom`s [[Mum's]]\n- Ann`s\n\n[^1]: x\n\n    [[Mum's]]",
        ),
        (
            "a",
            "```\n> ```\n[[a]]\n```\n[[a]]\n# H\n    [[a]]",
            "```\n> ```\n[[a]]\n```\n[[Mum's]]\n# H\n    [[a]]",
        ),
        ("a", '<a class="x" href="a.md">', '<a class="x" href="Mum\'s.md">'),
    ],
)
def test_rename_rewrites_links_with_special_characters_and_markup(
    client, note_name, original_text, expected_text
):
    for file_name, content in (
        (f"{note_name}.md", ""),
        ("report.pdf", ""),
        ("Index.md", original_text),
    ):
        client.write(f"notes/{file_name}", content)
    client.call("rename_note", filename=note_name, new_name="Mum's")
    assert client.read("notes/Index.md") == expected_text


def test_rename_rewrites_canvas_links_and_preserves_formatting(client):
    canvas_template = (
        '{\n\t"nodes":[\n\t\t{"type":"file","file":"%s.md","subpath":"#Parts"},\n'
        '\t\t{"type":"file","file":"Old/Boiler.md"},\n'
        '\t\t{"type":"text","text":"\\"See\\"\\n[[%s]]"}\n\t]\n}'
    )
    for note_name in "Home/Boiler", "Old/Boiler":
        client.write(f"notes/{note_name}.md", "")
    client.write("notes/Home/Map.canvas", canvas_template % ("Home/Boiler", "Boiler"))
    files_before = client.read_files()
    assert "rewrote 2 links" in client.call("rename_note", filename="Home/Boiler", new_name="Combi")
    assert client.read("notes/Home/Map.canvas") == canvas_template % ("Home/Combi", "Combi")
    client.call("undo")
    assert client.read_files() == files_before


def test_rename_ignores_canvas_node_for_missing_note_with_same_name(client):
    client.write("notes/Home/Boiler.md", "")
    client.write("notes/Map.canvas", '{"nodes":[{"file":"Old/Boiler.md"}]}')
    assert "no link" in client.call("rename_note", filename="Boiler", new_name="Combi")


def test_rename_reports_malformed_canvas(client):
    client.write("notes/Boiler.md", "")
    client.write("notes/Map.canvas", r'{"nodes":[{"text":"C:\dir"')
    response, _ = client.get_result("rename_note", filename="Boiler", new_name="Combi")
    assert "Map.canvas" in response


@pytest.mark.parametrize("new_name", ["Reading", "Mum's books"])
@pytest.mark.parametrize(
    "filter_template",
    [
        'categories.contains(link("{}"))',
        'list(up).contains(link("[[{}]]"))',
        '!file.hasLink("{}")',
        'file.name != "{}"',
        'file.name == "{}.md"',
        'file.path == "Lists/{}.md"',
        'file("Lists/{}.md").size > 0 && file.inFolder("Books")',
    ],
)
def test_rename_rewrites_base_filters_as_valid_yaml(client, filter_template, new_name):
    client.write("notes/Lists/Books.md", "")
    base_yaml = yaml.safe_dump({"filters": [filter_template.format("Books")]})
    client.write("notes/All.base", base_yaml)
    client.write("notes/Index.md", f"```base\n{base_yaml}```\n")
    client.call("rename_note", filename="Books", new_name=new_name)
    assert yaml.safe_load(client.read("notes/All.base")) == {
        "filters": [filter_template.format(new_name)]
    }
    assert client.read("notes/Index.md") == f"```base\n{client.read('notes/All.base')}```\n"


def test_move_preserves_base_filter_on_file_name(client):
    client.write("notes/Books.md", "")
    client.write("notes/All.base", 'filters: file.name == "Books"\n')
    assert "no link" in client.call("rename_note", filename="Books", new_name="Lists/")


@pytest.mark.parametrize("suffix", ["", ".md"])
def test_rename_updates_daily_template_setting(client, suffix):
    client.write("notes/Forms/Day.md", "form\n")
    client.write("notes/.obsidian/daily-notes.json", {"template": f"Forms/Day{suffix}", "x": 1})
    assert "rewrote 1" in client.call("rename_note", filename="Day", new_name="Journal")
    settings = client.read_json("notes/.obsidian/daily-notes.json")
    assert settings == {"template": f"Forms/Journal{suffix}", "x": 1}
    client.call("edit_note", filename="daily", append="x")
    assert client.read("notes/2027-01-04.md") == "form\nx\n"


@pytest.mark.parametrize(
    "yaml_value",
    [
        "'[[a]]'",
        '"[[a]]"',
        "['x', '[[a|it''s]]']",
        "\n  - '[[a]]'",
        "see '[[a]]'",
        "'long\n  text [[a]]'",
    ],
)
def test_rename_to_name_with_apostrophe_preserves_valid_yaml(client, yaml_value):
    client.write("notes/a.md", "")
    client.write("notes/Index.md", f"---\nup: {yaml_value}\n---\n")
    client.call("rename_note", filename="a", new_name="Mum's")
    properties = yaml.safe_load(client.read("notes/Index.md").split("---")[1])
    assert json.dumps(properties) == json.dumps(yaml.safe_load(f"up: {yaml_value}")).replace(
        "[[a", "[[Mum's"
    )


@pytest.mark.parametrize(
    ("paths", "source_path", "link", "expected_target"),
    [
        (["Plan", "a/Plan"], "a/Index", "Plan", "Plan"),
        (["Plan", "a/Plan"], "a/Index", "./Plan", "a/Plan"),
        (["b/Plan", "a/deep/Plan"], "a/Index", "Plan", "a/deep/Plan"),
        (["b/Plan", "a/deep/Plan"], "c/Index", "Plan", "b/Plan"),
        (["b/Plan", "a/b/Plan"], "a/Index", "b/Plan", "b/Plan"),
    ],
)
def test_rename_rewrites_ambiguous_link_only_for_resolved_target(
    client, paths, source_path, link, expected_target
):
    for path in paths:
        client.write(f"notes/{path}.md", "")
    client.write(f"notes/{source_path}.md", f"[[{link}]]")
    for path in paths:
        client.call("rename_note", filename=f"./{path}", new_name="New")
        assert ("New" in client.read(f"notes/{source_path}.md")) == (path == expected_target)
        client.call("undo")
