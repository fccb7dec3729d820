"""A context: runs that take turns in one kernel, and a new kernel when that one is lost."""

import asyncio
import contextlib
import logging
import uuid
from dataclasses import dataclass
from typing import Any

from . import wire
from .child import Died
from .engine import Engine, launcher
from .sandbox import Sandbox

MAX_WAITING = 256
_START_LIMIT_S = 300
_LAST_WORDS = 2000


@dataclass(frozen=True, eq=False)
class _Turn:
    run: wire.Run
    emit: wire.Emit
    given_up: asyncio.Event
    over: asyncio.Event


class Context:
    """One task owns the kernel, and starts one whenever there is work and none is alive."""

    def __init__(self, language: str, cwd: str, patience_s: float) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._launch, self._patience_s = launcher(language), patience_s
        self._waiting: list[_Turn] = []
        self._has_work = asyncio.Event()
        self._engine: Engine | None = None
        # Those who wait for a kernel to be ready. They get the reason if there is none.
        self._starters: list[asyncio.Future[str | None]] = []
        # How the last kernel ended, while nobody has been told.
        self._untold: str | None = None
        self._is_closed = False
        self._task = asyncio.create_task(self._serve())

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start_anew(self) -> None:
        """Waits until a new kernel is ready. Runs that wait for their turn get it in that one."""
        self._starters.append(outcome := asyncio.get_running_loop().create_future())
        self._stop("was restarted")
        if failure := await asyncio.shield(outcome):
            raise wire.Refusal(500, failure)

    def close(self) -> None:
        self._is_closed = True
        self._stop("was removed with its context")

    def _stop(self, why: str) -> None:
        if self._engine:
            self._engine.child.kill(why)
        self._has_work.set()

    def check_room(self) -> None:
        if len(self._waiting) >= MAX_WAITING:
            raise wire.Refusal(429, f"{MAX_WAITING} runs already wait for their turn in this context")

    async def run(self, run: wire.Run, emit: wire.Emit) -> None:
        """Cancelling this withdraws a run that waits, and interrupts one that has begun."""
        if self._is_closed:
            return await emit(_loss("was removed with its context"))
        turn = _Turn(run, emit, asyncio.Event(), asyncio.Event())
        self._waiting.append(turn)
        self._has_work.set()
        try:
            await turn.over.wait()
        finally:
            turn.given_up.set()
            if turn in self._waiting:
                self._waiting.remove(turn)

    async def _serve(self) -> None:
        while not self._is_closed:
            if self._starters or self._waiting:
                await self._live()
            else:
                self._has_work.clear()
                await self._has_work.wait()
        self._answer_starters(len(self._starters), "the context was removed")
        await self._fail_waiting(_loss("was removed with its context"))

    async def _live(self) -> None:
        """Starts a kernel, and serves with it until it ends."""
        with contextlib.ExitStack() as stack:
            if not (engine := await self._start(stack)):
                return
            while not engine.child.end.done():
                if self._waiting:
                    await self._take(engine, self._waiting.pop(0))
                    continue
                self._has_work.clear()
                # What is printed between runs belongs to none, and must not fill the pipe.
                with contextlib.suppress(Died):
                    await engine.child.follow(self._has_work.wait(), wire.discard)
                if engine.child.end.done():
                    self._untold = engine.child.end.result()

    async def _start(self, stack: contextlib.ExitStack) -> Engine | None:
        said, asked = "", len(self._starters)

        async def listen(line: wire.Line) -> None:
            nonlocal said
            said = (said + line["text"])[-_LAST_WORDS:]

        try:
            sandbox = await Sandbox.now()
            self._engine = engine = self._launch(self.cwd, sandbox, stack)
            stack.callback(engine.child.close)
            stack.callback(engine.child.kill, "was stopped")
            asked = len(self._starters)
            if self._is_closed:
                return None
            await asyncio.wait_for(engine.get_ready(listen), _START_LIMIT_S)
        except Exception as error:
            if self._is_closed or len(self._starters) > asked:
                return None
            why = f"it {error}" if isinstance(error, Died) else str(error) or f"it took {_START_LIMIT_S} s"
            failure = f"cannot start a {self.language} kernel: {why}\n{said}".strip()
            self._answer_starters(asked, failure)
            await self._fail_waiting(wire.error("KernelDied", failure))
            return None
        if asked:
            self._untold = None
        self._answer_starters(asked, None)
        return engine

    def _answer_starters(self, count: int, failure: str | None) -> None:
        for _ in range(count):
            self._starters.pop(0).set_result(failure)

    async def _fail_waiting(self, error: wire.Line) -> None:
        while self._waiting:
            turn = self._waiting.pop(0)
            await turn.emit(error)
            turn.over.set()

    async def _take(self, engine: Engine, turn: _Turn) -> None:
        async def emit(line: wire.Line) -> None:
            # A client that has stopped reading must not keep a dead kernel's successor waiting.
            sending = asyncio.ensure_future(turn.emit(line))
            either: list[asyncio.Future[Any]] = [sending, engine.child.end]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not sending.done():
                await asyncio.wait([sending], timeout=self._patience_s)
                sending.cancel()

        guard = asyncio.create_task(self._interrupt_once_given_up(engine, turn))
        try:
            if untold := self._untold:
                self._untold = None
                await emit(wire.output("stderr", f"The last kernel {untold}. This run has a new one, with no state.\n"))
            sandbox = await Sandbox.now()
            await engine.child.pass_on(wire.discard)
            if not turn.given_up.is_set():
                await engine.run(turn.run, sandbox, emit)
        except Died as death:
            await emit(_loss(str(death)))
            self._untold = str(death) if turn.given_up.is_set() else None
        except (wire.Refusal, OSError) as error:
            await emit(wire.error("RunRefused", str(error)))
        except Exception as error:
            logging.exception("cannot follow a kernel")
            engine.child.kill(f"sent what cannot be read ({error!r})")
            await emit(_loss(engine.child.end.result()))
        finally:
            guard.cancel()
            turn.over.set()

    async def _interrupt_once_given_up(self, engine: Engine, turn: _Turn) -> None:
        await turn.given_up.wait()
        # Code can catch an interrupt, and a kernel ignores one that comes before the run has begun.
        pause, left = 1.0, self._patience_s
        while left > 0:
            engine.interrupt()
            await asyncio.sleep(min(pause, left))
            pause, left = pause * 2, left - pause
        engine.child.kill(f"was killed, since a run that its client had left went on for {self._patience_s:g} s")


def _loss(how: str) -> wire.Line:
    return wire.error("KernelDied", f"the kernel {how}, and its state is lost")
