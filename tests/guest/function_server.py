"""A function's program. Each route answers with what this process knows, after doing what its path says."""

import base64
import hashlib
import json
import os
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

MODE = os.environ.get("MODE")
print("initialising with", os.environ.get("TOKEN"))
if MODE == "crash":
    sys.exit("the model is missing")
if MODE == "deaf":
    print("waiting for ever")
    time.sleep(3600)

state = {"born": os.urandom(8).hex(), "requests": [], "restores": 0, "serving": 0, "peak": 0}
lock, released = threading.Lock(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url, status = urlsplit(self.path), 200
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with lock:
            state["requests"].append(url.path)
            state["serving"] += 1
            state["peak"] = max(state["peak"], state["serving"])
        if "say" in query:
            print(query["say"].replace("$TOKEN", os.environ.get("TOKEN", "")))
        time.sleep(float(query.get("sleep", 0)))
        with lock:
            state["serving"] -= 1
        match url.path:
            case "/restored":
                random.seed()
                state["restores"] += 1
            case "/crash":
                os._exit(3)
            case "/leave":
                open("/tmp/left", "w").close()
            case "/release":
                released.set()
            case "/flaky":
                status = 500 if int(self.headers["Hotbed-Attempt"]) < int(query["until"]) else 200
            case "/stream":
                return self.stream()
            case "/socket":
                return self.echo()
        seen = {"path": self.path, "headers": {name.lower(): value for name, value in self.headers.items()}}
        seen |= {"body": hashlib.md5(body).hexdigest(), "left": os.path.exists("/tmp/left"), "random": random.random()}
        seen |= {"mode": MODE, "token": os.environ.get("TOKEN", "")[::-1], "now": time.time()}
        reply = json.dumps(state | seen).encode()
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(reply), reply))

    def stream(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
        released.wait()
        self.wfile.write(b"5\r\nlast\n\r\n0\r\n\r\n")

    def echo(self):
        """A WebSocket that sends short frames back."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.wfile.write(b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept)
        self.close_connection = True
        while head := self.rfile.read(6):
            data = bytes(byte ^ head[2 + n % 4] for n, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)
            if head[0] & 15 == 8:
                break

    do_GET = do_POST = do_PUT = serve


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
