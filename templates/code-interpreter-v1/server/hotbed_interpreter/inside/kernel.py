"""ipykernel, with the sandbox's variables, a random state of its own, and results as the SDKs expect them."""

import contextlib
import io
import os
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from ipykernel.zmqshell import ZMQInteractiveShell
from traitlets.config import Config

from .formats import Formatter


class Shell(ZMQInteractiveShell):
    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)

    def init_environment(self) -> None:
        # ipykernel would also force colours on every program, and what they print is read as text here.
        os.environ.update(PAGER="cat", GIT_PAGER="cat")

    def ask_exit(self) -> NoReturn:
        # `exit()` ends the run, as `sys.exit()` does, and not the kernel.
        raise SystemExit

    @contextlib.contextmanager
    def _tee(self, channel: str) -> Iterator[None]:
        # IPython would keep a copy of all that is ever printed.
        yield


class Kernel(IPythonKernel):
    shell_class = Shell
    _sandbox: str | None = None

    async def do_execute(self, *args: Any, cell_meta: Any = None, **kwargs: Any) -> Any:
        setting = cell_meta["hotbed"]
        _set_variables(setting["lasting"])
        if setting["sandbox"] != self._sandbox:
            _reseed()
            self._sandbox = setting["sandbox"]
        before = {name: os.environ.get(name) for name in setting["passing"]}
        try:
            _set_variables(setting["passing"])
            return await super().do_execute(*args, **kwargs)
        finally:
            _set_variables(before)


class Application(IPKernelApp):
    def init_iopub(self, context: zmq.Context[Any]) -> None:
        # Past a limit the socket would drop messages, and among them the one that ends a run.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _reseed() -> None:
    """Parts from the other copies of this process. Linux's own generator has been reseeded by envd."""
    random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(32), 32.0)


def main(arguments: list[str]) -> None:
    # The streams stay the pipes that the server reads. So prints keep their order with what child processes and C
    # code write, and wait for a slow client.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    config = Config()
    config.IPKernelApp.outstream_class = None
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.PlainTextFormatter.max_seq_length = 0
    application = Application.instance(config=config, kernel_class=Kernel)
    application.initialize(arguments)
    # Scripts that parse their arguments find none.
    sys.argv[1:] = []
    application.start()
