"""Commands: what they run as, their input, and how they end."""

import base64
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    TimeoutException,
)

from harness import SLOWDOWN, wait_for
from harness.envd import Envd, bash, frame, output


@pytest.fixture
def envd(node, shared_sandbox):
    with Envd(node, shared_sandbox) as client:
        yield client


def first_line(handle):
    return next(stdout for stdout, _, _ in handle if stdout).strip()


def is_alive(sandbox, pid):
    return sandbox.files.exists(f"/proc/{pid}")


@pytest.mark.core
@pytest.mark.sdk
def test_a_command_gives_both_outputs_and_its_exit_code(shared_sandbox):
    with pytest.raises(CommandExitException) as failure:
        shared_sandbox.commands.run("echo out >/dev/stdout; echo err >/dev/stderr; exit 3")
    result = failure.value
    assert (result.stdout, result.stderr, result.exit_code, result.error) == ("out\n", "err\n", 3, "exit status 3")


@pytest.mark.sdk
def test_a_command_runs_as_the_chosen_user_in_the_chosen_folder(shared_sandbox):
    script = 'echo $(id -u) $USER $LOGNAME $HOME $PWD $(umask) "$A"'
    run = shared_sandbox.commands.run
    assert run(script).stdout == "1000 user user /home/user /home/user 0022 \n"
    assert run(script, user="root", cwd="/tmp", envs={"A": "$b"}).stdout == "0 root root /root /tmp 0022 $b\n"
    assert run("echo $(id -u) $(id -G) $PWD", user="4242").stdout == "4242 0 /\n"


def test_a_command_has_its_users_groups_and_none_of_envds_powers(shared_sandbox):
    shared_sandbox.commands.run("echo extra:x:4321:user >>/etc/group", user="root")
    script = "cat /proc/self/status; echo Fds: /proc/$$/fd/*; echo Cgroup: $(</proc/self/cgroup)"
    lines = shared_sandbox.commands.run(script).stdout.splitlines()
    status = {name: value.split() for name, value in (line.split(":", 1) for line in lines)}
    assert status["Uid"] == status["Gid"] == ["1000"] * 4
    assert "4321" in status["Groups"] and "0" not in status["Groups"]
    assert [int(status[name][0], 16) for name in ("CapEff", "CapPrm", "SigIgn", "SigBlk")] == [0, 0, 0, 0]
    # The fourth is the folder that bash is reading.
    assert len(status["Fds"]) == 4
    assert status["Cgroup"] == ["0::/users"]


@pytest.mark.sdk
def test_a_bad_start_names_its_cause(shared_sandbox):
    run = shared_sandbox.commands.run
    with pytest.raises(InvalidArgumentException, match="/no/such"):
        run("true", cwd="/no/such")
    with pytest.raises(AuthenticationException, match="stranger"):
        run("true", user="stranger")
    with pytest.raises(InvalidArgumentException, match="NUL"):
        run("true", envs={"A": "a\0b"})
    with pytest.raises(InvalidArgumentException, match="128 KiB"):
        run("#" * 200_000)


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_program_that_cannot_run_starts_and_exits_as_in_a_shell(envd, program, code):
    messages = envd.read_all("Process/Start", {"process": {"cmd": program}})
    assert "start" in messages[0]["event"]
    assert program.encode() in output(messages, "stderr")
    assert (messages[-2]["event"]["end"]["exitCode"], messages[-1]) == (code, {})


@pytest.mark.sdk
def test_stdin_reaches_the_command_until_it_is_closed(shared_sandbox):
    handle = shared_sandbox.commands.run("wc -c", background=True, stdin=True)
    handle.send_stdin(b"\xff" * 300_000)
    handle.send_stdin("é")
    handle.close_stdin()
    assert handle.wait().stdout == "300002\n"
    assert shared_sandbox.commands.run("cat; readlink /proc/self/fd/0").stdout == "/dev/null\n"


def test_input_that_cannot_be_delivered_is_an_error(shared_sandbox):
    handle = shared_sandbox.commands.run("sleep 300", background=True, stdin=True)
    with pytest.raises(SandboxException, match="no terminal"):
        shared_sandbox.pty.send_stdin(handle.pid, b"x")
    handle.close_stdin()
    handle.close_stdin()
    with pytest.raises(SandboxException, match="closed"):
        handle.send_stdin("x")
    handle.kill()
    with pytest.raises(NotFoundException):
        handle.send_stdin("x")


def test_streamed_input_is_passed_on_as_it_arrives(shared_sandbox):
    handle = shared_sandbox.commands.run("cat >streamed", background=True, stdin=True)

    def pieces():
        yield b"one"
        wait_for(lambda: shared_sandbox.files.exists("streamed") and shared_sandbox.files.read("streamed") == "one")
        yield b"two"

    shared_sandbox.commands.stream_input(handle.pid, pieces())
    handle.close_stdin()
    handle.wait()
    assert shared_sandbox.files.read("streamed") == "onetwo"


@pytest.mark.core
@pytest.mark.sdk
def test_kill_ends_the_whole_process_group(shared_sandbox):
    handle = shared_sandbox.commands.run("sleep 300 & echo $!; wait", background=True)
    child = first_line(handle)
    watcher = shared_sandbox.commands.connect(handle.pid)
    assert handle.pid in [process.pid for process in shared_sandbox.commands.list()]
    assert handle.kill()
    with pytest.raises(CommandExitException) as failure:
        watcher.wait()
    assert (failure.value.exit_code, failure.value.error) == (-1, "signal: killed")
    wait_for(lambda: not is_alive(shared_sandbox, child))
    assert handle.pid not in [process.pid for process in shared_sandbox.commands.list()]
    assert not handle.kill()


def test_kill_reaches_the_children_of_a_leader_that_has_exited(shared_sandbox):
    handle = shared_sandbox.commands.run("sleep 300 & echo $!", background=True)
    child = first_line(handle)
    wait_for(lambda: not is_alive(shared_sandbox, handle.pid))
    assert handle.kill()
    wait_for(lambda: not is_alive(shared_sandbox, child))


@pytest.mark.sdk
def test_a_timeout_ends_only_the_leader_even_with_nobody_attached(shared_sandbox):
    child = "while kill -0 $PPID 2>/dev/null; do sleep 0.2; done; sleep 1; echo more && touch outlived"
    script = f"bash -c {shlex.quote(child)} & sleep 300"
    unattended = shared_sandbox.commands.run(script, background=True, timeout=3 * SLOWDOWN)
    unattended.disconnect()
    with pytest.raises(TimeoutException):
        shared_sandbox.commands.run("sleep 300", timeout=1)
    wait_for(lambda: shared_sandbox.files.exists("outlived"))
    assert not is_alive(shared_sandbox, unattended.pid)


def test_a_timeout_on_connect_ends_only_the_stream_and_sigterm_finds_a_tag(envd):
    process = {"process": {"tag": "sleeper"}}
    with envd.open("Process/Start", bash("exec sleep 300", tag="sleeper")) as started:
        next(started)
        messages = envd.read_all("Process/Connect", process, {"Connect-Timeout-Ms": "300"})
        assert messages[-1]["error"]["code"] == "deadline_exceeded"
        assert envd.call("Process/SendSignal", {**process, "signal": "SIGNAL_SIGTERM"}).json() == {}
        assert next(started)["event"]["end"]["status"] == "signal: terminated"


def test_the_end_waits_for_a_child_that_holds_the_output(shared_sandbox):
    assert shared_sandbox.commands.run("(sleep 0.5; echo late) & echo early").stdout == "early\nlate\n"


def test_an_idle_stream_sends_keepalives(envd):
    with envd.open("Process/Start", bash("sleep 300"), {"Keepalive-Ping-Interval": "1"}) as messages:
        process = next(messages)["event"]["start"]
        assert next(messages) == {"event": {"keepalive": {}}}
    envd.call("Process/SendSignal", {"process": process, "signal": 9}).raise_for_status()


def test_commands_started_together_each_get_their_own_output(envd):
    def run(number):
        messages = envd.read_all("Process/Start", bash(f"echo {number}; exit {number}"))
        return int(output(messages)), messages[-2]["event"]["end"]["exitCode"]

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(run, range(1, 41))) == [(number, number) for number in range(1, 41)]


def test_a_malformed_call_gets_an_error_in_the_protocols_form(envd):
    def refusal(method, request):
        (end,) = envd.read_all(method, request)
        return end["error"]["code"], end["error"]["message"]

    data = frame({"data": {"input": {"stdin": base64.b64encode(b"x").decode()}}})
    for method, request, cause in [
        ("Process/Start", b"\0\0\0\0\x01{", "malformed"),
        ("Process/Start", b"\0\0\0\0\x09{}", "inside a frame"),
        ("Process/Start", b"\0\x7f\0\0\0", "over the limit"),
        ("Process/Start", b"", "no message"),
        ("Process/Start", {}, "no program"),
        ("Process/StreamInput", data, "name its process"),
    ]:
        code, message = refusal(method, request)
        assert code == "invalid_argument" and cause in message
    for response, status, code in [
        (envd.call("Process/Dance", {}), 501, "unimplemented"),
        (envd.call("Process/CloseStdin", {"process": {"pid": "many"}}), 400, "invalid_argument"),
        (envd.call("Process/SendInput", {"pad": " " * (17 << 20)}), 400, "invalid_argument"),
        (envd.post("/process.Process/List", headers={"Content-Type": "application/proto"}), 400, "invalid_argument"),
    ]:
        assert (response.status_code, response.json()["code"]) == (status, code)
