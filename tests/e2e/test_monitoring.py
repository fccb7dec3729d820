"""Metrics in a real Prometheus, traces at an OTLP receiver, and logs, of three roles in three processes."""

import contextlib
import json
import os
import re
import signal
import subprocess

import httpx
import pytest
import yaml
from e2b import Sandbox

from harness import ROOT, Cluster, host, wait_for
from harness.telemetry import PROMTOOL, RULES, Receiver, prometheus, trace

SECRET = "hush-4f1c9e"
CLIENTS_TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def roles(collector):
    env = {"HOTBED_TELEMETRY_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    env |= {"HOTBED_LOG": "info,hotbed=debug", "HOTBED_LOG_FORMAT": "json", "HOTBED_POOL_MANAGER_POOL_SIZE": "0"}
    with contextlib.closing(Cluster(env | {"HOTBED_RUNNER_PAUSE_LINGER_MS": "0"})) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def scraper(roles, tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("prometheus"), list(roles.metrics.values())) as server:
        wait_for(lambda: server.value("sum(hotbed_ready)") == 3)
        yield server


def paths(collector, reply, last):
    """Each span of a reply's trace with those above it, once the one called `last` has come with all of its own."""

    def whole():
        spans = {span.id: span for span in trace(collector, reply.headers["x-request-id"])}
        is_whole = all(not span.parent or span.parent in spans for span in spans.values())
        return is_whole and any(span.name == last for span in spans.values()) and spans

    def path(span):
        return (*path(spans[span.parent]), span.name) if span.parent else (span.name,)

    spans = wait_for(whole)
    return {path(span): span for span in spans.values()}


def test_a_create_is_one_trace_from_the_edge_to_the_vmm_and_envd_and_its_id_is_in_the_logs(roles, collector, scraper):
    roles.fill_pool(0)
    body = {"templateID": "base", "envVars": {"TOKEN": SECRET}, "metadata": {"note": SECRET}}
    made = roles.http.post("/v2/sandboxes", json=body, headers={"traceparent": f"00-{CLIENTS_TRACE}-{'1' * 16}-01"})
    name, token = made.json()["sandboxID"], made.json()["envdAccessToken"]
    found = paths(collector, made, "envd adopt")
    edge = ("edge POST api",)
    manager = (*edge, "pool-manager POST /v2/sandboxes")
    runner = (*manager, "runner_start", "runner PUT /v1/sandboxes/{id}")
    below = [("vmm_spawn",), ("vmm_load",), ("claim", "vmm resume"), ("claim", "envd adopt")]
    assert {(*manager, "store_record"), *(runner + path for path in below)} <= set(found)
    assert {path[:1] for path in found} == {edge} and found[edge].links == [CLIENTS_TRACE]
    assert [found[it].service for it in (edge, manager, runner)] == [
        f"hotbed-{it[-1].split()[0]}" for it in (edge, manager, runner)
    ]
    assert found[manager].attributes["sandbox"] == found[runner].attributes["sandbox"] == name
    assert all(found[edge].times[0] <= span.times[0] <= span.times[1] for span in found.values())

    sandbox = Sandbox.connect(name, **roles.sdk)
    assert sandbox.commands.run(f"echo {SECRET} >f; echo $TOKEN").stdout == f"{SECRET}\n"
    assert httpx.get(sandbox.download_url("f"), trust_env=False).text == f"{SECRET}\n"
    roles.http.post(f"/sandboxes/{name}/pause", json={"durability": "committed"}).raise_for_status()
    resumed = roles.http.post(f"/sandboxes/{name}/resume").raise_for_status()
    assert any(
        path[-2:] == ("runner POST /v1/sandboxes/{id}/resume", "vmm_load")
        for path in paths(collector, resumed, "vmm_load")
    )
    assert roles.http.get("/v2/sandboxes", headers={"X-API-Key": SECRET}).status_code == 401
    paths(collector, roles.http.delete(f"/sandboxes/{name}"), "runner DELETE /v1/sandboxes/{id}")

    for role in ("pool-manager", "runner"):
        lines = [json.loads(line) for line in roles.roles[role].log.splitlines()]
        spans = [line["span"] for line in lines if line["message"] == "answered"]
        assert {"name": "request", "id": made.headers["x-request-id"], "sandbox": name} in spans
    told = "".join(server.log for server in roles.roles.values()).encode() + b"".join(
        post[2] for post in collector.posts
    )
    kept = [(roles.data_dir / file).read_text().strip() for file in ("api-key", "cluster-token", "secret-key")]
    assert [secret for secret in (SECRET, token, "signature=", *kept) if secret.encode() in told] == []


def test_prometheus_scrapes_each_role_and_every_panel_and_rule_finds_its_series(roles, scraper):
    hits = 'hotbed_pool_claims_total{result="hit"}'
    roles.fill_pool(1)
    before = scraper.value(hits)
    sandbox = Sandbox.create(**roles.sdk)
    assert sandbox.commands.run("echo hello").stdout == "hello\n"
    wait_for(lambda: scraper.value(hits) == before + 1 and scraper.value('hotbed_vms{use="sandbox"}') == 1)
    assert scraper.value('hotbed_nodes{status="ready"}') == scraper.value("hotbed_pool_manager_leading") == 1
    assert 0 < scraper.value("hotbed_memory_available_bytes") < scraper.value("hotbed_memory_bytes")

    # A file where the repository wants a folder keeps a pause from being committed.
    shelf = roles.data_dir / "repository/paused"
    shelf.mkdir(parents=True, exist_ok=True)
    aside = shelf.rename(shelf.with_name("aside"))
    shelf.touch()
    sandbox.pause()
    wait_for(lambda: scraper.value('hotbed_uncommitted_states{durability="local"}') == 1)
    wait_for(lambda: scraper.value("hotbed_uncommitted_bytes") and scraper.value("hotbed_uncommitted_age_seconds"))
    shelf.unlink()
    aside.rename(shelf)
    wait_for(lambda: scraper.value("sum(hotbed_uncommitted_states)") == 0)
    sandbox.kill()

    for odd in range(20):
        roles.http.request(f"ODD{odd}", f"/odd-{odd}")
        roles.http.get(f"/sandboxes/odd{odd}")
    text = "".join(httpx.get(f"http://{at}/metrics", trust_env=False).text for at in roles.metrics.values())
    assert "odd" not in text.lower() and sandbox.sandbox_id not in text
    for address in roles.metrics.values():
        page = httpx.get(f"http://{address}/metrics", trust_env=False).content
        subprocess.run([PROMTOOL, "check", "metrics"], input=page, check=True)
    documented = set(re.findall(r"^\| `(hotbed_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"^# HELP (\w+)", text, re.MULTILINE)) == documented

    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        wait_for(lambda query=query: scraper.ask(query.replace("$__rate_interval", "5m")), 20)
    rules = scraper.get("/api/v1/rules").json()["data"]["groups"][0]["rules"]
    assert {
        (rule["health"], rule["state"]) for rule in rules if "Slow" not in rule["name"] and "Missed" not in rule["name"]
    } == {("ok", "inactive")}
    for metric in set(re.findall(r"hotbed_\w+", " ".join(rule["query"] for rule in rules))):
        assert scraper.ask(metric), metric


def test_a_role_is_live_at_once_and_ready_only_when_it_serves(roles, new_node):
    for address in roles.metrics.values():
        assert [httpx.get(f"http://{address}/{probe}", trust_env=False).status_code for probe in ("live", "ready")] == [
            200,
            200,
        ]
    node, (port,) = new_node(start=False), host.free_ports(1)
    taken = node.spawn("pool-manager", "--listen", "127.0.0.1:0", "--metrics-listen", roles.metrics["edge"])
    assert "each process needs a --metrics-listen of its own" in taken.failure()
    starting = node.spawn("runner", "--listen", "127.0.0.1:0", "--metrics-listen", f"127.0.0.1:{port}")
    wait_for(lambda: "metrics are at" in starting.log)
    probes = [httpx.get(f"http://127.0.0.1:{port}/{probe}", trust_env=False) for probe in ("live", "ready")]
    assert [(it.status_code, it.text) for it in probes] == [(200, "live\n"), (503, "the runner is not serving\n")]
    assert starting.stop() == 0
    if store := host.store(node.data_dir):
        os.kill(store.pid, signal.SIGTERM)
        wait_for(lambda: not host.store(node.data_dir))


# For each alert: series that set it off, and the same without the fault.
CASES = {
    "RoleNotReady": {"hotbed_ready": ("0x40", "1x40")},
    "ProcessDown": {'up{job="hotbed-edge"}': ("0x40", "1x40")},
    "NoPoolManagerLeads": {
        'hotbed_pool_manager_leading{instance="a"}': ("0x40", "1x40"),
        'hotbed_pool_manager_leading{instance="b"}': ("0x40", "0x40"),
    },
    "NodeSilent": {'hotbed_nodes{status="lost"}': ("1x40", "0x40")},
    "SandboxesStalled": {"hotbed_stalled_sandboxes": ("1x40", "0x40")},
    "SandboxesLost": {'hotbed_sandboxes_ended_total{reason="lost"}': ("0+1x40", "3x40")},
    "StateUncommitted": {"hotbed_uncommitted_age_seconds": ("0+60x40", "30x40")},
    "ApiFailing": {
        'hotbed_edge_reply_seconds_count{target="api", status="5xx"}': ("0+10x40", "0+1x40"),
        'hotbed_edge_reply_seconds_count{target="api", status="2xx"}': ("0+90x40", "0+99x40"),
    },
    "CreatesSlow": {
        f'hotbed_request_seconds_bucket{{method="POST", route="/v2/sandboxes", le="{bound}"}}': values
        for bound, values in {"1": ("0+90x40", "0+100x40"), "2.5": ("0+100x40",) * 2, "+Inf": ("0+100x40",) * 2}.items()
    },
    "PoolsMissed": {
        'hotbed_pool_claims_total{result="miss"}': ("0+60x40", "0+6x40"),
        'hotbed_pool_claims_total{result="hit"}': ("0+30x40", "0+30x40"),
    },
    "MemoryShort": {"hotbed_memory_pressure": ("3x40", "2x40")},
    "WebhooksAbandoned": {'hotbed_webhook_attempts_total{outcome="abandoned"}': ("0+1x40", "0x40")},
}


def test_promtool_accepts_the_rules_and_each_fires_on_its_fault_alone(tmp_path):
    subprocess.run([PROMTOOL, "check", "rules", RULES], check=True)
    assert [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]] == [
        f"Hotbed{name}" for name in CASES
    ]
    tests = []
    for name, series in CASES.items():
        for place, firing in enumerate([[{"labels": f'{{alertname="Hotbed{name}"}}', "value": 1}], []]):
            check = {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "35m",
                "exp_samples": firing,
            }
            inputs = [{"series": labels, "values": values[place]} for labels, values in series.items()]
            tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    subprocess.run([PROMTOOL, "test", "rules", tmp_path / "cases.yml"], check=True)
