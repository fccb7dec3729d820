"""What runs a context's code, and the languages that there are."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from jupyter_client.kernelspec import KernelSpecManager

from .bash import Bash
from .child import Child
from .jupyter import Jupyter, python_spec
from .sandbox import Sandbox
from .wire import Emit, Refusal, Run

_SHORT_NAMES = {"py": "python", "python3": "python", "js": "javascript", "ts": "typescript"}


class Engine(Protocol):
    """One life of a kernel. Its coroutines raise `Died` when the process ends."""

    child: Child

    async def get_ready(self, emit: Emit) -> None: ...

    async def run(self, run: Run, sandbox: Sandbox, emit: Emit) -> None: ...

    def interrupt(self) -> None: ...


type Launch = Callable[[str, Sandbox, ExitStack], Engine]
"""Starts an engine in a folder, and leaves in the stack what must be freed after it."""


def canonical(language: str | None) -> str:
    name = (language or "python").lower()
    return _SHORT_NAMES.get(name, name)


def launcher(language: str) -> Launch:
    if language == "python":
        return partial(Jupyter, python_spec())
    if language == "bash":
        return Bash
    manager = KernelSpecManager()
    installed = {str(found["spec"]["language"]).lower(): name for name, found in manager.get_all_specs().items()}
    if language not in installed:
        known = ", ".join(sorted({"python", "bash", *installed}))
        raise Refusal(400, f"no kernel for {language[:100]!r} is installed in this sandbox; its languages are {known}")
    return partial(Jupyter, manager.get_kernel_spec(installed[language]))
