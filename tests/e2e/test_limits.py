"""The limits on a VM, pushed from inside and changed from outside. The guests are small, to fill up fast."""

import contextlib
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox

from harness import SLOWDOWN, Node, Witness, host, wait_for
from harness.confine import Vmm, counters

RAM_MIB = 384
CONFIG = f"[guest]\nmemory_mib = {RAM_MIB}\n[pool_manager]\npool_size = 0\n[runner]\nmax_sandboxes = 2\n"
PATIENCE = 240 * SLOWDOWN


@pytest.fixture(scope="module")
def small():
    with contextlib.closing(Node(CONFIG)) as node:
        node.start()
        yield node


@pytest.fixture
def pair(small):
    """Two sandboxes, which fill the node."""
    with create(small) as first, create(small) as second:
        yield first, second


@pytest.fixture
def restart(small):
    """Starts the node again with more variables. Afterwards it has its usual settings."""
    usual = small.variables

    def again(how, **variables):
        small.stop(how)
        small.variables = usual | {f"HOTBED_{name.upper()}": str(value) for name, value in variables.items()}
        small.start()

    yield again
    if small.variables != usual:
        again(signal.SIGTERM)


def create(node):
    return Sandbox.create(timeout=3600, **node.sdk)


def run(sandbox, script, **options):
    return sandbox.commands.run(script, timeout=PATIENCE, **options)


def test_a_warm_vm_gets_its_whole_share_of_the_cpu_before_it_is_claimed(small):
    small.fill_pool(1)
    (warm,) = wait_for(lambda: len(found := list(small.data_dir.glob("run/vms/*"))) == 1 and found)
    assert Vmm(0, warm.name).cpu_weight == 200
    small.fill_pool(None)


FILL = """
import mmap, os

# Commands cannot have the last of the guest's memory, but root can lift that limit.
print("max", file=open("/sys/fs/cgroup/users/memory.max", "w"), flush=True)
print(3, file=open("/proc/sys/vm/drop_caches", "w"), flush=True)
kib = lambda name: int(open("/proc/meminfo").read().split(name + ":")[1].split()[0])
# Each page differs from every other, so that a misplaced one shows.
memory, noise, pages = mmap.mmap(-1, kib("MemTotal") << 10, mmap.MAP_PRIVATE), os.urandom(4088), 0
# The figure leaves out the free pages that each CPU holds, so it is read again and again.
while pages % 256 or kib("MemAvailable") > 4096:
    memory.write(pages.to_bytes(8) + noise)
    pages += 1
while True:
    print(all(memory[page << 12 : (page + 1) << 12] == page.to_bytes(8) + noise for page in range(pages)), flush=True)
    input()
"""


@pytest.mark.timeout(600 * SLOWDOWN)
@pytest.mark.parametrize("full_of", ["sandboxes", "memory"])
def test_a_guest_with_nine_tenths_of_its_ram_dirty_is_forked_and_paused_on_a_full_node(small, restart, full_of):
    with create(small) as source, contextlib.ExitStack() as others:
        vmm = Vmm.of(small, source)
        limit = vmm.memory_limit_mib
        source.files.write("/fill.py", FILL)
        holder = source.commands.run("exec python3 -S /fill.py", user="root", background=True, stdin=True, timeout=0)
        assert next(iter(holder))[0].startswith("True")
        holder.disconnect()

        def check(sandbox):
            again = sandbox.commands.connect(holder.pid, timeout=PATIENCE)
            again.send_stdin("\n")
            assert next(text for text, _, _ in again if text.strip()).startswith("True")
            again.disconnect()
            assert Vmm.of(small, sandbox).oom_kills == 0

        # The rest is the kernel's own code and tables, which the guest cannot write again.
        usable_mib = source.get_metrics()[-1].mem_total >> 20
        assert vmm.dirty_guest_mib >= usable_mib * 0.9
        if full_of == "memory":
            # There is room for a child, and none to stage the capture.
            room = 240 if small.vmm == "qemu" else 165
            budget = {"memory_budget_mib": vmm.anonymous_mib + room, "memory_headroom_mib": 256}
            restart(signal.SIGKILL, runner_max_sandboxes=100, **budget)
        child = others.enter_context(source.fork(count=1, timeout=3600)[0])
        for _ in range(50):
            if not (reply := small.http.post("/sandboxes", json={"templateID": "base"})).is_success:
                break
            others.callback(Sandbox.kill, reply.json()["sandboxID"], **small.sdk)
        assert reply.status_code == 429 and ("budget_mib" if full_of == "memory" else "max_sandboxes") in reply.text

        wait_for(lambda: vmm.memory_limit_mib == limit)
        assert vmm.oom_kills == 0
        small.http.post(f"/sandboxes/{source.sandbox_id}/pause", json={"durability": "local"}).raise_for_status()
        check(child)
        check(source.connect())
    assert "lack of memory" not in small.log


BOMB = "bomb() { (( $1 )) && { bomb $(($1 - 1)) & bomb $(($1 - 1)) & }; read -t 600 <> <(:); }; bomb 12 2>/dev/null"
HOG = "import mmap; held = [mmap.mmap(-1, 1 << 24, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) for _ in range(64)]"
# Blocks that are only allocated fill the guest's filesystem as well as written ones do, and much faster.
FILL_DISK = (
    "fallocate -l $(($(df -B1 --output=avail / | tail -n 1) - (8 << 20))) /most && "
    "dd if=/dev/zero of=/rest bs=1M count=4096 conv=fsync"
)


@pytest.mark.timeout(600 * SLOWDOWN)
def test_a_memory_hog_a_full_disk_and_a_fork_bomb_leave_the_neighbour_and_the_node_working(small, pair):
    (hostile, neighbour), rng = pair, random.Random(1)
    witness, vmm = Witness.plant(neighbour, rng), Vmm.of(small, hostile)

    def events(controller):
        return counters(hostile.files.read(f"/sys/fs/cgroup/users/{controller}.events"))

    def all_is_well():
        nonlocal witness
        witness = witness.change(neighbour, rng)
        witness.check(neighbour)
        assert small.http.get("/health").is_success
        assert hostile.is_running() and hostile.get_metrics() and vmm.oom_kills == 0

    with pytest.raises(CommandExitException):
        run(hostile, f"exec python3 -c '{HOG}'")
    assert events("memory")["oom_kill"] == 1
    all_is_well()

    with pytest.raises(CommandExitException, match="No space left"):
        run(hostile, FILL_DISK, user="root")
    all_is_well()

    at_the_limit = events("memory")["max"]
    # Any other user's bomb would end at that user's own process limit, short of the cgroup's limits.
    hostile.commands.run(BOMB, user="root", background=True, timeout=0).disconnect()
    wait_for(lambda: int(hostile.files.read("/sys/fs/cgroup/users/pids.current")) > 100, 240)
    wait_for(lambda: events("pids")["max"] or events("memory")["max"] > at_the_limit, 240)
    all_is_well()

    assert hostile.kill()
    wait_for(lambda: not vmm.groups() and not Path(f"/proc/{vmm.pid}").exists())
    with create(small) as fresh:
        assert run(fresh, "echo fresh").stdout == "fresh\n"


def test_after_a_killed_node_vms_keep_their_cgroups_under_the_new_limits_and_the_rest_are_removed(small, pair, restart):
    kept, ended = (Vmm.of(small, sandbox) for sandbox in pair)
    groups, limit = kept.groups(), kept.memory_limit_mib
    small.stop(signal.SIGKILL)
    os.kill(ended.pid, signal.SIGKILL)
    wait_for(lambda: not Path(f"/proc/{ended.pid}").exists())
    assert ended.groups()

    restart(signal.SIGKILL, limits_vcpu_percent=80, limits_vmm_memory_mib=100)
    assert Vmm.of(small, pair[0]) == kept and kept.groups() == groups and not ended.groups()
    assert (kept.cpu_percent, kept.memory_limit_mib) == (260, limit + 4)
    assert pair[0].kill()
    wait_for(lambda: not kept.groups())
    assert small.stop() == 0
    assert not {group.parent for group in groups} & set(host.cgroups())
    small.start()


def test_a_guest_that_spins_is_held_to_its_share_of_the_cpu(small, restart):
    with create(small) as sandbox:
        sandbox.commands.run("timeout 600 sh -c 'while :; do :; done'", background=True, timeout=0).disconnect()
        statistics = Vmm.of(small, sandbox).file("cpu.max", "cpu.cfs_quota_us").with_name("cpu.stat")
        wait_for(lambda: counters(statistics.read_text())["nr_periods"] > 10)
        assert counters(statistics.read_text())["nr_throttled"] == 0
        restart(signal.SIGKILL, limits_vcpu_percent=2, limits_vmm_cpu_percent=0)
        wait_for(lambda: counters(statistics.read_text())["nr_throttled"] > 10)


def test_a_memory_limit_on_the_node_holds_for_its_vms_and_for_admission(small, restart):
    with create(small) as earlier:
        limit = Vmm.of(small, earlier).memory_limit
    home = limit.parent.parent
    ours = next(it.parent for it in home.parent.glob("**/cgroup.procs") if str(os.getpid()) in it.read_text().split())
    operators = home.with_name("operators")
    operators.mkdir()
    (operators / limit.name).write_text(str(1000 << 20))

    def restart_in(group, **variables):
        (group / "cgroup.procs").write_text("0")
        try:
            restart(signal.SIGTERM, **variables)
        finally:
            (ours / "cgroup.procs").write_text("0")

    try:
        restart_in(operators)
        with create(small) as sandbox:
            above = [folder / limit.name for folder in Vmm.of(small, sandbox).memory_limit.parents[1:]]
            assert f"{1000 << 20}\n" in [file.read_text() for file in above if file.exists()]
        for group, status in ((operators, 429), (ours, 201)):
            restart_in(group, runner_min_free_memory_mib=1001)
            reply = small.http.post("/sandboxes", json={"templateID": "base"})
            assert reply.status_code == status, reply.text
        assert Sandbox.kill(reply.json()["sandboxID"], **small.sdk)
    finally:
        restart(signal.SIGTERM)
        operators.rmdir()


def test_the_disk_limits_of_the_present_settings_hold_for_adopted_vms_and_for_older_snapshots(small, restart):
    mib_per_s, ops_per_s = 2, 25

    def rate(sandbox, size, count):
        """Requests a second, after a second's worth that may come at once. A busy host can only lower it."""
        start = time.monotonic()
        run(sandbox, f"dd if=/dev/zero of=file bs={size} count={4 * count} oflag=direct status=none")
        return 3 * count / (time.monotonic() - start)

    with create(small) as adopted:
        restart(signal.SIGKILL, limits_disk_mib_per_s=mib_per_s, limits_disk_ops_per_s=ops_per_s)
        assert "Booting" not in small.log
        with create(small) as restored:
            for sandbox in (adopted, restored):
                assert rate(sandbox, "1M", mib_per_s) <= mib_per_s
                assert rate(sandbox, "4k", ops_per_s) <= ops_per_s


def test_where_cgroups_are_optional_a_node_runs_without_them_and_warns(small, restart):
    restart(signal.SIGTERM, limits_cgroups="optional", limits_cgroup_parent="/nowhere")
    assert re.search(r"warning: VMs run without CPU, memory and thread limits: .*/nowhere", small.log)
    with create(small) as sandbox:
        assert run(sandbox, "echo running").stdout == "running\n"
        assert not Vmm.of(small, sandbox).groups()
