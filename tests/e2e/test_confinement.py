"""What holds each VMM in: its user, its jail and its cgroup."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import SLOWDOWN, wait_for
from harness.confine import Vmm

pytestmark = pytest.mark.core

# The guest's RAM, the tables for it and the VMM's own pages. Under QEMU, also its translated code.
LIMIT_MIB = {"firecracker": 1024 + 8 + 96, "qemu": 1024 + 8 + 96 + 1216}


def dirty(sandbox, mib):
    sandbox.commands.run(f"dd if=/dev/zero of=/dev/shm/dirt bs=1M count={mib}", timeout=120 * SLOWDOWN)


def test_a_vmm_has_no_privileges_and_cannot_reach_another_or_the_node(node, sandbox, shared_sandbox):
    vmm, other = Vmm.of(node, sandbox), Vmm.of(node, shared_sandbox)
    assert 1_900_000_000 <= vmm.uid != other.uid
    threads = vmm.threads()
    assert len(threads) > 1
    for thread in threads:
        assert thread["Uid"].split() == thread["Gid"].split() == [str(vmm.uid)] * 4 and thread["Groups"] == ""
        assert {int(thread[kind], 16) for kind in ("CapInh", "CapPrm", "CapEff", "CapAmb")} == {0}
        assert thread["NoNewPrivs"] == "1"
        # KVM's own worker is listed as a thread, and never leaves the kernel.
        assert thread["Seccomp"] == "2" or thread["Name"].startswith("kvm-"), thread["Name"]
    for kind in ("mnt", "net", "pid", "ipc"):
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (vmm.pid, other.pid, node.pid)}) == 3, kind
    assert b"HOTBED_" in Path(f"/proc/{node.pid}/environ").read_bytes()
    assert Path(f"/proc/{vmm.pid}/environ").read_bytes() == b""
    assert Path(f"/proc/{vmm.pid}/oom_score_adj").read_text() == "500\n"

    # Even with the host's view of processes and files, which it does not have.
    assert vmm.can(f"os.kill({vmm.pid}, 0)") and not vmm.can(f"os.kill({other.pid}, 0)")
    assert vmm.can(f"open('/proc/{vmm.pid}/maps').read()") and not vmm.can(f"open('/proc/{other.pid}/maps').read()")
    assert vmm.can(f"open('{node.config_path}')") and not vmm.can(f"open('{node.data_dir}/api-key')")

    assert vmm.can("open('/disk', 'r+b')", jailed=True) and vmm.can("open('/memory', 'rb')", jailed=True)
    for path in (node.home, "/proc/1", "/sys", "/run/hotbed", "/etc/passwd", "/usr/bin/sh", "/dev/fuse"):
        assert not vmm.can(f"os.stat('{path}')", jailed=True), path
    for folder in ("/", "/staging", "/dev", "/dev/net"):
        assert vmm.can(f"os.listdir('{folder}')", jailed=True)
        assert not vmm.can(f"os.symlink('/', '{folder}/planted')", jailed=True), folder
    if node.vmm == "firecracker":
        assert not vmm.can("open('/memory', 'r+b')", jailed=True), "it could change the pages that others share"


def test_each_vm_has_a_cgroup_for_as_long_as_it_runs(node):
    with Sandbox.create() as sandbox:
        vmm = Vmm.of(node, sandbox)
        groups = vmm.groups()
        assert all(str(group.parent) in node.announced("cgroups") for group in groups)
        assert all(thread["cgroup"].count(vmm.vm_id) == len(groups) > 0 for thread in vmm.threads())
        assert vmm.memory_limit_mib == LIMIT_MIB[node.vmm]
        assert (vmm.cpu_percent, vmm.cpu_weight, int(vmm.file("pids.max").read_text())) == (300, 200, 98)
    wait_for(lambda: not vmm.groups())


def test_a_capture_that_does_not_fit_under_the_memory_limit_kills_nothing(node, sandbox):
    vmm = Vmm.of(node, sandbox)
    dirty(sandbox, 24)
    vmm.squeeze(spare_mib=20)
    (child,) = sandbox.fork(count=1)
    with child:
        assert child.files.get_info("/dev/shm/dirt").size == 24 << 20
    assert vmm.oom_kills == 0
    if node.vmm == "firecracker":
        wait_for(lambda: vmm.memory_limit_mib == LIMIT_MIB[node.vmm])


def test_a_vmm_over_its_memory_limit_ends_alone_and_the_log_says_why(node, sandbox, shared_sandbox):
    dirty(sandbox, 1)
    Vmm.of(node, sandbox).squeeze(spare_mib=16)
    with contextlib.suppress(Exception):
        dirty(sandbox, 200)
    wait_for(lambda: node.state(sandbox.sandbox_id) == "gone")
    assert re.search(rf"(?=.*{sandbox.sandbox_id}).*lack of memory", node.log)
    assert shared_sandbox.commands.run("echo fine", timeout=60 * SLOWDOWN).stdout == "fine\n"
