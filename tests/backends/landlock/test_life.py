"""Starting, refusing, limits and the end, where there is no namespace to do it."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from isolate import (
    BackendUnavailableError,
    Limits,
    Mount,
    Network,
    PolicyError,
    Sandbox,
    SandboxClosedError,
    UnsupportedError,
    WeakerIsolationWarning,
)
from isolate.shared import landlock
from tests import host
from tests.host import contents, plant, succeeding, token
from tests.waiting import eventually, seconds

pytestmark = pytest.mark.usefixtures("available")

# Links to the host, closed directories, a FIFO, and a tree deeper than any path can name.
MESS = """
import os
os.symlink(canary, "link"); os.symlink(canary + "/file", "file"); os.mkfifo("fifo")
os.makedirs("shut/inner"); os.symlink(canary, "shut/link"); os.chmod("shut/inner", 0); os.chmod("shut", 0)
for _ in range(100):
    os.mkdir("d" * 100); os.chdir("d" * 100)
os.chmod(os.environ["HOME"], 0)
"""
# Four chains that keep changing their pid and session. They end by themselves, should all else fail.
HOPPERS = """
import os, time
end = time.time() + duration
os.fork(), os.fork()
while time.time() < end:
    if os.fork(): os._exit(0)
    os.setsid()
    time.sleep(0.005)
"""


@pytest.mark.parametrize("abi", [1, 3, 5, 6, 9])
def test_every_abi_starts_and_says_what_it_leaves_open(make, abi, public, ordinary_user):
    if abi > landlock.abi():
        pytest.skip("this kernel's Landlock is older")
    sb = make(mounts=[Mount(public, mode="rw")])
    everyday = ["mkdir a b; echo x > a/f; : > a/f; mv a/f b", "sleep 9 & kill $!", "id -un | grep sandbox"]
    assert succeeding(sb, [*everyday, "cat /etc/hostname /etc/fstab"]) == everyday
    description = sb.describe()
    assert (description.landlock["abi"], description.landlock["grants"][str(public)]) == (abi, "write")
    assert ("signal" in description.not_covered["reused_pids"]) == (abi < 6)
    assert ("mounted_sockets" in description.not_covered) == (abi < 9)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda top: {"mounts": [Mount(top, "/data")]}, "mounts: .* cannot appear at /data.* own path"),
        (lambda top: {"mounts": [Mount(top, mode="copy")]}, "mounts: a copy .* target /workspace"),
        (lambda top: {"mounts": [Mount(top, exclude=["a"])]}, "mounts: .*/a would be open"),
        (lambda top: {"mounts": [Mount(top, mode="rw", readonly=["a"])]}, "mounts: .*/a would be open"),
        (lambda top: {"mounts": [Mount(top, "/workspace", "copy", readonly=["a"])]}, "mounts: .* writable"),
        (lambda top: {"mounts": [Mount(top / "a"), Mount(top, mode="rw")]}, "mounts: .*(writable|granted)"),
        (lambda top: {"mounts": [Mount(top.parent)]}, "mounts: .* private directories"),
        (lambda top: {"workdir": "/srv"}, "workdir: /srv is not in a mount"),
        (lambda top: {"allow_root": True}, "allow_root: "),
        (lambda top: {"syscalls": "debug"}, "syscalls: "),
        (lambda top: {"devices": ["/dev/null"]}, "devices: "),
        (lambda top: {"network": Network(["api.test"])}, "network: "),
        (lambda top: {"image": top}, "image: "),
    ],
)
def test_what_takes_a_namespace_is_refused(public, settings, words):
    with pytest.raises(UnsupportedError, match=f"^{words}"):
        Sandbox("landlock", **settings(plant(public, {"a/file": ""})))


def test_a_difference_is_explained_when_code_meets_it(sb):
    assert "$TMPDIR" in str(sb.shell(f"touch /tmp/{token()}"))
    assert "not even loopback" in str(sb.run("import socket; socket.socket()"))
    with pytest.raises(UnsupportedError, match=r"^forward: .* no loopback"):
        sb.forward(8000)
    assert "inotify" in str(sb.run("import os; os.listxattr('.')"))
    assert sb.run("import tempfile; tempfile.mkdtemp()").value.startswith(os.path.dirname(sb.workdir))


def test_a_mount_comes_before_what_the_supervisor_would_hand_over(make):
    sb = make(mounts=[Mount("/etc/group")])
    assert sb.files.read_text("/etc/group") == Path("/etc/group").read_text()
    assert sb.files.read_text("/etc/passwd").startswith("sandbox:")


def test_a_source_swapped_for_a_link_is_refused(public):
    plant(public, {"source/file": "", "private/canary": token()})
    sandbox = Sandbox("landlock", mounts=[Mount(public / "source")])
    (public / "source").rename(public / "moved")
    (public / "source").symlink_to(public / "private")
    with pytest.raises(PolicyError, match="link"), sandbox:
        pass
    assert not os.path.exists(os.path.dirname(sandbox.workdir))


@pytest.mark.parametrize("ending", ["close", "killed owner", "killed fork server", "killed supervisor"])
def test_the_end_leaves_nothing_and_touches_nothing_else(public, ending):
    canary = plant(public / "canary", {"file": "text"})
    before = canary.stat()
    script = f"""
        sb = Sandbox(backend)
        sb.run({MESS!r}, variables={{"canary": {str(canary)!r}}}).check()
        sb.run({HOPPERS!r}, variables={{"duration": {seconds(30)}}}, fresh=True).check()
        sb.shell("trap '' TERM HUP; setsid sleep 300 &").check()
        print(os.path.dirname(sb.workdir), sb.describe().host_pids[0])
        input()
        sb.close()
        print("closed")
        input()
    """
    with subprocess.Popen(["sleep", "300"]) as bystander, host.caller("landlock", script) as owner:
        try:
            top, agent = owner.stdout.readline().split()
            (supervisor,) = host.status(agent)["PPid"]
            (deputy,) = host.status(supervisor)["PPid"]
            (server,) = host.status(deputy)["PPid"]
            processes = {int(deputy), *host.descendants(int(deputy))}
            if ending == "close":
                owner.stdin.write("\n"), owner.stdin.flush()
                assert (owner.stdout.readline(), os.path.exists(top)) == ("closed\n", False)
            else:
                victims = {
                    "killed owner": owner.pid,
                    "killed fork server": server,
                    "killed supervisor": supervisor,
                }
                os.kill(int(victims[ending]), 9)
            # The deputy is the last to go, and only when it has no descendant.
            assert eventually(lambda: not any(map(host.is_running, processes)), within=10)
            assert not os.path.exists(top)
            assert host.status(bystander.pid)["State"][0] == "S"
        finally:
            bystander.kill()
    assert (contents(canary), canary.stat().st_ctime_ns) == ({"file": "text"}, before.st_ctime_ns)


def test_the_watchdog_counts_and_kills_only_the_sandboxs_own(make):
    hold = "import sys; held = b'x' * (150 << 20); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as bystander:
        bystander.stdout.readline()
        sb = make(limits=Limits(memory="64MiB", cpus=0.5))
        assert sb.run("import time; time.sleep(0.3)").ok
        assert sb.run("held = b'x' * (100 << 20); time.sleep(20)").reason == "memory"
        assert host.status(bystander.pid)["State"][0] == "S"


@pytest.mark.parametrize(
    "script",
    [
        "for place in . ~ $TMPDIR /dev/shm; do head -c 600K /dev/zero > $place/file; done",
        "mkdir -m 300 shut; for n in 1 2 3; do head -c 1M /dev/zero > shut/$n; done",
        "exec 3> a 4> b 5> c; rm a b c; for n in 3 4 5; do head -c 1M /dev/zero >&$n; done",
        "seq 5000 | xargs touch",
    ],
    ids=["spread", "unreadable", "deleted", "empty"],
)
@pytest.mark.parametrize("abi", [landlock.abi()])
def test_passing_the_disk_limit_destroys_the_sandbox(make, script):
    with pytest.warns(WeakerIsolationWarning, match=r"limits\.disk"):
        sb = make(limits=Limits(disk="2MiB"))
    result = sb.shell(f"{script}; sleep 60", timeout=seconds(20))
    assert (result.state_lost, sb.alive) == (True, False)
    assert "passed limits.disk (2 MiB)" in str(result)
    with pytest.raises(SandboxClosedError, match=r"limits\.disk"):
        sb.run("1")


def test_no_file_grows_past_the_disk_limit(make):
    sb = make(limits=Limits(disk="2MiB"))
    assert sb.run("open('sparse', 'w').truncate(2 << 20)").ok
    assert "larger than limits.disk" in str(sb.run("open('sparse', 'w').truncate(3 << 20)"))


def test_processes_are_limited(make):
    sb = make(limits=Limits(processes=8))
    assert sb.shell("for n in $(seq 6); do sleep 0.5 & done; wait").ok
    code = "import subprocess, time\nfor _ in range(40): subprocess.Popen(['sleep', '60'])\ntime.sleep(60)"
    result = sb.run(code, timeout=seconds(20))
    assert "limits.processes, which is 8" in str(result)
    assert sb.alive == (result.reason == "exception"), "a cgroup refuses the fork, and the watchdog destroys"


def test_defaults_give_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with Sandbox("landlock") as sb:
            assert sb.run("6 * 7").value == 42


def test_a_temporary_directory_that_cannot_be_used_is_named(monkeypatch, public):
    monkeypatch.setattr("tempfile.tempdir", str(public))
    public.chmod(0o555)
    with pytest.raises(BackendUnavailableError, match=f"(?s)Permission denied: {public}.*TMPDIR"):
        Sandbox("landlock").run("1")


def test_the_cpu_quota_that_libraries_look_for_can_be_read(sb):
    files = [Path("/sys/fs/cgroup", name) for name in ("cpu.max", "cpu/cpu.cfs_quota_us")]
    if not (files := [path for path in files if path.exists()]):
        pytest.skip("this host shows no quota")
    assert sb.exec(["cat", *files]).check().stdout == "".join(path.read_text() for path in files)
