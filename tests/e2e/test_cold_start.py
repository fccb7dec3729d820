"""Sandboxes straight from images, with drives."""

import pytest
from e2b import CommandExitException

from harness import IN_LAB, images
from harness.builds import create, output, start
from harness.registry import Registry

# When its guest booted, which a snapshot keeps.
BOOTED = "stat -c %y /etc/resolv.conf"


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


def drive(registry, name, *entries, **more):
    image = registry.push(images.Image([images.layer(*entries)]), name)
    return {"driveID": name, "source": {"image": image}, **more}


@pytest.mark.core
@pytest.mark.timeout(1800 if IN_LAB else 400)
def test_an_image_starts_with_its_size_and_drives_and_the_second_start_is_a_restore(new_node, registry):
    node = new_node("[pool_manager]\npool_size = 0\n")
    body = {
        "image": registry.push(images.busybox(env={"FROM_IMAGE": "yes"}, workdir="/work"), "cold"),
        "cpuCount": 1,
        "memoryMB": 256,
        "diskSizeMB": 2048,
        "attachedDrives": [
            drive(registry, "data", images.file("set/a", "data"), images.file("hidden"), subPath="set"),
            drive(registry, "out", images.file("b", "out"), mountPath="/work/out", readOnly=False, diskSizeMB=1024),
        ],
    }
    first = start(node, "/sandboxes-cold", {**body, "envVars": {"OWN": "1"}})
    assert output(first, "whoami; pwd; nproc; echo $FROM_IMAGE $OWN; ls /mnt/data; cat /mnt/data/a out/b") == (
        "root\n/work\n1\nyes 1\na\ndataout"
    )
    root_mib, out_mib = map(int, output(first, "for it in / out; do df -Pm $it | awk 'END {print $2}'; done").split())
    assert 1900 < root_mib <= 2048 and 900 < out_mib <= 1024
    with pytest.raises(CommandExitException, match="Read-only"):
        output(first, "touch /mnt/data/new")
    booted = output(first, f"echo first > out/b; {BOOTED}")

    pulled = len(registry.requests)
    with start(node, "/sandboxes-cold", body) as second:
        assert output(second, BOOTED) == booted
        assert output(second, "echo [$OWN]; cat out/b") == "[]\nout"
    assert len(registry.requests) == pulled

    # What a drive holds goes wherever its sandbox does.
    snapshot = first.create_snapshot()
    output(first, "echo later > out/b")
    with create(node, snapshot.snapshot_id) as copy:
        assert output(copy, "cat out/b /mnt/data/a") == "first\ndata"
    node.http.post(f"/sandboxes/{first.sandbox_id}/pause", json={"memory": False}).raise_for_status()
    first.connect()
    assert output(first, BOOTED) != booted
    assert output(first, "cat out/b /mnt/data/a") == "later\ndata"
    first.kill()


def test_a_sandbox_with_a_drive_is_adopted_by_the_next_runner_and_paused_whole(cluster, registry):
    drives = [drive(registry, name, images.file("name", name), readOnly=False) for name in "abcd"]
    body = {"image": registry.push(images.busybox(), "adopted"), "memoryMB": 256, "attachedDrives": drives}
    sandbox = start(cluster, "/sandboxes-cold", body)
    output(sandbox, "echo 1 >> /mnt/d/name; sync")
    cluster.restart("runner")
    output(sandbox, "echo 2 >> /mnt/d/name; sync")
    [child] = sandbox.fork()
    cluster.http.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"durability": "committed"}).raise_for_status()
    cluster.restart("runner")
    for each in (sandbox.connect(), child):
        assert output(each, "echo 3 > /proc/sys/vm/drop_caches; cat /mnt/?/name") == "abcd1\n2"
        each.kill()


def test_an_image_that_is_missing_is_refused_by_name(node, registry):
    reply = node.http.post("/sandboxes-cold", json={"image": f"{registry.host}/absent:1"})
    assert reply.status_code in (400, 404) and "absent:1" in reply.json()["message"]
