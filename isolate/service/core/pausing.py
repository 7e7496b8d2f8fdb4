"""Putting a sandbox on disk, and starting it again from there."""

from __future__ import annotations

from pathlib import Path

from ...handles.sandbox import AsyncSandbox
from ...policy.rules import Rules
from .narrowing import Settings
from .store import FILES, Record


async def save(sandbox: AsyncSandbox, record: Record, folder: Path) -> None:
    """The sandbox goes on, whether or not this succeeds."""
    await sandbox.snapshot(folder / FILES)
    note_network(sandbox, record)


def note_network(sandbox: AsyncSandbox, record: Record) -> None:
    assert sandbox._core._running
    allow = list(map(str, sandbox._core._running.rules.allowed))
    if record.allow is not None or allow != list(sandbox.policy.network.allow):
        record.allow = allow


async def resume(settings: Settings, record: Record, folder: Path) -> tuple[AsyncSandbox, bool]:
    """The sandbox, and whether it has its memory."""
    sandbox = settings.sandbox(str(folder / FILES))
    if record.allow is not None:
        sandbox._core.narrowed = Rules.of(record.allow, {})
    return await sandbox.__aenter__(), False
