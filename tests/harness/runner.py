"""Calls a node's runner as the pool manager does."""

from typing import Any

import httpx

from .node import Node
from .setup import SLOWDOWN


def call(node: Node, method: str, path: str) -> Any:
    """The JSON that the runner of `hotbed up` answers with, if any."""
    address, token = ((node.data_dir / name).read_text().strip() for name in ("runner-address", "cluster-token"))
    headers = {"Authorization": f"Bearer {token}"}
    reply = httpx.request(method, f"http://{address}{path}", headers=headers, timeout=240 * SLOWDOWN, trust_env=False)
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


def snapshots(node: Node) -> set[str]:
    """The ids of the snapshots that the node holds, other than its own `base`."""
    return {held["id"] for held in call(node, "GET", "/v1/report")["snapshots"] if not held["builtin"]}


def cached_bytes(node: Node) -> int:
    """What the cache takes on disk, counted from the files: each uploaded layer that need not stay whole."""
    total = 0
    for packs in (node.data_dir / "layers").glob("*.packs"):
        try:
            about = packs.with_suffix(".data").lstat()
        except FileNotFoundError:
            continue
        if about.st_nlink == 1 and not packs.with_suffix(".pinned").exists():
            total += about.st_blocks * 512
    return total
