"""`isolate setup` against a release server of the test's own. Its programs are stand-in scripts."""

import hashlib
import http.server
import io
import os
import shutil
import tarfile
import threading
from pathlib import Path

import pytest

from isolate import BackendUnavailableError, PolicyError, Sandbox
from isolate.backends.firecracker import cache as firecracker_cache
from isolate.backends.firecracker import initramfs, programs
from isolate.backends.firecracker import setup as firecracker_setup
from isolate.backends.gvisor import runsc
from isolate.host.paths import cache_location
from tests.backends import require, test_firecracker
from tests.cli.command import isolate

USUAL_CACHE = cache_location()
ARCH = os.uname().machine
BUILD = f"v{firecracker_setup.VERSION}-{ARCH}"
FIRECRACKER = f"/v{firecracker_setup.VERSION}/firecracker-{BUILD}.tgz"
GVISOR = f"/latest/{ARCH}/gvisor.tar.bz2"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            body = served.files.get(self.path)
            self.send_response(404 if body is None else 302 if isinstance(body, str) else 200)
            if isinstance(body, str):
                self.send_header("Location", body)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else b"")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.url = {}, [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        served.shutdown()


def publish(server, path, members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o4777
            archive.addfile(member, io.BytesIO(content))
    suffix, algorithm = (".sha512", "sha512") if path == GVISOR else (".sha256.txt", "sha256")
    server.files[path] = packed.getvalue()
    server.files[path + suffix] = f"{hashlib.new(algorithm, packed.getvalue()).hexdigest()}  name\n".encode()


def publish_firecracker(server, text=b"#!/bin/sh\n"):
    members = {f"release-{BUILD}/{name}-{BUILD}": text for name in ("firecracker", "jailer", "other")}
    publish(server, FIRECRACKER, {**members, "../outside": b""})


def installed(cache):
    return {str(p.relative_to(cache / "programs")): p.stat().st_mode for p in cache.rglob("*") if p.is_file()}


def test_firecracker_and_its_jailer_are_taken_from_the_release(server, cache):
    publish_firecracker(server)
    server.files["/moved"], server.files[FIRECRACKER] = server.files[FIRECRACKER], f"{server.url}/moved"
    firecracker_setup.install(server.url, firecracker_setup.VERSION)
    assert installed(cache) == {"firecracker/firecracker": 0o100755, "firecracker/jailer": 0o100755}
    found = programs.locate("firecracker")
    assert programs.find_jailer(None, found) == f"{cache}/programs/firecracker/jailer"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda files: files.update({FIRECRACKER: files[FIRECRACKER] + b"x"}), "checksum"),
        (lambda files: files.update({f"{FIRECRACKER}.sha256.txt": b""}), "checksum"),
        (lambda files: files.pop(f"{FIRECRACKER}.sha256.txt"), "404"),
    ],
)
def test_a_bad_download_leaves_the_earlier_release(server, cache, spoil, words):
    publish_firecracker(server, b"earlier")
    firecracker_setup.install(server.url, firecracker_setup.VERSION)
    publish_firecracker(server, b"later")
    spoil(server.files)
    done = isolate("setup", "firecracker", "--download", "--url", server.url)
    assert (done.returncode, words in done.stderr.decode()) == (125, True), done.stderr
    assert [(cache / "programs" / name).read_bytes() for name in installed(cache)] == [b"earlier"] * 2


def test_a_release_comes_only_over_tls_or_from_the_loopback(server, tmp_path):
    with pytest.raises(PolicyError, match="https"):
        firecracker_setup.install(tmp_path.as_uri(), "1.0.0")
    server.files[f"{FIRECRACKER}.sha256.txt"] = f"http://localhost:{server.server_port}/plain"
    with pytest.raises(PolicyError, match="https"):
        firecracker_setup.install(server.url, firecracker_setup.VERSION)
    assert "/plain" not in server.asked


def test_a_missing_runsc_is_downloaded_once_and_works(server, cache, tmp_path):
    require("gvisor")
    with open(runsc.locate(), "rb") as real:
        publish(server, GVISOR, {"./runsc": real.read(), "gvisor-bin/helper": b"", "gvisor-bin/../x": b""})
    for name in filter(None, map(shutil.which, ("newuidmap", "newgidmap"))):
        (tmp_path / os.path.basename(name)).symlink_to(name)
    for _ in range(2):
        done = isolate("setup", "gvisor", "--url", server.url, env={**os.environ, "PATH": str(tmp_path)})
        assert done.stderr.decode().endswith("works.\n"), done.stderr
    assert installed(cache).keys() == {"runsc/runsc", "runsc/gvisor-bin/helper"}
    assert server.asked == [f"{GVISOR}.sha512", GVISOR]


@test_firecracker.pytestmark
def test_the_real_firecracker_is_downloaded_and_boots(server, cache, monkeypatch):
    with monkeypatch.context() as usual:
        usual.setenv("ISOLATE_CACHE", USUAL_CACHE)
        real, built = programs.locate("firecracker"), firecracker_cache.directory()
        files = {"firecracker": real, "jailer": programs.find_jailer(None, real)}
        cache.mkdir(0o700)
        (cache / built.name).symlink_to(built)  # the kernel and the disks, which take long to make
        shutil.copy(initramfs.find_busybox(), cache.parent)
    members = {f"release-{BUILD}/{name}-{BUILD}": Path(path).read_bytes() for name, path in files.items()}
    publish(server, FIRECRACKER, members)
    env = {**os.environ, "PATH": f"{cache.parent}:{os.environ['PATH']}"}
    done = isolate("setup", "firecracker", "--download", "--url", server.url, env=env)
    assert f"Firecracker is {cache}/programs/".encode() in done.stderr
    assert done.stderr.endswith(b"backend='firecracker' works.\n"), done.stderr


def test_a_sandbox_names_the_command_instead_of_downloading(cache, monkeypatch):
    monkeypatch.setenv("PATH", str(cache))
    for backend in ("gvisor", "firecracker"):
        with pytest.raises(BackendUnavailableError, match=f"isolate setup {backend}"), Sandbox(backend):
            pass
    assert not cache.exists()
