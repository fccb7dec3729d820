"""The warm pool, and what sets one clone of a snapshot apart from the next."""

import contextlib
import os
import time

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, host, wait_for


@pytest.fixture
def create(node):
    """Creates a sandbox, and returns it with the reply. Afterwards the pool has its usual size again."""
    with contextlib.ExitStack() as stack:
        stack.callback(node.fill_pool, None)

        def create():
            reply = node.http.post("/v2/sandboxes", json={"templateID": "base", "timeout": 300 * SLOWDOWN})
            assert reply.status_code == 201, reply.text
            return stack.enter_context(Sandbox.connect(reply.json()["sandboxID"])), reply

        yield create


def test_a_create_claims_a_waiting_vm_and_the_pool_refills(node, create):
    node.fill_pool(0)
    node.fill_pool(1)
    waiting = {vmm.pid for vmm in host.vmms(node.pid)}

    sandbox, reply = create()
    assert reply.headers["Hotbed-Pool"] == "hit"
    wait_for(lambda: {vmm.pid for vmm in host.vmms(node.pid)} - waiting)
    wait_for(lambda: node.http.get("/templates/base/pool").json() == {"size": 1, "warm": 1})

    running = {vmm.pid for vmm in host.vmms(node.pid)}
    sandbox.kill()
    ended = wait_for(lambda: running - {vmm.pid for vmm in host.vmms(node.pid)})
    assert ended <= waiting, "the sandbox ran in a VMM that was started after the request"


@pytest.mark.core
def test_a_miss_restores_the_snapshot_and_does_not_boot(node, create):
    node.fill_pool(0)
    (first, first_reply), (second, second_reply) = create(), create()
    assert [first_reply.headers["Hotbed-Pool"], second_reply.headers["Hotbed-Pool"]] == ["miss", "miss"]

    # Two boots never log the same microseconds.
    boot_logs = [sandbox.commands.run("dmesg | sed -n 1,200p", user="root").stdout for sandbox in (first, second)]
    assert "Linux version" in boot_logs[0]
    assert boot_logs[0] == boot_logs[1]


@pytest.mark.core
def test_the_clock_is_right_after_a_wait_in_the_pool(node, create):
    node.fill_pool(1)
    time.sleep(5)
    sandbox, reply = create()
    assert reply.headers["Hotbed-Pool"] == "hit"

    before = time.time()
    guest = float(sandbox.commands.run("echo $EPOCHREALTIME").stdout)
    assert before - 2 < guest < time.time() + 2


@pytest.mark.core
def test_clones_share_no_namespace_random_state_file_or_token(node, create):
    (first, first_reply), (second, second_reply) = create(), create()

    namespaces = [vmm.namespace("net") for vmm in wait_for(lambda: settled_vmms(node))]
    assert len(set(namespaces)) == len(namespaces) >= 2
    assert os.readlink("/proc/self/ns/net") not in namespaces

    script = "head -c 16 /dev/urandom | base64; echo $HOSTNAME | tee /var/tmp/owner; sync"
    outputs = [sandbox.commands.run(script).stdout.split() for sandbox in (first, second)]
    assert outputs[0][0] != outputs[1][0]
    assert [output[1] for output in outputs] == [first.sandbox_id, second.sandbox_id]
    # Direct I/O goes past the guest's cache to the disk itself.
    assert first.commands.run("dd if=/var/tmp/owner iflag=direct bs=4k").stdout.strip() == first.sandbox_id

    def status(reply):
        headers = {"E2b-Sandbox-Id": first.sandbox_id, "E2b-Sandbox-Port": "49983"}
        headers["X-Access-Token"] = reply.json()["envdAccessToken"]
        return node.http.get("/files", params={"path": "/var/tmp/owner"}, headers=headers).status_code

    assert (status(first_reply), status(second_reply)) == (200, 401)


def settled_vmms(node):
    pool = node.http.get("/templates/base/pool").json()
    return pool["warm"] == pool["size"] and host.vmms(node.pid)


def test_creating_a_sandbox_copies_no_image(node, create):
    node.fill_pool(0)
    before = sum(host.files(node.data_dir).values())
    sandboxes = [create()[0] for _ in range(3)]
    image = int(sandboxes[0].commands.run("df -B1 --output=used / | tail -n 1").stdout)
    assert sum(host.files(node.data_dir).values()) - before < image / 20
