"""A Jupyter kernel, and its messages as the SDKs' lines."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.session import Session

from . import wire
from .child import Child
from .sandbox import Sandbox

MAX_MESSAGE = 32 << 20
# A kernel sends its reply before it reports that it is idle, but by another socket, and an interrupt can stop it.
_REPLY_WAIT_S = 2

type Message = dict[str, Any]


def python_spec() -> KernelSpec:
    argv = [sys.executable, str(Path(__file__).parents[1]), "kernel", "-f", "{connection_file}"]
    return KernelSpec(argv=argv, language="python", metadata={"hotbed": True})


class Jupyter:
    def __init__(self, spec: KernelSpec, cwd: str, sandbox: Sandbox, stack: contextlib.ExitStack) -> None:
        self._spec, self._sandbox = spec, sandbox
        self._is_ours = "hotbed" in spec.metadata
        # Unix sockets, since every TCP port of a guest can be reached through the edge.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".kernel", ignore_cleanup_errors=True))
        key = secrets.token_hex(32).encode()
        file, ports = write_connection_file(f"{folder}/kernel.json", ip=f"{folder}/socket", transport="ipc", key=key)
        self._session = Session(key=key)

        def connect(kind: int, port: object) -> zmq.asyncio.Socket:
            socket = stack.enter_context(zmq.asyncio.Context.instance().socket(kind))
            socket.linger = 0
            # Our kernel keeps what a slow client has not taken. Any other would drop it.
            socket.rcvhwm = 16 if self._is_ours else 0
            socket.connect(f"ipc://{folder}/socket-{port}")
            return socket

        self._shell = connect(zmq.DEALER, ports["shell_port"])
        self._control = connect(zmq.DEALER, ports["control_port"])
        self._news = connect(zmq.SUB, ports["iopub_port"])
        self._news.subscribe(b"")
        argv = [
            part.replace("{connection_file}", file).replace("{resource_dir}", spec.resource_dir) for part in spec.argv
        ]
        self.child = Child(argv, cwd, {**sandbox.variables, **spec.env, "JPY_PARENT_PID": str(os.getpid())})

    async def get_ready(self, emit: wire.Emit) -> None:
        await self.child.follow(self._greet(), emit)

    async def _greet(self) -> None:
        # What a kernel publishes before the subscription has reached it is lost.
        while True:
            await self._receive(self._shell, self._send(self._shell, "kernel_info_request", {}))
            if await self._news.poll(200):
                return

    async def run(self, run: wire.Run, sandbox: Sandbox, emit: wire.Emit) -> None:
        if run.variables and not self._is_ours:
            raise wire.Refusal(400, f"a {self._spec.language} context takes no variables for one run")
        content = {
            "code": run.code,
            "silent": not run.counts,
            "store_history": run.counts,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        setting = {"sandbox": sandbox.name, "lasting": sandbox.changes_since(self._sandbox), "passing": run.variables}
        request = self._send(self._shell, "execute_request", content, {"hotbed": setting} if self._is_ours else {})
        has_failed = False
        while True:
            message = await self.child.follow(self._receive(self._news, request), emit)
            if message["msg_type"] == "status" and message["content"]["execution_state"] == "idle":
                break
            if line := _line(message):
                has_failed |= line["type"] == "error"
                await emit(line)
        with contextlib.suppress(TimeoutError):
            answer = asyncio.wait_for(self._receive(self._shell, request), _REPLY_WAIT_S)
            reply = (await self.child.follow(answer, emit))["content"]
            # Without a reply the changes may not have been made, and the next run brings them again.
            self._sandbox = sandbox
            # Such as an unknown magic, for which nothing is published.
            if reply.get("status") == "error" and not has_failed:
                await emit(_error(reply))

    def interrupt(self) -> None:
        if self._spec.interrupt_mode == "message":
            self._send(self._control, "interrupt_request", {})
        else:
            self.child.signal(signal.SIGINT)

    def _send(self, socket: zmq.asyncio.Socket, kind: str, content: Message, metadata: Message | None = None) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        self._session.send(socket, message)
        return str(message["msg_id"])

    async def _receive(self, socket: zmq.asyncio.Socket, request: str) -> Message:
        """The next message that belongs to a request."""
        while True:
            _, parts = self._session.feed_identities(await socket.recv_multipart())
            is_too_large = sum(map(len, parts)) > MAX_MESSAGE
            message = self._session.deserialize(parts, content=not is_too_large)
            if message["parent_header"].get("msg_id") != request:
                continue
            if is_too_large:
                value = (
                    f"a result was left out, since it is over the limit of {MAX_MESSAGE >> 20} MiB; save it to a file"
                )
                return {"msg_type": "error", "content": {"ename": "ResultTooLarge", "evalue": value}}
            return message


def _line(message: Message) -> wire.Line | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return wire.count(content["execution_count"])
        case "stream":
            return wire.output("stderr" if content["name"] == "stderr" else "stdout", content["text"])
        case "execute_result" | "display_data" | "update_display_data" as kind:
            return wire.result(content["data"], is_main=kind == "execute_result")
        case "error":
            return _error(content)
    return None


def _error(content: Message) -> wire.Line:
    return wire.error(content.get("ename", ""), content.get("evalue", ""), "\n".join(content.get("traceback") or []))
