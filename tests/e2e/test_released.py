"""What earlier releases have stored. A unit test of `images` reads the same archives' bytes."""

import json
import subprocess

import pytest

from harness import ROOT

ARCHIVES = sorted((ROOT / "tests/released").glob("*.tar.gz"))


def as_it_was(now, then):
    """`now` without the fields that `then` lacks, since a release may add some."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_it_was(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_it_was, now, then))
    return now


@pytest.mark.parametrize("archive", ARCHIVES or [None], ids=lambda archive: archive.name)
def test_a_node_opens_a_released_data_directory_whole(new_node, archive):
    node = new_node(env={"HOTBED_POOL_MANAGER_POOL_SIZE": "0"}, start=False)
    subprocess.check_call(["tar", "-xf", archive], cwd=node.home)
    seen, entries = (json.loads((node.home / name).read_text()) for name in ("seen.json", "sums.json"))
    layers = set((node.data_dir / "repository/layers").iterdir())
    node.start()

    for route, then in seen.items():
        assert as_it_was(node.http.get(route).raise_for_status().json(), then) == then, route
    # A cached step goes when it has been unused for long enough, and its layer with it.
    kept = [name for name in entries if not name.startswith("steps/")]
    assert all((node.data_dir / "repository" / name).exists() for name in kept)
    assert all(path.exists() for path in layers)
    # Its layers are made up, so none of it can run. It can be changed.
    assert node.http.post("/templates/tags", json={"target": "built:v1", "tags": ["v2"]}).status_code == 201
    assert node.http.delete(f"/sandboxes/{seen['/v2/sandboxes'][0]['sandboxID']}").status_code == 204
    assert node.stop() == 0 and "ERROR" not in node.log
