"""Guests go on undisturbed while the store or the runner is replaced."""

import contextlib
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import HOTBED, SLOWDOWN, Cluster, Witness, host, streams, wait_for

# Writes past the guest's cache and reads back, until it is told to stop. Any I/O error ends it.
CHURN = """
set -e -o pipefail
until test -e /dev/shm/stop; do
    head -c 1M /dev/urandom >/dev/shm/block
    at=$((RANDOM % 64))
    dd if=/dev/shm/block of=churn bs=64k seek=$((at * 16)) oflag=direct conv=notrunc status=none
    dd if=churn bs=64k skip=$((at * 16)) count=16 iflag=direct status=none | cmp - /dev/shm/block
    echo >>/dev/shm/rounds
done
"""


@pytest.fixture(scope="module")
def roles():
    with contextlib.closing(Cluster({"HOTBED_POOL_MANAGER_POOL_SIZE": "0"})) as cluster:
        cluster.start()
        yield cluster


@contextlib.contextmanager
def churning(sandbox):
    """Yields what waits until the guest has written and read some more."""
    sandbox.files.write("/dev/shm/rounds", "")
    churn = sandbox.commands.run(CHURN, background=True, timeout=0)

    def advance():
        enough = len(sandbox.files.read("/dev/shm/rounds")) + 2
        wait_for(lambda: len(sandbox.files.read("/dev/shm/rounds")) >= enough)

    advance()
    yield advance
    advance()
    sandbox.files.write("/dev/shm/stop", "")
    churn.wait()
    assert "I/O error" not in sandbox.commands.run("dmesg", user="root", timeout=60 * SLOWDOWN).stdout


def commit_and_check(node, sandbox, witness):
    """A capture must hold what was written under every store."""
    node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()
    witness.check(sandbox.connect())


@pytest.mark.core
@pytest.mark.smoke
def test_a_guest_that_is_writing_only_waits_when_the_store_is_killed(node, sandbox):
    rng = random.Random(1)
    witness = Witness.plant(sandbox, rng)
    with churning(sandbox) as advance:
        for _ in range(2):
            host.kill_store(node.data_dir)
            advance()
            witness = witness.change(sandbox, rng)
    commit_and_check(node, sandbox, witness)


@pytest.mark.core
def test_a_guest_outlives_the_death_of_both_runner_and_store_and_an_upgrade_of_both(roles):
    with Sandbox.create(timeout=3600, **roles.sdk) as sandbox:
        witness = Witness.plant(sandbox, random.Random(2))
        with churning(sandbox) as advance:
            roles.roles["runner"].stop(signal.SIGKILL)
            with ThreadPoolExecutor() as pool:
                replaced = pool.submit(host.kill_store, roles.data_dir)
                wait_for(lambda: not host.store(roles.data_dir))
                roles.start()
                replaced.result()
            advance()

            # A package manager replaces the file, too.
            old = host.store(roles.data_dir)
            shutil.move(shutil.copy(HOTBED, HOTBED.with_name("next")), HOTBED)
            roles.restart("runner", signal.SIGTERM)
            assert host.store(roles.data_dir).pid != old.pid
        commit_and_check(roles, sandbox, witness)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_requests_wait_for_a_restarting_runner_and_a_stream_loses_no_line(roles, how):
    with Sandbox.create(timeout=3600, **roles.sdk) as sandbox, ThreadPoolExecutor(5) as pool:
        assert_whole = streams.count(sandbox, pool)
        roles.roles["runner"].stop(how)
        calls = [
            pool.submit(sandbox.is_running),
            pool.submit(lambda: sandbox.commands.run("echo hi").stdout == "hi\n"),
            pool.submit(lambda: sandbox.set_timeout(3000) is None),
            pool.submit(lambda: Sandbox.create(**roles.sdk).kill()),
        ]
        roles.start()
        assert [call.result() for call in calls] == [True] * 4
        assert_whole()

        # The next runner can still cut a stream that the last one opened.
        stream = pool.submit(sandbox.commands.run("sleep infinity", background=True, timeout=0).wait)
        roles.restart("runner", how)
        sandbox.pause()
        assert "paused" in str(stream.exception(60))


def test_a_pause_that_fails_halfway_leaves_its_guest_running(new_node):
    node = new_node("[pool_manager]\npool_size = 0\n[runner]\nfreeze_timeout_ms = 1000\n")
    # It bounds the wait for a VMM too, and is too short for the first boot.
    assert node.stop() == 0
    node.variables["HOTBED_RUNNER_BOOT_TIMEOUT_S"] = "15"
    node.start()
    sandbox = Sandbox.create(timeout=3600, **node.sdk)
    witness, (vmm,) = Witness.plant(sandbox, random.Random(4)), host.vmms(node.pid)
    # Once it goes on, it finds the orders to freeze and to stop.
    with host.suspended(vmm.pid):
        refusal = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={}, timeout=200)
    assert refusal.is_server_error and node.state(sandbox.sandbox_id) == "running"
    witness.check(sandbox)


def test_a_vmm_that_hangs_holds_up_no_other_sandbox_and_is_not_given_up(roles):
    rng, before = random.Random(3), {vmm.pid for vmm in host.vmms()}
    with Sandbox.create(timeout=3600, **roles.sdk) as hung:
        witness = Witness.plant(hung, rng)
        (vmm,) = (vmm for vmm in host.vmms(roles.pid) if vmm.pid not in before)
        with Sandbox.create(timeout=3600, **roles.sdk) as other, host.suspended(vmm.pid):
            roles.restart("runner")
            Witness.plant(other, rng).check(other)
            assert "VMM" in wait_for(lambda: roles.stall(hung.sandbox_id))
        wait_for(lambda: not roles.stall(hung.sandbox_id))
        witness.check(hung)
