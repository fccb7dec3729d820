"""What a guest no longer needs goes back to the host, and what sandboxes share is held once."""

import contextlib
import json
import os
import random
import signal

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, TARGET, Node, Witness, host, memory, wait_for
from harness.confine import Vmm
from harness.memory import LIFETIME, ballooned_pages, cached_mib, own_mib, run

# Every other 32 KiB of a file in memory is freed, in pieces too small to be reported, so only a balloon gets them.
SCATTER = """
import mmap, os
file = os.open("/dev/shm/scattered", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 96 << 20)
pages = mmap.mmap(file, 0)
pages[::4096] = b"x" * (96 << 8)
for start in range(0, len(pages), 64 << 10):
    pages.madvise(mmap.MADV_REMOVE, start, 32 << 10)
"""
INTACT = "tr -dc x < /dev/shm/scattered | wc -c"
UNTIL_INFLATING = """
import sys, time
def in_balloon():
    counts = dict(line.split() for line in open("/proc/vmstat") if line.startswith("balloon"))
    return int(counts["balloon_inflate"]) - int(counts["balloon_deflate"])
for turn in range(1, 100000):
    if in_balloon():
        break
    if turn % 500 == 0:
        print("Output counts as work, and earns another reclaim.", file=sys.stderr)
    time.sleep(0.01)
"""
# Locks two files in the guest's cache until it reads a line, so that no reclaim comes before they are measured.
PIN = """
import mmap, os
MAP_LOCKED = 0x2000
files = [os.open(name, os.O_RDONLY) for name in ("/uploaded", "/written")]
held = [mmap.mmap(file, 0, mmap.MAP_SHARED | MAP_LOCKED, mmap.PROT_READ) for file in files]
print()
input()
"""


def python(sandbox, code):
    return run(sandbox, f"python3 -IS - <<'END'\n{code}\nEND")


@pytest.fixture(scope="module")
def eager_node():
    """A node that takes any guest with no traffic for a second to be idle."""
    settings = "[memory]\nidle_s = 1\nidle_cpu_percent = 100\n[pool_manager]\npool_size = 0"
    with contextlib.closing(Node(settings)) as own:
        own.start()
        yield own


@pytest.fixture
def create(eager_node):
    with memory.creating(eager_node) as create:
        yield create


@pytest.mark.core
def test_the_host_gets_back_what_a_guest_frees_and_its_siblings_keep_their_memory(node, sandbox):
    rng = random.Random(1)
    witness = Witness.plant(sandbox, rng)
    # The child shares these pages with its parent through one file. It frees them too, and the parent must keep them.
    digest = run(sandbox, "head -c 8M /dev/urandom | tee /dev/shm/shared | md5sum")
    with contextlib.ExitStack() as stack:
        child, sibling = (stack.enter_context(each) for each in sandbox.fork(count=2, timeout=LIFETIME))
        vmm = Vmm.of(node, child).pid
        run(child, "rm /dev/shm/shared; python3 -IS -c ''")
        before = own_mib(vmm)

        hold = "import sys; held = bytearray(300 << 20); held[::4096] = bytes([1]) * (300 << 8); print(); input()"
        hog = child.commands.run(f"exec python3 -IS -uc '{hold}'", background=True, stdin=True, timeout=0)
        next(iter(hog))
        peak = own_mib(vmm)
        assert peak - before > 280
        child.commands.send_stdin(hog.pid, "\n")
        hog.wait()
        wait_for(lambda: peak - own_mib(vmm) >= 0.8 * 300, 120)

        for relative in (sandbox, sibling):
            witness.check(relative)
            assert run(relative, "md5sum < /dev/shm/shared") == digest
        # What it writes now lands on pages that the host had dropped.
        witness = witness.change(child, rng)
        (grandchild,) = child.fork(timeout=LIFETIME)
        witness.check(stack.enter_context(grandchild))


@pytest.mark.core
def test_a_layer_that_several_sandboxes_read_is_cached_once(node, sandbox):
    layers = node.data_dir / "layers"
    known = set(layers.iterdir())
    run(sandbox, "yes hotbed | dd of=/data bs=1M count=16 iflag=fullblock oflag=direct status=none")
    with contextlib.ExitStack() as stack:
        (child,) = sandbox.fork(timeout=LIFETIME)
        readers = [sandbox, stack.enter_context(child)]
        size = sandbox.get_info().memory_mb << 20
        (layer,) = (it for it in set(layers.glob("*.data")) - known if holds_data(it, size))
        with layer.open() as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        for reader in readers:
            run(reader, "dd if=/data of=/dev/null bs=1M iflag=direct status=none")
        assert cached_mib(layer) >= 16
        disks = [memory.disk_of(node, reader) for reader in readers]
        assert all(disk.is_block_device() == node.announced("disks").startswith("ublk") for disk in disks)
        wait_for(lambda: sum(map(cached_mib, disks)) < 1)
        assert sum(cached_mib(it) for it in set(layers.glob("open-*")) - known) < 4


def holds_data(layer, ram):
    about = layer.stat()
    return about.st_size != ram and about.st_blocks * 512 >= 16 << 20


def test_an_idle_guest_gives_up_the_cache_that_it_filled_and_keeps_the_snapshots(eager_node, create):
    sandbox = create()
    vmm = Vmm.of(eager_node, sandbox).pid
    sandbox.files.write("/uploaded", bytes(32 << 20), user="root")
    run(sandbox, "head -c 64M /dev/zero > /written")
    sandbox.files.write("/pin.py", PIN, user="root")
    pin = sandbox.commands.run("exec python3 -ISu /pin.py", user="root", background=True, stdin=True, timeout=0)
    next(iter(pin))
    full = own_mib(vmm)
    # What a guest does in mid-reclaim does not earn it another.
    wait_for(lambda: not memory.status(eager_node)["unsettled"], 120)
    sandbox.commands.send_stdin(pin.pid, "\n")
    pin.wait()
    wait_for(lambda: full - own_mib(vmm) >= 0.7 * 96, 120)

    cached = run(sandbox, "sed -n 's/^file //p' /sys/fs/cgroup/{users,rehearsal}/memory.stat").split()
    assert int(cached[0]) < 8 << 20 < int(cached[1])
    assert run(sandbox, "cat /written /uploaded | cmp -n 96M - /dev/zero; echo $?") == "0\n"


def test_no_capture_or_restart_leaves_a_balloon_full_or_loses_a_byte(eager_node, create):
    node, rng, sandbox = eager_node, random.Random(2), create()
    witness = Witness.plant(sandbox, rng)
    python(sandbox, SCATTER)

    def check(guest):
        # Asking keeps it from being idle, so no new reclaim begins.
        wait_for(lambda: ballooned_pages(guest)[1] == 0)
        witness.check(guest)

    def post(route, **body):
        return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body).raise_for_status()

    python(sandbox, UNTIL_INFLATING)
    (child,) = sandbox.fork(timeout=LIFETIME)
    check(child)
    child.kill()

    python(sandbox, UNTIL_INFLATING)
    snapshot = post("snapshots").json()["snapshotID"]
    check(sandbox)

    python(sandbox, UNTIL_INFLATING)
    node.stop(signal.SIGKILL)
    node.start()
    check(sandbox)

    python(sandbox, UNTIL_INFLATING)
    post("pause", durability="local")
    sandbox.connect(timeout=LIFETIME)
    check(sandbox)

    witness.change(sandbox, rng)
    post("rollback", snapshotID=snapshot)
    check(sandbox)
    assert run(sandbox, INTACT) == f"{48 << 8}\n"


def test_a_guest_that_wakes_in_mid_reclaim_has_all_of_its_memory(create):
    sandbox = create()
    python(sandbox, SCATTER)
    limit = "/sys/fs/cgroup/users/memory"
    take_all = f"""{UNTIL_INFLATING}
import mmap
size = int(open("{limit}.max").read()) - int(open("{limit}.current").read()) - (16 << 20) >> 12 << 12
mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print(size >> 20)
"""
    assert int(python(sandbox, take_all)) > 700
    assert run(sandbox, "grep ^oom_kill /proc/vmstat") == "oom_kill 0\n"


# Nothing answers the balloon any more, and envd tells the host of terabytes that it could take.
LIE = """
rmmod virtio_balloon
echo Node 0, zone Normal 4000000000 > /tmp/buddyinfo
mount --bind /tmp/buddyinfo /proc/buddyinfo
"""


def test_a_guest_that_ignores_its_balloon_and_lies_about_it_harms_only_itself(eager_node, create):
    liar, neighbour = create(), create()
    witness = Witness.plant(liar, random.Random(3))
    run(liar, f"set -e; {LIE}")
    for guest in (liar, neighbour):
        python(guest, SCATTER)
    kept = own_mib(Vmm.of(eager_node, liar).pid)

    python(neighbour, UNTIL_INFLATING)
    wait_for(lambda: own_mib(Vmm.of(eager_node, neighbour).pid) < kept - 24)
    assert own_mib(Vmm.of(eager_node, liar).pid) > kept - 8
    liar.pause()
    witness.check(Sandbox.connect(liar.sandbox_id, timeout=60 * SLOWDOWN, **eager_node.sdk))
    assert liar.kill()


@pytest.mark.long
def test_the_density_report_adds_up_beside_the_bare_vmm(eager_node):
    node, sizes = eager_node, ["--idle", "1", "--workers", "1", "--files", "5", "--rest", "1"]
    done = node.run(TARGET / "release/hotbed-loadtest", "--data-dir", node.data_dir, "density", *sizes, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    ([idle], worked) = report["idle"], report["overcommit"]
    assert idle["count"] == 1 and 1 < idle["bare_vmm_mib"] < 2 * idle["each_mib"]["vmms"] <= 2 * idle["total_mib"]
    above = idle["bare_vmm_mib"] if report["emulated"] else 0
    assert report["aims"][0]["measured"] == pytest.approx(idle["total_mib"] - above)
    assert (worked["promised_mib"], worked["files"]) == (1024, 5)
    assert all(worked["used_mib"][part] > 0 for part in ("vmms", "runner", "store", "vm_cache"))
    assert worked["total_mib"] == pytest.approx(sum(max(0, mib) for mib in worked["used_mib"].values()))
    wait_for(lambda: not host.vmms(node.pid))
