import json
import subprocess

import pytest

from isolate import PolicyError, UnsupportedError
from isolate.images import resolve
from isolate.images.streams import zstd
from tests.support import archives, images
from tests.support.archives import docker_files, file, oci_files

LAYERS = [archives.tar(file("hello", b"world"))]
OTHER = [archives.tar(file("hello", b"there"))]
FORMATS = pytest.mark.parametrize("files", [oci_files, docker_files])
COMPRESSIONS = [bytes, archives.gzipped, zstd.compress]


@FORMATS
@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_an_archive(pack, cleanup, files, compress):
    env = ["A=1", "B=x=y", "A=2", "BARE"]
    path = pack(files(LAYERS, env=env))
    path.write_bytes(compress(path.read_bytes()))
    image = resolve(str(path), cleanup)
    assert (image.root / "hello").read_text() == "world"
    assert image.digest == archives.digest(archives.config(LAYERS, env=env))
    assert image.env == {"A": "2", "B": "x=y"}
    assert image.cached


def in_two_frames(data):
    return zstd.compress(data[:100]) + zstd.compress(data[100:])


@pytest.mark.parametrize("compress", [*COMPRESSIONS, in_two_frames])
def test_layer_compression(pack, cleanup, compress):
    assert (
        resolve(pack(oci_files(LAYERS, compress=compress)), cleanup).root / "hello"
    ).read_text() == "world"


def test_a_layout_directory_is_read_again_when_it_changes(tmp_path, cleanup):
    for layers, text in (LAYERS, "world"), (OTHER, "there"):
        for name, data in oci_files(layers).items():
            (tmp_path / "layout" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "new").write_bytes(data)
            (tmp_path / "new").replace(tmp_path / "layout" / name)
        assert (resolve(tmp_path / "layout", cleanup).root / "hello").read_text() == text


def test_a_layer_that_docker_saved_as_a_link(tmp_path, cleanup):
    files = docker_files([*LAYERS, *OTHER, *LAYERS])
    del files["2/layer.tar"]
    entries = [file(*item) for item in files.items()]
    (tmp_path / "a.tar").write_bytes(
        archives.tar(archives.symlink("2/layer.tar", "../0/layer.tar"), *entries)
    )
    assert (resolve(tmp_path / "a.tar", cleanup).root / "hello").read_text() == "world"


def multi_platform(*architectures):
    files = {}
    entries = [
        archives.add_manifest(files, LAYERS if name == archives.ARCHITECTURE else OTHER, architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in architectures
    ]
    return archives.layout(files, archives.add_blob(files, "index.v1+json", archives.index(*entries)))


def test_this_machines_image_is_chosen_from_an_index(pack, cleanup):
    image = resolve(pack(multi_platform("s390x", archives.ARCHITECTURE)), cleanup)
    assert (image.root / "hello").read_text() == "world"


@pytest.mark.parametrize(
    "files",
    [oci_files(LAYERS, architecture="s390x"), docker_files(LAYERS, os="windows"), multi_platform("s390x")],
)
def test_a_wrong_platform(pack, cleanup, refused, files):
    with refused(UnsupportedError, f"built for (linux/s390x|windows).*linux/{archives.ARCHITECTURE}"):
        resolve(pack(files), cleanup)


def test_two_images_in_one_archive(pack, cleanup, refused):
    files = {}
    both = archives.layout(files, *(archives.add_manifest(files, layers) for layers in (LAYERS, OTHER)))
    with refused(PolicyError, "holds 2 images"):
        resolve(pack(both), cleanup)


@FORMATS
@pytest.mark.parametrize("already_cached", [False, True])
def test_every_blob_is_verified(pack, cleanup, refused, files, already_cached):
    good = files(LAYERS)
    if already_cached:
        resolve(pack(good), cleanup)
    for name in good.keys() - {"index.json", "manifest.json", "oci-layout"}:
        with refused(PolicyError, "digest mismatch"):
            resolve(pack(good | {name: good[name] + b" "}), cleanup)
        with refused(PolicyError, "is missing"):
            resolve(pack({key: data for key, data in good.items() if key != name}), cleanup)


def test_a_layer_must_be_the_one_that_the_config_names(pack, cleanup, refused):
    with refused(PolicyError, "digest mismatch: a layer's content"):
        resolve(pack(oci_files(OTHER, rootfs={"diff_ids": [archives.digest(LAYERS[0])]})), cleanup)


@pytest.mark.parametrize("compress", COMPRESSIONS)
def test_a_truncated_archive(pack, cleanup, refused, compress):
    path = pack(oci_files(LAYERS))
    whole = compress(path.read_bytes())
    end = len(whole.rstrip(b"\0"))
    for size in *range(0, end, 128), end - 1:
        path.write_bytes(whole[:size])
        with refused(PolicyError, f"{path.name}: the archive is truncated"):
            resolve(path, cleanup)


def naming(config):
    return {"manifest.json": json.dumps([{"Config": config, "Layers": []}]).encode()}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"bin/sh": b""}, "neither an OCI archive"),
        ({"index.json": b"{"}, "not valid JSON"),
        ({"index.json": b"[" * 100_000}, "not valid JSON"),
        ({"index.json": b"[]"}, "'manifests' is missing"),
        ({"index.json": archives.index()}, "lists no image"),
        ({"index.json": archives.index({"digest": "sha256:../../x"})}, "not a SHA-256 digest"),
        (naming("config.json"), "not named after a digest"),
        (oci_files(LAYERS, rootfs={"diff_ids": []}), "1 layers, but its config has 0"),
        (oci_files(LAYERS, env=["A=\0"]), "invalid entry"),
        (oci_files(LAYERS, env=[1]), "'Env' is missing or malformed"),
        (oci_files([b"not a tar" * 100]), "not a tar archive"),
    ],
)
def test_malformed_metadata(pack, cleanup, refused, files, cause):
    with refused(PolicyError, cause):
        resolve(pack(files), cleanup)


def test_real_images(cleanup):
    busybox, node, python = (resolve(images.archive(name), cleanup) for name in images.PACKAGES)
    assert subprocess.check_output([busybox.root / "bin/busybox", "echo", "hi"]) == b"hi\n"
    assert resolve(images.archive("busybox", "docker"), cleanup) == busybox
    assert node.env["NODE_ENV"] == "production"
    assert (node.root / "usr/bin/node").is_file()
    assert not list(node.root.glob("usr/bin/python*"))
    assert (python.root / "usr/bin/python3").is_symlink()
