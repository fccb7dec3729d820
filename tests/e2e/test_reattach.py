"""Commands, terminals and watches across a pause or a fork."""

import contextlib
import itertools
import time

import httpx
import pytest
from e2b import PtySize, SandboxException

from harness import SLOWDOWN, wait_for
from harness.envd import Envd, bash, output


def pause(node, sandbox, durability):
    """At `resident` the resume continues the same VM. At `local` it restores one."""
    node.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": durability}).raise_for_status()


def until_cut(messages):
    """The output of a stream that a pause has cut."""
    seen = []
    with contextlib.suppress(httpx.TransportError):
        for message in messages:
            seen.append(message)
    assert not any("end" in message.get("event", {}) for message in seen)
    return output(seen)


def assert_counts_up(text):
    """The last line may be cut short."""
    lines = text.split(b"\n")[:-1]
    wrong = next(((number, line) for number, line in enumerate(lines, 1) if line != b"%d" % number), None)
    assert lines and wrong is None


class Attached:
    """A command, a terminal and both kinds of watch, with a client on each."""

    def __init__(self, node, sandbox, stack):
        self.node, self.stack = node, stack
        sandbox.files.make_dir("watched")
        self.polled = Envd(node, sandbox).call("Filesystem/CreateWatcher", {"path": "watched"}).json()
        self.command = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
        self.terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
        self.streams = iter(self.command), iter(self.terminal), self.watch(sandbox)

    def watch(self, sandbox):
        envd = self.stack.enter_context(Envd(self.node, sandbox))
        changes = self.stack.enter_context(envd.open("Filesystem/WatchDir", {"path": "watched"}))
        assert next(changes) == {"start": {}}
        return changes

    def again(self, sandbox):
        command, terminal = sandbox.commands.connect(self.command.pid), sandbox.pty.connect(self.terminal.pid)
        return iter(command), iter(terminal), self.watch(sandbox)

    def assert_flow(self, sandbox, streams, word):
        lines, screen, changes = streams
        sandbox.commands.send_stdin(self.command.pid, word)
        assert next(lines)[0] == word
        sandbox.pty.send_stdin(self.terminal.pid, f"echo {word}=$((6 * 7))\n".encode())
        screens = itertools.accumulate(event[2] for event in screen)
        assert any(f"{word}=42".encode() in seen for seen in screens)
        sandbox.files.make_dir(f"watched/{word}")
        assert any(change["filesystem"]["name"] == word for change in changes)
        with Envd(self.node, sandbox) as envd:
            events = envd.call("Filesystem/GetWatcherEvents", self.polled).json()["events"]
        assert {event["name"] for event in events} == {word}


@pytest.fixture
def attached(node, sandbox):
    with contextlib.ExitStack() as stack:
        attached = Attached(node, sandbox, stack)
        attached.assert_flow(sandbox, attached.streams, "before")
        yield attached


def test_a_pause_ends_every_stream_and_each_can_be_attached_again(node, sandbox, attached):
    streams = attached.streams
    for durability in ("resident", "local"):
        pause(node, sandbox, durability)
        with pytest.raises(SandboxException):
            next(streams[0])
        sandbox.connect()
        streams = attached.again(sandbox)
        attached.assert_flow(sandbox, streams, durability)


def test_a_fork_can_be_attached_to_and_its_source_keeps_its_streams(sandbox, attached):
    (child,) = sandbox.fork(timeout=300 * SLOWDOWN)
    with child:
        attached.assert_flow(child, attached.again(child), "child")
        attached.assert_flow(sandbox, attached.streams, "source")


def test_output_read_across_pauses_has_no_gap_and_no_repeat(node, sandbox):
    counter = "for ((n = 1; ; n++)); do echo $n; read -t 0.002; done"
    method, request, text = "Process/Start", bash(counter, tag="counter", stdin=True), b""
    for durability in ("resident", "local", "resident", "resident", "resident"):
        with Envd(node, sandbox) as envd, envd.open(method, request) as messages:
            text += output(list(itertools.islice(messages, 20)))
            pause(node, sandbox, durability)
            text += until_cut(messages)
        sandbox.connect()
        method, request = "Process/Connect", {"process": {"tag": "counter"}}
    assert_counts_up(text)


@pytest.mark.parametrize("durability", ["resident", "local"])
def test_output_that_waited_for_a_stuck_reader_goes_to_the_next_one(node, sandbox, durability):
    with Envd(node, sandbox) as envd, envd.open("Process/Start", bash("exec seq 1000000000")) as messages:
        pid = next(messages)["event"]["start"]["pid"]

        def written():
            return int(sandbox.files.read(f"/proc/{pid}/io").split()[3])

        def is_stuck():
            before = written()
            time.sleep(0.5 * SLOWDOWN)
            return 0 < before == written()

        wait_for(is_stuck)
        sandbox.commands.run(f"kill -STOP {pid}")
        total = written()
        pause(node, sandbox, durability)
        text = until_cut(messages)
    assert len(text) < total
    sandbox.connect()
    sandbox.commands.kill(pid)
    with Envd(node, sandbox) as envd:
        text += output(envd.read_all("Process/Connect", {"process": {"pid": pid}}))
    assert len(text) == total
    assert_counts_up(text)
