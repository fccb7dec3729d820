"""Servers in a guest, more edges in front of a node, and the certificates that those need."""

import contextlib
import io
import json
import re
import socket
import subprocess
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h2
import hpack
import httpx
import hyperframe
import websockets
from e2b import Sandbox

from . import host
from .fleet import Fleet
from .node import Node, Server
from .setup import HOTBED, ROOT, SLOWDOWN, wait_for

# What tests/guest/servers.py serves where.
WEB, WEB_V4_LOOPBACK, WEB_V6_LOOPBACK, GRPC, TCP_LOOPBACK, TCP, SINK, WEBSOCKET = range(8000, 8008)
WEB_TLS, GRPC_TLS = 8443, 8444
PATIENCE = 60 * SLOWDOWN


def certificate(folder: Path, name: str, domain: str) -> tuple[Path, Path]:
    """A new self-signed wildcard certificate, and its key."""
    pair = folder / f"{name}.pem", folder / f"{name}.key"
    request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:*.{domain}"]
    subprocess.run([*request, *names, "-out", pair[0], "-keyout", pair[1]], check=True, capture_output=True)
    return pair


def start_servers(sandbox: Sandbox, scratch: Path) -> None:
    """Runs tests/guest/servers.py. Pauses and forks keep it running."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as modules:
        for package in (websockets, h2, hpack, hyperframe):
            folder = Path(package.__path__[0])
            for file in folder.rglob("*.py"):
                modules.write(file, file.relative_to(folder.parent))
    sandbox.files.write("modules.zip", archive.getvalue())
    sandbox.files.write("guest.pem", "".join(path.read_text() for path in certificate(scratch, "guest", "a.test")))
    for name in ("servers.py", "page.html"):
        sandbox.files.write(name, (ROOT / "tests/guest" / name).read_text())
    command = sandbox.commands.run("PYTHONPATH=modules.zip exec python3 -S servers.py 2>&1", background=True, timeout=0)
    printed = next(iter(command))[0]
    assert printed and printed.startswith("ready"), printed
    command.disconnect()


def pool_manager(node: Node) -> str:
    """Where `hotbed up` serves its pool manager: the port of its three that is not the edge's or the runner's."""
    listening = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    own = {line.split()[3] for line in listening.splitlines() if f"pid={node.pid}," in line}
    (address,) = own - {node.url.removeprefix("http://"), (node.data_dir / "runner-address").read_text().strip()}
    return address


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, bool) else str(value)


@dataclass
class Edge:
    """`hotbed edge` on a port and a data directory of its own, in front of a node that is up."""

    node: Node
    folder: Path
    port: int
    started: list[Server]

    @property
    def server(self) -> Server:
        return self.started[-1]

    def spawn(self, *flags: str, **settings: object) -> Server:
        variables = {f"HOTBED_EDGE_{name.upper()}": _text(value) for name, value in settings.items()}
        if isinstance(self.node, Fleet):
            variables["HOTBED_POOL_MANAGERS"] = ",".join(manager.address for manager in self.node.managers)
            variables["HOTBED_CLUSTER_TOKEN"] = self.node.token
        else:
            variables["HOTBED_EDGE_POOL_MANAGER"] = pool_manager(self.node)
            variables["HOTBED_CLUSTER_TOKEN"] = (self.node.data_dir / "cluster-token").read_text().strip()
        args = ["edge", "--listen", f"127.0.0.1:{self.port}", "--data-dir", str(self.folder / "data"), *flags]
        self.started.append(Server(args, variables, self.folder / f"log-{len(self.started)}"))
        return self.server

    def start(self, *flags: str, **settings: object) -> Server:
        """Starts one more process, with these keys of `[edge]`."""
        server = self.spawn(*flags, **settings)

        def listens() -> bool:
            server.assert_running()
            return "the edge listens" in server.log

        wait_for(listens)
        return server

    def env(self) -> dict[str, str]:
        """What `hotbed env` prints."""
        lines = subprocess.check_output([HOTBED, "env", "--data-dir", self.folder / "data"], text=True)
        return dict(re.findall(r"^export (\w+)=(.*)$", lines, re.MULTILINE))


@contextlib.contextmanager
def edge(node: Node, folder: Path) -> Iterator[Edge]:
    """An edge that is not started yet."""
    (folder / "data").mkdir(mode=0o700)
    (folder / "data/api-key").write_text(node.api_key)
    own = Edge(node, folder, host.free_ports(1)[0], [])
    try:
        yield own
    finally:
        codes = [server.stop() for server in own.started if server.running]
    assert not any(codes) and not any("panicked" in server.log for server in own.started)


@contextlib.contextmanager
def covered(path: str, cover: Path) -> Iterator[None]:
    """Puts a file or a folder in the place of one of the system's, in the run's own mount namespace."""
    assert Path("/proc/1/comm").read_text() == "tini\n", "run the tests through scripts/isolated"
    subprocess.run(["mount", "--bind", cover, path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def wildcard_dns(scratch: Path, domain: str) -> Iterator[None]:
    """Makes every name under `domain` resolve to 127.0.0.1, and no other name resolve at all."""
    (scratch / "resolv.conf").write_text("nameserver 127.0.0.77\n")
    alone = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces"]
    command = ["/usr/sbin/dnsmasq", *alone, "--listen-address=127.0.0.77", f"--address=/{domain}/127.0.0.1"]

    def resolves() -> bool:
        with contextlib.suppress(socket.gaierror):
            return bool(socket.getaddrinfo(f"api.{domain}", None))
        return False

    with subprocess.Popen([*command, f"--local=/{domain}/"], stderr=subprocess.DEVNULL) as dnsmasq:
        try:
            with covered("/etc/resolv.conf", scratch / "resolv.conf"):
                wait_for(resolves)
                yield
        finally:
            dnsmasq.terminate()


@contextlib.contextmanager
def forwarded(variables: dict[str, str], *args: str) -> Iterator[tuple["subprocess.Popen[str]", list[tuple[str, int]]]]:
    """Runs `hotbed port-forward`, and gives the local address of each port."""
    command = [str(HOTBED), "port-forward", *args]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout and process.stderr
            line = process.stdout.readline()
            assert line, process.stderr.read()
            urls = [httpx.URL(f"tcp://{row['local']}") for row in json.loads(line)]
            yield process, [(url.host, url.port or 0) for url in urls]
        finally:
            process.terminate()


def read_to_end(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))
