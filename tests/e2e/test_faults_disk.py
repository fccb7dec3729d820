"""A full disk and damaged files are mended or give a clear error, and never wrong data."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess

import pytest
from e2b import CommandExitException, Sandbox, ServiceBusyException

from harness import SLOWDOWN, Node, Witness, host, wait_for
from harness.witness import ON_DISK

DAMAGE = re.compile("damaged|checksum|hash")
FULL = re.compile("space|disk is full", re.IGNORECASE)
IMPATIENT = "[repository]\nattempts = 2\n"


@pytest.fixture(scope="module")
def small_node():
    """A node whose data directory is a tmpfs of its own."""
    node = Node("[pool_manager]\npool_size = 0\n[runner]\nmin_free_disk_mib = 64\npause_linger_ms = 0\n" + IMPATIENT)
    disk = node.data_dir
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2g,mode=700", "tmpfs", disk], check=True)
    try:
        with contextlib.closing(node):
            node.start()
            yield node
    finally:
        subprocess.run(["umount", disk], check=True)
        shutil.rmtree(node.home)


@pytest.fixture
def planted(small_node):
    layers = small_node.data_dir / "layers"
    before = host.files(layers).keys()
    stored = {f"{name.partition('.')[0]}.data" for name in before}
    with Sandbox.create(timeout=3600, **small_node.sdk) as sandbox:
        witness = Witness.plant(sandbox, random.Random(5))
        sandbox.commands.run("sync")
        yield sandbox, witness
    # Otherwise their collection would make room on the next test's full disk.
    host.wait_for_no_new_files(layers, before)
    host.wait_for_no_new_files(small_node.data_dir / "repository/layers", {"", *stored})


@contextlib.contextmanager
def full_disk(node, left_mib=1):
    """By default, leaves room for the catalog's next writes, and not for a guest's memory."""
    ballast = node.data_dir / "ballast"
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(node.data_dir).free - (left_mib << 20))
    try:
        yield
    finally:
        ballast.unlink()


def post(node, sandbox, route, **body):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)


def error_of(reply):
    assert reply.is_error, reply.text
    return reply.json()["message"]


def pause_and_find(node, sandbox):
    """Pauses `sandbox` for good, and returns the path of its manifest."""
    post(node, sandbox, "pause", durability="committed").raise_for_status()
    return node.data_dir / "paused" / sandbox.sandbox_id / "manifest.json"


def top_layer(node, layers):
    return node.data_dir / "layers" / f"{layers[-1]}.data"


def flip(path, offsets):
    with path.open("r+b", buffering=0) as file:
        for offset in offsets:
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def spoil_packs(node, layer):
    """Damages every chunk of the repository's copy of a layer."""
    for pack in (node.data_dir / "repository/layers").glob(f"{layer.stem}.*.pack"):
        pack.write_bytes(bytes(pack.stat().st_size))


def offsets_of(path, part):
    """Where a layer holds `part`. It reads only what the sparse file has."""
    found, end = [], 0
    with path.open("rb") as file, contextlib.suppress(OSError):
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            data = os.pread(file.fileno(), end - start, start)
            found += [start + match.start() for match in re.finditer(re.escape(part), data)]
    assert found, f"{path} does not hold the bytes"
    return found


def test_a_guest_that_would_fill_the_hosts_disk_waits_for_room_and_leaves_its_neighbour_a_pause(small_node, planted):
    neighbour, witness = planted
    write = "set -o pipefail; yes | dd of=big bs=1M count=400 iflag=fullblock oflag=direct; sync; tail -c 4 big"
    with Sandbox.create(timeout=3600, **small_node.sdk) as greedy:
        with full_disk(small_node, left_mib=300):
            writing = greedy.commands.run(write, background=True, timeout=0)
            assert FULL.search(wait_for(lambda: small_node.stall(greedy.sandbox_id), 120))
            assert neighbour.pause()
        assert writing.wait().stdout == "y\ny\n"
        wait_for(lambda: not small_node.stall(greedy.sandbox_id))
        assert "error" not in greedy.commands.run("dmesg | grep -i 'vda\\|ext4'", user="root").stdout.lower()
    witness.check(neighbour.connect())


def test_a_stop_that_cannot_save_a_sandbox_fails_and_leaves_it_for_the_next_start(small_node, planted):
    sandbox, witness = planted
    with full_disk(small_node):
        assert small_node.stop() != 0
        assert "cannot be saved" in small_node.log
    small_node.start()
    witness.check(sandbox.connect())


def test_on_a_full_disk_a_snapshot_fails_and_its_source_goes_on(small_node, planted):
    sandbox, witness = planted
    with full_disk(small_node):
        assert FULL.search(error_of(post(small_node, sandbox, "snapshots")))
        assert "disk" in error_of(small_node.http.post("/v2/sandboxes", json={"templateID": "base"}))
        assert small_node.http.get("/snapshots").json() == []
        witness.check(sandbox)

    # The next capture also holds what the failed one had taken.
    witness = witness.change(sandbox, random.Random(6))
    snapshot = sandbox.create_snapshot().snapshot_id
    with Sandbox.create(snapshot, **small_node.sdk) as copy:
        witness.check(copy)
    assert Sandbox.delete_snapshot(snapshot, **small_node.sdk)


def test_on_a_full_disk_a_pause_stays_in_memory_until_there_is_room(small_node, planted):
    sandbox, witness = planted

    def info():
        return small_node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()

    with full_disk(small_node):
        assert FULL.search(error_of(post(small_node, sandbox, "pause")))
        assert (info()["state"], info()["durability"]) == ("paused", "resident")
        witness.check(sandbox.connect())
        post(small_node, sandbox, "pause", durability="resident").raise_for_status()
        assert FULL.search(wait_for(lambda: info().get("durabilityError")))

    wait_for(lambda: info()["durability"] == "committed")
    assert "durabilityError" not in info()
    witness.check(sandbox.connect())


def test_damaged_memory_disk_and_state_heal_from_the_repository(small_node, planted):
    sandbox, witness = planted
    path = pause_and_find(small_node, sandbox)
    manifest = json.loads(path.read_text())["manifest"]
    for layers in (manifest["memory"], manifest["disks"][0]["layers"]):
        layer = top_layer(small_node, layers)
        flip(layer, offsets_of(layer, witness.data[256 << 10 :][:64]))
    flip(path.with_name("state"), [100])

    witness.check(sandbox.connect())
    assert DAMAGE.search(small_node.log)


def test_memory_with_both_copies_damaged_refuses_the_resume_and_the_sandbox_can_be_deleted(small_node, planted):
    sandbox, _ = planted
    manifest = json.loads(pause_and_find(small_node, sandbox).read_text())["manifest"]
    # Memory is checked as it is read. A page with the sandbox's name is one that a resume touches.
    layer = top_layer(small_node, manifest["memory"])
    flip(layer, offsets_of(layer, sandbox.sandbox_id.encode()))
    spoil_packs(small_node, layer)

    assert DAMAGE.search(error_of(post(small_node, sandbox, "connect", timeout=60)))
    assert small_node.state(sandbox.sandbox_id) == "paused"
    assert sandbox.kill()
    wait_for(lambda: not layer.exists())


def test_one_flipped_bit_in_a_disk_layer_is_never_read_as_data(small_node, planted):
    sandbox, witness = planted
    manifest = json.loads(pause_and_find(small_node, sandbox).read_text())["manifest"]
    layer = top_layer(small_node, manifest["disks"][0]["layers"])
    flip(layer, offsets_of(layer, witness.data[256 << 10 :][:64]))
    spoil_packs(small_node, layer)

    # Whoever reads the chunk first gets the error: the resume, or the guest.
    with pytest.raises((ServiceBusyException, CommandExitException), match="damaged|Input/output error"):
        sandbox.connect().commands.run(f"dd if={ON_DISK} of=/dev/null iflag=direct bs=1M", timeout=60 * SLOWDOWN)
    assert DAMAGE.search(small_node.log)


@pytest.mark.parametrize("name", ["manifest.json", "state"])
def test_a_damaged_record_is_named_after_a_restart_and_the_sandbox_can_be_deleted(small_node, planted, name):
    sandbox, _ = planted
    path = pause_and_find(small_node, sandbox).with_name(name)
    assert small_node.stop() == 0
    for copy in (path, small_node.data_dir / "repository/paused" / sandbox.sandbox_id):
        flip(copy, [copy.stat().st_size // 2])
    small_node.start()

    assert DAMAGE.search(error_of(post(small_node, sandbox, "connect", timeout=60)))
    assert sandbox.kill()
    assert not path.parent.exists()
