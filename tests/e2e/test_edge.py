"""Routing, tokens and streaming, between a client and real guests."""

import base64
import contextlib
import json
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import SLOWDOWN, TARGET, host, wait_for

ENVD, PORT = 49983, 8000
NOT_FOUND = "The sandbox was not found"

# Answers with the request's head and its own name. After an upgrade, and on /echo, it sends back each line.
SERVER = r"""
import os, socket, threading

def serve(connection):
    stream = connection.makefile("rwb", 0)
    while head := b"".join(iter(lambda: stream.readline().removeprefix(b"\r\n"), b"")):
        if b"websocket" in head:
            stream.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        elif b" /echo " in head:
            stream.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        else:
            name = os.environ["E2B_SANDBOX_ID"].encode()
            stream.write(b"HTTP/1.1 200 OK\r\nName: %s\r\nContent-Length: %d\r\n\r\n%s" % (name, len(head), head))
            continue
        for line in stream:
            stream.write(line)
        return

listener = socket.create_server(("0.0.0.0", 8000))
while True:
    threading.Thread(target=serve, args=listener.accept()[:1]).start()
"""


def by_header(sandbox_id, port=ENVD):
    return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)}


def by_host(sandbox_id, port=ENVD):
    return {"Host": f"{port}-{sandbox_id}.localhost:8080"}


def token(node, sandbox):
    return {"X-Access-Token": node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]}


@pytest.fixture
def web(node):
    """A client with no credentials."""
    with httpx.Client(base_url=node.url, timeout=60 * SLOWDOWN, trust_env=False) as client:
        yield client


def serve(node, sandbox):
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run("exec python3 -S server.py", background=True, timeout=0).disconnect()
    wait_for(lambda: node.http.get("/", headers=by_host(sandbox.sandbox_id, PORT)).status_code == 200)
    return sandbox.sandbox_id


@pytest.fixture(scope="module")
def server(node, shared_sandbox):
    """The id of a sandbox that runs SERVER."""
    return serve(node, shared_sandbox)


@contextlib.contextmanager
def raw(node, head):
    url = httpx.URL(node.url)
    with socket.create_connection((url.host, url.port), 60 * SLOWDOWN) as client:
        client.sendall(head.replace("\n", "\r\n").encode() + b"\r\n\r\n")
        yield client


def read_until(client, text):
    received = b""
    while text not in received:
        piece = client.recv(65536)
        assert piece, f"the connection closed after {received!r}"
        received += piece
    return received


def test_one_connection_reaches_the_api_and_two_guests_on_the_same_port(node, web, server, sandbox):
    other = serve(node, sandbox)
    streams = set()
    for sandbox_id in (server, other, other, server):
        for address in (by_header, by_host):
            reply = web.get("/", headers=address(sandbox_id, PORT))
            assert reply.headers["Name"] == sandbox_id
            assert web.get("/health", headers=address(sandbox_id)).status_code == 204
            assert web.get("/health").json() == {"status": "ok"}
            streams.add(reply.extensions["network_stream"])
    assert len(streams) == 1

    sandbox.kill()
    for port in (PORT, ENVD):
        reply = web.get("/health", headers=by_header(other, port))
        assert (reply.status_code, reply.json()) == (502, {"code": 502, "message": NOT_FOUND, "sandboxId": other})


def test_a_guest_gets_the_path_and_host_as_sent_and_no_credential(node, shared_sandbox, server):
    target = "/internal/../a%2Fb//c?signature=mine&x=%7e+y"
    secret = token(node, shared_sandbox)["X-Access-Token"]
    head = f"GET {target} HTTP/1.1\nHost: {PORT}-{server}.test\nX-Access-Token: {secret}\nx-api-key: {node.api_key}"
    with raw(node, f"{head}\nE2b-Sandbox-Port: 1\nAuthorization: Bearer mine\nZ-Last: yes") as client:
        seen = read_until(client, b"Z-Last").decode().partition("\r\n\r\n")[2]
    assert seen.startswith(f"GET {target} HTTP/1.1\r\n")
    assert f"Host: {PORT}-{server}.test\r\n" in seen
    assert "Authorization: Bearer mine\r\n" in seen
    assert secret not in seen
    assert node.api_key not in seen
    assert "e2b-" not in seen.lower()


def test_each_piece_of_a_body_crosses_both_ways_before_the_next_is_sent(node, server):
    with raw(node, f"POST /echo HTTP/1.1\nHost: {PORT}-{server}\nTransfer-Encoding: chunked") as client:
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        for piece in (b"one", b"two", b"six"):
            client.sendall(b"3\r\n%s\r\n" % piece)
            read_until(client, piece)


def test_a_websocket_upgrade_becomes_a_plain_stream(node, server):
    upgrade = "Connection: Upgrade\nUpgrade: websocket\nSec-WebSocket-Version: 13"
    with raw(node, f"GET /ws HTTP/1.1\nHost: {PORT}-{server}\n{upgrade}") as client:
        assert read_until(client, b"\r\n\r\n").startswith(b"HTTP/1.1 101")
        for message in (b"\x81\x00first\n", b"\xffsecond\n"):
            client.sendall(message)
            assert read_until(client, b"\n") == message


@pytest.mark.core
def test_envd_takes_only_its_own_sandboxs_token(node, web, shared_sandbox, sandbox):
    address = by_header(sandbox.sandbox_id)
    for credential in ({}, token(node, shared_sandbox), {"X-API-Key": node.api_key}):
        rest = web.get("/envs", headers=address | credential)
        assert (rest.status_code, rest.json()["code"]) == (401, 401)
        rpc = web.post("/process.Process/List", json={}, headers=address | credential)
        assert (rpc.status_code, rpc.json()["code"]) == (401, "unauthenticated")
    assert web.get("/envs", headers=address | token(node, sandbox)).json()["E2B_SANDBOX_ID"] == sandbox.sandbox_id


def test_a_sandbox_created_with_no_token_asks_for_none(node, web):
    made = node.http.post("/sandboxes", json={"templateID": "base", "secure": False, "timeout": 300}).json()
    try:
        assert web.get("/envs", headers=by_host(made["sandboxID"])).json()["E2B_SANDBOX_ID"] == made["sandboxID"]
    finally:
        node.http.delete(f"/sandboxes/{made['sandboxID']}")


@pytest.mark.sdk
def test_a_signed_url_opens_one_file_of_its_own_sandbox_until_it_expires(web, shared_sandbox, sandbox):
    name = "a b+c&d=é%41.txt"
    for each in (shared_sandbox, sandbox):
        web.post(each.upload_url(name), files={"file": each.sandbox_id.encode()}).raise_for_status()
    for each in (shared_sandbox, sandbox):
        assert web.get(each.download_url(name, "user", 600)).text == each.files.read(name) == each.sandbox_id

    url = httpx.URL(sandbox.download_url(name))
    assert web.get(url, headers=by_host(sandbox.sandbox_id)).text == sandbox.sandbox_id
    assert web.get(url, headers=by_host(shared_sandbox.sandbox_id)).status_code == 401
    assert web.get(url.copy_set_param("path", "/etc/passwd")).status_code == 401
    assert web.get(url.copy_set_param("username", "root")).status_code == 401
    assert web.post(url, files={"file": b"x" * (8 << 20)}).status_code == 401
    expired = web.get(sandbox.download_url(name, use_signature_expiration=-5))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    unsigned = web.get(url.copy_remove_param("signature"))
    assert unsigned.status_code == 400
    assert "host routing" in unsigned.json()["message"]


def test_searches_for_a_signature_are_rate_limited_and_host_routing_is_not(web, shared_sandbox):
    url = shared_sandbox.download_url("/etc/hostname")

    def guess(_):
        return web.get("/files?path=a&signature=v1_wrong")

    with ThreadPoolExecutor(4) as pool:
        limited = wait_for(lambda: [reply for reply in pool.map(guess, range(100)) if reply.status_code != 401])[0]
    assert (limited.status_code, limited.headers["Retry-After"]) == (429, "1")
    assert web.get(url, headers=by_host(shared_sandbox.sandbox_id)).status_code == 200
    wait_for(lambda: web.get(url).status_code == 200)


def test_a_closed_port_and_the_control_port_read_alike(node, web, shared_sandbox):
    sandbox_id = shared_sandbox.sandbox_id
    for port in (8001, 49982):
        reply = web.get("/", headers=by_host(sandbox_id, port) | token(node, shared_sandbox))
        message = "The sandbox is running but port is not open"
        assert reply.json() == {"code": 502, "message": message, "sandboxId": sandbox_id, "port": port}
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (502, "*")


def test_an_unknown_sandbox_and_half_an_address_are_named(web):
    for headers in (by_header("nosuch"), by_host("nosuch", PORT), by_header("Not-An-Id")):
        reply = web.post("/files", headers=headers, content=b"x" * (8 << 20))
        assert (reply.status_code, reply.json()["message"]) == (502, NOT_FOUND)
    half = web.get("/health", headers={"E2b-Sandbox-Id": "nosuch"})
    assert half.status_code == 400
    assert "E2b-Sandbox-Port" in half.json()["message"]


def test_a_browser_may_ask_before_it_sends_the_token_or_the_routing_headers(web, shared_sandbox):
    asked = "e2b-sandbox-id,e2b-sandbox-port,x-access-token"
    preflight = {
        "Origin": "http://a.test",
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": asked,
    }
    for address in ({}, by_host(shared_sandbox.sandbox_id)):
        reply = web.options("/process.Process/Start", headers=preflight | address)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (204, "*")
        assert reply.headers["Access-Control-Allow-Headers"] == asked


def test_the_routes_between_roles_are_not_served_even_with_the_cluster_token(node, shared_sandbox):
    cluster_token = (node.data_dir / "cluster-token").read_text().strip()
    for prefix in ("/internal", "//internal", "/%69nternal", "/x/../internal", "http://localhost/internal"):
        line = f"GET {prefix}/v1/routes/{shared_sandbox.sandbox_id} HTTP/1.1"
        with raw(node, f"{line}\nHost: localhost\nAuthorization: Bearer {cluster_token}") as client:
            assert read_until(client, b"}").startswith(b"HTTP/1.1 404"), prefix


@pytest.mark.core
def test_a_stream_whose_sandbox_dies_ends_in_whole_frames_with_the_reason(node, web, sandbox):
    request = json.dumps({"process": {"cmd": "/usr/bin/yes"}}).encode()
    headers = by_header(sandbox.sandbox_id) | token(node, sandbox) | {"Content-Type": "application/connect+json"}
    content = struct.pack(">BI", 0, len(request)) + request
    with web.stream("POST", "/process.Process/Start", headers=headers, content=content) as reply:
        pieces, body = reply.iter_raw(), b""
        while len(body) < 100_000:
            body += next(pieces)
        sandbox.kill()
        body += b"".join(pieces)
    frames, start = [], 0
    while start < len(body):
        flag, length = struct.unpack_from(">BI", body, start)
        frames.append((flag, json.loads(body[start + 5 : start + 5 + length])))
        start += 5 + length
    assert base64.b64decode(frames[1][1]["event"]["data"]["stdout"]).startswith(b"y\n")
    assert {flag for flag, _ in frames[:-1]} == {0}
    message = f"{NOT_FOUND}: the sandbox was killed or reached its end of life"
    assert frames[-1] == (2, {"error": {"code": "unavailable", "message": message}})


def test_the_benchmark_compares_the_edge_with_nginx_and_leaves_nothing_behind(node):
    command = [TARGET / "release/hotbed-loadtest", "--data-dir", node.data_dir, "--json", "proxy", "--seconds", "1"]
    command += ["--rounds", "1", "--loads", "small,large", "--nginx", TARGET / "nginx/nginx"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [(load["load"], load["reply_bytes"]) for load in report["loads"]] == [("small", 128), ("large", 1 << 20)]
    for load, rate, p99 in zip(report["loads"], report["aims"][::2], report["aims"][1::2], strict=True):
        edge, nginx = load["edge"], load["nginx"]
        assert all(0 < it["p50_ms"] <= it["p99_ms"] and it["cpu_us_per_request"] > 0 for it in (edge, nginx))
        assert rate["measured"] == pytest.approx(edge["requests_per_s"] / nginx["requests_per_s"])
        assert (rate["met"], p99["met"]) == (rate["measured"] >= 1.1, edge["p99_ms"] <= nginx["p99_ms"])
    assert not [process for process in host.processes() if process.name in ("nginx", "wrk")]
    assert "hotbed-loadtest" not in node.http.get("/v2/sandboxes").text
