"""Runs a Python handler, as `python3 -c "$(cat handler.py)" module.function`. It needs Python 3.8.

It speaks Lambda's Runtime API over a bare socket: http.client would cost each request more than most handlers do.
"""

from __future__ import annotations

import importlib
import inspect
import json
import os
import random
import socket
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

PRELUDE = "application/vnd.awslambda.http-integration-response"


class Context:
    """What Lambda gives a handler beside its event."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.aws_request_id = headers.get("lambda-runtime-aws-request-id", "")
        self.invoked_function_arn = headers.get("lambda-runtime-invoked-function-arn")
        self.function_name = os.environ["AWS_LAMBDA_FUNCTION_NAME"]
        self.function_version = os.environ["AWS_LAMBDA_FUNCTION_VERSION"]
        self.memory_limit_in_mb = os.environ["AWS_LAMBDA_FUNCTION_MEMORY_SIZE"]
        self.log_group_name = os.environ["AWS_LAMBDA_LOG_GROUP_NAME"]
        self.log_stream_name = os.environ["AWS_LAMBDA_LOG_STREAM_NAME"]
        self.identity = self.client_context = None
        self._deadline_ms = int(headers.get("lambda-runtime-deadline-ms", 0))

    def get_remaining_time_in_millis(self) -> int:
        return max(0, self._deadline_ms - int(time.time() * 1000))


class Api:
    """One connection to the Runtime API."""

    def __init__(self) -> None:
        host, port = os.environ["AWS_LAMBDA_RUNTIME_API"].split(":")
        self.socket = socket.socket()
        self.socket.settimeout(None)
        self.socket.connect((host, int(port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")

    def begin(self, method: str, route: str, headers: str, body: bytes = b"") -> None:
        self.socket.sendall(
            f"{method} /2018-06-01/runtime/{route} HTTP/1.1\r\nHost: api\r\n{headers}\r\n".encode() + body
        )

    def reply(self) -> tuple[dict[str, str], bytes]:
        if not self.reader.readline():
            raise ConnectionError("the Runtime API has hung up")
        headers = {}
        while line := self.reader.readline().decode("latin-1").strip():
            name, _, value = line.partition(": ")
            headers[name.lower()] = value
        return headers, self.reader.read(int(headers.get("content-length", 0)))

    def next(self) -> tuple[dict[str, str], bytes]:
        self.begin("GET", "invocation/next", "Hotbed-Hook: 1\r\n")
        return self.reply()

    def post(self, route: str, body: bytes, kind: str = "application/json") -> None:
        self.begin("POST", route, f"Content-Type: {kind}\r\nContent-Length: {len(body)}\r\n", body)
        self.reply()

    def stream(self, route: str, first: Any, rest: Iterator[Any]) -> None:
        """A first item with a `statusCode` describes the reply, and each other item is a piece of its body."""
        is_described = isinstance(first, dict) and "statusCode" in first
        kind = PRELUDE if is_described else "application/octet-stream"
        mode = "Lambda-Runtime-Function-Response-Mode: streaming\r\nTransfer-Encoding: chunked\r\n"
        self.begin("POST", route, f"Content-Type: {kind}\r\n{mode}")
        trailer = b""
        try:
            self.send_piece(encode(first) + bytes(8) if is_described else first)
            for piece in rest:
                self.send_piece(piece)
        except Exception as error:
            report(error)
            trailer = b"Lambda-Runtime-Function-Error-Type: Error\r\n"
        self.socket.sendall(b"0\r\n" + trailer + b"\r\n")
        self.reply()

    def send_piece(self, item: Any) -> None:
        piece = item.encode() if isinstance(item, str) else item if isinstance(item, bytes) else encode(item) + b"\n"
        if piece:
            self.socket.sendall(b"%x\r\n%b\r\n" % (len(piece), piece))


class Worker:
    """Takes one invocation after another."""

    def __init__(self, module: Any, handler: Callable[..., Any]) -> None:
        self.api, self.module, self.handler, self.arity = Api(), module, handler, arity(handler)
        self.loop: Any = None

    def run(self) -> None:
        try:
            while True:
                self.serve(*self.api.next())
        except BaseException as error:
            # The other threads would keep half an instance alive.
            report(error)
            os._exit(1)

    def serve(self, headers: dict[str, str], event: bytes) -> None:
        context = Context(headers)
        route, rest = f"invocation/{context.aws_request_id}", None
        try:
            result: Any = None
            if "hotbed-hook" in headers:
                self.hook(headers["hotbed-hook"])
            else:
                result = self.wait(self.handler(*(json.loads(event or b"{}"), context)[: self.arity]))
            if isinstance(result, (Iterator, AsyncIterator)):
                rest = result if isinstance(result, Iterator) else self.drain(result)
                result = next(rest, b"")
            body = result if isinstance(result, bytes) or rest else encode(result)
            if not rest and len(body) > 6 << 20:
                raise ValueError("a result may have 6 MiB, unless it is streamed")
        except Exception as error:
            self.api.post(f"{route}/error", report(error))
            return
        if rest:
            self.api.stream(f"{route}/response", body, rest)
        else:
            self.api.post(
                f"{route}/response", body, "application/octet-stream" if body is result else "application/json"
            )

    def hook(self, name: str) -> None:
        is_restore = name == "restore"
        if is_restore:
            reseed()
        calls: list[Any] = []
        if aws := sys.modules.get("snapshot_restore_py"):
            calls += aws.get_after_restore() if is_restore else reversed(aws.get_before_snapshot())
        own = getattr(self.module, "after_restore" if is_restore else "before_snapshot", None)
        if callable(own) and all(own is not call for call, _, _ in calls):
            calls.append((own, (), {}))
        for call, args, kwargs in calls:
            self.wait(call(*args, **kwargs))

    def wait(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if self.loop is None:
            import asyncio

            self.loop = asyncio.new_event_loop()
        return self.loop.run_until_complete(result)

    def drain(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        while True:
            try:
                yield self.wait(items.__anext__())
            except StopAsyncIteration:
                return


def reseed() -> None:
    """Every instance would otherwise draw the same numbers. A generator that the handler made itself is its own."""
    random.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)


def arity(handler: Callable[..., Any]) -> int:
    """How many of the event and the context it takes."""
    for count in (2, 1, 0):
        try:
            inspect.signature(handler).bind(*[None] * count)
            return count
        except TypeError:
            continue
        except ValueError:
            break
    return 2


def encode(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        if type(other).__name__ == "Decimal":
            return float(other)
        raise TypeError(f"a result must have a JSON form, and {type(other).__name__} has none")

    return json.dumps(value, default=plain).encode()


def report(error: BaseException) -> bytes:
    """Prints an error without this file's frames, and gives it in Lambda's form."""
    trace = error.__traceback__
    while trace and (trace.tb_frame.f_globals is globals() or "importlib" in trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    print("".join(traceback.format_exception(type(error), error, trace)), end="", file=sys.stderr, flush=True)
    kind, frames = type(error).__name__, traceback.format_tb(trace)
    return encode({"errorType": kind, "errorMessage": str(error), "stackTrace": frames})


def main() -> None:
    path, _, name = sys.argv[1].replace(":", ".").rpartition(".")
    sys.path[0:0] = [os.getcwd()]
    try:
        module = importlib.import_module(path.replace("/", "."))
        handler = getattr(module, name)
        if not callable(handler):
            raise TypeError(f"{sys.argv[1]} is not a function")
    except Exception as error:
        report(error)
        sys.exit(1)
    first, *others = (Worker(module, handler) for _ in range(int(os.environ["HOTBED_CONCURRENCY"])))
    for worker in others:
        threading.Thread(target=worker.run, daemon=True).start()
    first.run()


main()
