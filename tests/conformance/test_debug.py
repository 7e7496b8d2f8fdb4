"""`syscalls="debug"`: debuggers work on the workload, and on nothing else."""

import ast
import contextlib
import errno

import pytest

from isolate import Mount, Sandbox, UnsupportedError
from tests.support import images
from tests.support.programs import require
from tests.waiting import eventually, seconds

# For each pid: whether it can be seized, read, written and opened. EFAULT is for the address alone.
REACH = """
import ctypes, errno, os
libc, zero, one = ctypes.CDLL(None, use_errno=True), ctypes.c_long(0), ctypes.c_long(1)
def reach(pid):
    byte = ctypes.create_string_buffer(1)
    ours, nowhere = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), (ctypes.c_size_t * 2)(0, 1)
    ways = []
    for name in "process_vm_readv", "process_vm_writev":
        getattr(libc, name)(pid, ours, one, nowhere, one, zero)
        ways += ["memory"] * (ctypes.get_errno() == errno.EFAULT)
    try:
        open(f"/proc/{pid}/mem", "rb").close()
        ways.append("file")
    except PermissionError:
        pass
    return sorted({*ways, *["ptrace"] * (libc.ptrace(0x4206, pid, zero, zero) == 0)})
"""
# It takes no note of its tracee, like a debugger at its prompt. The option 0x40 holds that at its exit.
IDLE_TRACER = """
import ctypes, signal, sys
print(ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), None, ctypes.c_long(int(sys.argv[2]))), flush=True)
signal.pause()
"""


def require_inside(sb, program):
    require(program)
    if not sb.shell(f"command -v {program}").ok:
        pytest.skip(f"this backend shows only some of the host's programs, and not {program}")


def value_of(sb, expression, user=None):
    """In a process of its own, whose end lets go of all that it has seized."""
    result = sb.exec(["python3", "-c", f"{REACH}print(({expression}))"], user=user)
    assert result.ok, result
    return ast.literal_eval(result.stdout)


@pytest.fixture(scope="module")
def debug(backend):
    with Sandbox(backend, syscalls="debug") as sb:
        yield sb


@pytest.fixture(scope="module")
def rooted(backend):
    with Sandbox(backend, syscalls="debug", allow_root=True) as sb:
        yield sb


def test_gdb_stops_at_a_breakpoint(debug):
    require_inside(debug, "gdb")
    steps = ("set breakpoint pending on", "break exit", "run", "backtrace 1", "continue")
    result = debug.exec(["gdb", "-nx", "-batch", *(f"--eval-command={step}" for step in steps), "false"])
    assert "Breakpoint 1," in result.stdout, result
    assert "exited with code 01" in result.stdout


def test_strace_follows_children(debug):
    require_inside(debug, "strace")
    result = debug.exec(["strace", "-f", "-e", "trace=chdir", "sh", "-c", "(cd /usr); true"])
    assert 'chdir("/usr")' in result.stderr, result


def test_a_crash_leaves_a_core_file_unless_that_is_listed(debug):
    result = debug.shell("mkdir crash && cd crash && sh -c 'kill -SEGV $$'; cat * | head -c 4")
    assert result.stdout == ("" if "core_files" in debug.describe().not_covered else "\x7fELF")


def test_without_the_setting_nothing_is_traced_or_dumped(sb):
    assert value_of(sb, "libc.ptrace(0, zero, zero, zero), ctypes.get_errno()") == (-1, errno.EPERM)
    assert sb.shell("ulimit -Hc").stdout == "0\n"


@pytest.mark.parametrize("user", [None, "root"])
def test_a_tracer_reaches_its_users_processes_and_none_of_the_agents(backend, request, user):
    sb = request.getfixturevalue("rooted" if user else "debug")
    names = "{p: open(f'/proc/{p}/comm').read() for p in os.listdir('/proc') if p.isdigit()}"
    with sb.spawn(["sleep", "600"], user=user) as sleeper:
        ours = f"[reach(int(pid)) for pid, name in {names}.items() if name.startswith('isolate-')]"
        control, agents = value_of(sb, f"reach({sleeper.pid}), {ours}", user)
    assert control == ["file", "memory", "ptrace"]
    assert agents == [[], [], []]  # the agent, and two subreapers


def test_a_file_worker_cannot_be_traced(rooted):
    """It has the code's user, unlike the agent here. It waits for the rest of a write."""
    rooted.run(REACH)
    found = []

    class Source:
        def read(self, size=-1):
            find = "[p for p in os.listdir('/proc') if p.isdigit() and p != '1' and 'agent' in name(p)]"
            code = f"name = lambda p: open(f'/proc/{{p}}/comm').read()\n[reach(int(p)) for p in {find}]"
            found.extend(eventually(lambda: rooted.run(code).value))
            return b""

    rooted.files.write_bytes("written", Source())
    assert found == [[]]
    idle = int(rooted.files.read_text("/proc/self/stat").split()[0])
    assert rooted.run(f"reach({idle})").value == []
    rooted.run(f"os.kill({idle}, 9)").check()  # other tests count this sandbox's processes


def test_root_may_chroot_and_no_one_else(rooted):
    code = "import os; os.chroot('/usr'); print(os.listdir('/'))"
    assert "bin" in rooted.exec(["python3", "-c", code], user="root").stdout
    assert rooted.run(code, fresh=True).error.name == "PermissionError"
    described = rooted.describe()
    assert "CAP_SYS_CHROOT" in described.capabilities
    assert described.seccomp["level"] == "debug"


def test_a_program_that_asks_its_parent_to_trace_it_runs_on(debug):
    ask = "import ctypes, os, signal\nassert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0\n"
    signalled = "got = []; signal.signal(10, lambda *_: got.append(1)); os.kill(os.getpid(), 10); got"
    assert debug.run(ask + signalled).value == [1]
    assert debug.run(f"{ask}os.execvp('echo', ['echo', 'on'])", fresh=True).stdout == "on\n"


@contextlib.contextmanager
def held(sb, pid, options=0):
    with sb.spawn(["python", "-c", IDLE_TRACER, str(pid), str(options)]) as tracer:
        assert tracer.stdout.readline(timeout=seconds(20)) == b"0\n"
        yield


def test_an_idle_debugger_does_not_hold_up_a_timeout(debug):
    with held(debug, debug.run("import os; os.getpid()").value):
        assert debug.run("import time; time.sleep(600)", timeout=0.2).reason == "timeout"
    assert debug.run("6 * 7").value == 42


def test_nor_a_reset(debug):
    with held(debug, debug.run("import os; os.getpid()").value):
        debug.reset()
    assert debug.run("6 * 7").value == 42


def test_nor_the_end_of_a_command(debug):
    with contextlib.ExitStack() as stack:
        with debug.spawn(["sleep", "600"]) as sleeper:
            stack.enter_context(held(debug, sleeper.pid, 0x40))
        assert debug.run("6 * 7").value == 42


def test_it_combines_with_an_image(make):
    sb = make(image=images.archive("python"), syscalls="debug")
    interpreter = sb.run("import os; os.getpid()").value
    assert value_of(sb, f"reach({interpreter}), reach(1)") == (["file", "memory", "ptrace"], [])


def test_and_with_preloading(make):
    sb = make(syscalls="debug", preload=["decimal"])
    assert sb.run("import sys; 'decimal' in sys.modules").value is True


def test_no_set_id_file_reaches_the_host(make, debug, tmp_path):
    arguments = {"syscalls": "debug", "mounts": [Mount(tmp_path, "/out", "rw")]}
    if "get past the seccomp filter" in debug.describe().not_covered["debug"]:
        with pytest.raises(UnsupportedError, match=r"^syscalls: .*'rw'"):
            make(**arguments)
    else:
        assert not make(**arguments).shell("touch /out/file && chmod u+s /out/file").ok
        assert not (tmp_path / "file").stat().st_mode & 0o4000
