"""The client trusts nothing that a server sends. The server here is the test's own."""

import contextlib
import http.server
import json
import os
import threading

import pytest

from isolate import Client, ProtocolError, SandboxError
from isolate.service.client import files, portable_files
from isolate.service.protocol import streams
from isolate.shared import frames, plain

RECORD = {"id": "a", "workdir": "/w", "disk": 1000, "output": 1000, "has_mounts": True}
CLOSE, DONE = frames.pack(frames.CLOSE), b'{"result":null}\n'


@pytest.fixture
def told():
    """A handle, and a function that sets what the server answers to its calls."""
    reply = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"result": RECORD}).encode(), "application/json")

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.answer(*reply)

        def answer(self, body, kind=streams.STREAM.decode(), status=200):  # noqa: B008
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    def tell(*answer):
        reply[:] = answer
        return sandbox

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with Client(f"http://127.0.0.1:{server.server_port}") as client:
                sandbox = client.get("a")
                yield tell
        finally:
            server.shutdown()


@pytest.fixture(params=["linux", "elsewhere"])
def system(request, monkeypatch):
    monkeypatch.setattr(files, "_IS_LINUX", request.param == "linux")


def entry(kind, *names, target="", content=b"new"):
    told = {"names": names, "kind": kind, "mode": 0o6755, "modified": 0, "target": target}
    body = frames.pack(frames.DATA, payload=content) + frames.pack(frames.END) if kind == "file" else b""
    return frames.pack(frames.MESSAGE, payload=plain.encode(told)) + body


def tree(*entries, end=CLOSE):
    return streams.content(b"".join([entry("directory"), *entries, end])) + DONE


@pytest.mark.usefixtures("system")
def test_a_download_stays_in_its_target_and_is_whole_or_nothing(told, tmp_path):
    (target := tmp_path / "target").mkdir()
    (target / "old").write_text("intact")
    (target / "mine").symlink_to(tmp_path)
    first = entry("file", "old")
    for error, reply in [
        (ProtocolError, tree(first, entry("file", "../escaped"))),
        (ProtocolError, tree(first, entry("directory", ".."), entry("file", "..", "escaped"))),
        (ProtocolError, tree(first, entry("file", f"{tmp_path}/escaped"))),
        (ProtocolError, tree(first, entry("link", "a", target=".."), entry("file", "a", "escaped"))),
        (ProtocolError, tree(first, end=b"")),
        (OSError, tree(first, entry("directory", "mine"), entry("file", "mine", "escaped"))),
        (OSError, tree(first, entry("file", "large", content=bytes(1001)))),
        (SandboxError, tree(first).removesuffix(DONE)),
    ]:
        with pytest.raises(error):
            told(reply).files.download("tree", target)
        assert (os.listdir(tmp_path), sorted(os.listdir(target))) == (["target"], ["mine", "old"])
        assert (target / "old").read_text() == "intact"
    with pytest.warns(UserWarning, match="out"):
        told(tree(first, entry("file", "new"), entry("link", "out", target="../x"))).files.download(
            "a", target
        )
    assert sorted(os.listdir(target)) == ["mine", "new", "old"]
    assert ((target / "old").read_text(), (target / "new").stat().st_mode & 0o7100) == ("new", 0o100)


def test_names_that_mean_something_else_on_windows_are_left_out(told, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_IS_LINUX", False)
    monkeypatch.setattr(portable_files, "_IS_WINDOWS", True)
    names = ["..\\x", "C:x", "a:stream", "NUL", "com1.txt", "dot.", "space ", "console"]
    within = entry("directory", "aux"), entry("file", "aux", "a")
    with pytest.warns(UserWarning, match="NUL"):
        told(tree(*within, *(entry("file", name) for name in names))).files.download("a", tmp_path)
    assert os.listdir(tmp_path) == ["console"]


def test_other_replies_are_checked(told):
    info = {"$type": "FileInfo", "name": "..", "kind": "file", "size": 0, "mode": 0, "modified": 0}
    with pytest.raises(ProtocolError, match="outside its directory"):
        told(json.dumps({"result": [info]}).encode() + b"\n").files.list()
    with pytest.raises(OSError, match="max_bytes=1000"):
        told(streams.content(bytes(1001)) + DONE).files.read_bytes("a")
    with pytest.raises(SandboxError, match="unknown"):
        told(b'{"result": {"$type": "Mount", "source": "/"}}\n').run("1")
    with pytest.raises(SandboxError, match=r"^\\x1b\[2J$"):
        told(b'{"error": {"type": "SystemExit", "message": "\\u001b[2J"}}\n').run("1")
    with pytest.raises(SandboxError, match="status is 502"):
        told(b"<html>Bad Gateway</html>", "text/html", 502).run("1")
