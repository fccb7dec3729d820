"""Guest root turns envd, the console and the disk against the host."""

import contextlib
import re
import subprocess

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, host, wait_for

FORGERY = "2030-01-01T00:00:00Z ERROR forged"

# Takes envd's control socket, freezes envd, and answers the host itself: with each of ANSWERS in turn, then not at all.
IMPOSTOR = r"""
import ctypes, json, os, socket, time

forgery = "\n%s\x1b[2J"
entry = {"timestamp": "2030-01-01T00:00:00Z", "level": "info", "message": forgery * 10, "fields": {}}
ANSWERS = [
    json.dumps({"logs": [entry] * 3000}).encode() + b"\n",
    b"x" * (8 << 20),
    json.dumps({"failed": forgery * 100}).encode() + b"\n",
    b'{"pong":{"version":1}}\n',
]

def write(path, text):
    with open(f"/sys/fs/cgroup/{path}", "w") as file:
        file.write(text)

pidfd_getfd, envd, sockets = 438, os.pidfd_open(1), []
for number in os.listdir("/proc/1/fd"):
    if os.readlink(f"/proc/1/fd/{number}").startswith("socket:"):
        sockets.append(socket.socket(fileno=ctypes.CDLL(None).syscall(pidfd_getfd, envd, int(number), 0)))
control = [it for it in sockets if it.family != socket.AF_UNIX and it.getsockname()[1] == 49982]
listener = next(it for it in control if it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
print("ready", flush=True)
input()
os.mkdir("/sys/fs/cgroup/cage")
write("cage/cgroup.procs", "1")
write("cage/cgroup.freeze", "1")
for connection in control:
    if connection is not listener:
        connection.shutdown(socket.SHUT_RDWR)
listener.setblocking(True)
for answer in ANSWERS:
    with listener.accept()[0] as connection:
        connection.recv(4096)
        try:
            connection.sendall(answer)
        except OSError:
            pass
time.sleep(3600)
"""


@pytest.fixture
def hostile(node):
    with Sandbox.create(timeout=300 * SLOWDOWN) as fresh:
        yield fresh


def has_forged_line(node):
    return any(line.startswith(FORGERY) for line in re.split(r"[\r\n]", node.log)) or "\x1b[2J" in node.log


def test_an_envd_that_was_taken_over_gets_only_its_own_sandbox_refused(node, hostile, shared_sandbox):
    path = f"/sandboxes/{hostile.sandbox_id}"
    hostile.files.write("/impostor.py", IMPOSTOR % FORGERY)
    impostor = hostile.commands.run("exec python3 /impostor.py", user="root", background=True, stdin=True, timeout=0)
    assert next(iter(impostor))[0].startswith("ready")
    # envd may be frozen before it has answered.
    with contextlib.suppress(Exception):
        impostor.send_stdin("\n", request_timeout=2 * SLOWDOWN)

    def forged_log():
        reply = node.http.get(f"{path}/logs")
        return "forged" in reply.text and reply.json()["logEntries"]

    entries = wait_for(forged_log)
    assert len(entries) <= 1000 and all(len(it["message"]) <= 256 and it["message"].isprintable() for it in entries)

    def refusal():
        reply = node.http.get(f"{path}/logs")
        assert reply.status_code == 409 and len(reply.text) < 1000 and reply.json()["message"].isprintable()
        return reply.json()["message"]

    # The host keeps a connection that answered in good form, and finds it closed at the next request.
    refusals = "\n".join(refusal() for _ in range(4))
    assert "longer than" in refusals and "forged" in refusals
    both = f"{hostile.sandbox_id},{shared_sandbox.sandbox_id}"
    latest = node.http.get("/sandboxes/metrics", params={"sandbox_ids": both}).json()["sandboxes"]
    assert list(latest) == [shared_sandbox.sandbox_id]

    # From here on it is silent.
    assert node.http.post(f"{path}/fork", json={"count": 1}).status_code == 409
    node.http.post(f"{path}/pause", json={"durability": "local"}).raise_for_status()
    assert node.http.get(path).json()["envdUnresponsiveAtPause"] is True
    assert shared_sandbox.commands.run("echo fine").stdout == "fine\n"
    assert hostile.kill()
    assert not has_forged_line(node)


def test_what_a_guest_writes_to_its_console_cannot_pass_for_the_nodes_log(node, hostile):
    script = rf"""
        {{ head -c 30000 /dev/zero | tr '\0' x; printf '\n{FORGERY}\r{FORGERY}\e[2J\n'; }} > /dev/ttyS0
        echo b > /proc/sysrq-trigger"""
    before = len(node.log)
    with contextlib.suppress(Exception):
        hostile.commands.run(script, user="root", timeout=60 * SLOWDOWN)
    wait_for(lambda: node.state(hostile.sandbox_id) == "gone")
    assert f"  | {FORGERY}" in node.log and not has_forged_line(node)
    assert len(node.log) - before < 12_000


def test_a_process_that_leaves_the_frozen_cgroup_stops_with_its_vm_and_holds_up_nothing(node, hostile, shared_sandbox):
    script = "echo $$ > /sys/fs/cgroup/cgroup.procs; echo out; for ((i = 0; i < 100000000; i++)); do :; done"
    runaway = hostile.commands.run(script, user="root", background=True, timeout=0)
    next(iter(runaway))
    runaway.disconnect()

    (child,) = hostile.fork(count=1)
    with child:
        assert child.files.read(f"/proc/{runaway.pid}/cgroup") == "0::/\n"
        assert child.commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == child.sandbox_id
    node.http.post(f"/sandboxes/{hostile.sandbox_id}/pause", json={"durability": "local"}).raise_for_status()
    assert node.http.get(f"/sandboxes/{hostile.sandbox_id}").json()["envdUnresponsiveAtPause"] is False
    assert shared_sandbox.commands.run("echo fine").stdout == "fine\n"
    assert hostile.kill()


def test_the_host_never_mounts_a_guests_disk(node, hostile, tmp_path):
    hostile.files.write("kept", "on the disk")
    calls = "trace=mount,fsopen,fsmount,execve"
    pids = [argument for pid in (node.pid, host.store(node.data_dir).pid) for argument in ("-p", str(pid))]
    command = ["strace", "-f", "-e", "signal=none", "-e", calls, "-o", tmp_path / "calls", *pids]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            assert "attached" in tracer.stderr.readline() and "attached" in tracer.stderr.readline()
            # These are the steps that take a disk apart from its memory.
            pause = {"durability": "committed", "memory": False}
            node.http.post(f"/sandboxes/{hostile.sandbox_id}/pause", json=pause).raise_for_status()
            assert hostile.connect().files.read("kept") == "on the disk"
        finally:
            tracer.terminate()

    traced = (tmp_path / "calls").read_text()
    programs = {path.rpartition("/")[2] for path in re.findall(r'execve\("([^"]+)"', traced)}
    assert programs and all(name.startswith((*host.VMM_NAMES, "jailer")) for name in programs), programs
    assert "fsopen(" not in traced and "fsmount(" not in traced
    mounts = [line for line in traced.splitlines() if " mount(" in line]
    new_filesystems = [line for line in mounts if not re.search("MS_BIND|MS_SLAVE", line)]
    assert new_filesystems and all('"tmpfs"' in line for line in new_filesystems), new_filesystems
