"""A file server on loopback that can misbehave."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

SLOW_SECONDS = 0.4


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by path, without the first slash
        # One for each of the next requests: cut, stall, silent, close, redirect, slow redirect or an HTTP status.
        self.faults = []
        self.retry_after = None  # the header that goes with an HTTP status
        self.requests = []
        self.proxy_login = None  # as the last request sent it
        self.released = threading.Event()  # ends a stall or a silence

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has given up closes its end."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.proxy_login = self.headers["Proxy-Authorization"]
        fault = server.faults.pop(0) if server.faults else None
        if fault == "silent":
            server.released.wait()
        if fault == "close":
            return
        if isinstance(fault, int):
            self.send_response(fault)
            if server.retry_after is not None:
                self.send_header("Retry-After", server.retry_after)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if fault == "slow redirect":
            server.released.wait(SLOW_SECONDS)
            fault = "redirect"
        body = server.files.get(urlsplit(self.path).path[1:])
        if fault == "redirect" or body is None:
            self.send_response(302 if fault == "redirect" else 404)
            self.send_header("Location", self.path)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())  # the hub's client needs these two
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if fault == "stall":
                server.released.wait()
            if fault != "cut":
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
