"""Every operation, under `kill -9` of every process and outages of the repository.

E2E_SEED picks them, and E2E_SOAK_S says for how long.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import SLOWDOWN, Cluster, functions
from harness.soak import Chaos, Level, Worker
from harness.soak.chaos import VICTIMS

SEED = int(os.environ.get("E2E_SEED", 1))
SECONDS = int(os.environ.get("E2E_SOAK_S", 30))
WORKERS = 2
# A kill would hide a leak in a process, so this share of the time, at the end, has none.
CALM = 0.25


def work_until(stop, worker):
    try:
        while not stop.is_set():
            worker.step()
    finally:
        stop.set()


def tidy(cluster, workers, function):
    for worker in workers:
        worker.finish()
    function.scale_to_zero()
    cluster.fill_pool(0)


@pytest.mark.timeout(SECONDS + 900 * SLOWDOWN)
def test_no_kill_costs_a_byte_or_a_saved_state_and_the_node_ends_as_it_began(quiet_host):
    with contextlib.closing(Cluster()) as cluster:
        cluster.start()
        function, chaos, stop = functions.Function(cluster, "soak"), Chaos(cluster, SEED), threading.Event()
        function.deploy(functions.server(), *functions.SERVE, "--max-warm", "0")
        function.set(pauseAfter=1, dropAfter=5, retries=20)
        workers = [Worker(chaos, function.name, SEED * WORKERS + number) for number in range(WORKERS)]
        # The first of each operation fills caches that then stay.
        for operation in workers[0].operations:
            workers[0].step(operation)
        tidy(cluster, workers, function)
        before, rehearsed = Level.at_rest(cluster), workers[0].done.copy()

        cluster.fill_pool(2)
        with ThreadPoolExecutor(WORKERS) as pool:
            working, end = [pool.submit(work_until, stop, worker) for worker in workers], time.monotonic() + SECONDS
            try:
                while len(chaos.kills) < len(VICTIMS) or time.monotonic() < end - CALM * SECONDS:
                    if stop.wait(chaos.rng.uniform(1, 7) * SLOWDOWN):
                        break
                    chaos.strike()
                stop.wait(CALM * SECONDS)
            finally:
                stop.set()
        for worker in working:
            worker.result()
        done = sum((worker.done for worker in workers), Counter()) - rehearsed
        tidy(cluster, workers, function)
        print(f"\ndone: {dict(done)}\nkilled: {dict(chaos.kills)}\nlost with their VMs: {chaos.losses}")

        after = before.wait_until_restored(cluster, 60)
        print({name: (before.figures[name], figure) for name, figure in after.figures.items() if "files" not in name})
        assert done.total() > 0 and set(chaos.kills) == set(VICTIMS)
        assert not [server.name for server in cluster.servers if "panicked" in server.log]
