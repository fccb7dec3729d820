"""Reads from the host's kernel what memory a sandbox holds, and makes sandboxes that hold some."""

import contextlib
import ctypes
import json
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from e2b import Sandbox

from .confine import Vmm
from .node import Node
from .setup import SLOWDOWN

LIFETIME = 600 * SLOWDOWN
SYS_CACHESTAT = 451
LIBC = ctypes.CDLL(None, use_errno=True)


def own_mib(pid: int) -> float:
    """The anonymous memory of a process, which for a VMM has every page that its guest has written."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) / 1024
    return 0


def cached_mib(path: Path) -> float:
    """How much of a file or a block device is in the host's page cache."""
    with path.open("rb", buffering=0) as file:
        whole, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
        if LIBC.syscall(SYS_CACHESTAT, file.fileno(), whole, counts, 0) == 0:
            return int(counts[0]) * mmap.PAGESIZE / 2**20
        # Before Linux 6.5 there is only the slow way.
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            return 0
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with mmap.mmap(file.fileno(), size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)) as mapping:
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
            assert LIBC.mincore(start, ctypes.c_size_t(size), pages) == 0
        return pages.raw.count(1) * mmap.PAGESIZE / 2**20


def disk_of(node: Node, sandbox: Sandbox) -> Path:
    """The file or block device that a sandbox's VMM has as its disk."""
    record = node.data_dir / "run/vms" / Vmm.of(node, sandbox).vm_id / "vm.json"
    return Path(json.loads(record.read_text())["disk"]["path"])


def status(node: Node) -> Any:
    """What the runner says of its memory."""
    address, token = ((node.data_dir / name).read_text().strip() for name in ("runner-address", "cluster-token"))
    headers = {"Authorization": f"Bearer {token}"}
    reply = httpx.get(f"http://{address}/v1/memory", headers=headers, timeout=60 * SLOWDOWN, trust_env=False)
    return reply.raise_for_status().json()


def run(sandbox: Sandbox, script: str) -> str:
    return str(sandbox.commands.run(script, user="root", timeout=120 * SLOWDOWN).stdout)


def ballooned_pages(sandbox: Sandbox) -> tuple[int, int]:
    """How many pages have ever gone into the guest's balloon, and how many are in it."""
    inflated, deflated = map(int, run(sandbox, "sed -n 's/^balloon_[id][ne]flate //p' /proc/vmstat").split())
    return inflated, inflated - deflated


@contextlib.contextmanager
def creating(node: Node) -> Iterator[Callable[..., Sandbox]]:
    """Creates sandboxes with the API's own fields. Afterwards it kills all that the node has."""

    def create(**fields: object) -> Sandbox:
        reply = node.http.post("/v2/sandboxes", json={"templateID": "base", "timeout": LIFETIME, **fields})
        assert reply.status_code == 201, reply.text
        sandbox_id, url = str(reply.json()["sandboxID"]), node.url
        return Sandbox.connect(sandbox_id, 1, api_url=url, sandbox_url=url, api_key=node.api_key, domain="localhost")

    try:
        yield create
    finally:
        for entry in node.http.get("/v2/sandboxes").raise_for_status().json():
            node.http.delete(f"/sandboxes/{entry['sandboxID']}")


def restart(node: Node, **settings: object) -> None:
    """Has the node run with these variables, each without its `HOTBED_`, unless it does already."""
    variables = {f"HOTBED_{name.upper()}": str(value) for name, value in settings.items()}
    if not variables.items() <= node.variables.items() or not node.url:
        if node.url:
            assert node.stop() == 0
        node.variables.update(variables)
        node.start()
