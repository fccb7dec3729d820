"""What a cluster does that one node cannot."""

import contextlib
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox

from harness import Witness, functions, host, streams, wait_for
from harness.fleet import LOST_AFTER_S, Member
from harness.functions import Function

pytestmark = pytest.mark.cluster


def commit(fleet, sandbox):
    fleet.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()


def through(edge, sandbox):
    return Sandbox.connect(sandbox.sandbox_id, **edge.sdk)


@pytest.fixture
def function(fleet):
    with Function(fleet, "far") as own:
        own.deploy(functions.server(), *functions.SERVE)
        yield own


def test_each_edge_reaches_a_sandbox_and_a_function_on_each_runner(fleet, function):
    for runner in fleet.runners:
        with fleet.only(runner), Sandbox.create() as sandbox:
            assert fleet.runner_of(sandbox.sandbox_id) is runner
            for edge in fleet.edges:
                assert through(edge, sandbox).commands.run("echo hi").stdout == "hi\n"
                assert Function(edge, function.name).call().is_success


def test_a_client_whose_every_call_comes_to_the_other_edge_loses_none(fleet, sandbox):
    before = fleet.balancer.carried.copy()
    for _ in range(200):
        fleet.balancer.switch()
        assert sandbox.get_info().sandbox_id == sandbox.sandbox_id
    taken = fleet.balancer.carried - before
    assert len(taken) == 2 and min(taken.values()) >= 90


def test_a_drain_lets_a_function_finish_its_request_and_sends_the_next_elsewhere(fleet, function):
    old = fleet.runners[0]
    with ThreadPoolExecutor() as pool:
        with fleet.only(old):
            slow = pool.submit(function.call, "/slow?sleep=10&say=begun")
            wait_for(lambda: "begun" in function.log())
        try:
            fleet.cli("node", "drain", old.id)
            assert slow.result().is_success and function.call().is_success
            assert fleet.http.get(f"/nodes/{old.id}").json()["instances"] == 0
        finally:
            fleet.cli("node", "uncordon", old.id)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_stream_through_another_hosts_edge_outlives_the_runner_and_the_next_runner_can_cut_it(fleet, how):
    with ThreadPoolExecutor() as pool, Sandbox.create(timeout=900) as sandbox:
        runner, assert_whole = fleet.runner_of(sandbox.sandbox_id), streams.count(sandbox, pool)
        silent = pool.submit(sandbox.commands.run("sleep infinity", background=True, timeout=0).wait)
        runner.stop(how)
        is_running = pool.submit(sandbox.is_running)
        runner.start()
        assert is_running.result()
        fleet.wait_until_whole()
        assert_whole()
        sandbox.pause()
        assert "paused" in str(silent.exception(60))


def test_another_host_needs_tls_and_the_token(fleet):
    for member in (*fleet.managers, fleet.runners[0]):
        with pytest.raises(httpx.TransportError):
            headers = {"Authorization": f"Bearer {fleet.token}"}
            httpx.get(f"http://{member.address}/health", headers=headers, trust_env=False)
    stranger = Member("edge", fleet.runners[0].host, fleet.config.replace(fleet.token, "x" * 64))
    with contextlib.closing(stranger):
        stranger.start()
        wait_for(lambda: "listens on" in stranger.log)
        reply = httpx.get(f"http://{stranger.address}/sandboxes", headers=fleet.http.headers, trust_env=False)
        assert reply.status_code == 503
        assert "has another cluster_token" in stranger.log


def test_a_drain_moves_sandboxes_with_their_processes_ids_and_tokens(fleet):
    old, rng = fleet.runners[0], random.Random(1)
    with fleet.only(old):
        running, paused = Sandbox.create(timeout=900), Sandbox.create()
    with running, paused:
        witnesses = [Witness.plant(sandbox, rng) for sandbox in (running, paused)]
        paused.pause()
        # Each edge has the old route, and each of these the old token.
        handles = [through(edge, running) for edge in fleet.edges]
        for handle in handles:
            witnesses[0].check(handle)
        ends = running.get_info().end_at
        try:
            assert json.loads(fleet.cli("node", "drain", old.id).stdout)["status"] == "drained"
            assert fleet.ask(old, "/v1/report")["sandboxes"] == []
        finally:
            fleet.cli("node", "uncordon", old.id)
        assert [fleet.state(it.sandbox_id) for it in (running, paused)] == ["running", "paused"]
        assert running.get_info().end_at == ends
        for handle in handles:
            witnesses[0].check(handle)
        witnesses[1].check(paused.connect())
        assert old not in [fleet.runner_of(it.sandbox_id) for it in (running, paused)]


def test_a_runner_drains_itself_at_a_stop_and_pauses_what_has_nowhere_to_go(fleet):
    old, rng = fleet.runners[1], random.Random(3)

    def restart(seconds):
        assert old.stop() == 0
        said, left = old.log, [vmm for vmm in host.processes() if str(old.data_dir) in " ".join(vmm.args)]
        old.variables["HOTBED_RUNNER_DRAIN_ON_STOP_S"] = seconds
        old.start()
        wait_for(lambda: fleet.ask(old, "/v1/report") and fleet.statuses().get(old.address) == "ready")
        return said, left

    restart("3")
    with fleet.only(old):
        sandbox = Sandbox.create(timeout=900)
        witness = Witness.plant(sandbox, rng)
        said, left = restart("50")
        assert "what is left is paused here" in said and left == []
        wait_for(lambda: fleet.state(sandbox.sandbox_id) == "running")
        assert fleet.runner_of(sandbox.sandbox_id) is old
    with sandbox:
        said, left = restart("")
        assert "what is left" not in said and left == [] and fleet.runner_of(sandbox.sandbox_id) is not old
        witness.check(sandbox)


def test_a_fork_that_does_not_fit_spills_to_other_nodes(fleet):
    fleet.restart_runners(HOTBED_RUNNER_MAX_SANDBOXES="2")
    try:
        with Sandbox.create() as parent, contextlib.ExitStack() as stack:
            witness = Witness.plant(parent, random.Random(2))
            children = [stack.enter_context(child) for child in parent.fork(count=4, timeout=900)]
            assert {fleet.runner_of(it.sandbox_id) for it in (parent, *children)} == set(fleet.runners)
            for child in children:
                witness.check(child)
    finally:
        fleet.restart_runners(HOTBED_RUNNER_MAX_SANDBOXES="")


@pytest.mark.parametrize("down", ["pool managers", "postgres"])
def test_running_sandboxes_are_served_while_the_api_is_down(fleet, sandbox, down):
    # The second edge has never served it.
    handles = [through(edge, sandbox) for edge in fleet.edges]
    handles[0].commands.run("sleep 3; echo before >>log")
    with contextlib.ExitStack() as stack:
        if down == "postgres":
            stack.enter_context(fleet.postgres.crashed())
        else:
            for manager in fleet.managers:
                manager.stop(signal.SIGKILL)
                stack.callback(manager.start)
        wait_for(lambda: fleet.http.get("/v2/sandboxes").status_code == 503)
        # For longer than an edge trusts a route without asking.
        for handle in handles * 4:
            handle.commands.run("sleep 1; echo during >>log")
    fleet.wait_until_whole()
    assert sandbox.files.read("log").split() == ["before"] + ["during"] * 8


def test_a_lost_node_gives_up_what_is_committed_or_recovered_and_returns_with_the_rest(fleet):
    old, rng = fleet.runners[1], random.Random(3)
    with fleet.only(old):
        running, paused, waiting = (Sandbox.create(timeout=900) for _ in range(3))
    early, kept, untouched = (Witness.plant(sandbox, rng) for sandbox in (running, paused, waiting))
    commit(fleet, paused)
    fleet.cli("checkpoints", running.sandbox_id, "--every", "1h")
    wait_for(lambda: json.loads(fleet.cli("checkpoints", running.sandbox_id).stdout)["takenAt"])
    early.change(running, rng)

    with old.host.cut_off():
        kept = kept.change(paused.connect(timeout=900), rng)
        assert fleet.runner_of(paused.sandbox_id) is not old
        wait_for(lambda: fleet.statuses()[old.address] == "lost", 3 * LOST_AFTER_S)
        assert "has not reported" in fleet.stall(waiting.sandbox_id)
        assert fleet.http.post(f"/sandboxes/{waiting.sandbox_id}/pause", json={}).status_code == 503
        assert fleet.http.get("/health", headers={"Host": f"49983-{waiting.sandbox_id}.localhost"}).status_code == 503
        heir = Sandbox.connect(fleet.cli("recover", running.sandbox_id, "-q").stdout.decode().strip())
        assert heir.sandbox_id != running.sandbox_id
        early.check(heir)
        commit(fleet, paused)
        assert len(fleet.ask(old, "/v1/report")["sandboxes"]) == 3

    fleet.wait_until_whole()
    untouched.check(waiting)
    assert waiting.kill()
    wait_for(lambda: fleet.ask(old, "/v1/report")["sandboxes"] == [])
    assert fleet.state(running.sandbox_id) == "gone"
    # What the old node has removed was its own, so a third can still take the pause from the repository.
    with fleet.only(old):
        kept.check(paused.connect())
    assert fleet.runner_of(paused.sandbox_id) is old
    fleet.cli("checkpoints", running.sandbox_id, "--off")
    assert heir.kill() and paused.kill()


@pytest.mark.parametrize(
    ("verb", "before", "after", "words"),
    [
        ("up", "", "", "this host is one of a cluster"),
        ("edge", "cluster_token =", "# cluster_token =", "give every host the same one"),
        ("pool-manager", 'cluster_token = "', 'cluster_token = "short" # ', "at least 32 characters"),
        ("pool-manager", "sesame@", "wrong@", "password authentication failed"),
        ("runner", "[repository]", '[runner]\nlisten = "0.0.0.0:1"\n[repository]', "other hosts reach this one"),
    ],
)
def test_a_host_that_is_set_up_wrongly_says_how(fleet, new_node, verb, before, after, words):
    output = new_node(fleet.config.replace(before, after), start=False).spawn(verb).failure()
    assert words in output and "wrong@" not in output


def test_a_node_goes_on_with_its_sandboxes_once_its_catalog_is_in_postgres(fleet, new_node):
    node = new_node()
    sandbox = Sandbox.create(timeout=900, **node.sdk)
    witness = Witness.plant(sandbox, random.Random(4))
    fleet.postgres.ask("CREATE DATABASE moved")
    node.variables["HOTBED_POOL_MANAGER_DATABASE_URL"] = fleet.postgres.url_of("moved")
    assert "is in use" in node.spawn("move-catalog").failure()
    node.stop()
    move = node.spawn("move-catalog")
    assert move.process.wait(60) == 0 and "Moved" in move.log
    node.start()
    witness.check(sandbox.connect())
