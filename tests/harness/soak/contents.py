"""What a sandbox must hold, and changes to it that are safe to send again when their answer is lost."""

import base64
import hashlib
import random
from dataclasses import dataclass, replace

SIZE = 1 << 20
MOST_PATCHED = 24 << 10
IN_MEMORY, ON_DISK, UPLOADED = "/dev/shm/soak", "/home/user/soak", "/home/user/uploaded"
# A command whose answer was lost may still run, or come late. It must then find that its turn is over.
TURN = "set -e; exec 9>>/dev/shm/turn; flock 9; "


@dataclass(frozen=True)
class Contents:
    """The same bytes in a tmpfs file and in a disk file, and the last file that was uploaded."""

    turn: int = 0
    data: bytes = bytes(SIZE)
    uploaded: bytes | None = None

    def change(self, rng: random.Random) -> tuple["Contents", str]:
        """The next contents, and the script that makes them of these."""
        patch = rng.randbytes(rng.randrange(1, MOST_PATCHED))
        offset = rng.randrange(SIZE - len(patch))
        write = f"dd of=$file bs=1M seek={offset} oflag=seek_bytes conv=notrunc iflag=fullblock status=none"
        script = (
            f"{TURN}(($(</dev/shm/turn) + 0 == {self.turn})) || exit 0; for file in {IN_MEMORY} {ON_DISK}; do "
            f"truncate -s {SIZE} $file; base64 -d <<<{base64.b64encode(patch).decode()} | {write}; done; "
            f"echo {self.turn + 1} >/dev/shm/turn"
        )
        data = self.data[:offset] + patch + self.data[offset + len(patch) :]
        return replace(self, turn=self.turn + 1, data=data), script

    def check(self) -> tuple[str, str]:
        """A script, and what it must print. Direct I/O reads the disk itself, and not the guest's cache."""
        if self.turn == 0:
            return f"test ! -e {ON_DISK}", ""
        files = {IN_MEMORY: self.data} | ({} if self.uploaded is None else {UPLOADED: self.uploaded})
        script = f"{TURN}dd if={ON_DISK} iflag=direct bs=1M status=none | md5sum - {' '.join(files)}"
        sums = ({"-": self.data} | files).items()
        return script, "".join(f"{hashlib.md5(data).hexdigest()}  {name}\n" for name, data in sums)
