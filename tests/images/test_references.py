import os
import subprocess
import sys

import pytest

from isolate import PolicyError
from isolate.images import resolve
from isolate.images.reference import parse
from isolate.images.registries import qualified
from isolate.images.skopeo import command

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("python", "docker.io/library/python:latest"),
        ("team/app:1.0", "docker.io/team/app:1.0"),
        ("localhost/app", "localhost/app:latest"),
        ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
        (f"example.com:5000/app:1@{DIGEST}", f"example.com:5000/app@{DIGEST}"),
    ],
)
def test_names(text, whole):
    assert str(qualified(parse(text))) == whole


@pytest.mark.parametrize(
    "text", ["", "Upper", "--help", "a b", "a:", "a\n", "a@sha256:1", "docker://a", "/\0", 5]
)
def test_malformed_references(text):
    with pytest.raises(PolicyError, match=r"valid|expected a name"):
        parse(text)


@pytest.mark.parametrize(
    ("host", "verify"),
    [
        ("localhost:5000", "false"),
        ("127.0.0.1:5000", "false"),
        ("[::1]", "false"),
        ("[::1]:5000", "false"),
        ("localhost.example.com", "true"),
        ("127.0.0.1.example.com", "true"),
        ("192.0.2.1:5000", "true"),
    ],
)
def test_plain_http_is_only_for_loopback(host, verify):
    assert f"--src-tls-verify={verify}" in command("skopeo", parse(f"{host}/app"), "/work/folder")


def test_a_root_directory_is_used_in_place(tmp_path, cleanup, cache):
    for name in "ab":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("a")
    image = resolve(tmp_path / "a", cleanup)
    assert (image.root, image.env, image.cached) == (tmp_path / "a", {}, False)
    assert resolve(f"{tmp_path}/link", cleanup) == image
    assert resolve(tmp_path / "b", cleanup).digest != image.digest
    assert not cache.exists()


def test_a_directory_never_stands_in_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("node")
    with pytest.raises(PolicyError, match=r"'\./node' or 'node:latest'"):
        parse("node")
    assert parse("./node").path == str(tmp_path / "node")
    assert parse("node:latest").repository == "node"


@pytest.mark.parametrize(
    ("path", "cause"), [("absent.tar", "No such file"), ("/", "every file"), (os.devnull, "not a file")]
)
def test_unusable_paths(path, cause):
    with pytest.raises(PolicyError, match=cause):
        parse(path)


def test_importing_needs_nothing_heavy_or_particular_to_unix():
    script = """if True:
        import sys, isolate
        sys.modules.update(dict.fromkeys(["fcntl", "docker", "tarfile", "isolate.images.fetch"]))
        for name in [name for name in sys.modules if name.startswith("isolate.images") and sys.modules[name]]:
            del sys.modules[name]
        import isolate.images, isolate.host.engine
    """
    subprocess.run([sys.executable, "-c", script], check=True)
