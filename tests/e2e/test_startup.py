"""A node that cannot start says why, and `hotbed doctor` says so beforehand."""

import json
import os
import socket
import subprocess

import pytest

from harness import HOTBED, SLOWDOWN

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
# In a mount namespace of its own, so that the host's /dev/kvm stays as it is.
HIDE_KVM = '[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec "$@"'
WITHOUT_KVM = ["unshare", "--mount", "sh", "-ec", HIDE_KVM, "sh"]
WITHOUT_CGROUPS = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o ro none /sys/fs/cgroup; exec "$@"', "sh"]


@pytest.fixture
def hotbed(new_node):
    """Runs a subcommand to its end, on a new data directory."""
    node = new_node(start=False)

    def run(*args, listen="127.0.0.1:0", wrapper=(), env=None):
        return subprocess.run(
            [*wrapper, HOTBED, *args, "--data-dir", node.data_dir, "--listen", listen],
            env={**os.environ, **node.variables, **(env or {})},
            capture_output=True,
            text=True,
            timeout=60 * SLOWDOWN,
        )

    return run


@pytest.fixture
def busy_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def failed_checks(done):
    """The text of each check that failed. Every one of them has a fix."""
    checks = json.loads(done.stdout)
    assert checks and all({"check", "ok", "detail", "fix"} <= check.keys() for check in checks)
    assert all(check["fix"] for check in checks if not check["ok"])
    return [f"{check['check']}: {check['detail']}: {check['fix']}" for check in checks if not check["ok"]]


def test_a_busy_port_is_named(hotbed, busy_address):
    done = hotbed("up", listen=busy_address)
    assert done.returncode == 1
    assert busy_address in done.stderr and "in use" in done.stderr


def test_a_missing_privilege_is_named(hotbed):
    done = hotbed("up", wrapper=AS_NOBODY)
    assert done.returncode == 1
    assert "root" in done.stderr and "sudo" in done.stderr


def test_firecracker_is_refused_where_kvm_is_unusable(hotbed):
    done = hotbed("up", "--vmm", "firecracker", wrapper=WITHOUT_KVM)
    assert done.returncode == 1
    assert "kvm" in done.stderr.lower()


def test_a_second_node_on_one_data_directory_is_refused_and_harms_nothing(node, sandbox):
    output = node.spawn("up", "--listen", "127.0.0.1:0").failure()
    assert str(node.data_dir) in output and "another" in output
    assert node.url in node.cli("env", "--data-dir", node.data_dir).stdout.decode()
    assert sandbox.commands.run("cat /etc/debian_version").stdout


def test_doctor_passes_a_host_that_can_run_a_node(hotbed):
    done = hotbed("doctor")
    failed_checks(done)
    assert done.returncode == 0, done.stdout


def test_doctor_names_a_missing_vmm(hotbed):
    done = hotbed("doctor", "--vmm", "qemu", env={"HOTBED_RUNNER_QEMU": "/nowhere/qemu"})
    assert done.returncode == 1
    assert any("/nowhere/qemu" in text for text in failed_checks(done))


def test_doctor_names_a_missing_privilege(hotbed):
    done = hotbed("doctor", wrapper=AS_NOBODY)
    assert done.returncode == 1
    assert any("sudo" in text for text in failed_checks(done))


def test_doctor_names_a_host_that_cannot_give_guests_a_network(hotbed):
    done = hotbed("doctor", wrapper=["setpriv", "--bounding-set=-net_admin"])
    assert done.returncode == 1
    assert any(text.startswith("netfilter: ") for text in failed_checks(done))


def test_doctor_names_a_busy_port(hotbed, busy_address):
    done = hotbed("doctor", listen=busy_address)
    assert done.returncode == 1
    assert any(busy_address in text for text in failed_checks(done))


def test_a_host_where_cgroups_cannot_be_made_is_refused_with_the_way_out(hotbed):
    done = hotbed("up", wrapper=WITHOUT_CGROUPS)
    assert done.returncode == 1
    assert "cgroup" in done.stderr and 'limits.cgroups = "optional"' in done.stderr


@pytest.mark.parametrize(("choice", "code"), [("required", 1), ("optional", 0)])
def test_doctor_names_missing_cgroups(hotbed, choice, code):
    done = hotbed("doctor", wrapper=WITHOUT_CGROUPS, env={"HOTBED_LIMITS_CGROUPS": choice})
    assert done.returncode == code
    assert any(text.startswith("cgroups: ") for text in failed_checks(done))
    assert not any(text.startswith("cgroups: ") for text in failed_checks(hotbed("doctor")))
