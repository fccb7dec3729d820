"""Containers inside a guest, under Debian's docker.io."""

import pytest
from e2b import Sandbox, Template

from harness import SLOWDOWN, debian, images, wait_for
from harness.builds import build
from harness.internet import Internet
from harness.registry import Registry

LIFETIME = 900 * SLOWDOWN
# dockerd waits only briefly for a containerd of its own, and an emulated guest on a busy host is slow.
START = "containerd & until [ -S /run/containerd/containerd.sock ]; do sleep 1; done; exec dockerd"
READY = "[ -S /run/docker.sock ] && docker info >/dev/null"
# Notes each name that the sandbox has had, as the container sees it.
FOLLOW = "while true; do cat /sandbox-name >>/out/names; sleep 0.2; done"

pytestmark = pytest.mark.timeout(LIFETIME)


def run(sandbox, command):
    return sandbox.commands.run(command, user="root", timeout=LIFETIME).stdout.splitlines()


@pytest.fixture(scope="module")
def docker(node):
    """A sandbox that starts with its daemon running, and has the image `busybox`."""
    root = images.layer(images.file("busybox.tar", images.tar(*images.busybox_entries())))
    with Internet(), Registry() as registry:
        template = Template().from_image(registry.push(debian.image(debian.docker_layer(), root), "docker:1"))
        build(node, template.set_user("root").set_start_cmd(START, READY), "docker", memory_mb=1024)
        with Sandbox.create("docker", timeout=LIFETIME) as sandbox:
            run(sandbox, "docker import /busybox.tar busybox")
            yield sandbox


def test_a_container_has_overlay_storage_limits_and_the_internet_through_the_bridge(docker):
    script = """
        echo $$; awk '$2 == "/" { print $3 }' /proc/mounts; cat /sys/fs/cgroup/memory.max
        ip route | grep -o 'default via [0-9.]*'; wget -qO- http://good.test/host"""
    docker.files.write("/script", script)
    seen = run(docker, "docker run --rm --memory 64m -v /script:/script busybox sh /script")
    assert seen == ["1", "overlay", str(64 << 20), "default via 172.17.0.1", "<good.test>"]


def test_a_container_is_frozen_for_a_capture_and_goes_on_after_it(docker):
    mounts = "-v /etc/hosts:/sandbox-name -v /out:/out"
    [container] = run(docker, f"docker run --detach --network none {mounts} busybox sh -c '{FOLLOW}'")
    run(docker, "mkdir /sys/fs/cgroup/mine; echo 1 >/sys/fs/cgroup/mine/cgroup.freeze")
    watcher = docker.files.watch_dir("/sys/fs/cgroup/docker")

    docker.pause()
    docker.connect(timeout=LIFETIME)
    assert "cgroup.freeze" in {event.name for event in watcher.get_new_events()}
    [child] = docker.fork(timeout=LIFETIME)
    with child:
        for sandbox in (docker, child):
            run(sandbox, "rm -f /out/names")
            wait_for(lambda it=sandbox: it.files.exists("/out/names") and it.sandbox_id in it.files.read("/out/names"))
            assert sandbox.files.read("/sys/fs/cgroup/mine/cgroup.freeze") == "1\n"
        assert run(child, f"docker exec {container} hostname") == [container[:12]]
