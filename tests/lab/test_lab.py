"""The lab gives what the tests that run in it rely on."""

import io
import os
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from tools.lab.plan import LabError
from tools.lab.relay import Stream, relay

CHECKOUT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, str(CHECKOUT / "tools/lab/run")]

pytestmark = pytest.mark.timeout(900)  # The first boot on a machine installs QEMU and fetches a kernel.


def lab(*words):
    return subprocess.run([*RUN, "--timeout", "400", *words], capture_output=True, cwd=CHECKOUT)


@pytest.mark.lab
def test_arguments_output_and_exit_code_pass_unchanged():
    awkward = 'it\'s $HOME\n"a b" \\'
    code = """
import os, subprocess, sys
subprocess.Popen(["sleep", "1000"])
sys.stdout.buffer.write(bytes(range(256)) * 4096)
with open("/dev/stderr", "w") as stderr:
    print(sys.prefix, os.getuid(), sys.argv[1], os.environ["GIVEN"], sep="|", end="", file=stderr)
sys.exit(42)
"""
    assert lab("--", "true").returncode == 0  # Only the first run may speak of installing.
    done = lab("--env", f"GIVEN={awkward}", "--", "python", "-c", code, awkward)
    assert done.stderr.decode() == f"{sys.prefix}|0|{awkward}|{awkward}"
    assert done.stdout == bytes(range(256)) * 4096
    assert done.returncode == 42


@pytest.mark.lab_full
def test_an_ordinary_user_has_what_the_backends_need():
    script = """
test "$(id -u)" != 0
test "$(nproc)" = 2
grep -qw given=1 /proc/cmdline
test "$(ls /sys/class/net)" = lo
test "$(cat /sys/module/apparmor/parameters/enabled)" = Y
test "$(findmnt -no FSTYPE /sys/fs/cgroup)" = cgroup2
test "$(findmnt -no FSTYPE -T /tmp)" = ext4
for name in overlay squashfs fuse; do grep -qw $name /proc/filesystems; done
touch /tmp/x ~/x /dev/shm/x
unshare --map-auto --map-root-user chown 5 /tmp/x
test "$(stat -c %u /tmp/x)" -gt 100000
unshare --map-root-user --mount sh -ec 'mount -t tmpfs new /tmp; cd /tmp; pivot_root . .'
python -c '
import fcntl, os, socket
assert fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), 0xAE01) > 0  # KVM_CREATE_VM
os.openpty()
server = socket.create_server(("localhost", 0))
socket.create_connection(server.getsockname())
'
"""
    options = ["--user", "--cpus", "2", "--kernel-arg", "given=1", "--module", "fuse"]
    done = lab(*options, "--", "sh", "-exc", script)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.lab_full
def test_the_scratch_disk_takes_idmapped_mounts():
    code = """
import ctypes, os, struct, subprocess
argv = ["unshare", "--map-user=7", "--map-group=7", "sh", "-c", "echo; sleep 100"]
holder = subprocess.Popen(argv, stdout=subprocess.PIPE)
holder.stdout.readline()
open("/tmp/owned", "w").close()
os.chown("/tmp/owned", 7, 7)
syscall = ctypes.CDLL(None).syscall
tree = syscall(428, -100, b"/tmp", 1)  # open_tree(OPEN_TREE_CLONE)
idmap = struct.pack("4Q", 0x100000, 0, 0, os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY))
syscall(442, tree, b"", 0x1000, idmap, ctypes.c_size_t(len(idmap)))  # mount_setattr(AT_EMPTY_PATH)
print(os.stat("owned", dir_fd=tree).st_uid)
"""
    done = lab("--", "python", "-c", code)
    assert done.stdout == b"0\n", done.stderr.decode()


@pytest.mark.lab_full
def test_even_root_cannot_change_a_share_or_see_beside_it(tmp_path):
    shared = tmp_path / "a b,c"
    shared.mkdir()
    (shared / "canary").write_text("kept")
    (tmp_path / "beside").write_text("hidden")
    script = 'cd "$0"; cat canary ../beside; mount -o remount,rw "$0"; echo changed > canary'
    done = lab("--share", str(shared), "--", "sh", "-c", script, str(shared))
    assert done.stdout == b"kept"
    assert b"Read-only file system" in done.stderr
    assert (shared / "canary").read_text() == "kept"


@pytest.mark.lab_full
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "v2"),
        ("--user", "v2"),
        ("--user --no-cgroup", "none"),
        ("--systemd", "systemd"),
        ("--systemd --user", "systemd"),
    ],
    ids=["root", "user", "user without", "root under systemd", "user under systemd"],
)
def test_cgroups(options, expected):
    command = ["python", "-m", "pytest", "-q", "tests/unit/test_cgroups.py"]
    done = lab(*options.split(), "--env", f"ISOLATE_TEST_CGROUP={expected}", "--", *command)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    if options == "--user":
        assert b"skipped" not in done.stdout


@pytest.mark.lab_full
def test_qemu_dies_with_the_runner():
    with subprocess.Popen([*RUN, "--", "sh", "-c", "echo up; sleep 300"], stdout=subprocess.PIPE) as runner:
        try:
            assert runner.stdout.readline() == b"up\n"
            (child,) = Path(f"/proc/{runner.pid}/task/{runner.pid}/children").read_text().split()
            qemu = os.pidfd_open(int(child))
        finally:
            runner.kill()
    ended, _, _ = select.select([qemu], [], [], 10)
    os.close(qemu)
    assert ended


@pytest.mark.lab_full
def test_a_silent_machine_gets_interrupts_from_the_console_and_shows_nothing_of_it():
    script = "count() { awk '/ttyS0/ { print $2 }' /proc/interrupts; }; a=$(count); sleep 6; echo $a $(count)"
    done = lab("--console", "--", "sh", "-c", script)
    before, after = map(int, done.stdout.split())
    assert after >= before + 2
    assert b"^Q" not in done.stderr


def test_a_machine_that_stops_with_a_nudge_unread_shows_its_console():
    ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
    with ours[0], ours[1], ours[2], ThreadPoolExecutor() as threads:
        with theirs[0], theirs[1], theirs[2] as console:
            relayed = threads.submit(relay, SimpleNamespace(timeout=60, show_console=False), "<end>", *ours)
            console.settimeout(30)
            assert console.recv(1, socket.MSG_PEEK) == b"\x11"
            console.sendall(b"last words")
        with pytest.raises(LabError, match=r"(?s)stopped before.*last words"):
            relayed.result()


@pytest.mark.lab
def test_the_deadline_ends_the_run():
    done = lab("--timeout", "1", "--", "sleep", "300")
    assert done.returncode == 124
    assert b"--timeout" in done.stderr


@pytest.mark.lab_full
def test_a_failed_boot_shows_the_console():
    done = lab("--kernel-arg", "rdinit=/absent", "--", "true")
    assert done.returncode == 125
    assert b"Kernel panic" in done.stderr


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_a_stream_ends_at_its_marker_however_it_is_cut(size):
    data = b"a<en<<end>042late"
    sink = io.BytesIO()
    stream = Stream(b"<end>", sink)
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size])
    assert (sink.getvalue(), stream.exit_code) == (b"a<en<", 42)
