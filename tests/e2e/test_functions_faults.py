"""Functions while roles die, and what the node and the repository keep of secrets."""

import contextlib
import json
import shutil
import signal
import subprocess

import pytest

from harness import Cluster, host, wait_for
from harness.functions import SERVE, SMALL, Function, server

SECRET = "correct-horse-battery-staple"
DOCKERFILE = 'FROM template:base\nCOPY app.py /srv/\nWORKDIR /srv\nUSER user\nCMD ["python3", "-S", "app.py"]\n'


@pytest.fixture(scope="module")
def vault():
    """A function from a Dockerfile with a secret, on a node whose roles are apart."""
    with contextlib.closing(Cluster()) as node:
        node.variables["HOTBED_POOL_MANAGER_POOL_SIZE"] = "0"
        node.start()
        function, code = Function(node, "vault"), server()
        (code / "Dockerfile").write_text(DOCKERFILE)
        (node.home / "token").write_text(f"{SECRET}\n")
        done = function.cli("deploy", code, *SERVE[2:], *SMALL, "--secret", f"TOKEN=@{node.home}/token", "--max", "1")
        assert b"initialising with [secret]" in done.stderr
        yield function


def test_requests_are_served_and_instances_started_with_no_pool_manager(vault):
    node = vault.node
    vault.ask()
    node.roles["pool-manager"].stop(signal.SIGKILL)
    assert node.http.get(vault.api).is_server_error
    assert vault.call("/?say=meanwhile").raise_for_status().headers["hotbed-start"] == "running"
    assert vault.call("/crash").status_code == 502
    assert vault.call().raise_for_status().headers["hotbed-start"] == "restore"
    node.start()
    wait_for(lambda: "meanwhile" in vault.log())


def test_acknowledged_invocations_survive_kill_9_of_every_role(vault):
    node = vault.node
    routes = [vault.defer(f"/{n}?sleep=3", str(n)) for n in range(12)]
    wait_for(lambda: vault.read()["instances"]["serving"])
    routes.append(vault.defer("/12"))
    orphans = {vmm.pid for vmm in host.vmms(node.pid)}
    assert orphans
    for role in node.roles.values():
        role.stop(signal.SIGKILL)
    node.start()
    outcomes = [vault.outcome(route) for route in routes]
    assert {it["status"] for it in outcomes} == {"succeeded"}
    assert any("may have run" in it["attempts"][0].get("error", "") for it in outcomes)
    assert [vault.read(f"{route}/result")["path"].partition("?")[0] for route in routes] == [f"/{n}" for n in range(13)]
    wait_for(lambda: not orphans & {vmm.pid for vmm in host.vmms()})


def test_a_secret_reaches_the_program_and_is_in_no_reply_log_or_object(vault):
    node = vault.node
    assert vault.ask("/?say=it+is+$TOKEN")["token"] == SECRET[::-1]
    wait_for(lambda: "it is [secret]" in vault.log())
    replies = [vault.read(route) for route in ("", "/versions", "/versions/1/status", "/logs")]
    assert replies[1][0]["secrets"] == ["TOKEN"]
    assert SECRET not in json.dumps(replies) + "".join(role.log for role in node.roles.values())
    assert not any(SECRET.encode() in path.read_bytes() for path in node.data_dir.glob("catalog.db*"))

    def is_in_repository(text):
        """A pack is frames of zstd, and chunks that did not compress."""
        objects = (path for path in (node.data_dir / "repository").rglob("*") if path.is_file())
        unpacked = (
            subprocess.run(["zstd", "-dcf", path], capture_output=True).stdout + path.read_bytes() for path in objects
        )
        return any(text.encode() in data for data in unpacked)

    manifests = (path.read_text() for path in node.data_dir.glob("snapshots/*/manifest.json"))
    [memory] = [json.loads(text)["manifest"]["memory"] for text in manifests if "has_secrets" in text]
    assert any(SECRET.encode() in (node.data_dir / f"layers/{layer}.data").read_bytes() for layer in memory)
    assert is_in_repository("the model is missing") and not is_in_repository(SECRET)
    indexes = [(node.data_dir / f"repository/layers/{layer}.index").read_bytes() for layer in memory]
    assert all(index.startswith(b"HBSEALED") for index in indexes)

    # A node with nothing cached starts it from the repository, but only with the key.
    key = node.data_dir / "secret-key"
    for text, status in [("0" * 64, 503), (key.read_text(), 200)]:
        node.close_roles()
        for name in ("layers", "snapshots"):
            shutil.rmtree(node.data_dir / name)
        key.write_text(text)
        node.start()
        assert vault.call().status_code == status
    assert vault.ask()["token"] == SECRET[::-1]
