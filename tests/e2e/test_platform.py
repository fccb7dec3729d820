"""What becomes of captured memory when the VMM is upgraded."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Sandbox, Template

from harness import builds, functions, images
from harness.registry import Registry


@pytest.fixture
def next_qemu(tmp_path):
    """What runs a command on a host whose QEMU calls itself the next minor release."""
    program = Path(shutil.which("qemu-system-x86_64"))
    major, minor = re.search(rb"version (\d+)\.(\d)", subprocess.check_output([program, "--version"])).groups()
    copy = Path(shutil.copy(program, tmp_path))
    words = b"emulator version %s." % major
    copy.write_bytes(program.read_bytes().replace(words + minor, words + b"%d" % (int(minor) + 1)))
    return ["unshare", "--mount", "sh", "-c", f'mount --bind {copy} {program} && exec "$@"', "sh"]


def test_templates_functions_and_image_starts_are_captured_again_and_a_pause_boots_from_its_disk(new_node, next_qemu):
    with Registry() as registry:
        node = new_node(f'{registry.settings}[pool_manager]\npool_size = 0\n[runner]\nvmm = "qemu"\n')
        image = images.busybox()
        cold = {"image": registry.push(image, "small:1"), "cpuCount": 1, "memoryMB": 256}
        builds.start(node, "/sandboxes-cold", cold).kill()
        template = Template().from_template("base").run_cmd("echo built >/home/user/step")
        builds.build(node, template.set_start_cmd("exec sleep 12345", "true"), "app")
        function = functions.Function(node, "fun")
        function.deploy(functions.server(), *functions.SERVE, *functions.secret())
        paused = builds.create(node, "app")
        paused.files.write("note", "never synced")
        paused.pause()

        assert node.stop() == 0
        node.within = next_qemu
        node.start()
        with builds.create(node, "app") as sandbox:
            assert builds.output(sandbox, "cat step; cat /proc/[0-9]*/comm | grep -x sleep") == "built\nsleep"
        assert builds.output(builds.start(node, "/sandboxes-cold", cold), "echo hi") == "hi"
        assert function.call().is_success

    route = f"/sandboxes/{paused.sandbox_id}/connect"
    assert "its memory needs qemu" in node.http.post(route, json={}).json()["message"]
    node.http.post(route, json={"memory": False}).raise_for_status()
    assert Sandbox.connect(paused.sandbox_id, **node.sdk).files.read("note") == "never synced"
