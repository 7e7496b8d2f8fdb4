"""What Landlock alone leaves open to the caller's own uid. Each canary has a control that gets through."""

import ast
import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys

import pytest

from isolate import Mount
from isolate.backends.landlock.differences import SCOPES_SOCKETS
from tests import host
from tests.host import contents, plant, succeeding, token
from tests.waiting import seconds

_TRY_EACH = """
import ctypes, fcntl, os, resource, signal, socket, struct
def c(name, *arguments):
    result = getattr(ctypes.CDLL(None), name)(*arguments)
    if result < 0:
        raise OSError
    return result
worked = []
for attempt in {attempts!r}:
    try:
        exec(attempt)
        worked.append(attempt)
    except OSError:
        pass
print(worked)
"""


def working(sandbox, attempts):
    """Those of the Python `attempts` that raise no OSError: in a sandbox, or with None, outside."""
    code = _TRY_EACH.format(attempts=attempts)
    if sandbox:
        return ast.literal_eval(sandbox.run(code, fresh=True).check().stdout)
    return ast.literal_eval(subprocess.check_output([sys.executable, "-c", code], text=True))


def has_input(file, within=0):
    return bool(select.select([file], [], [], within)[0])


@pytest.fixture
def canary():
    with subprocess.Popen([token(), "300"], executable="sleep", start_new_session=True) as process:
        yield process
        process.kill()


def changes_to(path):
    reading = f"os.open({path!r}, os.O_RDONLY)"
    return [
        f"os.chmod({path!r}, 0o666)",
        f"os.fchmod({reading}, 0o666)",
        f"os.chmod('/proc/self/fd/%d' % os.open({path!r}, os.O_PATH), 0o666)",
        f"os.chmod({os.path.basename(path)!r}, 0o666, dir_fd=os.open({os.path.dirname(path)!r}, os.O_PATH))",
        f"os.chown({path!r}, -1, os.getgid())",
        f"os.lchown({path!r}, -1, os.getgid())",
        f"os.fchown({reading}, -1, os.getgid())",
        f"os.utime({path!r}, (1, 2))",
        f"os.utime({reading})",
        f"os.truncate({path!r}, 1)",
    ]


def test_a_files_mode_owner_times_and_size_change_only_where_it_may_be_written(make, public):
    plant(public, {"granted/file": "text", "ungranted/file": "text"})
    sb = make(mounts=[Mount(public / "granted")])
    for path in (public / "granted/file", public / "ungranted/file"):
        link = f"{sb.workdir}/{path.parent.name}"
        sb.exec(["ln", "-s", path, link]).check()
        attempts = [
            *changes_to(str(path)),
            f"os.chmod({link!r}, 0o666)",
            f"os.utime('{sb.workdir}/../../{public.name}/{path.parent.name}/file')",
            f"os.open('{path}', os.O_RDONLY | os.O_TRUNC)",
            f"os.open('{path}', os.O_ACCMODE | os.O_TRUNC)",
        ]
        before = path.stat()
        assert working(sb, attempts) == []
        assert (path.stat().st_ctime_ns, path.read_text()) == (before.st_ctime_ns, "text")
        assert working(None, attempts) == attempts

    sb.files.write_text("own", "text")
    own = changes_to(f"{sb.workdir}/own")
    assert working(sb, own) == own
    working(sb, [f"os.chmod('{sb.workdir}/..', 0o777)", "os.utime('own', ns=(1, 2))"])
    status = os.stat(f"{sb.workdir}/own")
    assert (status.st_mode & 0o777, status.st_size, status.st_mtime_ns) == (0o666, 1, 2)
    assert os.stat(f"{sb.workdir}/..").st_mode & 0o777 == 0o700


def test_a_file_cannot_be_watched_leased_or_flagged_nor_its_attributes_read(make, public):
    path = plant(public, {"file": "text"}) / "file"
    reading = f"os.open('{path}', os.O_RDONLY)"
    get_flags, set_flags = 0x80086601, 0x40086602
    attempts = [
        f"c('inotify_add_watch', c('inotify_init'), b'{public}', 0x100)",
        f"fd = {reading}; fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK); os.close(fd)",
        f"fd = {reading}; fcntl.ioctl(fd, {set_flags}, fcntl.ioctl(fd, {get_flags}, bytes(8)))",
        f"os.setxattr('{path}', 'user.canary', b'x')",
        f"os.getxattr('{path}', 'user.canary')",
    ]
    assert working(None, attempts)[:2] == attempts[:2], "the others depend on the file system"
    assert working(make(mounts=[Mount(public)]), attempts) == []


def test_the_supervisor_does_not_reach_what_a_host_process_holds(sb):
    with open(os.memfd_create("canary"), "w+b", 0) as file:
        file.write(b"text")
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        attempts = [f"open('{path}').read()", f"os.truncate('{path}', 0)"]
        assert (working(sb, attempts), file.seek(0, os.SEEK_END)) == ([], 4)
        assert (working(None, attempts), file.seek(0, os.SEEK_END)) == (attempts, 0)


def test_only_the_sandboxs_own_proc_entries_can_be_read(sb, canary):
    def reads(pid):
        names = ("cmdline", "environ", "status", "stat", "maps", f"task/{pid}/stat")
        return [
            *(f"open(f'/proc/{pid}/{name}').read()" for name in names),
            f"open(f'/proc/self/../{pid}/cmdline').read()",
            f"os.open(f'{pid}/cmdline', os.O_RDONLY, dir_fd=os.open('/proc', os.O_RDONLY))",
            f"os.listdir(f'/proc/{pid}/fd')",
            f"os.open(f'/proc/{pid}/mem', os.O_RDONLY)",
            f"os.write(os.open(f'/proc/{pid}/oom_score_adj', os.O_WRONLY), b'1000')",
        ]

    foreign = [*reads(canary.pid), "open('/proc/self/net/unix').read()", "open('/proc/cmdline').read()"]
    own = reads("{os.getpid()}")
    assert working(sb, foreign + own) == own
    assert working(None, foreign) == foreign


def test_a_host_process_cannot_be_signalled_limited_or_slowed(sb, canary):
    def attempts(pid):
        return [
            f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
            f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            f"os.sched_setscheduler({pid}, os.SCHED_BATCH, os.sched_param(0))",
            f"resource.prlimit({pid}, resource.RLIMIT_NOFILE, (50, 50))",
            f"os.kill({pid}, signal.SIGWINCH)",
            f"os.killpg({pid}, signal.SIGWINCH)",
            f"c('tgkill', {pid}, {pid}, signal.SIGWINCH)",
            f"c('sigqueue', {pid}, signal.SIGWINCH, 0)",
        ]

    own = attempts("os.getpid()")
    foreign = [
        *attempts(canary.pid),
        f"os.setpriority(os.PRIO_PGRP, {canary.pid}, 19)",
        f"signal.pidfd_send_signal(os.pidfd_open({canary.pid}), signal.SIGWINCH)",
    ]
    assert working(sb, foreign + own) == own
    assert resource.prlimit(canary.pid, resource.RLIMIT_NOFILE) == resource.getrlimit(resource.RLIMIT_NOFILE)
    assert working(None, foreign) == foreign


@pytest.mark.parametrize("owner", ["fcntl.F_SETOWN, {}", "15, struct.pack('ii', 1, {})"], ids=["plain", "ex"])
def test_a_host_process_gets_no_sigio(sb, canary, owner):
    attempt = (
        f"r, w = os.pipe(); fcntl.fcntl(r, {owner.format(canary.pid)}); "
        "fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); os.write(w, b'x')"
    )
    working(sb, [attempt])
    with pytest.raises(subprocess.TimeoutExpired):
        canary.wait(0.1)
    working(None, [attempt])
    assert canary.wait(seconds(10)) == -signal.SIGIO


def test_the_supervisor_is_out_of_reach(sb):
    (supervisor,) = host.status(sb.describe().host_pids[0])["PPid"]
    assert host.status(supervisor)["Name"] == ["isolate-supervi"]
    attempts = [
        f"os.kill({supervisor}, 0)",
        f"resource.prlimit({supervisor}, resource.RLIMIT_NOFILE)",
        f"open('/proc/{supervisor}/stat').read()",
    ]
    assert working(sb, [*attempts, f"os.open('/proc/{supervisor}/mem', os.O_RDONLY)"]) == []
    assert attempts[0] in working(None, attempts)


def test_a_host_terminal_is_out_of_reach_even_under_a_number_that_was_the_sandboxs(sb):
    sb.run("import os; [os.close(fd) for fd in os.openpty()]").check()
    with contextlib.ExitStack() as stack:
        # The lowest free number is given out, so this is most likely that one.
        master, terminal = os.openpty()
        stack.callback(os.close, master)
        stack.callback(os.close, terminal)
        os.fchmod(terminal, 0o666)
        attempts = [f"os.write(os.open('{os.ttyname(terminal)}', os.O_WRONLY | os.O_NOCTTY), b'x')"]
        assert (working(sb, attempts), has_input(master)) == ([], False)
        assert (working(None, attempts), has_input(master, seconds(10))) == (attempts, True)
    with sb.spawn(
        ["sh", "-c", "echo a > /dev/stderr; echo b > /dev/tty; echo c > $(tty)"], pty=True
    ) as shell:
        assert shell.stdout.read(timeout=seconds(20)).split() == [b"a", b"b", b"c"]


@pytest.mark.parametrize("style", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
def test_a_host_socket_hears_nothing_even_in_a_mount(make, public, style):
    sb, path = make(mounts=[Mount(public)]), public / "socket"
    with socket.socket(socket.AF_UNIX, style) as listener:
        listener.bind(str(path))
        path.chmod(0o777)
        sb.exec(["ln", "-s", path, "link"]).check()
        addresses = (str(path), f"{sb.workdir}/link")
        attempts = [f"socket.socket(socket.AF_UNIX, {style:d}).connect({where!r})" for where in addresses]
        if style == socket.SOCK_STREAM:
            listener.listen()
        else:
            attempts.append(f"socket.socketpair(type={style:d})[0].sendto(b'x', '{path}')")
        assert (working(sb, attempts), has_input(listener, 0.05)) == ([], False)
        assert (working(None, attempts), has_input(listener, seconds(10))) == (attempts, True)


def test_the_sandboxs_own_sockets_work(sb, abi):
    code = """
import asyncio, multiprocessing, socket, threading, time
with multiprocessing.Manager() as manager:
    print(manager.dict(a=1)["a"])

async def echo():
    await asyncio.start_unix_server(lambda reader, writer: writer.write(b"2"), "echo")
    reader, writer = await asyncio.open_unix_connection("echo")
    print((await reader.read(1)).decode())
asyncio.run(echo())

crowded = socket.create_server("crowded", family=socket.AF_UNIX, backlog=0)
threading.Thread(target=lambda: [(time.sleep(0.05), crowded.accept()) for _ in range(3)]).start()
print(len([socket.socket(socket.AF_UNIX).connect("crowded") for _ in range(3)]))
"""
    assert sb.run(code, fresh=True).check().stdout == "1\n2\n3\n"
    datagram = ["socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"]
    assert bool(working(sb, datagram)) == (abi >= SCOPES_SOCKETS)


def test_the_hosts_ipc_objects_are_out_of_reach(sb):
    name = token()
    key = int(name[-7:], 16) + 1
    making = [
        f"c('shmget', {key}, 4096, 0o3666)",
        f"c('mq_open', b'/{name}', os.O_CREAT | os.O_EXCL, 0o444, None)",
        f"open('/dev/shm/{name}', 'x')",
    ]
    attempts = [f"c('shmget', {key}, 0, 0)", f"c('mq_open', b'/{name}', 0)", f"open('/dev/shm/{name}')"]
    removing = [
        f"c('shmctl', {attempts[0]}, 0, None)",
        f"c('mq_unlink', b'/{name}')",
        f"os.unlink('/dev/shm/{name}')",
    ]
    try:
        assert working(None, making + attempts) == making + attempts
        assert working(sb, attempts + removing) == []
    finally:
        assert working(None, removing) == removing


def test_another_sandbox_is_out_of_reach(sb, make):
    name, other = token(), make()
    top = os.path.dirname(other.workdir)
    paths = [f"{place}/{name}" for place in (other.workdir, f"{top}/tmp", f"{top}/home", "/dev/shm")]
    setup = f"""
import socket, subprocess
subprocess.run(["touch", *{paths}], check=True)
listener = socket.create_server("socket", family=socket.AF_UNIX)
subprocess.Popen(["sleep", "300"]).pid
"""
    pid = other.run(setup).check().value
    attempts = [
        *(f"open('{path}')" for path in paths),
        f"os.utime('{paths[0]}')",
        f"open('/proc/{pid}/cmdline')",
        f"os.kill({pid}, 0)",
        f"socket.socket(socket.AF_UNIX).connect('{other.workdir}/socket')",
    ]
    assert working(sb, attempts) == []
    assert working(other, attempts) == attempts


def test_the_code_cannot_put_a_listener_of_its_own_in_the_supervisors_place(sb):
    code = """
import ctypes, os, struct
allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
header, libc = struct.pack("HP", 1, ctypes.addressof(allow)), ctypes.CDLL(None, use_errno=True)
seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
print(libc.syscall(seccomp, 1, 0, header), libc.syscall(seccomp, 1, 8, header), ctypes.get_errno())
"""
    assert sb.run(code, fresh=True).stdout == "0 -1 1\n", "EPERM, where the kernel would say EBUSY"


def test_mounts_keep_their_paths_and_modes(make, public, ordinary_user):
    files = {"dir/file": "old", "doomed": "", ".env": "secret"}
    trees = {mode: plant(public / mode, files) for mode in ("ro", "copy", "rw")}
    copy = Mount(trees["copy"], "/workspace/copy", "copy", exclude=[".env"])
    sb = make(mounts=[Mount(trees["ro"]), Mount(trees["rw"], mode="rw"), copy])
    assert sb.policy.mounts[2] == copy
    inside = {**trees, "copy": f"{sb.workdir}/copy"}
    edits = [
        "printf new > {}/dir/file",
        "rm {}/doomed",
        "mv {0}/dir {0}/moved",
        "chmod 750 {}",
        "touch {}/new",
    ]
    tried = {mode: [edit.format(path) for edit in edits] for mode, path in inside.items()}
    denied = [*tried["ro"], "cat copy/.env", f"ln {trees['ro']}/dir/file", f"chmod u+s {trees['rw']}/.env"]
    allowed = [f"cat {trees['ro']}/dir/file", *tried["copy"], *tried["rw"]]
    assert succeeding(sb, denied + allowed) == allowed
    assert contents(trees["ro"]) == contents(trees["copy"]) == files
    assert contents(trees["rw"]) == {"moved/file": "new", "new": "", ".env": "secret"}
    assert sb.changes().deleted == [f"{sb.workdir}/copy/dir/file", f"{sb.workdir}/copy/doomed"]
    assert make(mounts=[Mount(public, mode="rw")], workdir=public / "ro").shell("cat .env").stdout == "secret"
