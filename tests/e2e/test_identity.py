"""A node works only with its own cluster's repository and catalog."""

import random

from e2b import Sandbox

from harness import Witness, wait_for


def test_nothing_is_committed_to_a_missing_mount_and_an_empty_catalog_gives_no_orders(new_node, tmp_path):
    mount, away = tmp_path / "mount", tmp_path / "away"
    node = new_node(f'[pool_manager]\npool_size = 0\n[repository]\npath = "{mount}"\nattempts = 1\n')
    sandbox = Sandbox.create(timeout=3600, **node.sdk)
    witness, route = Witness.plant(sandbox, random.Random(1)), f"/sandboxes/{sandbox.sandbox_id}"

    def refusal():
        """Why the node is not healthy after its next start."""
        node.server = node.spawn("up", "--listen", node.url.removeprefix("http://"))
        return wait_for(lambda: node.server.assert_running() or ("cluster" in node.log and node.log))

    mount.rename(away)
    for folder in away.iterdir():
        if folder.is_dir():
            (mount / folder.name).mkdir(parents=True)
    reply = node.http.post(f"{route}/snapshots", json={})
    assert reply.status_code == 503 and "mount it" in reply.text, reply.text
    assert node.stop() == 0
    assert "mount it" in refusal()
    wait_for(lambda: "mount it" in node.http.post("/v2/sandboxes", json={"templateID": "base"}).text)
    assert not (mount / "identity").exists()

    mount.rename(tmp_path / "empty")
    away.rename(mount)
    node.attach(node.url, node.server)
    witness.check(sandbox.connect())

    assert node.stop() == 0
    for path in node.data_dir.glob("catalog.db*"):
        path.unlink()
    assert "pool_manager.cluster_id" in refusal()
    assert node.stop() == 0
    node.variables["HOTBED_POOL_MANAGER_CLUSTER_ID"] = (node.data_dir / "cluster-id").read_text()
    node.start()
    witness.check(sandbox.connect())
