"""`connect`, and the tables, on a real pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import termios

import pytest
from e2b import Sandbox

from harness import HOTBED, wait_for


class Terminal:
    """Runs `hotbed` with a pseudo-terminal as its controlling terminal."""

    def __init__(self, *args):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (31, 111))
        self.modes_before = self.modes
        self.screen = b""
        streams = {"stdin": self.device, "stdout": self.device, "stderr": self.device}
        self.process = subprocess.Popen(["setsid", "--ctty", HOTBED, *args], **streams)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)

    @property
    def modes(self):
        return termios.tcgetattr(self.device)

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.screen += os.read(self.keyboard, 65536)
        return self.screen.decode(errors="replace")

    def type(self, keys):
        self.screen = b""
        os.write(self.keyboard, keys.encode())

    def expect(self, pattern):
        try:
            return wait_for(lambda: re.search(pattern, self.read()))
        except AssertionError:
            raise AssertionError(f"{pattern!r} never showed in {self.screen!r}") from None

    def wait(self):
        """The exit code. However the command ended, the terminal must be as it was."""
        wait_for(lambda: self.read() is not None and self.process.poll() is not None)
        assert self.modes == self.modes_before
        return self.process.returncode


@pytest.mark.core
def test_connect_is_a_real_terminal_and_passes_on_the_exit_code(node, shared_sandbox):
    deadline = shared_sandbox.get_info().end_at
    with Terminal("connect", shared_sandbox.sandbox_id, "-w", "/tmp", "-e", "X=é") as terminal:
        terminal.expect(r"\$ ")
        assert not terminal.modes[3] & (termios.ECHO | termios.ICANON | termios.ISIG)
        terminal.type('echo "<$(stty size) $PWD $X $TERM>"\r')
        terminal.expect("<31 111 /tmp é xterm-256color>")

        terminal.type("sh -c 'trap \"stty size\" WINCH; echo $((6 * 7)); while :; do sleep 0.2; done'\r")
        terminal.expect("42\r\n")
        termios.tcsetwinsize(terminal.device, (50, 132))
        terminal.expect("50 132")

        terminal.type("\x03")
        terminal.expect(r"\$ ")
        terminal.type("exit 9\r")
        assert terminal.wait() == 9
    assert shared_sandbox.get_info().end_at == deadline


@pytest.mark.parametrize(
    ("leave", "code"),
    [(lambda terminal: terminal.type("~."), 129), (lambda terminal: terminal.process.terminate(), 143)],
    ids=["escape", "sigterm"],
)
def test_leaving_a_busy_shell_restores_the_terminal_and_ends_the_job(shared_sandbox, leave, code):
    with Terminal("connect", shared_sandbox.sandbox_id) as terminal:
        terminal.expect(r"\$ ")
        terminal.type("sh -c 'echo \"<$$>\"; exec sleep 1000'\r")
        job = terminal.expect(r"<(\d+)>")[1]
        leave(terminal)
        assert terminal.wait() == code
    wait_for(lambda: not shared_sandbox.files.exists(f"/proc/{job}"))


def test_the_terminal_is_restored_when_the_sandbox_dies(sandbox):
    with Terminal("connect", sandbox.sandbox_id) as terminal:
        terminal.expect(r"\$ ")
        sandbox.kill()
        assert terminal.wait() == 125
        terminal.expect("hotbed: .*sandbox.*\r\n")


def test_a_terminal_gets_a_table_that_labels_cannot_steer_unless_json_is_asked_for(node):
    labels = {"suite": "table", "note": "\x1b[2J\nrow"}
    with Sandbox.create(timeout=3600, metadata=labels) as sandbox:
        with Terminal("ls", "-m", "suite=table") as terminal:
            assert terminal.wait() == 0
            header, row = terminal.read().splitlines()
        assert header.split()[:3] == ["ID", "TEMPLATE", "STATE"]
        assert row.split()[:3] == [sandbox.sandbox_id, "base", "running"]
        assert row[header.index("METADATA") :] == r"note=\u{1b}[2J\nrow suite=table"

        with Terminal("ls", "-m", "suite=table", "--json") as terminal:
            assert terminal.wait() == 0
            assert [entry["metadata"] for entry in json.loads(terminal.read())] == [labels]


def test_tenants_keys_and_network_settings_read_as_text_on_a_terminal(node, shared_sandbox):
    def shown(*args):
        with Terminal(*args) as terminal:
            assert terminal.wait() == 0, terminal.read()
            return terminal.read()

    made = shown("tenant", "create", "tabled", "--sandboxes", "3", "--stored", "2GiB", "--rate", "5")
    assert re.search(r"tabled +0 of 3 +0 +0 +0 +0 B of 2.00 GiB +5/s", made)
    [key] = re.findall(r"e2b_[0-9a-f]{40}", shown("key", "create", "--tenant", "tabled", "for ci"))
    assert re.search(rf"tabled +e2b_…{key[-4:]} .* for ci", shown("key", "ls"))
    assert "removed tabled" in shown("tenant", "rm", "tabled")
    assert re.search(r"deny +nothing.*ports +public", shown("network", shared_sandbox.sandbox_id), re.DOTALL)
