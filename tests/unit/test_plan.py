import os
import sys

import pytest

from isolate import Limits, Mount, Policy, PolicyError
from isolate.plan.layout import Bind, Entry, Layout, Mask, Scratch, ancestors, is_within
from isolate.plan.patterns import matches
from isolate.plan.plan import Plan
from tests.host import plant


def plan(*mounts, **fields):
    return Plan.of("id", Policy(mounts=mounts, **fields))


def view(planned, top):
    """What each mount at or beneath `top` lets the guest do."""

    def access(mount):
        if isinstance(mount, Bind):
            return "rw" if mount.writable else "ro"
        return "hidden" if isinstance(mount, Mask) else "scratch"

    return {mount.path: access(mount) for mount in planned.layout.mounts if is_within(mount.path, top)}


@pytest.fixture
def project(tmp_path):
    return plant(tmp_path / "project", dict.fromkeys([".env", "a/.env", "a/b/c/file", "a/[x]", "z"], ""))


def test_a_layout_is_complete_and_has_parents_first():
    layout = Layout.of([Bind("/a/b/c", "/x", is_directory=False), Mask("/a"), Scratch("/a"), Entry("/a-b/c")])
    assert [(entry.path, entry.kind, entry.owner) for entry in layout.entries] == [
        ("/a", "directory", "sandbox"),
        ("/a-b", "directory", "root"),
        ("/a-b/c", "directory", "root"),
        ("/a/b", "directory", "sandbox"),
        ("/a/b/c", "file", "root"),
    ]
    assert [layout.mount_at(path) for path in ("/a/b", "/a-b")] == [Scratch("/a"), None]
    assert list(ancestors("/a/b/c")) == ["/a/b", "/a"]


def test_the_default_plan_grants_nothing(monkeypatch):
    monkeypatch.setenv("CANARY", "1")
    planned = plan()
    writable = {path for path, access in view(planned, "/").items() if access in ("rw", "scratch")}
    assert writable == {"/.isolate/packages", "/workspace", "/home/sandbox", "/tmp", "/var/tmp", "/dev/shm"}
    assert {path for path, grant in planned.landlock_grants().items() if grant == "write"} == writable
    sources = {mount.source for mount in planned.layout.mounts if isinstance(mount, Bind)}
    assert not sources & {"/", "/etc", os.path.expanduser("~"), os.getcwd()}
    assert "CANARY" not in planned.environment


def test_files_leave_a_quarter_of_the_memory_to_processes():
    limits = [Limits(memory=memory, disk="300MB") for memory in (None, "200MB")]
    assert [plan(limits=each, storage="memory").storage_size for each in limits] == [300_000_000, 150_000_000]


@pytest.mark.parametrize(
    ("limits", "on_disk", "size"),
    [
        (Limits(), False, 2**30),
        (Limits(memory="512MiB"), False, 384 * 2**20),
        (Limits(memory="400MB", disk="300MB"), False, 300_000_000),
        (Limits(memory="400MB", disk="301MB"), True, 301_000_000),
        (Limits(disk="10GiB"), True, 10 * 2**30),
        (Limits(memory=None, disk="900TiB"), True, 900 * 2**40),
    ],
)
def test_files_go_on_disk_when_the_callers_limit_does_not_fit_in_memory(limits, on_disk, size):
    chosen = plan(limits=limits)
    assert (chosen.on_disk, chosen.storage_size) == (on_disk, size)


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        (".env", {".env"}),
        ("*", {".env", "a", "z", "link"}),
        ("**/.env", {".env", "a/.env"}),
        ("a/**/f?le", {"a/b/c/file"}),
        ("a/[x]", {"a/[x]"}),
        ("z/x", set()),
    ],
)
def test_patterns(project, pattern, found):
    (project / "link").symlink_to(".")
    assert matches(project, pattern) == found


@pytest.mark.skipif(os.geteuid() == 0, reason="root can search any directory")
@pytest.mark.parametrize("pattern", ["a/.env", "**/.env"])
def test_a_directory_that_an_earlier_sandbox_closed_cannot_hide_a_match(project, pattern):
    (project / "a").chmod(0)
    try:
        with pytest.raises(PolicyError, match="cannot be searched"):
            plan(Mount(project, "/p", "rw", exclude=[pattern]))
    finally:
        (project / "a").chmod(0o700)


def test_the_way_to_a_protected_path_is_pinned(project):
    planned = plan(Mount(project, "/p", "rw", exclude=[".env", "absent"], readonly=["a/b/c", "a/b/c/file"]))
    assert view(planned, "/p") == {
        "/p": "rw",
        "/p/.env": "hidden",
        "/p/a": "rw",
        "/p/a/b": "rw",
        "/p/a/b/c": "ro",
    }


def test_an_inner_mount_of_the_same_files_keeps_the_outer_ones_guards_and_none_of_its_access(project):
    outer = Mount(project, "/p", "rw", exclude=["a/.env"], readonly=["a/b/c"])
    expected = {"/p/a": "ro", "/p/a/.env": "hidden"}
    assert view(plan(outer, Mount(project / "a", "/p/a")), "/p/a") == expected
    expected |= {"/p/a": "rw", "/p/a/b": "rw", "/p/a/b/c": "ro"}
    assert view(plan(outer, Mount(project / "a", "/p/a", "rw")), "/p/a") == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *((lambda p, t=t: plan(Mount(p, t)), "sandbox's own") for t in ("/", "/proc/1", "/dev", "/.isolate")),
        (lambda p: plan(workdir="/sys/x"), "workdir: .*sandbox's own"),
        (lambda p: plan(Mount(p, "/usr")), "would cover /usr"),
        (lambda p: plan(Mount(p, os.path.realpath(sys.prefix))), "would cover"),
        (lambda p: plan(Mount(p, "/etc/passwd/x")), "/etc/passwd is a file"),
        (lambda p: plan(Mount(p, "/p"), Mount(p, "/p/absent")), "absent has to be a directory"),
        (lambda p: plan(Mount(p, "/p"), Mount(p / "z", "/p/a")), "a has to be a file"),
        (lambda p: plan(Mount(p, "/p"), workdir="/p/absent"), "workdir: .*not a directory"),
        (lambda p: plan(Mount(p, "/p", "copy"), workdir="/p/z"), "workdir: .*not a directory"),
        (lambda p: plan(Mount(p, "/p", exclude=["**"])), "would hide all"),
        (lambda p: plan(Mount(p, "/p", "rw", readonly=["absent"])), "readonly: .*does not exist"),
        (lambda p: plan(Mount(p, "/p", "rw", readonly=["link/b"])), "readonly: .*through a link"),
        *(
            (lambda p, s=s: plan(Mount(s, "/p")), "control the host")
            for s in ("/", "/run", "/proc/sys", "/dev")
        ),
    ],
)
def test_what_cannot_be_built_safely_is_refused_before_anything_starts(project, make, message):
    (project / "link").symlink_to("a")
    with pytest.raises(PolicyError, match=message):
        make(project)


def test_the_runtime_directory_is_granted_only_as_a_copy(project, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(project / "a"))
    with pytest.raises(PolicyError, match="control the host"):
        plan(Mount(project, "/p"))
    assert view(plan(Mount(project, "/p", exclude=["a"])), "/p") == {"/p": "ro", "/p/a": "hidden"}
    assert view(plan(Mount(project, "/p", "copy")), "/p") == {"/p": "scratch"}
