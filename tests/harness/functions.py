"""Deploys functions as a user does, and calls them."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx

from .node import Node
from .setup import ROOT, wait_for

# Small guests boot and are captured sooner.
SMALL = ("--cpus", "1", "--memory", "512")
# How `server()` is run.
SERVE = ("--cmd", "exec python3 -S app.py", "--on-restore", "/restored")


def folder(files: Mapping[str, str | bytes]) -> Path:
    path = Path(tempfile.mkdtemp(prefix="function"))
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def server() -> Path:
    """A folder with tests/guest/function_server.py."""
    path = folder({})
    shutil.copy(ROOT / "tests/guest/function_server.py", path / "app.py")
    return path


def secret() -> tuple[str, str]:
    """The flag that gives a function some secret."""
    return "--secret", f"WORD=@{folder({'word': 'sesame'})}/word"


class Function:
    """One of the operator's. It is deleted at the end of a `with`."""

    def __init__(self, node: Node, name: str) -> None:
        self.node, self.name, self.api = node, name, f"/functions/{name}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self.node.http.delete(self.api).status_code in (204, 404)

    def cli(self, verb: str, *args: str | Path, check: bool = True) -> subprocess.CompletedProcess[bytes]:
        return self.node.cli("fn", verb, self.name, *args, check=check)

    def deploy(self, *args: str | Path) -> int:
        """Returns the version's number."""
        return int(json.loads(self.cli("deploy", *args, *SMALL).stdout)["version"])

    def set(self, **settings: object) -> None:
        self.node.http.patch(self.api, json=settings).raise_for_status()

    def call(self, path: str = "/", method: str = "GET", **more: Any) -> httpx.Response:
        return self.node.http.request(method, f"/fn/{self.name}{path}", **more)

    def ask(self, path: str = "/", method: str = "GET", **more: Any) -> Any:
        """The JSON of a reply that must be a success."""
        reply = self.call(path, method, **more)
        assert reply.is_success, f"{reply.status_code}: {reply.text}"
        return reply.json()

    def read(self, route: str = "", **params: str) -> Any:
        return self.node.http.get(self.api + route, params=params).raise_for_status().json()

    def log(self) -> str:
        return "\n".join(line["message"] for line in self.read("/logs")["lines"])

    def wait_until(self, **instances: int) -> None:
        wait_for(lambda: instances.items() <= self.read()["instances"].items())

    def scale_to_zero(self) -> None:
        before = self.read()["settings"]
        self.set(dropAfter=1)
        # The count is a runner's last report, and an instance is reported as it arrives.
        self.wait_until(starting=0, running=0, paused=0)
        self.set(dropAfter=before["dropAfter"])

    def defer(self, path: str, body: str = "") -> str:
        """Stores an invocation, and returns its route."""
        reply = self.node.http.post(f"{self.api}/invocations", params={"path": path}, content=body)
        assert reply.status_code == 202, reply.text
        return f"/invocations/{reply.json()['invocationID']}"

    def outcome(self, route: str) -> Any:
        return wait_for(lambda: (it := self.read(route))["status"] in ("succeeded", "failed") and it, 120)
