"""Checks of a Firecracker that is newer than the tests' own, and that LAB_FIRECRACKER names."""

import os
import random
import time

import pytest
from e2b import Sandbox, Template, TimeoutException

from harness import TARGET, Witness, builds, host

FAMILIES = int(os.environ.get("E2E_FAMILIES", 500))


def test_a_pause_and_a_snapshot_stay_with_their_release_and_a_template_follows_the_upgrade(new_node):
    node = new_node("[pool_manager]\npool_size = 0\n", start=False)
    newer = node.variables["HOTBED_RUNNER_FIRECRACKER"]
    node.variables["HOTBED_RUNNER_FIRECRACKER"] = str(TARGET / "firecracker/firecracker")
    node.start()
    before, sandbox = node.announced("vmm"), Sandbox.create(timeout=36000, **node.sdk)
    witness, snapshot = Witness.plant(sandbox, random.Random(1)), sandbox.create_snapshot().snapshot_id
    builds.build(node, Template().from_template("base").set_start_cmd("exec sleep 12345", "true"), "app")
    assert node.stop() == 0

    node.variables["HOTBED_RUNNER_FIRECRACKER"] = newer
    node.start()
    assert node.announced("vmm") != before
    witness.check(sandbox.connect())
    witness.check(sandbox.fork()[0])
    witness.check(Sandbox.create(snapshot, **node.sdk))
    node.http.post("/v2/sandboxes", json={"templateID": "app"}, timeout=3000).raise_for_status()
    assert "capturing it again" in node.log


def print_state(sandbox):
    """Shows whether the VMMs, the guest's kernel and its processes are still at work."""
    for vmm in host.vmms():
        os.system(f"grep . /proc/{vmm.pid}/task/*/stack")
    for name in ("uptime", "interrupts", "uptime", "interrupts", "diskstats"):
        print(sandbox.files.read(f"/proc/{name}", user="root"))
    for pid in (entry.name for entry in sandbox.files.list("/proc", user="root") if entry.name.isdigit()):
        print(*(sandbox.files.read(f"/proc/{pid}/{name}", user="root")[:400] for name in ("stat", "stack")))


@pytest.mark.timeout(0)
def test_no_command_hangs_in_a_forked_family(node):
    rng = random.Random(1)
    for number in range(FAMILIES):
        parent = Sandbox.create(timeout=3600)
        inherited = Witness.plant(parent, rng)
        # A guest reports its free pages 2 s after it has freed them.
        time.sleep(rng.uniform(0, 3))
        family = [parent, *parent.fork(count=2, timeout=3600)]
        for member in family:
            try:
                inherited.check(member)
                changed = inherited.change(member, rng)
                changed.check(member)
                changed.check(member)
            except TimeoutException:
                print_state(member)
                raise
        assert all(member.kill() for member in family)
        print("family", number + 1, flush=True)
