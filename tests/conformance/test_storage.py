"""Files on disk, and the limits on their I/O."""

import contextlib
import os
import shutil
import signal
import warnings

import pytest

from isolate import (
    BackendUnavailableError,
    Limits,
    Mount,
    UnsupportedError,
    WeakerIsolationWarning,
    backends,
)
from isolate.host.paths import cache_directory
from tests.host import caller, plant, token
from tests.support import built
from tests.waiting import eventually, seconds

pytestmark = pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning")

MIB = 2**20


@pytest.fixture
def on_disk(make, backend):
    if not getattr(backends.resolve(backend), "keeps_files_on_disk", False):
        pytest.skip("the backend keeps files in memory alone")
    return lambda **arguments: make(storage="disk", **arguments)


def remains(sandbox_id, own_root=""):
    """On the host's disk: by name, or behind a loop device."""
    found = [path for path in (cache_directory() / "disks" / sandbox_id, own_root) if os.path.lexists(path)]
    for name in os.listdir("/sys/block"):
        with contextlib.suppress(OSError), open(f"/sys/block/{name}/loop/backing_file") as file:
            found += [name] * (sandbox_id in file.read())
    return found


def test_a_limit_that_does_not_fit_in_memory_gets_a_disk_that_takes_no_memory(on_disk, make):
    sb = make(limits=Limits(memory="80MiB", disk="128MiB"))
    assert sb.describe().storage == "disk"
    sb.shell("head -c 88M /dev/zero > large").check()
    code = "import os, time; held = b'x' * (16 << 20); time.sleep(0.3); os.path.getsize('large')"
    assert sb.run(code).value == 88 * MIB


@pytest.mark.parametrize("kind", ["named", "deleted", "shut away"])
def test_the_quota_holds_as_a_total(on_disk, kind):
    sb = on_disk(limits=Limits(disk="8MiB"))
    sb.shell("head -c 5M /dev/zero > fits && rm fits").check()
    code = f"""
import os, tempfile, time
held = []
for directory in [".", os.path.expanduser("~"), tempfile.gettempdir()] * 2:
    folder = tempfile.mkdtemp(dir=directory)
    held.append(open(folder + "/file", "wb", buffering=0))
    if {kind!r} == "deleted":
        os.unlink(folder + "/file")
    if {kind!r} == "shut away":
        os.chmod(folder, 0)
    for _ in range(3):
        held[-1].write(b"x" * 2**20)
time.sleep({seconds(20)})
"""
    mechanism = sb.describe().limits["disk"]["mechanism"]
    result = sb.run(code, fresh=True)
    assert not result.ok
    assert "limits.disk" in result.hint
    assert sb.alive == (mechanism != "watchdog")


def test_describe_and_a_warning_say_what_holds_the_quota(on_disk):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        description = on_disk(limits=Limits(disk="24MiB")).describe()
    warned = any(w.category is WeakerIsolationWarning and "limits.disk" in str(w.message) for w in caught)
    limit = description.limits["disk"]
    assert limit["mechanism"] in ("watchdog", "loop device", "gVisor", "drive")
    assert warned == ("disk" in description.not_covered) == (limit["mechanism"] == "watchdog")
    assert warned or 23 * MIB < limit["ceiling"] <= 24 * MIB


def test_copies_changes_snapshots_and_forks_work(on_disk, tmp_path):
    mounts = [Mount(plant(tmp_path / "tree", {"kept": "1", "edited": "2"}), "/workspace/tree", "copy")]
    sb = on_disk(mounts=mounts)
    sb.shell("echo 3 > tree/edited; echo 4 > new").check()
    changes = sb.changes()
    assert [list(map(os.path.basename, paths)) for paths in (changes.added, changes.changed)] == [
        ["new"],
        ["edited"],
    ]
    sb.snapshot(tmp_path / "saved")
    assert on_disk(mounts=mounts, restore=tmp_path / "saved").shell("cat tree/* new").stdout == "3\n14\n"
    with sb.fork(memory=False) as twin:
        assert (twin.shell("cat new; echo 5 > new").stdout, twin.describe().storage) == ("4\n", "disk")
    assert sb.files.read_text("new") == "4\n"


def test_a_running_copy_has_a_disk_of_its_own(on_disk):
    sb = on_disk(limits=Limits(memory="256MiB", disk="16MiB"))
    sb.run("file = open('open', 'w+'); file.write('before'); file.flush()").check()
    try:
        twin = sb.fork(memory=True)
    except UnsupportedError:
        pytest.skip("the backend cannot copy running processes")
    with twin:
        twin.run("import os; file.write(' twin'); file.flush(); os.fsync(file)").check()
        assert [each.files.read_text("open") for each in (sb, twin)] == ["before", "before twin"]
        assert not twin.shell("head -c 20M /dev/zero > large").ok


_MESS = """
mkdir -p /opt/a/b /opt/c && cp /bin/sh /opt/a/b/sh && ln -s {canary} /opt/a/link && mkfifo /opt/c/fifo
chown -hR 4321:4322 /opt/a && chown 77 /opt/c && chmod 6755 /opt/a/b/sh && chmod 0 /opt/a/b /opt/a /opt/c
"""


def test_files_of_many_owners_are_out_of_reach_and_go_with_a_close(on_disk, tmp_path):
    canary = plant(tmp_path, {"file": "text"})
    sb = on_disk(allow_root=True)
    sb.shell(_MESS.format(canary=canary), user="root").check()
    for directory in cache_directory(), cache_directory() / "disks":
        assert (directory.stat().st_uid, directory.stat().st_mode & 0o077) == (os.geteuid(), 0)
    sb.close()
    assert remains(sb.id) == []
    assert (canary / "file").read_text() == "text"


def test_an_image_as_built_has_its_writable_root_on_the_disk(on_disk, tmp_path, monkeypatch):
    with built.cache(tmp_path / "cache", monkeypatch):
        limits = Limits(disk="8MiB")
        with on_disk(image=built.archive(tmp_path), as_built=True, limits=limits) as sb:
            sb.shell("cp -a /opt /copy && rm -r /opt && chmod 0 /copy").check()
            script = "for n in 1 2 3; do dd if=/dev/zero of=/$n bs=1M count=4 || exit; done; sleep 600"
            assert "limits.disk" in sb.shell(script, timeout=seconds(20)).hint
        assert remains(sb.id) == []


def test_other_owners_files_count_towards_the_quota(on_disk):
    sb = on_disk(allow_root=True, limits=Limits(disk="8MiB"))
    sb.shell("install -d -o 4321 -m 700 /opt/private", user="root").check()
    script = (
        f"cd /opt/private; for n in 1 2 3 4; do head -c 4M /dev/zero > $n || exit; done; sleep {seconds(20)}"
    )
    assert "limits.disk" in sb.shell(script, user=4321).hint


def test_nothing_stays_on_the_disk_when_the_caller_is_killed(on_disk, backend):
    script = """
        sb = Sandbox(backend, storage="disk")
        sb.shell("mkdir shut && head -c 1M /dev/zero > shut/file && chmod 0 shut").check()
        print(sb.id, sb._core.plan.own_root)
        input()
    """
    with caller(backend, script) as child:
        names = child.stdout.readline().split()
        assert names
        child.send_signal(signal.SIGKILL)
    assert eventually(lambda: not remains(*names)), remains(*names)


@pytest.mark.unless_different("paths")
def test_a_start_sweeps_what_a_power_cut_left_and_spares_what_is_in_use(on_disk, backend):
    living, dead = on_disk(), token()
    living.files.write_text("file", "text")
    plant(cache_directory() / "disks" / dead, {"shut/file": "text"}).joinpath("shut").chmod(0)
    with caller(backend, "Sandbox(backend, storage='disk').__enter__().close()") as child:
        assert child.wait(seconds(100)) == 0
    assert remains(dead) == []
    assert living.files.read_text("file") == "text"


def test_a_limit_that_the_hosts_disk_has_no_room_for_is_refused(on_disk, make):
    limits = Limits(disk=4 * sum(shutil.disk_usage(path).total for path in (cache_directory(), "/var/tmp")))
    with pytest.raises(BackendUnavailableError, match=r"(?s)too full for limits.disk.*Free some space"):
        on_disk(limits=limits)
    with pytest.warns(UserWarning, match="too full for limits.disk"):
        assert make(limits=limits).shell("echo text > file").ok


@pytest.mark.parametrize("name", ["disk_bandwidth", "disk_iops"])
def test_an_io_limit_needs_files_on_disk(make, name):
    with pytest.raises(UnsupportedError, match=f"limits.{name}: .*storage='disk'"):
        make(limits=Limits(**{name: 10**6}))


_WRITES = """
import os, time
fd, began = os.open("file", os.O_WRONLY | os.O_CREAT), time.monotonic()
for _ in range(count):
    os.write(fd, b"x" * size)
    os.fsync(fd)
time.monotonic() - began
"""


@pytest.mark.parametrize(
    ("name", "rate", "count", "size"), [("disk_bandwidth", 2 * MIB, 4, MIB // 2), ("disk_iops", 50, 50, 4096)]
)
def test_an_io_limit_is_held_or_refused(on_disk, name, rate, count, size):
    """Each is a second's worth."""
    try:
        sb = on_disk(limits=Limits(**{name: rate}))
    except UnsupportedError as error:
        assert str(error).startswith(f"limits.{name}: ")  # noqa: PT017
        pytest.skip("nothing can hold it here")
    assert sb.describe().limits[name]["mechanism"] in ("cgroup v1", "cgroup v2", "rate limiter")
    assert sb.run(_WRITES, variables={"count": count, "size": size}).check().value > 0.7
