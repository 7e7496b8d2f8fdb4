"""Putting a sandbox on disk, and starting it again from there.

Its files are always saved, in the snapshot format that any later release reads on any backend. Its memory is
saved besides where the backend can, and is used only if all is still as it was.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from ...errors import SandboxError, SnapshotError
from ...handles.sandbox import AsyncSandbox
from ...policy.rules import Rule, Rules
from ...session.drivers.in_loop import run_async
from ...session.drivers.steps import offload
from ...session.ops import suspend
from . import decisions
from .narrowing import Settings
from .store import FILES, MEMORY, Record

# A guest with root can draw its save out, and `limits.timeout` may be None.
_SECONDS_FOR_A_TURN = 5.0
_SECONDS_TO_SAVE, _LEAST_BYTES_A_SECOND = 600.0, 5 * 2**20


@contextlib.asynccontextmanager
async def turn(turns: asyncio.Semaphore) -> AsyncIterator[None]:
    """A slow save goes on, but lets the next one begin."""
    await turns.acquire()
    with contextlib.ExitStack() as held:
        held.callback(turns.release)
        held.callback(asyncio.get_running_loop().call_later(_SECONDS_FOR_A_TURN, held.close).cancel)
        yield


async def save(sandbox: AsyncSandbox, record: Record, folder: Path) -> bool:
    """Whether its memory was saved too. The sandbox goes on, whether or not this succeeds."""
    seconds = _SECONDS_TO_SAVE + record.disk // _LEAST_BYTES_A_SECOND
    try:
        await asyncio.wait_for(sandbox.snapshot(folder / FILES), seconds)
    except TimeoutError:
        raise SnapshotError(f"The sandbox did not give its files within {seconds:.0f} s.") from None
    note_network(sandbox, record)

    def save_memory() -> bool:
        shutil.rmtree(folder / MEMORY, ignore_errors=True)
        try:
            if is_possible := suspend.is_possible(sandbox._core):
                suspend.save(sandbox._core, folder / MEMORY)
            return is_possible
        except (SandboxError, OSError, ValueError) as error:
            shutil.rmtree(folder / MEMORY, ignore_errors=True)
            _log_loss(record, error)
            return False

    return await run_async(offload(save_memory))


def note_network(sandbox: AsyncSandbox, record: Record) -> None:
    assert sandbox._core._running
    allow = list(map(str, sandbox._core._running.rules.allowed))
    if record.allow is not None or allow != list(sandbox.policy.network.allow):
        record.allow = allow


async def resume(settings: Settings, record: Record, folder: Path) -> tuple[AsyncSandbox, bool]:
    """The sandbox, and whether it has its memory."""
    if (folder / MEMORY).exists():
        sandbox = _unstarted(settings, record, None)
        try:
            await run_async(offload(lambda: suspend.resume(sandbox._core, folder / MEMORY)))
            return sandbox, True
        except (SandboxError, OSError, ValueError) as error:
            await sandbox.close()
            _log_loss(record, error)
    return await _unstarted(settings, record, str(folder / FILES)).__aenter__(), False


def _unstarted(settings: Settings, record: Record, restore: str | None) -> AsyncSandbox:
    sandbox = settings.sandbox(restore)
    if record.allow is not None:
        # The named policy may have been narrowed since.
        offered = Rules.of(settings.policy.network.allow, {})
        left = (rule for entry in record.allow if offered.covers(rule := Rule.parse("network.allow", entry)))
        sandbox._core.narrowed = Rules(tuple(left), {})
    return sandbox


def _log_loss(record: Record, error: Exception) -> None:
    decisions.log("memory-lost", level=logging.WARNING, sandbox=record.id, name=record.name, cause=str(error))
