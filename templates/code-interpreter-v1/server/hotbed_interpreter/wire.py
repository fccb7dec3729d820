"""What the SDKs send, and the lines that they read."""

import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

type Line = dict[str, Any]
type Emit = Callable[[Line], Awaitable[None]]

DATA_TYPE = "application/vnd.hotbed.data+json"
CHART_TYPE = "application/vnd.hotbed.chart+json"
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    DATA_TYPE: "data",
    CHART_TYPE: "chart",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What Linux allows a program's environment. With more, a run could start no program.
_MAX_VARIABLE = 128 << 10
_MAX_VARIABLES = 1 << 20


class Refusal(Exception):
    """A request that is not carried out, with the HTTP status that says so."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Run:
    code: str
    variables: Mapping[str, str]
    """They hold for this run alone."""
    counts: bool = True
    """Whether it has a number and a place in the kernel's history."""

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        code, variables = text_field(fields, "code"), fields.get("env_vars")
        if code is None:
            raise Refusal(400, "the field `code` is missing")
        if not isinstance(variables, dict | None):
            raise Refusal(400, "`env_vars` must be an object")
        total = 0
        for name, value in (variables or {}).items():
            if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
                raise Refusal(400, f"the variable {name[:100]!r} needs a name without `=`, a string value, and no NUL")
            size = len(_encoded(f"{name}={value}", "env_vars"))
            total += size
            if size >= _MAX_VARIABLE or total > _MAX_VARIABLES:
                raise Refusal(400, f"a variable may take {_MAX_VARIABLE >> 10} KiB, and all {_MAX_VARIABLES >> 20} MiB")
        return cls(code, variables or {})


def parse_object(body: bytes) -> dict[str, object]:
    try:
        fields = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "the body must be a JSON object")
    return fields


def text_field(fields: Mapping[str, object], name: str) -> str | None:
    value = fields.get(name)
    if not isinstance(value, str | None):
        raise Refusal(400, f"`{name}` must be a string")
    _encoded(value or "", name)
    return value


def _encoded(text: str, field: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Refusal(400, f"`{field}` holds half of a surrogate pair") from None


def output(stream: str, text: str) -> Line:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def count(number: int) -> Line:
    return {"type": "number_of_executions", "execution_count": number}


def error(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": _COLOUR.sub("", traceback)}


def result(bundle: Mapping[str, object], is_main: bool) -> Line:
    known = {_FORMATS[kind]: value for kind, value in bundle.items() if kind in _FORMATS}
    extra = {kind: value for kind, value in bundle.items() if kind not in _FORMATS}
    return {"type": "result", "is_main_result": is_main, **known, **({"extra": extra} if extra else {})}


def encode(line: Line) -> bytes:
    # ASCII alone, since the Python SDK also ends a line at U+2028 and its like.
    return json.dumps(line, ensure_ascii=True, separators=(",", ":")).encode() + b"\n"


async def discard(_: Line) -> None:
    pass
