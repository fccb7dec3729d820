"""Each step that a node takes as its memory runs out. A small budget stands in for a full host."""

import contextlib
import hashlib
import random

import pytest
from e2b import RateLimitException, Sandbox

from harness import SLOWDOWN, Node, Witness, host, memory, wait_for
from harness.confine import Vmm, counters
from harness.memory import LIFETIME, own_mib, run, status

BUDGET, HEADROOM = 640, 320
USUAL = {"memory_budget_mib": BUDGET, "memory_idle_s": 1, "runner_min_free_memory_mib": 256}
CREATE = {"templateID": "base", "timeout": LIFETIME}
WAKES = {"autoPause": True, "autoResume": {"enabled": True}}


@pytest.fixture(scope="module")
def small_node():
    settings = f"[memory]\nheadroom_mib = {HEADROOM}\n[pool_manager]\npool_size = 0"
    with contextlib.closing(Node(settings, {"HOTBED_LOG": "info,hotbed_runner::sandbox=debug"})) as own:
        memory.restart(own, **USUAL)
        yield own


@pytest.fixture
def node(small_node, request):
    """The file's node, with the settings that the test is parametrised with."""
    memory.restart(small_node, **USUAL | getattr(request, "param", {}))
    return small_node


@pytest.fixture
def create(node):
    # A refusal in the test before counts as a demand for a while.
    wait_for(lambda: status(node)["pressure"] == "none")
    with memory.creating(node) as create:
        yield create


def fill(node, ballast, leaving):
    """Has a guest take memory until the node has this many MiB left."""
    excess = status(node)["available_mib"] - leaving
    run(ballast, f"mount -o remount,size=90% /dev/shm && head -c {max(excess, 0)}M /dev/zero >> /dev/shm/ballast")


def warm(node):
    return node.http.get("/templates/base/pool").json()["warm"]


def test_the_pools_shrink_first_and_grow_back_once_there_is_room(node, create):
    ballast, idle = create(), create(**WAKES)
    try:
        node.fill_pool(1)
        fill(node, ballast, leaving=HEADROOM - 30)
        wait_for(lambda: warm(node) == 0)
        assert node.state(idle.sandbox_id) == "running"
        assert len(status(node)["vmm_pids"]) == 2
        for sandbox in (ballast, idle):
            sandbox.kill()
        wait_for(lambda: warm(node) == 1)
    finally:
        node.fill_pool(0)


def test_only_idle_sandboxes_that_a_request_wakes_are_paused_and_they_lose_nothing(node, create):
    ballast, idle, awaited = create(), create(**WAKES), create(**WAKES)
    witness = Witness.plant(idle, random.Random(1))
    run(awaited, "mkfifo /tmp/go")
    silent = awaited.commands.run("cat /tmp/go", user="root", background=True, timeout=0)
    wait_for(lambda: not status(node)["unsettled"])
    assert node.state(idle.sandbox_id) == "running"

    def keep_short_until(condition):
        wait_for(lambda: fill(node, ballast, leaving=HEADROOM * 5 // 8) or condition())

    keep_short_until(lambda: node.state(idle.sandbox_id) == "paused" and len(status(node)["vmm_pids"]) == 2)
    keep_short_until(lambda: f"a client waits for it sandbox={awaited.sandbox_id}" in node.log)
    assert [node.state(it.sandbox_id) for it in (ballast, awaited)] == ["running", "running"]
    run(awaited, "echo done > /tmp/go")
    assert silent.wait().stdout == "done\n"

    ballast.kill()
    witness.check(idle)
    assert node.state(idle.sandbox_id) == "running"


def test_a_full_node_refuses_with_a_hint_and_admits_again_once_there_is_room(node, create):
    ballast = create()
    fill(node, ballast, leaving=HEADROOM * 7 // 16)
    refusal = node.http.post("/v2/sandboxes", json=CREATE)
    assert refusal.status_code == 429 and int(refusal.headers["Retry-After"]) > 0
    assert "memory.budget_mib" in refusal.json()["message"]

    run(ballast, "rm /dev/shm/ballast")
    wait_for(lambda: node.http.post("/v2/sandboxes", json=CREATE).status_code == 201)


def test_a_burst_is_admitted_only_as_far_as_its_vms_will_fit(node, create):
    parent = create()
    children = parent.fork(count=20, timeout=LIFETIME)
    assert {type(child) for child in children} == {Sandbox, RateLimitException}
    assert sum(own_mib(vmm.pid) for vmm in host.vmms(node.pid)) < BUDGET - HEADROOM / 4
    for child in children:
        if isinstance(child, Sandbox):
            child.kill()


@pytest.mark.parametrize("node", [{"memory_idle_s": 3600}], indirect=True)
def test_under_pressure_a_quiet_guest_gives_up_its_cache_before_it_counts_as_idle(node, create):
    ballast, quiet = create(), create()
    vmm = Vmm.of(node, quiet).pid
    run(quiet, "head -c 96M /dev/zero > /cached")
    full = own_mib(vmm)
    assert memory.ballooned_pages(quiet) == (0, 0)

    fill(node, ballast, leaving=HEADROOM - 30)
    wait_for(lambda: full - own_mib(vmm) >= 64)
    assert run(quiet, "cmp -n 96M /cached /dev/zero; echo $?") == "0\n"


@pytest.mark.parametrize("node", [{"runner_min_free_memory_mib": 1 << 30}], indirect=True)
def test_the_hosts_own_floor_holds_too(node):
    refusal = node.http.post("/v2/sandboxes", json=CREATE)
    assert refusal.status_code == 429 and "runner.min_free_memory_mib" in refusal.json()["message"]


GROWTH_MIB = 280
# Each page is stamped with its number, and read back once the guest has them all.
GROW = f"""
import hashlib, mmap, signal
pages = mmap.mmap(-1, {GROWTH_MIB} << 20, mmap.MAP_PRIVATE)
numbers = memoryview(pages).cast("I")[::1024]
for number in range(len(numbers)):
    numbers[number] = number
open("/dev/shm/result", "w").write(hashlib.md5(numbers.tobytes()).hexdigest())
signal.pause()
"""


@pytest.mark.parametrize("node", [{"memory_budget_mib": 1 << 20, "runner_min_free_memory_mib": 0}], indirect=True)
def test_guests_that_all_grow_past_the_nodes_cgroup_are_held_and_none_is_killed(node, create):
    growers = [create(autoPause=False) for _ in range(2)]
    files = [Vmm.of(node, grower).memory_limit for grower in growers]
    limit = files[0].parent.parent / files[0].name
    events = next(it for name in ("memory.events", "memory.oom_control") if (it := limit.with_name(name)).exists())
    limit.write_text(str(2 * GROWTH_MIB << 20))
    try:
        wait_for(lambda: str(limit.parent) in status(node)["limit"])
        for grower in growers:
            grower.files.write("grow.py", GROW)
            run(grower, "exec python3 -IS ~user/grow.py &> /dev/null &")

        def result(grower):
            # A pause cuts the calls that are under way.
            with contextlib.suppress(Exception):
                return grower.files.read("/dev/shm/result", request_timeout=60 * SLOWDOWN)

        expected = hashlib.md5(b"".join(n.to_bytes(4, "little") for n in range(GROWTH_MIB << 8))).hexdigest()
        assert [wait_for(lambda it=grower: result(it), 120) for grower in growers] == [expected] * 2
        assert "held at" in node.log and "has to make room" in node.log
        assert "lost" not in node.log and counters(events.read_text())["oom_kill"] == 0
        wait_for(lambda: all(node.state(grower.sandbox_id) == "running" for grower in growers))
    finally:
        limit.write_text("max" if limit.name == "memory.max" else "-1")
