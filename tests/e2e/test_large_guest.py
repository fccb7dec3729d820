"""Above 3 GiB, an x86 guest's memory is in two parts, with a gap for devices between them."""

import random
import re

import pytest
from e2b import Sandbox

from harness import Witness, wait_for


@pytest.mark.core
@pytest.mark.long
def test_a_guest_above_3_gib_is_captured_whole_or_refused_by_version(new_node):
    node = new_node("[guest]\nmemory_mib = 4096\n[pool_manager]\npool_size = 0\n", start=False)
    first = node.spawn("up", "--listen", "127.0.0.1:0")
    wait_for(lambda: not first.running or "Hotbed is ready" in first.log, 240)
    if not first.running:
        assert re.search(r"(?i)firecracker.*1\.15", first.failure())
        return
    node.attach((node.data_dir / "endpoint").read_text().strip(), first)

    rng = random.Random(7)
    with Sandbox.create(timeout=3600, **node.sdk) as sandbox:
        # Linux hands out the memory above the gap first.
        witness = Witness.plant(sandbox, rng)
        for _ in range(2):
            node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "local"}).raise_for_status()
            witness.check(sandbox.connect())
            witness = witness.change(sandbox, rng)
