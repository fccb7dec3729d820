"""A node's own life: what it chooses, keeps, gives back and survives."""

import re
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxNotFoundException, TimeoutException

from harness import IN_LAB, SLOWDOWN, TARGET, host, wait_for
from harness.host import Footprint

ROUNDS = 5 if IN_LAB else 200


def one_round(node, number=0):
    with Sandbox.create(**node.sdk) as sandbox:
        assert sandbox.commands.run(f"echo {number} > file; echo $(< file)").stdout == f"{number}\n"


def idle(node):
    """Empties the pool, so that any VM that is left is a leak."""
    node.fill_pool(0)
    wait_for(lambda: not host.vmms(node.pid))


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
def test_a_store_that_has_taken_over_serves_new_sandboxes_and_leaves_nothing_behind(quiet_host, new_node):
    node = new_node()
    sandbox = Sandbox.create(**node.sdk)
    writer = "while :; do dd if=/dev/zero of=big bs=64k count=4 oflag=direct status=none; done"
    sandbox.commands.run(writer, background=True, timeout=0).disconnect()
    wait_for(lambda: sandbox.files.exists("big"))

    host.kill_store(node.data_dir)
    assert sandbox.kill()
    node.fill_pool(None)
    one_round(node)
    assert node.stop() == 0
    assert Footprint.take().things == quiet_host.things


@pytest.mark.core
@pytest.mark.parametrize("key", ["o", "b", "c"], ids=["power-off", "reboot", "panic"])
def test_a_guest_that_stops_itself_is_gone(node, sandbox, key):
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"echo {key} > /proc/sysrq-trigger; sleep 1000", user="root", timeout=30 * SLOWDOWN)
    wait_for(lambda: node.state(sandbox.sandbox_id) == "gone", 30)
    assert sandbox.is_running() is False


def test_a_boot_that_fails_shows_the_guests_console(new_node):
    """Debian's kernel, given as one's own, gets no modules, and so finds no disk."""
    node = new_node(f'[guest]\nkernel = "{TARGET}/guest/current/vmlinux"', start=False)
    up = node.spawn("up", "--listen", "127.0.0.1:0")
    wait_for(lambda: not up.running, 240)
    assert "envd: cannot find /dev/vda" in up.log.partition("its console ends with:")[2]


def test_two_nodes_share_a_host(node, sandbox, new_node):
    other = new_node()
    assert other.api_key != node.api_key
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, **other.sdk)
    one_round(other)
    assert other.stop() == 0
    assert sandbox.commands.run("cat /etc/debian_version").stdout
