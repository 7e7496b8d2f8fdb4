import json
import secrets
import socket

from isolate import BackendUnavailableError, PolicyError, UnsupportedError
from isolate.images import pull, resolve
from tests.support import archives, images

from .test_archives import multi_platform


def unique():
    """The registry is shared, and keeps one copy of each blob."""
    return archives.oci_files([archives.tar(archives.file("token", secrets.token_bytes(8)))])


def manifest_digest(files):
    return json.loads(files["index.json"])["manifests"][0]["digest"]


def test_a_pulled_image_is_the_one_in_the_archive(registry, cleanup, capfd):
    reference = registry.push(images.archive("busybox"), "busybox:1")
    capfd.readouterr()
    assert resolve(reference, cleanup) == resolve(images.archive("busybox"), cleanup)
    assert capfd.readouterr() == ("", "")


def test_a_tag_stays_cached_until_it_is_pulled(registry, pack, cleanup):
    files = unique()
    reference = registry.push(pack(files), "moving:1")
    old = resolve(reference, cleanup)
    registry.push(pack(unique()), "moving:1")
    assert resolve(reference, cleanup) == old
    new = pull(reference, cleanup)
    assert resolve(reference, cleanup) == new != old
    assert resolve(f"{registry.host}/moving@{manifest_digest(files)}", cleanup) == old


def test_an_unknown_image(registry, cleanup, refused):
    with refused(PolicyError, "absent:latest: the registry has no such image"):
        resolve(f"{registry.host}/absent", cleanup)


def test_every_blob_from_a_registry_is_verified(registry, pack, cleanup, refused):
    files = unique()
    registry.push(pack(files), "tampered:1")
    reference = f"{registry.host}/tampered@{manifest_digest(files)}"
    for good in (data for name, data in files.items() if name.startswith("blobs/")):
        stored = registry.blob(archives.digest(good))
        # The changed JSON is still valid, and in gzip the byte is part of the time.
        stored.write_bytes(good.replace(b": ", b":\t", 1) if good[:1] == b"{" else good[:4] + b"x" + good[5:])
        with refused(PolicyError, "digest mismatch"):
            resolve(reference, cleanup)
        stored.write_bytes(good)
    assert (resolve(reference, cleanup).root / "token").exists()


def test_platforms(registry, pack, cleanup, refused):
    for files in multi_platform("s390x"), archives.oci_files([archives.tar()], architecture="s390x"):
        with refused(UnsupportedError, "architecture"):
            resolve(registry.push(pack(files), "foreign:1"), cleanup)
    reference = registry.push(pack(multi_platform("s390x", archives.ARCHITECTURE)), "both:1")
    assert (resolve(reference, cleanup).root / "hello").read_text() == "world"


def test_a_registry_that_is_down(cleanup, refused):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with refused(BackendUnavailableError, "connection refused"):
            resolve(f"127.0.0.1:{reserved.getsockname()[1]}/app", cleanup)


def test_no_tool_to_pull_with(registry, tmp_path, monkeypatch, cleanup, refused):
    monkeypatch.setenv("PATH", str(tmp_path))
    with refused(BackendUnavailableError, "Install skopeo"):
        resolve(f"{registry.host}/app", cleanup)
