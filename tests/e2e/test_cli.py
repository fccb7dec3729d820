"""`start`, `ls`, `timeout`, `rm` and `exec` against a real node."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
from datetime import datetime, timedelta
from subprocess import DEVNULL, PIPE

import pytest

from harness import HOTBED, wait_for


@pytest.fixture
def box(shared_sandbox):
    return shared_sandbox.sandbox_id


@contextlib.contextmanager
def running(*args, stdin=DEVNULL):
    with subprocess.Popen([HOTBED, *args], stdin=stdin, stdout=PIPE, stderr=PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_gone(sandbox, pid):
    wait_for(lambda: not sandbox.files.exists(f"/proc/{int(pid)}"))


def lifetime(detail):
    return datetime.fromisoformat(detail["endAt"]) - datetime.fromisoformat(detail["startedAt"])


@pytest.mark.core
def test_a_sandbox_is_started_found_used_and_removed_with_the_lines_of_env(node):
    script = f"""
        set -eu
        eval "$(hotbed env --data-dir {shlex.quote(str(node.data_dir))})"
        id=$(hotbed start -q -t 1h -e GREETING='a b' -e PASSED -m suite=lifecycle)
        test "$(hotbed ls -q -m suite=lifecycle)" = "$id"
        hotbed exec "$id" printenv GREETING PASSED
        hotbed rm "$id" >/dev/null
        hotbed ls -m suite=lifecycle
    """
    env = {"PATH": f"{HOTBED.parent}:/usr/bin:/bin", "PASSED": "on"}
    done = subprocess.run(["/bin/sh", "-c", script], env=env, stdin=DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "a b\non\n[]\n", "")


def test_start_ls_timeout_and_rm_print_json_in_a_pipe(node, box):
    label = "a b&c=d%20é+"
    started = json.loads(node.cli("start", "base", "--timeout", "1h", "-m", f"k&é={label}").stdout)
    new = started["sandboxID"]
    assert started["metadata"] == {"k&é": label}
    assert "envdAccessToken" not in started
    assert timedelta(minutes=59) < lifetime(started) < timedelta(minutes=61)

    def listed(*filters):
        return [entry["sandboxID"] for entry in json.loads(node.cli("ls", *filters).stdout)]

    assert listed("-m", f"k&é={label}", "--template", "base", "--state", "running") == [new]
    assert listed("--state", "paused") == []
    assert listed().index(new) < listed().index(box)

    shortened = json.loads(node.cli("timeout", new, "20m").stdout)
    assert timedelta(minutes=20) <= lifetime(shortened) < timedelta(minutes=59)

    removed = node.cli("rm", "missing", new, new, check=False)
    assert (removed.returncode, json.loads(removed.stdout)) == (1, [{"sandboxID": new}])
    assert b"cannot remove missing" in removed.stderr
    assert new not in listed()


def test_a_refusal_names_its_cause(node, box):
    for args, code, expected in [
        (["start", "bsae"], 1, "bsae"),
        (["timeout", "missing", "60"], 1, "missing"),
        (["timeout", box, "soon"], 2, "1h30m"),
        (["rm", "../templates"], 2, "lowercase letters and digits"),
        (["ls", "-m", "a=1", "-m", "a=2"], 1, "two values"),
        (["exec", "missing", "true"], 125, "missing"),
        (["exec", "-u", "stranger", box, "true"], 125, "stranger"),
        (["exec", "-w", "/nowhere", box, "true"], 125, "/nowhere"),
        (["exec", box, "no-such-program"], 127, "no-such-program"),
        (["connect", box], 125, "needs a terminal"),
    ]:
        done = node.cli(*args, check=False)
        assert (done.returncode, done.stdout) == (code, b""), args
        assert expected in done.stderr.decode(), args
    wrong_key = subprocess.run([HOTBED, "ls"], env={**os.environ, "E2B_API_KEY": "e2b_00"}, capture_output=True)
    assert wrong_key.returncode == 1
    assert b"API key" in wrong_key.stderr


def test_exec_keeps_arguments_as_they_are_and_leaves_the_deadline_alone(node, box):
    before = node.http.get(f"/sandboxes/{box}").json()["endAt"]
    args = ["a b", "", "$HOME", "*", "; id", "it's", "--user", "--", "two\nlines"]
    for separator in [["--"], []]:
        printed = node.cli("exec", box, *separator, "printf", "<%s>", *args).stdout
        assert printed.decode() == "".join(f"<{arg}>" for arg in args)
    assert node.http.get(f"/sandboxes/{box}").json()["endAt"] == before


def test_exec_keeps_the_streams_apart_and_passes_on_the_exit_code(node, box):
    script = 'echo "$(id -un) $PWD $X"; echo problem >&2; exit 7'
    done = node.cli("exec", box, "-u", "root", "-w", "/tmp", "-e", "X=a=b", "--", "sh", "-c", script, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, b"root /tmp a=b\n", b"problem\n")


def test_a_command_that_a_signal_ends_gives_128_plus_its_number(node, box):
    for number in [signal.SIGHUP, signal.SIGKILL, signal.SIGSEGV, signal.SIGUSR2, signal.SIGXCPU, signal.SIGSYS, 40]:
        assert node.cli("exec", box, "sh", "-c", f"kill -{int(number)} $$", check=False).returncode == 128 + number


@pytest.mark.core
def test_stdin_arrives_whole_with_any_bytes_and_then_ends(node, box):
    data = random.Random(1).randbytes(1_000_003)
    assert node.cli("exec", box, "cat", input=data).stdout == data


def test_stdin_is_a_stream_that_need_not_end_or_be_read(node, box):
    with running("exec", box, "sh", "-c", "read a; echo $a; read b; echo $b", stdin=PIPE) as process:
        for line in [b"one\n", b"two\n"]:
            process.stdin.write(line)
            process.stdin.flush()
            assert process.stdout.readline() == line
        assert process.wait() == 0
    with open("/dev/zero", "rb") as endless, running("exec", box, "head", "-c", "3", stdin=endless) as process:
        assert (*process.communicate(), process.returncode) == (b"\0\0\0", b"", 0)
    assert node.cli("exec", "-n", box, "cat", input=b"unread").stdout == b""


def test_an_input_that_cannot_be_read_is_not_taken_for_an_empty_one(shared_sandbox, box):
    folder = os.open("/", os.O_RDONLY)
    with running("exec", box, "sh", "-c", "cat && touch ended", stdin=folder) as process:
        assert b"cannot read the input" in process.stderr.read()
        assert process.wait() == 125
    os.close(folder)
    assert not shared_sandbox.files.exists("ended")


def test_ctrl_c_reaches_the_command_and_its_children(shared_sandbox, box):
    script = "trap 'echo tidied; exit' INT; sh -c 'echo $$; exec sleep 1000'"
    with running("exec", box, "sh", "-c", script) as process:
        child = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(), process.returncode) == (b"tidied\n", b"", 130)
    wait_until_gone(shared_sandbox, child)


def test_a_command_that_ignores_the_signal_is_killed_even_while_nobody_reads_its_output(shared_sandbox, box):
    with running("exec", box, "sh", "-c", "trap '' TERM; echo $$ >&2; exec yes") as process:
        pid = process.stderr.readline()
        process.terminate()
        assert process.wait() == 143
    wait_until_gone(shared_sandbox, pid)


def test_a_timeout_ends_the_command(node, box):
    done = node.cli("exec", "--timeout", "1", box, "sh", "-c", "sleep 1001; true", check=False)
    assert done.returncode == 124
    assert b"--timeout" in done.stderr
    wait_for(lambda: node.cli("exec", box, "pgrep", "-f", "sleep 1001", check=False).returncode == 1)


def test_a_closed_pipe_ends_the_command_quietly(shared_sandbox, box):
    with running("exec", box, "sh", "-c", "echo $$; exec yes") as process:
        pid = process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    wait_until_gone(shared_sandbox, pid)


def test_exec_says_so_when_its_sandbox_is_killed(sandbox):
    with running("exec", sandbox.sandbox_id, "sh", "-c", "echo up; exec sleep 1000") as process:
        assert process.stdout.readline() == b"up\n"
        sandbox.kill()
        assert b"sandbox" in process.stderr.read()
        assert process.wait() == 125
