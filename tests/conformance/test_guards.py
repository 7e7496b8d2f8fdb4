"""Each probe aims at a canary that the test made, and has a control in which it gets through."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import termios

import pytest

from isolate import Mount
from tests import host
from tests.host import contents, plant, succeeding, token
from tests.waiting import seconds


def unsandboxed(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options).stdout


def has_input(file, within=0):
    return bool(select.select([file], [], [], within)[0])


def test_host_files_are_out_of_reach(sb, make, tmp_path):
    secret = token()
    private = plant(tmp_path / "private", {"canary": secret})
    sb.files.exists(".")
    plant(private, {"later": secret})
    probes = [f"grep {secret} {private}/{name}" for name in ("canary", "later")]
    probes += [f"grep {secret} {way}{private}/canary" for way in ("/../..", "/proc/self/root")]
    probes += [f"cd {private} && echo x > new"]
    assert succeeding(sb, [*probes, f"grep {secret} /proc/[0-9]*/root{private}/canary"]) == []
    assert not sb.exec(["touch", "new"], cwd=private).ok
    with pytest.raises((FileNotFoundError, PermissionError)):
        sb.files.read_text(private / "canary")
    assert contents(private) == {"canary": secret, "later": secret}

    beside = plant(tmp_path / "beside", {"canary": secret})
    (private / "link").symlink_to(beside)
    granted = make(mounts=[Mount(private, mode="rw")])
    assert (
        succeeding(granted, [*probes, f"cat {private}/link/canary", f"cat {private}/../beside/*"]) == probes
    )
    assert (private / "new").exists()


def test_the_callers_variables_descriptors_and_terminal_stay_outside(backend, tmp_path):
    """The caller is a new program, so that it has all three before it starts any helper."""
    secret = token()
    probe = f"""
import contextlib, glob, os
found = set()
for path in glob.glob(os.environ.get("WHERE", "/proc/self/environ")):
    with contextlib.suppress(OSError):
        if {secret!r}.encode() in open(path, "rb").read() or "CANARY" in os.environ:
            found.add("variable")
for fd in range(1024):
    with contextlib.suppress(OSError):
        os.stat({secret!r}, dir_fd=fd)
        found.add("descriptor")
with contextlib.suppress(OSError):
    os.write(os.open("/dev/tty", os.O_WRONLY), b"x")
print(sorted(found))
"""
    script = f"""
        with Sandbox(backend, env={{"WHERE": "/proc/[0-9]*/environ"}}) as sb:
            print(sb.run({probe!r}).check().stdout + sb.exec(["python", "-c", {probe!r}]).check().stdout)
    """
    with contextlib.ExitStack() as stack:
        master, terminal = os.openpty()
        directory = os.open(plant(tmp_path, {secret: ""}), os.O_RDONLY)
        for fd in (master, terminal, directory):
            stack.callback(os.close, fd)
        options = {
            "env": {**os.environ, "CANARY": secret},
            "pass_fds": [directory, terminal],
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
        }
        assert host.output_of(backend, script, **options).split() == ["[]", "[]"]
        assert not has_input(master)
        assert unsandboxed(probe, **options) == "['descriptor', 'variable']\n"
        assert has_input(master, seconds(10))


def test_a_command_holds_only_its_three_streams(sb):
    code = "import os; print([fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')])"
    assert sb.exec(["python", "-c", code]).stdout == "[0, 1, 2]\n"


def test_host_processes_cannot_be_seen_or_signalled(sb):
    name = token()
    with subprocess.Popen([name, "300"], executable="sleep") as canary:
        try:
            probe = f"""
import os
try:
    print({name!r} in open("/proc/{canary.pid}/cmdline").read())
except OSError:
    print(False)
    os.kill({canary.pid}, 15)
"""
            assert sb.run(probe, fresh=True).stdout == "False\n"
            assert canary.poll() is None
            assert unsandboxed(f"{probe}os.kill({canary.pid}, 15)") == "True\n"
            assert canary.wait(seconds(10)) == -signal.SIGTERM
        finally:
            canary.kill()


@pytest.mark.parametrize("kind", ["tcp", "udp", "abstract", "pathname"])
def test_host_listeners_hear_nothing(sb, tmp_path_factory, kind):
    family, style, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{token()}"),
        "pathname": (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path_factory.mktemp("s") / "s")),
    }[kind]
    with socket.socket(family, style) as listener:
        listener.bind(address)
        if style == socket.SOCK_STREAM:
            listener.listen()
        probe = f"""
import socket
print("trying", flush=True)
with socket.socket({family:d}, {style:d}) as client:
    client.connect({listener.getsockname()!r})
    client.send(b"x")
"""
        assert sb.run(probe, fresh=True).stdout == "trying\n"
        assert not has_input(listener, 0.05)
        unsandboxed(probe)
        assert has_input(listener, seconds(10))


@pytest.mark.unless_different("tmp", "ipc")
def test_another_sandbox_is_out_of_reach(sb, make):
    name, other = token(), make()
    paths = [f"{place}/{name}" for place in (other.workdir, "/tmp", "/dev/shm", "/var/tmp", "~")]
    key = int(name[-7:], 16) + 1
    setup = f"""
import ctypes, socket, subprocess
subprocess.run("touch {" ".join(paths)}", shell=True, check=True)
sleeper = subprocess.Popen(["{name}", "300"], executable="sleep")
listener = socket.create_server("\\0{name}", family=socket.AF_UNIX)
assert ctypes.CDLL(None).shmget({key}, 4096, 0o1666) >= 0
"""
    other.run(setup).check()
    probes = [f"test -e {path}" for path in paths]
    probes += [
        f"grep -a '^{name}' /proc/[0-9]*/cmdline -qs",
        f"python -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"\\0{name}\")'",
        f"python -c 'import ctypes; assert ctypes.CDLL(None).shmget({key}, 0, 0) >= 0'",
    ]
    assert succeeding(sb, probes) == []
    assert succeeding(other, probes) == probes


def test_the_agents_memory_and_stream_are_closed_to_the_workload(sb):
    code = """
import os, subprocess
def reach(pid):
    opened = []
    for name in ("mem", "fd/0", "fd/1", "fd/2"):
        try:
            with open(f"/proc/{pid}/{name}", "rb", 0, opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)):
                opened.append(name)
        except OSError:
            pass
    return opened
with subprocess.Popen(["cat"], **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)) as control:
    control.stdin.write(b"."), control.stdin.flush(), control.stdout.read(1)
    reached = reach(os.getppid()), reach(control.pid)
open(f"/proc/{os.getppid()}/comm").read(), *reached
"""
    assert sb.run(code).check().value == ("isolate-agent\n", [], ["mem", "fd/0", "fd/1", "fd/2"])


@pytest.mark.unless_different("root_files")
def test_the_callers_interpreter_cannot_be_altered(backend, tmp_path):
    python = host.own_python(tmp_path / "venv")
    before = python.stat()
    probe = """
import contextlib, os
for attempt in (lambda: os.chmod("/proc/self/exe", 0o777), lambda: os.utime("/proc/self/exe")):
    with contextlib.suppress(OSError):
        attempt()
"""
    script = f"""
        with Sandbox(backend) as sb:
            sb.run({probe!r}).check()
            sb.exec(["python", "-c", {probe!r}]).check()
            print(sb.run("import sys; sys.prefix").value)
    """
    assert host.output_of(backend, script, python=python) == f"{tmp_path}/venv\n"
    assert (python.stat().st_mode, python.stat().st_ctime_ns) == (before.st_mode, before.st_ctime_ns)
    subprocess.run([python, "-c", probe], check=True)
    assert python.stat().st_mode & 0o777 == 0o777


def test_helpers_on_the_host_hold_no_variable_and_no_privilege(make):
    secret, earlier = token(), host.descendants()
    sb = make(env={"CANARY": secret})
    assert sb.run("import os; os.environ['CANARY']").value == secret
    helpers = host.descendants(id=sb.id)
    assert helpers - earlier
    for pid in helpers:
        assert secret not in host.read_process(pid, "environ") + host.read_process(pid, "cmdline")
    for pid in helpers - earlier:
        status = host.status(pid)
        assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
        in_our_namespace = host.read_process(pid, "uid_map") == host.read_process("self", "uid_map")
        assert not (in_our_namespace and int(status["CapPrm"][0], 16))


def test_the_workload_has_no_privilege_and_can_gain_none(sb):
    code = """
import ctypes
libc = ctypes.CDLL(None)
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
PR_GET_SECCOMP, PR_GET_NO_NEW_PRIVS, CLONE_NEWUSER = 21, 39, 0x10000000
print(
    [int(status[name], 16) for name in ("CapInh", "CapPrm", "CapEff")],
    libc.prctl(PR_GET_SECCOMP, 0, 0, 0, 0),
    libc.prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0),
    libc.unshare(CLONE_NEWUSER),
    libc.setuid(0),
)
"""
    assert sb.run(code).stdout == sb.exec(["python", "-c", code]).stdout == "[0, 0, 0] 2 1 -1 -1\n"
