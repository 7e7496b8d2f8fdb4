import contextlib
import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from isolate import BackendUnavailableError, PolicyError
from isolate.host.engine import connect, find
from isolate.images import export, pull, resolve
from isolate.images.reference import Name
from tests.support import archives, engines, images
from tests.support.programs import require
from tests.waiting import eventually

from .test_cache import saying


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Switch discovery on, with this empty directory as PATH: no skopeo, and no Podman of the machine's."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("ISOLATE_ENGINE")
    return tmp_path / "bin"


@pytest.fixture
def named(engine, monkeypatch):
    monkeypatch.setenv("ISOLATE_ENGINE", engine.url)
    return engine


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_an_image_in_the_engine(named, cleanup):
    image_id = named.load(images.archive("busybox", "docker"), "localhost/busybox:1")
    image = resolve("localhost/busybox:1", cleanup)
    assert image.digest == image_id
    assert (image.root / "bin/sh").is_symlink()


def test_the_engine_runs_the_test_images(engine):
    image_id = engine.load(images.archive("busybox", "docker"), "localhost/busybox:1")
    with engine.client() as api:
        settings = api.create_host_config(network_mode="none")
        container = api.create_container(image_id, ["sh", "-c", "exit 42"], host_config=settings)
        api.start(container)
        assert api.wait(container)["StatusCode"] == 42
        api.remove_container(container)


def test_pull_follows_a_rebuilt_image(named, pack, cleanup):
    old = named.load(pack(saying("one")), "localhost/app:1")
    assert resolve(old[7:19], cleanup).digest == resolve("localhost/app:1", cleanup).digest == old
    new = named.load(pack(saying("two")), "localhost/app:1")
    assert resolve("localhost/app:1", cleanup).digest == old
    assert pull("localhost/app:1", cleanup).digest == new


def test_an_unknown_id(named, cleanup, refused):
    with refused(PolicyError, "has no such image"):
        resolve("sha256:" + "0" * 64, cleanup)


@pytest.mark.parametrize("kind", engines.KINDS)
def test_without_skopeo_the_engine_pulls(kind, registry, pack, tmp_path, monkeypatch, cleanup, refused):
    monkeypatch.setenv("ISOLATE_ENGINE", cleanup.enter_context(engines.running(kind)).url)
    reference = f"{registry.host}/by-{kind}:1"
    for text in b"one", b"two":
        layer = archives.tar(archives.file("pulled", text))
        registry.push(pack(archives.oci_files([layer])), f"by-{kind}:1")
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tmp_path))
            assert (pull(reference, cleanup).root / "pulled").read_bytes() == text
            with refused(PolicyError, "no such image"):
                resolve(f"{registry.host}/absent", cleanup)


@engines.sdk_may_fail_to_connect
@pytest.mark.parametrize("kind", engines.KINDS)
def test_an_engine_that_stops_in_the_middle(kind, pack, monkeypatch, cleanup, refused):
    with engines.running(kind) as engine:
        monkeypatch.setenv("ISOLATE_ENGINE", engine.url)
        engine.load(pack(saying("one")), "localhost/app:1")
        save = export.save
        monkeypatch.setattr(export, "save", lambda *args: (engine.stop(), save(*args)))
        with refused(BackendUnavailableError, "failed to export"):
            resolve("localhost/app:1", cleanup)
        with refused(BackendUnavailableError, f"(?s){engine.url} failed to answer.*Start it"):
            resolve("localhost/app:1", cleanup)


@pytest.mark.parametrize("variable", ["ISOLATE_ENGINE", "DOCKER_HOST", "CONTAINER_HOST"])
def test_a_variable_names_the_engine(engine, programs, monkeypatch, cleanup, variable):
    monkeypatch.setenv(variable, engine.url)
    found = connect(cleanup)
    assert (found.url, found.kind, found.rootless) == (engine.url, engine.kind, True)


def test_a_docker_context(engine, programs, tmp_path, monkeypatch, cleanup):
    meta = tmp_path / ".docker/contexts/meta" / hashlib.sha256(b"mine").hexdigest()
    meta.mkdir(parents=True)
    context = {"Name": "mine", "Metadata": {}, "Endpoints": {"docker": {"Host": engine.url}}}
    (meta / "meta.json").write_text(json.dumps(context))
    (tmp_path / ".docker/config.json").write_text('{"currentContext": "mine"}')
    assert connect(cleanup).url == engine.url
    monkeypatch.setenv("DOCKER_CONTEXT", "absent")
    with pytest.raises(BackendUnavailableError, match="'absent' does not exist"):
        connect(cleanup)


def test_the_usual_sockets(engine, programs, tmp_path, monkeypatch, cleanup):
    monkeypatch.setenv("XDG_RUNTIME_DIR", engine.home.env["XDG_RUNTIME_DIR"])
    assert connect(cleanup).url == engine.url
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/stopped")
    with pytest.raises(BackendUnavailableError, match="stopped failed to answer"):
        connect(cleanup)
    monkeypatch.setenv("ISOLATE_ENGINE", "none")
    assert find(cleanup) is None


def test_a_rootless_engine_is_preferred(engine, programs, tmp_path, monkeypatch, cleanup):
    import docker

    # Tests run no rootful engine, so the first to answer is made to say that it is one.
    answers = iter([{}, {"Rootless": True}])
    monkeypatch.setattr(docker.APIClient, "info", lambda _: next(answers))
    (tmp_path / ".docker/run").mkdir(parents=True)
    for name in "docker.sock", ".docker/run/docker.sock":
        (tmp_path / name).symlink_to(engine.socket)
    assert connect(cleanup).url == f"unix://{tmp_path}/.docker/run/docker.sock"


def test_no_engine(programs, tmp_path, monkeypatch, cleanup):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("docker.sock")
    assert find(cleanup) is None
    with pytest.raises(BackendUnavailableError, match="Install Podman"):
        connect(cleanup)


def test_no_sdk(monkeypatch, cleanup):
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(BackendUnavailableError, match=r"isolate-sandbox\[container\]"):
        connect(cleanup)


@pytest.fixture
def podman(programs):
    """Put a `podman` on PATH that is rootless and has storage of its own."""
    with engines.home() as home:
        settings = [f"{name}={value}" for name, value in home.env.items()]
        argv = shlex.join(home.command("env", "-i", *settings, require("podman")))
        # Under root, the service runs as another account than the one that made the socket's directory.
        hand_over = f'chown {home.user.pw_uid} "$(dirname "${{4#unix://}}")"'
        script(programs / "podman", f'export PATH={home.env["PATH"]}\n{hand_over}\nexec {argv} "$@"')
        yield


def services(url):
    """The processes that serve `url`. Podman's own pause process, which outlives them, is not one."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if url.encode() in path.read_bytes():
                found.append(path.parent.name)
    return found


def test_a_private_podman_service_ends_with_its_cleanup(podman):
    with contextlib.ExitStack() as cleanup:
        engine = connect(cleanup)
        assert (engine.kind, engine.rootless) == ("podman", True)
        assert services(engine.url)
    assert eventually(lambda: not services(engine.url))
    assert not Path(engine.url.removeprefix("unix://")).parent.exists()


def test_a_private_podman_service_dies_with_its_owner(podman):
    code = """if True:
        import contextlib, sys
        from isolate.host.engine import discovery
        discovery.SYSTEM_SOCKETS = ()
        cleanup = contextlib.ExitStack()
        print(discovery.connect(cleanup).url, flush=True)
        sys.stdin.read()
    """
    argv = [sys.executable, "-c", code]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        url = owner.stdout.readline().strip()
        assert url
        assert services(url)
        owner.kill()
    assert eventually(lambda: not services(url))
    assert not os.path.exists(url.removeprefix("unix://"))


def test_a_podman_that_cannot_start(programs, cleanup):
    script(programs / "podman", "echo no subordinate ids >&2; exit 1")
    with pytest.raises(BackendUnavailableError, match="did not start: no subordinate ids"):
        find(cleanup)


@pytest.mark.parametrize("event", [{"errorDetail": {"message": "no room"}}, {"error": "no room"}])
def test_a_pull_that_fails_midway_is_not_taken_for_done(event):
    api = mock.Mock(**{"pull.return_value": [{"status": "Downloading"}, event]})
    engine = mock.Mock(kind="docker", api=api, trying_to=lambda action: contextlib.nullcontext())
    with pytest.raises(BackendUnavailableError, match="no room"):
        export.pull(engine, Name("", "app", ":1"))
