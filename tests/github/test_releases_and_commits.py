"""get_repo's release notes and commits, and search_github's repositories."""

import re

import pytest

REPO_PATH = "/repos/octo/kettle"
REPO_URL = "https://github.com/octo/kettle"
HEAD_SHA = "0" * 40
RATE_LIMIT_RESPONSE = 403, {"message": "rate limit"}, {"x-ratelimit-remaining": "0"}


def make_commit(index):
    signature = {"name": "Jo " * 40, "date": "2027-01-03T12:00:00Z"}
    message = f"Subject {index} {'x' * 200}\n\nBody"
    commit = {"message": message, "author": signature, "committer": signature}
    return {"sha": f"{index}" * 40, "commit": commit, "author": {}}


@pytest.fixture
def commit_routes(service):
    failing_run = {"name": "lint", "conclusion": "failure"}
    service.routes |= {
        f"{REPO_PATH}/commits": list(map(make_commit, range(10))),
        f"{REPO_PATH}/commits/{HEAD_SHA}/check-runs": {"check_runs": [failing_run]},
        f"{REPO_PATH}/commits/{HEAD_SHA}/status": {
            "statuses": [{"context": "docs", "state": "success"}]
        },
    }
    return service.routes


def test_release_notes_are_complete_across_pages(client, service):
    lines = [f"- Change {number}" for number in range(1_000)]
    service.routes[f"{REPO_PATH}/releases/latest"] = {"tag_name": "v2", "body": "\r\n".join(lines)}
    assert "For the rest, use show=release." in client.call("get_repo", owner="octo/kettle")
    pages = [client.call("get_repo", owner="octo/kettle", show="release")]
    while match := re.search(r"offset=(\d+)", pages[-1]):
        pages.append(client.call("get_repo", owner="octo/kettle", show="release", offset=match[1]))
    assert len(pages[0]) < 2_100 and 'latest release "v2"' in pages[0]
    assert re.findall(r"(?m)^> (.*)", "\n".join(pages)) == lines


@pytest.mark.parametrize(
    "arguments",
    [
        {"owner": "octo/kettle", "show": "release", "ref": "cli/v1+b"},
        {"owner": f"{REPO_URL}/releases/tag/cli/v1+b"},
        {"owner": f"{REPO_URL}/releases/tag/cli%2Fv1%2Bb#fixes", "show": "release"},
    ],
)
def test_release_is_selected_by_ref_or_url(client, service, arguments):
    release = {"tag_name": "cli/v1+b", "body": None, "prerelease": True}
    service.routes[f"{REPO_PATH}/releases/tags/cli%2Fv1%2Bb"] = release
    response = client.call("get_repo", **arguments)
    assert response.endswith('octo/kettle release "cli/v1+b", a prerelease\nIt has no notes.')


def test_missing_release_is_distinct_from_missing_tag_and_repository(client, service):
    service.routes.pop(f"{REPO_PATH}/releases/latest", None)
    assert "has no release" in client.call("get_repo", owner="octo/kettle", show="release")
    for tag in "v9", "..":
        message = client.expect_error("get_repo", owner="octo/kettle", show="release", ref=tag)
        assert f'no published release with the tag "{tag}"' in message
    assert "not found" in client.expect_error("get_repo", owner="octo/other", show="release")


@pytest.mark.usefixtures("commit_routes")
@pytest.mark.parametrize(
    ("arguments", "expected_ref"),
    [
        ({"owner": "octo/kettle", "show": "commits"}, None),
        ({"owner": "octo/kettle", "show": "commits", "ref": "a&b"}, "a&b"),
        ({"owner": f"{REPO_URL}/commits/release/2.x"}, "release/2.x"),
        ({"owner": f"{REPO_URL}/tree/release/2.x", "show": "commits"}, "release/2.x"),
    ],
)
def test_commits_include_head_checks(client, service, arguments, expected_ref):
    response = client.call("get_repo", **arguments)
    assert service.requests[0].query.get("sha") == expected_ref
    head_line, checks_line = response.splitlines()[2:4]
    assert head_line.startswith('0000000 Sun 2027-01-03 "Subject 0')
    assert checks_line == 'Checks: failing "lint"; 1 passed or skipped.'
    assert response.count("Subject") == 10 and "Body" not in response and len(response) < 2_000


@pytest.mark.parametrize(
    ("failure", "expected_text"),
    [
        ((500, {}, {}), "Unknown or incomplete: checks. GitHub returned a server error"),
        (RATE_LIMIT_RESPONSE, "Unknown or incomplete: checks. GitHub's rate limit"),
        ((403, {}, {}), "the token cannot list them all, so others may be failing"),
    ],
)
def test_failed_checks_request_is_named(client, commit_routes, failure, expected_text):
    commit_routes[f"{REPO_PATH}/commits/{HEAD_SHA}/check-runs"] = failure
    response = client.call("get_repo", owner="octo/kettle", show="commits")
    assert expected_text in response and "No checks" not in response and "Subject 9" in response


def test_empty_repository_has_no_commits_but_unknown_ref_is_error(client, service):
    message = client.expect_error("get_repo", owner="octo/kettle", show="commits", ref="mian")
    assert '"mian" of octo/kettle was not found' in message
    service.routes[f"{REPO_PATH}/commits"] = 409, {"message": "Git Repository is empty."}, {}
    assert "has no commits" in client.call("get_repo", owner="octo/kettle", show="commits")


def test_ref_applies_to_path_and_is_never_ignored(client, service):
    service.routes[f"{REPO_PATH}/contents"] = []
    client.call("get_repo", owner="octo/kettle", path="/", ref="v1")
    assert service.requests[0].query == {"ref": "v1"}
    assert "requires `show` or `path`" in client.expect_error(
        "get_repo", owner="octo/kettle", ref="v1"
    )
    assert "either" in client.expect_error("get_repo", owner="a/b", path="c", show="commits")


def test_search_repositories_lists_matches_and_reports_incomplete_results(client, service):
    repository = service.routes[REPO_PATH] | {"description": "Boils\nwater", "archived": True}
    page = {"total_count": 1_200, "incomplete_results": True, "items": [repository]}
    service.routes["/search/repositories"] = page
    response = client.call("search_github", query="kettle language:c++", kind="repositories")
    assert service.requests[0].query == {"q": "kettle language:c++", "per_page": "5"}
    first_line, total_line, _ = response.splitlines()
    assert first_line.startswith('octo/kettle "Boils water" (') and "archived" in first_line
    assert total_line == "1,200 in all. GitHub's search stopped early, so there may be more."
    service.routes["/search/repositories"] = RATE_LIMIT_RESPONSE
    assert "rate limit" in client.expect_error("search_github", query="a", kind="repositories")
