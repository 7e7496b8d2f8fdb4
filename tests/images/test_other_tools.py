"""What other programs really write and say, where that is not what the specifications lead one to expect."""

import http.server
import json
import os
import tarfile
import threading
from unittest import mock

import pytest

from isolate import BackendUnavailableError, PolicyError
from isolate.images import export, fetch, inventory, pull, resolve
from isolate.images.reference import Name
from isolate.images.registries import pull_failure
from tests.support import archives
from tests.support.programs import require

HELLO = archives.tar(archives.file("hello", b"world"))
END_OF_DATA = tarfile.BLOCKSIZE + len(b"world")


@pytest.mark.parametrize(
    "marks",
    [
        {"annotations": {"io.containerd.manifest.subject": archives.digest(b"the image")}},
        {"annotations": {"vnd.docker.reference.type": "attestation-manifest"}},
        {"annotations": {"kind": "dev.cosignproject.cosign/sigs"}},
        {"artifactType": "application/vnd.cncf.notary.signature"},
    ],
)
def test_a_signature_is_not_a_second_image(pack, cleanup, marks):
    """The first follows containerd's source, which Docker 29 exports with. That Docker was not run."""
    files = {}
    signature = archives.add_blob(files, "manifest.v1+json", b'{"layers": []}') | marks
    image = archives.add_manifest(files, [HELLO]) | {"artifactType": f"{archives.OCI}.config.v1+json"}
    root = resolve(pack(archives.layout(files, signature, image)), cleanup).root
    assert (root / "hello").read_text() == "world"


# Each layer, and the files that it makes. None means that it is corrupt.
ENDINGS = {
    "empty": (b"", []),
    "no padding": (HELLO[:END_OF_DATA], ["hello"]),
    "part of the padding": (HELLO[: END_OF_DATA + 100], ["hello"]),
    "no end marker": (HELLO[:1024], ["hello"]),
    "half an end marker": (HELLO[:1536], ["hello"]),
    "part of the data": (HELLO[: END_OF_DATA - 1], None),
    "part of the first header": (HELLO[:100], None),
    "part of a later header": (HELLO[:1024] + HELLO[:100], None),
    "an unread entry without padding": (archives.tar(archives.file(".wh.x", b"world"))[:END_OF_DATA], []),
    "part of an unread entry": (archives.tar(archives.file(".wh.x", b"world"))[: END_OF_DATA - 1], None),
}


@pytest.mark.parametrize("files_of", [archives.oci_files, archives.docker_files])
@pytest.mark.parametrize(("layer", "names"), ENDINGS.values(), ids=ENDINGS)
def test_how_a_layer_may_end(pack, cleanup, refused, files_of, layer, names):
    archive = pack(files_of([archives.tar(archives.file("base")), layer]))
    if names is None:
        with refused(PolicyError, "corrupt"):
            resolve(archive, cleanup)
    else:
        assert sorted(os.listdir(resolve(archive, cleanup).root)) == ["base", *names]


@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_podman_takes_the_same_layers(engine, pack):
    from docker.errors import APIError

    whole = [layer for layer, names in ENDINGS.values() if names is not None]
    assert engine.load(pack(archives.docker_files(whole)), "localhost/endings:1")
    for layer in (layer for layer, names in ENDINGS.values() if names is None):
        with pytest.raises(APIError, match="unexpected EOF"):
            engine.load(pack(archives.docker_files([layer])), "localhost/endings:2")


def test_an_image_whose_id_is_its_index_is_exported_once(pack, cleanup, monkeypatch):
    """The stand-in engine follows Docker's containerd store, whose `Id` is the digest of the index."""
    engine = mock.MagicMock()
    monkeypatch.setattr(fetch.engines, "connect", lambda _: engine)

    def build(text):
        files = {}
        inner = archives.index(archives.add_manifest(files, [archives.tar(archives.file("text", text))]))
        index = archives.add_blob(files, "index.v1+json", inner)
        engine.api.inspect_image.return_value = {"Id": index["digest"]}
        engine.api.get_image.return_value = [pack(archives.layout(files, index)).read_bytes()]

    for text, exports in (b"one", 1), (b"one", 1), (b"two", 2), (b"one", 2):
        build(text)
        assert (pull("app:1", cleanup, "engine").root / "text").read_bytes() == text
        assert engine.api.get_image.call_count == exports
    cleanup.close()
    assert len(inventory.prune(only_unreferenced=True)[0]) == 1


@pytest.fixture
def answering():
    """A registry on loopback that gives one answer to every request for an image."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = (200, b"{}") if self.path == "/v2/" else server.answer
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Type", "application/json" if body[:1] == b"{" else "text/plain")
            self.end_headers()
            self.wfile.write(body)

        def send_error(self, *arguments):
            self.wfile.write(b"HTTP/1.0 400 Not TLS\r\n\r\n")

        def handle(self):
            if self.rfile.peek(1)[:1] == b"\x16":  # a TLS handshake, which may hold no line end
                return self.send_error()
            return super().handle()

        def log_message(self, *arguments):
            pass

    def start(status, body):
        server.answer = status, body
        return f"127.0.0.1:{server.server_port}/app"

    require("skopeo")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield start
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (429, b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "Slow down."}]}', "Log in.*or wait"),
        (429, b"Slow down.", "Log in.*or wait"),
        (503, b"Down.", "fault of its own"),
    ],
)
def test_a_registry_that_is_busy(answering, cleanup, refused, status, body, remedy):
    with refused(BackendUnavailableError, f"Remedy: .*{remedy}"):
        resolve(answering(status, body), cleanup)


def test_skopeo_lacks_a_credential_helper(answering, tmp_path, monkeypatch, cleanup, refused):
    reference = answering(404, b"")
    (tmp_path / "auth.json").write_text(json.dumps({"credHelpers": {reference.split("/")[0]: "absent"}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    with refused(BackendUnavailableError, "Remedy: Install docker-credential-absent,"):
        resolve(reference, cleanup)


@pytest.mark.filterwarnings("ignore:docker-credential")
def test_the_sdk_lacks_a_credential_helper(tmp_path, monkeypatch):
    """The SDK fails before it sends anything, so there is no engine."""
    import docker

    from isolate.host.engine import Engine

    (tmp_path / "config.json").write_text(json.dumps({"credsStore": "absent"}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with docker.APIClient(f"unix://{tmp_path}/none", version="1.41") as api:
        engine = Engine("a stand-in", "docker", True, api, {})
        with pytest.raises(BackendUnavailableError, match="Remedy: Install docker-credential-absent,"):
            export.pull(engine, Name("127.0.0.1:1", "app", ":1"))


def test_an_images_name_is_not_taken_for_the_reason():
    reason = "initializing source docker://a.test/denied/toomanyrequests:1: connection refused"
    assert "your network" in str(
        pull_failure(Name("a.test", "denied/toomanyrequests", ":1"), "skopeo", reason)
    )
