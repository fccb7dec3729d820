"""A client that keeps a cluster busy, and tells a ledger what it was answered."""

import contextlib
import random
import uuid
from collections import Counter
from typing import Any

import httpx

from .envd import STREAM_TYPE, bash, frame, messages, output
from .ledger import History, Ledger
from .node import Node

MAX_SANDBOXES = 2
MAX_SNAPSHOTS = 2
PORT = {"E2b-Sandbox-Port": "49983"}


class Client:
    """Its sandboxes are its own, so it knows what each must hold. No call raises for a failure of the cluster's."""

    def __init__(self, node: Node, ledger: Ledger, seed: int) -> None:
        self.http = httpx.Client(base_url=node.url, headers=node.http.headers, timeout=30, trust_env=False)
        self.ledger, self.rng = ledger, random.Random(seed)
        # With their tokens.
        self.living: dict[str, str] = {}
        self.snapshots: list[str] = []
        # The calls that were acknowledged.
        self.done: Counter[str] = Counter()

    def step(self) -> None:
        if len(self.living) < MAX_SANDBOXES:
            self.create(self.rng.choice(["base", *self.snapshots]))
            return
        name, draw = self.rng.choice(sorted(self.living)), self.rng.random()
        if self.ledger.sandboxes[name].deleted or draw < 0.1:
            self.delete(name)
        elif draw < 0.25:
            self.commit(name)
        elif draw < 0.3 and len(self.snapshots) < MAX_SNAPSHOTS:
            self.snapshot(name)
        elif self.connect(name):
            for _ in range(3):
                self.append(name)

    def create(self, template: str) -> str | None:
        made = self._call("create", "/v2/sandboxes", {"templateID": template, "timeout": 3600})
        if made is None:
            return None
        name = str(made["sandboxID"])
        self.ledger.sandboxes[name] = self.ledger.snapshots.get(template, History()).copy()
        self.living[name] = made["envdAccessToken"]
        return name

    def connect(self, name: str) -> bool:
        # From here on it may have run, unless the answer is that it is gone.
        answer = self._call("connect", f"/sandboxes/{name}/connect", {"timeout": 3600}, name)
        self.ledger.sandboxes[name].committed = False
        return answer is not None

    def commit(self, name: str) -> None:
        if self._call("pause", f"/sandboxes/{name}/pause", {"durability": "committed"}, name) is not None:
            self.ledger.sandboxes[name].committed = True

    def snapshot(self, name: str) -> None:
        if taken := self._call("snapshot", f"/sandboxes/{name}/snapshots", {}, name):
            self.ledger.snapshots[taken["snapshotID"]] = self.ledger.sandboxes[name].copy()
            self.snapshots.append(taken["snapshotID"])

    def delete(self, name: str) -> None:
        # A delete would hide that it had been forgotten.
        if self._call("get", f"/sandboxes/{name}", None, name, "GET") is not None:
            self.ledger.sandboxes[name].deleted = True
            if self._call("delete", f"/sandboxes/{name}", None, name, "DELETE") is not None:
                del self.living[name]

    def append(self, name: str) -> bool:
        history, entry = self.ledger.sandboxes[name], uuid.uuid4().hex[:6]
        headers = {"E2b-Sandbox-Id": name, "X-Access-Token": self.living[name], "Content-Type": STREAM_TYPE}
        request = frame(bash(f"echo {entry} >>log; echo $(<log) end"))
        log: list[str] = []
        with contextlib.suppress(httpx.HTTPError, AssertionError):
            call = self.http.stream("POST", "/process.Process/Start", content=request, headers=headers | PORT)
            with call as reply:
                log = output(list(messages(reply))).decode().split() if reply.is_success else []
        if log[-1:] != ["end"]:
            history.doubtful.add(entry)
            return False
        history.acknowledged.append(entry)
        self.ledger.saw_log(name, history, log[:-1])
        self.done["append"] += 1
        return True

    def _call(self, what: str, path: str, body: object, about: str = "", method: str = "POST") -> Any:
        """The body of a success."""
        with contextlib.suppress(httpx.HTTPError):
            reply = self.http.request(method, path, json=body)
            if reply.is_success:
                self.done[what] += 1
                return reply.json() if reply.content else {}
            if reply.status_code == 404 and about:
                # Only a read gives the reason.
                said = self.http.get(f"/sandboxes/{about}")
                if said.status_code == 404:
                    self.ledger.saw_gone(about, said.json()["message"])
                    del self.living[about]
            elif reply.status_code == 404:
                self.ledger.violations.append(f"a committed snapshot is lost: {reply.text}")
        return None
