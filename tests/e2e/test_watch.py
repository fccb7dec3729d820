"""Watches, polled and streamed."""

import asyncio

import pytest
from e2b import AsyncSandbox, FileNotFoundException, InvalidArgumentException, RateLimitException, SandboxException

from harness import SLOWDOWN, wait_for
from harness.envd import Envd


def changes(events):
    return [f"{event.type.value} {event.name}" for event in events]


@pytest.mark.core
@pytest.mark.sdk
def test_a_polled_watch_has_every_change_that_has_returned(shared_sandbox):
    files = shared_sandbox.files
    files.make_dir("polled/inner")
    watch = files.watch_dir("polled", include_entry=True)
    files.write("polled/a", "text")
    events = watch.get_new_events()
    assert changes(events) == ["create a", "chmod a", "write a"]
    assert (events[-1].entry.path, events[-1].entry.size) == ("/home/user/polled/a", 4)
    files.write("polled/inner/unseen", "text")
    files.rename("polled/a", "polled/b")
    files.remove("polled/b")
    events = watch.get_new_events()
    assert changes(events) == ["rename a", "create b", "remove b"]
    assert events[-1].entry is None
    assert watch.get_new_events() == []
    watch.stop()


@pytest.mark.sdk
async def test_a_streamed_recursive_watch_covers_folders_made_later(shared_sandbox):
    sandbox = await AsyncSandbox.connect(shared_sandbox.sandbox_id)
    await sandbox.files.make_dir("streamed")
    events = asyncio.Queue()
    watch = await sandbox.files.watch_dir("streamed", events.put_nowait, recursive=True)
    await sandbox.commands.run("mkdir -p streamed/a/b/c && echo text >streamed/a/b/c/file")
    seen = []
    async with asyncio.timeout(60 * SLOWDOWN):
        while "write a/b/c/file" not in seen:
            seen += changes([await events.get()])
    assert {"create a", "create a/b", "create a/b/c", "create a/b/c/file"} < set(seen)
    await watch.stop()


def test_only_a_folder_that_exists_can_be_watched(node, shared_sandbox):
    with pytest.raises(FileNotFoundException):
        shared_sandbox.files.watch_dir("missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        shared_sandbox.files.watch_dir("/etc/passwd")
    with Envd(node, shared_sandbox) as envd:
        for method in ["GetWatcherEvents", "RemoveWatcher"]:
            assert envd.call(f"Filesystem/{method}", {"watcherId": "none"}).json()["code"] == "not_found"


def test_a_watch_that_nobody_empties_says_that_it_lost_changes(shared_sandbox):
    shared_sandbox.files.make_dir("/dev/shm/busy")
    watch = shared_sandbox.files.watch_dir("/dev/shm/busy")
    shared_sandbox.commands.run("cd /dev/shm/busy && seq -f %0250g 2500 | xargs touch")
    assert changes(watch.get_new_events()[:1]) == [f"create {1:0250}"]
    with pytest.raises(SandboxException, match="some are lost"):
        watch.get_new_events()
    watch.stop()


def test_watches_are_limited_and_a_stream_that_closes_frees_its_place(node, sandbox):
    with Envd(node, sandbox) as envd:

        def create():
            return envd.call("Filesystem/CreateWatcher", {"path": "/tmp"}).is_success

        with envd.open("Filesystem/WatchDir", {"path": "/tmp"}, {"Keepalive-Ping-Interval": "1"}) as messages:
            assert [next(messages), next(messages)] == [{"start": {}}, {"keepalive": {}}]
            assert all(create() for _ in range(127))
            with pytest.raises(RateLimitException, match="128 watches"):
                sandbox.files.watch_dir("/tmp")
        wait_for(create)
