"""Sandboxes outlive the processes that manage them."""

import random
import signal
import sys
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import ROOT, Witness, host, wait_for
from harness.host import Footprint


def vmm_pids():
    return {vmm.pid for vmm in host.vmms()}


def create(node, **options):
    return Sandbox.create(timeout=3600, **node.sdk, **options)


def pause(node, sandbox, level="committed"):
    node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": level}).raise_for_status()


@pytest.mark.core
def test_a_running_sandbox_is_adopted_after_each_role_is_killed(quiet_host, cluster):
    assert cluster.run(sys.executable, ROOT / "examples/hello.py").stdout.endswith(b"\n42\n\n")
    cluster.fill_pool(0)
    wait_for(lambda: not vmm_pids())
    rng, sandbox = random.Random(1), create(cluster)
    witness, pids = Witness.plant(sandbox, rng), vmm_pids()

    for role, how in [
        ("runner", signal.SIGKILL),
        ("pool-manager", signal.SIGKILL),
        ("edge", signal.SIGKILL),
        ("runner", signal.SIGTERM),
    ]:
        cluster.restart(role, how)
        assert cluster.state(sandbox.sandbox_id) == "running"
        witness.check(sandbox)
        assert vmm_pids() == pids
        witness = witness.change(sandbox, rng)

    # A capture must hold what was written under every one of those runners.
    pause(cluster, sandbox)
    wait_for(lambda: not vmm_pids())
    cluster.restart("runner")
    assert cluster.state(sandbox.sandbox_id) == "paused"
    witness.check(sandbox.connect())

    # The runner keeps the deadline, alone and across its own restart.
    sandbox.set_timeout(5)
    cluster.roles["pool-manager"].stop(signal.SIGKILL)
    cluster.roles["runner"].stop(signal.SIGKILL)
    cluster.roles["runner"] = cluster.spawn("runner", "--listen", cluster.addresses["runner"])
    wait_for(lambda: not vmm_pids())
    cluster.start()
    wait_for(lambda: cluster.state(sandbox.sandbox_id) == "paused")
    witness.check(sandbox.connect())

    assert sandbox.kill()
    cluster.close()
    assert Footprint.take().things == quiet_host.things


@pytest.mark.core
def test_a_clean_stop_pauses_and_the_next_start_resumes_only_those(quiet_host, new_node):
    node, rng = new_node("[pool_manager]\npool_size = 0\n"), random.Random(2)
    key, files = node.api_key, host.files(node.data_dir).keys()
    assets = Path(node.variables["HOTBED_GUEST_ASSETS_DIR"], "current/vmlinux")
    built = assets.stat().st_mtime_ns
    running, paused = create(node), create(node)
    witnesses = {sandbox: Witness.plant(sandbox, rng) for sandbox in (running, paused)}
    boot_log = running.commands.run("dmesg | sed -n 1,200p", user="root").stdout
    # This pause is still lingering in memory when the node stops.
    pause(node, paused, "resident")

    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things
    node.start()
    assert (node.state(running.sandbox_id), node.state(paused.sandbox_id)) == ("running", "paused")
    assert len(vmm_pids()) == 1
    witnesses[running].check(running)
    witnesses[paused].check(paused.connect())

    assert (node.api_key, assets.stat().st_mtime_ns) == (key, built)
    with create(node) as fresh:
        assert fresh.commands.run("dmesg | sed -n 1,200p", user="root").stdout == boot_log, "the guest booted anew"

    assert running.kill() and paused.kill()
    host.wait_for_no_new_files(node.data_dir, files)


def test_after_a_killed_node_the_next_start_adopts_sandboxes_and_frees_the_rest(quiet_host, new_node):
    node, rng = new_node(), random.Random(3)
    node.fill_pool(0)
    wait_for(lambda: not vmm_pids())
    files = host.files(node.data_dir).keys()
    running, lingering = create(node), create(node)
    witnesses = {sandbox: Witness.plant(sandbox, rng) for sandbox in (running, lingering)}
    in_use = vmm_pids()
    node.fill_pool(2)
    warm = vmm_pids() - in_use
    pause(node, lingering, "resident")

    node.stop(signal.SIGKILL)
    node.start()
    wait_for(lambda: not warm & vmm_pids())
    assert len(warm) == 2 and in_use & vmm_pids()
    witnesses[running].check(running)
    assert node.state(lingering.sandbox_id) == "paused"
    witnesses[lingering].check(lingering.connect())

    assert running.kill() and lingering.kill()
    node.fill_pool(0)
    wait_for(lambda: not vmm_pids())
    host.wait_for_no_new_files(node.data_dir, files)
    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things
