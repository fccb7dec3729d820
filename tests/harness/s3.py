"""SeaweedFS as a real S3 server, behind a proxy that counts what is downloaded and can go wrong.

with S3() as s3:
    node = new_node(s3.config())
"""

import contextlib
import http.client
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, Self

from .setup import ROOT

# For a node whose settings have no key, so that the usual chain finds this one and asks nobody else.
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "sesame", "AWS_EC2_METADATA_DISABLED": "true"}


@dataclass
class Fault:
    """What goes wrong with the requests whose method and path contain `match`: with each `every`-th of them.

    `down` answers 503, `deny` answers 403, `hang_up` answers nothing, `slow` answers after `delay` seconds, `cut` hangs
    up in the middle of the body, `flip` changes a byte in each KiB of it, and `flip_upload` does that to the request's.
    """

    kind: Literal["down", "deny", "hang_up", "slow", "cut", "flip", "flip_upload"]
    match: str = ""
    every: int = 1
    delay: float = 0.2
    seen: int = 0
    hits: int = 0


class S3:
    def __init__(self) -> None:
        self._process = subprocess.Popen([ROOT / "scripts/seaweedfs"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout
        self.server_port = int(self._process.stdout.readline() or 0)
        assert self.server_port, "SeaweedFS did not start"
        self.faults: list[Fault] = []
        # The method and path of each request, with the length of the answer's body.
        self.requests: list[tuple[str, int]] = []
        self._proxy = _Proxy(("127.0.0.1", 0), _Handler)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._proxy.shutdown()
        self._proxy.server_close()
        self._process.communicate()

    def config(self, prefix: str = "", with_key: bool = True) -> str:
        """The `[repository]` section of a node's file, which more keys may follow. By default it is a new one."""
        key = 'access_key_id = "tester"\nsecret_access_key = "sesame"\n' if with_key else ""
        return (
            f'[repository]\nbackend = "s3"\nendpoint = "http://127.0.0.1:{self._proxy.server_port}"\n'
            f'path_style = true\nbucket = "hotbed"\nregion = "us-east-1"\n'
            f'prefix = "{prefix or uuid.uuid4().hex}"\n{key}'
        )

    @property
    def downloaded(self) -> int:
        return sum(size for _, size in self.requests)

    @contextlib.contextmanager
    def failing(self, *faults: Fault) -> Iterator[None]:
        self.faults = list(faults)
        try:
            yield
        finally:
            self.faults = []


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256
    s3: S3

    def handle_error(self, *_: object) -> None:
        """A client that has given up is no news."""


def _flipped(data: bytes) -> bytes:
    changed = bytearray(data)
    changed[::1024] = bytes(byte ^ 1 for byte in changed[::1024])
    return bytes(changed)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Proxy

    def forward(self) -> None:
        s3, line, kinds = self.server.s3, f"{self.command} {self.path}", set()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for fault in (fault for fault in s3.faults if fault.match in line):
            fault.seen += 1
            if fault.seen % fault.every == 0:
                fault.hits += 1
                kinds.add(fault.kind)
                time.sleep(fault.delay if fault.kind == "slow" else 0)
        self.close_connection = bool(kinds & {"hang_up", "cut"})
        if "hang_up" in kinds:
            return
        status, headers, answer = 403 if "deny" in kinds else 503, list[tuple[str, str]](), b""
        if not kinds & {"down", "deny"}:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", s3.server_port, timeout=120)) as server:
                sent = _flipped(body) if "flip_upload" in kinds else body
                server.request(self.command, self.path, sent or None, dict(self.headers))
                reply = server.getresponse()
                status, headers, answer = reply.status, reply.getheaders(), reply.read()
        s3.requests.append((line, len(answer)))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(
            answer[: len(answer) // 2] if "cut" in kinds else _flipped(answer) if "flip" in kinds else answer
        )

    do_GET = do_PUT = do_DELETE = forward
