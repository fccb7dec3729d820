"""What takes a node's metrics, traces and webhooks."""

import contextlib
import json
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from . import host
from .setup import FIXTURES, ROOT, wait_for

RULES = ROOT / "deploy/monitoring/alerts.yml"
PROMTOOL = FIXTURES / "prometheus/promtool"


class Receiver(ThreadingHTTPServer):
    """Keeps the path, headers and body of each POST. It answers with the next of `statuses`, and then with 200."""

    def __init__(self, *statuses: int) -> None:
        self.posts: list[tuple[str, dict[str, str], bytes]] = []
        posts, left = self.posts, list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                posts.append((self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(left.pop(0) if left else 200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


@dataclass
class Span:
    service: str
    name: str
    id: bytes
    parent: bytes
    times: tuple[int, int]
    attributes: dict[str, str]
    links: list[str]


def trace(receiver: Receiver, trace_id: str) -> list[Span]:
    """The spans of one trace that have come over OTLP."""
    found = []
    for path, _, body in list(receiver.posts):
        assert path == "/v1/traces"
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            (service,) = (it.value.string_value for it in batch.resource.attributes if it.key == "service.name")
            for it in (span for scope in batch.scope_spans for span in scope.spans if span.trace_id.hex() == trace_id):
                times = (it.start_time_unix_nano, it.end_time_unix_nano)
                attributes = {pair.key: pair.value.string_value for pair in it.attributes}
                links = [link.trace_id.hex() for link in it.links]
                found.append(Span(service, it.name, it.span_id, it.parent_span_id, times, attributes, links))
    return found


class Prometheus(httpx.Client):
    def ask(self, query: str) -> list[Any]:
        return list(self.get("/api/v1/query", params={"query": query}).raise_for_status().json()["data"]["result"])

    def value(self, query: str) -> float | None:
        return next((float(series["value"][1]) for series in self.ask(query)), None)


@contextlib.contextmanager
def prometheus(folder: Path, targets: Sequence[str]) -> Iterator[Prometheus]:
    """A real one with Hotbed's rules, which scrapes each second."""
    (port,) = host.free_ports(1)
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "hotbed", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address=127.0.0.1:{port}"]
    with (
        subprocess.Popen([FIXTURES / "prometheus/prometheus", *flags, "--log.level=warn"], cwd=folder) as server,
        Prometheus(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):

        def is_ready() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return client.get("/-/ready").is_success
            return False

        try:
            wait_for(is_ready)
            yield client
        finally:
            server.terminate()
