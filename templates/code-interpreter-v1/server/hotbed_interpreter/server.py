"""The HTTP routes, and the contexts that they name."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys

from aiohttp import web
from aiohttp.typedefs import Handler

from . import wire
from .context import Context
from .engine import canonical

MAX_CONTEXTS = 64
MAX_BODY = 16 << 20
_WARM_UP = "__import__('hotbed_interpreter.inside.warm', fromlist=['_']).warm_up()"


class Server:
    def __init__(self, patience_s: float) -> None:
        self._patience_s, self._cwd = patience_s, os.getcwd()
        self._contexts: dict[str, Context] = {}
        # Where a run goes that names only its language.
        self._defaults: dict[str, str] = {}

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY, middlewares=[_refusals])
        application.add_routes(
            [
                web.get("/health", self._health),
                web.post("/execute", self._execute),
                web.get("/contexts", self._list),
                web.post("/contexts", self._create),
                web.post("/contexts/{id}/restart", self._restart),
                web.delete("/contexts/{id}", self._remove),
            ]
        )
        return application

    async def warm_up(self) -> None:
        """Leaves the default kernel with the usual packages loaded, for the snapshot to hold."""
        errors = []

        async def note(line: wire.Line) -> None:
            if line["type"] == "error":
                errors.append(f"{line['name']}: {line['value']}\n{line['traceback']}")

        await self._default("python").run(wire.Run(_WARM_UP, {}, counts=False), note)
        if errors:
            sys.exit(f"cannot warm the kernel up: {errors[0]}")

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _execute(self, request: web.Request) -> web.StreamResponse:
        fields = wire.parse_object(await request.read())
        run, named, language = wire.Run.parse(fields), *(wire.text_field(fields, n) for n in ("context_id", "language"))
        if named and language:
            raise wire.Refusal(400, "a run names a context or a language, and not both")
        context = self._find(named) if named else self._default(canonical(language))
        context.check_room()

        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

        async def emit(line: wire.Line) -> None:
            # When the client has gone this handler is cancelled, which tells the context.
            with contextlib.suppress(ConnectionError):
                await response.write(wire.encode(line))

        # The head goes out now, since the JavaScript SDK gives it less time than it gives the run.
        await response.prepare(request)
        await context.run(run, emit)
        return response

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response([context.describe() for context in self._contexts.values()])

    async def _create(self, request: web.Request) -> web.Response:
        fields = wire.parse_object(await request.read())
        cwd = os.path.normpath(os.path.join(self._cwd, wire.text_field(fields, "cwd") or ""))
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise wire.Refusal(400, f"{cwd[:1000]!r} is not a folder that the sandbox's user can enter")
        context = self._add(canonical(wire.text_field(fields, "language")), cwd)
        try:
            await context.start_anew()
        except BaseException:
            self._drop(context)
            raise
        return web.json_response(context.describe())

    async def _restart(self, request: web.Request) -> web.Response:
        await self._find(request.match_info["id"]).start_anew()
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        self._drop(self._find(request.match_info["id"]))
        return web.Response(status=204)

    def _find(self, named: str) -> Context:
        if named not in self._contexts:
            raise wire.Refusal(404, f"context {named[:100]!r} not found")
        return self._contexts[named]

    def _default(self, language: str) -> Context:
        if self._defaults.get(language) not in self._contexts:
            self._defaults[language] = self._add(language, self._cwd).id
        return self._contexts[self._defaults[language]]

    def _add(self, language: str, cwd: str) -> Context:
        if len(self._contexts) >= MAX_CONTEXTS:
            raise wire.Refusal(429, f"the sandbox has its limit of {MAX_CONTEXTS} contexts; remove one")
        context = Context(language, cwd, self._patience_s)
        self._contexts[context.id] = context
        return context

    def _drop(self, context: Context) -> None:
        self._contexts.pop(context.id, None)
        context.close()


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except wire.Refusal as refusal:
        # The SDKs put the body in their exception as it is.
        return web.Response(status=refusal.status, text=str(refusal))


async def _serve(host: str, port: int, patience_s: float) -> None:
    server = Server(patience_s)
    await server.warm_up()
    runner = web.AppRunner(server.application(), access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    print(f"The code interpreter listens on port {runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="serve", description="Serves E2B's code interpreter API.")
    parser.add_argument("--host", default="0.0.0.0")
    parser.add_argument("--port", type=int, default=49999)
    parser.add_argument(
        "--patience",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long a run may go on after its client has left, before its kernel is killed",
    )
    options = parser.parse_args(arguments)
    # Kernels end when they find the server gone, and the start command starts another.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(_serve(options.host, options.port, options.patience))
