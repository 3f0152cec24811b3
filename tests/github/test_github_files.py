import base64
import re

import pytest

REPO_PATH = "/repos/octo/kettle"


def make_file_entry(path, content, **overrides):
    """Return a contents API entry for `path` with bytes `content`, updated with `overrides`."""
    return {
        "type": "file",
        "name": path.rpartition("/")[2],
        "path": path,
        "size": len(content),
        "encoding": "base64",
        "content": base64.encodebytes(content).decode(),
        "html_url": None,
    } | overrides


def read_repo_path(client, path, **arguments):
    return client.call("get_repo", owner="octo/kettle", path=path, **arguments)


@pytest.mark.parametrize("path", ["README", "readme"])
def test_get_readme_resolves_any_filename_and_labels_content_third_party(client, service, path):
    service.routes[f"{REPO_PATH}/readme"] = make_file_entry(
        "README.rst", "Thé\r\nFill it.".encode()
    )
    response = read_repo_path(client, path)
    assert "third-party" in response and "README.rst" in response
    assert response.endswith("\n> Thé\n> Fill it.")


def test_get_file_preserves_indentation_and_html_comments(client, service):
    service.routes[f"{REPO_PATH}/contents/a.html"] = make_file_entry(
        "a.html", b"<!-- x -->\n    <p>\n\tend"
    )
    assert read_repo_path(client, "a.html").endswith("> <!-- x -->\n>     <p>\n> \tend")


def test_get_long_file_paginates_to_end_with_one_request(client, service):
    content = "\n".join(f"line {line_number}" for line_number in range(3000))
    service.routes[f"{REPO_PATH}/contents/log"] = make_file_entry("log", content.encode())
    pages = [read_repo_path(client, "log")]
    while (offset_match := re.search(r"offset=(\d+)", pages[-1])) and len(pages) < 20:
        pages.append(read_repo_path(client, "log", offset=int(offset_match[1])))
    assert len(pages) > 1 and len(service.requests) == 1
    assert "".join(re.findall(r"(?m)^> (.*)", "\n".join(pages))) == content.replace("\n", "")


@pytest.mark.parametrize(("path", "route"), [("/", ""), (".", ""), ("./docs/", "/docs")])
def test_get_directory_lists_entries(client, service, path, route):
    service.routes[f"{REPO_PATH}/contents{route}"] = [
        {"type": "file", "name": "a.md", "size": 12},
        {"type": "dir", "name": "img", "size": 0},
    ]
    assert read_repo_path(client, path).endswith("> img/\n> a.md (12 bytes)")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (make_file_entry("x", b"\x89PNG\r\n\x1a\n\0\0"), "binary"),
        (make_file_entry("x", b"", size=5_000_000, encoding="none"), "too large"),
        ({"type": "symlink", "path": "x", "target": "../y"}, "../y"),
        ({"type": "submodule", "path": "x", "submodule_git_url": "git://lid.invalid"}, "lid"),
        (make_file_entry("x", b""), "0 bytes"),
    ],
)
def test_get_non_text_file_returns_description_without_content(client, service, entry, expected):
    service.routes[f"{REPO_PATH}/contents/x"] = entry
    response = read_repo_path(client, "x")
    assert expected in response and "\n>" not in response


def test_get_file_by_blob_url_requests_branch_from_url(client, service):
    service.routes[f"{REPO_PATH}/contents/docs/a%20b.md"] = make_file_entry(
        "docs/a b.md", b"Descale"
    )
    url = "https://github.com/octo/kettle/blob/dev/docs/a%20b.md#L3"
    assert "> Descale" in client.call("get_repo", owner=url)
    assert service.requests[0].query == {"ref": "dev"}


def test_get_file_rejects_path_traversal_and_escapes_special_characters(client, service):
    assert ".." in client.expect_error("get_repo", owner="octo/kettle", path="../../pot")
    assert service.requests == []
    assert "a?b#c" in client.expect_error("get_repo", owner="octo/kettle", path="a?b#c")
    assert service.requests[0].path == f"{REPO_PATH}/contents/a%3Fb%23c"


def test_get_repo_truncates_long_release_notes(client, service):
    release_notes = "\r\n".join(f"- Fix {number}" for number in range(900))
    service.routes[f"{REPO_PATH}/releases/latest"] |= {"body": release_notes, "name": None}
    response = client.call("get_repo", owner="octo/kettle")
    assert "\n> - Fix 0\n> - Fix 1\n" in response and len(response.encode()) < 2000


@pytest.mark.parametrize(
    ("url_suffix", "path"), [("blob/release/2.x/README.md", ""), ("tree/release/2.x", "README.md")]
)
def test_get_file_by_url_resolves_branch_containing_slash(client, service, url_suffix, path):
    def handle_request(request):
        is_matching_ref = request.query == {"ref": "release/2.x"}
        return make_file_entry("README.md", b"Descale") if is_matching_ref else (404, {}, {})

    service.routes[f"{REPO_PATH}/contents/README.md"] = handle_request
    url = f"https://github.com/octo/kettle/{url_suffix}"
    assert "> Descale" in client.call("get_repo", owner=url, path=path)
