"""A mock internet for guests, in a network namespace beside the run's own.

    with Internet() as internet:
        sandbox.commands.run(f"git clone {internet.add_repository('demo', {'a.py': 'print(1)'})}")

While it is open, every node of the run reaches it and uses its DNS, with no settings. Its public addresses are those
reserved for documentation, and the run gets a route to each mock host and to nothing else.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from .lan import namespace, require_isolation, run
from .setup import wait_for

# The nodes' own host.
HOST = "203.0.113.1"
# Each of the others runs every service of internet_hosts.py.
SHARED = "203.0.113.10"
OTHER = "203.0.113.11"
WILD = "203.0.113.12"
EXACT = "203.0.113.13"
DNS = "203.0.113.53"
# It alone knows `own.wild.test`, at OWN.
SECOND_DNS = "203.0.113.54"
OWN = "203.0.113.14"
PRIVATE = ["10.77.0.5", "172.31.77.5", "192.168.77.5", "100.64.77.5", "198.19.77.5"]
MIRROR = "10.77.0.6"
ADDRESSES = [SHARED, OTHER, WILD, EXACT, OWN, DNS, SECOND_DNS, MIRROR, *PRIVATE]
# There is no route to it.
NOWHERE = "198.51.100.1"

# A name stands for those below it too.
NAMES = {
    **dict.fromkeys(["good.test", "evil.test", "git.test", "pypi.test"], SHARED),
    "other.test": OTHER,
    "wild.test": WILD,
    "exact.test": EXACT,
    "private.test": PRIVATE[0],
    "mirror.test": MIRROR,
    "host.test": HOST,
}
# The text of `long.test` does not fit in a datagram.
LONG_TEXT = ["x" * 200] * 3
_LINK = "internet0"


class Internet:
    def __enter__(self) -> Self:
        require_isolation()
        with contextlib.ExitStack() as self._stack:
            self._home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="internet")))
            self._connect()
            self._serve()
            resolvers = self._home / "resolv.conf"
            resolvers.write_text(f"nameserver {DNS}\n")
            run("mount", "--bind", resolvers, "/etc/resolv.conf")
            self._stack.callback(run, "umount", "/etc/resolv.conf")
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def certificate(self) -> str:
        """What a client must trust to reach the TLS sites."""
        return (self._home / "certificate.pem").read_text()

    def visits(self) -> list[tuple[str, str, str]]:
        """Each connection, datagram and HTTP request so far: the address that got it, who sent it, and what it was."""
        return [tuple(json.loads(line)) for line in (self._home / "visits").read_text().split("\n")[:-1]]

    def queries(self) -> str:
        """The log of both DNS servers."""
        return "".join((self._home / f"{server}.log").read_text() for server in (DNS, SECOND_DNS))

    def add_repository(self, name: str, files: Mapping[str, str | bytes]) -> str:
        """Publishes a git repository with one commit, and returns its URL. It is also at git://git.test/NAME."""
        tree = self._home / "git" / name
        for path, content in files.items():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_bytes(content.encode() if isinstance(content, str) else content)
        git = ["git", "-C", str(tree), "-c", "user.name=Test", "-c", "user.email=test@git.test"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Begin"]):
            run(*git, *step)
        return f"http://git.test/git/{name}"

    def add_package(self, name: str, source: str) -> str:
        """Publishes a Python package of one module, and returns the URL of its index."""
        folder = self._home / "www/simple" / name
        folder.mkdir(parents=True)
        with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", source)
            wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
            wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")
        return "https://pypi.test/simple"

    def add_folder(self, name: str, folder: Path) -> str:
        """Publishes a folder of the host, and returns its URL. It is at /NAME on every other site too."""
        (self._home / "www" / name).symlink_to(folder.resolve())
        return f"http://good.test/{name}"

    def add_wheels(self, folder: Path) -> str:
        """Publishes the wheels in a folder, and returns the URL of their index, which needs no certificate."""
        for wheel in folder.glob("*.whl"):
            project = self._home / "www/simple" / re.sub(r"[_.]+", "-", wheel.name.partition("-")[0]).lower()
            project.mkdir(parents=True, exist_ok=True)
            (project / wheel.name).symlink_to(wheel.resolve())
            # The server's own listing would show the name of a link with an @ at its end.
            with (project / "index.html").open("a") as page:
                page.write(f'<a href="{wheel.name}">{wheel.name}</a>\n')
        return "http://pypi.test/simple"

    def _connect(self) -> None:
        holder, self._inside = namespace(self._stack)
        run("ip", "link", "add", _LINK, "type", "veth", "peer", "name", "eth0", "netns", str(holder))
        self._stack.callback(run, "ip", "link", "delete", _LINK)
        here = [f"link set {_LINK} addrgenmode none", f"address add {HOST} dev {_LINK}", f"link set {_LINK} up"]
        here += [f"route add {address} dev {_LINK}" for address in ADDRESSES]
        run("ip", "-batch", "-", input="\n".join(here))
        there = [f"address add {address} dev eth0" for address in ADDRESSES]
        there += ["link set lo up", "link set eth0 up", f"route add {HOST} dev eth0"]
        run(*self._inside, "ip", "-batch", "-", input="\n".join(there))

    def _serve(self) -> None:
        home = self._home
        for folder in ("www", "git"):
            (home / folder).mkdir()
        (home / "visits").touch()
        names = ",".join(f"DNS:{name},DNS:*.{name}" for name in NAMES)
        run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
            *("-subj", "/CN=internet", "-addext", f"subjectAltName={names}"),
            *("-keyout", home / "key.pem", "-out", home / "certificate.pem"),
        )
        for server, known in [(DNS, NAMES), (SECOND_DNS, {**NAMES, "own.wild.test": OWN})]:
            self._start(
                *(*self._inside, "dnsmasq", "--keep-in-foreground", "--conf-file=/dev/null", "--pid-file="),
                *("--user=root", "--no-resolv", "--no-hosts", "--local=/test/", "--bind-interfaces"),
                *(f"--listen-address={server}", "--log-queries", f"--log-facility={home}/{server}.log"),
                *(f"--address=/{name}/{address}" for name, address in known.items()),
                *(f"--txt-record=long.test,{n},{','.join(LONG_TEXT)}" for n in range(3)),
            )
        self._start(*self._inside, "git", "daemon", "--export-all", "--listen=0.0.0.0", f"--base-path={home}/git")
        self._start(*self._inside, sys.executable, Path(__file__).with_name("internet_hosts.py"), home, *ADDRESSES)
        last = [f"{DNS}:53 ", f"{SECOND_DNS}:53 ", ":9418 ", ":443 "]
        wait_for(lambda: all(port in run(*self._inside, "ss", "-Hltn") for port in last))

    def _start(self, *command: str | Path) -> subprocess.Popen[bytes]:
        process = self._stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        self._stack.callback(process.terminate)
        return process
