"""Terminals."""

import re

import pytest
from e2b import CommandExitException, PtySize, SandboxException

from harness import wait_for


def screen(terminal):
    pieces = []
    terminal.wait(on_pty=pieces.append)
    return b"".join(pieces).decode()


def read_until(events, pattern):
    seen = b""
    while not (found := re.search(pattern, seen)):
        seen += next(events)[2]
    return found


@pytest.mark.core
@pytest.mark.sdk
def test_a_terminal_belongs_to_its_user_and_follows_a_resize(shared_sandbox):
    pty = shared_sandbox.pty
    terminal = pty.create(PtySize(rows=24, cols=80))
    pty.send_stdin(terminal.pid, b"echo $(stty size </dev/tty) $(stat -c %U $(tty)) $TERM\n")
    events = iter(terminal)
    read_until(events, rb"24 80 user xterm-256color")
    pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert "50 132" in screen(terminal)


def test_ctrl_c_interrupts_the_job_and_spares_the_shell(shared_sandbox):
    pty = shared_sandbox.pty
    terminal = pty.create(PtySize(rows=24, cols=80))
    events = iter(terminal)
    pty.send_stdin(terminal.pid, b"sh -c 'echo job=$$.; exec sleep 300'\n")
    job = int(read_until(events, rb"job=(\d+)\.")[1])
    wait_for(lambda: shared_sandbox.files.read(f"/proc/{job}/comm") == "sleep\n")
    pty.send_stdin(terminal.pid, b"\x03")
    wait_for(lambda: not shared_sandbox.files.exists(f"/proc/{job}"))
    pty.send_stdin(terminal.pid, b"exit\n")
    with pytest.raises(CommandExitException) as failure:
        terminal.wait()
    assert failure.value.exit_code == 130


def test_a_terminal_ends_with_its_shell_and_loses_none_of_its_last_output(shared_sandbox):
    terminal = shared_sandbox.pty.create(PtySize(rows=24, cols=80))
    shared_sandbox.pty.send_stdin(terminal.pid, b"sleep 300 & exec seq 20000\n")
    assert screen(terminal).endswith("".join(f"{number}\r\n" for number in range(1, 20001)))


@pytest.mark.sdk
def test_a_terminal_takes_no_stdin_and_its_kill_hangs_up_the_job(shared_sandbox):
    terminal = shared_sandbox.pty.create(PtySize(rows=24, cols=80))
    events = iter(terminal)
    with pytest.raises(SandboxException, match="pty input"):
        shared_sandbox.commands.send_stdin(terminal.pid, "x")
    with pytest.raises(SandboxException, match="Ctrl-D"):
        shared_sandbox.commands.close_stdin(terminal.pid)
    shared_sandbox.pty.send_stdin(terminal.pid, b"sh -c 'echo job=$$.; exec sleep 300'\n")
    job = int(read_until(events, rb"job=(\d+)\.")[1])
    assert shared_sandbox.pty.kill(terminal.pid)
    wait_for(lambda: not shared_sandbox.files.exists(f"/proc/{job}"))
