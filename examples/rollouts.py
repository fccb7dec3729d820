"""Prepares a repository once, and runs 16 rollouts in forks of it.

Each rollout tries another fix for a bug and is rewarded if the tests pass. In training, a model would write the fix.
Needs `pip install e2b` and the variables that `hotbed env` prints.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import CommandExitException, Sandbox

ROLLOUTS = 16
REPOSITORY = "/home/user/calendar"
FILES = {
    "leap.py": "def is_leap(year):\n    return year % 3 == 0\n",
    "check.py": "from leap import is_leap\nassert [y for y in range(2020, 2030) if is_leap(y)] == [2020, 2024, 2028]\n",
}


def prepare(sandbox: Sandbox) -> None:
    """The slow part of a real task: cloning, installing, starting services. The forks inherit all of it."""
    for name, text in FILES.items():
        sandbox.files.write(f"{REPOSITORY}/{name}", text)
    commit = "git -c user.name=task -c user.email=task@example.com commit -qm 'Add leap years'"
    sandbox.commands.run(f"git init -q && git add . && {commit}", cwd=REPOSITORY)


def rollout(sandbox: Sandbox, divisor: int) -> int:
    """Makes one attempt, and returns its reward."""
    sandbox.commands.run(f"sed -i 's/% 3/% {divisor}/' leap.py", cwd=REPOSITORY, timeout=300)
    try:
        sandbox.commands.run("python3 check.py", cwd=REPOSITORY, timeout=300)
    except CommandExitException:
        return 0
    return 1


def main() -> None:
    with ExitStack() as stack:
        parent = stack.enter_context(Sandbox.create(timeout=600))
        prepare(parent)

        # One capture serves all of the children. Each can fail alone, as when the node is full.
        forks = parent.fork(count=ROLLOUTS, timeout=600, request_timeout=300)
        children = [stack.enter_context(fork) for fork in forks if isinstance(fork, Sandbox)]
        for fork in forks:
            if isinstance(fork, Exception):
                raise fork

        divisors = range(1, ROLLOUTS + 1)
        with ThreadPoolExecutor(ROLLOUTS) as threads:
            for divisor, reward in zip(divisors, threads.map(rollout, children, divisors), strict=True):
                print(f"year % {divisor}: reward {reward}")

        changes = parent.commands.run("git status --short", cwd=REPOSITORY).stdout
        print(f"changes in the parent: {changes or 'none'}")


if __name__ == "__main__":
    main()
