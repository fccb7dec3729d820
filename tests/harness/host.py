"""Reads what the host holds, to show that a node gives it all back."""

import contextlib
import glob
import json
import os
import re
import signal
import socket
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .setup import wait_for

PF_KTHREAD = 0x00200000
ESTABLISHED = "01"
CONNECTION = "end of an open connection on the host's loopback"
# The roles keep idle connections to each other, as many as were ever in use at once. A leak grows with the rounds.
SPARE_CONNECTIONS = 8
# A node writes its list of the layers that it holds soon after its first start.
HOLDS = "repository/holds/"
# The entries of these folders are only counted.
RENAMED_AT_EACH_START = ("run/egress", "run/export-records")
VMM_NAMES = ("firecracker", "qemu-system")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    args: tuple[str, ...]

    def namespace(self, kind: str) -> str:
        return os.readlink(f"/proc/{self.pid}/ns/{kind}")

    def descriptors(self) -> list[str]:
        """What each open descriptor points at."""
        return list(_links(Path(f"/proc/{self.pid}"), "fd/*"))


def processes() -> list[Process]:
    """Every process but the kernel's own threads. Zombies count."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            head, _, tail = (folder / "stat").read_text().rpartition(") ")
            fields = tail.split()
            if not int(fields[6]) & PF_KTHREAD:
                args = tuple((folder / "cmdline").read_text().split("\0")[:-1])
                found.append(Process(int(folder.name), int(fields[1]), head.partition(" (")[2], args))
    return found


def descendants(pid: int) -> list[Process]:
    everyone = processes()
    found = [process for process in everyone if process.parent == pid]
    for ancestor in found:
        found.extend(process for process in everyone if process.parent == ancestor.pid)
    return found


def vmms(node_pid: int = 1) -> list[Process]:
    """The VMM processes that a node started, or all of them."""
    return [process for process in descendants(node_pid) if process.name.startswith(VMM_NAMES)]


def store(data_dir: Path) -> Process | None:
    """The store process of a node. It outlives the runner that started it."""
    return next((it for it in processes() if it.args[1:] == ("store", "--data-dir", str(data_dir))), None)


def egress(data_dir: Path) -> list[Process]:
    """The processes that carry a node's outbound traffic. They outlive the runner too."""
    return [it for it in processes() if it.args[1:2] == ("egress",) and it.args[-1].startswith(f"{data_dir}/")]


@contextlib.contextmanager
def suspended(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def kill_store(data_dir: Path) -> None:
    """Kills a node's store, and waits until the next one has started."""
    old = wait_for(lambda: store(data_dir))
    os.kill(old.pid, signal.SIGKILL)
    wait_for(lambda: (new := store(data_dir)) and new.pid != old.pid)


def files(folder: Path) -> dict[str, int]:
    """The bytes on disk of each entry under `folder`, without entering other file systems."""
    listing = subprocess.run(
        ["find", folder, "-xdev", "-ignore_readdir_race", "-printf", r"%b %P\n"], capture_output=True, text=True
    ).stdout
    assert listing, f"{folder} cannot be listed"
    found, numbers = {}, Counter[str]()
    for blocks, _, path in (line.partition(" ") for line in listing.splitlines()):
        parent = path.rpartition("/")[0]
        numbers[parent] += 1
        found[f"{parent}/{numbers[parent]}" if parent in RENAMED_AT_EACH_START else path] = int(blocks) * 512
    return found


def wait_for_no_new_files(folder: Path, known: Iterable[str]) -> None:
    """Waits until `folder` holds only entries among `known`, and fails with a list of the others."""
    # The first pause makes this folder, which then stays, empty.
    known = {*known, "paused"}
    # A layer that was there stays in the repository too, once a capture has taken it there.
    layers = {_layer_of(path) for path in known if path.endswith(".data")}

    def left() -> list[str]:
        new = files(folder).keys() - known
        return sorted(path for path in new if _layer_of(path) not in layers and not path.startswith(HOLDS))

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not left(), 30)
    assert not left(), f"left behind: {left()}"


def _layer_of(path: str) -> str:
    return Path(path).name.partition(".")[0]


def cgroups() -> list[Path]:
    """The cgroups that nodes have made. Under `scripts/isolated`, only those of this run."""
    run = re.search(r"/hotbed-run\.\w+", Path("/proc/self/cgroup").read_text())
    inside = re.compile(rf"{re.escape(run[0]) if run else ''}/(.*/)?hotbed-[0-9a-f]{{12}}(/|$)")
    return [Path(path) for path, _, _ in os.walk("/sys/fs/cgroup") if inside.search(path)]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def has_usable_kvm() -> bool:
    """A /dev/kvm with no hardware virtualisation behind it cannot run a stock kernel."""
    return Path("/dev/kvm").exists() and bool({"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()))


@dataclass(frozen=True)
class Footprint:
    """Everything on the host that a node could leak, as a count of each line that describes a thing."""

    things: Counter[str]

    @classmethod
    def take(cls, data_dir: Path | None = None) -> "Footprint":
        """With `data_dir`, the names of its files and the descriptors of the `hotbed` processes count too."""
        things = Counter(_network())
        mounts = Path("/proc/self/mountinfo").read_text().splitlines()
        things.update(f"mount {line.split()[4]}" for line in mounts)
        things.update(f"device {path.name}" for path in Path("/sys/class/ublk-char").glob("*"))
        things.update(f"cgroup {path}" for path in cgroups())

        tcp = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        connections = {f"socket:[{fields[9]}]" for fields in tcp if fields[3] == ESTABLISHED}
        namespaces: set[str] = set()
        for process in processes():
            things[f"process {process.pid} {process.name}"] += 1
            held = process.descriptors()
            namespaces.update(link for link in held if link.startswith(("net:", "mnt:")))
            for kind in ("net", "mnt"):
                namespaces.update(_links(Path(f"/proc/{process.pid}"), f"task/*/ns/{kind}"))
            if data_dir and process.args and Path(process.args[0]).name == "hotbed":
                for link in held:
                    kind = re.sub(r"^(socket|pipe):.*", r"\1", link)
                    things[CONNECTION if link in connections else f"descriptor of {process.pid}: {kind}"] += 1
        things.update(f"namespace {link}" for link in namespaces)

        if data_dir:
            things.update(f"file {path}" for path in files(data_dir) if not path.startswith(HOLDS))
        return cls(things)

    def wait_until_restored(self, data_dir: Path | None = None) -> None:
        """Waits until the host holds nothing more than this, and fails with a list of what is left."""
        left: Counter[str] = Counter()

        def restored() -> bool:
            nonlocal left
            left = Footprint.take(data_dir).things - self.things - Counter({CONNECTION: SPARE_CONNECTIONS})
            return not left

        try:
            wait_for(restored, 30)
        except AssertionError:
            raise AssertionError("left behind:\n" + "\n".join(f"{n} × {thing}" for thing, n in left.items())) from None


def _network() -> Iterator[str]:
    for kind in ("link", "address", "route show table all", "rule"):
        listing = subprocess.run(["ip", "-json", *kind.split()], capture_output=True, check=True).stdout
        yield from (f"{kind.split()[0]} {json.dumps(entry)}" for entry in json.loads(listing))
    for setting in ("ipv4/ip_forward", "ipv4/conf/all/rp_filter", "ipv4/conf/all/route_localnet"):
        yield f"sysctl {setting} = {Path('/proc/sys/net', setting).read_text().strip()}"


def _links(folder: Path, pattern: str) -> Iterator[str]:
    """Reads links of a process that may end at any moment."""
    for link in glob.glob(f"{folder}/{pattern}"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            yield os.readlink(link)
