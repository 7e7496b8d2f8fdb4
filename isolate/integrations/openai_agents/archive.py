"""The workspace as a tar. The guest packs and unpacks it; the host only counts its bytes."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import io
import re
import tempfile
from pathlib import Path
from typing import IO, cast

from ... import AsyncSandbox

# The SDK's other clients refuse hard links. Only GNU tar can avoid them; its 1 means that a file changed.
_PACK = """
tar --hard-dereference --version >/dev/null 2>&1 || exec tar -cf - "$@" .
tar --hard-dereference -cf - "$@" . || [ $? = 1 ]
"""
_EMPTY_TAR = bytes(1024)
_LEAST_TIMEOUT = 300


async def pack(sandbox: AsyncSandbox, skipped: set[Path], user: str | None) -> io.IOBase:
    if Path(".") in skipped:
        return io.BytesIO(_EMPTY_TAR)
    room = 2 * sandbox.policy.limits.disk  # for headers too
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        argv = ["sh", "-c", _PACK, "sh", *_excluding(skipped)]
        async with asyncio.timeout(_timeout_of(sandbox)), await sandbox.spawn(argv, user=user) as tar:
            while chunk := await tar.stdout.read1():
                if file.tell() + len(chunk) > room:
                    raise OSError(errno.EFBIG, "The workspace's archive is more than twice limits.disk")
                file.write(chunk)
            if await tar.wait():
                raise OSError(errno.EIO, repr((await tar.stderr.read1(2000)).decode(errors="replace")))
        file.seek(0)
        stack.pop_all()
    return cast(io.IOBase, file)


async def unpack(sandbox: AsyncSandbox, data: io.IOBase, skipped: set[Path], user: str | None) -> None:
    if Path(".") not in skipped:
        argv = ["tar", "-xpf", "-", *_excluding(skipped)]
        (
            await sandbox.exec(argv, input=cast(IO[bytes], data), user=user, timeout=_timeout_of(sandbox))
        ).check()


def _timeout_of(sandbox: AsyncSandbox) -> float | None:
    """A short timeout is meant for the model's commands, and must not cost it its files."""
    timeout = sandbox.policy.limits.timeout
    return timeout and max(timeout, _LEAST_TIMEOUT)


def _excluding(paths: set[Path]) -> list[str]:
    return ["--exclude=./" + re.sub(r"[*?[\\]", r"\\\g<0>", path.as_posix()) for path in sorted(paths)]
