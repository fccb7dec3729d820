"""A real cluster on one machine: PostgreSQL, SeaweedFS, two edges, two pool managers and three runners.

Each has a network namespace and a data directory of its own. Clients reach the edges through a balancer.
"""

import contextlib
import json
import os
import secrets
import signal
from collections.abc import Iterator
from typing import Any

import httpx

from . import host
from .balancer import Balancer
from .lan import Host, Lan, run
from .node import START_TIMEOUT, Node
from .services import Bucket, Postgres
from .setup import wait_for

PORTS = {"edge": 8080, "pool-manager": 9090, "runner": 9091}
LOST_AFTER_S = 20


class Member(Node):
    """One role on one host."""

    def __init__(self, role: str, where: Host, config: str) -> None:
        super().__init__(config)
        self.role, self.host, self.within = role, where, where.within
        self.address = f"{where.ip}:{PORTS[role]}"

    def start(self) -> None:
        """Starts it, and does not wait."""
        self.server = self.spawn(self.role, "--listen", self.address)

    def close(self) -> None:
        if self.servers and self.server.running:
            assert self.stop() == 0, self.log[-4000:]
        # The VMs and the store outlive a runner, and `hotbed up` is not for a host of a cluster.
        for process in host.processes():
            if any(str(self.data_dir) in argument for argument in process.args):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        self.http.close()

    @property
    def id(self) -> str:
        return (self.data_dir / "node-id").read_text().strip()


class Fleet(Node):
    """As a `Node`, it is what clients see."""

    def __init__(self) -> None:
        super().__init__()
        self.token = secrets.token_hex(32)
        self._stack = contextlib.ExitStack()

    def start(self) -> None:
        stack, lan = self._stack, Lan(self._stack)
        self.postgres = stack.enter_context(contextlib.closing(Postgres(lan.host())))
        self.bucket = stack.enter_context(contextlib.closing(Bucket(lan.host())))
        hosts = {role: [lan.host() for _ in range(3 if role == "runner" else 2)] for role in PORTS}
        managers = [f"{where.ip}:{PORTS['pool-manager']}" for where in hosts["pool-manager"]]
        self.config = (
            f'cluster_token = "{self.token}"\nsecret_key = "{secrets.token_hex(32)}"\n'
            f'pool_managers = {json.dumps(managers)}\n[pool_manager]\ndatabase_url = "{self.postgres.url}"\n'
            f"pool_size = 3\nlease_s = 4\nlost_after_s = {LOST_AFTER_S}\n{self.bucket.config}"
        )
        self.edges, self.managers, self.runners = (
            [stack.enter_context(contextlib.closing(Member(role, where, self.config))) for where in hosts[role]]
            for role in PORTS
        )
        self.members = [*self.managers, *self.runners, *self.edges]
        for member in self.members:
            member.start()
        edges = [(edge.host.ip, PORTS["edge"]) for edge in self.edges]
        self.balancer = stack.enter_context(contextlib.closing(Balancer(edges)))
        keys = [manager.data_dir / "api-key" for manager in self.managers]
        wait_for(lambda: self._assert_running() and any(key.exists() for key in keys))
        self.data_dir = next(key.parent for key in keys if key.exists())
        self.attach(self.balancer.url, *(member.server for member in self.members))
        for edge in self.edges:
            edge.url, edge.api_key = f"http://{edge.address}", self.api_key
            edge.http.base_url, edge.http.headers = httpx.URL(edge.url), self.http.headers
        self.server = self.runners[0].server
        self.wait_until_whole()

    def close(self) -> None:
        self.http.close()
        self._stack.close()

    def statuses(self) -> dict[str, str]:
        """Each runner's status, by its address. Empty while no pool manager answers."""
        with contextlib.suppress(httpx.HTTPError):
            return {node["address"]: node["status"] for node in self.http.get("/nodes").raise_for_status().json()}
        return {}

    def wait_until_whole(self) -> None:
        """Waits until every role runs, and each runner is ready."""
        ready = {runner.address: "ready" for runner in self.runners}
        wait_for(lambda: self._assert_running() and self.statuses() == ready, START_TIMEOUT)

        def offers_base(runner: Member) -> bool:
            return any(held["builtin"] for held in (self.ask(runner, "/v1/report") or {}).get("snapshots", []))

        wait_for(lambda: all(map(offers_base, self.runners)), START_TIMEOUT)

    @property
    def holder(self) -> Member:
        """The pool manager that has the lease."""
        address = wait_for(lambda: self.postgres.ask("SELECT holder FROM lease"))
        return next(manager for manager in self.managers if manager.address == address)

    def runner_of(self, sandbox_id: str) -> Member:
        node_id = self.http.get(f"/sandboxes/{sandbox_id}").raise_for_status().json()["clientID"]
        return next(runner for runner in self.runners if runner.id == node_id)

    def ask(self, runner: Member, path: str, method: str = "GET") -> Any:
        """Calls a runner from its own host, where no TLS is needed. None if there is no answer in JSON."""
        curl = ("curl", "-sf", "-m", "20", "-X", method, "-H", f"Authorization: Bearer {self.token}")
        with contextlib.suppress(AssertionError, ValueError):
            return json.loads(run(*runner.within, *curl, f"http://{runner.address}{path}"))
        return None

    @contextlib.contextmanager
    def only(self, runner: Member) -> Iterator[None]:
        """Cordons the other runners."""
        others = [other.id for other in self.runners if other is not runner]
        try:
            for other in others:
                self.cli("node", "cordon", other)
            yield
        finally:
            for other in others:
                self.cli("node", "uncordon", other)

    def restart_runners(self, **variables: str) -> None:
        """With these variables, or without those that are empty."""
        for runner in self.runners:
            runner.stop()
            runner.variables.update(variables)
            runner.start()
        self.wait_until_whole()

    def _assert_running(self) -> bool:
        for member in self.members:
            member.server.assert_running()
        return True
