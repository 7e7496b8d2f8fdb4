"""The compiled filter and the OCI profile, judged against a table written from the other side.

The profile lists what is allowed. The table here lists what is not, and expects the rest to pass.
"""

import errno
import functools
import itertools
import json
import platform
import struct
import subprocess
import sys

import pyseccomp
import pytest

from isolate.errors import BackendUnavailableError, PolicyError
from isolate.profiles.seccomp import compile_filter, oci_profile

ALLOW, KILL_PROCESS, ERRNO = 0x7FFF_0000, 0x8000_0000, 0x0005_0000
EPERM, ENOSYS, EAFNOSUPPORT = ERRNO | 1, ERRNO | 38, ERRNO | 97
AUDIT_ARCH = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7, "i386": 0x4000_0003, "arm": 0x4000_0028}
X32_BIT = 0x4000_0000
# Later calls are shut unless named, so that a newer libseccomp does not change the table.
LAST_REVIEWED, ALLOWED_LATER = 456, {"mseal"}

PRIVILEGED = """
    chroot clock_settime mount pivot_root ptrace reboot setdomainname sethostname setns settimeofday syslog
    umount2 unshare
"""
ABSENT = """
    _sysctl acct add_key adjtimex afs_syscall bpf cachestat clock_adjtime clone3 create_module delete_module
    epoll_ctl_old epoll_wait_old fanotify_init fanotify_mark finit_module fsconfig fsmount fsopen fspick
    get_kernel_syms get_mempolicy get_thread_area getpmsg init_module io_cancel io_destroy io_getevents
    io_pgetevents io_setup io_submit io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp
    kexec_file_load kexec_load keyctl lookup_dcookie mbind memfd_secret migrate_pages modify_ldt
    mount_setattr move_mount move_pages name_to_handle_at nfsservctl open_by_handle_at open_tree
    perf_event_open pidfd_getfd process_madvise process_mrelease process_vm_readv process_vm_writev putpmsg
    query_module quotactl quotactl_fd remap_file_pages request_key security set_mempolicy
    set_mempolicy_home_node set_thread_area swapoff swapon sysfs tuxcall uprobe uretprobe uselib userfaultfd
    ustat vhangup vmsplice vserver
"""
REFUSED = dict.fromkeys(PRIVILEGED.split(), EPERM) | dict.fromkeys(ABSENT.split(), ENOSYS)
MODE_AT = {"chmod": 1, "fchmod": 1, "creat": 1, "mknod": 1, "fchmodat": 2, "fchmodat2": 2, "mknodat": 2}
FLAGS_AT = {"open": 1, "openat": 2}


def expected(name, args, level, forbid_setid):
    args = [arg & 0xFFFF_FFFF for arg in args]
    strict = level == "strict"
    match name:
        case "ptrace" | "process_vm_readv" | "process_vm_writev" | "chroot" if level == "debug":
            return ALLOW
        case "personality" if level == "debug" and args[0] == 0x4_0000:
            return ALLOW
        case None:
            return ENOSYS
        case "clone":
            return EPERM if args[0] & 0x7E02_0000 or (strict and not args[0] & 0x1_0000) else ALLOW
        case "fork" | "vfork":
            return EPERM if strict else ALLOW
        case "socket":
            network = args[0] in (2, 10) or (args[0] == 16 and args[2] == 0)
            return ALLOW if args[0] == 1 or (network and not strict) else EAFNOSUPPORT
        case "socketpair":
            return ALLOW if args[0] == 1 else EAFNOSUPPORT
        case "ioctl":
            return EPERM if args[1] in (0x5412, 0x541C) else ALLOW
        case "personality":
            return ALLOW if args[0] in (0, 8, 0xFFFF_FFFF) else ENOSYS
        case "openat2" if forbid_setid:
            return ENOSYS
        case "open" | "openat" if forbid_setid:
            flags, mode = args[FLAGS_AT[name] :][:2]
            return EPERM if flags & 0o20000100 and mode & 0o6000 else ALLOW
        case _ if forbid_setid and name in MODE_AT:
            return EPERM if args[MODE_AT[name]] & 0o6000 else ALLOW
    return REFUSED.get(name, ALLOW)


def with_neighbours(*values):
    """Each value, and all that are one bit away from it, in either half of the register."""
    return [value ^ flip for value in values for flip in (0, 0xFFFF_FFFF << 32, *(1 << n for n in range(64)))]


def arguments(name):
    """Argument lists on both sides of every boundary that the table draws for this call."""
    modes = [0, 0o644, 0o1777, 0o2755, 0o4755, 0o6000, 0o104755, 1 << 32 | 0o4000, 0o6000 << 32]
    choices = {}
    if name == "clone":
        choices = {0: with_neighbours(17, 0x4111, 0x3D_0F00)}
    elif name in ("socket", "socketpair"):
        yield from ([16, 3, protocol, 0, 0, 0] for protocol in [*range(32), *with_neighbours(0)])
        choices = {0: [*range(64), *with_neighbours(1, 2, 10, 16, 40)], 2: [0, 6]}
    elif name == "ioctl":
        choices = {1: [*range(0x5400, 0x5440), *with_neighbours(0x5412, 0x541C)]}
    elif name == "personality":
        choices = {0: with_neighbours(0, 8, 0x4_0000, 0xFFFF_FFFF)}
    elif name in MODE_AT:
        choices = {MODE_AT[name]: modes + with_neighbours(0o755)}
    elif name in FLAGS_AT:
        choices = {FLAGS_AT[name]: with_neighbours(0, 0o101, 0o20200002), FLAGS_AT[name] + 1: modes}
    for filler in (0, 2**64 - 1):
        for values in itertools.product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            yield [chosen.get(index, filler) for index in range(6)]


@functools.cache
def decode(program):
    return list(struct.iter_unpack("=HBBI", program))


def trace(program, arch, number, args=(0,) * 6):
    """Interpret classic BPF over a `struct seccomp_data`; give the verdict and the steps taken."""
    data = struct.pack("<IIQ6Q", number, AUDIT_ARCH[arch], 0, *args)
    instructions = decode(program)
    position = register = steps = 0
    while True:
        steps += 1
        code, if_true, if_false, constant = instructions[position]
        position += 1
        match code:
            case 0x20:
                (register,) = struct.unpack_from("<I", data, constant)
            case 0x54:
                register &= constant
            case 0x05:
                position += constant
            case 0x15:
                position += if_true if register == constant else if_false
            case 0x25:
                position += if_true if register > constant else if_false
            case 0x35:
                position += if_true if register >= constant else if_false
            case 0x06:
                return constant, steps
            case _:
                raise AssertionError(f"unknown opcode {code:#x}")


def name_of(arch, number):
    try:
        name = pyseccomp.resolve_syscall(AUDIT_ARCH[arch], number).decode()
    except ValueError:
        return None
    return name if number <= LAST_REVIEWED or name in ALLOWED_LATER else None


every_arch = pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
every_variant = pytest.mark.parametrize(
    ("level", "forbid_setid"), list(itertools.product(["default", "strict", "debug"], [False, True]))
)


@every_arch
@every_variant
def test_every_number_gets_the_tables_verdict(arch, level, forbid_setid):
    program = compile_filter(level, forbid_setid=forbid_setid, arch=arch)
    for number in [*range(1024), X32_BIT - 1]:
        name = name_of(arch, number)
        for args in arguments(name):
            verdict, _ = trace(program, arch, number, args)
            assert verdict == expected(name, args, level, forbid_setid), (number, name, args)


@every_arch
@every_variant
def test_foreign_abis_are_killed(arch, level, forbid_setid):
    program = compile_filter(level, forbid_setid=forbid_setid, arch=arch)
    calls = [(other, number) for other in AUDIT_ARCH if other != arch for number in range(1024)]
    if arch == "x86_64":
        calls += [(arch, X32_BIT | number) for number in range(1024)]
    assert {trace(program, *call)[0] for call in calls} == {KILL_PROCESS}


@every_variant
def test_oci_profile_gets_the_tables_verdict_in_any_order(level, forbid_setid):
    profile = json.loads(json.dumps(oci_profile(level, forbid_setid=forbid_setid)))
    assert (profile["defaultAction"], profile["defaultErrnoRet"]) == ("SCMP_ACT_ERRNO", 38)
    assert "architectures" not in profile
    rules = {}
    for entry in profile["syscalls"]:
        verdict = ALLOW if entry["action"] == "SCMP_ACT_ALLOW" else ERRNO | entry["errnoRet"]
        tests = entry.get("args", [])
        assert verdict != ENOSYS
        assert all(test["op"] == "SCMP_CMP_MASKED_EQ" for test in tests)
        assert len({test["index"] for test in tests}) == len(tests)
        for name in entry["names"]:
            rules.setdefault(name, []).append((verdict, tests))
    for name in {name_of("x86_64", number) for number in range(1024)} | rules.keys():
        for args in arguments(name):
            verdicts = [
                verdict
                for verdict, tests in rules.get(name, [])
                if all(args[test["index"]] & test["value"] == test["valueTwo"] for test in tests)
            ]
            assert (verdicts or [ENOSYS]) == [expected(name, args, level, forbid_setid)], (name, args)


@every_arch
def test_a_plain_call_is_decided_in_few_steps(arch):
    program = compile_filter("default", arch=arch)
    for name in ("read", "futex", "openat", "getrandom"):
        assert trace(program, arch, pyseccomp.resolve_syscall(AUDIT_ARCH[arch], name))[1] < 25


def test_a_name_unknown_to_the_library_stays_shut(monkeypatch):
    resolve = pyseccomp.resolve_syscall
    monkeypatch.setattr(
        pyseccomp, "resolve_syscall", lambda arch, name: -1 if name == "fchmodat2" else resolve(arch, name)
    )
    program = compile_filter.__wrapped__("default", forbid_setid=True, arch="x86_64")
    assert trace(program, "x86_64", 452, [0, 0, 0o4755, 0, 0, 0])[0] == ENOSYS
    assert trace(program, "x86_64", 0)[0] == ALLOW


def test_bad_arguments_are_refused():
    with pytest.raises(PolicyError, match="Did you mean 'strict'"):
        oci_profile("strcit")
    with pytest.raises(BackendUnavailableError, match="riscv64"):
        compile_filter("default", arch="riscv64")


def python(code, *args, stdin=b"", cwd=None):
    done = subprocess.run([sys.executable, "-c", code, *args], input=stdin, capture_output=True, cwd=cwd)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_without_libseccomp_only_compiling_fails():
    output = python("""
import ctypes.util
find = ctypes.util.find_library
ctypes.util.find_library = lambda name: None if name == "seccomp" else find(name)
from isolate.profiles.seccomp import compile_filter, oci_profile
assert oci_profile("default")["syscalls"]
try:
    compile_filter("default")
except Exception as error:
    print(type(error).__name__, error)
""")
    assert output.startswith(BackendUnavailableError.__name__)
    assert "libseccomp2" in output


PROBES = """
import asyncio, concurrent.futures, ctypes, fcntl, json, os, socket, struct, subprocess, sys, termios

libc = ctypes.CDLL(None, use_errno=True)

def check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")

def syscall(name):
    check(libc.syscall(json.loads(sys.argv[1])[name], *[ctypes.c_long(0)] * 6))

for line in sys.stdin:
    code = ctypes.create_string_buffer(bytes.fromhex(line))
    check(libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))))  # PR_SET_NO_NEW_PRIVS
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    check(libc.prctl(22, ctypes.c_long(2), program))  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER

pipe, _ = os.pipe()
probes = {
    "thread": lambda: concurrent.futures.ThreadPoolExecutor().submit(int).result(),
    "asyncio": lambda: asyncio.run(asyncio.sleep(0)),
    "process": lambda: subprocess.run(["true"], check=True),
    "inet": lambda: socket.socket().close(),
    "netlink_usersock": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 2).close(),
    "unshare_nothing": lambda: syscall("unshare"),
    "process_vm_readv": lambda: syscall("process_vm_readv"),
    "tiocsti_on_a_pipe": lambda: fcntl.ioctl(pipe, termios.TIOCSTI, b"x"),
    "create": lambda: os.close(os.open("file", os.O_CREAT, 0o600)),
    "chmod": lambda: os.chmod("file", 0o640),
    "chmod_setid": lambda: os.chmod("file", 0o4600),
    "create_setid": lambda: os.close(os.open("other", os.O_CREAT, 0o2600)),
}
failures = {}
for name, probe in probes.items():
    try:
        probe()
    except OSError as error:
        failures[name] = error.errno
print(json.dumps(failures))
"""
UNDER_DEFAULT = {
    "netlink_usersock": errno.EAFNOSUPPORT,
    "unshare_nothing": errno.EPERM,
    "process_vm_readv": errno.ENOSYS,
    "tiocsti_on_a_pipe": errno.EPERM,
}


@pytest.mark.parametrize(
    ("stack", "failures"),
    [
        ([], {"tiocsti_on_a_pipe": errno.ENOTTY}),
        ([("default", False)], UNDER_DEFAULT),
        ([("default", True)], UNDER_DEFAULT | {"chmod_setid": errno.EPERM, "create_setid": errno.EPERM}),
        (
            [("default", False), ("strict", False)],
            UNDER_DEFAULT | {"process": errno.EPERM, "inet": errno.EAFNOSUPPORT},
        ),
    ],
    ids=["control", "default", "forbid_setid", "strict_on_default"],
)
def test_the_kernel_agrees(stack, failures, tmp_path):
    arch = AUDIT_ARCH[platform.machine()]
    numbers = {name: pyseccomp.resolve_syscall(arch, name) for name in ("unshare", "process_vm_readv")}
    programs = "\n".join(compile_filter(level, forbid_setid=setid).hex() for level, setid in stack)
    assert json.loads(python(PROBES, json.dumps(numbers), stdin=programs.encode(), cwd=tmp_path)) == failures
