"""Kills the processes of a node and takes its repository away, and keeps count of the losses that this excuses."""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter

from .. import host
from ..cluster import ROLES, Cluster
from ..setup import wait_for

VICTIMS = (*ROLES, "store", "egress", "repository", "vmm")


class Chaos:
    """Only the death of its own VMM may cost a sandbox."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.rng = cluster, random.Random(seed)
        self.kills: Counter[str] = Counter()
        self.losses = 0
        self._next: list[str] = []
        self._lock = threading.Lock()

    def strike(self) -> None:
        """Strikes one part, and returns once the node is whole again. The kinds take turns, in any order."""
        self._next = self._next or self.rng.sample(VICTIMS, len(VICTIMS))
        victim, data_dir = self._next.pop(), self.cluster.data_dir
        self.kills[victim] += 1
        if victim in ROLES:
            self.cluster.restart(victim)
        elif victim == "store":
            host.kill_store(data_dir)
        elif victim == "repository":
            away = (data_dir / "repository").rename(data_dir / "unmounted")
            time.sleep(self.rng.uniform(2, 6))
            away.rename(data_dir / "repository")
        else:
            process = self.rng.choice(wait_for(lambda: host.vmms() if victim == "vmm" else host.egress(data_dir)))
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def excuses(self, message: str) -> bool:
        """Whether a sandbox may be lost for this reason."""
        with self._lock:
            self.losses += 1
            return "it was lost" in message and "VMM" in message and self.losses <= self.kills["vmm"]
