"""Calls that race on one sandbox. The seed fixes which calls are made and when, but not which one wins."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import IN_LAB, Witness

LONG = 3600
BATCHES = 5 if IN_LAB else 10
# Each call's route, its body, and the statuses that it may get while the sandbox exists.
CALLS = {
    "pause": ("pause", {}, {204, 409}),
    "pause to disk": ("pause", {"durability": "local"}, {204, 409, 412}),
    "connect": ("connect", {"timeout": LONG}, {200, 201}),
    "fork": ("fork", {"timeout": LONG}, {201, 409}),
    "expire": ("timeout", {"timeout": 0}, {204, 409}),
    "extend": ("timeout", {"timeout": LONG}, {204, 409}),
}


def race(node, sandbox, names, rng):
    """Makes the calls side by side, each after a short random delay."""

    def call(name, delay):
        time.sleep(delay)
        if name == "kill":
            return node.http.delete(f"/sandboxes/{sandbox.sandbox_id}")
        route, body, _ = CALLS[name]
        return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)

    delays = [rng.choice([0, 0.005, 0.03, 0.15]) for _ in names]
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(zip(names, pool.map(call, names, delays), strict=True))
    print([(name, delay, reply.status_code) for (name, reply), delay in zip(replies, delays, strict=True)])
    return replies


def check_children(replies, witness):
    for name, reply in replies:
        if name == "fork" and reply.status_code == 201:
            (entry,) = reply.json()
            assert "sandbox" in entry, entry
            with Sandbox.connect(entry["sandbox"]["sandboxID"]) as child:
                witness.check(child)


@pytest.mark.parametrize("seed", [pytest.param(1, marks=pytest.mark.core), 2, 3])
def test_a_sandbox_is_whole_after_any_race_and_gone_after_a_kill(node, seed):
    rng = random.Random(seed)
    with Sandbox.create(timeout=LONG) as sandbox:
        witness = Witness.plant(sandbox, rng)
        for _ in range(BATCHES):
            # The second race starts from whatever state the first one left.
            for _ in range(2):
                replies = race(node, sandbox, rng.choices(list(CALLS), k=rng.randint(1, 4)), rng)
                for name, reply in replies:
                    assert reply.status_code in CALLS[name][2], f"{name}: {reply.text}"
                check_children(replies, witness)
            witness.check(sandbox.connect(timeout=LONG))
            witness = witness.change(sandbox, rng)

        replies = race(node, sandbox, ["kill", "fork", "pause to disk", "connect"], rng)
        assert replies[0][1].status_code == 204
        for name, reply in replies[1:]:
            assert reply.status_code in CALLS[name][2] | {404}, f"{name}: {reply.text}"
        check_children(replies, witness)
        assert node.state(sandbox.sandbox_id) == "gone"
        assert not sandbox.is_running()
        assert not (node.data_dir / "paused" / sandbox.sandbox_id).exists()
