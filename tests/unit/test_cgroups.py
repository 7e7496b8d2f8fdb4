"""Real cgroups, of whichever version the host gives. The kernel lab runs this file on cgroup v2."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from isolate.errors import BackendUnavailableError, PolicyError
from isolate.linux.cgroups import CgroupParent, delegation, hierarchies
from tests import census

MiB = 2**20

# Stands in for the fork server: for each message, a child joins a group as a sandbox does and runs code.
LAUNCHER = """
import ctypes, os, signal, socket, sys, time
channel = socket.socket(fileno=0)
unshare = ctypes.CDLL(None).unshare
while True:
    code, fds, _, _ = socket.recv_fds(channel, 65536, 8)
    if not code:
        break
    if os.fork() == 0:
        unshare(0x10000000)  # CLONE_NEWUSER, where the host allows it
        for fd in fds[1:]:
            os.write(fd, b"0")
        os.dup2(fds[0], 1)
        exec(code)
        sys.stdout.flush()
        os._exit(0)
    for fd in fds:
        os.close(fd)
    channel.send(b"%d" % os.waitstatus_to_exitcode(os.wait()[1]))
"""


class Launcher:
    def __init__(self):
        self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.channel.settimeout(120)
        with theirs:
            self.process = subprocess.Popen([sys.executable, "-IS", "-c", LAUNCHER], stdin=theirs)
        self.pid = self.process.pid

    def start(self, group, code):
        """Start the code in the group, and return its first line of output."""
        reader, writer = os.pipe()
        fds = [writer, *group.open_entrances()]
        socket.send_fds(self.channel, [code.encode()], fds)
        for fd in fds:
            os.close(fd)
        with open(reader) as output:
            return output.readline().strip()

    def wait(self):
        return int(self.channel.recv(16))

    def close(self):
        self.channel.close()
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def launcher():
    with closing(Launcher()) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def parent(launcher):
    parent = CgroupParent.find(launcher.pid)
    if parent is None:
        pytest.skip("this user can have no cgroup here")
    return parent


@pytest.fixture
def create(parent):
    """Make groups that hold every limit asked for, and check that none is left afterwards."""
    groups = []

    def create(**limits):
        group = parent.create(str(len(groups)), **{"memory": None, "processes": None, "cpus": None, **limits})
        if group:
            groups.append(group)
        if group is None or group.holds != set(limits):
            pytest.skip(f"this host has no controller for one of {sorted(limits)}")
        return group

    yield create
    for group in groups:
        group.remove()
    assert leftovers(parent) == []


@pytest.fixture
def v2_directory(parent, create):
    """An empty v2 group that offers its children controllers but has enabled none."""
    group = create(processes=100)
    if group.mechanism != "cgroup v2" or "launcher" in os.listdir(parent.paths[0]):
        pytest.skip("the tests do not run inside a delegated cgroup v2 subtree")
    return Path(group.paths[0])


def leftovers(parent):
    return [left for path in parent.paths for left in Path(path).glob(f"{parent.prefix}*")]


def find_from(group_directory, environment=()):
    """Run `find` in a process that sits in a given v2 group."""
    code = (
        "import os, sys; from isolate.linux.cgroups import CgroupParent\n"
        "with open(sys.argv[1] + '/cgroup.procs', 'w') as procs: procs.write('0')\n"
        "parent = CgroupParent.find(os.getpid()); print(parent and parent.paths[0])"
    )
    env = {key: value for key, value in os.environ.items() if key != "ISOLATE_CGROUP"} | dict(environment)
    return subprocess.run(
        [sys.executable, "-c", code, group_directory], env=env, capture_output=True, text=True
    )


def test_the_host_gives_what_it_is_known_to_have():
    """Where the kind of host is known, the skips in this file must not hide a fault."""
    expected = os.environ.get("ISOLATE_TEST_CGROUP")
    if expected is None:
        pytest.skip("ISOLATE_TEST_CGROUP does not say what to expect")
    before = hierarchies.membership(os.getpid())
    with closing(Launcher()) as launcher:
        parent = CgroupParent.find(launcher.pid)
        assert hierarchies.membership(os.getpid()) == before
        if expected == "none":
            assert parent is None
            return
        group = parent.create("known", memory=64 * MiB, processes=8, cpus=1)
        group.remove()
        moved = hierarchies.membership(launcher.pid) != before
    assert group.mechanism == ("cgroup v1" if expected == "v1" else "cgroup v2")
    assert group.holds >= {"memory", "processes"}
    assert "cpus" in group.holds or expected == "systemd"
    assert moved == (expected == "systemd")


def test_a_child_joins_every_directory(launcher, parent, create):
    group = create(memory=64 * MiB, processes=8)
    pid = launcher.start(group, "print(os.getpid(), flush=True); time.sleep(100)")
    for path in map(Path, group.paths):
        assert str(path.parent) in parent.paths
        assert path.name == f"{parent.prefix}0"
        assert (path / "cgroup.procs").read_text().split() == [pid]
    group.remove()
    assert launcher.wait() == -signal.SIGKILL


def test_entrances_are_not_inherited_and_nothing_else_stays_open(create):
    before = census.open_files().keys()
    group = create(memory=64 * MiB, processes=8)
    group.oom_kills()
    for fd in group.open_entrances():
        assert not os.get_inheritable(fd)
        os.close(fd)
    assert census.open_files().keys() == before


def test_memory_past_the_limit_is_killed_and_counted(launcher, create):
    group = create(memory=48 * MiB)
    launcher.start(group, "b'x' * (16 << 20)")
    assert (launcher.wait(), group.oom_kills()) == (0, 0)
    launcher.start(group, "b'x' * (96 << 20)")
    assert launcher.wait() == -signal.SIGKILL
    group.remove()
    assert group.oom_kills() == 1


def test_swap_is_limited_too(create):
    directory = Path(create(memory=48 * MiB).paths[0])
    expected = {"memory.swap.max": 0, "memory.memsw.limit_in_bytes": 48 * MiB, "memory.swappiness": 0}
    name = next(name for name in expected if (directory / name).exists())
    assert int((directory / name).read_text()) == expected[name]


def test_forks_stop_at_the_limit(launcher, create):
    code = """
made = 0
try:
    while made < 20:
        if os.fork() == 0:
            time.sleep(100)
            os._exit(0)
        made += 1
except BlockingIOError:
    pass
print(made)
"""
    assert launcher.start(create(processes=5), code) == "4"
    assert launcher.wait() == 0


def test_cpu_time_is_rationed(launcher, create):
    code = """
start, used = time.monotonic(), time.process_time()
while time.process_time() - used < 0.2:
    pass
print(time.monotonic() - start)
"""
    assert float(launcher.start(create(cpus=0.1), code)) > 1.5
    assert launcher.wait() == 0


@pytest.mark.parametrize("limits", [{"memory": 2**70}, {"processes": 10**9}, {"cpus": 1e12}, {"cpus": 0.001}])
def test_extreme_limits_are_accepted(create, limits):
    assert all(map(os.path.isdir, create(**limits).paths))


def test_remove_kills_detached_processes_in_nested_groups(launcher, create):
    group = create(processes=16)
    code = "if os.fork() == 0:\n os.setsid(); print(os.getpid(), flush=True); time.sleep(100)"
    pid = launcher.start(group, code)
    assert launcher.wait() == 0
    nested = Path(group.paths[-1], "nested")
    nested.mkdir()
    (nested / "cgroup.procs").write_text(pid)
    group.remove()
    assert not any(map(os.path.exists, group.paths))
    group.remove()


def test_no_limits_make_no_group(parent):
    assert parent.create("none", memory=None, processes=None, cpus=None) is None
    assert leftovers(parent) == []


def test_a_refused_limit_leaves_nothing(parent, create):
    create(processes=1, cpus=1).remove()
    with pytest.raises(BackendUnavailableError, match=r"pids\.max"):
        parent.create("bad", memory=64 * MiB, processes=-1, cpus=None)
    with pytest.raises(PolicyError, match=r"limits\.cpus"):
        parent.create("bad", memory=64 * MiB, processes=1, cpus=0.0001)
    assert leftovers(parent) == []


def test_a_taken_name_is_refused_and_its_group_is_kept(parent, create):
    group = create(processes=8)
    with pytest.raises(BackendUnavailableError, match="File exists"):
        parent.create("0", memory=None, processes=8, cpus=None)
    assert all(map(os.path.isdir, group.paths))


def test_a_name_cannot_leave_the_parent(parent):
    with pytest.raises(ValueError, match="name"):
        parent.create("x/../../y", memory=None, processes=8, cpus=None)


def test_find_sweeps_only_old_groups_of_dead_servers(launcher, parent):
    if "launcher" in os.listdir(parent.paths[0]):
        pytest.skip("systemd removes a scope with all that is in it")
    dead = f"isolate-ffffff{os.urandom(6).hex()}-"  # No PID is this large.
    base = Path(parent.paths[0])
    stale, fresh = base / f"{dead}stale", base / f"{dead}fresh"
    alive, foreign = base / f"{parent.prefix}idle", base / f"isolate-other-{os.getpid()}"
    everything = [stale, fresh, alive, foreign]
    try:
        for path in everything:
            path.mkdir()
            if path != fresh:
                os.utime(path, (time.time() - 3600,) * 2)
        CgroupParent.find(launcher.pid)
        assert [path for path in everything if not path.exists()] == [stale]
    finally:
        for path in filter(Path.exists, everything):
            path.rmdir()


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_named_directory_must_be_a_cgroup(monkeypatch, tmp_path, launcher, name):
    monkeypatch.setenv("ISOLATE_CGROUP", str(tmp_path / name))
    with pytest.raises(BackendUnavailableError, match=r"(?s)not a cgroup v2.*unset ISOLATE_CGROUP"):
        CgroupParent.find(launcher.pid)


def test_a_named_directory_must_hold_no_process(v2_directory):
    named = {"ISOLATE_CGROUP": str(v2_directory)}
    assert "holds processes" in find_from(v2_directory, named).stderr
    assert (v2_directory / "cgroup.subtree_control").read_text().split() == []
    (v2_directory / "leaf").mkdir()
    assert find_from(v2_directory / "leaf", named).stdout.strip() == str(v2_directory)


def test_a_named_directory_must_have_controllers(monkeypatch, launcher, v2_directory):
    (v2_directory / "bare").mkdir()
    monkeypatch.setenv("ISOLATE_CGROUP", str(v2_directory / "bare"))
    with pytest.raises(BackendUnavailableError, match="controller"):
        CgroupParent.find(launcher.pid)


def test_holds_names_only_the_controllers_on_offer(monkeypatch, launcher, v2_directory):
    (v2_directory / "cgroup.subtree_control").write_text("+pids")
    (v2_directory / "partial").mkdir()
    monkeypatch.setenv("ISOLATE_CGROUP", str(v2_directory / "partial"))
    parent = CgroupParent.find(launcher.pid)
    assert parent.create("a", memory=64 * MiB, processes=None, cpus=1) is None
    assert parent.create("b", memory=64 * MiB, processes=8, cpus=1).holds == {"processes"}


def test_a_named_directory_must_be_within_reach(v2_directory):
    if os.geteuid() == 0:
        pytest.skip("root may move a process anywhere")
    (v2_directory / "cgroup.subtree_control").write_text("+pids")
    for name in ("here", "there"):
        (v2_directory / name).mkdir()
    named = {"ISOLATE_CGROUP": str(v2_directory / "there")}
    assert find_from(v2_directory / "here", named).returncode == 0
    (v2_directory / "cgroup.procs").chmod(0o444)
    assert "cannot move processes" in find_from(v2_directory / "here", named).stderr


def test_the_callers_unit_is_used_only_if_it_was_delegated_to_us(v2_directory):
    leaf = v2_directory / "leaf"
    leaf.mkdir()
    assert find_from(leaf).stdout.strip() == "None"
    assert (v2_directory / "cgroup.subtree_control").read_text().split() == []
    os.setxattr(v2_directory, "user.delegate", b"1")
    assert find_from(leaf).stdout.strip() == str(v2_directory)
    (leaf / "pids.max").write_text("50")
    assert find_from(leaf).stdout.strip() == "None"
    (leaf / "pids.max").write_text("max")
    (v2_directory / "init.scope").mkdir()
    assert find_from(leaf).stdout.strip() == "None"


@pytest.mark.parametrize(
    ("name", "unset", "limit"),
    [
        ("io.max", "", "8:0 rbps=1"),
        ("cpuset.cpus", "\n", "0-1"),
        ("memory.swap.max", "max", "0"),
        ("cpu.max", "max 100", "1 100"),
    ],
)
def test_any_limit_on_the_callers_own_group_is_seen(tmp_path, name, unset, limit):
    for text in unset, limit:
        (tmp_path / name).write_text(text)
        assert delegation._has_limits(str(tmp_path)) == (text == limit)


MOUNTINFO = r"""
20 1 8:1 / / rw - ext4 /dev/sda1 rw
30 20 0:30 /docker/abc /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
31 20 0:31 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
32 31 0:31 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
33 20 0:32 /../.. /sys/fs/cgroup/pids rw - cgroup cgroup rw,pids
34 20 0:33 / /mnt/with\040space rw - cgroup2 none rw,nsdelegate
"""


@pytest.mark.parametrize(
    ("line", "controller", "expected"),
    [
        ("3:cpu,cpuacct:/docker/abc", "cpu", "/sys/fs/cgroup/cpu,cpuacct"),
        ("3:cpu,cpuacct:/docker/abcdef", "cpu", None),
        ("4:memory:/docker/abc/a:b", "memory", "/sys/fs/cgroup/memory/a:b"),
        ("5:pids:/", "pids", None),
        ("0::/a/b", hierarchies.UNIFIED, "/mnt/with space/a/b"),
        ("0::/../outside", hierarchies.UNIFIED, None),
    ],
)
def test_a_group_is_located_relative_to_the_root_of_its_mount(line, controller, expected):
    group = hierarchies.parse_membership(f"{line}\n")[controller]
    assert hierarchies.directory_of(hierarchies.parse_mounts(MOUNTINFO), controller, group) == expected
