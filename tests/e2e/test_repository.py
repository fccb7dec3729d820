"""Snapshots in S3: a small cache, an empty node, and a server that fails."""

import contextlib
import hashlib
import json
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox, ServiceBusyException

from harness import SLOWDOWN, Node, Witness, host, runner, wait_for
from harness.s3 import CREDENTIALS, S3, Fault

MIB = 1 << 20
CACHE_MIB = 48
FILE_MIB = 24


@pytest.fixture(scope="module")
def s3():
    with S3() as server:
        yield server


@pytest.fixture(scope="module")
def small(s3):
    """A node with a small cache, which gives up on S3 soon and finds its key in the environment."""
    config = (
        f"{s3.config('small', with_key=False)}attempts = 4\n[cache]\nsize_mib = {CACHE_MIB}\nmax_snapshots = 2\n"
        "[pool_manager]\npool_size = 0\n[runner]\npause_linger_ms = 0\n[guest]\nvcpus = 1\nmemory_mib = 256\n"
    )
    with contextlib.closing(Node(config, CREDENTIALS)) as node:
        node.start()
        yield node


def create(node, template="base"):
    return Sandbox.create(template, timeout=3600, request_timeout=200 * SLOWDOWN, **node.sdk)


def post(node, sandbox, route, **body):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body, timeout=200 * SLOWDOWN)


def run(sandbox, script):
    return sandbox.commands.run(script, timeout=200 * SLOWDOWN).stdout


def write_file(sandbox, name, seed, mib):
    """Writes incompressible bytes past the guest's cache, and returns their digest."""
    block = random.Random(seed).randbytes(MIB)
    sandbox.files.write("/dev/shm/block", block)
    # Each MiB is the block, turned by its number, so a chunk in the wrong place shows.
    turn = "tail -c +$((n + 1)) /dev/shm/block; head -c $n /dev/shm/block"
    run(sandbox, f"for n in $(seq {mib}); do {turn}; done | dd of={name} bs=1M iflag=fullblock oflag=direct; sync")
    return hashlib.md5(b"".join(block[n:] + block[:n] for n in range(1, mib + 1))).hexdigest()


def digest(sandbox, name="data"):
    return run(sandbox, f"set -o pipefail; dd if={name} iflag=direct bs=1M | md5sum").split()[0]


def take(node, sandbox):
    """A snapshot's name in the API, and its id on the runner."""
    before = runner.snapshots(node)
    name = post(node, sandbox, "snapshots").raise_for_status().json()["snapshotID"]
    (held,) = runner.snapshots(node) - before
    return name, held


def evict(node, held):
    runner.call(node, "POST", f"/v1/snapshots/{held}/evict")


@pytest.fixture(scope="module")
def saved(small):
    """A snapshot with a witness and a file of 4 MiB."""
    with create(small) as sandbox:
        witness, expected = Witness.plant(sandbox, random.Random(1)), write_file(sandbox, "data", 1, 4)
        return *take(small, sandbox), witness, expected


def test_with_a_cache_a_quarter_of_their_size_all_snapshots_read_back_and_the_cache_keeps_its_bound(small):
    made = {}
    for seed in range(4 * CACHE_MIB // FILE_MIB):
        with create(small) as sandbox:
            expected = write_file(sandbox, "data", seed, FILE_MIB)
            made[post(small, sandbox, "snapshots").raise_for_status().json()["snapshotID"]] = expected

    # A file's own tables take a few blocks.
    bound = CACHE_MIB * MIB * 1.01
    wait_for(lambda: runner.cached_bytes(small) <= bound and len(runner.snapshots(small)) <= 2)
    first, *others = made
    with create(small, first) as staying:
        assert digest(staying) == made[first]
        for name in others:
            with create(small, name) as sandbox:
                assert digest(sandbox) == made[name]
                assert runner.cached_bytes(small) <= bound
        # Its file has been evicted under it by now.
        fetched = runner.call(small, "GET", "/v1/cache")["fetched_bytes"]
        assert digest(staying) == made[first]
        cache = runner.call(small, "GET", "/v1/cache")
        assert cache["fetched_bytes"] - fetched > FILE_MIB * MIB / 2
        assert CACHE_MIB * MIB / 2 < cache["used_bytes"] <= cache["bound_bytes"] == CACHE_MIB * MIB


def test_a_server_that_is_slow_or_fails_now_and_then_is_not_noticed(s3, small, saved):
    name, held, witness, expected = saved
    evict(small, held)
    faults = [Fault("slow", every=3), *(Fault(kind, every=n) for kind, n in (("flip", 11), ("down", 13), ("cut", 17)))]
    with s3.failing(*faults), create(small, name) as sandbox:
        witness.check(sandbox)
        assert digest(sandbox) == expected
    assert all(fault.hits for fault in faults)


@pytest.mark.parametrize(("kind", "cause"), [("down", "503"), ("flip", "damaged"), ("hang_up", "no usable answer")])
def test_a_start_names_the_failure_of_the_server_and_works_once_that_is_over(s3, small, saved, kind, cause):
    name, held, witness, _ = saved
    runner.call(small, "GET", f"/v1/snapshots/{held}")
    evict(small, held)
    with s3.failing(Fault(kind, ".pack" if kind != "down" else "")):
        reply = small.http.post("/v2/sandboxes", json={"templateID": name}, timeout=200 * SLOWDOWN)
    assert reply.status_code == 503, reply.text
    assert all(part in reply.text for part in ("the repository", "4 attempts", cause)), reply.text
    with create(small, name) as sandbox:
        witness.check(sandbox)


def test_a_guest_gets_an_io_error_for_damaged_bytes_and_its_neighbour_is_not_held_up(s3, small, saved):
    name, held, _, expected = saved
    with create(small, name) as sandbox, create(small) as neighbour:
        # All of the memory that reading takes is mapped after this.
        assert digest(sandbox) == expected
        with pytest.raises(CommandExitException):
            digest(sandbox, "missing")
        manifest = json.loads((small.data_dir / "snapshots" / held / "manifest.json").read_text())["manifest"]
        disk = manifest["disks"][0]["layers"][-1]
        evict(small, held)
        with s3.failing(Fault("flip", disk)), pytest.raises(CommandExitException, match="Input/output error"):
            digest(sandbox)

        stall = Fault("slow", disk, delay=15)
        with s3.failing(stall):
            readers = "for n in 0 1 2 3; do dd if=data iflag=direct bs=1M skip=$n count=1 of=/dev/null & done; wait"
            reading = sandbox.commands.run(readers, background=True, timeout=0)
            wait_for(lambda: stall.hits)
            answered = len(s3.requests)
            run(neighbour, "dd if=/usr/bin/git iflag=direct bs=64k count=4 of=/dev/null")
            assert not any(disk in line for line, _ in s3.requests[answered:])
        reading.wait()
        assert digest(sandbox) == expected


@pytest.mark.parametrize(("kind", "cause"), [("down", "503"), ("deny", "403")])
def test_a_guest_waits_out_an_outage_shows_as_stalled_and_can_be_killed(s3, small, saved, kind, cause):
    name, held, witness, expected = saved
    with create(small, name) as waiting, create(small, name) as doomed, ThreadPoolExecutor() as pool:
        evict(small, held)
        with s3.failing(Fault(kind)):
            reading, _ = (pool.submit(digest, sandbox) for sandbox in (waiting, doomed))
            wait_for(lambda: all(cause in small.stall(it.sandbox_id) for it in (waiting, doomed)))
            assert doomed.kill()
            wait_for(lambda: len(host.vmms(small.pid)) == 1)
            # A pause that fails leaves its guest running.
            refusal = post(small, waiting, "pause")
            assert refusal.status_code == 503 and cause in refusal.text, refusal.text
        assert reading.result() == expected
        wait_for(lambda: not small.stall(waiting.sandbox_id))
        witness.check(waiting)


def test_while_the_server_is_down_a_pause_is_kept_and_used_locally_and_is_committed_later(s3, small):
    with create(small) as sandbox:
        witness, path = Witness.plant(sandbox, random.Random(2)), f"/sandboxes/{sandbox.sandbox_id}"
        post(small, sandbox, "pause", durability="committed").raise_for_status()
        with s3.failing(Fault("down")):
            witness = witness.change(sandbox.connect(), random.Random(3))
            refusal = post(small, sandbox, "snapshots")
            assert refusal.status_code == 503 and "the repository" in refusal.text, refusal.text
            refusal = post(small, sandbox, "pause", durability="committed")
            assert refusal.is_error and "the repository" in refusal.text, refusal.text

            small.stop(signal.SIGKILL)
            small.start()
            shown = wait_for(lambda: "durabilityError" in (it := small.http.get(path).json()) and it)
            assert (shown["state"], shown["durability"]) == ("paused", "local") and "503" in shown["durabilityError"]
            # Bytes that are damaged on their way up must be refused, since the node will drop its own.
            s3.faults = [damage := Fault("flip_upload", ".pack")]
            wait_for(lambda: damage.hits > 1, 120)
            assert small.http.get(path).json()["durability"] == "local"
        wait_for(lambda: small.http.get(path).json()["durability"] == "committed", 120)
        assert "durabilityError" not in small.http.get(path).json()

        assert small.stop() == 0
        for packs in (small.data_dir / "layers").glob("*.packs"):
            data = packs.with_suffix(".data")
            if not packs.with_suffix(".pinned").exists() and data.lstat().st_nlink == 1:
                size = data.stat().st_size
                with data.open("wb") as file:
                    file.truncate(size)
        small.start()
        with s3.failing(Fault("down")), pytest.raises(ServiceBusyException, match="the repository"):
            sandbox.connect()
        assert small.state(sandbox.sandbox_id) == "paused"
        witness.check(sandbox.connect())


def test_an_empty_node_starts_a_snapshot_with_under_a_tenth_of_it_and_deletes_it_from_the_bucket(s3, new_node):
    node = new_node(f"{s3.config('empty')}[pool_manager]\npool_size = 0\n[guest]\nvcpus = 1\nmemory_mib = 256\n")
    with create(node) as sandbox:
        expected = write_file(sandbox, "data", 7, 2)
        # Chunks are compressed one by one, so copies of random bytes are incompressible too.
        run(sandbox, "for n in $(seq 4); do cat data; done >/dev/shm/part")
        run(sandbox, "for n in $(seq 48); do dd if=/dev/shm/part bs=8M of=part$n oflag=direct; done; rm /dev/shm/part")
        name, held = take(node, sandbox)
    whole = runner.call(node, "GET", f"/v1/snapshots/{held}")["repository_bytes"]
    assert whole > 384 * MIB

    def start_empty():
        """Starts it on a node that has only the catalog, and returns how many requests for packs that took."""
        assert node.stop() == 0
        for folder in ("layers", "snapshots", "pieces"):
            shutil.rmtree(node.data_dir / folder)
        node.start()
        before, downloaded = len(s3.requests), s3.downloaded
        with create(node, name) as sandbox:
            assert run(sandbox, "python3 -c 'import json; print(json.dumps(1))'") == "1\n"
            assert digest(sandbox) == expected
            assert s3.downloaded - downloaded < whole / 10
            wait_for(lambda: (node.data_dir / "snapshots" / held / "working-set").exists())
            wait_for(lambda: any(line.startswith("PUT") and "working-sets/" in line for line, _ in s3.requests))
        return sum(".pack" in line for line, _ in s3.requests[before:])

    assert start_empty() > 0
    # The next empty node knows what the first one read.
    evict(node, held)
    wait_for(lambda: evict(node, held) or held not in runner.snapshots(node))
    runner.call(node, "GET", f"/v1/snapshots/{held}")
    assert (node.data_dir / "snapshots" / held / "working-set").exists()

    wait_for(lambda: evict(node, held) or held not in runner.snapshots(node))
    # All that stays is the layer of `base`.
    (base,) = {path.stem for path in (node.data_dir / "layers").glob("*.packs") if path.with_suffix(".pinned").exists()}

    def left():
        last = {
            line.split()[1].partition("?")[0]: line.split()[0] for line, _ in s3.requests if not line.startswith("GET")
        }
        return [key for key, method in last.items() if method == "PUT" and "/empty/" in key and base not in key]

    assert any(key.endswith(".pack") for key in left())
    assert Sandbox.delete_snapshot(name, **node.sdk)
    wait_for(lambda: all("/holds/" in key or key.endswith("/identity") for key in left()), 120)
