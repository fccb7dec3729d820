"""PostgreSQL and SeaweedFS, each on a host of its own."""

import contextlib
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import host
from .lan import Host, run
from .setup import FIXTURES, ROOT

CURL = ("curl", "-sSf", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "tester:sesame")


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

    def url_of(self, database: str) -> str:
        return self.url.removesuffix("postgres") + database

    def ask(self, sql: str) -> str:
        return run(FIXTURES / "postgres/bin/psql", "--no-psqlrc", "-At", "--command", sql, self.url).strip()

    def dump(self, path: Path) -> None:
        run(FIXTURES / "postgres/bin/pg_dump", "--format=custom", "--file", path, self.url)

    def restore(self, path: Path, database: str = "postgres") -> None:
        run(FIXTURES / "postgres/bin/pg_restore", "--clean", "--if-exists", "--dbname", self.url_of(database), path)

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
        return {key.removeprefix(f"{folder}/") for key in self._keys() if key.startswith(f"{folder}/")}

    def copy_to(self, folder: Path) -> None:
        """Copies every object of the repository."""
        for key in self._keys():
            run(*CURL, "--create-dirs", "--output", folder / key, f"{self.endpoint}/hotbed/lan/{key}")

    def _keys(self) -> list[str]:
        listing = run(*CURL, f"{self.endpoint}/hotbed?list-type=2&max-keys=10000&prefix=lan%2F")
        assert "<IsTruncated>false" in listing
        return re.findall("<Key>lan/([^<]+)</Key>", listing)

    def stopped(self) -> contextlib.AbstractContextManager[None]:
        (server,) = (process for process in host.descendants(self.process.pid) if process.name == "weed")
        return host.suspended(server.pid)
