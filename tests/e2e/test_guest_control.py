"""The control channel, spoken from the host's end of a guest's link as a runner speaks it."""

import ctypes
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException

from harness import SLOWDOWN, wait_for
from harness.envd import Envd, bash, output
from harness.host import vmms

CLONE_NEWNET = 0x40000000
TIMEOUT = "Connect-Timeout-Ms"


class Control:
    def __init__(self, vmm):
        def connect():
            with open(f"/proc/{vmm.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return socket.create_connection(("198.18.0.2", 49982), timeout=60 * SLOWDOWN)

        # The thread that enters the namespace ends, and the socket stays there.
        with ThreadPoolExecutor(1) as pool:
            self.lines = pool.submit(connect).result().makefile("rw")

    def __call__(self, op, **fields):
        print(json.dumps({"op": op, **fields}), file=self.lines, flush=True)
        return json.loads(self.lines.readline() or "null")

    def adopt(self, name, now, rehearsal=False):
        identity = {"sandbox_id": name, "template_id": "base", "env": {}, "default_user": "root"}
        identity["default_workdir"] = "/tmp"
        return self("adopt", identity=identity, now=now.isoformat(), seed=[7] * 32, rehearsal=rehearsal)


def test_a_freeze_stops_commands_until_a_thaw_or_a_new_life(new_node):
    node = new_node("[pool_manager]\npool_size = 0")
    sandbox = Sandbox.create(timeout=300 * SLOWDOWN, **node.sdk)
    (vmm,) = wait_for(lambda: len(found := vmms(node.pid)) == 1 and found)
    control = Control(vmm)
    assert "not understood" in control("dance")["failed"]

    def is_frozen():
        return "frozen 1" in sandbox.files.read("/sys/fs/cgroup/users/cgroup.events")

    echo = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    events = iter(echo)
    assert control("freeze") == "done" and control("freeze") == "done" and control("sync") == "done"
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(echo.send_stdin, "source")
        with pytest.raises(TimeoutError):
            sending.result(timeout=1)
        assert control("thaw", now=datetime.now(UTC).isoformat()) == "done"
        sending.result()
    assert next(events)[0] == "source"

    assert control("freeze") == "done"
    later = Control(vmm)
    assert later.adopt("rehearsal", datetime.now(UTC), rehearsal=True) == "done"
    with pytest.raises(SandboxException):
        next(events)
    assert control.lines.readline() == ""
    rehearsed = sandbox.commands.run("cat /proc/self/cgroup; sleep 300", background=True)
    assert next(iter(rehearsed))[0] == "0::/rehearsal\n" and is_frozen()

    assert later.adopt("second", datetime(2040, 1, 2, tzinfo=UTC)) == "done"
    assert later("logs") == {"logs": []}
    assert [process.pid for process in sandbox.commands.list()] == [echo.pid]
    wait_for(lambda: not sandbox.files.exists(f"/proc/{rehearsed.pid}"))
    script = "echo $(date +%F) $E2B_SANDBOX_ID $USER $PWD $(grep 127.0.1.1 /etc/hosts)"
    assert sandbox.commands.run(script).stdout == "2040-01-02 second root /tmp 127.0.1.1 second\n"
    echo.send_stdin("clone")
    again = sandbox.commands.connect(echo.pid)
    assert later.adopt("second", datetime.now(UTC)) == "done"
    assert later("logs")["logs"]
    echo.close_stdin()
    assert again.wait().stdout == "clone"

    # The guest's monotonic clock runs through this freeze, as it does through some pauses.
    limit = 2 * SLOWDOWN
    request = bash("exec cat", stdin=True)
    with Envd(node, sandbox) as envd, envd.open("Process/Start", request, {TIMEOUT: f"{limit}000"}) as messages:
        pid = next(messages)["event"]["start"]["pid"]
        assert later("freeze") == "done"
        time.sleep(limit + 0.5)
        assert later("thaw", now=datetime.now(UTC).isoformat()) == "done"
        sandbox.commands.send_stdin(pid, "alive")
        rest = list(messages)
    assert (output(rest), rest[-1]["error"]["code"]) == (b"alive", "deadline_exceeded")
