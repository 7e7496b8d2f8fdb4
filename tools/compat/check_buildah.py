"""Each Dockerfile of tests/builder/cases.py gives the files, owners, modes and config that buildah gives."""

import json
import os
import tarfile

import pytest

import isolate
from isolate.images import oci_archive, tag
from tests.builder import cases, trees
from tests.support import built, images

from . import buildah as peer

# buildah's runtime makes these for a RUN, and they stay in its layer.
MOUNT_POINTS = ("/dev", "/proc", "/sys")


@pytest.fixture(scope="module")
def buildah():
    with peer.with_images(base="busybox") as run:
        cases.write_context(run.home / "context")
        (run.home / "token").write_text(cases.SECRET)
        yield run


@pytest.fixture(scope="module", autouse=True)
def cache(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, built.cache(tmp_path_factory.mktemp("cache"), patch):
        tag(images.archive("busybox"), "base")
        yield


@pytest.fixture(scope="module")
def theirs(buildah):
    """By buildah, once for all backends."""
    known = {}

    def built_by_buildah(name):
        if name not in known:
            arguments = [f"--build-arg={key}={value}" for key, value in cases.ARGS.items()]
            image = peer.build(buildah, "context", "--secret=id=token,src=token", *arguments)
            buildah("push", "--quiet", image, "docker-archive:theirs.tar")
            known[name] = read_docker_archive(buildah.home / "theirs.tar")
            os.unlink(buildah.home / "theirs.tar")
        return known[name]

    return built_by_buildah


def read_docker_archive(path):
    with tarfile.open(path) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        files = {}
        for layer in manifest["Layers"]:
            trees.apply_layer(files, archive.extractfile(layer))
        return files, json.load(archive.extractfile(manifest["Config"]))


def settings(config):
    """Without what is unset, and what Docker's format keeps of the container that a step ran in."""
    found = {name: value for name, value in config["config"].items() if value}
    found = {name: value for name, value in found.items() if name not in ("Hostname", "Image", "ArgsEscaped")}
    return {**found, "Env": sorted(found.get("Env", ())), "author": config.get("author") or None}


@pytest.mark.parametrize("name", cases.CASES)
def test_the_image_is_buildahs(backend, buildah, theirs, tmp_path, name):
    context = buildah.home / "context"
    (context / "Dockerfile").write_text(cases.CASES[name])
    image = isolate.build(context, backend=backend, args=cases.ARGS, secrets={"token": cases.SECRET})
    oci_archive.export(image, tmp_path / "ours.tar")
    files, config = trees.read_archive(tmp_path / "ours.tar")
    their_files, their_config = theirs(name)
    only_theirs = {
        path: found for path, found in their_files.items() - files.items() if path not in MOUNT_POINTS
    }
    assert dict(files.items() - their_files.items()) == only_theirs
    assert settings(config) == settings(their_config)
