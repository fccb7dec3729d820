"""A client with sandboxes, snapshots and a template of its own, which knows what each of them must hold."""

import contextlib
import hashlib
import random
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import httpx

from ..setup import wait_for
from .caller import LIFETIME, Again, Caller, Gone, persist
from .chaos import Chaos
from .contents import UPLOADED, Contents

MAX_SANDBOXES = 3
MAX_SNAPSHOTS = 2
STEP = {"type": "RUN", "args": ["seq 1000 >/home/user/built"]}


@dataclass
class Box:
    name: str
    contents: Contents
    # Whether it is paused on disk and has not been asked to run since. Nothing excuses its loss then.
    is_safe: bool = False


class Worker:
    def __init__(self, chaos: Chaos, function: str, seed: int) -> None:
        self.chaos, self.function, self.rng = chaos, function, random.Random(seed)
        self.caller, self.label = Caller(chaos.cluster), f"soak{seed}"
        self.boxes: list[Box] = []
        # With the sandbox that each was taken of.
        self.snapshots: dict[str, tuple[str, Contents]] = {}
        # The bodies of the asynchronous invocations that were acknowledged, by their routes.
        self.deferred: dict[str, bytes] = {}
        self.done: Counter[str] = Counter()
        weights: dict[Callable[[Box], None], int] = {
            **{self.write: 5, self.upload: 2, self.pause: 5, self.expire: 1, self.fork: 3, self.snapshot: 2},
            **{self.roll_back: 2, self.restrict: 1, self.kill: 3, self.invoke: 2, self.defer: 1, self.build: 1},
        }
        self.operations = list(weights)
        self._deck = [operation for operation, weight in weights.items() for _ in range(weight)]

    def step(self, operation: Callable[[Box], None] | None = None) -> None:
        if not self.boxes or (len(self.boxes) < MAX_SANDBOXES and self.rng.random() < 0.3):
            self.create(self.rng.choice(["base", *self.snapshots]))
        if self.boxes:
            self._on(self.rng.choice(self.boxes), operation or self.rng.choice(self._deck))

    def finish(self) -> None:
        """Checks all that it was promised, and then deletes all that it has asked for, answered or not."""
        for name in list(self.snapshots):
            self.create(name)
        for box in list(self.boxes):
            self._on(box, self.kill)
        self._collect(len(self.deferred))
        self._kill_strays()
        for snapshot in self.caller.api("GET", "/snapshots").json():
            if f"/{self.label}-" in snapshot["snapshotID"]:
                self._delete(snapshot["snapshotID"])
        self.snapshots.clear()

    def create(self, template: str) -> None:
        body, key = {"templateID": template, "metadata": {"worker": self.label}, **LIFETIME}, uuid.uuid4().hex
        reply = self.caller.api("POST", "/v2/sandboxes", 422, json=body, headers={"Idempotency-Key": key})
        if reply.is_success:
            self.done["create"] += 1
            self._adopt(reply.json(), self.snapshots.get(template, ("", Contents()))[1])

    def check(self, box: Box) -> None:
        script, expected = box.contents.check()
        found = self._run(box, script)
        assert found == expected, f"{box.name} holds\n{found}and not\n{expected}"

    def write(self, box: Box) -> None:
        contents, script = box.contents.change(self.rng)
        self._run(box, script)
        box.contents = contents
        self.check(box)

    def upload(self, box: Box) -> None:
        self.write(box)
        data = self.rng.randbytes(self.rng.randrange(1 << 20))

        def attempt(headers: dict[str, str]) -> str:
            # Each attempt has a path of its own, since one whose answer was lost may still be writing.
            path = {"path": f"{UPLOADED}.{uuid.uuid4().hex}"}
            raw = headers | {"Content-Type": "application/octet-stream"}
            sent = self.caller.http.post("/files", params=path, content=data, headers=raw)
            back = self.caller.http.get("/files", params=path, headers=headers) if sent.is_success else sent
            if not back.is_success:
                raise Again(back.text)
            assert back.content == data, f"a download from {box.name} differs from the upload"
            return path["path"]

        path = self.caller.inside(box.name, attempt)
        self._run(box, f"exec 9>>/dev/shm/turn; flock 9; test ! -e {path} || mv {path} {UPLOADED}")
        box.contents = replace(box.contents, uploaded=data)

    def pause(self, box: Box) -> None:
        body = self.rng.choice([{}, {}, {"durability": "resident"}, {"durability": "committed"}])
        reply = self.caller.api("POST", f"/sandboxes/{box.name}/pause", 409, json=body)
        box.is_safe |= reply.is_success and body.get("durability") != "resident"

    def expire(self, box: Box) -> None:
        self.caller.api("POST", f"/sandboxes/{box.name}/timeout", 409, json={"timeout": 0})
        wait_for(lambda: self.caller.api("GET", f"/sandboxes/{box.name}").json()["state"] == "paused")

    def fork(self, box: Box) -> None:
        if len(self.boxes) >= MAX_SANDBOXES:
            self._on(next(other for other in self.boxes if other is not box), self.kill)
        self.check(box)
        for child in self.caller.api("POST", f"/sandboxes/{box.name}/fork", json=LIFETIME).json():
            if "sandbox" in child:
                self._adopt(child["sandbox"], box.contents)
        self._kill_strays()

    def snapshot(self, box: Box) -> None:
        if len(self.snapshots) >= MAX_SNAPSHOTS:
            self._delete(oldest := next(iter(self.snapshots)))
            del self.snapshots[oldest]
        self.check(box)
        path = f"/sandboxes/{box.name}/snapshots"
        taken = persist(lambda: self.caller.once("POST", path, json={"name": f"{self.label}-{uuid.uuid4().hex}"}))
        self.snapshots[taken.json()["snapshotID"]] = box.name, box.contents

    def roll_back(self, box: Box) -> None:
        if all(source != box.name for source, _ in self.snapshots.values()):
            self.snapshot(box)
            self.write(box)
        name, contents = next((name, it) for name, (source, it) in self.snapshots.items() if source == box.name)
        self._expose(box)
        self.caller.api("POST", f"/sandboxes/{box.name}/rollback", json={"snapshotID": name, **LIFETIME})
        box.contents = contents
        self.check(box)

    def restrict(self, box: Box) -> None:
        self.check(box)
        rules = {"denyOut": [f"203.0.113.{self.rng.randrange(256)}/32"]}
        self.caller.api("PUT", f"/sandboxes/{box.name}/network", json=rules)
        assert self.caller.api("GET", f"/sandboxes/{box.name}").json()["network"]["denyOut"] == rules["denyOut"]

    def kill(self, box: Box) -> None:
        self.check(box)
        self.caller.api("DELETE", f"/sandboxes/{box.name}", 404)
        self.boxes.remove(box)

    def invoke(self, _: Box) -> None:
        body = self.rng.randbytes(self.rng.randrange(100_000))
        reply = self.caller.api("POST", f"/fn/{self.function}/", content=body)
        assert reply.json()["body"] == hashlib.md5(body).hexdigest()

    def defer(self, _: Box) -> None:
        body, route = self.rng.randbytes(100), f"/functions/{self.function}/invocations"
        key = {"Idempotency-Key": uuid.uuid4().hex}
        stored = self.caller.api("POST", route, params={"path": "/"}, content=body, headers=key)
        self.deferred[f"{route}/{stored.json()['invocationID']}"] = body
        self._collect(len(self.deferred) - 3)

    def build(self, _: Box) -> None:
        """A kill may fail it. If it is ready, its sandboxes must have what its step wrote."""
        name = f"{self.label}-built"
        with contextlib.suppress(Again, httpx.TransportError):
            opened = self.caller.once("POST", "/v3/templates", json={"name": name, "cpuCount": 1, "memoryMB": 512})
            route = f"/templates/{name}/builds/{opened.json()['buildID']}"
            self.caller.once("POST", f"/v2{route}", json={"fromTemplate": "base", "steps": [STEP]})

            def outcome() -> Any:
                return {self.caller.api("GET", f"{route}/status").json()["status"]} & {"ready", "error"}

            if wait_for(outcome, 300) == {"ready"}:
                before = len(self.boxes)
                self.create(name)
                for box in self.boxes[before:]:
                    self._on(box, self.use_build)
        self._delete(name)

    def use_build(self, box: Box) -> None:
        assert self._run(box, "wc -l <built") == "1000\n"
        self.kill(box)

    def _on(self, box: Box, operation: Callable[[Box], None]) -> None:
        route = f"/sandboxes/{box.name}"
        try:
            operation(box)
        except Gone:
            # Only a read gives the reason, and only from the runner's next report on.
            [said] = wait_for(lambda: [it] if (it := self.caller.api("GET", route, 404)).status_code == 404 else [])
            message = said.json()["message"]
            assert not box.is_safe, f"a pause that was on disk is lost: {message}"
            assert self.chaos.excuses(message), f"no kill explains that {message}"
            self.boxes.remove(box)
        else:
            self.done[operation.__name__] += 1

    def _expose(self, box: Box) -> None:
        if box.is_safe:
            assert self.caller.api("GET", f"/sandboxes/{box.name}").json()["state"] == "paused"
            box.is_safe = False

    def _run(self, box: Box, script: str) -> str:
        self._expose(box)
        return self.caller.run(box.name, script)

    def _adopt(self, made: Any, contents: Contents) -> None:
        self.boxes.append(box := Box(made["sandboxID"], contents))
        self._on(box, self.check)

    def _collect(self, count: int) -> None:
        for route in list(self.deferred)[: max(count, 0)]:

            def outcome(route: str = route) -> Any:
                return {self.caller.api("GET", route).json()["status"]} & {"succeeded", "failed"}

            assert wait_for(outcome, 300) == {"succeeded"}, self.caller.api("GET", route).text
            expected = hashlib.md5(self.deferred.pop(route)).hexdigest()
            assert self.caller.api("GET", f"{route}/result").json()["body"] == expected

    def _kill_strays(self) -> None:
        """Those whose answer was lost."""
        listed = self.caller.api("GET", "/v2/sandboxes", params={"metadata": f"worker={self.label}"}).json()
        for name in {entry["sandboxID"] for entry in listed} - {box.name for box in self.boxes}:
            self.caller.api("DELETE", f"/sandboxes/{name}", 404)

    def _delete(self, template: str) -> None:
        self.caller.api("DELETE", f"/templates/{template.replace('/', '%2F')}", 404)
