"""Tenants, keys and quotas on a real node. The pool manager's own tests try every route, and the races."""

import json
import secrets

import pytest
from e2b import AuthenticationException, RateLimitException, Sandbox, SandboxException, SandboxNotFoundException

from harness import HOTBED, SLOWDOWN, wait_for

MIB = 1 << 20


class Tenant:
    """A tenant that the operator made with the CLI."""

    def __init__(self, node, *limits):
        self.node, self.name = node, f"t-{secrets.token_hex(4)}"
        node.cli("tenant", "create", self.name, *limits)
        self.key = node.cli("key", "create", "-q", "--tenant", self.name).stdout.decode().strip()

    def create(self, template="base", **options):
        return Sandbox.create(template, timeout=300 * SLOWDOWN, api_key=self.key, **options)

    def listed(self):
        return {info.sandbox_id for info in Sandbox.list(api_key=self.key).next_items()}

    def cli(self, *args):
        return self.node.run("env", f"E2B_API_KEY={self.key}", HOTBED, *args)

    def http(self, method, path, headers=None, **options):
        return self.node.http.request(method, path, headers={"X-API-Key": self.key, **(headers or {})}, **options)

    def usage(self):
        return self.node.http.get(f"/tenants/{self.name}").json()["usage"]


@pytest.fixture
def tenant(node):
    made = []

    def make(*limits):
        made.append(Tenant(node, *limits))
        return made[-1]

    yield make
    for each in made:
        assert node.http.delete(f"/tenants/{each.name}?force=true").status_code in (204, 404)


@pytest.mark.sdk
def test_two_tenants_use_one_name_and_neither_reaches_the_others_things(tenant):
    ann, bob = tenant(), tenant()
    boxes = {}
    for each in (ann, bob):
        boxes[each] = each.create()
        boxes[each].files.write("whose", each.name)
        assert boxes[each].create_snapshot(name="task").snapshot_id == f"{each.name}/task:default"

    for each, other in ((ann, bob), (bob, ann)):
        theirs = boxes[other].sandbox_id
        assert each.listed() == {boxes[each].sandbox_id}
        for call in (Sandbox.connect, Sandbox.get_info, Sandbox.pause):
            with pytest.raises(SandboxNotFoundException):
                call(theirs, api_key=each.key)
        assert not Sandbox.kill(theirs, api_key=each.key)
        assert not Sandbox.delete_snapshot(f"{other.name}/task", api_key=each.key)
        with pytest.raises(SandboxException, match="not found"):
            each.create(f"{other.name}/task")
        assert b"was not found" in each.cli("exec", theirs, "true").stderr
        assert each.cli("exec", boxes[each].sandbox_id, "cat", "whose").stdout.decode() == each.name
        with each.create("task") as copy:
            assert copy.files.read("whose") == each.name


def test_a_key_stops_working_at_once_and_a_tenant_cannot_act_as_the_operator(node, tenant):
    ann = tenant("--sandboxes", "1")
    for args in [
        ("tenant", "set", ann.name, "--sandboxes", "none"),
        ("tenant", "ls"),
        ("tenant", "show", "default"),
        ("key", "create", "--tenant", "default"),
    ]:
        done = ann.cli(*args)
        assert (done.returncode, b"only an operator's key may" in done.stderr) == (1, True), args
    assert ann.http("PUT", "/templates/base/pool", json={"size": 0}).status_code == 403
    assert json.loads(ann.cli("tenant", "show").stdout)["quotas"]["sandboxes"] == 1

    made = json.loads(ann.cli("key", "create", "ci").stdout)
    listed = node.cli("key", "ls", "--tenant", ann.name).stdout.decode()
    assert (json.loads(listed)[0]["name"], made["key"] in listed) == ("ci", False)
    assert b"not the key" in ann.cli("key", "revoke", made["key"]).stderr
    assert Sandbox.list(api_key=made["key"]).next_items() == []
    node.cli("key", "revoke", made["keyID"])
    with pytest.raises(AuthenticationException):
        Sandbox.list(api_key=made["key"]).next_items()
    assert ann.listed() == set()


def test_creates_forks_resumes_and_wakes_all_need_a_seat(node, tenant):
    ann = tenant("--sandboxes", "2")
    sleeper = ann.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleeper.files.write("kept", "still here")
    sleeper.pause()
    parent = ann.create()
    child, refused = ann.http("POST", f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 2, "timeout": 600}).json()
    assert refused["error"]["error_code"] == "quota_sandboxes"

    with pytest.raises(RateLimitException, match="maximum number of concurrent sandboxes: its quota is 2"):
        ann.create(retries=0)
    with pytest.raises(RateLimitException):
        Sandbox.connect(sleeper.sandbox_id, api_key=ann.key, retries=0)
    visit = node.http.get("/", headers={"Host": f"8000-{sleeper.sandbox_id}.localhost"})
    assert (visit.status_code, ann.name in visit.text) == (429, False)
    assert (ann.usage()["sandboxes"], ann.usage()["pausedSandboxes"]) == (2, 1)

    Sandbox.kill(child["sandbox"]["sandboxID"], api_key=ann.key)
    assert sleeper.files.read("kept") == "still here"


def test_stored_bytes_count_shared_data_once_and_never_stop_a_deadlines_pause(node, tenant):
    ann = tenant("--builds", "2")
    box = ann.create()
    box.commands.run("head -c 48M /dev/urandom > data && sync")
    digest = box.commands.run("cksum data").stdout

    def snapshot(name):
        return ann.cli("snapshot", "create", box.sandbox_id, name, "--disk-only")

    assert snapshot("one").returncode == 0
    assert 48 * MIB <= wait_for(lambda: ann.usage()["storedBytes"]) < 72 * MIB
    assert snapshot("two").returncode == 0
    assert b"maximum number of concurrent builds" in snapshot("three").stderr

    node.cli("tenant", "set", ann.name, "--stored", "1MiB")
    with pytest.raises(RateLimitException, match="and its quota is 1048576"):
        ann.create(retries=0)

    box.set_timeout(0)
    wait_for(lambda: ann.http("GET", f"/sandboxes/{box.sandbox_id}").json().get("durability") == "committed")
    wait_for(lambda: ann.usage()["storedBytes"] > 72 * MIB)
    assert box.connect().commands.run("cksum data").stdout == digest
    wait_for(lambda: 48 * MIB <= ann.usage()["storedBytes"] < 72 * MIB)

    assert ann.cli("snapshot", "rm", "one", "two").returncode == 0
    wait_for(lambda: ann.usage()["storedBytes"] == 0)
    ann.create()


def test_a_pool_fills_only_the_seats_that_are_free(tenant):
    ann = tenant("--sandboxes", "2")
    ann.create().create_snapshot(name="task")
    assert ann.http("PUT", "/templates/task/pool", json={"size": 3}).status_code == 403
    ann.http("PUT", "/templates/task/pool", json={"size": 2}).raise_for_status()
    wait_for(lambda: ann.usage()["warm"] == 1, 120)
    ann.create()
    wait_for(lambda: ann.usage()["warm"] == 0)


def test_the_sdk_and_the_cli_wait_out_the_rate_when_they_are_told_to(tenant):
    ann = tenant("--rate", "1")

    def use_up_the_rate():
        with pytest.raises(RateLimitException, match="which is 1 a second"):
            for _ in range(200):
                Sandbox.list(api_key=ann.key, retries=0).next_items()

    use_up_the_rate()
    assert [ann.listed() for _ in range(2)] == [set(), set()]
    use_up_the_rate()
    assert ann.cli("ls").returncode == 0


def test_deleting_a_tenant_takes_force_and_then_leaves_nothing_on_the_node(node, tenant):
    ann = tenant()
    snapshots = set((node.data_dir / "snapshots").iterdir())
    running, paused = ann.create(), ann.create()
    running.create_snapshot()
    assert ann.cli("pause", paused.sandbox_id, "--wait", "local").returncode == 0
    [snapshot] = set((node.data_dir / "snapshots").iterdir()) - snapshots
    files = [snapshot, node.data_dir / "paused" / paused.sandbox_id]

    assert b"still has sandboxes (2) or snapshots (1)" in node.cli("tenant", "rm", ann.name, check=False).stderr
    assert running.is_running() and all(path.exists() for path in files)
    node.cli("tenant", "rm", ann.name, "--force")
    assert not running.is_running() and not any(path.exists() for path in files)
    assert ann.name not in node.cli("tenant", "ls", "-q").stdout.decode().split()


def test_a_tcp_tunnel_opens_only_for_the_owner(node, tenant):
    ann, bob = tenant(), tenant()
    box = ann.create()
    box.commands.run("python3 -m http.server 8000", background=True)

    def tunnel(key):
        headers = {"X-API-Key": key, "Connection": "upgrade", "Upgrade": "hotbed-tcp"}
        with node.http.stream("GET", f"/sandboxes/{box.sandbox_id}/ports/8000", headers=headers) as reply:
            return reply.status_code

    wait_for(lambda: tunnel(ann.key) == 101)
    assert [tunnel(key) for key in (bob.key, node.api_key)] == [404, 404]
