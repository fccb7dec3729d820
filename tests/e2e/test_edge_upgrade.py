"""Replacing an edge while clients use it."""

import collections
import contextlib
import select
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox

from harness import HOTBED, ports, wait_for
from harness.ports import PATIENCE


@pytest.fixture
def edge(node, tmp_path):
    with ports.edge(node, tmp_path) as own:
        yield own


def waiting_command(node, edge, sandbox):
    """A command whose output streams through the edge that serves now, and which ends with its input."""
    url = f"http://127.0.0.1:{edge.port}"
    there = Sandbox.connect(sandbox.sandbox_id, **node.sdk | {"api_url": url, "sandbox_url": url})
    return there.commands.run("head -1", background=True, stdin=True, timeout=0)


def test_no_request_fails_through_three_upgrades_and_a_stream_outlasts_them(node, edge, sandbox):
    first = edge.start("--take-over")
    command = waiting_command(node, edge, sandbox)
    envd = {"Host": f"49983-{sandbox.sandbox_id}.localhost"}
    done, answered = threading.Event(), collections.Counter()

    def hammer(kind):
        """Any failure raises, since httpx repeats nothing."""
        headers = {"Connection": "close"} if kind.startswith("fresh") else {}
        with httpx.Client(base_url=f"http://127.0.0.1:{edge.port}", timeout=PATIENCE, headers=headers) as client:
            for _ in range(1_000_000):
                reply = client.get("/health", headers=envd if kind.endswith("envd") else {})
                assert reply.is_success, reply.text
                answered[kind] += 1
                if done.is_set():
                    return

    kinds = ["fresh api", "fresh envd", "kept api", "kept envd"]

    def more_are_answered():
        before = answered.copy()
        wait_for(lambda: any(it.done() for it in clients) or all(answered[it] > before[it] + 20 for it in kinds))

    with ThreadPoolExecutor(len(kinds)) as pool:
        clients = [pool.submit(hammer, kind) for kind in kinds]
        try:
            more_are_answered()
            for _ in range(3):
                old = edge.server
                edge.start("--take-over")
                wait_for(lambda old=old: "another edge has taken over" in old.log)
                more_are_answered()
                assert old is first or old.process.wait(PATIENCE) == 0
        finally:
            done.set()
        for client in clients:
            client.result()

    assert first.running
    sandbox.commands.send_stdin(command.pid, "through the first edge\n")
    assert command.wait().stdout == "through the first edge\n"


def test_an_http2_stream_is_finished_by_the_old_edge_and_the_next_goes_to_the_new_one(node, edge, sandbox):
    old = edge.start()
    token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    upload = ["--header", f"Host: 49983-{sandbox.sandbox_id}", "--header", f"X-Access-Token: {token}"]
    upload += ["--header", "Content-Type: application/octet-stream", "--request", "POST", "--upload-file", "-"]
    curl = ["curl", "--silent", "--fail", "--http2-prior-knowledge", f"http://127.0.0.1:{edge.port}/files?path=a"]
    with subprocess.Popen([*curl, *upload], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as client:
        client.stdin.write(b"x" * 2_000_000)
        client.stdin.flush()
        # envd keeps so large an upload in a file with no name.
        wait_for(lambda: "/home/user/#" in sandbox.commands.run("ls -l /proc/1/fd || true", user="root").stdout)
        edge.start("--take-over")
        wait_for(lambda: "another edge has taken over" in old.log)
        client.communicate(b"y", PATIENCE)
    assert client.returncode == 0 and sandbox.files.read("a") == "x" * 2_000_000 + "y"
    assert old.process.wait(PATIENCE) == 0
    assert subprocess.run([*curl, *upload], input=b"z", stdout=subprocess.DEVNULL).returncode == 0


def test_a_successor_that_fails_changes_nothing_and_a_drain_has_its_limit(node, edge, sandbox):
    old = edge.start(drain_s=1)
    command = waiting_command(node, edge, sandbox)
    assert "is in use" in edge.spawn().failure()
    assert "must be set together" in edge.spawn("--take-over", tls_key="/nowhere").failure()
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as quitter:
        quitter.connect(f"\0hotbed/edge/127.0.0.1:{edge.port}")
        quitter.recv(1)
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", HOTBED, "edge", "--take-over"]
    refused = subprocess.run([*nobody, "--listen", f"127.0.0.1:{edge.port}"], capture_output=True, timeout=PATIENCE)
    assert refused.returncode == 1 and b"it refused" in refused.stderr
    assert httpx.get(f"http://127.0.0.1:{edge.port}/health").is_success and "has taken over" not in old.log

    edge.start("--take-over")
    assert old.process.wait(PATIENCE) == 0 and "edge.drain_s is over" in old.log
    assert command.pid in [process.pid for process in sandbox.commands.list()]
    assert httpx.get(f"http://127.0.0.1:{edge.port}/health").is_success


def test_connections_over_the_limit_wait_their_turn(edge):
    edge.start(max_connections=1)
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    first, second = (socket.create_connection(("127.0.0.1", edge.port), PATIENCE) for _ in range(2))
    with first, second:
        second.sendall(request)
        for _ in range(20):
            first.sendall(request)
            assert first.recv(4096).startswith(b"HTTP/1.1 200")
        assert select.select([second], [], [], 0)[0] == []
        first.close()
        assert second.recv(4096).startswith(b"HTTP/1.1 200")
