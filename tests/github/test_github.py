import re
from contextlib import closing

import pytest
from samples import make_comment, make_issue, make_repo
from support import MockHttpService

REPO_ARGUMENTS = {"owner": "octo", "repo": "kettle"}
ISSUES_PATH = "/repos/octo/kettle/issues"


def test_get_repo_returns_summary_and_sends_api_headers(client, service):
    assert client.call("get_repo", **REPO_ARGUMENTS).splitlines()[:-1] == [
        "octo/kettle: https://github.com/octo/kettle",
        '"Boils water"',
        "Stars: 1,234; forks: 56; open issues and pull requests: 7",
        "Language: Python",
        "Licence: MIT",
        "Last push: Sat 2027-01-02",
        'Topics: "tea, kitchen"',
        'Latest release: "v2.0", Fri 2026-12-25',
    ]
    headers = service.requests[0].headers
    assert (
        headers["User-Agent"].startswith("household-mcp/")
        and headers["X-GitHub-Api-Version"] == "2022-11-28"
    )
    assert "Authorization" not in headers


def test_get_repo_reports_rename_archived_state_and_missing_release(client, service):
    service.routes["/repos/octo/pot"] = 301, {}, {"Location": f"{service.url}/repositories/1"}
    service.routes["/repositories/1"] = make_repo(
        "octo/urn", archived=True, license=None, description=None, language=None
    )
    response = client.call("get_repo", owner="octo", repo="pot")
    assert (
        response.startswith("octo/urn, renamed from octo/pot, archived")
        and "release: none" in response
        and "None" not in response
    )


@pytest.mark.parametrize(
    ("owner", "repo_name"),
    [
        ("octo/kettle", ""),
        ("octo", "octo/kettle"),
        ("octo/kettle", "kettle"),
        ("octo", "kettle.git"),
        ("https://github.com/octo/kettle/issues/3?x=1", ""),
        ("git@github.com:octo/kettle.git", ""),
    ],
)
def test_get_repo_accepts_common_repository_reference_formats(client, owner, repo_name):
    assert client.call("get_repo", owner=owner, repo=repo_name).startswith("octo/kettle:")


@pytest.mark.parametrize(
    ("owner", "repo_name"),
    [
        ("octo", ""),
        ("octo", ".."),
        ("..", "x"),
        ("octo", "a?b"),
        ("octo", "a#b"),
        ("octo", "a%2Fb"),
        ("octo", "a/b/c"),
        ("a/b", "c"),
        ("octo", "a b"),
        ("https://example.invalid/a/b", ""),
    ],
)
def test_get_repo_rejects_invalid_name_without_sending_request(client, service, owner, repo_name):
    assert "not a repository" in client.expect_error("get_repo", owner=owner, repo=repo_name)
    assert service.requests == []


@pytest.mark.parametrize(
    ("first_issue_page", "expected", "expected_request_count"),
    [(3, "#3 ", 4), (99, "Stopped early", 5)],
)
def test_list_issues_paginates_past_pull_requests_up_to_page_limit(
    client, service, first_issue_page, expected, expected_request_count
):
    def serve_page(request):
        """Return a linked page with a pull request and, from `first_issue_page` on, an issue."""
        page_number = int(request.query.get("page", 1))
        items = [make_issue(100 + page_number, pull_request={})] + [make_issue(page_number)] * (
            page_number >= first_issue_page
        )
        return (
            200,
            items,
            {"Link": f'<{service.url}{ISSUES_PATH}?page={page_number + 1}>; rel="next"'},
        )

    service.routes[ISSUES_PATH] = serve_page
    response = client.call(
        "list_issues", **REPO_ARGUMENTS, limit=2, state="all", labels=["a b", "c"]
    )
    assert (
        expected in response
        and "#10" not in response
        and len(service.requests) == expected_request_count
    )
    assert service.requests[0].query == {"state": "all", "labels": "a b,c", "per_page": "100"}


def test_list_issues_reports_disabled_issue_tracker(client, service):
    service.routes |= {ISSUES_PATH: [], "/repos/octo/kettle": make_repo(has_issues=False)}
    assert client.call("list_issues", **REPO_ARGUMENTS) == "octo/kettle has issues disabled."


def test_list_issues_quotes_query_terms_that_escape_repository_scope(client, service):
    client.call(
        "list_issues",
        **REPO_ARGUMENTS,
        query='lid OR repo:a/b "hot tap" x"y -z',
        labels=['a" org:b'],
    )
    expected = (
        'repo:octo/kettle is:issue is:open label:"a org:b" lid "OR" "repo:a/b" "hot tap" "x y" "-z"'
    )
    assert service.requests[0].query["q"] == expected


def test_list_issues_query_resolves_renamed_repo_and_reports_missing_repo(client, service):
    search_response = service.routes["/search/issues"]
    service.routes["/search/issues"] = lambda request: (
        search_response if "kettle" in request.query["q"] else (422, {}, {})
    )
    service.routes["/repos/octo/pot"] = make_repo()
    assert "octo/kettle (moved from octo/pot)" in client.call(
        "list_issues", owner="octo/pot", query="leak"
    )
    assert "not found" in client.expect_error("list_issues", owner="octo/none", query="leak")


def test_get_issue_returns_latest_five_comments(client, service):
    comments = [make_comment(number) for number in range(1, 203)]
    service.routes[f"{ISSUES_PATH}/9"] = make_issue(
        9, comments=202, state="closed", state_reason="not_planned"
    )
    service.routes[f"{ISSUES_PATH}/9/comments"] = lambda request: comments[
        (int(request.query["page"]) - 1) * 100 :
    ][:100]
    response = client.call("get_issue", **REPO_ARGUMENTS, number=9)
    assert [line for line in response.splitlines() if line.startswith(">")] == ["> It drips."] + [
        f"> Comment {number}" for number in range(198, 203)
    ]
    assert "closed as not planned" in response and "Latest 5 of 202" in response


def test_get_issue_quotes_and_truncates_third_party_text(client, service):
    forged_text = 'x"\nFORGED\rFORGED\u2028FORGED\x85FORGED<!-- hidden -->' + "y" * 50_000
    service.routes[f"{ISSUES_PATH}/9"] = make_issue(
        9, title=forged_text, body=forged_text, labels=[{"name": forged_text}, "bare"]
    )
    response = client.call("get_issue", **REPO_ARGUMENTS, number=9)
    assert not any(line.startswith("FORGED") for line in response.splitlines())
    assert (
        "third-party" in response
        and '#9 "x\\" FORGED' in response
        and "cut:" in response
        and len(response) < 4000
    )


@pytest.mark.parametrize(
    ("http_response", "expected_error"),
    [
        (
            (403, {}, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1799055000}),
            "resets at 09:30, in 30 minutes. Setting GITHUB_TOKEN",
        ),
        ((429, {"message": "secondary rate limit"}, {"retry-after": 120}), "resets at 09:02"),
        ((403, {"message": "Resource not accessible"}, {}), "permissions"),
        ((401, {}, {}), "Renew GITHUB_TOKEN"),
        ((404, {}, {}), "private"),
        ((410, {}, {}), "deleted"),
        ((422, {}, {}), "could not process"),
        ((451, {}, {}), "legal"),
        ((502, b"<html>", {}), "server error"),
        (b"<html>", "not JSON"),
        ({"surprise": 1}, "unexpected form"),
    ],
)
def test_get_repo_reports_specific_error_for_each_http_failure(
    client, service, http_response, expected_error
):
    service.routes["/repos/octo/kettle"] = http_response
    assert expected_error in client.expect_error("get_repo", **REPO_ARGUMENTS)


def test_list_issues_caches_response_then_revalidates_with_etag(client, service):
    service.routes[ISSUES_PATH] = lambda request: (
        (304, b"", {})
        if request.headers["If-None-Match"] == '"v1"'
        else (200, [make_issue(1)], {"ETag": '"v1"'})
    )
    assert (
        client.call("list_issues", **REPO_ARGUMENTS) == client.call("list_issues", **REPO_ARGUMENTS)
        and len(service.requests) == 1
    )
    assert "#1 " in client.set_clock("2027-01-04T09:02").call("list_issues", **REPO_ARGUMENTS)
    assert service.requests[1].headers["If-None-Match"] == '"v1"'


def test_token_is_sent_only_to_configured_origin_and_base_path(make_client, service):
    client = make_client(github_url=f"{service.url}/api/v3", github_token="s3cret")
    with closing(MockHttpService()) as other_service:
        service.routes["/api/v3/repos/octo/kettle"] = (
            302,
            b"",
            {"Location": f"{other_service.url}/x"},
        )
        service.routes[f"/api/v3{ISSUES_PATH}"] = (
            200,
            [make_issue(1)],
            {"Link": f'<{other_service.url}/x>; rel="next"'},
        )
        service.routes[f"/api/v3{ISSUES_PATH}/1"] = 403, {"message": "s3cret is no good"}, {}
        assert "another origin" in client.expect_error("get_repo", **REPO_ARGUMENTS)
        assert "another origin" in client.call("list_issues", **REPO_ARGUMENTS)
        assert "s3cret" not in client.expect_error("get_issue", **REPO_ARGUMENTS, number=1)
        assert other_service.requests == []
    assert {request.headers["Authorization"] for request in service.requests} == {"Bearer s3cret"}


def test_get_issue_strips_only_html_comments_that_github_hides(client, service):
    service.routes[f"{ISSUES_PATH}/9"] = make_issue(
        9, body="<!-- form -->\nBreaks on `<!--`\n```\n<!-- kept -->\n```\n<!-- open"
    )
    assert "\n> Breaks on `<!--`\n> ```\n> <!-- kept -->\n> ```\n> <!-- open" in client.call(
        "get_issue", **REPO_ARGUMENTS, number=9
    )
    assert "form" not in client.call("get_issue", **REPO_ARGUMENTS, number=9)


def test_list_issues_reports_incomplete_search_results(client, service):
    service.routes["/search/issues"] = {"total_count": 0, "incomplete_results": True, "items": []}
    assert "stopped early" in client.call("list_issues", **REPO_ARGUMENTS, query="x")


def make_search_response(*items):
    return {"total_count": len(items), "items": list(items)}


def make_issue_in_repo(repo_name, number, **overrides):
    return make_issue(number, html_url=f"https://github.com/{repo_name}/pull/{number}", **overrides)


def test_search_across_repositories_prefixes_results_with_repo_name(make_client, service):
    pull_requests = [
        make_issue_in_repo(repo_name, 3, pull_request={}) for repo_name in ("octo/pot", "acme/urn")
    ]
    service.routes["/search/issues"] = make_search_response(*pull_requests)
    query = "is:pr is:open review-requested:@me"
    response = make_client(github_token="s3cret").call("search_github", query=query, limit=2)
    assert [line.split()[0] for line in response.splitlines()[:2]] == ["octo/pot#3", "acme/urn#3"]
    assert "third-party" in response
    assert [request.query["q"] for request in service.requests] == [query]


def test_search_without_type_merges_issues_and_pull_requests_newest_first(client, service):
    older_issue = make_issue(1, updated_at="2027-01-01T00:00:00Z")
    newer_pull_request = make_issue(2, updated_at="2027-01-02T00:00:00Z", pull_request={})
    service.routes["/search/issues"] = lambda request: make_search_response(
        newer_pull_request if "is:pr" in request.query["q"] else older_issue
    )
    assert re.findall(r"#(\d)", client.call("search_github", query="author:ann")) == ["2", "1"]


def test_search_without_type_preserves_requested_sort_order(client, service):
    issues = [make_issue(number, updated_at=f"2027-01-0{number}T00:00:00Z") for number in (1, 2)]
    service.routes["/search/issues"] = lambda request: make_search_response(
        *[] if "is:pr" in request.query["q"] else issues
    )
    response = client.call("search_github", query="author:ann sort:updated-asc")
    assert re.findall(r"#(\d)", response) == ["1", "2"]


def test_search_sorted_by_comments_returns_top_result_of_each_type(client, service):
    pull_request = make_issue(2, pull_request={})
    service.routes["/search/issues"] = lambda request: make_search_response(
        pull_request if "is:pr" in request.query["q"] else make_issue(1)
    )
    response = client.call("search_github", query="author:ann sort:comments-desc", limit=1)
    assert re.findall(r"#(\d)", response) == ["1", "2"]


def test_search_without_results_succeeds(client, service):
    service.routes["/search/issues"] = make_search_response()
    assert "Nothing" in client.call("search_github", query="is:issue limescale")


@pytest.mark.parametrize(
    ("tool_name", "repo_arguments"), [("search_github", {}), ("list_issues", REPO_ARGUMENTS)]
)
def test_query_with_me_qualifier_requires_token(client, service, tool_name, repo_arguments):
    assert "GITHUB_TOKEN" in client.expect_error(tool_name, **repo_arguments, query="assignee:@me")
    assert service.requests == []


@pytest.mark.parametrize(
    "term", ["author:ann", 'label:"good first issue"', "-label:bug", "created:>2026-01-01"]
)
def test_list_issues_forwards_search_qualifiers(client, service, term):
    client.call("list_issues", **REPO_ARGUMENTS, query=term)
    assert service.requests[0].query["q"] == f"repo:octo/kettle is:issue is:open {term}"


@pytest.mark.parametrize("term", ["org:acme", "user:ann", "REPO:a/b", "(repo:a/b)"])
def test_list_issues_quotes_scope_qualifiers(client, service, term):
    client.call("list_issues", **REPO_ARGUMENTS, query=term)
    assert service.requests[0].query["q"] == f'repo:octo/kettle is:issue is:open "{term}"'


@pytest.mark.parametrize("query", ["is:merged", "is:pr state:closed", "IS:PR", "is:pull-request"])
def test_list_issues_with_pull_request_qualifier_returns_pull_requests(client, service, query):
    service.routes["/search/issues"] = make_search_response(make_issue(4, pull_request={}))
    assert "#4 " in client.call("list_issues", **REPO_ARGUMENTS, query=query)


def test_list_issues_with_state_qualifier_omits_default_state(client, service):
    client.call("list_issues", **REPO_ARGUMENTS, query="is:closed")
    assert "is:open" not in service.requests[0].query["q"]


def test_list_issues_with_negated_review_qualifier_omits_issue_filter(client, service):
    client.call("list_issues", **REPO_ARGUMENTS, query="-reviewed-by:ann")
    assert "is:issue" not in service.requests[0].query["q"]


@pytest.mark.parametrize(
    ("overrides", "expected_state"),
    [
        ({"state": "closed", "pull_request": {"merged_at": "2027-01-02T10:00:00Z"}}, ", merged,"),
        ({"state": "closed", "pull_request": {"merged_at": None}}, "without merging"),
        ({"state": "closed", "draft": True, "pull_request": {"merged_at": None}}, "closed"),
        ({"draft": True, "pull_request": {"merged_at": None}}, "draft"),
        ({"state": "closed", "state_reason": "duplicate"}, "duplicate"),
        ({"state_reason": "reopened"}, "(open,"),
    ],
)
def test_get_issue_and_search_report_detailed_state(client, service, overrides, expected_state):
    service.routes[f"{ISSUES_PATH}/9"] = make_issue(9, **overrides)
    service.routes["/search/issues"] = make_search_response(make_issue(9, **overrides))
    assert expected_state in client.call("get_issue", **REPO_ARGUMENTS, number=9)
    assert expected_state in client.call("search_github", query="leak")


def test_list_closed_issues_reports_not_planned_reason(client, service):
    service.routes[ISSUES_PATH] = [make_issue(9, state="closed", state_reason="not_planned")]
    assert "not planned" in client.call("list_issues", **REPO_ARGUMENTS, state="closed")


@pytest.mark.parametrize(
    "arguments",
    [
        {"owner": "https://github.com/octo/kettle/issues/9#issuecomment-55"},
        {"owner": "https://github.com/octo/kettle/pull/9/files?w=1"},
        {"owner": "github.com/octo/kettle/issues/9/"},
        {"owner": "octo/kettle#9"},
        {"owner": "octo/kettle#9", "number": 9},
        {"owner": "octo", "repo": "kettle#9"},
        {"owner": "octo", "repo": "https://github.com/octo/kettle/pull/9"},
    ],
)
def test_get_issue_accepts_common_issue_reference_formats(client, arguments):
    assert 'octo/kettle #9 "Leak 9"' in client.call("get_issue", **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"owner": "octo/kettle"},
        {"owner": "octo/kettle#9", "number": 8},
        {"owner": "https://github.com/octo/kettle/discussions/9"},
    ],
)
def test_get_issue_rejects_ambiguous_reference_without_sending_request(client, service, arguments):
    assert "one issue" in client.expect_error("get_issue", **arguments)
    assert service.requests == []


def test_get_issue_paginates_through_long_body_and_all_comments(client, service):
    body_lines = [f"Step {number}" for number in range(1500)]
    comments = [make_comment(number) for number in range(450)]
    comment_pages = {
        str(page_index + 1): comments[page_index * 100 :][:100] for page_index in range(5)
    }
    service.routes[f"{ISSUES_PATH}/9"] = make_issue(
        9, body="\n".join(body_lines), comments=len(comments)
    )
    service.routes[f"{ISSUES_PATH}/9/comments"] = lambda request: comment_pages[
        request.query["page"]
    ]
    responses = [client.call("get_issue", owner="octo/kettle#9", offset=0)]
    while (offset_match := re.search(r"offset=(\d+)", responses[-1])) and len(responses) < 20:
        responses.append(
            client.call("get_issue", owner="octo/kettle#9", offset=int(offset_match[1]))
        )
    # Exclude lines with a colon: a page may start in the middle of a comment heading.
    lines = re.findall(r"(?m)^> ([^:\n]*)$", "\n".join(responses))
    assert "".join(lines) == "".join(body_lines + [comment["body"] for comment in comments])


RATE_LIMIT_HEADERS = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 1799055000}  # 09:30


@pytest.mark.parametrize(
    "http_response", [(403, {}, RATE_LIMIT_HEADERS), (429, {}, {"retry-after": 1800})]
)
def test_rate_limit_blocks_requests_until_reset_time(client, service, http_response):
    service.routes["/repos/octo/kettle"] = http_response
    client.expect_error("get_repo", **REPO_ARGUMENTS)
    assert "09:30" in client.set_clock("2027-01-04T09:29").expect_error(
        "list_issues", **REPO_ARGUMENTS
    )
    assert len(service.requests) == 1
    assert "#9" in client.set_clock("2027-01-04T09:31").call("list_issues", **REPO_ARGUMENTS)


def test_search_rate_limit_does_not_block_other_requests(client, service):
    service.routes["/search/issues"] = (
        403,
        {},
        RATE_LIMIT_HEADERS | {"x-ratelimit-resource": "search"},
    )
    assert "09:30" in client.expect_error("search_github", query="leak")
    assert "#9" in client.call("list_issues", **REPO_ARGUMENTS)


def test_secondary_rate_limit_on_search_blocks_other_requests(client, service):
    service.routes["/search/issues"] = 429, {}, {"retry-after": 1800}
    client.expect_error("search_github", query="leak")
    assert "09:30" in client.expect_error("list_issues", **REPO_ARGUMENTS)
    assert len(service.requests) == 1


def test_rate_limit_with_past_reset_time_is_reported_as_rate_limit(client, service):
    service.routes["/repos/octo/kettle"] = 403, {}, RATE_LIMIT_HEADERS
    assert "rate limit" in client.set_clock("2027-01-04T09:35").expect_error(
        "get_repo", **REPO_ARGUMENTS
    )


def test_rejected_token_is_omitted_from_later_requests(make_client, service):
    client = make_client(github_token="s3cret")
    service.routes[ISSUES_PATH] = lambda request: (
        (401, {}, {}) if request.headers["Authorization"] else [make_issue(1)]
    )
    assert "GITHUB_TOKEN" in client.expect_error("list_issues", **REPO_ARGUMENTS)
    assert "GITHUB_TOKEN" in client.call("list_issues", **REPO_ARGUMENTS)
    assert [request.headers["Authorization"] for request in service.requests[1:]] == [None]


@pytest.mark.parametrize(
    ("tool_name", "repo_arguments"), [("search_github", {}), ("list_issues", REPO_ARGUMENTS)]
)
def test_search_rejected_with_422_reports_validation_error(
    client, service, tool_name, repo_arguments
):
    errors = [{"message": "The listed users cannot be searched", "code": "invalid"}]
    service.routes["/search/issues"] = 422, {"message": "Validation Failed", "errors": errors}, {}
    assert "users cannot be searched" in client.expect_error(
        tool_name, **repo_arguments, query="author:nobody"
    )
