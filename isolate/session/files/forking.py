"""A fork's files: one sandbox saves them while the other puts them in place, with no archive between.

Each passes the checks of both a snapshot and a restore on its way through the host.
"""

from __future__ import annotations

from ...plan import Plan
from ...shared import frames
from ...snapshots.archive import Member, explained
from ..calls.call import Call
from ..calls.exchange import Feed, write_all
from ..drivers.in_thread import run_blocking
from ..drivers.steps import Op, deadline_in, offload
from ..running import RunningSandbox
from . import saving, transfer
from .restoring import Restoration


class _Refused(Exception):
    """The copy takes no more. Its answer says why."""


class FromSandbox(Restoration):
    """What the original has under a name that a mount excludes is its own work, and so is kept."""

    def __init__(self, original: RunningSandbox, plan: Plan) -> None:
        super().__init__("the snapshot", plan)
        self._original = original
        with self._explained():
            self._begin(saving.manifest_of(original.plan))

    def _feed(self, plan: Plan) -> Feed:
        return _Relay(self._original, self, b"".join(self._emptying(plan)))


class _Relay(Feed):
    """The writer of the original's members, and the stdin of the copy's worker."""

    def __init__(self, original: RunningSandbox, restoration: Restoration, first: bytes) -> None:
        super().__init__(iter(()), blocks=False)
        self._original, self._restoration = original, restoration
        self._waiting = bytearray(first)
        self._is_kept = False

    def pass_on(self, call: Call) -> Op[None]:
        self._call, self._deadline = call, deadline_in(transfer.timeout_of(call.running.plan))
        self.done = True
        try:
            with explained("fork: the copy"):
                yield from saving.record(self._original, self)
            yield from offload(self._send)
        except _Refused:
            call.time_out()  # unless it has ended
        else:
            call.write(b"")

    def add(self, member: Member) -> None:
        record = self._restoration.record_of(member)
        self._is_kept = bool(record)
        self._queue(record)

    def write(self, data: bytes) -> None:
        if self._is_kept:
            self._queue(frames.pack(frames.DATA, 0, 0, data))

    def _queue(self, frame: bytes) -> None:
        if len(self._waiting) + len(frame) > frames.MAX_DATA:
            self._send()
        self._waiting += frame

    def _send(self) -> None:
        """This blocks, so that a slow copy holds the original back."""
        data, self._waiting = bytes(self._waiting), bytearray()
        if not run_blocking(write_all(self._call, data, self._deadline)):
            raise _Refused
