"""PostgreSQL and SeaweedFS, each on a host of its own."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence

from . import host
from .lan import Host, run
from .setup import FIXTURES, ROOT


class Service:
    """One of the scripts that serve until their input ends."""

    def __init__(self, script: str, within: Sequence[str] = (), ip: str = "127.0.0.1") -> None:
        command = [*within, str(ROOT / "scripts" / script), ip]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, start_new_session=True
        )

    def answer(self, order: str = "") -> str:
        assert self.process.stdin and self.process.stdout
        if order:
            print(order, file=self.process.stdin)
        line = str(self.process.stdout.readline().strip())
        assert line, f"{self.process.args!r} has ended"
        return line

    def close(self) -> None:
        self.process.communicate()


class Postgres(Service):
    def __init__(self, where: Host | None = None) -> None:
        super().__init__("postgres", where.within if where else (), where.ip if where else "127.0.0.1")
        self.url = self.answer()

    def ask(self, sql: str) -> str:
        return run(FIXTURES / "postgres/bin/psql", "--no-psqlrc", "-At", "--command", sql, self.url).strip()

    @contextlib.contextmanager
    def crashed(self) -> Iterator[None]:
        self.answer("crash")
        try:
            yield
        finally:
            self.answer("start")


class Bucket(Service):
    def __init__(self, where: Host) -> None:
        super().__init__("seaweedfs", where.within, where.ip)
        self.host, self.endpoint = where, f"http://{where.ip}:{self.answer()}"

    @property
    def config(self) -> str:
        return (
            f'[repository]\nbackend = "s3"\nendpoint = "{self.endpoint}"\npath_style = true\nbucket = "hotbed"\n'
            'region = "us-east-1"\nprefix = "lan"\naccess_key_id = "tester"\nsecret_access_key = "sesame"\n'
        )

    def names(self, folder: str) -> set[str]:
        """The objects in a folder of the repository."""
        sign = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "tester:sesame")
        listing = run("curl", "-sSf", *sign, f"{self.endpoint}/hotbed?list-type=2&prefix=lan%2F{folder}%2F")
        return set(re.findall(f"<Key>lan/{folder}/([^<]+)</Key>", listing))

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        (server,) = (process for process in host.descendants(self.process.pid) if process.name == "weed")
        os.kill(server.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(server.pid, signal.SIGCONT)
