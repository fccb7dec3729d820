"""The life of a sandbox, and templates, through the control plane."""

import contextlib
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState, Template

from harness import wait_for
from harness.host import vmms


@pytest.fixture
def create(node):
    """Creates sandboxes over plain HTTP, and kills them afterwards."""
    made = []

    def make(path="/v2/sandboxes", headers=None, **body):
        reply = node.http.post(path, json={"templateID": "base", **body}, headers=headers)
        assert reply.status_code == 201, reply.text
        made.append(reply.json()["sandboxID"])
        return reply.json()

    yield make
    for sandbox_id in made:
        node.http.delete(f"/sandboxes/{sandbox_id}")


def times(node, sandbox_id):
    detail = node.http.get(f"/sandboxes/{sandbox_id}").raise_for_status().json()
    return datetime.fromisoformat(detail["startedAt"]), datetime.fromisoformat(detail["endAt"])


def vm_answers(node, sandbox_id):
    return node.http.get("/health", headers={"Host": f"49983-{sandbox_id}.localhost"}).status_code == 204


def listed(node, **params):
    return [entry["sandboxID"] for entry in node.http.get("/v2/sandboxes", params=params).raise_for_status().json()]


@pytest.mark.core
def test_a_sandbox_shows_what_it_was_created_with_until_it_is_killed(node, create):
    made = create(metadata={"owner": "é"}, allow_internet_access=False, timeout=3000)
    path = f"/sandboxes/{made['sandboxID']}"
    assert re.fullmatch("[a-z0-9]{20}", made["sandboxID"])
    assert (made["alias"], made["envdVersion"]) == ("base", "0.6.4")

    detail = node.http.get(path).json()
    assert detail.items() >= made.items()
    assert (detail["state"], detail["metadata"], detail["allowInternetAccess"]) == ("running", {"owner": "é"}, False)
    assert detail["lifecycle"] == {"autoResume": False, "onTimeout": "pause"}
    assert {key for key, value in detail.items() if value is None} == {"pausedRetentionSeconds", "expiresAt"}
    for connect in (f"{path}/connect", f"/v2{path}/connect"):
        reply = node.http.post(connect, json={"timeout": 1})
        assert (reply.status_code, reply.json()) == (200, made)

    assert node.http.delete(path).status_code == 204
    assert not vm_answers(node, made["sandboxID"])
    for reply in (node.http.get(path), node.http.delete(path), node.http.post(f"/v2{path}/connect")):
        assert reply.status_code == 404
        assert "it was killed" in reply.json()["message"]


def test_each_version_of_create_has_its_own_defaults(node, create):
    new, old = create(), create("/sandboxes")
    for made, seconds in ((new, 300), (old, 15)):
        started, ends = times(node, made["sandboxID"])
        assert ends - started == timedelta(seconds=seconds)
    assert "envdAccessToken" in new
    assert "envdAccessToken" not in old


def test_timeout_moves_the_deadline_both_ways_and_connect_and_refresh_only_extend_it(node, create):
    sandbox_id = create(timeout=1000)["sandboxID"]
    steps = [
        ("connect", {"timeout": 500}, None),
        ("refreshes", {}, None),
        ("timeout", {"timeout": 200}, 200),
        ("connect", {}, 300),
        ("refreshes", {"duration": 900}, 900),
        ("timeout", {"timeout": 5000}, 5000),
    ]
    for route, body, seconds in steps:
        old, before = times(node, sandbox_id)[1], datetime.now(UTC)
        node.http.post(f"/sandboxes/{sandbox_id}/{route}", json=body).raise_for_status()
        new = times(node, sandbox_id)[1]
        if seconds is None:
            assert new == old, route
        else:
            assert before <= new - timedelta(seconds=seconds) <= datetime.now(UTC), route


def test_the_vm_follows_the_deadline_in_the_catalog(node, create):
    shortened, extended = (create(autoPause=False)["sandboxID"] for _ in range(2))
    for sandbox_id, seconds in ((extended, 3), (extended, 300), (shortened, 4)):
        node.http.post(f"/sandboxes/{sandbox_id}/timeout", json={"timeout": seconds}).raise_for_status()
    wait_for(lambda: not vm_answers(node, shortened))
    assert "timeout ran out" in node.http.get(f"/sandboxes/{shortened}").json()["message"]
    assert node.http.post(f"/sandboxes/{shortened}/timeout", json={"timeout": 60}).status_code == 404
    assert shortened not in listed(node)
    assert vm_answers(node, extended)


def test_of_calls_that_race_with_kills_one_kills_and_none_revives(node, create):
    sandbox_id = create()["sandboxID"]

    def call(n):
        if n % 4 == 3:
            return "kill", node.http.delete(f"/sandboxes/{sandbox_id}").status_code
        route = ("timeout", "connect")[n % 2]
        return route, node.http.post(f"/sandboxes/{sandbox_id}/{route}", json={"timeout": 400 + n}).status_code

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(call, range(16)))
    assert {status for _, status in results} <= {200, 204, 404}
    assert results.count(("kill", 204)) == 1
    assert sandbox_id not in listed(node)
    assert not vm_answers(node, sandbox_id)


@pytest.mark.sdk
def test_lists_filter_order_and_page(node, create):
    shared = {"run": uuid.uuid4().hex, "a b&c=d%41+é": "x y&z=%20+/"}
    first, second, third = (create(metadata={**shared, "n": str(n)})["sandboxID"] for n in range(3))

    def found(order=None, **query):
        pages = Sandbox.list(SandboxQuery(**{"metadata": shared, **query}), order=order)
        return [info.sandbox_id for info in pages.next_items()]

    assert found() == found(template="base", state=list(SandboxState)) == [third, second, first]
    assert found(order="asc") == [first, second, third]
    assert found(metadata={**shared, "n": "1"}) == [second]
    assert found(started_after=times(node, second)[0]) == [third, second]
    assert found(state=[SandboxState.PAUSED]) == found(template="nosuch") == found(metadata={**shared, "n": "9"}) == []

    old = node.http.get("/sandboxes", params={"metadata": f"run={shared['run']}"}).json()
    assert [entry["sandboxID"] for entry in old] == [third, second, first]
    assert not any("envdAccessToken" in entry for entry in old)

    pages = Sandbox.list(SandboxQuery(metadata=shared), limit=2)
    assert [info.sandbox_id for info in pages.next_items()] == [third, second]
    assert Sandbox.kill(second)
    assert [info.sandbox_id for info in pages.next_items()] == [first]
    assert not pages.has_next


def test_creates_with_one_idempotency_key_make_one_sandbox(node, create):
    key = str(uuid.uuid4())
    body = {"templateID": "base", "metadata": {"key": key}}

    def post(body):
        return node.http.post("/v2/sandboxes", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(post, [body] * 6))
    made = create(headers={"Idempotency-Key": key}, metadata={"key": key})
    assert listed(node, metadata=f"key={key}") == [made["sandboxID"]]
    for reply in replies:
        if reply.status_code == 201:
            assert reply.json() == made
        else:
            assert (reply.json()["error_code"], reply.headers["Should-Retry"]) == ("idempotency_in_progress", "true")
    assert post(dict(reversed(body.items()))).json() == made

    other = post({**body, "timeout": 77})
    assert (other.status_code, other.headers["Should-Retry"]) == (409, "false")
    assert other.json()["error_code"] == "idempotency_request_mismatch"


def test_clients_that_hang_up_in_mid_create_leave_no_vm_without_its_sandbox(node):
    run = uuid.uuid4().hex
    body = {"templateID": "base", "metadata": {"run": run}}
    impatient = httpx.Timeout(60, read=0.02)
    # With no warm VM a create takes long enough to be given up on.
    node.fill_pool(0)
    try:
        before = len(listed(node, state="running"))

        def one_survived():
            with contextlib.suppress(httpx.ReadTimeout):
                node.http.post("/v2/sandboxes", json=body, headers={"Idempotency-Key": run}, timeout=impatient)
            return listed(node, metadata=f"run={run}")

        [sandbox_id] = wait_for(one_survived)
        assert vm_answers(node, sandbox_id)
        assert Sandbox.kill(sandbox_id)
        wait_for(lambda: len(vmms(node.pid)) == before)
    finally:
        node.http.put("/templates/base/pool", json={"size": None})


def test_metrics_are_filtered_by_time_and_gathered_across_sandboxes(node, shared_sandbox):
    sandbox_id = shared_sandbox.sandbox_id
    path = f"/sandboxes/{sandbox_id}/metrics"
    first = wait_for(lambda: node.http.get(path).raise_for_status().json())[0]
    second = first["timestampUnix"]
    assert node.http.get(path, params={"start": second, "end": second}).json()[0] == first
    assert node.http.get(path, params={"end": second - 1}).json() == []
    assert first not in node.http.get(path, params={"start": second + 1}).json()
    newest = node.http.get("/sandboxes/metrics", params={"sandbox_ids": f"nosuch,{sandbox_id}"}).json()["sandboxes"]
    assert list(newest) == [sandbox_id]
    assert newest[sandbox_id]["memTotal"] == first["memTotal"] > 0


def test_logs_are_the_same_in_both_versions_and_can_be_narrowed(node, shared_sandbox):
    shared_sandbox.commands.run("true")
    path = f"/sandboxes/{shared_sandbox.sandbox_id}/logs"

    def logs(**params):
        return node.http.get(f"/v2{path}", params=params).raise_for_status().json()["logs"]

    entries, old = logs(), node.http.get(path).json()
    assert len(entries) >= 2
    assert old["logEntries"] == entries
    assert [json.loads(line["line"])["level"] for line in old["logs"]] == [entry["level"] for entry in entries]
    assert logs(limit=1) == entries[:1]
    assert logs(direction="backward") == entries[::-1]
    assert entries[-1] in logs(search=entries[-1]["message"])
    assert logs(search="no message says this") == logs(level="error") == []
    after = int(datetime.fromisoformat(entries[-1]["timestamp"]).timestamp() * 1000) + 2
    assert logs(cursor=after) == node.http.get(path, params={"start": after}).json()["logs"] == []
    assert logs(cursor=after, direction="backward", limit=1) == entries[-1:]


def test_base_is_found_by_name_tag_build_and_id(node, create):
    # It is the oldest, whatever other tests have built.
    entry = node.http.get("/templates").json()[0]
    template_id, build_id = entry["templateID"], str(uuid.UUID(entry["buildID"]))
    assert node.http.get("/v2/templates").json()[-1] == entry
    for name in ("base", "BASE", "base:default", "default/base", f"base:{build_id}", template_id):
        assert Template.exists(name), name
    for name in ("nosuch", "base:nosuch", "other/base", f"base:{uuid.uuid4()}"):
        assert not Template.exists(name), name
    assert create(templateID=f"base:{build_id}")["templateID"] == template_id

    info = Template.get_info("base")
    assert (info.template_id, info.spawn_count) == (template_id, entry["spawnCount"] + 1)
    assert Template.list().next_items()[-1].template_id == template_id
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags(template_id)] == [("default", build_id)]
    assert [build.build_id for build in Template.list_builds("base").next_items()] == [build_id]
    assert [build["buildID"] for build in node.http.get("/templates/base").json()["builds"]] == [build_id]
    for params in ({"statuses": "error,waiting"}, {"tags": "nosuch"}):
        assert node.http.get("/templates/base/builds", params=params).json() == []


def test_settings_size_the_pool_name_the_domain_and_fill_the_node(new_node):
    node = new_node(
        """
        [pool_manager]
        pool_size = 0
        pool_sizes = { base = 1 }
        domain = "sandboxes.test:8443"
        max_timeout_s = 200
        auto_pause = false
        [runner]
        max_sandboxes = 1
        """
    )

    def post(**body):
        return node.http.post("/v2/sandboxes", json={"templateID": "base", **body})

    wait_for(lambda: node.http.get("/templates/base/pool").json() == {"size": 1, "warm": 1})
    first = post()
    assert (first.headers["Hotbed-Pool"], first.json()["domain"]) == ("hit", "sandboxes.test:8443")
    started, ends = times(node, first.json()["sandboxID"])
    assert ends - started == timedelta(seconds=200)
    assert node.http.get("/v2/sandboxes").json()[0]["lifecycle"]["onTimeout"] == "kill"
    assert "pool_manager.max_timeout_s" in post(timeout=201).json()["message"]

    full = post()
    assert (full.status_code, full.headers["Should-Retry"], full.headers["Retry-After"]) == (429, "true", "2")
    assert "maximum number of concurrent" in full.json()["message"]
    assert "runner.max_sandboxes" in full.json()["message"]
    assert listed(node) == [first.json()["sandboxID"]]

    node.fill_pool(0)
    node.http.delete(f"/sandboxes/{first.json()['sandboxID']}").raise_for_status()
    assert post().headers["Hotbed-Pool"] == "miss"
