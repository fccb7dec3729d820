"""The SSH module, applied to an emulated server with systemd, sshd and KVM. E2E_TERRAFORM names tofu or terraform."""

import contextlib
import json
import os
import subprocess
import sys

import httpx
import pytest
from e2b import Sandbox

from harness import ROOT, TARGET, host, wait_for
from harness.deploy import Terraform, readme_example, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

# Under two layers of emulation.
SETTINGS = {
    "guest.assets_dir": "/srv/guest",
    "guest.vcpus": 1,
    "pool_manager.pool_size": 0,
    "pool_manager.lease_s": 60,
    "pool_manager.lost_after_s": 3600,
    "runner.boot_timeout_s": 1500,
    "runner.freeze_timeout_ms": 60_000,
    "memory.idle_cpu_percent": 100,
}


@contextlib.contextmanager
def service(script):
    """Gives the first line that it prints."""
    with subprocess.Popen([ROOT / "scripts" / script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield it.stdout.readline().strip()


@pytest.fixture
def server(tmp_path):
    """Runs commands in it. Its port 8080 is this host's too."""
    (port,) = host.free_ports(1)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
    login = [
        "ssh",
        "-F",
        "none",
        "-i",
        tmp_path / "key",
        "-p",
        str(port),
        "-o",
        "StrictHostKeyChecking=no",
        "-o",
        "BatchMode=yes",
    ]
    login += ["-o", "UserKnownHostsFile=/dev/null", "-o", "ConnectTimeout=60", "admin@127.0.0.1"]

    def ssh(command):
        return run(*login, f"sudo sh -c '{command}'").strip()

    ssh.port = port
    with subprocess.Popen([ROOT / "scripts/lab", "--machine", tmp_path / "key.pub", f"{port}:22,8080:8080"]) as lab:
        try:
            wait_for(
                lambda: lab.poll() is not None or subprocess.run([*login, "true"], capture_output=True).returncode == 0,
                600,
            )
            yield ssh
            print(ssh("journalctl --unit hotbed\\* --lines 120"))
        finally:
            lab.terminate()


def test_apply_gives_a_cluster_that_outlasts_a_restart_and_destroy_leaves_nothing(server, tmp_path):
    run(ROOT / "scripts/dist", tmp_path / "dist")
    terraform = Terraform(os.environ.get("E2E_TERRAFORM", "tofu"), tmp_path, "ssh")
    with service("postgres") as database, service("seaweedfs") as s3_port:
        bucket = {
            "backend": "s3",
            "bucket": "hotbed",
            "region": "test",
            "endpoint": f"http://10.0.2.2:{s3_port}",
            "path_style": True,
        }
        variables = {
            "hosts": [
                {
                    "name": "lab",
                    "address": "10.0.2.15",
                    "ssh_address": "127.0.0.1",
                    "ssh_port": server.port,
                    "labels": {"disk": "slow"},
                }
            ],
            "ssh": {"user": "admin", "private_key_file": str(tmp_path / "key")},
            "package": str(next((tmp_path / "dist").glob("*.deb"))),
            "database_url": database.replace("127.0.0.1", "10.0.2.2"),
            "repository": bucket | {"access_key_id": "tester", "secret_access_key": "sesame"},
            "firecracker_directory": str(TARGET / "firecracker"),
            "settings": SETTINGS,
            "drain_seconds": 10,
        }
        (terraform.folder / "terraform.tfvars.json").write_text(json.dumps(variables))
        said = terraform("apply", "-auto-approve")
        given = json.loads(terraform("output", "-json", "sdk_variables"))
        assert (
            given["E2B_API_URL"] == "http://10.0.2.15:8080"
            and given["E2B_API_KEY"] not in said
            and "sesame" not in said
        )
        env = {name: value.replace("10.0.2.15", "127.0.0.1") for name, value in given.items()}
        sdk = {name.removeprefix("E2B_").lower(): value for name, value in env.items()} | {"request_timeout": 600}
        api = httpx.Client(base_url=sdk["api_url"], headers={"X-API-Key": sdk["api_key"]}, timeout=600, trust_env=False)
        wait_for(lambda: api.get("/health").is_success)
        (node,) = api.get("/nodes").json()
        assert node["vmm"].startswith("firecracker") and node["labels"] == {"disk": "slow"}
        assert run(sys.executable, "-c", readme_example(), env=env, cwd=tmp_path).endswith("\n42\n\n")
        terraform("plan", "-detailed-exitcode")

        sandbox = Sandbox.create(timeout=3000, **sdk)
        sandbox.commands.run("echo kept >/dev/shm/note", timeout=600)
        processes = 'pgrep firecracker; pgrep -f "^hotbed store"'
        before, runner = server(processes), server("systemctl show --value -p MainPID hotbed-runner")
        variables["settings"] = SETTINGS | {"runner.max_sandboxes": 7}
        (terraform.folder / "terraform.tfvars.json").write_text(json.dumps(variables))
        terraform("apply", "-auto-approve")
        assert len(before.split()) == 2 and server(processes) == before
        assert server("systemctl show --value -p MainPID hotbed-runner") != runner
        wait_for(lambda: api.get("/nodes").json()[0]["maxSandboxes"] == 7)
        assert sandbox.commands.run("cat /dev/shm/note", timeout=600).stdout == "kept\n"

        assert "its sandboxes cannot be moved" in terraform("destroy", "-auto-approve", code=1)
        wait_for(lambda: api.get("/nodes").json()[0]["status"] == "ready", 600)
        assert sandbox.connect(**sdk).commands.run("cat /dev/shm/note", timeout=600).stdout == "kept\n"
        sandbox.kill()
        terraform("destroy", "-auto-approve")
    left = 'pgrep -l "hotbed|firecracker"; ls /dev/ublkb*; (findmnt --list -o TARGET; dpkg --list) | grep hotbed'
    assert server(f'({left}; find / /sys/fs/cgroup -xdev -name "*hotbed*") 2>/dev/null; true') == ""
