"""Kills the processes of a node, and keeps count of the losses that this excuses."""

import contextlib
import os
import random
import signal
import threading
from collections import Counter

from .. import host
from ..cluster import ROLES, Cluster
from ..setup import wait_for

VICTIMS = (*ROLES, "store", "vmm")


class Chaos:
    """Only the death of its VMM or of the store may cost a sandbox. That of a role may cost nothing."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster, self.rng = cluster, random.Random(seed)
        self.kills: Counter[str] = Counter()
        self.losses: Counter[str] = Counter()
        # Odd from before a kill of the store until the next one serves.
        self.store_era = 0
        self._next: list[str] = []
        self._lock = threading.Lock()

    def strike(self) -> None:
        """Kills one process, and returns once the node is whole again. The kinds take turns, in any order."""
        self._next = self._next or self.rng.sample(VICTIMS, len(VICTIMS))
        victim = self._next.pop()
        self.kills[victim] += 1
        if victim in ROLES:
            self.cluster.restart(victim)
        elif victim == "vmm":
            vmm = self.rng.choice(wait_for(host.vmms))
            with contextlib.suppress(ProcessLookupError):
                os.kill(vmm.pid, signal.SIGKILL)
        else:
            old = wait_for(lambda: host.store(self.cluster.data_dir))
            self.store_era += 1
            os.kill(old.pid, signal.SIGKILL)
            wait_for(lambda: (new := host.store(self.cluster.data_dir)) and new.pid != old.pid)
            self.store_era += 1

    def excuses(self, message: str, alive_in: int) -> bool:
        """Whether a sandbox may be lost for this reason, given the `store_era` in which it last answered."""
        with self._lock:
            if "it was lost" not in message:
                return False
            if alive_in % 2 == 1 or alive_in != self.store_era:
                self.losses["store"] += 1
                return True
            self.losses["vmm"] += 1
            return "VMM" in message and self.losses["vmm"] <= self.kills["vmm"]
