"""A node's own life: what it chooses, keeps, gives back and survives."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxNotFoundException, TimeoutException

from harness import IN_LAB, ROOT, SLOWDOWN, host, wait_for
from harness.host import Footprint

ROUNDS = 5 if IN_LAB else 200


def one_round(node, number=0):
    with Sandbox.create(**node.sdk) as sandbox:
        assert sandbox.commands.run(f"echo {number} > file; echo $(< file)").stdout == f"{number}\n"


def idle(node):
    """Empties the pool, so that any VM that is left is a leak."""
    node.fill_pool(0)
    wait_for(lambda: not host.vmms(node.pid))


def is_gone(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 404


@pytest.mark.core
def test_the_node_picks_the_vmm_and_disks_that_suit_the_host_and_says_why(node):
    vmm = node.variables.get("HOTBED_RUNNER_VMM") or ("firecracker" if host.has_usable_kvm() else "qemu")
    disks = "ublk" if Path("/dev/ublk-control").exists() else "fuse"
    if IN_LAB:
        assert (vmm, disks) == ("firecracker", "ublk")
    assert re.fullmatch(rf"{vmm} \d+\.\d+\.\d+ \(.+\)", node.announced("vmm"))
    assert re.fullmatch(rf"{disks} \(.+\)", node.announced("disks"))

    node.fill_pool(None)
    process = host.vmms(node.pid)[0]
    assert process.name.startswith(vmm)
    assert any(path.is_block_device() for path in Path(f"/proc/{process.pid}/fd").iterdir()) == (disks == "ublk")
    if vmm == "firecracker":
        assert not Path(f"/proc/{process.pid}/root/etc").exists(), "it is not in a jail"
        assert "\nUid:\t0\t" not in Path(f"/proc/{process.pid}/status").read_text()


@pytest.mark.core
@pytest.mark.timeout(1200 * SLOWDOWN)
def test_rounds_of_create_command_and_kill_leave_nothing_behind_and_nor_does_stopping(quiet_host, new_node):
    node = new_node()
    # The first rounds open the connections that the roles keep to each other.
    for _ in range(2):
        one_round(node)
    idle(node)
    before = Footprint.take(node.data_dir)

    node.fill_pool(None)
    for number in range(ROUNDS):
        one_round(node, number)
    idle(node)
    before.wait_until_restored(node.data_dir)
    assert node.http.get("/v2/sandboxes").json() == []

    node.fill_pool(None)
    Sandbox.create(**node.sdk).commands.run("sleep 1000", background=True).disconnect()
    assert Footprint.take() != quiet_host
    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things


@pytest.mark.core
def test_the_next_start_frees_what_a_killed_node_left_and_reuses_what_it_built(quiet_host, new_node):
    node = new_node()
    idle(node)
    key, files = node.api_key, host.files(node.data_dir).keys()
    assets = Path(node.variables["HOTBED_GUEST_ASSETS_DIR"], "current/vmlinux")
    built = assets.stat().st_mtime_ns
    node.fill_pool(None)
    orphan = Sandbox.create(**node.sdk)
    boot_log = orphan.commands.run("dmesg | sed -n 1,200p", user="root").stdout
    left = host.vmms(node.pid)

    node.stop(signal.SIGKILL)
    node.start()
    wait_for(lambda: is_gone(node, orphan))
    wait_for(lambda: not {vmm.pid for vmm in left} & {process.pid for process in host.processes()})
    assert (node.api_key, assets.stat().st_mtime_ns) == (key, built)
    with Sandbox.create(**node.sdk) as sandbox:
        assert sandbox.commands.run("dmesg | sed -n 1,200p", user="root").stdout == boot_log, "the guest booted anew"
    idle(node)
    wait_for(lambda: host.files(node.data_dir).keys() <= files)

    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things


@pytest.mark.core
def test_when_the_store_dies_its_sandboxes_are_lost_and_the_node_recovers(quiet_host, new_node):
    node = new_node()
    sandbox = Sandbox.create(**node.sdk)
    writer = "while :; do dd if=/dev/zero of=big bs=64k count=4 oflag=direct status=none; done"
    command = sandbox.commands.run(writer, background=True, timeout=0)
    wait_for(lambda: sandbox.files.exists("big"))
    store = host.store(node.pid)

    os.kill(store.pid, signal.SIGKILL)
    with pytest.raises(TimeoutException):
        command.wait()
    wait_for(lambda: is_gone(node, sandbox))
    assert re.search(rf"(?=.*{sandbox.sandbox_id}).*(?i:lost)", node.log)

    wait_for(lambda: host.store(node.pid) not in (None, store) and node.http.get("/health").is_success)
    node.fill_pool(None)
    one_round(node)
    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things


@pytest.mark.core
@pytest.mark.parametrize("key", ["o", "b", "c"], ids=["power-off", "reboot", "panic"])
def test_a_guest_that_stops_itself_is_gone(node, sandbox, key):
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"echo {key} > /proc/sysrq-trigger; sleep 1000", user="root", timeout=30 * SLOWDOWN)
    wait_for(lambda: is_gone(node, sandbox), 30)
    assert sandbox.is_running() is False


def test_two_nodes_share_a_host_and_a_restart_keeps_the_key(node, sandbox, new_node):
    other = new_node()
    key = other.api_key
    assert key != node.api_key
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, **other.sdk)
    stopped = Sandbox.create(**other.sdk)

    assert other.stop() == 0
    other.start()
    assert other.api_key == key
    assert is_gone(other, stopped)
    one_round(other)
    assert sandbox.commands.run("cat /etc/debian_version").stdout


def test_the_three_roles_serve_the_example_as_separate_processes(quiet_host, new_node):
    edge, manager, runner = (f"127.0.0.1:{port}" for port in host.free_ports(3))
    node = new_node(f'[edge]\npool_manager = "{manager}"\n[runner]\npool_manager = "{manager}"\n', start=False)
    roles = [
        node.spawn("runner", "--listen", runner),
        node.spawn("edge", "--listen", edge),
        node.spawn("pool-manager", "--listen", manager),
    ]
    node.attach(f"http://{edge}", *roles)

    done = node.run(sys.executable, ROOT / "examples/hello.py")
    assert done.stdout.endswith(b"\n42\n\n"), done.stderr.decode()
    assert [role.stop() for role in roles] == [0, 0, 0]
    quiet_host.wait_until_restored()
