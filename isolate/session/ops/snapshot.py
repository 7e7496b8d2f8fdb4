"""The operation that saves a sandbox's files."""

from __future__ import annotations

import contextlib
import os
from typing import IO

from ...errors import SnapshotError, printable
from ...policy import values
from ...policy.mount import StrPath
from ..drivers.steps import Op, offload
from ..files import transfer
from ..session import Session


def snapshot(session: Session, path: StrPath) -> Op[None]:
    """Save the writable files and installed packages, for `Sandbox(restore=path)` on any backend.

    The file is private, and appears whole or not at all. Variables and processes are not saved.
    """
    from ...host.atomic_file import AtomicFile
    from ...snapshots.archive import explained

    destination = os.path.abspath(spelled := values.path("path", path))
    if spelled.endswith("/"):
        raise SnapshotError(printable(f"snapshot: {spelled} names a directory. Give a file's path."))
    with (
        explained(f"snapshot: {destination}"),
        contextlib.closing(AtomicFile(transfer.resolve_on_host(session.plan, destination))) as draft,
    ):
        yield from save(session, draft.file)
        yield from offload(draft.publish)


def save(session: Session, file: IO[bytes]) -> Op[None]:
    from ..files import saving

    running = yield from session.running()
    yield from session.installing.acquire()  # half an install would be saved as broken packages
    try:
        yield from saving.save(running, file)
    finally:
        session.installing.release()
