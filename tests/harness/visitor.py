"""A program in a guest that uses the network as it is told, and keeps its sockets between calls."""

import json
import shlex
from pathlib import Path
from typing import Any, Self

from e2b import Sandbox

from .setup import SLOWDOWN


class Visitor:
    """`visitor.tcp(address)` calls that function of visitor_guest.py. A failure comes back as its errno's name."""

    def __init__(self, sandbox: Sandbox) -> None:
        """For a sandbox that has the program already, such as a fork."""
        self.sandbox = sandbox

    @classmethod
    def start(cls, sandbox: Sandbox, certificate: str) -> Self:
        sandbox.files.write("/tmp/visitor.py", Path(__file__).with_name("visitor_guest.py").read_text())
        sandbox.files.write("/tmp/internet.pem", certificate)
        start = f"setsid python3 /tmp/visitor.py {30 * SLOWDOWN} </dev/null >/tmp/visitor.log 2>&1 &"
        sandbox.commands.run(f"mkfifo -m 666 /tmp/calls /tmp/results; {start}", user="root", timeout=60 * SLOWDOWN)
        return cls(sandbox)

    def __getattr__(self, function: str) -> Any:
        def call(*arguments: object) -> Any:
            script = f'echo {shlex.quote(json.dumps([function, *arguments]))} >/tmp/calls; echo "$(</tmp/results)"'
            return json.loads(self.sandbox.commands.run(script, timeout=120 * SLOWDOWN).stdout)

        return call
