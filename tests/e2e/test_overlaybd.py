"""An overlaybd image, read on demand from a real registry. The unit tests read files that others wrote."""

import hashlib
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import builds, images, overlaybd, wait_for
from harness.registry import PASSWORD, USERNAME, Fault, Registry

MIB = 1 << 20
LARGE = random.Random(5).randbytes(96 * MIB)


@pytest.fixture
def image(tmp_path):
    """A compressed layer in a tar with a large file, and a plain one that changes two small ones."""
    lower, upper = tmp_path / "lower", tmp_path / "upper"
    files = [images.file("large", LARGE), images.file("etc/motd", "lower"), images.file("etc/gone", "x")]
    overlaybd.ext4(lower, 512, *images.busybox_entries(), *files)
    shutil.copy(lower, upper)
    (tmp_path / "motd").write_text("upper")
    overlaybd.edit(upper, "cd etc", "rm gone", "rm motd", f"write {tmp_path / 'motd'} motd")
    base = overlaybd.layer(overlaybd.zfile(overlaybd.lsmt(lower)), in_tar=True)
    return images.Image([base, overlaybd.layer(overlaybd.lsmt(upper, lower))], {"PATH": images.PATH, "FROM": "image"})


def assert_reads_back(sandbox, mib):
    printed = builds.output(sandbox, f"set -o pipefail; dd if=/large bs=1M skip={mib} count=1 | sha256sum")
    assert printed.split()[0] == hashlib.sha256(LARGE[mib * MIB :][:MIB]).hexdigest()


def test_a_sandbox_starts_at_once_never_reads_wrong_data_and_in_time_needs_no_registry(new_node, image):
    base, top = (layer.blob for layer in image.layers)
    with Registry(auth="token") as registry:
        node = new_node(f"{registry.settings}attempts = 2\n[pool_manager]\npool_size = 0\n")
        login = {"type": "registry", "username": USERNAME, "password": PASSWORD}
        body = {"image": registry.push(image, "lazy:1"), "imageRegistry": login, "cpuCount": 1, "memoryMB": 256}
        # Only the copy asks for so much at once.
        registry.faults.append(no_copy := Fault("down", base.digest, min_range=6 * MIB))
        sandbox = builds.start(node, "/sandboxes-cold", body)
        assert builds.output(sandbox, "echo $FROM $(cat /etc/motd); ls /etc/gone || true") == "image upper"
        assert_reads_back(sandbox, 50)
        print(f"fetched {registry.sent(base.digest)} of {len(base.data)} bytes")
        assert MIB < registry.sent(base.digest) < len(base.data) / 8

        for mib, kind in ((10, "flip"), (20, "down"), (30, "cut")):
            with registry.failing(Fault(kind, base.digest, times=1)) as once:
                assert_reads_back(sandbox, mib)
            assert once.hits == 1
        with ThreadPoolExecutor() as pool:
            with registry.failing(Fault("down", base.digest)):
                reading = pool.submit(assert_reads_back, sandbox, 40)
                wait_for(lambda: "503" in node.stall(sandbox.sandbox_id))
            reading.result()

        sandbox.files.write("/etc/motd", "written")
        sandbox.pause()
        registry.faults.remove(no_copy)
        wait_for(lambda: list(node.data_dir.glob("repository/layers/*.blobs")))
        assert registry.sent(top.digest) >= len(top.data)

    assert node.stop() == 0
    node.start()
    sandbox.connect()
    assert_reads_back(sandbox, 80)
    assert sandbox.files.read("/etc/motd") == "written"
