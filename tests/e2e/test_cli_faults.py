"""The client verbs against a scripted server, for what a healthy node never does. No test here needs a VM."""

import json
import os
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from harness import HOTBED, wait_for

SANDBOX = {
    "sandboxID": "abc",
    "templateID": "t",
    "clientID": "n",
    "envdVersion": "0.6.4",
    "cpuCount": 1,
    "memoryMB": 128,
    "diskSizeMB": 1024,
    "state": "running",
    "startedAt": "2026-01-01T00:00:00Z",
    "endAt": "2026-01-01T00:05:00Z",
}
STAT = {"entry": {"name": "../escaped", "path": "/../escaped", "type": "FILE_TYPE_FILE", "size": "9", "mode": 0o4755}}


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.server.seen.append(url.path)
        self.server.routes[url.path](self)

    do_POST = do_GET

    def reply(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen = []
        server.routes = {
            "/sandboxes/abc": lambda call: call.reply(SANDBOX),
            "/filesystem.Filesystem/Stat": lambda call: call.reply(STAT),
        }
        server.env = {"E2B_API_URL": f"http://127.0.0.1:{server.server_port}", "E2B_API_KEY": "key"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def hotbed(env, *args, **options):
    return subprocess.run([HOTBED, *args], env=env, input="", capture_output=True, text=True, timeout=60, **options)


def test_a_missing_or_wrong_variable_is_named(dead_url):
    for env, expected in [
        ({"E2B_API_KEY": "key"}, "E2B_API_URL is not set"),
        ({"E2B_API_KEY": "key", "E2B_DOMAIN": "localhost:1"}, "cannot reach the node at https://api.localhost:1"),
        ({"E2B_API_URL": dead_url, "E2B_API_KEY": " "}, "E2B_API_KEY is not set"),
        (
            {"E2B_API_URL": "localhost:8080", "E2B_API_KEY": "key"},
            'E2B_API_URL is "localhost:8080", which is not a URL',
        ),
        ({"E2B_API_URL": dead_url, "E2B_API_KEY": "a\nb"}, "E2B_API_KEY holds a character"),
        ({"E2B_API_URL": dead_url, "E2B_API_KEY": "key"}, f"cannot reach the node at {dead_url}: Connection refused"),
    ]:
        done = hotbed(env, "ls")
        assert (done.returncode, done.stdout) == (1, "")
        assert expected in done.stderr


def test_ls_follows_every_page_and_uses_no_proxy_for_loopback(server, dead_url):
    def page(call):
        assert call.query["state"] == ["running"]
        number = int(call.query.get("nextToken", ["0 &="])[0].removesuffix(" &="))
        more = {"X-Next-Token": f"{number + 1} &="} if number < 2 else {}
        call.reply([{**SANDBOX, "sandboxID": f"page{number}"}], headers=more)

    server.routes["/v2/sandboxes"] = page
    done = hotbed({**server.env, "http_proxy": dead_url, "ALL_PROXY": dead_url}, "ls", "-q", "--state", "running")
    assert done.stdout.split() == ["page0", "page1", "page2"], done.stderr


def test_a_download_takes_neither_its_name_nor_a_setuid_bit_from_the_guest(server, tmp_path):
    server.routes["/files"] = lambda call: call.reply(b"whole one")
    (tmp_path / "in").mkdir()
    assert hotbed(server.env, "download", "abc", "/tmp/asked", cwd=tmp_path / "in", umask=0o022).returncode == 0
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "in", tmp_path / "in/asked"]
    assert (tmp_path / "in/asked").stat().st_mode & 0o7777 == 0o755


def test_a_download_to_dev_stdout_adds_to_the_file_that_the_shell_opened(server, tmp_path):
    server.routes["/files"] = lambda call: call.reply(b"new")
    (tmp_path / "log").write_text("old ")
    with (tmp_path / "log").open("a") as log:
        subprocess.run([HOTBED, "download", "abc", "file", "/dev/stdout"], env=server.env, stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "old new"


def test_a_download_that_is_cut_short_leaves_the_old_file(server, tmp_path):
    server.routes["/files"] = lambda call: call.reply(b"part", headers={"Content-Length": 9})
    (tmp_path / "file").write_text("old")
    done = hotbed(server.env, "download", "abc", "file", tmp_path)
    assert done.returncode == 1
    assert "the connection to the node broke" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_an_interrupted_download_leaves_the_old_file(server, tmp_path):
    def stall(call):
        call.reply(b"part", headers={"Content-Length": 9})
        call.rfile.read()

    server.routes["/files"] = stall
    (tmp_path / "file").write_text("old")
    with subprocess.Popen([HOTBED, "download", "abc", "file", tmp_path], env=server.env) as download:
        try:
            wait_for(lambda: any(path.read_text() == "part" for path in tmp_path.iterdir()))
        finally:
            download.send_signal(signal.SIGINT)
    assert download.returncode == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_guest_can_neither_redirect_the_client_nor_steer_the_terminal(server):
    error = {"code": 302, "message": "\x1b[2Jmoved"}
    server.routes["/files"] = lambda call: call.reply(error, 302, {"Location": "/elsewhere"})
    done = hotbed(server.env, "download", "abc", "file", os.devnull)
    assert (done.returncode, done.stderr) == (1, "hotbed: cannot download file: \\u{1b}[2Jmoved\n")
    assert "/elsewhere" not in server.seen


def test_a_stream_that_ends_before_its_command_is_a_failure_and_the_command_is_killed(server):
    start = json.dumps({"event": {"start": {"pid": 7}}}).encode()
    server.routes["/process.Process/Start"] = lambda call: call.reply(len(start).to_bytes(5) + start)
    server.routes["/process.Process/SendSignal"] = lambda call: call.reply({})
    done = hotbed(server.env, "exec", "-n", "abc", "true")
    assert done.returncode == 125
    assert "the stream ended before the command did" in done.stderr
    assert server.seen[-1] == "/process.Process/SendSignal"
