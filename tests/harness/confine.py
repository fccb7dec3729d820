"""Looks at a VMM from the host: its cgroup, its threads, and what its user can do."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from e2b import Sandbox

from . import host
from .node import Node


@dataclass(frozen=True)
class Vmm:
    pid: int
    vm_id: str

    @classmethod
    def of(cls, node: Node, sandbox: Sandbox) -> "Vmm":
        for note in node.data_dir.glob("run/vms/*/sandbox.json"):
            with contextlib.suppress(FileNotFoundError):
                if json.loads(note.read_text())["facts"]["identity"]["sandbox_id"] == sandbox.sandbox_id:
                    return cls(int(note.with_name("pid").read_text().split()[0]), note.parent.name)
        raise AssertionError(f"{sandbox.sandbox_id} has no VM")

    def threads(self) -> list[dict[str, str]]:
        """The fields of each thread's status, and its `cgroup`."""
        found = []
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                pairs = (line.partition(":") for line in (task / "status").read_text().splitlines())
                found.append(
                    {key: value.strip() for key, _, value in pairs} | {"cgroup": (task / "cgroup").read_text()}
                )
        return found

    @property
    def uid(self) -> int:
        return int(self.threads()[0]["Uid"].split()[0])

    def groups(self) -> list[Path]:
        """Its cgroup in each hierarchy."""
        return [path for path in host.cgroups() if path.name == self.vm_id]

    def file(self, *names: str) -> Path:
        """The file of its cgroup that has one of these names, which differ between v1 and v2."""
        return next(group / name for name in names for group in self.groups() if (group / name).exists())

    @property
    def memory_limit(self) -> Path:
        return self.file("memory.max", "memory.limit_in_bytes")

    @property
    def memory_limit_mib(self) -> int:
        return int(self.memory_limit.read_text()) >> 20

    @property
    def anonymous_mib(self) -> int:
        """What its cgroup is charged for that cannot be evicted."""
        counts = counters(self.file("memory.stat").read_text())
        return counts.get("anon", counts.get("rss", 0)) >> 20

    @property
    def dirty_guest_mib(self) -> int:
        """How much of its RAM a restored guest has written."""
        maps = Path(f"/proc/{self.pid}/smaps").read_text()
        # Firecracker maps nameless memory over what the balloon has taken, so the pieces between the named ones count.
        ram = maps[maps.index(" /memory\n") : maps.index("\nVmFlags:", maps.rindex(" /memory\n"))]
        return sum(map(int, re.findall(r"\nAnonymous: +(\d+) kB", ram))) >> 10

    @property
    def oom_kills(self) -> int:
        return counters(self.file("memory.events", "memory.oom_control").read_text())["oom_kill"]

    @property
    def cpu_percent(self) -> int:
        return int(self.file("cpu.max", "cpu.cfs_quota_us").read_text().split()[0]) // 1000

    @property
    def cpu_weight(self) -> int:
        """On the scale of v2."""
        file = self.file("cpu.weight", "cpu.shares")
        return int(file.read_text()) * 100 // (100 if file.name == "cpu.weight" else 1024)

    def squeeze(self, spare_mib: int) -> None:
        """Brings the memory limit down to just above what it holds, which no guest can do by growing."""
        limit, size = self.memory_limit, str((self.anonymous_mib + spare_mib) << 20)
        limit.write_text(size)
        for swap, value in (("memory.swap.max", "0"), ("memory.memsw.limit_in_bytes", size)):
            if limit.with_name(swap).exists():
                limit.with_name(swap).write_text(value)

    def can(self, attempt: str, jailed: bool = False) -> bool:
        """Whether a line of Python succeeds as this VMM's user, on the host or in its jail, with no seccomp filter."""
        uid, code = self.uid, compile(attempt, "attempt", "exec")
        child = os.fork()
        if child == 0:
            status = 2
            try:
                if jailed:
                    os.chroot(f"/proc/{self.pid}/root")
                os.chdir("/")
                os.setgroups([])
                os.setgid(uid)
                os.setuid(uid)
                try:
                    exec(code, {"os": os})
                    status = 0
                except OSError:
                    status = 1
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 1), f"`{attempt}` could not be tried"
        return status == 0


def counters(text: str) -> dict[str, int]:
    """A cgroup's file of `name count` lines."""
    return {name: int(count) for name, count in map(str.split, text.splitlines())}
