"""A cluster under load, while each of its parts fails in turn. E2E_SEED picks the order and the load."""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import host, wait_for
from harness.fleet import LOST_AFTER_S
from harness.ledger import History, Ledger
from harness.load import Client

pytestmark = pytest.mark.cluster

SEED = int(os.environ.get("E2E_SEED", "1"))
CLIENTS = 2


def kill(member, rng):
    member.stop(signal.SIGKILL)
    time.sleep(rng.uniform(1, 6))
    member.start()


def hold(fault, rng):
    with fault:
        time.sleep(rng.uniform(5, 9))


def partition(fleet, ledger, rng):
    """The edges still reach the runner, so it could go on serving what has moved."""
    victim, own = rng.choice(fleet.runners), Client(fleet, ledger, 0)
    with fleet.only(victim):
        running, paused = (wait_for(lambda: own.create("base")) for _ in range(2))
    assert wait_for(lambda: own.append(running)) and wait_for(lambda: own.append(paused))
    wait_for(lambda: own.commit(paused) or ledger.sandboxes[paused].committed)
    with victim.host.cut_off(*(manager.host for manager in fleet.managers)):
        wait_for(lambda: fleet.statuses().get(victim.address) == "lost", 4 * LOST_AFTER_S)
        wait_for(lambda: paused not in own.living or (own.connect(paused) and own.append(paused)))
    return own


def running(fleet, runner):
    report = fleet.ask(runner, "/v1/report") or {"sandboxes": []}
    return {(held["id"], held["epoch"]) for held in report["sandboxes"] if "running" in held["status"]["state"]}


def look(fleet, ledger):
    """A placement that ran before and after a look at every runner ran during it."""
    before, after = ({runner.id: running(fleet, runner) for runner in fleet.runners} for _ in range(2))
    ledger.saw_running({node: [name for name, _ in before[node] & after[node]] for node in before})


def read_back(client):
    for name in list(client.living):
        if not client.ledger.sandboxes[name].deleted:
            wait_for(lambda name=name: name not in client.living or (client.connect(name) and client.append(name)))
        wait_for(lambda name=name: name not in client.living or client.delete(name))
    for snapshot in client.snapshots:
        name = wait_for(lambda snapshot=snapshot: client.ledger.violations or client.create(snapshot))
        assert not client.ledger.violations
        wait_for(lambda name=name: client.append(name))
        client.delete(name)


def things(fleet):
    found = {f"VMM {process.pid}" for process in host.vmms()}
    found.update(f"{shelf}/{name}" for shelf in ("paused", "snapshots") for name in fleet.bucket.names(shelf))
    found.update(
        f"row {name}" for name in fleet.postgres.ask("SELECT id FROM sandboxes WHERE ended_at IS NULL").split()
    )
    for runner in fleet.runners:
        found.update(f"{held['id']} on {runner.id}" for held in fleet.ask(runner, "/v1/report")["sandboxes"])
        found.update(str(path) for folder in ("paused", "snapshots") for path in runner.data_dir.glob(f"{folder}/*"))
    return found


def delete_all_since(fleet, snapshots):
    """A call whose answer was lost may have made something too, which its owner finds in the lists."""
    for sandbox in fleet.http.get("/v2/sandboxes").json():
        fleet.http.delete(f"/sandboxes/{sandbox['sandboxID']}")
    for snapshot in fleet.http.get("/snapshots").json():
        if snapshot not in snapshots:
            fleet.http.delete(f"/templates/{snapshot['snapshotID']}").raise_for_status()


@pytest.mark.timeout(900)
def test_nothing_acknowledged_is_lost_and_nothing_leaks(fleet):
    rng, ledger, stop = random.Random(SEED), Ledger(), threading.Event()
    fleet.fill_pool(0)
    snapshots, before = fleet.http.get("/snapshots").json(), things(fleet)
    clients = [Client(fleet, ledger, rng.getrandbits(32)) for _ in range(CLIENTS)]
    faults = {
        "an edge is killed": lambda: kill(rng.choice(fleet.edges), rng),
        "the lease's holder is killed": lambda: kill(fleet.holder, rng),
        "the other pool manager is killed": lambda: kill((set(fleet.managers) - {fleet.holder}).pop(), rng),
        "a runner is killed": lambda: kill(rng.choice(fleet.runners), rng),
        "PostgreSQL crashes": lambda: hold(fleet.postgres.crashed(), rng),
        "S3 stops": lambda: hold(fleet.bucket.stopped(), rng),
        "a runner is cut off": lambda: clients.append(partition(fleet, ledger, rng)),
    }

    def repeat(work, pause):
        while not stop.wait(pause):
            work()

    def appends():
        return sum(client.done["append"] for client in clients)

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(repeat, client.step, 0.1) for client in clients]
        loops.append(pool.submit(repeat, lambda: look(fleet, ledger), 1))
        try:
            for name in rng.sample(list(faults), len(faults)):
                enough = appends() + 6
                wait_for(lambda enough=enough: appends() >= enough or any(loop.done() for loop in loops), 120)
                print(time.strftime("%X"), name)
                faults[name]()
                fleet.wait_until_whole()
        finally:
            stop.set()
    for loop in loops:
        loop.result()
    for client in clients:
        read_back(client)
    delete_all_since(fleet, snapshots)
    with contextlib.suppress(AssertionError):
        wait_for(lambda: things(fleet) <= before, 90)
    ledger.saw_left(sorted(things(fleet) - before))
    fleet.http.put("/templates/base/pool", json={"size": None}).raise_for_status()

    done = sum((client.done for client in clients), Counter())
    print(f"seed {SEED}: {dict(done)}")
    assert ledger.violations == []
    assert all(done[what] for what in ("create", "append", "pause", "snapshot", "delete"))


def test_the_checker_names_each_kind_of_violation():
    sandboxes = {"ran": History(["1", "3"], {"2"}), "paused": History(committed=True), "other": History()}
    ledger, lost = Ledger(sandboxes), "it was lost: its node n stopped reporting while it ran"
    for log in (["1", "3"], ["1", "2", "3"]):
        ledger.saw_log("ran", sandboxes["ran"], log)
    ledger.saw_running({"n": ["ran"], "m": ["other"]})
    assert ledger.violations == []

    ledger.saw_log("ran", sandboxes["ran"], ["3"])
    ledger.saw_gone("paused", lost)
    ledger.saw_gone("other", lost)
    ledger.saw_running({"n": ["ran"], "m": ["ran"]})
    ledger.saw_left(["VMM 7"])
    kinds = ["has the log", "committed pause", "is forgotten", "runs on", "leaked"]
    assert all(kind in violation for kind, violation in zip(kinds, ledger.violations, strict=True))
