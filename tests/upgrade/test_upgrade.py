"""Real guests of an earlier release, under this one. E2E_RELEASED names that release's binary."""

import contextlib
import os
import random
import signal
from pathlib import Path

import pytest
from e2b import Sandbox, Template

from harness import SLOWDOWN, Cluster, Witness, builds, functions, host, wait_for
from harness import node as node_module

NO_POOL = {"HOTBED_POOL_MANAGER_POOL_SIZE": "0"}


@contextlib.contextmanager
def released():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node_module, "HOTBED", Path(os.environ["E2E_RELEASED"]))
        yield


def commit(node, sandbox):
    node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()


@pytest.mark.timeout(600 * SLOWDOWN)
def test_pauses_snapshots_templates_and_functions_run(new_node):
    rng = random.Random(1)
    with released():
        node = new_node(env=NO_POOL)
        running, paused, booted, expired = (Sandbox.create(timeout=3600, **node.sdk) for _ in range(4))
        witnesses = {sandbox: Witness.plant(sandbox, rng) for sandbox in (running, paused, expired)}
        snapshot = running.create_snapshot().snapshot_id
        booted.files.write("note", "never synced")
        commit(node, paused)
        commit(node, booted)
        expired.set_timeout(0)
        wait_for(lambda: node.http.get(f"/sandboxes/{expired.sandbox_id}").json()["expiresAt"])
        builds.build(node, Template().from_template("base").run_cmd("echo built >/home/user/step"), "app")
        function = functions.Function(node, "fun")
        function.deploy(functions.server(), *functions.SERVE, *functions.secret())
        assert node.stop() == 0

    node.start()
    assert node.state(running.sandbox_id) == "running"
    assert node.http.get(f"/sandboxes/{expired.sandbox_id}").json()["expiresAt"] is None
    for sandbox, witness in witnesses.items():
        witness.check(sandbox.connect())
        commit(node, sandbox)
        witness.check(sandbox.connect())
    witnesses[running].check(Sandbox.create(snapshot, **node.sdk))
    node.http.post(f"/sandboxes/{booted.sandbox_id}/connect", json={"memory": False}).raise_for_status()
    assert booted.files.read("note") == "never synced"
    assert builds.create(node, "app").files.read("step") == "built\n"
    assert function.call().is_success


def test_guests_that_run_on_its_store_come_to_the_new_one():
    with contextlib.closing(Cluster(NO_POOL)) as cluster:
        with released():
            cluster.start()
            sandbox = Sandbox.create(timeout=3600, **cluster.sdk)
            witness, old = Witness.plant(sandbox, random.Random(2)), host.store(cluster.data_dir)
        for role in ("pool-manager", "runner", "edge"):
            cluster.restart(role, signal.SIGTERM)
        wait_for(lambda: cluster.state(sandbox.sandbox_id) == "running")
        witness.check(sandbox)
        assert host.store(cluster.data_dir).pid != old.pid
        host.kill_store(cluster.data_dir)
        witness.check(sandbox)
