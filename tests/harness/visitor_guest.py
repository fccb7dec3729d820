"""What visitor.py runs in a guest. It takes calls on one pipe, and gives their results on another."""

import concurrent.futures
import contextlib
import errno
import json
import os
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path

held: dict[str, socket.socket] = {}


def attempt(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except socket.gaierror as error:
        return "no such name" if error.errno == socket.EAI_NONAME else "unresolved"
    except TimeoutError:
        return "silence"
    except OSError as error:
        return errno.errorcode.get(error.errno or 0) if error.__class__.__module__ == "builtins" else repr(error)
    except Exception as error:
        return repr(error)


def resolve(name: str) -> list[str]:
    return sorted({str(found[4][0]) for found in socket.getaddrinfo(name, 80)})


def connect(address: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    stream = socket.socket(type=kind)
    stream.connect((address, port))
    return stream


def tcp(address: str, port: int = 7) -> str:
    """Only connects."""
    connect(address, port).close()
    return "ok"


def udp(address: str, port: int = 7, size: int = 100) -> str:
    with connect(address, port, socket.SOCK_DGRAM) as flow:
        return echo(flow, size)


def echo(flow: socket.socket, size: int) -> str:
    data = os.urandom(size)
    flow.send(data)
    return "ok" if flow.recv(1 << 16) == data else "changed"


def ping(address: str, size: int = 56) -> str:
    with socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as flow:
        flow.connect((address, 0))
        data = os.urandom(size)
        flow.send(struct.pack("!BBHHH", 8, 0, 0, 0, 1) + data)
        return "ok" if flow.recv(1 << 16)[8:] == data else "changed"


def reach(address: str) -> list[object]:
    return [attempt(function, address) for function in (tcp, udp, ping)]


def talk(address: str, port: int, text: str) -> list[object]:
    """Says `text`. Returns all that came back, and how that ended."""
    heard = bytearray()

    def listen() -> str:
        while data := stream.recv(1 << 16):
            heard.extend(data)
        return "end"

    with connect(address, port) as stream:
        stream.sendall(text.encode())
        if port != 23:
            stream.shutdown(socket.SHUT_WR)
        end = attempt(listen)
    return [heard.decode(), end]


def transfer(address: str, size: int) -> float | str:
    """Has this many bytes echoed, and returns the seconds that it took."""
    data, began = os.urandom(size), time.monotonic()
    with connect(address, 7) as stream, concurrent.futures.ThreadPoolExecutor() as pool:
        stream.settimeout(None)
        back = pool.submit(stream.makefile("rb").read)
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        return time.monotonic() - began if back.result() == data else f"changed: {len(back.result())} bytes"


def site(address: str, port: int, sni: str | None, *hosts: str) -> list[object]:
    """Asks one connection for each of `hosts`, and returns which site answered."""
    hold("site", address, port, sni)
    answers = [attempt(ask, "site", host) for host in hosts]
    held.pop("site").close()
    return answers


def hold(key: str, address: str, port: int = 7, sni: str | None = None) -> str:
    stream = connect(address, port)
    if port == 443:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations("/tmp/internet.pem")
        context.check_hostname = sni is not None
        stream = context.wrap_socket(stream, server_hostname=sni)
    held[key] = stream
    return "ok"


def hold_udp(key: str, address: str) -> str:
    held[key] = connect(address, 7, socket.SOCK_DGRAM)
    return use(key)


def hold_mapped(key: str, address: str) -> str:
    """As Java does, with an IPv6 socket."""
    held[key] = socket.create_connection((f"::ffff:{address}", 7))
    return "ok"


def hoard(address: str, count: int) -> list[object]:
    return [attempt(hold, f"hoard{n}", address) for n in range(count)]


def release() -> None:
    while held:
        held.popitem()[1].close()


def use(key: str) -> str:
    return echo(held[key], 100)


def wait(key: str) -> str:
    """Only reads."""
    return held[key].recv(1).decode() or "end"


def ask(key: str, host: str) -> str:
    held[key].sendall(f"GET /host HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    answer = b""
    while not answer.endswith(b">") and (data := held[key].recv(1 << 16)):
        answer += data
    return answer.decode().partition("<")[2].removesuffix(">")


def question(name: str, kind: int) -> bytes:
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def dig(server: str, name: str, kind: int = 1, over_tcp: bool = False) -> dict[str, int]:
    query = question(name, kind)
    with connect(server, 53, socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM) as flow:
        flow.send(struct.pack("!H", len(query)) + query if over_tcp else query)
        answer = flow.recv(1 << 16)[2 if over_tcp else 0 :]
    _, flags, _, answers = struct.unpack_from("!4H", answer)
    return {"code": flags & 15, "truncated": flags >> 9 & 1, "answers": answers}


def flood_dns(server: str, name: str, count: int) -> None:
    with connect(server, 53, socket.SOCK_DGRAM) as flow:
        for n in range(count):
            with contextlib.suppress(OSError):
                flow.send(question(f"{n}.{name}", 1))


def send_from(source: str, address: str) -> None:
    """Sends a datagram and the start of a connection, from any address."""
    for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
        flow = held[f"from {kind}"] = socket.socket(type=kind)
        flow.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        flow.bind((source, 0))
        flow.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            flow.connect((address, 7))
            flow.send(b"x")


def listen(port: int) -> None:
    held["server"] = socket.create_server(("0.0.0.0", port))


def main() -> None:
    socket.setdefaulttimeout(int(sys.argv[1]))
    while True:
        function, *arguments = json.loads(Path("/tmp/calls").read_text())
        Path("/tmp/results").write_text(json.dumps(attempt(globals()[function], *arguments)))


if __name__ == "__main__":
    main()
