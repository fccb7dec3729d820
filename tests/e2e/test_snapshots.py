"""Snapshots, rollback, and the layers behind them."""

import contextlib
import json
import random
import time

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, Witness, wait_for

LIFETIME = 300 * SLOWDOWN
MIB = 1 << 20
BOOT_ID = "/proc/sys/kernel/random/boot_id"
LEVELS = ["resident", "local", "committed"]
GENERATIONS = 25
MAX_LAYERS = 4


@pytest.fixture
def take(node):
    """Takes snapshots with the API's own fields, and deletes them afterwards."""
    with contextlib.ExitStack() as stack:

        def make(sandbox, **fields):
            taken = post(node, sandbox, "snapshots", **fields).raise_for_status().json()
            stack.callback(Sandbox.delete_snapshot, by_build(taken))
            return taken

        yield make


@pytest.fixture
def start(node):
    """Creates sandboxes from snapshots, and kills them afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda snapshot_id, **more: stack.enter_context(Sandbox.create(snapshot_id, timeout=LIFETIME, **more))


def show(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}").raise_for_status().json()


def post(node, sandbox, route, **body):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)


def listed(node, **params):
    return node.http.get("/snapshots", params=params).raise_for_status().json()


def by_build(snapshot):
    return f"{snapshot['snapshotID'].partition(':')[0]}:{snapshot['buildID']}"


def snapshot_folders(node):
    return {
        folder for runner in getattr(node, "runners", [node]) for folder in (runner.data_dir / "snapshots").iterdir()
    }


def stacks(folder):
    """The layers of the memory and of the disk in a snapshot's or a pause's folder."""
    manifest = json.loads((folder / "manifest.json").read_text())["manifest"]
    return manifest["memory"], manifest["disks"][0]["layers"]


def stored_bytes(node, layers):
    return sum((node.data_dir / "layers" / f"{layer}.data").stat().st_blocks * 512 for layer in layers)


def test_a_snapshot_stores_only_what_changed(node, sandbox, take):
    def write_and_take(name, mib):
        # Direct I/O keeps the data out of the guest's memory.
        sandbox.commands.run(f"dd if=/dev/urandom of={name} bs=1M count={mib} oflag=direct conv=fsync status=none")
        before = snapshot_folders(node)
        take(sandbox)
        (folder,) = snapshot_folders(node) - before
        return map(set, stacks(folder))

    (base,) = (each for each in snapshot_folders(node) if '"builtin"' in (each / "manifest.json").read_text())
    base_memory, base_disk = map(set, stacks(base))
    first_memory, first_disk = write_and_take("large", 16)
    second_memory, second_disk = write_and_take("small", 1)

    assert base_disk < first_disk < second_disk
    assert 16 * MIB <= stored_bytes(node, first_disk - base_disk) < 20 * MIB
    assert 1 * MIB <= stored_bytes(node, second_disk - first_disk) < 4 * MIB
    for memory in (first_memory, second_memory):
        assert 0 < stored_bytes(node, memory - base_memory) < show(node, sandbox)["memoryMB"] * MIB / 16


@pytest.mark.sdk
def test_a_snapshot_is_a_template_with_its_sources_memory_processes_and_variables(node, start):
    rng = random.Random(1)
    source = start("base", envs={"KEPT": "source", "REPLACED": "source"})
    witness, before = Witness.plant(source, rng), show(node, source)
    snapshot = source.create_snapshot()
    try:
        assert snapshot.names == []
        assert show(node, source) == before
        witness.change(source, rng).check(source)
        source.kill()

        copy = start(snapshot.snapshot_id, envs={"REPLACED": "copy"})
        witness.check(copy)
        seen = copy.commands.run("echo $KEPT $REPLACED $E2B_SANDBOX_ID $HOSTNAME").stdout.split()
        assert seen == ["source", "copy", copy.sandbox_id, copy.sandbox_id]
        assert show(node, copy)["envdAccessToken"] != before["envdAccessToken"]
    finally:
        assert Sandbox.delete_snapshot(snapshot.snapshot_id)


@pytest.mark.sdk
def test_snapshots_are_named_listed_and_deleted(node, sandbox, shared_sandbox, take):
    before = snapshot_folders(node)
    other = take(shared_sandbox)["snapshotID"]
    made = [sandbox.create_snapshot(name) for name in ("task", "task:v2", None)]
    plain, tagged, unnamed = (each.snapshot_id for each in made)
    assert (plain, tagged) == ("default/task:default", "default/task:v2")
    assert [each.names for each in made] == [[plain], [tagged], []]

    def ids(pages):
        found = []
        while pages.has_next:
            found += [each.snapshot_id for each in pages.next_items()]
        return found

    assert ids(sandbox.list_snapshots(limit=2)) == [unnamed, tagged, plain]
    assert ids(Sandbox.list_snapshots(limit=1))[:4] == [unnamed, tagged, plain, other]
    assert ids(Sandbox.list_snapshots(name="task")) == [tagged, plain]
    assert len(snapshot_folders(node) - before) == 4

    assert Sandbox.delete_snapshot(tagged)
    assert not Sandbox.delete_snapshot(tagged)
    assert node.http.post("/v2/sandboxes", json={"templateID": tagged}).status_code == 404
    assert ids(sandbox.list_snapshots()) == [unnamed, plain]
    assert [Sandbox.delete_snapshot(each) for each in (plain, unnamed, other)] == [True] * 3
    wait_for(lambda: snapshot_folders(node) <= before)


def test_a_reused_name_moves_and_the_earlier_snapshot_stays_under_its_build(node, sandbox, take, start):
    before = snapshot_folders(node)
    sandbox.files.write("note", "earlier")
    earlier = take(sandbox, name="reused")
    sandbox.files.write("note", "later")
    later = take(sandbox, name="reused")
    assert earlier["snapshotID"] == later["snapshotID"]
    assert listed(node, name="reused") == [later]
    assert [start(name).files.read("note") for name in ("reused", by_build(earlier))] == ["later", "earlier"]

    assert Sandbox.delete_snapshot("reused")
    assert node.http.post("/v2/sandboxes", json={"templateID": by_build(earlier)}).status_code == 404
    wait_for(lambda: snapshot_folders(node) <= before)


def test_a_snapshots_warm_pool_serves_a_create_and_runs_no_users_process_until_then(node, sandbox, take):
    tick = 'while :; do echo "$EPOCHREALTIME $(</proc/sys/kernel/hostname)" >> ticks; sleep 0.1; done'
    sandbox.commands.run(tick, background=True, timeout=0).disconnect()
    wait_for(lambda: sandbox.files.exists("ticks") and sandbox.files.read("ticks"))
    name = take(sandbox, name="pooled")["snapshotID"].replace("/", "%2F")
    pool = f"/templates/{name}/pool"
    assert node.http.get(pool).json() == {"size": 0, "warm": 0}
    node.http.put(pool, json={"size": 1}).raise_for_status()
    wait_for(lambda: node.http.get(pool).json() == {"size": 1, "warm": 1})
    # Time for the loop to tick in the waiting VM, if it could.
    time.sleep(1)

    reply = node.http.post("/v2/sandboxes", json={"templateID": "pooled", "timeout": LIFETIME}).raise_for_status()
    with Sandbox.connect(reply.json()["sandboxID"]) as copy:
        assert reply.headers["Hotbed-Pool"] == "hit"
        wait_for(lambda: copy.sandbox_id in copy.files.read("ticks"))
        # A tick in the pool would have neither the new name, nor a time that the source noted too.
        inherited = [line for line in copy.files.read("ticks").splitlines() if copy.sandbox_id not in line]
        assert inherited
        assert inherited == sandbox.files.read("ticks").splitlines()[: len(inherited)]


def test_a_snapshot_of_the_disk_alone_boots_with_what_was_not_yet_synced(node, start):
    source = start("base", envs={"KEPT": "yes"})
    witness = Witness.plant(source, random.Random(2))
    boot_id = source.files.read(BOOT_ID)
    source.files.write("note", "unsynced")
    before = snapshot_folders(node)
    snapshot = source.create_snapshot(mode="filesystem")
    try:
        (folder,) = snapshot_folders(node) - before
        assert stacks(folder)[0] == []
        witness.check(source)

        copy = start(snapshot.snapshot_id)
        assert copy.files.read(BOOT_ID) != boot_id
        assert copy.files.read("witness", format="bytes") == witness.data
        assert copy.files.list("/dev/shm") == []
        assert copy.commands.list() == []
        assert copy.commands.run("echo $KEPT $HOSTNAME $(<note)").stdout == f"yes {copy.sandbox_id} unsynced\n"
    finally:
        assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_sandboxes_outlive_their_snapshot_whether_running_or_paused(node, sandbox, take, start):
    witness = Witness.plant(sandbox, random.Random(3))
    before = snapshot_folders(node)
    snapshot_id = take(sandbox)["snapshotID"]
    running, paused = start(snapshot_id), start(snapshot_id)
    post(node, paused, "pause", durability="committed").raise_for_status()
    sandbox.kill()
    assert Sandbox.delete_snapshot(snapshot_id)
    wait_for(lambda: snapshot_folders(node) <= before)

    witness.check(running)
    post(node, running, "pause", durability="committed").raise_for_status()
    witness.check(running.connect())
    running.kill()
    witness.check(paused.connect())


@pytest.mark.parametrize("level", [*LEVELS, None])
def test_a_snapshot_answers_at_its_level_can_be_used_at_once_and_goes_on_to_committed(
    node, shared_sandbox, take, start, level
):
    shared_sandbox.files.write("note", f"at {level}")
    taken = take(shared_sandbox, **({"durability": level} if level else {}))
    assert LEVELS.index(taken["durability"]) >= LEVELS.index(level or "committed")
    assert start(taken["snapshotID"]).files.read("note") == f"at {level}"
    wait_for(lambda: listed(node, sandboxID=shared_sandbox.sandbox_id) == [{**taken, "durability": "committed"}])


@pytest.mark.core
def test_a_rollback_restores_memory_disk_and_processes_under_the_same_id_token_and_deadline(node, sandbox, take):
    rng = random.Random(4)
    witness = Witness.plant(sandbox, rng)
    snapshot_id = take(sandbox)["snapshotID"]
    witness.change(sandbox, rng).check(sandbox)
    sandbox.commands.kill(witness.pid)
    sandbox.files.write("later", "")
    before = show(node, sandbox)

    reply = post(node, sandbox, "rollback", snapshotID=snapshot_id)
    assert reply.status_code == 200, reply.text
    assert (reply.json()["sandboxID"], reply.json()["envdAccessToken"]) == (
        sandbox.sandbox_id,
        before["envdAccessToken"],
    )
    assert show(node, sandbox) == before
    witness.check(sandbox)
    assert not sandbox.files.exists("later")
    assert sandbox.files.read("/proc/sys/kernel/hostname").strip() == sandbox.sandbox_id


def test_a_paused_sandbox_is_rolled_back_and_forth_and_runs_afterwards(node, sandbox, take):
    rng = random.Random(5)
    earlier = Witness.plant(sandbox, rng)
    steps = [("resident", take(sandbox), earlier)]
    later = earlier.change(sandbox, rng)
    steps.append(("committed", take(sandbox), later))

    for level, snapshot, witness in steps:
        post(node, sandbox, "pause", durability=level).raise_for_status()
        post(node, sandbox, "rollback", snapshotID=snapshot["snapshotID"]).raise_for_status()
        assert node.state(sandbox.sandbox_id) == "running"
        witness.check(sandbox)
        wait_for(lambda: not (node.data_dir / "paused" / sandbox.sandbox_id).exists())


def test_a_rollback_to_anything_but_its_own_snapshot_is_refused_and_changes_nothing(node, sandbox, take, start):
    own, deleted = take(sandbox)["snapshotID"], take(sandbox)["snapshotID"]
    assert Sandbox.delete_snapshot(deleted)
    copy = start(own)
    for each in (sandbox, copy):
        each.files.write("/dev/shm/note", "newest")

    for target, snapshot_id in ((copy, own), (sandbox, "base")):
        reply = post(node, target, "rollback", snapshotID=snapshot_id)
        assert reply.status_code == 400
        assert f'is not a snapshot of sandbox "{target.sandbox_id}"' in reply.json()["message"]
    assert post(node, sandbox, "rollback", snapshotID=deleted).status_code == 404
    assert [each.files.read("/dev/shm/note") for each in (sandbox, copy)] == ["newest"] * 2


def test_many_generations_lose_nothing_stay_shallow_and_leave_no_layer_behind(new_node):
    node = new_node(f"[pool_manager]\npool_size = 0\n[runner]\nmax_layers = {MAX_LAYERS}")
    (base,) = snapshot_folders(node)
    rng = random.Random(6)
    sandbox = Sandbox.create(timeout=LIFETIME, **node.sdk)
    witness = Witness.plant(sandbox, rng)
    notes = [f"{rng.randbytes(32).hex()}\n" for _ in range(GENERATIONS)]
    seen_layers = set()

    def pause():
        post(node, sandbox, "pause", durability="local").raise_for_status()
        return node.data_dir / "paused" / sandbox.sandbox_id

    for generation, note in enumerate(notes):
        for folder in ("/dev/shm/notes", "notes"):
            sandbox.files.write(f"{folder}/{generation:02}", note)
        # Now and then a layer also covers a part of an earlier one, which a merge must keep in order.
        if generation % 4 == 0:
            witness = witness.change(sandbox, rng)
        sandbox.commands.run("sync")
        if generation % 3 == 2:
            parent, (sandbox,) = sandbox, sandbox.fork(timeout=LIFETIME)
            parent.kill()
        else:
            seen_layers.update(stacks(pause())[1])
            sandbox.connect(timeout=LIFETIME)

    folder = pause()
    assert len(seen_layers) > 2 * MAX_LAYERS, "there was nothing to compact"
    wait_for(lambda: max(map(len, stacks(folder))) <= MAX_LAYERS)
    sandbox.connect(timeout=LIFETIME)
    witness.check(sandbox)
    script = "echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/notes/* /home/user/notes/*"
    assert sandbox.commands.run(script, user="root").stdout == "".join(notes) * 2

    sandbox.kill()
    memory, disk = stacks(base)
    wait_for(lambda: {path.stem for path in (node.data_dir / "layers").iterdir()} == {*memory, *disk})
