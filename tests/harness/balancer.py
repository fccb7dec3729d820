"""A load balancer on loopback, which gives each connection to the next edge that takes it."""

import contextlib
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from socketserver import BaseRequestHandler, ThreadingTCPServer

Address = tuple[str, int]


class Balancer(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, edges: Sequence[Address]) -> None:
        super().__init__(("127.0.0.1", 0), _Carrier)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.edges = list(edges)
        self.carried: Counter[Address] = Counter()
        self.open: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def switch(self) -> None:
        """Closes every connection, so that clients which keep theirs come to another edge."""
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Carrier(BaseRequestHandler):
    server: Balancer

    def handle(self) -> None:
        edges = self.server.edges = [*self.server.edges[1:], self.server.edges[0]]
        for edge in edges:
            with contextlib.suppress(OSError), socket.create_connection(edge) as far:
                self.server.carried[edge] += 1
                self.server.open.add(self.request)
                back = threading.Thread(target=_copy, args=(far, self.request), daemon=True)
                back.start()
                _copy(self.request, far)
                back.join()
                self.server.open.discard(self.request)
                return


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
