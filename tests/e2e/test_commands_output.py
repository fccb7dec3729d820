"""A command's output with readers that are slow, stuck, gone or late."""

import pytest

from harness import wait_for
from harness.envd import Envd, bash, output, peak_memory_mib

MIB = 1 << 20
# A line that does not divide any buffer, so that a lost or repeated piece shows.
LINE = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123"


def flood(size):
    return f"yes {LINE} | head -c {size}"


def flooded(size):
    return (f"{LINE}\n".encode() * (size // len(LINE)))[:size]


@pytest.fixture
def envd(node, shared_sandbox):
    with Envd(node, shared_sandbox) as client:
        yield client


def wait_until_blocked(sandbox, pid):
    """Returns how much the process has written once that stops growing."""
    seen = []

    def written():
        fields = dict(line.split(": ") for line in sandbox.files.read(f"/proc/{pid}/io").splitlines())
        seen.append(int(fields["wchar"]))
        return seen[-10:] == [seen[-1]] * 10 and seen[-1]

    return wait_for(written)


def test_a_sole_reader_holds_the_command_back_and_gets_every_byte_in_bounded_memory(shared_sandbox, envd):
    size = 48 * MIB
    with envd.open("Process/Start", bash(f"exec head -c {size} < <(yes {LINE})")) as messages:
        pid = next(messages)["event"]["start"]["pid"]
        assert wait_until_blocked(shared_sandbox, pid) < size
        assert output(list(messages)) == flooded(size)
    assert peak_memory_mib(shared_sandbox) < 16


def test_a_stuck_reader_holds_no_other_up_and_is_told_that_it_was_cut_off(envd):
    size = 32 * MIB
    with envd.open("Process/Start", bash(f"cat; {flood(size)}", stdin=True)) as stuck:
        process = {"process": next(stuck)["event"]["start"]}
        with envd.open("Process/Connect", process) as lively:
            next(lively)
            envd.call("Process/CloseStdin", process).raise_for_status()
            assert output(list(lively)) == flooded(size)
        rest = list(stuck)
    assert rest[-1]["error"]["code"] == "data_loss"
    assert flooded(size).startswith(output(rest))


def test_a_command_that_its_reader_left_runs_on_and_keeps_its_last_mebibyte(shared_sandbox, envd):
    size = 32 * MIB
    with envd.open("Process/Start", bash(f"{flood(size)}; exit 7")) as messages:
        process = next(messages)["event"]["start"]
    wait_for(lambda: process["pid"] not in [running.pid for running in shared_sandbox.commands.list()])
    late, later = (envd.read_all("Process/Connect", {"process": process}) for _ in range(2))
    assert output(late) == flooded(size)[-MIB:]
    assert output(later) == b""
    assert late[-2]["event"]["end"]["exitCode"] == later[-2]["event"]["end"]["exitCode"] == 7


@pytest.mark.sdk
def test_a_reader_that_comes_back_gets_the_rest_and_the_exit_status(shared_sandbox):
    commands = shared_sandbox.commands
    handle = commands.run("echo before; cat; echo after; echo warning >&2", background=True, stdin=True)
    assert next(iter(handle))[0] == "before\n"
    handle.disconnect()
    # Output is kept from the moment that envd sees the connection close, which a command's start outlasts.
    commands.run("sleep 0.5")
    handle.close_stdin()
    wait_for(lambda: handle.pid not in [running.pid for running in commands.list()])
    result = commands.connect(handle.pid).wait()
    assert (result.stdout, result.stderr, result.exit_code) == ("after\n", "warning\n", 0)
