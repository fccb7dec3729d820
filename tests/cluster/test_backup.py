"""A cluster's backup, restored under its own nodes and onto empty ones."""

import contextlib
import random
import re

import pytest
from e2b import Sandbox

from harness import Witness, functions, wait_for

pytestmark = pytest.mark.cluster


@contextlib.contextmanager
def stopped(fleet, members):
    assert not any(member.stop() for member in members)
    try:
        yield
    finally:
        for member in members:
            member.start()
        fleet.wait_until_whole()


def test_a_restored_catalog_adopts_what_is_newer_and_a_whole_backup_runs_on_an_empty_node(fleet, new_node, tmp_path):
    rng, old = random.Random(1), fleet.runners[0]
    with fleet.only(old):
        paused = Sandbox.create(timeout=900)
    at_backup = Witness.plant(paused, rng)
    snapshot = paused.create_snapshot().snapshot_id
    fleet.http.post(f"/sandboxes/{paused.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()
    with functions.Function(fleet, "kept") as function:
        function.deploy(functions.server(), *functions.SERVE, *functions.secret())
        with stopped(fleet, [*fleet.runners, *fleet.managers]):
            fleet.postgres.dump(tmp_path / "dump")
            fleet.bucket.copy_to(tmp_path / "repository")

        with fleet.only(fleet.runners[1]):
            moved = at_backup.change(paused.connect(), rng)
            paused.pause()
            newer = Sandbox.create(timeout=900, metadata={"made": "later"})
        witness = Witness.plant(newer, rng)
        with stopped(fleet, [*fleet.edges, *fleet.managers]):
            fleet.postgres.restore(tmp_path / "dump")
        with paused, newer:
            wait_for(lambda: [fleet.state(it.sandbox_id) for it in (paused, newer)] == ["paused", "running"])
            wait_for(lambda: fleet.runner_of(paused.sandbox_id) is fleet.runners[1])
            moved.check(paused.connect())
            witness.check(newer)
            assert newer.get_info().metadata == {"made": "later"}
    assert Sandbox.delete_snapshot(snapshot)

    fleet.postgres.ask("CREATE DATABASE restored")
    fleet.postgres.restore(tmp_path / "dump", "restored")
    secret_key = re.search("secret_key = .*", fleet.config)[0]
    settings = f'{secret_key}\n[pool_manager]\npool_size = 0\ndatabase_url = "{fleet.postgres.url_of("restored")}"\n'
    node = new_node(f'{settings}[repository]\npath = "{tmp_path}/repository"\n', start=False)
    node.data_dir.mkdir()
    (node.data_dir / "api-key").write_text(fleet.api_key)
    node.start()
    at_backup.check(Sandbox.connect(paused.sandbox_id, **node.sdk))
    at_backup.check(Sandbox.create(snapshot, **node.sdk))
    assert functions.Function(node, "kept").call().is_success
