"""Runners that fetch from each other."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import host, wait_for

pytestmark = pytest.mark.cluster

MIB = 48
CHECK = "dd if=noise iflag=direct bs=1M status=none | md5sum"


@pytest.fixture
def template(fleet):
    """A snapshot that only the repository has, its id on the runners, and what CHECK prints in it."""
    fleet.fill_pool(0)
    with fleet.only(fleet.runners[0]), Sandbox.create() as source:
        source.commands.run(f"head -c {MIB}M /dev/urandom | dd of=noise oflag=direct iflag=fullblock bs=1M")
        expected, before = source.commands.run(CHECK).stdout, fleet.bucket.names("snapshots")
        name = source.create_snapshot().snapshot_id
    (held,) = fleet.bucket.names("snapshots") - before
    yield name, held, expected
    Sandbox.delete_snapshot(name)
    fleet.restart_runners(HOTBED_PEERS_ENABLED="", HOTBED_RUNNER_MAX_SANDBOXES="")
    fleet.http.put("/templates/base/pool", json={"size": None}).raise_for_status()


def read_from_s3(fleet, template, count, emptied=None):
    """Starts that many at once on empty caches, and gives the bytes that S3 has sent for them."""
    name, held, expected = template
    for runner in emptied or fleet.runners:
        fleet.ask(runner, f"/v1/snapshots/{held}/evict", "POST")
    before = fleet.bucket.host.sent

    def start(_):
        sandbox = Sandbox.create(name)
        assert sandbox.commands.run(CHECK, timeout=240).stdout == expected
        return sandbox

    with ThreadPoolExecutor(count) as pool:
        sandboxes = list(pool.map(start, range(count)))
    sent = fleet.bucket.host.sent - before
    assert len({fleet.runner_of(sandbox.sandbox_id) for sandbox in sandboxes}) == count
    assert all(sandbox.kill() for sandbox in sandboxes)
    return sent


def test_three_runners_read_a_template_from_s3_once_and_a_frozen_peer_costs_only_time(fleet, template):
    fleet.restart_runners(HOTBED_RUNNER_MAX_SANDBOXES="1")
    # Not on its maker, which keeps the memory of `base` whole.
    with fleet.only(fleet.runners[1]):
        alone = read_from_s3(fleet, template, 1)
    apart = read_from_s3(fleet, template, 3)

    fleet.restart_runners(HOTBED_PEERS_ENABLED="true")
    wait_for(lambda: len(known := {fleet.ask(it, "/v1/report")["peers"] for it in fleet.runners}) == 1 and all(known))
    together = read_from_s3(fleet, template, 3)
    print(f"one runner: {alone >> 20} MiB; three: {apart / alone:.2f} times that, with peers {together / alone:.2f}")
    assert alone > MIB << 20 and apart > 2.3 * alone and together <= 1.3 * alone

    store = host.store(fleet.runners[0].data_dir)
    os.kill(store.pid, signal.SIGSTOP)
    try:
        with fleet.only(fleet.runners[1]):
            read_from_s3(fleet, template, 1, fleet.runners[1:])
    finally:
        os.kill(store.pid, signal.SIGCONT)
