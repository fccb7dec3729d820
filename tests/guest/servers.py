"""Runs in a guest: the servers that the tests of guest ports talk to. It needs `websockets` and `h2` beside it."""

import contextlib
import hashlib
import json
import os
import queue
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import h2.config
import h2.connection
import h2.events
from websockets.sync.server import serve as serve_websockets

EVENTS = queue.Queue()
# What a server should never send, by path.
RAW = {
    "/huge-head": b"HTTP/1.1 200 OK\r\nBig: %s\r\nContent-Length: 0\r\n\r\n" % (b"x" * 200_000),
    "/large-head": b"HTTP/1.1 200 OK\r\nBig: %s\r\nContent-Length: 0\r\n\r\n" % (b"x" * 40_000),
    "/many-fields": b"HTTP/1.1 200 OK\r\n%s\r\n" % (b"A: b\r\n" * 300),
    "/endless-hints": b"HTTP/1.1 103 Early Hints\r\nLink: <%s>\r\n\r\n" % (b"x" * 4000) * 50,
    "/not-http": b"SSH-2.0-OpenSSH\r\n\r\n",
    "/switch": b"HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\nConnection: Upgrade\r\n\r\n",
    "/two-replies": b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\noneHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\ntwo",
    "/cut-short": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
    "/until-close": b'HTTP/1.0 200 OK\r\nAlt-Svc: h3=":1"\r\n\r\nall of it',
}


class Web(BaseHTTPRequestHandler):
    """Describes each request in JSON, except on a few paths."""

    protocol_version = "HTTP/1.1"

    def pieces(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            while piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                yield piece
        left = int(self.headers["Content-Length"] or 0)
        while left and (piece := self.rfile.read1(min(left, 1 << 18))):
            left -= len(piece)
            yield piece

    def reply(self, body, kind="application/json", more=""):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n{more}\r\n"
        self.wfile.write(head.encode() + (b"" if self.command == "HEAD" else body))

    def stream(self, pieces, kind="application/octet-stream"):
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def answer(self):
        target = self.raw_requestline.split()[1].decode()
        url = urlsplit(target)
        if url.path in RAW:
            self.wfile.write(RAW[url.path])
            self.close_connection = url.path != "/two-replies"
        elif url.path == "/echo":
            self.stream(self.pieces())
        elif url.path == "/events":
            self.stream((b"data: %s\n\n" % text for text in iter(EVENTS.get, b"end")), "text/event-stream")
        elif url.path == "/emit":
            EVENTS.put(url.query.encode())
            self.reply(b"{}")
        elif url.path in ("/silent", "/unfinished"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nbegun" if url.path == "/unfinished" else b"")
            self.rfile.read()
        elif url.path == "/sized":
            self.reply((b"0123456" * (int(url.query) // 7 + 1))[: int(url.query)])
        elif url.path == "/page":
            with open("page.html", "rb") as page:
                self.reply(page.read(), "text/html", "Set-Cookie: a=1\r\nSet-Cookie: b=2\r\n")
        else:
            digest = hashlib.sha256()
            for piece in self.pieces():
                digest.update(piece)
            seen = {
                "sandbox": socket.gethostname(),
                "address": self.connection.getsockname()[0],
                "tls": isinstance(self.connection, ssl.SSLSocket),
                "method": self.command,
                "target": target,
                "headers": [[name.lower(), value] for name, value in self.headers.items()],
                "sha256": digest.hexdigest(),
            }
            allowed = "Access-Control-Allow-Origin: *\r\n" if "cors" in parse_qs(url.query, True) else ""
            self.reply(json.dumps(seen).encode(), more=allowed)

    do_GET = do_HEAD = do_POST = do_PUT = do_OPTIONS = answer

    def log_message(self, *_):
        pass


def web(connection):
    Web(connection, connection.getpeername(), None)


def grpc(connection):
    """Speaks only HTTP/2. Sends back each piece of a request, and then its head in the trailers."""
    peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False, header_encoding="utf-8"))
    peer.initiate_connection()
    heads = {}
    while data := connection.recv(65536):
        for event in peer.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                heads[event.stream_id] = json.dumps(dict(event.headers))
                peer.send_headers(event.stream_id, [(":status", "200"), ("content-type", "application/grpc")])
            elif isinstance(event, h2.events.DataReceived) and event.data:
                peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                peer.send_data(event.stream_id, event.data)
            elif isinstance(event, h2.events.StreamEnded):
                trailers = [("grpc-status", "7"), ("seen", heads[event.stream_id])]
                peer.send_headers(event.stream_id, trailers, end_stream=True)
        connection.sendall(peer.data_to_send())


def secure(*protocols):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("guest.pem")
    context.set_alpn_protocols(protocols)

    def handle(connection):
        with context.wrap_socket(connection, server_side=True) as wrapped:
            (grpc if wrapped.selected_alpn_protocol() == "h2" else web)(wrapped)

    return handle


def tcp(connection):
    """Speaks first, sends back all that it gets, and says how much that was after the client's end."""
    connection.sendall(b"hello\n")
    total = 0
    while piece := connection.recv(1 << 18):
        connection.sendall(piece)
        total += len(piece)
    connection.sendall(b"%d bytes" % total)


def sink(connection):
    """Ends its own side first, and then keeps all that it gets."""
    connection.shutdown(socket.SHUT_WR)
    with open("sunk.part", "wb") as file:
        file.write(connection.makefile("rb").read())
    os.rename("sunk.part", "sunk")


def echo(websocket):
    websocket.send(websocket.request.path)
    for message in websocket:
        websocket.send(message)


def listen(address, port, handle):
    listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)

    def serve(connection):
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            handle(connection)

    def accept():
        while True:
            threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


listen("0.0.0.0", 8000, web)
listen("127.0.0.1", 8001, web)
listen("::1", 8002, web)
listen("0.0.0.0", 8003, grpc)
listen("127.0.0.1", 8004, tcp)
listen("0.0.0.0", 8005, tcp)
listen("127.0.0.1", 8006, sink)
listen("0.0.0.0", 8443, secure("http/1.1"))
listen("127.0.0.1", 8444, secure("h2", "http/1.1"))
# On the guest's loopback, envd's ports are anyone's.
for taken in (49981, 49982, 49983):
    listen("127.0.0.1", taken, web)
with serve_websockets(echo, "127.0.0.1", 8007, max_size=None, compression=None, ping_interval=None) as server:
    print("ready", flush=True)
    server.serve_forever()
