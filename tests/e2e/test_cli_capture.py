"""`pause`, `resume`, `fork`, `snapshot` and `rollback` against a real node, and the example that forks."""

import json
import sys

import pytest

from harness import ROOT


@pytest.fixture
def hotbed(node):
    """Runs a verb that must succeed, and reads its JSON. The sandboxes that the test leaves are removed."""

    def ids():
        return set(node.cli("ls", "-q").stdout.decode().split())

    before = ids()
    yield lambda *args: json.loads(node.cli(*args).stdout)
    if left := ids() - before:
        node.cli("rm", *left)


def shell(node, box, script):
    return node.cli("exec", box, "sh", "-c", script).stdout.decode()


def refusal(node, *args):
    done = node.cli(*args, check=False)
    assert done.returncode != 0
    return done.stderr.decode()


def test_a_pause_keeps_the_memory_unless_it_is_of_the_disk_only(node, hotbed):
    box = hotbed("start")["sandboxID"]
    shell(node, box, "echo disk > file; echo ram > /dev/shm/file")

    paused = hotbed("pause", box, "--wait", "committed")
    assert (paused["state"], paused["durability"], paused["pauseMode"]) == ("paused", "committed", "full")
    assert box in [entry["sandboxID"] for entry in hotbed("ls", "--state", "paused")]
    assert f"run `hotbed resume {box}`" in refusal(node, "exec", box, "true")
    assert "paused" in refusal(node, "pause", box)
    assert "paused" in refusal(node, "fork", box)
    assert hotbed("resume", box)["state"] == "running"
    assert shell(node, box, "cat file /dev/shm/file") == "disk\nram\n"

    assert hotbed("pause", box, "--disk-only")["pauseMode"] == "filesystem"
    hotbed("resume", box)
    assert shell(node, box, "cat file; ls /dev/shm") == "disk\n"


def test_start_chooses_what_a_deadline_does_and_whether_a_command_wakes_the_sandbox(node, hotbed):
    assert hotbed("start", "--on-timeout", "kill")["lifecycle"] == {"onTimeout": "kill", "autoResume": False}
    box = hotbed("start", "--on-timeout", "pause", "--auto-resume")["sandboxID"]
    hotbed("pause", box)
    assert shell(node, box, "echo awake") == "awake\n"


def test_fork_prints_children_that_have_their_parents_memory(node, hotbed):
    parent = hotbed("start")["sandboxID"]
    shell(node, parent, "echo inherited > /dev/shm/file")
    children = hotbed("fork", parent, "-n", "2")
    assert [child["parentSandboxID"] for child in children] == [parent, parent]
    assert not any("envdAccessToken" in child for child in children)
    for child in [child["sandboxID"] for child in children] + node.cli("fork", "-q", parent).stdout.decode().split():
        assert shell(node, child, "cat /dev/shm/file; echo $E2B_SANDBOX_ID") == f"inherited\n{child}\n"
    assert "1..=100" in refusal(node, "fork", parent, "-n", "101")


def test_a_snapshot_is_listed_started_rolled_back_to_and_removed(node, hotbed):
    box = hotbed("start")["sandboxID"]
    shell(node, box, "echo first > file")
    named = hotbed("snapshot", "create", box, "cli-first")
    assert (named["sandboxID"], named["durability"]) == (box, "committed")
    shell(node, box, "echo second > file")
    unnamed = node.cli("snapshot", "create", "-q", box, "--wait", "resident").stdout.decode().strip()

    def listed(*filters):
        return {entry["snapshotID"] for entry in hotbed("snapshot", "ls", *filters)}

    assert listed("--sandbox", box) == {named["snapshotID"], unnamed}
    assert listed("--name", "cli-first") == {named["snapshotID"]}

    assert hotbed("rollback", box, "cli-first")["sandboxID"] == box
    assert shell(node, box, "cat file") == "first\n"
    other = hotbed("start", unnamed)["sandboxID"]
    assert "not a snapshot of" in refusal(node, "rollback", other, "cli-first")

    removed = node.cli("snapshot", "rm", named["snapshotID"], "base", unnamed, check=False)
    assert removed.returncode == 1
    assert json.loads(removed.stdout) == [{"snapshotID": named["snapshotID"]}, {"snapshotID": unnamed}]
    assert b"cannot remove base" in removed.stderr
    assert listed("--sandbox", box) == set()
    assert shell(node, other, "cat file") == "second\n"


def test_the_rollouts_example_rewards_the_one_right_fix_and_leaves_nothing(node):
    before = node.cli("ls", "-q").stdout
    lines = node.run(sys.executable, ROOT / "examples/rollouts.py").stdout.decode().splitlines()
    assert lines == [*(f"year % {n}: reward {int(n == 4)}" for n in range(1, 17)), "changes in the parent: none"]
    assert set(node.cli("ls", "-q").stdout.split()) <= set(before.split())
