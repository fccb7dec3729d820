"""A stream of output in which a lost or a repeated line shows."""

from collections.abc import Callable
from concurrent.futures import Executor

from e2b import Sandbox

COUNT = "n=0; until test -e /dev/shm/stop; do echo $((n += 1)); sleep 0.01; done; echo $n"


def count(sandbox: Sandbox, pool: Executor) -> Callable[[], None]:
    """Follows a command that counts. Gives what stops it, and fails unless every line has arrived."""
    stream = pool.submit(sandbox.commands.run(COUNT, background=True, timeout=0).wait)

    def assert_whole() -> None:
        sandbox.files.write("/dev/shm/stop", "")
        *lines, last = stream.result().stdout.splitlines()
        assert lines == [str(n + 1) for n in range(int(last))]

    return assert_whole
