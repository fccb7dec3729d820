"""The runner is killed after each step that changes a file, while it writes a snapshot or a pause."""

import contextlib
import itertools
import random
import signal
import subprocess
import threading

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, Witness, host

STEPS = "/^(f(data)?sync|rename|link|mkdir)"


@contextlib.contextmanager
def killed_after(server, steps):
    """Kills `server` once it has made that many of the calls in STEPS. Yields the list of those that it made.

    strace holds each thread for a moment after such a call, so the kill lands before the thread's next one.
    """
    options = ["-f", "-y", "-z", "-e", "signal=none", "-e", f"trace={STEPS}", "-e", f"inject={STEPS}:delay_exit=20ms"]
    made = []

    def watch():
        for line in tracer.stderr:
            if "(DELAYED)" in line and len(made) < steps:
                made.append(line.strip())
                if len(made) == steps:
                    server.process.send_signal(signal.SIGKILL)

    with subprocess.Popen(
        ["strace", *options, "-p", str(server.process.pid)], stderr=subprocess.PIPE, text=True
    ) as tracer:
        watcher = threading.Thread(target=watch)
        try:
            assert "attached" in tracer.stderr.readline()
            watcher.start()
            yield made
        finally:
            # On SIGTERM it would wait for ever to detach from a thread that was killed while it was held.
            tracer.kill()
            if watcher.is_alive():
                watcher.join()


@pytest.mark.timeout(600 * SLOWDOWN)
@pytest.mark.parametrize("route", [pytest.param("snapshots", marks=pytest.mark.long), "pause"])
def test_a_kill_at_any_step_of_a_capture_loses_nothing(cluster, route):
    cluster.fill_pool(0)
    rng, files = random.Random(4), host.files(cluster.data_dir).keys()
    sandbox = Sandbox.create(timeout=3600, **cluster.sdk)
    witness = Witness.plant(sandbox, rng)

    for step in itertools.count(1):
        assert step < 100, "a capture has no end of steps"
        with killed_after(cluster.roles["runner"], step) as made:
            reply = cluster.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json={"durability": "committed"})
        killed = len(made) == step
        print(step, made[-1:], reply.status_code, reply.text)
        if killed:
            cluster.restart("runner")
        if not reply.is_success:
            assert killed and reply.status_code >= 500 and "runner" in reply.json()["message"]

        # A snapshot whose answer was lost may exist or not. If it does, it is whole.
        snapshots = [entry["snapshotID"] for entry in cluster.http.get("/snapshots").json()]
        if reply.status_code == 201:
            assert snapshots == [reply.json()["snapshotID"]]
        for snapshot in snapshots:
            with Sandbox.create(snapshot, **cluster.sdk) as copy:
                witness.check(copy)
            assert Sandbox.delete_snapshot(snapshot, **cluster.sdk)
        if route == "snapshots":
            assert cluster.state(sandbox.sandbox_id) == "running"
        else:
            sandbox.connect(timeout=3600)
        witness.check(sandbox)
        if not killed:
            break

        # The next capture must hold what the broken one took. It also settles the layers that the broken one left,
        # which would otherwise add steps to every later round.
        path = f"/sandboxes/{sandbox.sandbox_id}/pause"
        cluster.http.post(path, json={"durability": "committed"}).raise_for_status()
        witness.check(sandbox.connect(timeout=3600))
        witness = witness.change(sandbox, rng)

    assert step > 5, "strace saw too few steps to have seen a capture"
    assert sandbox.kill()
    host.wait_for_no_new_files(cluster.data_dir, files)
