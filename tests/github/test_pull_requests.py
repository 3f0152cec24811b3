"""Tests of pull request merge readiness, including responses when it cannot be determined."""

import re

import pytest
from samples import make_comment, make_issue

REPO_PATH = "/repos/octo/kettle"
PULL_PATH, COMMIT_PATH = f"{REPO_PATH}/pulls/9", f"{REPO_PATH}/commits/abc123"


def make_check_run(name, conclusion):
    return {
        "name": name,
        "status": "completed" if conclusion else "queued",
        "conclusion": conclusion,
    }


def make_review(login, state, body=""):
    return {"user": {"login": login}, "state": state, "body": body}


def make_changed_file(filename, additions=3, **overrides):
    return {"filename": filename, "additions": additions, "deletions": 1} | overrides


@pytest.fixture
def routes(service):
    """Add the routes of a mergeable, approved pull request #9, and return all routes."""
    service.routes |= {
        f"{REPO_PATH}/issues/9": make_issue(9, comments=2, pull_request={"merged_at": None}),
        PULL_PATH: {"head": {"sha": "abc123"}, "mergeable": True, "mergeable_state": "clean"},
        f"{COMMIT_PATH}/check-runs": {
            "check_runs": [make_check_run("lint", "success"), make_check_run("docs", "skipped")]
        },
        f"{COMMIT_PATH}/status": {"state": "pending", "total_count": 0, "statuses": []},
        f"{PULL_PATH}/reviews": [make_review("ann", "APPROVED", "Neat")],
        f"{PULL_PATH}/comments": [make_comment(7) | {"path": "lid.py", "line": 4}],
        f"{PULL_PATH}/files": [
            make_changed_file("lid.py", patch="@@ -1 +1 @@\n-old\n+new"),
            make_changed_file("a.png", 9),
        ],
    }
    return service.routes


def get_pull_request(client, **arguments):
    return client.call("get_issue", owner="octo/kettle#9", **arguments)


def test_mergeable_approved_pull_request_is_reported_ready(client, routes):
    assert get_pull_request(client).splitlines()[3:8] == [
        "Ready to merge, as far as GitHub shows.",
        "No conflicts.",
        "Checks: 2 passed or skipped.",
        "Reviews: @ann approved.",
        '2 files changed, +12 -2: "a.png" +9 -1, "lid.py" +3 -1',
    ]


def test_changed_files_are_sorted_by_additions_plus_deletions(client, routes):
    routes[f"{PULL_PATH}/files"] = [
        make_changed_file("lid.py"),
        make_changed_file("old.py", 0, deletions=400),
    ]
    assert '+3 -401: "old.py" +0 -400, "lid.py" +3 -1' in get_pull_request(client)


def test_failing_and_running_check_runs_and_statuses_are_listed(client, routes):
    routes[f"{COMMIT_PATH}/check-runs"] = {
        "check_runs": [make_check_run("test", "timed_out"), make_check_run("build", None)]
    }
    statuses = [{"context": "ci/x", "state": "error"}, {"context": "cla", "state": "pending"}]
    routes[f"{COMMIT_PATH}/status"]["statuses"] = statuses
    response = get_pull_request(client)
    assert "Not ready: checks are failing, checks are running." in response
    assert 'failing "test", "ci/x"; running "build", "cla"; 0 passed' in response


def test_failing_check_on_later_page_is_reported(client, routes, service):
    link_header = {"Link": f'<{service.url}/more>; rel="next"'}
    routes[f"{COMMIT_PATH}/check-runs"] = 200, routes[f"{COMMIT_PATH}/check-runs"], link_header
    routes["/more"] = {"check_runs": [make_check_run("last", "failure")]}
    assert 'failing "last"' in get_pull_request(client)


def test_reviews_list_effective_state_per_reviewer_and_pending_requests(client, routes):
    routes[PULL_PATH] |= {
        "requested_reviewers": [{"login": "di"}],
        "requested_teams": [{"slug": "core"}],
    }
    routes[f"{PULL_PATH}/reviews"] = [
        *(make_review("ann", state) for state in ("CHANGES_REQUESTED", "APPROVED")),
        *(make_review("bo", state) for state in ("CHANGES_REQUESTED", "COMMENTED")),
        *(make_review("cy", state) for state in ("APPROVED", "DISMISSED")),
    ]
    response = get_pull_request(client)
    assert (
        "Reviews: @ann approved; @bo changes requested; review requested: @di, @core." in response
    )
    assert "Not ready: changes are requested." in response


@pytest.mark.parametrize(
    ("pull_request_fields", "expected"),
    [
        ({"mergeable": False}, "Not ready: it has conflicts."),
        ({"mergeable_state": "blocked"}, "Not ready: GitHub's branch rules report it as blocked."),
        ({"mergeable": None}, "Merge readiness is unknown."),
    ],
)
def test_merge_state_determines_reported_readiness(client, routes, pull_request_fields, expected):
    routes[PULL_PATH] |= pull_request_fields
    assert expected in get_pull_request(client)


@pytest.mark.parametrize(
    ("route", "expected_sections"),
    [
        (PULL_PATH, "conflicts, checks"),
        (f"{COMMIT_PATH}/status", "checks"),
        (f"{PULL_PATH}/reviews", "reviews"),
    ],
)
def test_failed_request_is_reported_and_remaining_sections_are_returned(
    client, routes, route, expected_sections
):
    routes[route] = 502, b"", {}
    response = get_pull_request(client)
    assert f"Unknown or incomplete: {expected_sections}" in response and "lid.py" in response
    assert "Ready" not in response and "No checks" not in response


def test_failed_files_request_does_not_affect_readiness(client, routes):
    routes[f"{PULL_PATH}/files"] = 502, b"", {}
    response = get_pull_request(client)
    assert "Ready to merge" in response and "Unknown or incomplete: files." in response


def test_exhausted_rate_limit_reports_checks_as_unknown(client, routes):
    routes[PULL_PATH] = 200, routes[PULL_PATH], {"x-ratelimit-remaining": "0"}
    response = get_pull_request(client)
    assert "incomplete: checks, reviews, files. GitHub's rate limit" in response
    assert "Ready" not in response


def test_large_pull_request_response_is_truncated(client, routes):
    routes[f"{REPO_PATH}/issues/9"]["body"] = "A line of the description.\n" * 300
    routes[f"{REPO_PATH}/issues/9/comments"] = [make_comment(1) | {"body": "Words. " * 500}] * 2
    routes[f"{PULL_PATH}/files"] = [
        make_changed_file(f"src/kettle/part_{number}.py") for number in range(90)
    ]
    routes[f"{COMMIT_PATH}/check-runs"] = {
        "check_runs": [make_check_run(f"test {number}", "failure") for number in range(40)]
    }
    assert len(get_pull_request(client).encode()) < 2200


def test_get_pull_request_with_offset_returns_reviews_comments_and_diff(client, routes):
    response = get_pull_request(
        client, offset=int(re.search(r"use offset=(\d+)", get_pull_request(client))[1])
    )
    assert (
        "Review by @ann:\n> Neat" in response and '@ghost on "lid.py:4":\n> Comment 7' in response
    )
    assert "> -old\n> +new" in response and '"a.png" +9 -1:\nNo diff' in response


def test_unstable_merge_state_is_not_ready_although_listed_checks_pass(client, routes):
    routes[PULL_PATH]["mergeable_state"] = "unstable"
    assert "Not ready: GitHub marks it unstable" in get_pull_request(client)


@pytest.mark.parametrize("order_runs", [list, reversed])
@pytest.mark.parametrize(
    ("conclusions", "expected"),
    [
        (["failure", "success"], "Ready to merge"),
        (["success", "failure"], "Not ready: checks are failing."),
        (["failure", None], "Not ready: checks are running."),
    ],
)
def test_rerun_check_counts_only_its_newest_run(client, routes, order_runs, conclusions, expected):
    check_runs = [
        make_check_run("test", conclusion)
        | {"id": index, "started_at": conclusion and f"2027-01-0{index}T10:00:00Z"}
        for index, conclusion in enumerate(conclusions, 1)
    ]
    routes[f"{COMMIT_PATH}/check-runs"] = {"check_runs": list(order_runs(check_runs))}
    assert expected in get_pull_request(client)


@pytest.mark.parametrize(
    ("state", "expected"),
    [("clean", "Ready to merge"), ("unstable", "Not ready"), ("unknown", "readiness is unknown")],
)
def test_token_without_checks_access_uses_merge_state(client, routes, state, expected):
    routes[PULL_PATH]["mergeable_state"] = state
    error_body = {"message": "Resource not accessible by personal access token"}
    routes[f"{COMMIT_PATH}/check-runs"] = 403, error_body, {}
    response = get_pull_request(client)
    assert expected in response.splitlines()[3]
    assert "the token cannot list them all" in response
    assert "No checks" not in response and "permissions" not in response


@pytest.mark.parametrize(
    ("association", "expected"), [("NONE", "Ready to merge"), ("MEMBER", "Not ready")]
)
def test_change_request_blocks_only_from_collaborator(client, routes, association, expected):
    change_request = make_review("bo", "CHANGES_REQUESTED") | {"author_association": association}
    routes[f"{PULL_PATH}/reviews"] = [change_request]
    response = get_pull_request(client)
    assert expected in response and "@bo changes requested" in response


def test_unsubmitted_review_is_omitted(client, routes):
    routes[f"{PULL_PATH}/reviews"] = [make_review("bo", "PENDING", "Draft remark")]
    assert "No reviewer has approved or requested changes." in get_pull_request(client)
    assert "Draft remark" not in get_pull_request(client, offset=0)


def test_inline_comments_are_counted_when_discussion_is_empty(client, routes):
    routes[f"{REPO_PATH}/issues/9"]["comments"] = 0
    routes[PULL_PATH]["review_comments"] = 3
    response = get_pull_request(client)
    assert "3 inline comments on the diff." in response and "No comments." not in response
