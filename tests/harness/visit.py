"""What `scripts/cluster` runs: a cluster, and a command or a shell that is pointed at it."""

import contextlib
import os
import signal
import subprocess
import sys

from .fleet import Fleet
from .setup import HOTBED


def main(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting PostgreSQL, SeaweedFS, two edges, two pool managers and three runners", file=sys.stderr)
    with contextlib.closing(Fleet()) as fleet:
        fleet.start()
        for member in fleet.members:
            print(f"{member.role:<14}{member.address:<18}pid {member.pid:<8}{member.server.log_path}", file=sys.stderr)
        path = f"{HOTBED.parent}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        if not command:
            print("Try `hotbed node ls`. The cluster is removed when this shell ends.", file=sys.stderr)
        return subprocess.call(command or ["bash", "--norc"], env={**os.environ, **fleet.env, "PATH": path})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
