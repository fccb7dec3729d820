"""One bash for all the runs of a context.

It is interactive, with no terminal: only then does an interrupt or a syntax error end the run and leave the shell. It
takes its lines from a socket, and answers there. Code and variables reach it in files, so that nothing in them can be
taken for one of those lines.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import secrets
import shlex
import signal
import socket
import tempfile

from . import wire
from .child import Child
from .sandbox import Sandbox

# Above the descriptors that scripts choose for themselves.
_STDERR = 199
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Bash:
    def __init__(self, cwd: str, sandbox: Sandbox, stack: contextlib.ExitStack) -> None:
        self._sandbox, self._number, self._heard = sandbox, 0, b""
        self._wrapper, self._code = _nameless_file(stack), _nameless_file(stack)
        ours, theirs = socket.socketpair()
        self._socket = stack.enter_context(ours)
        self._socket.setblocking(False)
        with theirs:
            command = ["bash", "--norc", "--noediting", "+H", "+o", "history", "-i"]
            self.child = Child(command, cwd, sandbox.variables, theirs.fileno(), [self._wrapper, self._code])

    async def get_ready(self, emit: wire.Emit) -> None:
        # Prompts and notices go nowhere. Each run gets the real stderr back.
        self._tell(f"exec {_STDERR}>&2 2>/dev/null; unset HISTFILE TMOUT")
        await self._status(emit)

    async def run(self, run: wire.Run, sandbox: Sandbox, emit: wire.Emit) -> None:
        if wrong := [name for name in run.variables if not _NAME.fullmatch(name)]:
            raise wire.Refusal(400, f"bash can have no variable named {wrong[0][:100]!r}")
        lines = [
            f"unset -v {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in sandbox.changes_since(self._sandbox).items()
            if _NAME.fullmatch(name)
        ]
        if sandbox.name != self._sandbox.name:
            lines.append(f"RANDOM={secrets.randbits(31)}")
        passing = "".join(f"{name}={shlex.quote(value)} " for name, value in run.variables.items())
        lines.append(f"{passing}source /dev/fd/{self._code} </dev/null 2>&{_STDERR} {_STDERR}>&-")
        _replace(self._wrapper, "\n".join(lines))
        _replace(self._code, run.code)

        self._number += 1
        self._sandbox = sandbox
        self._tell(f"source /dev/fd/{self._wrapper}")
        await emit(wire.count(self._number))
        if status := await self._status(emit):
            await emit(wire.error("ExitStatus", str(status)))

    def interrupt(self) -> None:
        self.child.signal(signal.SIGINT)
        # An interrupt drops the line that bash is reading, which may be this one.
        self._ask_for_status()

    def _ask_for_status(self) -> None:
        self._tell(f'builtin echo "{self._number} $?" >&0')

    def _tell(self, line: str) -> None:
        # If bash has gone, its child says how.
        with contextlib.suppress(OSError):
            self._socket.send(f"{line}\n".encode())

    async def _status(self, emit: wire.Emit) -> int:
        self._ask_for_status()
        return await self.child.follow(self._hear_status(), emit)

    async def _hear_status(self) -> int:
        loop = asyncio.get_running_loop()
        while not (found := re.search(rb"^%d (\d+)\n" % self._number, self._heard, re.MULTILINE)):
            try:
                more = await loop.sock_recv(self._socket, 4096)
            except OSError:
                more = b""
            if not more:
                await loop.create_future()
            self._heard = self._heard[-4096:] + more
        self._heard = self._heard[found.end() :]
        return int(found[1])


def _nameless_file(stack: contextlib.ExitStack) -> int:
    with tempfile.TemporaryFile() as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _STDERR + 1)
    stack.callback(os.close, descriptor)
    return descriptor


def _replace(descriptor: int, text: str) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.seek(0)
        file.truncate()
        file.write(os.fsencode(text) + b"\n")
