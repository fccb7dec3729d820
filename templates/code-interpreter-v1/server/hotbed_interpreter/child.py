"""A kernel's process: its output, and its end."""

import asyncio
import codecs
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Awaitable, Mapping, Sequence

from . import wire

# No less than a pipe holds, so that one read takes all that has been written.
_READ_SIZE = 1 << 20


class Died(Exception):
    """The process has ended. The message says how, and goes on from "the kernel"."""


class _Pipe:
    def __init__(self, stream: str) -> None:
        self.stream = stream
        # The writing end stays open here too, so that there is no end of file to tell from silence.
        self.reading, self.writing = os.pipe()
        os.set_blocking(self.reading, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> str:
        try:
            return self._decoder.decode(os.read(self.reading, _READ_SIZE))
        except BlockingIOError:
            return ""

    def close(self) -> None:
        os.close(self.reading)
        os.close(self.writing)


class Child:
    """A process in a session of its own. What it leaves in its group is killed when it ends.

    Its output is read only while `follow` runs, and only as fast as that passes it on.
    """

    def __init__(
        self,
        command: Sequence[str],
        cwd: str,
        variables: Mapping[str, str],
        stdin: int = subprocess.DEVNULL,
        inherited: Sequence[int] = (),
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipes = [_Pipe("stdout"), _Pipe("stderr")]
        self.end: asyncio.Future[str] = self._loop.create_future()
        try:
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                env=variables,
                stdin=stdin,
                stdout=self._pipes[0].writing,
                stderr=self._pipes[1].writing,
                pass_fds=inherited,
                start_new_session=True,
            )
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        # Not reaped yet, so its id cannot be another process's when the group is signalled.
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        self._loop.call_soon_threadsafe(self._reap)

    def _reap(self) -> None:
        self.signal(signal.SIGKILL)
        status = self._process.wait()
        if status == -signal.SIGKILL:
            self._note_end("was killed, perhaps because the sandbox ran out of memory")
        elif status < 0:
            self._note_end(f"was ended by signal {-status} ({signal.strsignal(-status)})")
        else:
            self._note_end(f"exited with status {status}")

    def _note_end(self, how: str) -> None:
        if not self.end.done():
            self.end.set_result(how)

    def signal(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            # It may have made itself another user's.
            with contextlib.suppress(PermissionError, ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self, why: str) -> None:
        self.signal(signal.SIGKILL)
        self._note_end(why)

    async def follow[T](self, event: Awaitable[T], emit: wire.Emit) -> T:
        """Passes the output on until `event` happens, with all that was written before it."""
        awaited = asyncio.ensure_future(event)
        try:
            while True:
                has_happened, has_ended = awaited.done(), self.end.done()
                await self.pass_on(emit)
                if has_happened:
                    return awaited.result()
                if has_ended:
                    raise Died(self.end.result())
                await self._wait_for_output_or(awaited)
        finally:
            awaited.cancel()

    async def pass_on(self, emit: wire.Emit) -> None:
        for pipe in self._pipes:
            if text := pipe.take():
                await emit(wire.output(pipe.stream, text))

    async def _wait_for_output_or[T](self, awaited: asyncio.Future[T]) -> None:
        news = asyncio.Event()

        def wake(_: object = None) -> None:
            news.set()

        awaited.add_done_callback(wake)
        self.end.add_done_callback(wake)
        for pipe in self._pipes:
            self._loop.add_reader(pipe.reading, wake)
        try:
            await news.wait()
        finally:
            awaited.remove_done_callback(wake)
            self.end.remove_done_callback(wake)
            for pipe in self._pipes:
                self._loop.remove_reader(pipe.reading)

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
