"""What a child takes from its parent, and what is its own."""

import contextlib
import itertools
import json
import random

import httpx
import pytest
from e2b import RateLimitException, Sandbox

from harness import SLOWDOWN, Witness, host, wait_for

LIFETIME = 300 * SLOWDOWN

# Notes the clock before each draw. A value that two sandboxes hold under different times was drawn after they parted.
# `os.getrandom` is the system call, and `os.urandom` goes through libc, which may keep state in the process.
DRAW = """
import json, os, random, time
sources = {"syscall": os.getrandom, "libc": os.urandom, "userspace": random.randbytes}
drawn = {name: {} for name in sources}

def draw():
    for name, source in sources.items():
        now = time.monotonic_ns()
        drawn[name][source(16).hex()] = now

draw()
open("started", "w").close()
while not os.path.exists("stop"):
    draw()
    time.sleep(0.002)
for _ in range(20):
    draw()
with open("drawn.new", "w") as file:
    file.write(json.dumps(drawn))
os.rename("drawn.new", "drawn")
"""


@pytest.fixture
def fork():
    """Forks with the SDK, expects every child to start, and kills them afterwards."""
    with contextlib.ExitStack() as stack:

        def make(parent, count=1):
            results = parent.fork(count=count, timeout=LIFETIME)
            children = [stack.enter_context(each) for each in results if isinstance(each, Sandbox)]
            assert len(children) == count, results
            return children

        yield make


def show(node, sandbox):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}").raise_for_status().json()


def children_of(node, parent):
    listed = node.http.get("/v2/sandboxes").raise_for_status().json()
    return {entry["sandboxID"] for entry in listed if entry.get("parentSandboxID") == parent.sandbox_id}


@pytest.mark.core
@pytest.mark.sdk
@pytest.mark.smoke
def test_children_have_their_parents_memory_disk_and_processes_and_keep_their_writes_to_themselves(sandbox, fork):
    rng = random.Random(1)
    inherited = Witness.plant(sandbox, rng)
    family = [sandbox, *fork(sandbox, 2)]
    for member in family:
        inherited.check(member)

    changed = [inherited.change(member, rng) for member in family]
    # The first round flushes each change to disk, so the second would see one that reached another's.
    for member, witness in [*zip(family, changed, strict=True)] * 2:
        witness.check(member)


@pytest.mark.sdk
def test_a_child_has_its_parents_variables_size_and_labels_under_a_name_of_its_own(node, fork):
    with Sandbox.create(timeout=10 * LIFETIME, envs={"TASK": "a b=c"}, metadata={"test": "fork"}) as parent:
        before = show(node, parent)
        children = fork(parent, 2)
        assert show(node, parent) == before, "the source's id, token or deadline changed"
        assert before.get("parentSandboxID") is None
        assert children_of(node, parent) == {child.sandbox_id for child in children}

        for child in children:
            detail = show(node, child)
            assert detail["parentSandboxID"] == parent.sandbox_id
            assert detail["endAt"] < before["endAt"], "it has its parent's deadline"
            for field in ("templateID", "cpuCount", "memoryMB", "diskSizeMB", "metadata", "lifecycle"):
                assert detail[field] == before[field], field

        family = [parent, *children]
        assert len({member.sandbox_id for member in family}) == 3
        script = 'printf "%s\n" "$TASK" $E2B_SANDBOX_ID $HOSTNAME $(</etc/hostname); nproc; grep MemTotal /proc/meminfo'
        seen = [member.commands.run(script).stdout.splitlines() for member in family]
        for member, lines in zip(family, seen, strict=True):
            assert lines == ["a b=c", *[member.sandbox_id] * 3, str(before["cpuCount"]), seen[0][-1]]


def test_children_outlive_their_parent_and_fork_again(node, sandbox, fork):
    rng = random.Random(2)
    witness = Witness.plant(sandbox, rng)
    parent = sandbox
    for _ in range(2):
        (child,) = fork(parent)
        assert parent.kill()
        assert node.state(parent.sandbox_id) == "gone"
        assert show(node, child)["parentSandboxID"] == parent.sandbox_id
        witness.check(child)
        witness, parent = witness.change(child, rng), child

    # A resume from disk opens every layer anew, so it would miss one that went with an ancestor.
    node.http.post(f"/sandboxes/{parent.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()
    witness.check(parent.connect())


def test_a_process_that_draws_random_bytes_across_a_fork_shares_none_of_the_later_ones(sandbox, fork):
    sandbox.files.write("draw.py", DRAW)
    sandbox.commands.run("exec python3 -S draw.py", background=True, timeout=0).disconnect()
    wait_for(lambda: sandbox.files.exists("started"))
    family = [sandbox, *fork(sandbox, 2)]
    for member in family:
        member.files.write("stop", "")
    wait_for(lambda: all(member.files.exists("drawn") for member in family))
    records = [json.loads(member.files.read("drawn")) for member in family]

    def repeated_after_the_fork(one, other):
        return [value for value in one.keys() & other.keys() if one[value] != other[value]]

    for first, second in itertools.combinations(records, 2):
        for source in ("syscall", "libc"):
            assert first[source].items() & second[source].items(), "the process drew nothing before the fork"
            assert repeated_after_the_fork(first[source], second[source]) == [], source
        # Nothing can reseed a process's own generator, so this is what a failure looks like.
        assert repeated_after_the_fork(first["userspace"], second["userspace"])


def test_a_token_or_signed_url_opens_only_its_own_member_of_a_family(node, sandbox, fork):
    family = [sandbox, *fork(sandbox, 2)]
    with httpx.Client(base_url=node.url, timeout=60 * SLOWDOWN, trust_env=False) as web:
        for owner in family:
            token = {"X-Access-Token": show(node, owner)["envdAccessToken"]}
            signed = owner.download_url("/etc/hostname")
            assert web.get(signed).text.strip() == owner.sandbox_id
            for target in family:
                address = {"Host": f"49983-{target.sandbox_id}.localhost"}
                by_token = web.get("/files", params={"path": "/etc/hostname"}, headers=address | token)
                by_signature = web.get(signed, headers=address)
                expected = 200 if target is owner else 401
                assert (by_token.status_code, by_signature.status_code) == (expected, expected)


def test_a_count_out_of_range_or_a_paused_source_makes_no_child(node, sandbox, fork):
    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    for count in (0, 101):
        reply = node.http.post(path, json={"count": count})
        assert (reply.status_code, reply.json()["message"]) == (400, f"count is {count}, and must be from 1 to 100")
    sandbox.pause()
    assert node.http.post(path, json={"count": 2}).status_code == 409
    assert node.state(sandbox.sandbox_id) == "paused"
    assert children_of(node, sandbox) == set()

    (child,) = fork(sandbox.connect())
    assert children_of(node, sandbox) == {child.sandbox_id}


def test_a_fork_that_only_partly_fits_has_an_error_for_each_of_the_rest(new_node):
    node = new_node("[pool_manager]\npool_size = 0\n[runner]\nmax_sandboxes = 3")
    with Sandbox.create(timeout=LIFETIME, **node.sdk) as parent:
        parent.files.write("note", "inherited")
        reply = node.http.post(f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 100, "timeout": LIFETIME})
        assert reply.status_code == 201, reply.text
        assert sorted(map(list, reply.json())) == [["error"]] * 98 + [["sandbox"]] * 2
        for error in (entry["error"] for entry in reply.json() if "error" in entry):
            assert error["code"] == 429
            assert "runner.max_sandboxes" in error["message"]

        started = {entry["sandbox"]["sandboxID"] for entry in reply.json() if "sandbox" in entry}
        assert children_of(node, parent) == started
        assert len(host.vmms(node.pid)) == 3
        children = [Sandbox.connect(each, **node.sdk) for each in started]
        assert [member.files.read("note") for member in (parent, *children)] == ["inherited"] * 3

        # The children that were refused hold no place.
        for child in children:
            child.kill()
        results = parent.fork(count=3)
        assert sorted(type(each).__name__ for each in results) == [RateLimitException.__name__, "Sandbox", "Sandbox"]
