"""A user's own servers in real guests, reached through the edge."""

import contextlib
import hashlib
import json
import random
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import h2.events
import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from harness import ports, wait_for
from harness.ports import GRPC, GRPC_TLS, PATIENCE, WEB, WEB_V4_LOOPBACK, WEB_V6_LOOPBACK, WEBSOCKET, read_to_end

TOKEN = "E2B-Traffic-Access-Token"
CLOSED = "The sandbox is running but port is not open"
# More than the sockets on its way can hold, so an echo stalls unless both directions move at once.
FLOOD = random.Random(1).randbytes(24 << 20)


@pytest.fixture(scope="module")
def guest(shared_sandbox, tmp_path_factory):
    ports.start_servers(shared_sandbox, tmp_path_factory.mktemp("guest"))
    return shared_sandbox


@pytest.fixture(scope="module")
def template(guest):
    """A snapshot in which the servers run."""
    snapshot = guest.create_snapshot().snapshot_id
    yield snapshot
    Sandbox.delete_snapshot(snapshot)


@pytest.fixture
def another(template):
    """Makes sandboxes with the servers, and with settings of their own."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Sandbox.create(template, timeout=3600, **settings))


def client(url, version="HTTP/1.1"):
    """Without TLS, its HTTP/2 is by prior knowledge."""
    is_h2 = version == "HTTP/2"
    return httpx.Client(base_url=url, http1=not is_h2, http2=is_h2, timeout=PATIENCE, trust_env=False)


@pytest.fixture
def web(node):
    with client(node.url) as opened:
        yield opened


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
def either(request, node):
    with client(node.url, request.param) as opened:
        assert opened.get("/health").http_version == request.param
        yield opened


def at(sandbox, port=WEB):
    return {"Host": f"{port}-{sandbox.sandbox_id}.localhost"}


def dial(node):
    url = httpx.URL(node.url)
    return socket.create_connection((url.host, url.port), PATIENCE)


def ask(node, text):
    """All that comes back for raw requests, of which the last must close the connection."""
    with dial(node) as connection:
        connection.sendall(text.replace("\n", "\r\n").encode())
        return read_to_end(connection)


def websocket(node, sandbox, path="/", **options):
    uri = f"ws://{WEBSOCKET}-{sandbox.sandbox_id}.localhost{path}"
    return connect(uri, sock=dial(node), max_size=None, open_timeout=PATIENCE, ping_interval=None, **options)


class H2:
    """One stream, frame by frame, for what httpx does not show: trailers, and a reply while the request is open."""

    def __init__(self, node, sandbox, port, path, *headers):
        self.socket = dial(node)
        self.peer = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.peer.initiate_connection()
        target = [(":method", "POST"), (":scheme", "http"), (":authority", at(sandbox, port)["Host"]), (":path", path)]
        self.peer.send_headers(1, [*target, *headers])
        self.events = []

    def send(self, data, end=False):
        self.peer.send_data(1, data, end_stream=end)

    def next(self, kind):
        while not any(isinstance(event, kind) for event in self.events):
            self.socket.sendall(self.peer.data_to_send())
            data = self.socket.recv(65536)
            assert data, self.events
            self.events += [event for event in self.peer.receive_data(data) if getattr(event, "data", True)]
        return self.events.pop([isinstance(event, kind) for event in self.events].index(True))

    def close(self):
        self.socket.close()


def test_each_way_of_naming_a_port_gives_it_the_path_and_query_as_sent(either, guest):
    e2b = {"E2b-Sandbox-Id": guest.sandbox_id, "E2b-Sandbox-Port": str(WEB)}
    agentenv = {"x-agentenv-sandbox-id": guest.sandbox_id, "x-agentenv-target-port": str(WEB)}
    for target in ("/", "/proxy/../a%2fb//./c%zz;p=1?x=%7e+y&x=&{|}^`\\?/", "/%C3%a9", "/files?signature=mine", "/a?"):
        for headers, prefix in ((at(guest), ""), (e2b, ""), (agentenv, "/proxy")):
            reply = either.get("/", headers=headers, extensions={"target": (prefix + target).encode()})
            assert reply.json()["target"] == target
            assert ("e2b-sandbox-id" in reply.headers.get("Vary", "")) == ("Host" not in headers)
    assert either.head("/", headers=at(guest)).content == b""
    assert either.get("/proxy/", headers={"x-agentenv-sandbox-id": guest.sandbox_id}).status_code == 400


def test_servers_on_the_guests_loopback_are_reached_unless_it_is_hidden(web, guest, another):
    hidden = another(network={"expose_localhost_ports": False})
    assert web.get("/", headers=at(hidden)).json()["sandbox"] == hidden.sandbox_id
    for port, address in ((WEB_V4_LOOPBACK, "127.0.0.1"), (WEB_V6_LOOPBACK, "::1")):
        assert web.get("/", headers=at(guest, port)).json()["address"] == address
        assert web.get("/", headers=at(hidden, port)).json()["message"] == CLOSED


def test_envds_ports_lead_to_no_relay_no_identity_and_no_users_server(node, web, guest):
    token = {"X-Access-Token": node.http.get(f"/sandboxes/{guest.sandbox_id}").json()["envdAccessToken"]}
    for port in (49981, 49982):
        assert web.get("/", headers=at(guest, port) | token).json()["message"] == CLOSED
    assert web.get("/envs", headers=at(guest, 49983)).status_code == 401
    assert web.get("/envs", headers=at(guest, 49983) | token).json()["E2B_SANDBOX_ID"] == guest.sandbox_id
    for credential in ({}, token):
        assert web.post("/init", json={"accessToken": "x"}, headers=at(guest, 49983) | credential).status_code == 404
    # Inside the guest, the relay does not answer those whom the user's own server does.
    ask_relay = "exec 3<>/dev/tcp/198.18.0.2/{} && printf '\\x1f\\x41GET / HTTP/1.0\\r\\n\\r\\n' >&3 && head -c 9 <&3"
    assert guest.commands.run(ask_relay.format(WEB)).stdout
    assert guest.commands.run(f"({ask_relay.format(49981)}) || true").stdout == ""


def test_a_users_port_gets_the_users_credentials_and_none_of_hotbeds(node, either, guest):
    ours = {
        "X-API-Key": node.api_key,
        "X-Access-Token": "secret",
        TOKEN: "secret",
        "E2b-Sandbox-Id": guest.sandbox_id,
        "E2b-Sandbox-Port": str(WEB),
        "x-agentenv-sandbox-id": guest.sandbox_id,
        "x-agentenv-target-port": str(WEB),
    }
    theirs = [("Authorization", "Bearer mine"), ("Cookie", "a=1"), ("Cookie", "b=2"), ("X-Forwarded-For", "192.0.2.1")]
    for address in (at(guest), {}):
        reply = either.get("/", headers=[*address.items(), *ours.items(), ("X-API-Key", node.api_key), *theirs])
        seen = reply.json()["headers"]
        assert not {name for name, _ in seen} & {name.lower() for name in ours}
        cookies = [value for name, value in seen if name == "cookie"]
        assert cookies == (["a=1; b=2"] if reply.http_version == "HTTP/2" else ["a=1", "b=2"])
        assert dict(seen)["authorization"] == "Bearer mine"
        assert (dict(seen)["x-forwarded-for"], dict(seen)["x-forwarded-proto"]) == ("192.0.2.1, 127.0.0.1", "http")


def test_a_sandboxs_page_reaches_neither_the_api_nor_the_routing_headers(node, web, guest):
    routing = {"E2b-Sandbox-Id": guest.sandbox_id, "E2b-Sandbox-Port": str(WEB)}
    for origin, status in (("https://app.test", 200), (f"http://{at(guest)['Host']}:8080", 403), ("null", 403)):
        assert node.http.get("/v2/sandboxes", headers={"Origin": origin}).status_code == status
        assert web.get("/", headers=routing | {"Origin": origin}).status_code == status
        assert web.get("/", headers=at(guest) | {"Origin": origin}).status_code == 200
    assert web.get(guest.download_url("page.html")).headers["Content-Security-Policy"] == "sandbox"


def test_events_arrive_one_by_one_as_the_guest_sends_them(either, web, guest):
    with either.stream("GET", "/events", headers=at(guest, WEB_V4_LOOPBACK)) as reply:
        lines = filter(None, reply.iter_lines())
        for text in ("one", "two"):
            web.get(f"/emit?{text}", headers=at(guest))
            assert next(lines) == f"data: {text}"
        web.get("/emit?end", headers=at(guest))
        assert list(lines) == []


def test_an_upload_arrives_whole_with_or_without_a_length(either, guest):
    body = FLOOD[: 3 << 20]
    for content in (body, iter([body[:1], body[1:70_000], body[70_000:]])):
        assert either.put("/", content=content, headers=at(guest)).json()["sha256"] == hashlib.sha256(body).hexdigest()


def test_a_reply_on_a_kept_connection_arrives_whole_or_visibly_cut(web, guest):
    for size in (0, 1, 3 << 20):
        web.get("/", headers=at(guest))
        is_whole = web.get(f"/sized?{size}", headers=at(guest)).content == (b"0123456" * size)[:size]
        assert is_whole
    web.get("/", headers=at(guest))
    with pytest.raises(httpx.RemoteProtocolError):
        web.get("/cut-short", headers=at(guest))


def test_an_http2_request_is_answered_piece_by_piece_while_it_is_open(node, guest):
    with contextlib.closing(H2(node, guest, WEB, "/echo")) as stream:
        for piece in (b"one", b"two"):
            stream.send(piece)
            assert stream.next(h2.events.DataReceived).data == piece
        stream.send(b"", end=True)
        stream.next(h2.events.StreamEnded)


def test_a_body_and_its_echo_never_wait_for_each_other(node, guest):
    head = f"POST /echo HTTP/1.0\r\nHost: {at(guest)['Host']}\r\nContent-Length: {len(FLOOD)}\r\n\r\n"
    with dial(node) as connection, ThreadPoolExecutor() as pool:
        sending = pool.submit(connection.sendall, head.encode() + FLOOD)
        is_whole = read_to_end(connection).partition(b"\r\n\r\n")[2] == FLOOD
        assert is_whole and sending.result() is None


def test_pipelining_continue_and_an_h2c_upgrade_work_as_plain_http(node, guest):
    host = f"Host: {at(guest)['Host']}"
    replies = ask(node, f"GET /a HTTP/1.1\n{host}\n\nGET /é?é HTTP/1.1\n{host}\nConnection: close\n\n")
    assert [json.loads(it)["target"] for it in re.findall(rb"\r\n({.*?})", replies)] == ["/a", "/é?é"]
    reply = ask(node, f"GET / HTTP/1.1\n{host}\nConnection: Upgrade, close\nUpgrade: h2c\n\n")
    assert reply.startswith(b"HTTP/1.1 200") and b"upgrade" not in reply.lower()
    with dial(node) as connection:
        connection.sendall(f"PUT / HTTP/1.1\r\n{host}\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        connection.sendall(b"x")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_grpc_reaches_the_guest_over_http2_and_keeps_its_trailers(node, another):
    sandbox = another(network={"https_ports": [GRPC_TLS]})
    for port, scheme in ((GRPC, "http"), (GRPC, "http"), (GRPC_TLS, "https")):
        headers = [("content-type", "application/grpc+proto"), ("te", "trailers"), ("x-api-key", node.api_key)]
        with contextlib.closing(H2(node, sandbox, port, "/a.B/C", *headers)) as stream:
            for message in (b"\0\0\0\0\1a", b"\0\0\0\0\1b"):
                stream.send(message)
                assert stream.next(h2.events.DataReceived).data == message
            stream.send(b"", end=True)
            trailers = dict(stream.next(h2.events.TrailersReceived).headers)
        seen = json.loads(trailers["seen"])
        assert (trailers["grpc-status"], seen[":path"], seen[":scheme"], seen["te"]) == (
            "7",
            "/a.B/C",
            scheme,
            "trailers",
        )
        assert seen[":authority"] == at(sandbox, port)["Host"] and "x-api-key" not in seen


def test_https_ports_are_spoken_to_with_tls_and_the_host_is_masked(either, guest, another):
    sandbox = another(network={"https_ports": [ports.WEB_TLS, WEB_V4_LOOPBACK], "mask_request_host": "app:${PORT}"})
    for port, tls in ((ports.WEB_TLS, True), (WEB, False)):
        seen = either.get("/", headers=at(sandbox, port)).json()
        assert (seen["tls"], dict(seen["headers"])["host"]) == (tls, f"app:{port}")
        assert dict(seen["headers"])["x-forwarded-host"] == at(sandbox, port)["Host"]
    assert either.get("/until-close", headers=at(sandbox, ports.WEB_TLS)).text == "all of it"
    assert either.get("/", headers=at(guest, ports.WEB_TLS)).status_code == 502
    assert dict(either.get("/", headers=at(guest)).json()["headers"])["host"] == at(guest)["Host"]


def test_a_traffic_token_guards_every_users_port_and_is_checked_before_waking(node, web, another):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = another(network={"allow_public_traffic": False}, lifecycle=lifecycle)
    envd_token = node.http.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    right = {TOKEN: sandbox.traffic_access_token}
    assert sandbox.commands.run("echo envd needs none").exit_code == 0
    with pytest.raises(InvalidStatus, match="403"):
        websocket(node, sandbox)
    with websocket(node, sandbox, "/in", additional_headers=right) as opened:
        assert opened.recv(PATIENCE) == "/in"

    sandbox.pause()
    for wrong in ({}, {TOKEN: ""}, {TOKEN: envd_token}, {"X-Access-Token": envd_token, "X-API-Key": node.api_key}):
        reply = web.get("/", headers=at(sandbox) | wrong)
        assert (reply.status_code, reply.json()["sandboxId"]) == (403, sandbox.sandbox_id)
    asked = web.options("/", headers=at(sandbox) | {"Origin": "http://a.test", "Access-Control-Request-Method": "PUT"})
    assert (asked.status_code, asked.headers["Access-Control-Allow-Methods"]) == (204, "PUT")
    assert node.state(sandbox.sandbox_id) == "paused"
    reply = web.get("/", headers=at(sandbox, WEB_V4_LOOPBACK) | right)
    assert reply.json()["sandbox"] == sandbox.sandbox_id and right[TOKEN] not in reply.text


def test_a_websocket_carries_text_and_large_messages_and_closes_in_order(node, guest):
    with websocket(node, guest, "/a%2Fb?c") as opened:
        assert opened.recv(PATIENCE) == "/a%2Fb?c"
        for message in ("héllo", FLOOD[:300_000], b""):
            opened.send(message)
            assert opened.recv(PATIENCE) == message
        assert opened.ping().wait(PATIENCE)
    assert opened.close_code == 1000


def test_a_relayed_connection_lives_through_a_fork_and_ends_at_a_pause(node, web, another):
    sandbox = another()
    relayed = f"ss -Htn state established 'sport = {WEBSOCKET}' | wc -l"
    with websocket(node, sandbox) as opened:
        opened.recv(PATIENCE)
        (child,) = sandbox.fork(timeout=600)
        with child:
            opened.send("still here")
            assert opened.recv(PATIENCE) == "still here"
            assert [each.commands.run(relayed).stdout for each in (sandbox, child)] == ["1\n", "0\n"]
            assert web.get("/", headers=at(child, WEB_V6_LOOPBACK)).json()["sandbox"] == child.sandbox_id
        with web.stream("GET", "/unfinished", headers=at(sandbox)) as reply:
            pieces = reply.iter_raw()
            assert next(pieces) == b"begun"
            sandbox.pause()
            with pytest.raises(httpx.RemoteProtocolError):
                next(pieces)
        with pytest.raises(ConnectionClosedError):
            opened.recv(PATIENCE)
    assert sandbox.connect().commands.run(relayed).stdout == "0\n"
    with websocket(node, sandbox, "/again") as opened:
        assert opened.recv(PATIENCE) == "/again"


def test_a_reply_that_breaks_the_rules_is_refused_with_the_reason(either, guest):
    for path, reason in {
        "/huge-head": "64 KiB",
        "/endless-hints": "64 KiB",
        "/many-fields": "256 fields",
        "/not-http": "not HTTP",
        "/switch": "switches protocols",
    }.items():
        reply = either.get(path, headers=at(guest))
        assert reply.status_code == 502 and reason in reply.json()["message"], path
    assert len(either.get("/large-head", headers=at(guest)).headers["Big"]) == 40_000
    assert [either.get("/two-replies", headers=at(guest)).text for _ in range(2)] == ["one", "one"]
    reply = either.get("/until-close", headers=at(guest))
    assert reply.text == "all of it" and "Alt-Svc" not in reply.headers


def test_a_request_that_breaks_the_rules_is_refused_with_the_reason(node, guest):
    host = f"Host: {at(guest)['Host']}\nConnection: close"
    for request, status, reason in (
        (f"GET / HTTP/1.1\n{host}\nBig: {'x' * 40_000}\n\n", 200, "target"),
        (f"GET / HTTP/1.1\n{host}\nBig: {'x' * 200_000}\n\n", 431, "limited"),
        (f"GET /<a> HTTP/1.1\n{host}\n\n", 400, "percent-encoding"),
        (f"PUT / HTTP/1.1\n{host}\nContent-Length: 1\nContent-Length: 2\n\nab", 400, "malformed"),
        (f"PUT / HTTP/1.1\n{host}\nTransfer-Encoding: gzip, chunked\n\n0\n\n", 501, "chunked"),
        (f"PUT / HTTP/1.1\n{host}\nTransfer-Encoding: chunked\n\nzz\n\n", 400, "body"),
        ("CONNECT localhost:22 HTTP/1.1\nHost: localhost:22\nConnection: close\n\n", 405, "port-forward"),
    ):
        reply = ask(node, request).decode()
        assert reply.startswith(f"HTTP/1.1 {status}") and reason in reply, request[:60]


def test_an_edge_on_another_host_relays_and_gives_up_on_a_silent_guest(node, guest, tmp_path):
    with ports.edge(node, tmp_path) as edge, client(f"http://127.0.0.1:{edge.port}") as web:
        edge.start(borrow_sockets=False, reply_timeout_s=2)
        assert wait_for(lambda: web.get("/", headers=at(guest, WEB_V6_LOOPBACK)).json().get("address")) == "::1"
        reply = web.get("/silent", headers=at(guest))
        assert reply.status_code == 504 and "no reply in 2s" in reply.json()["message"]
        with ports.forwarded(edge.env(), guest.sandbox_id, f"0:{ports.TCP}") as (_, [local]):
            assert exchange(local, b"abc") == b"hello\nabc3 bytes"


def exchange(address, data):
    """Sends all of `data`, ends its own side, and reads until the other ends."""
    with socket.create_connection(address, PATIENCE) as connection, ThreadPoolExecutor() as pool:
        pool.submit(lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR)))
        return read_to_end(connection)


def test_port_forward_carries_tcp_and_keeps_a_half_close_each_way(node, another):
    sandbox = another(network={"allow_public_traffic": False, "expose_localhost_ports": False})
    wanted = [f"0:{port}" for port in (ports.TCP, ports.TCP_LOOPBACK, ports.SINK, 9)]
    with ports.forwarded(node.env, sandbox.sandbox_id, *wanted) as (process, [direct, relayed, sink, closed]):
        assert direct[0] == "127.0.0.1"
        for address, data in ((direct, FLOOD), (relayed, FLOOD[: 1 << 20]), (direct, b"")):
            is_whole = exchange(address, data) == b"hello\n%s%d bytes" % (data, len(data))
            assert is_whole
        with socket.create_connection(sink, PATIENCE) as connection:
            assert read_to_end(connection) == b""
            connection.sendall(FLOOD[: 1 << 20])
        wait_for(lambda: sandbox.files.exists("sunk"))
        assert sandbox.files.read("sunk", format="bytes") == FLOOD[: 1 << 20]

        assert exchange(closed, b"") == b""
        assert process.stderr.readline() == f"hotbed: port 9: {CLOSED}\n"
        sandbox.kill()
        assert exchange(direct, b"") == b""
        assert process.wait(PATIENCE) == 1 and "is gone" in process.stderr.read()


def test_only_the_owners_key_forwards_a_port_and_never_one_of_envds(node, guest):
    envd_token = node.http.get(f"/sandboxes/{guest.sandbox_id}").json()["envdAccessToken"]

    def status(port, credential):
        head = f"GET /sandboxes/{guest.sandbox_id}/ports/{port} HTTP/1.1\r\nHost: localhost\r\n{credential}\r\n"
        with dial(node) as connection:
            connection.sendall(f"{head}Connection: Upgrade\r\nUpgrade: hotbed-tcp\r\n\r\n".encode())
            return int(connection.recv(4096).split()[1])

    owner = f"X-API-Key: {node.api_key}"
    assert status(ports.TCP, owner) == 101
    for credential in ("No: key", f"X-API-Key: e2b_{'0' * 40}", f"X-Access-Token: {envd_token}"):
        assert status(ports.TCP, credential) == 401
    assert [status(port, owner) for port in (49981, 49982, 49983)] == [400] * 3
    with dial(node) as taken, pytest.raises(subprocess.CalledProcessError) as failed:
        port = taken.getpeername()[1]
        node.cli("port-forward", guest.sandbox_id, str(port), check=False).check_returncode()
    assert f"cannot listen on 127.0.0.1:{port}" in failed.value.stderr.decode()
