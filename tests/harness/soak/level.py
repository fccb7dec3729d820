"""How much a node at rest holds of its host, in figures that stay comparable when its processes are replaced."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .. import host
from ..cluster import Cluster
from ..setup import wait_for

# What the roles may gain. They keep idle connections to each other, and an allocator keeps some of what is freed.
SPARE = {"descriptors": 2 * host.SPARE_CONNECTIONS, "MiB of memory": 32, "MiB of disk": 1}
# The catalog keeps ended sandboxes, events and results for a day or more.
NOT_COUNTED = ("catalog.db", host.HOLDS)


@dataclass(frozen=True)
class Level:
    figures: Counter[str]

    @classmethod
    def take(cls, cluster: Cluster) -> "Level":
        kinds = (thing.split()[0] for thing in host.Footprint.take().things.elements())
        figures = Counter(kind for kind in kinds if kind in ("process", "namespace", "mount", "cgroup", "device"))
        pids = {role: server.process.pid for role, server in cluster.roles.items()}
        for role, pid in (pids | {"store": wait_for(lambda: host.store(cluster.data_dir)).pid}).items():
            figures[f"{role}: descriptors"] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            [kib] = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            figures[f"{role}: MiB of memory"] = int(kib) >> 10
        files = {path: size for path, size in host.files(cluster.data_dir).items() if not path.startswith(NOT_COUNTED)}
        # The first pause makes this folder, which then stays.
        files.pop("paused", None)
        figures.update(
            f"files in {Path(path).parent}" if "/" in path else path for path in files if path.count("/") < 3
        )
        figures["MiB of disk"] = sum(files.values()) >> 20
        return cls(figures)

    @classmethod
    def at_rest(cls, cluster: Cluster) -> "Level":
        """Once no VM is left, and the files have stayed the same for a few seconds."""
        wait_for(lambda: not host.vmms())
        seen = []

        def is_steady() -> bool:
            seen.append(host.files(cluster.data_dir).keys())
            return seen[-30:] == [seen[-1]] * 30

        wait_for(is_steady, 120)
        return cls.take(cluster)

    def wait_until_restored(self, cluster: Cluster, timeout: float) -> "Level":
        def gains(now: Level) -> dict[str, int]:
            gained = (now.figures - self.figures).items()
            return {name: gain for name, gain in gained if gain > SPARE.get(name.split(": ")[-1], 0)}

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not gains(Level.take(cluster)), timeout)
        now = Level.take(cluster)
        print(*sorted(host.files(cluster.data_dir)) if gains(now) else (), sep="\n")
        assert not gains(now), f"the node has gained {gains(now)}"
        return now
