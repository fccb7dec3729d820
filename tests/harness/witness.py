"""Known contents for a sandbox's memory and disk, and a model of them on the host."""

import hashlib
import random
from dataclasses import dataclass, replace

from e2b import Sandbox

from .setup import SLOWDOWN

SIZE = 512 << 10
IN_MEMORY = "/dev/shm/witness"
ON_DISK = "/home/user/witness"


@dataclass(frozen=True)
class Witness:
    """What a sandbox must hold: the same bytes in a tmpfs file and in a disk file, and a process with a known pid."""

    data: bytes
    pid: int

    @classmethod
    def plant(cls, sandbox: Sandbox, rng: random.Random) -> "Witness":
        data = rng.randbytes(SIZE)
        for path in (IN_MEMORY, ON_DISK):
            sandbox.files.write(path, data)
        sleeper = sandbox.commands.run("exec sleep infinity", background=True, timeout=0)
        sleeper.disconnect()
        return cls(data, sleeper.pid)

    def change(self, sandbox: Sandbox, rng: random.Random) -> "Witness":
        """Overwrites a random range in place, so that the newest layers hold only a part of each file."""
        patch = rng.randbytes(rng.randrange(1, SIZE // 4))
        offset = rng.randrange(SIZE - len(patch))
        sandbox.files.write("/dev/shm/patch", patch)
        write = f"dd if=/dev/shm/patch of=$file bs=1M seek={offset} oflag=seek_bytes conv=notrunc status=none"
        sandbox.commands.run(f"set -e; for file in {IN_MEMORY} {ON_DISK}; do {write}; done", timeout=60 * SLOWDOWN)
        return replace(self, data=self.data[:offset] + patch + self.data[offset + len(patch) :])

    def check(self, sandbox: Sandbox) -> None:
        """Fails unless `sandbox` holds all of it. Direct I/O reads the disk itself, and not the guest's cache."""
        script = (
            f"dd if={ON_DISK} iflag=direct bs=1M status=none | md5sum - {IN_MEMORY}; echo $(</proc/{self.pid}/comm)"
        )
        digest = hashlib.md5(self.data).hexdigest()
        found = sandbox.commands.run(script, timeout=60 * SLOWDOWN).stdout
        expected = f"{digest}  -\n{digest}  {IN_MEMORY}\nsleep\n"
        assert found == expected, f"{sandbox.sandbox_id} holds\n{found}and not\n{expected}"
