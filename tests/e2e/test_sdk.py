"""The main flows through E2B's Python SDK, sync and async. Everything here runs with both tested versions."""

import asyncio
import random
import re
import sys
import uuid

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    Template,
    TimeoutException,
)

from harness import ROOT, SLOWDOWN, wait_for

pytestmark = pytest.mark.sdk

BYTES = random.Random(1).randbytes(300_000)


@pytest.mark.core
@pytest.mark.smoke
def test_the_python_example_runs_in_a_guest(node):
    done = node.run(sys.executable, ROOT / "examples/hello.py")
    assert done.returncode == 0, done.stderr.decode()
    assert re.fullmatch(r"Linux [a-z0-9]{20} .*cloud.*\n42\n\n", done.stdout.decode())


def test_a_sandbox_is_found_connected_to_and_killed(node):
    metadata = {"run": uuid.uuid4().hex, "a b": "c&d=é"}
    with Sandbox.create(metadata=metadata, envs={"GREETING": "hej"}, timeout=600) as made:
        (listed,) = Sandbox.list(SandboxQuery(metadata=metadata)).next_items()
        assert (listed.sandbox_id, listed.metadata) == (made.sandbox_id, metadata)

        again = Sandbox.connect(made.sandbox_id)
        assert again.commands.run("echo $GREETING $E2B_SANDBOX_ID").stdout == f"hej {made.sandbox_id}\n"
        again.set_timeout(1800)
        assert again.get_info().end_at > listed.end_at

        assert again.kill() is True
        assert made.is_running() is False
        assert made.kill() is False
        with pytest.raises(SandboxNotFoundException):
            made.get_info()


def test_a_deadline_that_kills_ends_a_sandbox_and_its_commands(node):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "kill"})
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(TimeoutException):
        command.wait()
    wait_for(lambda: node.state(sandbox.sandbox_id) == "gone")


def test_mistakes_raise_the_sdks_own_errors(node):
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match="bsae"):
        Sandbox.create("bsae")
    assert Template.exists("base") and not Template.exists("bsae")


def test_a_command_streams_its_output_and_reports_its_exit_code(shared_sandbox):
    seen = []
    with pytest.raises(CommandExitException) as raised:
        shared_sandbox.commands.run(
            "whoami; pwd; echo oops >&2; exit 3", user="root", cwd="/etc", on_stdout=seen.append
        )
    assert ("".join(seen), raised.value.stderr, raised.value.exit_code) == ("root\n/etc\n", "oops\n", 3)


def test_a_background_command_takes_stdin_after_a_reconnect(shared_sandbox):
    started = shared_sandbox.commands.run("tr a-z A-Z", background=True, stdin=True)
    started.disconnect()
    assert started.pid in [process.pid for process in shared_sandbox.commands.list()]
    command = shared_sandbox.commands.connect(started.pid)
    shared_sandbox.commands.send_stdin(started.pid, "quiet")
    shared_sandbox.commands.close_stdin(started.pid)
    assert command.wait().stdout == "QUIET"


def test_a_terminal_can_be_resized(shared_sandbox):
    screen = bytearray()
    terminal = shared_sandbox.pty.create(PtySize(rows=24, cols=80))
    shared_sandbox.pty.resize(terminal.pid, PtySize(rows=17, cols=91))
    shared_sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=screen.extend)
    assert b"17 91" in screen


def test_files_are_written_watched_moved_and_removed(shared_sandbox):
    files = shared_sandbox.files
    assert files.make_dir("dir") and not files.make_dir("dir")
    watch = files.watch_dir("dir")
    assert files.write("dir/bytes", BYTES).path == "/home/user/dir/bytes"
    assert {event.name for event in watch.get_new_events()} == {"bytes"}
    watch.stop()

    files.rename("dir/bytes", "dir/é")
    assert [(entry.name, entry.size, entry.owner) for entry in files.list("dir")] == [("é", len(BYTES), "user")]
    assert files.read("dir/é", format="bytes") == BYTES
    files.remove("dir")
    with pytest.raises(FileNotFoundException):
        files.read("dir/é")


def test_signed_urls_upload_and_download_with_no_other_credential(shared_sandbox):
    httpx.post(shared_sandbox.upload_url("signed"), files={"file": BYTES}, timeout=60).raise_for_status()
    assert httpx.get(shared_sandbox.download_url("signed"), timeout=60).content == BYTES


def test_metrics_describe_the_guest(shared_sandbox):
    sample = wait_for(shared_sandbox.get_metrics)[-1]
    assert sample.cpu_count == shared_sandbox.get_info().cpu_count
    assert 0 < sample.mem_used < sample.mem_total
    assert 0 < sample.disk_used < sample.disk_total


async def test_async_sandboxes_work_side_by_side(node):
    async def life(number):
        async with await AsyncSandbox.create(envs={"NUMBER": str(number)}) as sandbox:
            await sandbox.files.write("mine", f"file {number}")
            return (await sandbox.commands.run("echo $NUMBER $(< mine)")).stdout

    assert await asyncio.gather(*map(life, range(4))) == [f"{number} file {number}\n" for number in range(4)]


async def test_async_commands_terminals_and_watches_stream(shared_sandbox):
    sandbox = await AsyncSandbox.connect(shared_sandbox.sandbox_id)
    events, screen = asyncio.Queue(), bytearray()
    await sandbox.files.make_dir("watched")
    watch = await sandbox.files.watch_dir("watched", on_event=events.put_nowait)

    command = await sandbox.commands.run('read name; : > "watched/$name"; echo made', background=True, stdin=True)
    await sandbox.commands.send_stdin(command.pid, "new\n")
    assert (await command.wait()).stdout == "made\n"
    assert (await asyncio.wait_for(events.get(), 60 * SLOWDOWN)).name == "new"
    await watch.stop()

    terminal = await sandbox.pty.create(PtySize(rows=17, cols=91), on_data=screen.extend)
    await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"17 91" in screen


async def test_an_async_command_fails_when_its_sandbox_is_killed(node):
    metadata = {"run": uuid.uuid4().hex}
    async with await AsyncSandbox.create(metadata=metadata) as sandbox:
        listed = await AsyncSandbox.list(SandboxQuery(metadata=metadata)).next_items()
        assert [info.sandbox_id for info in listed] == [sandbox.sandbox_id]
        command = await sandbox.commands.run("sleep 1000", background=True, timeout=0)
        assert await sandbox.kill() is True
        with pytest.raises(TimeoutException):
            await command.wait()
        assert await sandbox.is_running() is False
