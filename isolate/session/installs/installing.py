"""An install, from asking the guest what it is to moving the files into place."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.sources import WheelFile

from ... import packages
from ...errors import InstallError, SandboxClosedError, printable
from ...host import leftovers
from ...host.paths import cache_directory
from ...packages.target import Target
from ...shared.messages import CommandRequest
from ..calls.exchange import Capture
from ..calls.results import Streams, collect
from ..drivers.in_thread import run_blocking
from ..drivers.steps import Notify, Op, deadline_in, offload
from ..files import transfer
from ..running import RunningSandbox
from .resolver import Resolver

_LONGEST_ANSWER = 1024 * 1024
_MOST_FILES = 500_000
_NO_ROOM = "Raise limits.disk and limits.memory."


def install(
    running: RunningSandbox,
    requirements: Sequence[str],
    on_progress: Callable[[str], object] | None,
    timeout: float | None,
) -> Op[dict[str, str]]:
    """One at a time for each sandbox."""
    deadline = deadline_in(timeout)
    target = Target.parse((yield from inside(running, "describe", running.plan.package_directory)))
    work = leftovers.make_directory(cache_directory())
    try:
        resolver = Resolver(target, Path(work), on_progress, deadline)
        wheels = yield from resolver.resolve(requirements)
        if wheels:
            paths, tree = (yield from resolver.fetch(wheels)), os.path.realpath(f"{work}/tree")
            yield from offload(lambda: _unpack(paths, tree, target, running.plan.storage_size))
            if on_progress:
                yield Notify(
                    on_progress, f"Installing {', '.join(f'{w.name} {w.version}' for w in wheels)}\n"
                )
            yield from _deliver(running, tree)
    except GeneratorExit:
        shutil.rmtree(work)
        raise
    except BaseException:
        yield from offload(lambda: shutil.rmtree(work))
        raise
    yield from offload(lambda: shutil.rmtree(work))
    return {wheel.name: wheel.version for wheel in wheels}


def _staging(running: RunningSandbox) -> str:
    return f"{running.plan.package_directory}/.staging"


def _owner(running: RunningSandbox) -> str | None:
    """Where there are several users, `sandbox` must not be able to plant what root then runs."""
    return "root" if running.plan.policy.allow_root else None


def inside(running: RunningSandbox, *arguments: str, failure: str = "Nothing was installed") -> Op[bytes]:
    """Run inside.py on the guest's Python, and return what it prints."""
    source = packages.INSIDE.read_text()
    request: CommandRequest = {
        "op": "command",
        "programs": running.plan.pythons,
        "arguments": ["-I", "-c", source, *arguments],
        "user": _owner(running),
        "cwd": "/",
    }
    streams = Streams(None, Capture(_LONGEST_ANSWER), Capture(2000))
    result = yield from collect(running, request, streams, running.start_timeout)
    if not result.ok:
        words = printable(result.stderr.strip()) or result.reason
        raise InstallError(f"{failure}, since the sandbox's Python failed: {words}")
    return result.stdout_bytes


def _unpack(wheels: Sequence[Path], tree: str, target: Target, room: int) -> None:
    files_left = _MOST_FILES
    for wheel in wheels:
        try:
            with zipfile.ZipFile(wheel) as archive:
                room -= sum(member.file_size for member in archive.infolist())
                files_left -= len(archive.infolist())
                if room < 0 or files_left < 0:
                    raise InstallError(f"Nothing was installed: the packages would not fit. {_NO_ROOM}")
                source = WheelFile(archive)
                places = dict.fromkeys(("purelib", "platlib", "data"), tree)
                places |= {"scripts": f"{tree}/bin", "headers": f"{tree}/include/{source.distribution}"}
                destination = SchemeDictionaryDestination(
                    places, target.executable, "posix", overwrite_existing=True
                )
                installer.install(source, destination, {"INSTALLER": b"isolate\n"})
        except (
            InstallerError,
            ValueError,
            KeyError,
            AssertionError,
            OSError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise InstallError(printable(f"Nothing was installed: cannot unpack {wheel}: {error}")) from None
    # The caller's umask is no business of the guest's other users.
    for parent, _, names in os.walk(tree):
        os.chmod(parent, 0o755)
        for path in (os.path.join(parent, name) for name in names):
            os.chmod(path, 0o755 if os.stat(path).st_mode & 0o100 else 0o644)


def _deliver(running: RunningSandbox, tree: str) -> Op[None]:
    try:
        yield from _clear_staging(running)
        yield from transfer.upload(running, tree, f"{_staging(running)}/new", user=_owner(running))
        # In a thread, so that cancelling the task does not stop it halfway.
        yield from offload(
            lambda: run_blocking(inside(running, "merge", running.plan.package_directory, _staging(running)))
        )
    except GeneratorExit:
        raise
    except BaseException as error:
        yield from _clear_staging(running)
        if isinstance(error, OSError):
            remedy = _NO_ROOM if error.errno in (errno.ENOSPC, errno.ENOMEM) else ""
            raise InstallError(f"Nothing was installed: {error.strerror}. {remedy}".strip()) from None
        raise


def _clear_staging(running: RunningSandbox) -> Op[None]:
    with contextlib.suppress(OSError, SandboxClosedError):
        yield from transfer.request(
            running, {"action": "remove", "path": _staging(running), "recursive": True}, user=_owner(running)
        )
