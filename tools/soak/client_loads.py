"""What a client does with one of a server's sandboxes. Each function checks every answer."""

import contextlib
import http.client
import json
import secrets
import time

import pytest

from isolate import Client, SandboxNotFoundError
from tests.waiting import eventually, seconds

# Long enough for a call to follow the start on a busy machine.
_IDLE = seconds(20)
_PATIENCE = 120


class User:
    """One client. When it leaves, each sandbox that it made must have gone, or go soon."""

    def __init__(self, server):
        self.client = Client(server.url, token=server.token)
        self._server, self.ids = server, set()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self.client:
            if kind is None:
                self._wait_for_the_last()

    def _wait_for_the_last(self):
        def left():
            time.sleep(0.5)  # Asking any more often would be a load of its own.
            return [each for each in self.client.list() if each.id in self.ids]

        assert eventually(lambda: not left(), _IDLE + _PATIENCE), left()
        for id in self.ids:
            with pytest.raises(SandboxNotFoundError):
                self.client.get(id)

    def sandbox(self, backend, *, named, **options):
        sb = self.client.sandbox(secrets.token_hex(6) if named else None, backend=backend, **options)
        self.ids.add(sb.id)
        return sb

    @contextlib.contextmanager
    def dropped_request(self, path, arguments, *, missing_bytes=0):
        """Send a request, and close its connection after the block, with the reply unread."""
        body = json.dumps(arguments).encode()
        headers = {
            "Authorization": f"Bearer {self._server.token}",
            "Content-Length": len(body) + missing_bytes,
        }
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._server.port)) as connection:
            connection.request("POST", f"/v1/sandboxes{path}", body, headers)
            yield


def _work(sb):
    assert sb.run("kept = word; word * 2", variables={"word": sb.id}).check().value == sb.id * 2
    assert sb.exec(["cat"], input=sb.id).check().stdout == sb.id
    sb.files.write_bytes("data/file", data := secrets.token_bytes(200_000))
    assert sb.files.read_bytes("data/file") == data
    assert sb.shell("sleep 300 & wc -c < data/file").check().stdout == f"{len(data)}\n"
    assert sb.run("1 / 0").error.name == "ZeroDivisionError"
    with pytest.raises(FileNotFoundError):
        sb.files.read_text("absent")


def unnamed(user, backend):
    with user.sandbox(backend, named=False) as sb:
        _work(sb)
        assert sb.exec(["sleep", "300"], timeout=0.2).reason == "timeout"


def named(user, backend):
    with user.sandbox(backend, named=True) as first:
        _work(first)
    with user.client.get(first.name) as sb:
        assert sb.run("kept").check().value == first.id
        sb.destroy()


def spawning(user, backend):
    with user.sandbox(backend, named=False) as sb:
        with sb.spawn(["cat"]) as cat:
            cat.stdin.write(b"hello\n")
            assert cat.stdout.readline(timeout=_PATIENCE) == b"hello\n"
            cat.stdin.close()
            assert cat.wait(_PATIENCE) == 0
        assert sb.spawn(["sleep", "300"]).poll() is None  # It ends with the sandbox.


def pausing(user, backend):
    with user.sandbox(backend, named=True) as sb:
        sb.files.write_text("file", sb.id)
        sb.pause()
        assert [each.state for each in user.client.list() if each.id == sb.id] == ["paused"]
        assert sb.shell("cat file").check().stdout == sb.id
        sb.pause()
        sb.destroy()


def expiring(user, backend):
    with user.sandbox(backend, named=True, idle=_IDLE) as sb:
        assert sb.run("6 * 7").check().value == 42


def dropping_a_call(user, backend):
    with user.sandbox(backend, named=False) as sb:
        code = "open('begun', 'w').close(); import time; time.sleep(3000)"
        with user.dropped_request(f"/{sb.id}/run", {"code": code}):
            assert eventually(lambda: sb.files.exists("begun"), _PATIENCE)
        dropped = time.monotonic()
        with user.dropped_request(f"/{sb.id}/run", {"code": "1"}, missing_bytes=10):
            assert sb.run("6 * 7").check().value == 42
        assert time.monotonic() - dropped < _PATIENCE, "The dropped call ran on."


def dropping_a_sandbox(user, backend):
    labels = {"dropped": secrets.token_hex(6)}

    def listed():
        return [each.id for each in user.client.list() if each.labels == labels]

    with user.dropped_request("", {"arguments": {"backend": backend}, "labels": labels}):
        assert eventually(listed, _PATIENCE)
        user.ids.update(listed())


USES = expiring, unnamed, named, spawning, pausing, dropping_a_call, dropping_a_sandbox
