"""What only some kinds of disk have: a watchdog that can die, an image whose host can fill up."""

import errno
import os
import signal
import subprocess
import sys
import tempfile

import pytest

from isolate import Limits, Policy, PolicyError, Sandbox, SandboxClosedError, UnsupportedError
from isolate.backends import Process
from isolate.backends.support.disk import image, watchdog_client
from isolate.host.paths import cache_directory
from isolate.linux import disk_usage, loop
from tests import census
from tests.backends import skip_if_unavailable
from tests.host import plant
from tests.waiting import eventually, seconds

pytestmark = pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning")


@pytest.fixture
def in_directory(monkeypatch):
    """As an ordinary user always has it, and root in most containers."""
    monkeypatch.setattr(loop, "CONTROL", "/dev/absent")

    def make(**arguments):
        with skip_if_unavailable("process"):
            return Sandbox("process", storage="disk", **arguments).__enter__()

    return make


def test_a_sandbox_ends_with_its_watchdog_and_is_removed_all_the_same(in_directory):
    parent = watchdog_client.watchdogs().process.pid
    others = set(census.children(parent))
    with in_directory(allow_root=True) as sb:
        sb.shell("mkdir -p /opt/a/b && chown -R 4321:4321 /opt/a && chmod 0 /opt/a", user="root").check()
        assert eventually(lambda: set(census.children(parent)) - others)
        (watchdog,) = set(census.children(parent)) - others
        assert (cache_directory() / "disks" / sb.id).is_dir()
        os.kill(watchdog, signal.SIGKILL)
        assert eventually(lambda: not sb.alive)
        with pytest.raises(SandboxClosedError, match="watchdog of its files has died"):
            sb.run("1")
    assert not (cache_directory() / "disks" / sb.id).exists()


def test_no_single_file_in_a_directory_passes_the_limit(in_directory):
    with in_directory(limits=Limits(disk="4MiB")) as sb:
        assert "limits.disk" in sb.run("open('large', 'wb', buffering=0).truncate(8 << 20)").hint
        assert "limits.disk" in sb.shell("head -c 8M /dev/zero > large; s=$?; rm large; exit $s").hint
        assert sb.alive


_RESERVE = """
import ctypes, errno, os, struct
libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_long(1 << 20)
fd = os.open("file", os.O_RDWR | os.O_CREAT)
def outcome(result):
    return errno.errorcode[ctypes.get_errno()] if result else "done"
span = struct.pack("hhqq24x", 0, 0, 0, size.value)
found = [outcome(libc.fallocate(fd, mode, ctypes.c_long(0), size)) for mode in (0, 1, 16)]
found += [outcome(libc.ioctl(fd, 0x40305800 + number, span)) for number in (40, 42, 57)]
found.append(os.fstat(fd).st_blocks)
os.posix_fallocate(fd, 0, size.value)
[*found, os.fstat(fd).st_size, outcome(libc.fallocate(fd, 3, ctypes.c_long(0), size))]
"""


def test_room_in_a_directory_cannot_be_taken_faster_than_by_writing(in_directory):
    with in_directory(limits=Limits(disk="8MiB")) as sb:
        assert sb.run(_RESERVE).check().value == [*["ENOTSUP"] * 6, 0, 1 << 20, "done"]
        rules = sb.describe().seccomp["profile"]["syscalls"]
    assert errno.EOPNOTSUPP in [rule.get("errnoRet") for rule in rules if "fallocate" in rule["names"]]


_ON_A_SMALL_DISK = f"""
import os, subprocess, sys, warnings
from isolate import *
from isolate.linux import loop
warnings.simplefilter("ignore")
file, point, kind = sys.argv[1:]
subprocess.run(["mount", "-o", "loop", file, point], check=True)
os.environ["ISOLATE_CACHE"] = point + "/cache"
if kind == "directory":
    loop.CONTROL = "/dev/absent"
arguments = dict(storage="disk", limits=Limits(disk="8MiB"))
with Sandbox("process", **arguments) as sb:
    subprocess.run(f"cat /dev/zero > {{point}}/filler; sync -f {{point}}", shell=True, capture_output=True)
    try:
        print(sb.shell("head -c 6M /dev/zero > file && sleep {seconds(20)}").hint)
    except SandboxClosedError as error:
        print(error)
try:
    Sandbox("process", **arguments).run("1")
except BackendUnavailableError as error:
    print(error)
print(os.listdir(point + "/cache/disks"))
"""


@pytest.mark.skipif(
    os.geteuid() or not os.path.exists(loop.CONTROL), reason="a small disk takes a loop device"
)
@pytest.mark.parametrize("kind", ["image", "directory"])
def test_a_host_disk_that_fills_up_is_named_as_the_cause(tmp_path, kind):
    """The mount is in a namespace of its own, with which it and its device go."""
    (tmp_path / "point").mkdir()
    subprocess.run([image.mke2fs(), "-q", "-t", "ext4", "-m0", tmp_path / "file", "32M"], check=True)
    argv = [
        "unshare",
        "-m",
        sys.executable,
        "-c",
        _ON_A_SMALL_DISK,
        tmp_path / "file",
        tmp_path / "point",
        kind,
    ]
    during, at_start, *_, left = subprocess.check_output(argv, text=True).splitlines()
    assert "host's disk" in during
    assert "Free some space" in during
    assert "The host's disk is too full for limits.disk (8 MiB)" in at_start
    assert left == "[]"


def test_removal_does_not_climb_out_of_a_tree_that_is_rearranged(tmp_path, monkeypatch):
    """The mock only picks the moment at which a directory moves up."""
    top = plant(tmp_path / "top", {"a/b/file": ""})
    plant(tmp_path, {"a/canary": ""})
    step = disk_usage._step

    def moving_step(here, name):
        if name == ".." and (top / "a/b").exists():
            (top / "a/b").rename(top / "b")
        return step(here, name)

    monkeypatch.setattr(disk_usage, "_step", moving_step)
    with pytest.raises(OSError, match="was moved"):
        disk_usage.remove_tree(str(top))
    assert (tmp_path / "a/canary").exists()


class InMemoryAlone:
    name = "plain"

    def launch(self, plan, cleanup):
        return Process().launch(plan, cleanup)


@pytest.mark.parametrize("cause", ["cannot keep files on disk", "is itself in memory"])
def test_without_a_disk_a_request_is_refused_and_a_choice_is_given_up_aloud(cause, monkeypatch):
    backend = Process() if "memory" in cause else InMemoryAlone()
    limits = Limits(memory="256MiB", disk="1GiB")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as cache, skip_if_unavailable("process"):
        monkeypatch.setenv("ISOLATE_CACHE", cache)
        with pytest.raises(UnsupportedError, match=f"storage: .*{cause}"):
            Sandbox(backend, storage="disk").run("1")
        with (
            pytest.warns(UserWarning, match=f"{cause}. So files get 192 MiB"),
            Sandbox(backend, limits=limits) as sb,
        ):
            description = sb.describe()
    assert (description.storage, description.limits["disk"]["ceiling"]) == ("memory", 192 * 2**20)


def test_the_settings_are_read_from_a_file_and_checked(tmp_path):
    (tmp_path / "policy.toml").write_text(
        'storage = "disk"\n[limits]\ndisk_bandwidth = "50MB/s"\ndisk_iops = 99'
    )
    policy = Policy.from_file(tmp_path / "policy.toml")
    assert (policy.storage, policy.limits.disk_bandwidth, policy.limits.disk_iops) == ("disk", 50_000_000, 99)
    for name, value in ("disk_bandwidth", 50), ("disk_iops", 0), ("disk_iops", 1.5):
        with pytest.raises(PolicyError, match=f"limits.{name}: "):
            Limits(**{name: value})
    with pytest.raises(PolicyError, match=r"storage: .*disk"):
        Policy(storage="ssd")
