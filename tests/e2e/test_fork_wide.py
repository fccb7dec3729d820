"""The widest fork that the API takes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

WIDEST = 100


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_fork_into_a_hundred_gives_a_hundred_working_sandboxes(node, sandbox):
    sandbox.files.write("inherited", "from the parent")
    reply = node.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json={"count": WIDEST, "timeout": 900}, timeout=900)
    entries = reply.raise_for_status().json()
    ids = [entry["sandbox"]["sandboxID"] for entry in entries if "sandbox" in entry]

    def introduce(child_id):
        child = Sandbox.connect(child_id)
        return child.files.read("/proc/sys/kernel/hostname").strip(), child.files.read("inherited")

    with ThreadPoolExecutor(4) as pool:
        try:
            assert len(set(ids)) == WIDEST, [entry for entry in entries if "error" in entry][:3]
            assert list(pool.map(introduce, ids)) == [(child_id, "from the parent") for child_id in ids]
        finally:
            list(pool.map(Sandbox.kill, ids))
