"""Speaks to a sandbox's envd without an SDK, for what the SDKs do not send or do not show."""

import base64
import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any

import httpx
from e2b import Sandbox

from .node import Node
from .setup import SLOWDOWN

Message = dict[str, Any]
STREAM_TYPE = "application/connect+json"


def frame(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(body)) + body


def bash(script: str, **more: Any) -> Message:
    """The request that starts a script."""
    return {"process": {"cmd": "/bin/bash", "args": ["-c", script]}, "stdin": False, **more}


def output(messages: list[Message], stream: str = "stdout") -> bytes:
    pieces = (message.get("event", {}).get("data", {}).get(stream, "") for message in messages)
    return b"".join(map(base64.b64decode, pieces))


def peak_memory_mib(sandbox: Sandbox) -> float:
    """The most that envd has held since the guest booted."""
    fields = dict(line.split(":", 1) for line in sandbox.files.read("/proc/1/status").splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


class Envd(httpx.Client):
    def __init__(self, node: Node, sandbox: Sandbox) -> None:
        token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
        super().__init__(base_url=node.url, headers=headers, timeout=120 * SLOWDOWN, trust_env=False)

    def call(self, method: str, message: Message) -> httpx.Response:
        return self.post(_path(method), json=message)

    @contextlib.contextmanager
    def open(
        self, method: str, request: Message | bytes, headers: dict[str, str] | None = None
    ) -> Iterator[Iterator[Message]]:
        """A stream that is read only as far as the caller takes it. Its last message is that of the end frame."""
        content = request if isinstance(request, bytes) else frame(request)
        headers = {"Content-Type": STREAM_TYPE, **(headers or {})}
        with self.stream("POST", _path(method), content=content, headers=headers) as response:
            assert (response.status_code, response.headers["Content-Type"]) == (200, STREAM_TYPE)
            yield messages(response)

    def read_all(self, method: str, request: Message | bytes, headers: dict[str, str] | None = None) -> list[Message]:
        with self.open(method, request, headers) as stream:
            return list(stream)


def _path(method: str) -> str:
    """`Process/Start` is short for `/process.Process/Start`."""
    return f"/{method.split('/')[0].lower()}.{method}"


def messages(response: httpx.Response) -> Iterator[Message]:
    pending, flag = b"", 0
    for piece in response.iter_raw():
        pending += piece
        while len(pending) >= 5 and len(pending) >= (end := 5 + int.from_bytes(pending[1:5])):
            assert flag == 0, "a frame follows the end frame"
            flag, message, pending = pending[0], json.loads(pending[5:end]), pending[end:]
            yield message
    assert (flag, pending) == (2, b""), "the stream has no end frame"
