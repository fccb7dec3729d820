"""Calls that are sent until the node answers them."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from ..envd import STREAM_TYPE, bash, frame, messages, output
from ..node import Node
from ..setup import SLOWDOWN

T = TypeVar("T")
PATIENCE_S = 180 * SLOWDOWN
LIFETIME = {"timeout": 7200}


class Gone(Exception):
    """The API has answered 404, with this message."""


class Again(Exception):
    """The call failed in a way that a fault explains."""


def persist(attempt: Callable[[], T]) -> T:
    """A node that keeps failing after its faults are over fails the soak."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return attempt()
        except (Again, httpx.TransportError) as error:
            assert time.monotonic() < deadline, f"after {PATIENCE_S} s a call still fails: {error!r}"
            time.sleep(0.2)


class Caller:
    def __init__(self, node: Node) -> None:
        self.http = httpx.Client(base_url=node.url, headers=node.http.headers, timeout=PATIENCE_S, trust_env=False)

    def once(self, method: str, path: str, *accepted: int, **more: Any) -> httpx.Response:
        reply = self.http.request(method, path, **more)
        if reply.is_success or reply.status_code in accepted:
            return reply
        if reply.status_code == 404:
            raise Gone(reply.json()["message"])
        assert reply.status_code >= 500 or reply.status_code in (409, 412, 429), f"{method} {path}: {reply.text}"
        raise Again(f"{method} {path}: {reply.text}")

    def api(self, method: str, path: str, *accepted: int, **more: Any) -> httpx.Response:
        return persist(lambda: self.once(method, path, *accepted, **more))

    def inside(self, name: str, call: Callable[[dict[str, str]], T]) -> T:
        """Resumes the sandbox if need be, and gives `call` the headers that lead to its envd."""

        def attempt() -> T:
            token = self.once("POST", f"/sandboxes/{name}/connect", json=LIFETIME).json()["envdAccessToken"]
            return call({"E2b-Sandbox-Id": name, "E2b-Sandbox-Port": "49983", "X-Access-Token": token})

        return persist(attempt)

    def run(self, name: str, script: str, confirm: bool = True) -> str:
        """What a script prints. It must succeed, unless the guest is dying under it."""

        def attempt(headers: dict[str, str]) -> tuple[str | None, str]:
            headers |= {"Content-Type": STREAM_TYPE}
            heard = []
            call = self.http.stream("POST", "/process.Process/Start", content=frame(bash(script)), headers=headers)
            with call as reply, contextlib.suppress(AssertionError):
                heard = list(messages(reply)) if reply.is_success else []
            ends = [message["event"]["end"] for message in heard if "end" in message.get("event", {})]
            if not ends:
                raise Again(f"a command in {name} has no end: {reply.status_code} {heard[-1:]}")
            printed = output(heard).decode() if ends[0].get("exitCode", 0) == 0 else None
            return printed, output(heard, "stderr").decode()

        printed, problem = self.inside(name, attempt)
        if printed is None:
            assert confirm, f"{script[:200]} failed in {name}: {problem}"
            # Between the store's death and its own, a guest's disk fails. The next call then finds it lost.
            time.sleep(2 * SLOWDOWN)
            return self.run(name, script, confirm=False)
        return printed
