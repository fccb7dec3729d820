"""Which sandbox this is. It changes under the server and its kernels, which are in a snapshot."""

import asyncio
import json
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from .wire import Refusal

_ENVD = "\0envd/envs"


@dataclass(frozen=True)
class Sandbox:
    name: str
    """It differs between the copies of one snapshot, and stays the same over a pause."""
    variables: Mapping[str, str]

    @classmethod
    async def now(cls) -> Self:
        try:
            reader, writer = await asyncio.open_unix_connection(_ENVD)
            try:
                given = json.loads(await reader.read())
            finally:
                writer.close()
        except (OSError, ValueError) as error:
            raise Refusal(500, f"envd does not give the sandbox's variables: {error}") from None
        # A create can fix the variable, and root the host name.
        return cls(f"{socket.gethostname()} {given.get('E2B_SANDBOX_ID')}", {**os.environ, **given})

    def changes_since(self, earlier: Self) -> dict[str, str | None]:
        """The variables to set, with None for those to remove. What code has done to the others stays."""
        now, then = self.variables, earlier.variables
        return {name: now.get(name) for name in {*now, *then} if now.get(name) != then.get(name)}
