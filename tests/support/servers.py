"""Servers of the test's own, on loopback, that keep a record of what reaches them."""

import contextlib
import functools
import http.server
import select
import socketserver
import ssl
import threading
from typing import NamedTuple

import trustme

from isolate import Network


@functools.cache
def authority():
    return trustme.CA()


def trust(monkeypatch, folder):
    """Make the host trust `authority`."""
    authority().cert_pem.write_to_path(folder / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))


def reaching(*servers):
    return Network([server.entry for server in servers], {server.name: "127.0.0.1" for server in servers})


class Seen(NamedTuple):
    method: str
    path: str
    headers: object
    body: bytes


class Handler(http.server.BaseHTTPRequestHandler):
    """A path in the server's `routes` has its function called with this. Any other gets the server's name."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self._read_body()
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.body))
        self.server.routes.get(self.path.partition("?")[0], self.server.fallback)(self)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = serve

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 512

    def __init__(self, name, handler, signer):
        super().__init__(("127.0.0.1", 0), handler)
        self.name, self.port = name, self.server_address[1]
        self.entry = f"{name}:{self.port}"
        self.url = f"{'https' if signer else 'http'}://{self.entry}"
        self.seen, self.routes = [], {}
        self._accepted, self._accepting = 0, threading.Condition()
        self.fallback = lambda request: request.reply(name.encode())
        self._context = signer and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if signer:
            signer.issue_cert(name).configure_cert(self._context)

    @property
    def connections(self):
        """How many there have been. A client is connected before it is accepted, so wait for the queue."""
        queue = select.poll()
        queue.register(self, select.POLLIN)
        with self._accepting:
            assert self._accepting.wait_for(lambda: not queue.poll(0), timeout=60)
            return self._accepted

    def get_request(self):
        with self._accepting:
            request = super().get_request()
            self._accepted += 1
            self._accepting.notify_all()
        return request

    def finish_request(self, request, address):
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:  # a client has left
            if self._context:
                request = stack.enter_context(self._context.wrap_socket(request, server_side=True))
            super().finish_request(request, address)


@contextlib.contextmanager
def serving(name, *, tls=False, signer=None, talk=None):
    """An HTTP server, or with `talk`, one that hands each connection's socket to that function."""
    handler = (lambda connection, *rest: talk(connection)) if talk else Handler
    with Server(name, handler, signer or (authority() if tls else None)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)
