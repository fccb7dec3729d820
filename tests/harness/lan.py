"""Hosts in network namespaces, on a bridge in the run's own."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .setup import wait_for

PREFIX = "10.213.0."
BRIDGE = "lan0"


def run(*command: str | Path, input: str = "") -> str:
    done = subprocess.run(command, input=input, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} exited with {done.returncode}: {done.stderr}"
    return done.stdout


def namespace(stack: contextlib.ExitStack) -> tuple[int, list[str]]:
    """A new network namespace: the process that holds it, and what runs a command in it."""
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "infinity"], stdin=subprocess.DEVNULL))
    stack.callback(holder.terminate)
    path = f"/proc/{holder.pid}/ns/net"
    wait_for(lambda: os.readlink(path) != os.readlink("/proc/self/ns/net"))
    return holder.pid, ["nsenter", f"--net={path}"]


def require_isolation() -> None:
    assert not json.loads(run("ip", "-json", "route")), "this needs scripts/isolated, where there is no route out"


class Host:
    def __init__(self, stack: contextlib.ExitStack, number: int) -> None:
        self.ip, self._link = f"{PREFIX}{number}", f"{BRIDGE}p{number}"
        pid, self.within = namespace(stack)
        run("ip", "link", "add", self._link, "up", "master", BRIDGE, "type", "veth", "peer", "eth0", "netns", str(pid))
        stack.callback(run, "ip", "link", "delete", self._link)
        there = f"link set lo up\naddress add {self.ip}/24 dev eth0\nlink set eth0 up"
        run(*self.within, "ip", "-batch", "-", input=there)

    @property
    def sent(self) -> int:
        """How many bytes it has put on the wire."""
        return int(json.loads(run("ip", "-json", "-s", "link", "show", self._link))[0]["stats64"]["rx"]["bytes"])

    @contextlib.contextmanager
    def cut_off(self, *others: "Host") -> Iterator[None]:
        """Drops what arrives from these hosts, or from all, without a word to either side."""
        sources = ", ".join(other.ip for other in others) or f"{PREFIX}0/24"
        rule = f"type filter hook prerouting priority 0; iifname eth0 ip saddr {{ {sources} }} drop;"
        run(*self.within, "nft", "-f", "-", input=f"table ip cut {{\nchain arriving {{ {rule} }}\n}}\n")
        # Nor does anything leave: the others' hardware addresses are replaced by one that nobody has.
        ips = [other.ip for other in others] or [f"{PREFIX}{number}" for number in range(1, 64)]
        ips = [ip for ip in ips if ip != self.ip]
        lines = [f"neighbour replace {ip} lladdr 02:00:00:00:00:01 dev eth0" for ip in ips]
        run(*self.within, "ip", "-batch", "-", input="\n".join(lines))
        try:
            yield
        finally:
            run(*self.within, "ip", "neighbour", "flush", "dev", "eth0", "nud", "permanent")
            run(*self.within, "nft", "delete", "table", "ip", "cut")


class Lan:
    """It lasts as long as `stack`. The run itself is on it too."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        require_isolation()
        run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", BRIDGE)
        run("ip", "address", "add", f"{PREFIX}1/24", "dev", BRIDGE)
        self._stack, self._last = stack, 1

    def host(self) -> Host:
        self._last += 1
        return Host(self._stack, self._last)
