"""Dangerous grants. Nothing here starts a sandbox, and every socket and credential is the test's own."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from isolate import Mount, Policy, PolicyError
from isolate.plan import sensitive_paths
from isolate.plan.layout import Mask
from isolate.plan.plan import Plan
from isolate.policy.flags import _mount
from isolate.shared import landlock
from tests.host import CHECKOUT, plant


@pytest.fixture
def top(monkeypatch):
    """Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        top = Path(name)
        plant(top / "homes/ann", {".ssh/key": "", ".config/gh/hosts": "", ".netrc": "", "project/a": ""})
        monkeypatch.setenv("HOME", str(top / "homes/ann"))
        monkeypatch.setenv("ISOLATE_CACHE", str(top / "state/cache"))
        plant(top / "state", {"cache/images/blob": "", "beside/a": ""})
        yield top


def plan(source, mode="ro", **options):
    return Plan.of("id", Policy(mounts=[Mount(source, "/m", mode, **options)]))


def spellings(path, top):
    (top / "link").unlink(missing_ok=True)
    (top / "link").symlink_to(path)
    return [path, f"{path}/.", f"/{path}/", f"{top}/../..{path}", top / "link", os.path.relpath(path)]


def listener(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind(str(path))
    return path


@pytest.mark.parametrize("mode", ["ro", "rw", "copy"])
@pytest.mark.parametrize("place", ["/", "/proc", "/proc/self", "/sys", "/sys/fs", "/dev", "/dev/shm", "/run"])
def test_the_systems_own_places_are_refused(top, place, mode):
    for spelled in spellings(place, top):
        with pytest.raises(PolicyError, match="control the host"):
            plan(spelled, mode, allow_credentials=True)


def test_no_exclusion_makes_the_root_acceptable():
    with pytest.raises(PolicyError, match="would show /,"):
        plan("/", exclude=["proc", "sys", "dev", "run", "home", "root"], allow_credentials=True)


def test_a_second_mount_of_a_place_is_known_for_what_it_is(top):
    code = """
import sys
from isolate import *
for source in sys.argv[1:]:
    try:
        Sandbox(mounts=[Mount(source, "/m")])
    except PolicyError as error:
        print(str(error).split(", ")[1].split(".")[0])
"""
    for name in ("host/proc", "keys"):
        (top / name).mkdir(parents=True)
    script = 'mount -t proc proc "$0/host/proc" && mount --bind ~/.ssh "$0/keys" && exec "$@"'
    sources = [top / "host", top / "host/proc/sys", top / "keys"]
    argv = ["unshare", "-rmpf", "sh", "-c", script, top, sys.executable, "-c", code, *sources]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=CHECKOUT)
    reasons = ["through which code can control the host"] * 2 + ["which holds credentials"]
    assert done.stdout.splitlines() == reasons, done.stderr


@pytest.mark.parametrize("named_by", ["DOCKER_HOST", "CONTAINER_HOST", "ISOLATE_ENGINE", "its usual place"])
def test_an_engines_socket_is_refused_with_the_directories_above_it(top, monkeypatch, named_by):
    path = listener(top / "engine/run/api.sock")
    if named_by.isupper():
        monkeypatch.setenv(named_by, f"unix://{path}")
    else:
        monkeypatch.setattr(sensitive_paths, "_SYSTEM_SOCKETS", [str(path)])
    for source in (path, *spellings(path.parent, top)[:-2], top / "link", top / "engine"):
        with pytest.raises(PolicyError, match="control the host"):
            plan(source)
    assert plan(top / "engine", exclude=["run"]).grants[0].hidden == ("run",)
    assert plan(top / "engine", "copy").grants


@pytest.mark.parametrize("mode", ["ro", "rw", "copy"])
def test_our_own_state_is_refused(top, mode):
    for source in (*spellings(top / "state/cache", top), top / "state/cache/images", top / "state"):
        with pytest.raises(PolicyError, match="where isolate keeps"):
            plan(source, mode, allow_credentials=True)
    assert plan(top / "state", mode, exclude=["cache"]).grants
    assert plan(top / "state/beside", mode).grants


def test_state_that_does_not_exist_yet_cannot_be_planted(top, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(top / "state/beside/later/cache"))
    with pytest.raises(PolicyError, match="has to exist"):
        plan(top / "state/beside", "rw", exclude=["later/cache"])


@pytest.mark.parametrize("mode", ["ro", "rw", "copy"])
@pytest.mark.parametrize("name", ["", "..", ".ssh", ".ssh/key", ".config", ".netrc"])
def test_a_home_or_its_credentials_need_the_opt_in(top, name, mode):
    place = os.path.normpath(top / "homes/ann" / name)
    for source in (*spellings(place, top), f"~/{name}"):
        with pytest.raises(PolicyError, match="allow_credentials=True"):
            plan(source, mode)
        assert plan(source, mode, allow_credentials=True).grants


def test_the_rest_of_a_home_needs_none(top):
    assert plan("~/project", "rw").grants
    assert plan("~/.config", exclude=["gh"]).grants
    with pytest.raises(PolicyError, match="whole home"):
        plan("~", exclude=[".ssh", ".config", ".netrc"])


def test_credentials_that_are_linked_from_elsewhere_are_found(top):
    plant(top / "dotfiles", {"aws/credentials": ""})
    (top / "homes/ann/.aws").symlink_to(top / "dotfiles/aws")
    with pytest.raises(PolicyError, match=r"exclude=\['aws'\]"):
        plan(top / "dotfiles")


def test_the_opt_in_has_a_key_and_a_flag(top):
    wanted = Mount("~/.ssh", "/keys", allow_credentials=True)
    file = top / "policy.toml"
    file.write_text('[[mounts]]\nsource = "~/.ssh"\ntarget = "/keys"\nallow_credentials = true')
    assert Policy.from_file(file).mounts == (wanted,)
    assert _mount("~/.ssh:/keys:ro,allow-credentials") == _mount("~/.ssh:/keys:allow-credentials") == wanted
    assert _mount("~:copy,allow-credentials") == Mount("~", mode="copy", allow_credentials=True)
    assert not _mount("~/.ssh:/keys:ro").allow_credentials
    with pytest.raises(PolicyError, match="allow_credentials"):
        Mount("~", allow_credentials="false")


def test_sockets_are_masked_where_landlock_cannot_stop_them(top, monkeypatch):
    for name in ("a.sock", "deep/er/b", "hidden/c"):
        listener(top / "data" / name)
    (top / "data/link").symlink_to(listener(top / "outside/d").parent)
    os.mkfifo(top / "data/fifo")
    monkeypatch.setattr(landlock, "abi", lambda: 8)
    mounts = plan(top / "data", exclude=["hidden"]).layout.mounts
    masked = [mount.path for mount in mounts if isinstance(mount, Mask) and mount.granted]
    assert masked == ["/m/a.sock", "/m/deep/er/b", "/m/hidden"]
