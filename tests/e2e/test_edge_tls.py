"""TLS at the edge: the local CA, certificates from files, and the clients that must accept them."""

import hashlib
import json
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect

from harness import HOTBED, TARGET, ports, wait_for
from harness.ports import PATIENCE, WEB

DOMAIN = "hotbed.localhost"

PYTHON = """
import urllib.request
from e2b import Sandbox

with Sandbox.create() as sandbox:
    sandbox.files.write("a", "x" * 3_000_000)
    print(sandbox.commands.run("wc -c < a").stdout, len(sandbox.files.read("a")), sandbox.download_url("a"))
    print(len(urllib.request.urlopen(sandbox.download_url("a")).read()))
"""
JAVASCRIPT = """
import { Sandbox } from "e2b";

const sandbox = await Sandbox.create();
try {
  await sandbox.files.write("a", "x".repeat(3_000_000));
  const url = await sandbox.downloadUrl("a");
  console.log((await sandbox.commands.run("wc -c < a")).stdout, (await sandbox.files.read("a")).length, url);
  console.log((await (await fetch(url)).text()).length);
} finally {
  await sandbox.kill();
}
"""


@pytest.fixture(scope="module")
def edge(node):
    """An edge with a local CA, in a folder that any user can enter."""
    with tempfile.TemporaryDirectory() as folder, ports.edge(node, Path(folder)) as own:
        own.folder.chmod(0o755)
        own.start("--local-ca")
        yield own


@pytest.fixture(scope="module")
def guest(shared_sandbox, tmp_path_factory):
    ports.start_servers(shared_sandbox, tmp_path_factory.mktemp("guest"))
    return shared_sandbox


@pytest.fixture
def dns(tmp_path):
    with ports.wildcard_dns(tmp_path, DOMAIN):
        yield


@pytest.fixture
def by_domain(edge):
    """What `hotbed env` prints, less the two URLs."""
    return {name: value for name, value in edge.env().items() if not name.endswith("_URL")}


def trusting(ca):
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def run(variables, *command):
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3 * PATIENCE)
    return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"


def check_sdk(printed, edge):
    assert not printed.startswith("failed"), printed
    written, read, url, fetched = printed.split()
    assert written == read == fetched == "3000000"
    assert url.startswith("https://49983-") and f".{DOMAIN}:{edge.port}/files?" in url


@pytest.mark.sdk
def test_the_python_sdk_needs_only_the_domain_the_key_and_the_ca(edge, by_domain, dns):
    check_sdk(run(by_domain, sys.executable, "-c", PYTHON), edge)
    del by_domain["SSL_CERT_FILE"]
    assert "certificate" in run(by_domain, sys.executable, "-c", PYTHON).lower()


@pytest.mark.parametrize(("runtime", "package"), [("node-20", "e2b"), ("node-22", "e2b-newest")])
def test_the_js_sdk_needs_only_the_domain_the_key_and_the_ca(edge, by_domain, dns, tmp_path, runtime, package):
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules/e2b").symlink_to(TARGET / "js/node_modules" / package)
    (tmp_path / "main.mjs").write_text(JAVASCRIPT)
    check_sdk(run(by_domain, TARGET / runtime / "bin/node", tmp_path / "main.mjs"), edge)


def test_any_user_can_use_what_hotbed_env_prints_with_no_dns(edge, by_domain, guest):
    nobody = ["/usr/bin/setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    for variables in (edge.env(), by_domain):
        assert run(variables, *nobody, HOTBED, "exec", guest.sandbox_id, "--", "echo", "hi") == "hi\n"
    del by_domain["SSL_CERT_FILE"]
    assert "certificate" in run(by_domain, HOTBED, "ls")
    with (
        ports.forwarded(edge.env(), guest.sandbox_id, f"0:{ports.TCP}") as (_, [local]),
        socket.create_connection(local, PATIENCE) as connection,
    ):
        connection.sendall(b"abc")
        connection.shutdown(socket.SHUT_WR)
        assert ports.read_to_end(connection) == b"hello\nabc3 bytes"


def test_the_cas_key_is_private_and_openssl_holds_it_to_its_domain(edge, tmp_path):
    key, ca = edge.folder / f"data/ca/{DOMAIN}.key", edge.env()["NODE_EXTRA_CA_CERTS"]
    assert key.stat().st_mode & 0o777 == 0o600
    assert not any("PRIVATE" in path.read_text() for path in Path(ca).parent.iterdir())
    for name, verdict in ((f"a.{DOMAIN}", "OK"), ("bank.test", "permitted subtree violation")):
        leaf = tmp_path / "leaf.pem"
        signed = ["-CA", ca, "-CAkey", key, "-key", key, "-subj", "/CN=x", "-addext", f"subjectAltName=DNS:{name}"]
        subprocess.run(["openssl", "req", "-x509", *signed, "-out", leaf], check=True)
        assert verdict in run({}, shutil.which("openssl"), "verify", "-CAfile", ca, leaf)


def test_one_connection_serves_every_name_and_plain_http_is_turned_away(node, edge, guest, sandbox):
    context = trusting(edge.env()["SSL_CERT_FILE"])
    host = f"{WEB}-{guest.sandbox_id}.{DOMAIN}:{edge.port}"
    with httpx.Client(base_url=edge.env()["E2B_API_URL"], verify=context, http2=True, timeout=PATIENCE) as web:
        replies = [
            web.get("/health", headers={"Host": name})
            for name in (host, f"api.{DOMAIN}", f"49983-{sandbox.sandbox_id}.{DOMAIN}", f"{WEB}-{sandbox.sandbox_id}")
        ]
    assert [(reply.http_version, reply.status_code) for reply in replies] == [
        ("HTTP/2", n) for n in (200, 200, 204, 502)
    ]
    assert len({reply.extensions["network_stream"] for reply in replies}) == 1
    assert dict(replies[0].json()["headers"])["x-forwarded-proto"] == "https"
    assert replies[1].json() == {"status": "ok"}

    uri, sock = (
        f"wss://{ports.WEBSOCKET}-{guest.sandbox_id}.{DOMAIN}/a",
        socket.create_connection(("127.0.0.1", edge.port)),
    )
    with connect(uri, sock=sock, ssl=trusting(edge.env()["SSL_CERT_FILE"]), open_timeout=PATIENCE) as opened:
        assert opened.recv(PATIENCE) == "/a"
    plain = node.http.get(f"http://127.0.0.1:{edge.port}/v2/sandboxes")
    assert plain.status_code == 400 and "https://" in plain.json()["message"]


def test_a_certificate_is_replaced_while_the_edge_runs_and_a_bad_pair_changes_nothing(node, tmp_path):
    old, new = (ports.certificate(tmp_path, name, "sandboxes.test") for name in ("old", "new"))
    served = [Path(shutil.copy(path, tmp_path / name)) for path, name in zip(old, ("certificate", "key"), strict=True)]
    context = ssl.create_default_context(cadata=old[0].read_text() + new[0].read_text())

    with ports.edge(node, tmp_path) as edge:

        def open_tls():
            raw = socket.create_connection(("127.0.0.1", edge.port), PATIENCE)
            return context.wrap_socket(raw, server_hostname="api.sandboxes.test")

        def subject():
            with open_tls() as connection:
                return connection.getpeercert()["subject"][0][0][1]

        assert "must be set together" in edge.spawn(tls_key=old[1]).failure()
        assert f"{new[1]} is not the key of {old[0]}" in edge.spawn(tls_certificate=old[0], tls_key=new[1]).failure()
        server = edge.start(tls_certificate=served[0], tls_key=served[1])
        assert edge.env()["E2B_API_URL"] == f"https://api.sandboxes.test:{edge.port}" and len(edge.env()) == 4
        with open_tls() as early:
            for text, complaint in ((new[0].read_text()[:300], "is cut short"), (new[0].read_text(), "is not the key")):
                served[0].write_text(text)
                wait_for(lambda complaint=complaint: complaint in server.log)
                assert subject() == "old" and "keeping the old TLS certificate" in server.log
            shutil.copy(new[1], served[1])
            wait_for(lambda: subject() == "new")
            early.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert ports.read_to_end(early).startswith(b"HTTP/1.1 200")


def test_chromium_uses_a_sandboxs_page_and_that_page_stays_in_its_place(node, edge, guest, tmp_path):
    reports = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            reports.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    policies = tmp_path / "etc/policies/managed"
    policies.mkdir(parents=True)
    ca = "".join(Path(edge.env()["NODE_EXTRA_CA_CERTS"]).read_text().splitlines()[1:-1])
    (policies / "ca.json").write_text(json.dumps({"CACertificates": [ca]}))
    quiet = ["background-networking", "component-update", "sync", "default-apps", "extensions", "gpu", "breakpad"]
    flags = ["--headless", "--no-sandbox", "--no-first-run", "--no-proxy-server", *(f"--disable-{it}" for it in quiet)]
    flags += [f"--user-data-dir={tmp_path}/profile", "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ^NOTFOUND"]
    snapshot = guest.create_snapshot().snapshot_id

    def origin(sandbox):
        return f"https://{WEB}-{sandbox.sandbox_id}.{DOMAIN}:{edge.port}"

    with (
        Sandbox.create(snapshot) as other,
        Sandbox.create(snapshot, network={"allow_public_traffic": False}) as locked,
        HTTPServer(("127.0.0.1", 0), Collector) as collector,
        ports.covered("/etc/chromium", tmp_path / "etc"),
    ):
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        query = {
            "api": f"https://api.{DOMAIN}:{edge.port}",
            "other": origin(other),
            "locked": origin(locked),
            "token": locked.traffic_access_token,
            "key": node.api_key,
            "report": f"http://report.localhost:{collector.server_port}",
        }
        command = ["chromium", *flags, f"{origin(guest)}/page#{urlencode(query)}"]
        with subprocess.Popen(command, env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}) as browser:
            try:
                (page,) = wait_for(lambda: reports, 180)
            finally:
                browser.terminate()
                collector.shutdown()
    Sandbox.delete_snapshot(snapshot)

    assert (page["protocol"], page["websocket"], page["events"]) == ("h2", "ping", "from-the-page")
    assert (page["own"]["target"], dict(page["own"]["headers"])["cookie"]) == ("/?q={a|b}`", "a=1; b=2")
    assert page["upload"]["sha256"] == hashlib.sha256(b"streamed").hexdigest()
    assert page["otherByHost"]["sandbox"] == other.sandbox_id and "cookie" not in dict(page["otherByHost"]["headers"])
    assert (page["lockedWithToken"]["sandbox"], page["lockedWithout"]["code"]) == (locked.sandbox_id, 403)
    for trial in ("headersOnOwnHost", "proxyPathOnOwnHost", "apiPathOnOwnHost"):
        assert page[trial]["sandbox"] == guest.sandbox_id and node.api_key not in json.dumps(page[trial])
    assert [page[trial] for trial in ("otherWithoutItsLeave", "headersOnApiHost", "api")] == ["blocked"] * 3
