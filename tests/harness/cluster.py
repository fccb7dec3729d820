"""One node with each role in a process of its own."""

import os
import signal
from collections.abc import Mapping

import httpx

from . import host
from .node import START_TIMEOUT, Node, Server
from .setup import wait_for

ROLES = ("runner", "edge", "pool-manager")


class Cluster(Node):
    """`hotbed runner`, `hotbed edge` and `hotbed pool-manager` on one data directory."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        free = (f"127.0.0.1:{port}" for port in host.free_ports(6))
        self.addresses, self.metrics = ({role: next(free) for role in ROLES} for _ in range(2))
        manager = f'pool_manager = "{self.addresses["pool-manager"]}"\n'
        super().__init__(f"[edge]\n{manager}[runner]\n{manager}", env)
        self.roles: dict[str, Server] = {}

    def start(self) -> None:
        """Starts each role that does not run, and waits until the runner serves and the node is healthy."""
        for role, address in self.addresses.items():
            if role not in self.roles or not self.roles[role].running:
                self.roles[role] = self.spawn(role, "--listen", address, "--metrics-listen", self.metrics[role])
        self.server = self.roles["runner"]

        # The pool manager stays healthy on a dead runner's last report, so the runner itself is asked.
        def is_serving() -> bool:
            for role in self.roles.values():
                role.assert_running()
            return self._runner_offers_base()

        wait_for(is_serving, START_TIMEOUT)
        self.attach(f"http://{self.addresses['edge']}", *self.roles.values())

    def restart(self, role: str, how: signal.Signals = signal.SIGKILL) -> None:
        self.roles[role].stop(how)
        self.start()

    def close_roles(self) -> None:
        """Stops each role, and then the processes that outlive a runner."""
        assert not any(role.stop() for role in self.roles.values())
        for helper in filter(None, [host.store(self.data_dir), *host.egress(self.data_dir)]):
            os.kill(helper.pid, signal.SIGTERM)
        wait_for(lambda: not host.store(self.data_dir) and not host.egress(self.data_dir))

    def _runner_offers_base(self) -> bool:
        try:
            token = (self.data_dir / "cluster-token").read_text().strip()
            url, headers = f"http://{self.addresses['runner']}/v1/report", {"Authorization": f"Bearer {token}"}
            report = httpx.get(url, headers=headers, trust_env=False).raise_for_status().json()
        except (FileNotFoundError, httpx.HTTPError):
            return False
        return any(held["builtin"] for held in report["snapshots"])
