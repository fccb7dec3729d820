"""Firecracker's CPU templates."""

import json

import pytest
from e2b import Sandbox

from harness import IN_LAB, SLOWDOWN, host

# Bit 1 of ECX in leaf 1.
HIDDEN = "pclmulqdq"
WITHOUT_IT = {"register": "ecx", "bitmap": "0b" + "x" * 30 + "0x"}
TEMPLATE = {"cpuid_modifiers": [{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [WITHOUT_IT]}]}


@pytest.mark.core
@pytest.mark.timeout(300 * SLOWDOWN)
def test_a_cpu_template_shapes_the_guest_and_the_platform_and_needs_firecracker(new_node, tmp_path):
    path = tmp_path / "cpu.json"
    path.write_text(json.dumps(TEMPLATE))
    small = "[guest]\nvcpus = 1\nmemory_mib = 256\n[pool_manager]\npool_size = 0\n"
    node = new_node(f'{small}[runner]\ncpu_template = "{path}"\n', start=False)
    if not (IN_LAB or host.has_usable_kvm()):
        assert "cpu_template needs Firecracker" in node.spawn("up", "--listen", "127.0.0.1:0").failure()
        return
    node.start()
    with Sandbox.create(timeout=300 * SLOWDOWN, **node.sdk) as sandbox, open("/proc/cpuinfo") as own:
        flags = sandbox.files.read("/proc/cpuinfo").split()
        assert HIDDEN in own.read().split() and HIDDEN not in flags and "sse2" in flags
    assert "with CPU template" in node.http.get("/nodes").json()[0]["platform"]
