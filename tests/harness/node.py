"""Runs the real binary as a server."""

import os
import shutil
import signal
import subprocess
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import httpx

from . import host
from .setup import HOTBED, NODE_VARIABLES, SLOWDOWN, wait_for

START_TIMEOUT = 240
STOP_TIMEOUT = 60


class Server:
    """One `hotbed` process, with its output in a file."""

    # Those whose log a failing test shows.
    recent: ClassVar[list["Server"]] = []

    def __init__(
        self, args: list[str], variables: Mapping[str, str], log_path: Path, within: Sequence[str] = ()
    ) -> None:
        self.name = f"hotbed {' '.join(args)}"
        self.log_path = log_path
        with log_path.open("wb") as log:
            # In a session of its own, Ctrl-C leaves the order of stopping to the fixtures.
            self.process = subprocess.Popen(
                [*within, HOTBED, *args],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        Server.recent.append(self)

    @property
    def log(self) -> str:
        """All that it has written to stdout and stderr."""
        return self.log_path.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def assert_running(self) -> None:
        assert self.running, f"`{self.name}` exited with {self.process.returncode}:\n{self.log[-4000:]}"

    def failure(self) -> str:
        """Waits for it to give up by itself, and returns its output."""
        code = self.process.wait(STOP_TIMEOUT * SLOWDOWN)
        assert code > 0, f"`{self.name}` ended with {code}"
        assert "panicked" not in self.log
        return self.log

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Sends the signal if it still runs, and returns its exit code."""
        self.process.send_signal(how)
        try:
            return self.process.wait(STOP_TIMEOUT * SLOWDOWN)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise AssertionError(f"`{self.name}` did not stop on {how.name}:\n{self.log[-4000:]}") from None


class Node:
    """`hotbed up` on a data directory of its own.

    `config` is the text of its settings file, and `env` holds more variables for it.
    """

    def __init__(self, config: str = "", env: Mapping[str, str] | None = None) -> None:
        # Short, because the paths of sockets are.
        self.home = Path(tempfile.mkdtemp(prefix="n"))
        self.home.chmod(0o755)
        self.data_dir = self.home / "data"
        self.config_path = self.home / "hotbed.toml"
        self.config_path.write_text(config)
        # A variable beats the file, so a default must stand back where the test's file has the setting.
        in_file = _variable_names(config)
        self.variables = {name: value for name, value in NODE_VARIABLES.items() if name not in in_file}
        self.variables.update(env or {})
        self.url = ""
        self.api_key = ""
        self.http = httpx.Client(timeout=60 * SLOWDOWN, trust_env=False)
        # What the servers are started through, such as `nsenter`.
        self.within: list[str] = []
        self.servers: list[Server] = []

    def spawn(self, *args: str, env: Mapping[str, str] | None = None) -> Server:
        """Starts a serving subcommand with this node's directory and settings, and does not wait for it."""
        server = Server(
            [*args, "--data-dir", str(self.data_dir), "--config", str(self.config_path)],
            {**self.variables, **(env or {})},
            Path(tempfile.mkstemp(prefix="log", dir=self.home.parent)[1]),
            self.within,
        )
        self.servers.append(server)
        return server

    def start(self) -> None:
        """Starts the node and waits until it is healthy. It keeps its `url` across restarts."""
        endpoint = self.data_dir / "endpoint"
        endpoint.unlink(missing_ok=True)
        self.server = self.spawn("up", "--listen", self.url.removeprefix("http://") or "127.0.0.1:0")

        def url() -> str:
            self.server.assert_running()
            return endpoint.read_text().strip() if endpoint.exists() else ""

        self.attach(wait_for(url, START_TIMEOUT), self.server)

    def attach(self, url: str, *servers: Server) -> None:
        """Waits until `servers` answer at `url` that they are healthy, and points the clients there."""
        self.url = url
        self.http.base_url = httpx.URL(url)

        def healthy() -> bool:
            for server in servers:
                server.assert_running()
            try:
                return self.http.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_for(healthy, START_TIMEOUT)
        self.api_key = (self.data_dir / "api-key").read_text().strip()
        self.http.headers["X-API-Key"] = self.api_key

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Stops the node, keeps its directory, and returns its exit code."""
        return self.server.stop(how)

    def close(self) -> None:
        """Stops all that was started, and removes the directory."""
        codes = {server.name: server.stop() for server in reversed(self.servers) if server.running}
        if host.store(self.data_dir):
            # Only `hotbed up` ends the VMs and the store, which outlive a runner.
            Node.start(self)
            codes[self.server.name] = self.server.stop()
        self.http.close()
        shutil.rmtree(self.home, ignore_errors=True)
        assert not any(codes.values()), f"SIGTERM did not give a clean exit: {codes}"

    @property
    def pid(self) -> int:
        return self.server.process.pid

    @property
    def log(self) -> str:
        """The output since the last start."""
        return self.server.log

    @property
    def env(self) -> dict[str, str]:
        """The variables that point every E2B client at this node."""
        return {
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_API_KEY": self.api_key,
            "E2B_DOMAIN": "localhost",
        }

    @property
    def sdk(self) -> dict[str, str]:
        """The same as keyword arguments, for a node that is not the shared one: `Sandbox.create(**node.sdk)`."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": self.api_key, "domain": "localhost"}

    @property
    def vmm(self) -> str:
        """`firecracker` or `qemu`."""
        return self.announced("vmm").split()[0]

    def announced(self, what: str) -> str:
        """The rest of the line, printed at the start, that begins with `what: `."""
        lines = [line for line in self.log.splitlines() if line.startswith(f"{what}: ")]
        assert lines, f"the node printed no `{what}:` line:\n{self.log[:4000]}"
        return lines[0].removeprefix(f"{what}: ")

    def fill_pool(self, size: int | None) -> None:
        """Sets the size of the pool of `base`, or with None returns to the settings, and waits until it is reached."""
        wanted = self.http.put("/templates/base/pool", json={"size": size}).raise_for_status().json()["size"]
        wait_for(lambda: self.http.get("/templates/base/pool").json() == {"size": wanted, "warm": wanted}, 120)

    def state(self, sandbox_id: str) -> str:
        """`running`, `paused` or `gone`."""
        reply = self.http.get(f"/sandboxes/{sandbox_id}")
        return "gone" if reply.status_code == 404 else str(reply.raise_for_status().json()["state"])

    def stall(self, sandbox_id: str) -> str:
        """What the sandbox is shown to wait for, if anything."""
        return str(self.http.get(f"/sandboxes/{sandbox_id}").raise_for_status().json().get("stalled", ""))

    def run(self, *command: str | Path, input: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Runs a client program that is pointed at this node, and has a home with no account in it."""
        variables = {**os.environ, **self.env, "HOME": str(self.home), "NO_UPDATE_NOTIFIER": "1"}
        return subprocess.run(command, input=input, env=variables, capture_output=True, timeout=120 * SLOWDOWN)

    def cli(
        self, *args: str | Path, input: bytes | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs a client verb against this node."""
        done = self.run(HOTBED, *args, input=input or b"")
        if check:
            assert done.returncode == 0, f"{args} exited with {done.returncode}: {done.stderr.decode(errors='replace')}"
        return done


def _variable_names(config: str) -> set[str]:
    """The HOTBED_* name of each setting in a section of the file."""
    sections = {name: keys for name, keys in tomllib.loads(config).items() if isinstance(keys, dict)}
    return {f"HOTBED_{name}_{key}".upper() for name, keys in sections.items() for key in keys}
