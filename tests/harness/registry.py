"""Debian's docker-registry, behind a proxy that counts what is pulled and can go wrong.

    with Registry() as registry:
        name = registry.push(images.busybox(), "team/app:1")

The operator's key may pull from one on loopback as it is. For other tenants, or for plain HTTP on another address, put
`registry.settings` in the node's file.
"""

import base64
import contextlib
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal, Self
from urllib.parse import parse_qs, urlsplit

import httpx

from .images import Image, Index
from .setup import FIXTURES, wait_for

USERNAME, PASSWORD = "builder", "open:sesame"
HTPASSWD = "builder:$2y$04$GjzCbIOBJBb4CJs2wcxy5Oh6CwPmOEX81rXO/6wafAD6QYML61Lge"
BLOCK = 64 << 10


@dataclass
class Fault:
    """What goes wrong with the requests whose path contains `path`: with the next `times` of them, or with all.

    `down` answers 503, `hang_up` answers nothing, `stall` falls silent in the middle of the body, `trickle` sends ten
    bytes a second, `cut` hangs up in the middle of the body, and `flip` changes a byte in each KiB of it.
    """

    kind: Literal["down", "hang_up", "stall", "trickle", "cut", "flip"]
    path: str = ""
    times: int | None = None
    # Spares the requests for fewer bytes than this.
    min_range: int = 0
    hits: int = 0


@dataclass
class Request:
    path: str
    range: str | None
    status: int = 0
    # The bytes of the answer's body.
    sent: int = 0


class Registry:
    """`auth` makes it ask for USERNAME and PASSWORD, itself ("basic") or through a token service ("token")."""

    def __init__(
        self, address: str = "127.0.0.1", auth: Literal["basic", "token"] | None = None, tls: bool = False
    ) -> None:
        program = FIXTURES / "registry/docker-registry"
        assert program.exists(), "run scripts/fixture-registry"
        self.requests: list[Request] = []
        self.faults: list[Fault] = []
        self._auth, self._tls = auth, tls
        self._home = Path(tempfile.mkdtemp(prefix="r"))
        self._socket, self._key, self.ca_file = str(self._home / "socket"), self._home / "key", self._home / "ca.pem"
        self._proxy = _Proxy((address, 0), _Handler)
        self._proxy.registry = self
        # As in an image's name.
        self.host = f"{address}:{self._proxy.server_port}"
        if tls or auth == "token":
            self._make_certificate(address)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.ca_file, self._key)
            self._proxy.socket = context.wrap_socket(self._proxy.socket, True, do_handshake_on_connect=False)
        (self._home / "htpasswd").write_text(f"{HTPASSWD}\n")
        (self._home / "config.yml").write_text(json.dumps(self._config()))
        with (self._home / "log").open("wb") as log:
            self._process = subprocess.Popen([program, "serve", self._home / "config.yml"], stdout=log, stderr=log)
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()
        self._http = httpx.Client(transport=httpx.HTTPTransport(uds=self._socket), base_url="http://r", timeout=300)
        wait_for(self._listens)

    def _listens(self) -> bool:
        assert self._process.poll() is None, (self._home / "log").read_text()
        return os.path.exists(self._socket)

    def _make_certificate(self, address: str) -> None:
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=registry"]
        uses = ["-addext", f"subjectAltName=IP:{address}", "-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run([*request, *uses, "-out", self.ca_file, "-keyout", self._key], check=True, capture_output=True)

    def _config(self) -> dict[str, object]:
        realm = f"{'https' if self._tls else 'http'}://{self.host}/token"
        token = {"realm": realm, "service": "tests", "issuer": "tests", "rootcertbundle": str(self.ca_file)}
        ways: dict[str | None, object] = {
            None: {},
            "basic": {"htpasswd": {"realm": "tests", "path": str(self._home / "htpasswd")}},
            "token": {"token": token},
        }
        return {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self._home / "data")}},
            "http": {"net": "unix", "addr": self._socket, "relativeurls": True, "secret": "tests"},
            "auth": ways[self._auth],
        }

    def _token(self, repository: str, *actions: str) -> str:
        def encode(data: bytes) -> str:
            return base64.urlsafe_b64encode(data).decode().rstrip("=")

        now, certificate = int(time.time()), "".join(self.ca_file.read_text().splitlines()[1:-1])
        access = [{"type": "repository", "name": repository, "actions": actions}]
        claims = {"iss": "tests", "aud": "tests", "nbf": now, "exp": now + 3600, "access": access}
        text = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": [certificate]}, claims))
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", self._key], input=text.encode())
        return f"{text}.{encode(signature)}"

    @property
    def settings(self) -> str:
        """The `[registries]` section that opens it to every tenant. More keys of that section may follow."""
        if self._tls:
            return f'[registries]\nprivate = ["{self.host}"]\nca_file = "{self.ca_file}"\n'
        return f'[registries]\ninsecure = ["{self.host}"]\n'

    def push(self, image: Image | Index, name: str) -> str:
        """Stores the image as `repository` or `repository:tag`, past the proxy, and returns its full name."""
        repository, _, tag = name.partition(":")
        login = f"Bearer {self._token(repository, 'pull', 'push')}" if self._auth == "token" else _basic()
        self._http.headers["Authorization"] = login
        blobs = list(image.blobs())
        for blob in blobs:
            if ".manifest." in blob.media_type or ".index." in blob.media_type:
                version = (tag or "latest") if blob is blobs[-1] else blob.digest
                kind = {"Content-Type": blob.media_type}
                reply = self._http.put(f"/v2/{repository}/manifests/{version}", content=blob.data, headers=kind)
            elif self._http.head(f"/v2/{repository}/blobs/{blob.digest}").is_success:
                continue
            else:
                place = self._http.post(f"/v2/{repository}/blobs/uploads/").raise_for_status().headers["Location"]
                reply = self._http.put(f"{place}&digest={blob.digest}", content=blob.data)
            assert reply.is_success, reply.text
        return f"{self.host}/{name}"

    def sent(self, path: str = "") -> int:
        """The bytes that were pulled by requests whose path contains `path`, such as a layer's digest."""
        return sum(request.sent for request in list(self.requests) if path in request.path)

    @contextlib.contextmanager
    def failing(self, fault: Fault) -> Iterator[Fault]:
        self.faults.append(fault)
        try:
            yield fault
        finally:
            self.faults.remove(fault)

    def close(self) -> None:
        self._proxy.shutdown()
        self._proxy.server_close()
        self._http.close()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _basic() -> str:
    return f"Basic {base64.b64encode(f'{USERNAME}:{PASSWORD}'.encode()).decode()}"


class _Proxy(ThreadingHTTPServer):
    registry: Registry
    request_queue_size = 128
    lock = threading.Lock()

    def server_bind(self) -> None:
        # The inherited one looks the address up in the DNS.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(BaseHTTPRequestHandler):
    server: _Proxy
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _fault(self) -> str | None:
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        asked = int(last) + 1 - int(first) if first and last else 0
        with self.server.lock:
            for fault in self.server.registry.faults:
                if fault.path in self.path and asked >= fault.min_range and fault.hits != fault.times:
                    fault.hits += 1
                    return fault.kind
        return None

    def _answer(self, status: int, body: object) -> None:
        data = json.dumps(body).encode()
        self.record.status = status
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self) -> None:
        registry, fault = self.server.registry, self._fault()
        self.record = Request(self.path, self.headers["Range"])
        registry.requests.append(self.record)
        if fault == "hang_up":
            self.close_connection = True
        elif fault == "down":
            self._answer(503, {"errors": [{"code": "UNAVAILABLE", "message": "down for a test"}]})
        elif not self.path.startswith("/token"):
            self._forward(fault)
        elif self.headers["Authorization"] == _basic():
            repository = parse_qs(urlsplit(self.path).query)["scope"][0].split(":")[1]
            self._answer(200, {"token": registry._token(repository, "pull")})
        else:
            self._answer(401, {"errors": [{"code": "UNAUTHORIZED", "message": "wrong name or password"}]})

    def _forward(self, fault: str | None) -> None:
        with contextlib.closing(http.client.HTTPConnection("r")) as upstream:
            upstream.sock = socket.socket(socket.AF_UNIX)
            upstream.sock.connect(self.server.registry._socket)
            headers = {name: ", ".join(self.headers.get_all(name, [])) for name in self.headers}
            upstream.request("GET", self.path, headers=headers)
            reply = upstream.getresponse()
            self.record.status, left = reply.status, reply.length
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.close_connection = left is None or fault in ("cut", "stall")
            if left is None:
                left = 1 << 62
            elif fault in ("cut", "stall"):
                left //= 2
            while block := bytearray(reply.read(min(left, 1 if fault == "trickle" else BLOCK))):
                if fault == "flip":
                    block[100::1024] = bytes(byte ^ 1 for byte in block[100::1024])
                elif fault == "trickle":
                    time.sleep(0.1)
                left -= len(block)
                self.record.sent += len(block)
                self.wfile.write(block)
        if fault == "stall":
            self.rfile.read(1)
