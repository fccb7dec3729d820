"""Where things are in this run, and how long to wait for them."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
TARGET = (ROOT / "target").resolve()
# What scripts/fixture-* have downloaded or made, since the tests themselves can reach no mirror.
FIXTURES = (TARGET / "fixtures").resolve()

IN_LAB = os.environ.get("E2E_LAB") == "1"
# The lab emulates a host that in turn runs guests. Every deadline is multiplied by this.
SLOWDOWN = 10 if IN_LAB else 1


def _private_binary() -> Path:
    """Copies the binary, so that a build during the run changes nothing and any user can run it."""
    folder = Path(tempfile.mkdtemp(prefix="bin"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    folder.chmod(0o755)
    return Path(shutil.copy(TARGET / "release/hotbed", folder))


def _take_variables(prefix: str) -> dict[str, str]:
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefix)}


HOTBED = _private_binary()

# The caller's HOTBED_* variables go to the nodes alone, and the caller's own E2B account is never used.
NODE_VARIABLES = {
    "HOTBED_GUEST_ASSETS_DIR": str(TARGET / "guest"),
    "HOTBED_RUNNER_FIRECRACKER": str(TARGET / "firecracker/firecracker"),
    "HOTBED_POOL_MANAGER_POOL_SIZE": "1" if IN_LAB else "2",
    # A pool that grew with one test's creates would use up the next one's CPU time.
    "HOTBED_POOL_MANAGER_MAX_POOL_SIZE": "1",
    "HOTBED_RUNNER_FREEZE_TIMEOUT_MS": str(5000 * SLOWDOWN),
    **_take_variables("HOTBED_"),
}
_take_variables("E2B_")


def wait_for(condition: Callable[[], T | None], timeout: float = 60) -> T:
    """Returns the first true value that `condition` gives, or fails at the deadline."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    pause = 0.01
    while True:
        value = condition()
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"still {value!r} after {timeout * SLOWDOWN:g} s")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2 * SLOWDOWN)
