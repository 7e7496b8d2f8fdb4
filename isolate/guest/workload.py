"""Turning a fork of the agent into a process that may run the caller's code."""

from __future__ import annotations

import fcntl
import gc
import os
import resource
import sys

from ..shared import libc
from ..shared.c_modules import signal
from ..shared.constants import GEMS_AT_HOME, HOME, PROGRAMS_AT_HOME
from ..shared.constants import PRIVATE_FD as PRIVATE_FD
from . import confine, debugging, oom_score, packages, preload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import NoReturn

    from ..shared.messages import StartRequest

CANNOT_EXECUTE = 126
NOT_FOUND = 127

# The agent and the command's subreaper share the workload's uid, and so its process count.
_HELPERS = 2


class Refused(Exception):
    """The request cannot be carried out. The text goes to the command's stderr."""


class User:
    """An account in the sandbox's /etc/passwd, by name or number, or a bare number. `:GID` may follow."""

    def __init__(self, name: str) -> None:
        name, colon, group = name.partition(":")
        if colon and not group.isdigit():
            raise Refused(f"give the group's number, not {group!r}")
        accounts = [row for row in _rows("/etc/passwd", 7) if name in (row[0], row[2])]
        if not accounts and name in ("root", "0"):
            accounts = [["root", "", "0", "0", "", "/", ""]]
        if not accounts and not name.isdigit():
            raise Refused(f"unknown user {name!r}")
        self.name, _, uid, gid, _, self.home, _ = (
            accounts[0] if accounts else (name, "", name, name, "", "/", "")
        )
        self.uid, self.gid = int(uid), int(gid)
        self.groups = [int(row[2]) for row in _rows("/etc/group", 4) if self.name in row[3].split(",")]
        if group:
            self.gid, self.groups = int(group), []


def _rows(path: str, width: int) -> list[list[str]]:
    # Root of the compartment may have put anything here, such as a FIFO.
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return []
    try:
        lines = os.fsdecode(os.read(fd, 1024 * 1024)).splitlines()
    finally:
        os.close(fd)
    return [row for row in (line.split(":") for line in lines) if len(row) == width]


def fork(main: Callable[[], int], stdio: list[int], private: list[int]) -> int:
    """Run `main` in a child that holds only `stdio`, and `private` from `PRIVATE_FD` upwards."""
    pid = os.fork()
    if pid:
        return pid
    try:
        # The agent's objects must never be collected here: they would close descriptors that are reused.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        targets = [0, 1, 2, *range(PRIVATE_FD, PRIVATE_FD + len(private))]
        lifted = [fcntl.fcntl(fd, fcntl.F_DUPFD, PRIVATE_FD + len(private)) for fd in stdio + private]
        for index, target in enumerate(targets):
            os.dup2(lifted[index], target, inheritable=target < PRIVATE_FD)
        libc.close_all_but(*targets)
    except BaseException:
        os._exit(CANNOT_EXECUTE)
    return finish(main)


def finish(main: Callable[[], int]) -> NoReturn:
    """Exit with what `main` returns. A child must never unwind into the agent's own stack."""
    code = CANNOT_EXECUTE
    try:
        code = main()
    except BaseException as error:
        complain(str(error) if isinstance(error, (Refused, OSError)) else repr(error))
    finally:
        os._exit(code)


def complain(text: str) -> None:
    os.write(2, os.fsencode(f"isolate: {text}\n"))


def enter(
    setup: StartRequest, name: str | None = None, cwd: str | None = None, env: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Take on the workload's limits, the user `name` and a directory. Return its environment."""
    environment = dict(setup["env"])
    os.setsid()
    built = setup.get("as_built")
    if built and name is None:
        _become(**built["user"])
    elif user := account(setup, name):
        if user.uid != (built["user"]["uid"] if built else confine.SANDBOX_ID):
            environment.update(HOME=user.home, USER=user.name, LOGNAME=user.name)
            _move_home(environment, user.home)
        _become(user.uid, user.gid, user.groups)
    if setup["processes"] is not None:
        limit_processes(setup["processes"] + _HELPERS)
    directory = os.path.join(setup["workdir"], cwd or "")
    try:
        os.chdir(directory)
    except OSError as error:
        raise Refused(f"cannot start in {directory}: {error.strerror}") from None
    environment.update(env or {})
    return environment


def account(setup: StartRequest, name: str | None) -> User | None:
    """None where the user is settled without a look at /etc/passwd."""
    is_settled = not setup["allow_root"] or (setup.get("as_built") and name is None)
    return None if is_settled else User(name or "sandbox")


def _move_home(environment: dict[str, str], home: str) -> None:
    """`sandbox` must not be able to plant what a root then runs."""
    moved = {f"{HOME}/{folder}": f"{home}/{folder}" for folder in (*PROGRAMS_AT_HOME, GEMS_AT_HOME)}
    for name in environment.keys() & {"PATH", "GEM_HOME"}:
        environment[name] = ":".join(moved.get(path, path) for path in environment[name].split(":"))


def give_streams(fds: Iterable[int], uid: int) -> None:
    for fd in fds:
        try:
            os.fchown(fd, uid, -1)  # so that the user can reopen it as /dev/stdout
        except OSError:
            pass  # /dev/null is not ours, and is open to all


def _become(uid: int, gid: int, groups: list[int]) -> None:
    give_streams((0, 1, 2), uid)
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)  # a change of id has set it to the host's fs.suid_dumpable


def limit_processes(count: int) -> None:
    lower_limit(resource.RLIMIT_NPROC, count)


def limit_file_size(size: int) -> None:
    lower_limit(resource.RLIMIT_FSIZE, size)


def lower_limit(kind: int, count: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        count = min(count, ceiling)
    resource.setrlimit(kind, (count, count))


def expose(setup: StartRequest) -> None:
    """The last step before the caller's code: an ordinary process, first in line when memory runs out."""
    libc.prctl(libc.PR_SET_DUMPABLE, 1)
    if setup["debug"]:
        debugging.admit_tracers()
    oom_score.raise_own()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    keep_to_cores(setup)
    if setup["workload_seccomp"]:
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)  # a filter takes it, and `as_built` has not set it
        confine.install_filter(setup["workload_seccomp"])


def keep_to_cores(setup: StartRequest) -> None:
    """Most runtimes size their pools of threads by this. It enforces nothing: the code may widen it again."""
    count, first = setup["cores"], setup["first_core"]
    if count and count < len(cores := sorted(os.sched_getaffinity(0))):
        os.sched_setaffinity(0, [cores[(first + step) % len(cores)] for step in range(count)])


def execute(programs: list[str], arguments: list[str], environment: dict[str, str]) -> int:
    """Become the first of `programs` that exists, or return the exit code that a shell would."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and exec would pass that on
    refusal = None
    for program, path in candidates(programs, environment):
        try:
            os.execve(path, [program, *arguments], environment)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            refusal = refusal or error.strerror
    complain(f"{programs[0]}: {refusal or 'command not found'}")
    return CANNOT_EXECUTE if refusal else NOT_FOUND


def candidates(programs: list[str], environment: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each program with each path that it may have, in the order in which they are tried."""
    for program in filter(None, programs):
        for directory in [""] if "/" in program else environment.get("PATH", "").split(":"):
            yield program, os.path.join(directory, program)


def run_python(setup: StartRequest, environment: dict[str, str], main: Callable[[], int]) -> int:
    """Call `main` in the workload's Python: this very process, unless the setup asks for a new one."""
    if setup["python"]:
        package = sys.modules[__name__.partition(".")[0]]
        bundle = libc.memfd_create("bundle", 0)
        os.write(bundle, package.bundle)
        os.lseek(bundle, 0, os.SEEK_SET)
        os.set_inheritable(PRIVATE_FD, True)
        entry = f"{main.__module__.partition('.')[2]}:{main.__name__}"
        return execute(setup["python"], ["-c", package.loader, entry, str(bundle)], environment)
    os.environ.clear()
    os.environ.update(environment)
    libc.prctl(libc.PR_SET_NAME, b"python")
    preload.reseed()
    packages.enter(setup["packages"])
    return main()
