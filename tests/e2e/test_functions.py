"""A program that serves HTTP, as a function: reaching it, scaling it, and its versions."""

import hashlib
import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.sync.client import connect

from harness import HOTBED, SLOWDOWN, images, wait_for
from harness.functions import SERVE, Function, server

USUAL = {"public": False, "minInstances": 0, "maxInstances": 2, "minWarm": 0, "maxWarm": 0, "queue": 256}
USUAL |= {"queueTimeout": 60 * SLOWDOWN, "pauseAfter": 600, "dropAfter": 600, "retries": 2, "schedules": []}


@pytest.fixture(scope="module")
def deployed(node):
    with Function(node, "web") as function:
        flags = ("--concurrency", "2", "--warm-up", "/warm", "--timeout", f"{6 * SLOWDOWN}s", "--env", "MODE=first")
        assert function.deploy(server(), *SERVE, *flags) == 1
        yield function


@pytest.fixture
def web(deployed):
    deployed.set(**USUAL)
    deployed.node.http.put(f"{deployed.api}/traffic", json={"1": 100}).raise_for_status()
    return deployed


def at_once(count, call):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda _: call(), range(count)))


@pytest.mark.core
def test_instances_go_on_from_one_initialisation_and_the_hook_sets_them_apart(web):
    seen = []
    for _ in range(2):
        web.scale_to_zero()
        reply = web.call("/a/b?c=%2F", "PUT", content=b"x" * 300_000, headers={"Hotbed-Hook": "restore"})
        assert (reply.headers["hotbed-start"], reply.headers["hotbed-version"]) == ("restore", "1")
        seen.append(it := reply.json())
        assert (it["path"], it["body"]) == ("/a/b?c=%2F", hashlib.md5(b"x" * 300_000).hexdigest())
        assert (it["requests"], it["restores"], it["mode"]) == (["/warm", "/restored", "/a/b"], 1, "first")
        assert it["headers"]["hotbed-request-id"] == reply.headers["hotbed-request-id"]
        assert it["headers"]["x-forwarded-prefix"] == "/fn/web" and not {"x-api-key", "hotbed-hook"} & set(
            it["headers"]
        )
        assert it["now"] == pytest.approx(time.time(), abs=5 * SLOWDOWN)
    assert seen[0]["born"] == seen[1]["born"] and seen[0]["random"] != seen[1]["random"]


def test_it_needs_its_tenants_key_unless_it_is_public_by_path_and_by_host(web, node):
    node.http.post("/tenants", json={"name": "stranger"}).raise_for_status()
    theirs = node.http.post("/keys", json={"tenant": "stranger"}).json()["key"]

    def statuses(key=None, **headers):
        headers |= {"X-API-Key": key} if key else {}
        ways = [("/fn/web.default/", {}), ("/", {"Host": "fn-web-default.localhost"})]
        return {httpx.get(node.url + path, headers=headers | host, timeout=60).status_code for path, host in ways}

    assert [statuses(key) for key in (node.api_key, None, "e2b_wrong", theirs)] == [{200}, {401}, {401}, {404}]
    web.cli("set", "--public")
    assert [statuses(key) for key in (node.api_key, None, theirs)] == [{200}] * 3
    assert statuses(**{"Hotbed-Version": "1"}) == {403}
    assert web.call().headers["content-security-policy"].startswith("sandbox")
    node.http.delete("/tenants/stranger").raise_for_status()
    web.cli("set", "--public=false")
    assert (statuses(None), statuses(theirs)) == ({401}, {401})


def test_a_reply_streams_and_a_websocket_outlasts_the_timeout(web, node):
    web.set(maxInstances=1)
    url = node.url.replace("http", "ws", 1)
    with connect(f"{url}/fn/web/socket", additional_headers={"X-API-Key": node.api_key}, proxy=None) as socket:
        socket.send("one")
        assert socket.recv(60) == "one"
        time.sleep(7)
        socket.send(b"two")
        assert socket.recv(60) == b"two"
    with node.http.stream("GET", "/fn/web/stream") as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        web.ask("/release")
        assert list(lines) == ["last"]


def test_a_burst_keeps_to_the_concurrency_and_the_maximum_and_past_the_queue_gets_429(web):
    web.scale_to_zero()
    replies = at_once(16, lambda: web.call("/?sleep=0.5").raise_for_status())
    assert len({reply.headers["hotbed-instance"] for reply in replies}) == 2
    assert max(reply.json()["peak"] for reply in replies) == 2

    web.set(queue=2)
    # A runner hears of a change with its next report.
    refused = wait_for(lambda: [it for it in at_once(8, lambda: web.call("/?sleep=2")) if it.status_code != 200])
    assert [(it.status_code, it.headers["retry-after"]) for it in refused] == [(429, "1")] * 2
    assert "2 requests wait" in refused[0].json()["message"]


@pytest.mark.core
def test_an_idle_instance_is_paused_and_then_dropped_and_a_warm_vm_or_a_minimum_takes_its_place(web):
    web.set(maxInstances=1, pauseAfter=1)
    first = web.call()
    web.wait_until(running=0, paused=1)
    time.sleep(2)
    again = web.call()
    assert (again.headers["hotbed-start"], again.headers["hotbed-instance"]) == (
        "paused",
        first.headers["hotbed-instance"],
    )
    assert again.json()["now"] - first.json()["now"] > 2.5

    web.scale_to_zero()
    assert json.loads(web.node.cli("reserve", "--function", "web", "1", "--wait").stdout)["warm"] == 1
    hit = web.call()
    assert (hit.headers["hotbed-start"], hit.json()["restores"]) == ("pool", 1)
    wait_for(lambda: web.read("/pool") == {"size": 0, "warm": 0})

    web.scale_to_zero()
    web.set(minInstances=1, dropAfter=1)
    web.wait_until(running=1)
    time.sleep(3)
    assert web.call().headers["hotbed-start"] == "running"


def test_use_earns_a_warm_vm(web):
    web.set(maxWarm=1)
    web.scale_to_zero()
    web.ask()
    wait_for(lambda: web.read()["warm"] == 1)


def test_a_crash_or_a_timeout_is_reported_and_not_repeated_and_the_instance_is_replaced(web):
    web.set(maxInstances=1)
    before = web.read("/metrics")["total"]
    for path, status, cause in [("/crash?", 502, "may have run"), ("/?sleep=99&", 504, "more than 6 s")]:
        old, reply = web.call().headers["hotbed-instance"], web.call(f"{path}say=got-{status}")
        assert (reply.status_code, reply.headers["should-retry"]) == (status, "false") and cause in reply.text
        assert web.call(f"/?say=after-{status}").raise_for_status().headers["hotbed-instance"] != old
        wait_for(lambda status=status: f"after-{status}" in web.log())
        assert web.log().count(f"got-{status}") == 1
    assert "the program ended, with exit status 3" in web.log()
    total = json.loads(web.cli("metrics").stdout)["total"]
    assert [total[name] - before[name] for name in ("errors", "timeouts", "crashes")] == [2, 1, 1]
    assert 0 < total["p50Ms"] <= total["p99Ms"]


def test_the_verbs_list_invoke_and_follow(web, node):
    assert [it["url"] for it in json.loads(node.cli("fn", "ls").stdout)] == [f"{node.url}/fn/web.default/"]
    command = [HOTBED, "fn", "logs", "web", "-f", "-n", "0"]
    with subprocess.Popen(command, env=os.environ | node.env, stdout=subprocess.PIPE) as follower:
        heard = []
        threading.Thread(target=lambda: heard.extend(map(json.loads, follower.stdout)), daemon=True).start()
        wait_for(lambda: web.cli("invoke", "/?say=%1B[31mred", "-d", "{}") and heard)
        follower.terminate()
    assert (heard[0]["version"], heard[0]["message"]) == (1, "red")
    missing = node.cli("fn", "logs", "wbe", check=False)
    assert missing.returncode == 1 and b'did you mean "web"' in missing.stderr


def test_asynchronous_invocations_are_retried_with_backoff_and_failures_are_listed(web):
    web.set(retries=1, schedules=[{"cron": "* * * * *", "path": "/tick"}])
    stored = [
        web.cli("invoke", f"/flaky?until={until}", "--async", "-q", "-d", "x").stdout.decode().strip()
        for until in (2, 3)
    ]
    assert json.loads(web.cli("result", stored[0], "--wait").stdout)["body"] == hashlib.md5(b"x").hexdigest()
    assert web.cli("result", stored[1], "--wait", check=False).returncode == 1
    [failed] = json.loads(web.cli("invocations", "--failed").stdout)
    assert (failed["invocationID"], [it["statusCode"] for it in failed["attempts"]]) == (stored[1], [500, 500])
    web.cli("retry", stored[1])
    assert json.loads(web.cli("result", stored[1], "--wait").stdout)["headers"]["hotbed-attempt"] == "3"

    tick = wait_for(lambda: next((it for it in web.read("/invocations") if it.get("schedule")), None), 90)
    route = f"/invocations/{tick['invocationID']}"
    assert web.outcome(route)["status"] == "succeeded" and web.read(f"{route}/result")["path"] == "/tick"


def test_deploys_and_rollbacks_drop_no_request_and_a_failed_one_shows_its_output_and_changes_nothing(web):
    done, served = threading.Event(), []

    def load():
        while not done.wait(0.05):
            served.append(web.ask()["mode"])

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(load) for _ in range(2)]
        try:
            for mode, flags, words in [
                ("crash", (), ["the model is missing", "ended as it started"]),
                ("deaf", ("--start-timeout", "10s"), ["waiting for ever", "did not listen on port 8080"]),
            ]:
                failed = web.cli("deploy", "--from-version", "1", "--env", f"MODE={mode}", *flags, check=False)
                assert failed.returncode == 1 and all(word in failed.stderr.decode() for word in words), failed.stderr
            assert set(served) == {"first"}
            second = web.deploy("--from-version", "1", "--env", "MODE=second")
            assert web.ask()["mode"] == "second"
            assert web.ask(headers={"Hotbed-Version": "1"})["mode"] == "first"
            web.cli("rollback")
            assert web.ask()["mode"] == "first"
        finally:
            done.set()
    assert [caller.result() for caller in callers] and set(served) <= {"first", "second"}

    web.cli("traffic", "1=80", f"{second}=20")
    # By chance it would leave these bounds once in a million runs.
    assert 13 <= sum(web.ask()["mode"] == "second" for _ in range(200)) <= 72
    assert [it["status"] for it in json.loads(web.cli("ls").stdout)] == ["ready", "error", "error", "ready"]


def test_an_isolated_request_sees_nothing_of_the_one_before(web):
    web.ask("/leave")
    assert web.ask()["left"]
    web.deploy("--from-version", "1", "--isolate", "request", "--min-warm", "1")
    wait_for(lambda: web.read()["warm"])
    assert web.ask("/leave")["left"]
    replies = [web.call(), *at_once(3, web.call)]
    assert len({reply.headers["hotbed-instance"] for reply in replies}) == 4
    for seen in (reply.json() for reply in replies):
        assert not seen["left"] and "/leave" not in seen["requests"] and seen["requests"].count("/") == 1


def test_an_image_is_deployed_with_its_own_command_and_removed(node, tmp_path):
    image = images.busybox(
        images.layer(images.file("www/index.html", "hello")), cmd=["httpd", "-f", "-p", "81", "-h", "/www"]
    )
    with Function(node, "image") as function:
        function.deploy("--image", images.write_docker_archive(image, tmp_path / "image.tar"), "--port", "81")
        assert function.cli("invoke").stdout == b"hello"
        function.cli("rm")
        assert function.call().status_code == 404
