"""A load balancer on loopback, which gives each connection to the next edge that takes it."""

import contextlib
import itertools
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from socketserver import BaseRequestHandler, ThreadingTCPServer

Address = tuple[str, int]
READ = 1 << 18


class Balancer(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, edges: Sequence[Address]) -> None:
        super().__init__(("127.0.0.1", 0), _Carrier)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.edges = list(edges)
        self.carried: Counter[Address] = Counter()
        self.arrivals = itertools.count()
        self.switches = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def switch(self) -> None:
        """Sends the next request of each kept connection to another edge. Call it between requests of HTTP/1.1.

        Clients keep their connections: a close could cross a request, which the Python SDK would not repeat.
        """
        self.switches += 1


class _Link:
    """A client's connection to the first edge, from the one at `start`, that takes it."""

    def __init__(self, balancer: Balancer, client: socket.socket, start: int) -> None:
        self.switches, self._left = balancer.switches, False
        self.index, self.far = _connect(balancer.edges, start)
        self.far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        balancer.carried[balancer.edges[self.index]] += 1
        self._back = threading.Thread(target=self._answer, args=(client,), daemon=True)
        self._back.start()

    def finish(self, how: int = socket.SHUT_WR) -> None:
        """Waits for the rest of the edge's answer."""
        with self.far:
            with contextlib.suppress(OSError):
                self.far.shutdown(how)
            self._back.join()

    def leave(self) -> None:
        """Ends it unseen by the client."""
        self._left = True
        self.finish(socket.SHUT_RDWR)

    def _answer(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := self.far.recv(READ):
                client.sendall(data)
        if not self._left:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_WR)


class _Carrier(BaseRequestHandler):
    server: Balancer

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = _Link(self.server, self.request, next(self.server.arrivals))
            try:
                while data := self.request.recv(READ):
                    if link.switches != self.server.switches:
                        link.leave()
                        link = _Link(self.server, self.request, link.index + 1)
                    link.far.sendall(data)
            finally:
                link.finish()


def _connect(edges: Sequence[Address], start: int) -> tuple[int, socket.socket]:
    for step in range(len(edges)):
        index = (start + step) % len(edges)
        with contextlib.suppress(OSError):
            return index, socket.create_connection(edges[index])
    raise ConnectionRefusedError("no edge takes a connection")
