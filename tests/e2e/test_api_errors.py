"""Every mistake gets JSON that names its cause, and changes nothing."""

import json

import httpx
import pytest


def refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert reply.json()["code"] == status
    assert reply.headers["Should-Retry"] == "false"
    for word in words:
        assert word in reply.json()["message"]


@pytest.fixture(autouse=True)
def nothing_is_created(node):
    def spawned():
        return node.http.get("/v2/templates/base").json()["spawnCount"]

    before = spawned()
    yield
    assert spawned() == before


@pytest.mark.parametrize("route", ["POST /v2/sandboxes", "GET /sandboxes", "DELETE /sandboxes/x", "GET /templates"])
def test_a_wrong_or_missing_key_is_named(node, route):
    method, path = route.split()
    refused(node.http.request(method, path, headers={"X-API-Key": "e2b_" + "0" * 40}), 401, "API key is not valid")
    refused(httpx.request(method, node.url + path, trust_env=False), 401, "X-API-Key", "hotbed env")


def test_health_needs_no_key(node):
    assert httpx.get(f"{node.url}/health", trust_env=False).status_code == 200


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"templateID": "base",\n  oops}', ["not valid JSON", "line 2 column 3"]),
        (b'{"templateID": "base"} x', ["not valid JSON", "trailing"]),
        (b'{"templateID": "\xff"}', ["templateID", "unicode"]),
        (b'["base"]', ["JSON object"]),
        (b"", ["missing field `templateID`"]),
        (b'{"templateID": "base", "timeout": "soon"}', ["timeout", "invalid type"]),
        (b'{"templateID": "base", "timeout": -1}', ["timeout", "-1"]),
        (b'{"templateID": "base", "metadata": {"n": 1}}', ["metadata.n", "expected a string"]),
        (b'{"templateID": "base", "timeuot": 5}', ["unknown field `timeuot`"]),
        (b'{"templateID": "base", "mcp": {"a":' + b"[" * 5000 + b"]" * 5000 + b"}}", ["recursion limit"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_bad_body_is_refused_with_its_place(node, body, words):
    refused(node.http.post("/v2/sandboxes", content=body), 400, *words)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"volumeMounts": [{"name": "v", "path": "/v"}]}, "volumeMounts"),
        ({"iam": {"tokens": {"t": {"audience": "a", "tokenType": "JWT-SVID"}}}}, "iam"),
        ({"network": {"rules": {"a.test": []}}}, "network.rules"),
        ({"network": {"egressProxy": {"address": "a.test:1080"}}}, "network.egressProxy"),
        ({"cpuCount": 63}, "cpuCount 63"),
        ({"memoryMB": 1}, "memoryMB 1"),
        ({"secure": False}, "secure: false"),
    ],
)
def test_a_field_that_asks_for_something_unbuilt_is_refused_by_name(node, fields, name):
    refused(node.http.post("/v2/sandboxes", json={"templateID": "base", **fields}), 400, f"{name} is not supported")


def test_fields_that_ask_for_nothing_are_accepted(node):
    defaults = {
        "autoPause": False,
        "autoPauseMemory": True,
        "autoResume": {"enabled": False},
        "pausedRetentionSeconds": None,
        "volumeMounts": [],
        "iam": {"tokens": {}},
        "network": {"allowPublicTraffic": True, "denyOut": [], "rules": {}},
        "mcp": {"server": {}},
        "secure": True,
        "allow_internet_access": True,
    }
    # The template is looked up after the fields have passed.
    body = "\ufeff" + json.dumps({"templateID": "nosuch", **defaults})
    refused(node.http.post("/v2/sandboxes", content=body.encode()), 404, 'template "nosuch"')


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"timeout": 0}, "at least 1"),
        ({"pausedRetentionSeconds": 3599}, "3600 (an hour)"),
        ({"autoPause": False, "autoPauseMemory": False}, "needs autoPause"),
        ({"autoPauseMemory": False, "autoResume": {"enabled": True}}, "autoResume cannot go with"),
        ({"timeout": 10**9}, "max_timeout_s"),
        ({"metadata": {str(n): "" for n in range(65)}}, "metadata: it has 65 entries"),
        ({"metadata": {"a": "x" * 32768}}, "the limit is 32768"),
        ({"metadata": {"": "x"}}, "metadata: a name must have"),
        ({"envVars": {"A": "x" * 122880}}, "the limit is 122880"),
        ({"envVars": {"A=B": "x"}}, 'envVars: the name "A=B"'),
        ({"envVars": {"A": "x\0"}}, "NUL"),
        ({"network": {"denyout": []}}, "unknown field `denyout`"),
        ({"network": {"denyOut": ["192.0.2.1", "a.test"]}}, 'network.denyOut[1]: "a.test" is not an IP address'),
        ({"network": {"allowOut": ["https://a.test"]}}, 'network.allowOut[0]: "https://a.test" is not'),
        ({"network": {"allowOut": ["192.0.2.1"] * 513}}, "it has 513 entries, and the limit is 512"),
        ({"network": {"allowOut": ["a.test"]}}, "restricts nothing while nothing is denied"),
        ({"network": {"dnsServers": ["0.0.0.0"]}}, "is not a server's IPv4 address"),
        ({"network": {"dnsServers": ["192.0.2.1"] * 11}}, "the limit is 10"),
        ({"network": {"httpsPorts": [443, 49983]}}, "network.httpsPorts[1]: port 49983 is envd's"),
        ({"network": {"httpsPorts": [65536]}}, "network.httpsPorts[0]"),
        ({"network": {"maskRequestHost": "a\r\nCookie: b"}}, "network.maskRequestHost must be"),
    ],
)
def test_a_value_past_a_limit_is_refused_with_the_limit(node, fields, words):
    refused(node.http.post("/v2/sandboxes", json={"templateID": "base", **fields}), 400, words)


def test_an_unknown_template_gets_the_nearest_name(node):
    def create(name):
        return node.http.post("/v2/sandboxes", json={"templateID": name})

    refused(create("bsae"), 404, 'template "bsae" not found; did you mean "base"?')
    refused(create("postgres"), 404, "GET /templates")
    refused(create("base:v2"), 404, "does not exist")
    assert len(create("x" * 500_000).content) < 2000


def test_an_oversized_body_is_refused_with_the_limit_however_it_is_sent(node):
    piece = b" " * (1 << 20)
    for content in (piece + b"{}", piece * 20, iter([piece] * 20)):
        refused(node.http.post("/v2/sandboxes", content=content), 413, "too large", "1048576")


@pytest.mark.parametrize(
    ("route", "feature"),
    [
        ("POST /templates", "first build system"),
        ("GET /volumes", "volumes"),
        ("POST /secrets", "secrets"),
    ],
)
def test_a_route_for_something_unbuilt_is_refused_by_name(node, route, feature):
    refused(node.http.request(*route.split()), 501, route, feature)


@pytest.mark.parametrize(
    ("route", "status", "words"),
    [
        ("GET /nosuch", 404, "no route GET /nosuch"),
        ("PUT /v2/sandboxes", 405, "does not take PUT"),
        ("GET /sandboxes/nosuch", 404, '"nosuch" was not found'),
        ("GET /sandboxes/Not-An-Id/logs", 404, '"Not-An-Id" was not found'),
        ("GET /sandboxes/%ff", 400, "UTF-8"),
        ("POST /sandboxes/nosuch/timeout", 400, "missing field `timeout`"),
        ("GET /v2/sandboxes?limit=0", 400, "limit"),
        ("GET /v2/sandboxes?state=asleep", 400, "`running` or `paused`"),
        ("GET /v2/sandboxes?state=running&state=paused", 400, "commas"),
        ("GET /v2/sandboxes?nextToken=zzz", 400, "nextToken"),
        ("GET /v2/sandboxes?startedAfter=yesterday", 400, "startedAfter"),
        ("GET /v2/sandboxes?metdata=a%3Db", 400, '"metdata"'),
        ("GET /sandboxes/x?durability=eternal", 400, "`committed`"),
        ("POST /sandboxes/nosuch/fork", 404, '"nosuch" was not found'),
        ("POST /sandboxes/nosuch/rollback", 400, "snapshotID"),
        ("DELETE /templates/base", 403, "cannot be deleted"),
        ("PATCH /v2/templates/base", 403, "cannot be changed"),
        ("POST /v3/templates", 400, "needs a name"),
        ("POST /sandboxes-cold", 400, "missing field `image`"),
        ("PUT /uploads/default/0", 401, "link is not valid"),
        ("GET /sandboxes/metrics", 400, "sandbox_ids"),
        ("PUT /templates/base/pool", 400, "missing field `size`"),
        ("GET /templates/bose/pool", 404, 'did you mean "base"?'),
    ],
)
def test_a_bad_path_or_query_is_named(node, route, status, words):
    refused(node.http.request(*route.split()), status, words)


def test_a_bad_idempotency_key_and_an_absurd_pool_are_named(node):
    reply = node.http.post("/v2/sandboxes", json={"templateID": "base"}, headers={"Idempotency-Key": "No Good"})
    refused(reply, 400, "Idempotency-Key")
    refused(node.http.put("/templates/base/pool", json={"size": 10001}), 400, "the limit is 10000")


def test_a_refused_call_leaves_its_sandbox_alone(node, shared_sandbox):
    path = f"/sandboxes/{shared_sandbox.sandbox_id}"
    before = node.http.get(path).json()
    refused(node.http.post(f"/v2{path}/connect", json={"timeout": 9000, "cpuCount": 63}), 400, "cpuCount 63")
    for count in (0, 101):
        refused(node.http.post(f"{path}/fork", json={"count": count}), 400, "from 1 to 100")
    refused(node.http.post(f"{path}/rollback", json={"snapshotID": "base"}), 400, "is not a snapshot of")
    refused(node.http.post(f"{path}/snapshots", json={"name": "no good"}), 400, "name must be")
    assert node.http.get(path).json() == before
