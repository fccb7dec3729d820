"""Pausing and resuming: by a call, by a deadline and by a request."""

import contextlib
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState, TimeoutException

from harness import SLOWDOWN, Witness, host, wait_for

BOOT_ID = "/proc/sys/kernel/random/boot_id"
# Keeps a secret in memory alone, and tells it for each line of input.
KEEPER = 'secret=$RANDOM$RANDOM; while read -r name; do echo "$$ $secret" > "$name.new"; mv "$name.new" "$name"; done'


@pytest.fixture
def create(node):
    """Creates sandboxes with the API's own fields, and kills them afterwards."""
    with contextlib.ExitStack() as stack:

        def make(**fields):
            body = {"templateID": "base", "timeout": 300 * SLOWDOWN, **fields}
            made = node.http.post("/v2/sandboxes", json=body).raise_for_status().json()
            return stack.enter_context(Sandbox.connect(made["sandboxID"], timeout=1))

        yield make


def show(node, sandbox, **params):
    return node.http.get(f"/sandboxes/{sandbox.sandbox_id}", params=params).raise_for_status().json()


def post(node, sandbox, route, **body):
    return node.http.post(f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)


def run_out(node, sandbox):
    """Lets the deadline pass, and gives the sandbox as it is once paused."""
    sandbox.set_timeout(0)
    return wait_for(lambda: (detail := show(node, sandbox))["state"] == "paused" and detail)


def kept_for(detail):
    return detail["expiresAt"] and datetime.fromisoformat(detail["expiresAt"]) - datetime.fromisoformat(detail["endAt"])


def envd(node, sandbox, path, **headers):
    return node.http.get(path, headers={"Host": f"49983-{sandbox.sandbox_id}.localhost", **headers})


@pytest.mark.core
@pytest.mark.sdk
@pytest.mark.smoke
def test_processes_memory_files_and_tokens_survive_a_pause_at_each_level(node, sandbox):
    keeper = sandbox.commands.run(KEEPER, background=True, stdin=True, timeout=0)
    keeper.disconnect()

    def ask(name):
        sandbox.commands.send_stdin(keeper.pid, f"{name}\n")
        wait_for(lambda: sandbox.files.exists(name))
        return sandbox.files.read(name)

    before, connected = ask("before"), post(node, sandbox, "connect").json()
    for level in ("resident", "local", "committed"):
        assert post(node, sandbox, "pause", durability=level).status_code == 204
        assert not sandbox.is_running()
        resumed = post(node, sandbox, "connect", timeout=300 * SLOWDOWN)
        assert (resumed.status_code, resumed.json()) == (201, connected)
        assert ask(level) == sandbox.files.read("before") == before
    assert post(node, sandbox, "connect").status_code == 200


@pytest.mark.sdk
def test_a_paused_sandbox_is_shown_listed_and_deleted_and_takes_no_call_that_needs_it_running(node, create):
    sandbox = create(metadata={"test": "paused"})
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    assert sandbox.pause() is True
    assert sandbox.pause() is False
    with pytest.raises(TimeoutException, match="paused"):
        command.wait()

    detail = show(node, sandbox)
    assert (detail["state"], detail["pauseMode"], detail["envdUnresponsiveAtPause"]) == ("paused", "full", False)
    assert detail["expiresAt"] is None
    for states, count in (([SandboxState.PAUSED], 1), ([SandboxState.RUNNING], 0), (None, 1)):
        assert len(Sandbox.list(SandboxQuery(metadata={"test": "paused"}, state=states)).next_items()) == count
    assert node.http.get("/sandboxes", params={"metadata": "test=paused"}).json() == []
    assert sandbox.get_metrics() == []
    for route, body in (("timeout", {"timeout": 5}), ("refreshes", {}), ("fork", {}), ("snapshots", {})):
        reply = post(node, sandbox, route, **body)
        assert reply.status_code == 409, route
        assert "is paused" in reply.json()["message"]
    assert node.http.get("/snapshots", params={"sandboxID": sandbox.sandbox_id}).json() == []

    assert sandbox.kill()
    assert post(node, sandbox, "connect").status_code == 404
    assert post(node, sandbox, "pause").status_code == 404


def test_a_pause_becomes_durable_by_itself_and_a_caller_can_wait_for_it(node, sandbox):
    assert "durability" not in show(node, sandbox, durability="committed")
    sandbox.pause()
    assert show(node, sandbox, durability="local")["durability"] in ("local", "committed")
    assert show(node, sandbox, durability="committed")["durability"] == "committed"
    listed = node.http.get("/v2/sandboxes", params={"state": "paused"}).json()
    assert [entry["durability"] for entry in listed if entry["sandboxID"] == sandbox.sandbox_id] == ["committed"]

    sandbox.connect()
    assert post(node, sandbox, "pause", durability="committed").status_code == 204
    assert show(node, sandbox)["durability"] == "committed"


def test_a_pause_that_has_been_answered_outlives_its_vmm(new_node):
    node = new_node("[pool_manager]\npool_size = 0\n[runner]\npause_linger_ms = 600000")
    sandbox = Sandbox.create(**node.sdk)
    witness = Witness.plant(sandbox, random.Random(1))
    (vmm,) = host.vmms(node.pid)
    sandbox.pause()
    witness.check(sandbox.connect())
    assert host.vmms(node.pid) == [vmm], "a quick resume did not use the VM that lingered"

    witness = witness.change(sandbox, random.Random(2))
    sandbox.pause()
    os.kill(vmm.pid, signal.SIGKILL)
    wait_for(lambda: not host.vmms(node.pid))
    witness.check(sandbox.connect())


def test_a_snapshot_without_memory_has_the_files_that_were_never_synced(node, sandbox):
    sandbox.files.write("note", "only in the page cache")
    snapshot = post(node, sandbox, "snapshots", memory=False).raise_for_status().json()["snapshotID"]
    with Sandbox.create(snapshot) as copy:
        assert copy.files.read("note") == "only in the page cache"
    assert Sandbox.delete_snapshot(snapshot)


def test_ls_shows_what_a_pause_holds_and_rm_takes_the_same_filters(node, create):
    running, paused, other = (create(metadata={"sweep": value}) for value in ("yes", "yes", "no"))
    paused.pause()
    other.pause()
    filters = ("--state", "paused", "-m", "sweep=yes")
    assert wait_for(lambda: json.loads(node.cli("ls", *filters).stdout)[0].get("storedBytes")) > 1 << 20

    assert node.cli("rm", check=False).returncode == 2
    assert node.cli("rm", running.sandbox_id, *filters, check=False).returncode == 2
    assert json.loads(node.cli("rm", *filters).stdout) == [{"sandboxID": paused.sandbox_id}]
    assert [node.state(it.sandbox_id) for it in (running, paused, other)] == ["running", "gone", "paused"]


@pytest.mark.parametrize("dropped_by", ["pause", "deadline", "connect"])
def test_without_its_memory_a_sandbox_boots_from_its_disk_as_itself(node, create, dropped_by):
    fields = {"autoPause": True, "autoPauseMemory": False} if dropped_by == "deadline" else {}
    sandbox = create(envVars={"KEPT": "yes"}, **fields)
    sandbox.files.write("note", "on disk")
    boot_id = sandbox.files.read(BOOT_ID)
    if dropped_by == "deadline":
        run_out(node, sandbox)
    elif dropped_by == "pause":
        post(node, sandbox, "pause", memory=False).raise_for_status()
    else:
        post(node, sandbox, "pause", durability="committed").raise_for_status()
    assert show(node, sandbox)["pauseMode"] == ("full" if dropped_by == "connect" else "filesystem")

    assert post(node, sandbox, "connect", memory=dropped_by != "connect").status_code == 201
    assert sandbox.files.read(BOOT_ID) != boot_id
    assert sandbox.commands.run("echo $KEPT $E2B_SANDBOX_ID $(<note)").stdout == f"yes {sandbox.sandbox_id} on disk\n"


def test_a_deadline_pauses_by_default_and_that_pause_is_kept(node, create):
    default, asked, killed = create(), create(autoPause=True), create(autoPause=False)
    assert [show(node, each)["lifecycle"]["onTimeout"] for each in (default, asked, killed)] == [
        "pause",
        "pause",
        "kill",
    ]
    assert kept_for(run_out(node, default)) is None
    assert kept_for(run_out(node, asked)) is None
    killed.set_timeout(0)
    assert post(node, killed, "connect").status_code == 404

    assert default.connect().commands.run("echo back").stdout == "back\n"
    assert show(node, default)["expiresAt"] is None
    default.pause()
    assert show(node, default)["expiresAt"] is None


def test_a_paused_sandbox_has_no_deadline_and_gets_a_new_one_when_resumed(node, create):
    sandbox = create(autoPause=False)
    sandbox.set_timeout(2 * SLOWDOWN)
    deadline = datetime.fromisoformat(show(node, sandbox)["endAt"])
    sandbox.pause()
    wait_for(lambda: datetime.now(UTC) > deadline + timedelta(seconds=1))

    before = time.time()
    assert post(node, sandbox, "resume", timeout=1000, autoPause=True).status_code == 201
    assert before <= datetime.fromisoformat(show(node, sandbox)["endAt"]).timestamp() - 1000 <= time.time()
    assert post(node, sandbox, "resume").status_code == 409
    assert kept_for(run_out(node, sandbox)) is None


def test_retention_is_set_at_create_changed_and_cleared(node, create):
    sandbox = create(pausedRetentionSeconds=7200)
    assert (show(node, sandbox)["pausedRetentionSeconds"], show(node, sandbox)["expiresAt"]) == (7200, None)
    sandbox.pause()
    assert kept_for(show(node, sandbox)) == timedelta(hours=2)

    def retain(seconds):
        path = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
        return node.http.put(path, json={"pausedRetentionSeconds": seconds}).status_code

    before = time.time()
    assert (retain(3600), retain(3599)) == (204, 400)
    assert before <= datetime.fromisoformat(show(node, sandbox)["expiresAt"]).timestamp() - 3600 <= time.time()
    assert retain(None) == 204
    assert (show(node, sandbox)["pausedRetentionSeconds"], show(node, sandbox)["expiresAt"]) == (None, None)


@pytest.mark.core
def test_many_requests_at_once_wake_a_sandbox_and_all_are_served(node, create):
    sandbox = create(autoResume={"enabled": True})
    sandbox.files.write("note", "hello")
    post(node, sandbox, "pause", durability="local").raise_for_status()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sandbox.files.read, ["note"] * 8)) == ["hello"] * 8
    assert show(node, sandbox)["state"] == "running"

    # A request with a body, sent the moment that its pooled connection has died.
    for n in range(3):
        sandbox.pause()
        sandbox.files.write("note", str(n) * 200_000)
        assert sandbox.files.read("note") == str(n) * 200_000


def test_only_a_request_that_would_be_admitted_wakes_a_sandbox(node, create):
    sandbox = create(autoResume={"enabled": True})
    sandbox.commands.run("exec python3 -m http.server 8000", background=True, timeout=0).disconnect()
    port = {"Host": f"8000-{sandbox.sandbox_id}.localhost"}
    wait_for(lambda: node.http.get("/", headers=port).is_success)
    run_out(node, sandbox)
    assert envd(node, sandbox, "/envs").status_code == 403
    assert envd(node, sandbox, "/envs", **{"X-Access-Token": "wrong"}).status_code == 403
    assert envd(node, sandbox, "/health").status_code == 502
    assert node.http.get(sandbox.download_url("/etc/hostname", use_signature_expiration=-5)).status_code == 403
    assert show(node, sandbox)["state"] == "paused"

    assert node.http.get(sandbox.download_url("/etc/hostname")).text.strip() == sandbox.sandbox_id
    sandbox.pause()
    assert node.http.get("/", headers=port).status_code == 200

    post(node, sandbox, "pause", memory=False).raise_for_status()
    assert node.http.get("/", headers=port).json()["message"] == "The sandbox was not found"
    assert show(node, sandbox)["state"] == "paused"


def test_a_full_node_leaves_a_sandbox_paused_and_an_expired_pause_leaves_the_disk(new_node):
    node = new_node("[pool_manager]\npool_size = 0\nauto_pause_retention_s = 2\n[runner]\nmax_sandboxes = 1")
    first = Sandbox.create(**node.sdk)
    post(node, first, "pause", durability="local").raise_for_status()
    second = Sandbox.create(**node.sdk)
    full = post(node, first, "connect")
    assert full.status_code == 429
    assert "maximum number of concurrent" in full.json()["message"]
    assert show(node, first)["state"] == "paused"

    second.set_timeout(0)
    wait_for(lambda: node.http.get(f"/sandboxes/{second.sandbox_id}").status_code == 404)
    wait_for(lambda: [path.name for path in (node.data_dir / "paused").iterdir()] == [first.sandbox_id])
    assert post(node, first, "connect").status_code == 201
