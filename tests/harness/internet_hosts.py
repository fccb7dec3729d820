"""The services of the mock internet. internet.py runs this in its namespace, with a folder and the addresses.

| Port | Service |
|---|---|
| TCP 7, UDP 7 and 443 | Echo |
| TCP 22 | Greets as SSH does, then echoes |
| TCP 23 | Answers its first bytes with `bye`, and resets the connection |
| TCP 80 and 8080, TLS 443 | `/host` names the site, `/git/` is git's, and the rest are the files of `www` |
"""

import contextlib
import http.server
import json
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from pathlib import Path

HOME = Path(sys.argv[1])
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def note(address: str, sender: str, what: str) -> None:
    with (HOME / "visits").open("a") as visits:
        visits.write(json.dumps([address, sender, what]) + "\n")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def finish_request(self, request: socket.socket, sender: tuple[str, int]) -> None:  # type: ignore[override]
        address, port = request.getsockname()
        note(address, sender[0], f"tcp {port}")
        # Clients are cut off on purpose.
        with contextlib.suppress(OSError), TLS.wrap_socket(request, True) if port == 443 else request as stream:
            super().finish_request(stream, sender)


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        port = self.request.getsockname()[1]
        if port == 22:
            self.request.sendall(b"SSH-2.0-mock\r\n")
        while data := self.request.recv(1 << 16):
            if port == 23:
                self.request.sendall(b"bye")
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            self.request.sendall(data)


class Site(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        note(self.connection.getsockname()[0], self.client_address[0], f"http {self.headers['Host']}")
        if self.path == "/host":
            self.answer(f"<{self.headers['Host']}>".encode(), "text/plain")
        elif self.path.startswith("/git/"):
            self.do_POST()
        else:
            super().do_GET()

    def do_POST(self) -> None:
        path, _, query = self.path.removeprefix("/git").partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(HOME / "git"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        output = subprocess.run(["git", "http-backend"], input=request, env=variables, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        self.answer(body, head.decode().partition("Content-Type: ")[2].partition("\r")[0])

    def answer(self, body: bytes, kind: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def echo_datagrams(udp: socket.socket) -> None:
    address, port = udp.getsockname()
    while True:
        data, sender = udp.recvfrom(1 << 16)
        note(address, sender[0], f"udp {port}")
        udp.sendto(data, sender)


def main() -> None:
    os.chdir(HOME / "www")
    TLS.load_cert_chain(HOME / "certificate.pem", HOME / "key.pem")
    for address in sys.argv[2:]:
        for port in (7, 443):
            udp = socket.socket(type=socket.SOCK_DGRAM)
            udp.bind((address, port))
            threading.Thread(target=echo_datagrams, args=[udp]).start()
    # The last port tells internet.py that all are served.
    for port in (7, 22, 23, 80, 8080, 443):
        threading.Thread(target=Server(("0.0.0.0", port), Echo if port < 80 else Site).serve_forever, args=[60]).start()
    # No thread can be started once the main one has ended.
    threading.Event().wait()


if __name__ == "__main__":
    main()
