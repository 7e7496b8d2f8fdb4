"""When the mounts are synchronised, and what the caller is told about it."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Mapping

from ...errors import PolicyError, SandboxClosedError, printable
from ...host import caller
from ...shared.trees import MAX_DEPTH
from ..drivers.steps import Op, offload
from ..files import transfer
from ..running import RunningSandbox
from .pair import Pair, SyncState
from .remote import Remote

_MOST_NAMED = 10


class Mirror:
    def __init__(self, running: RunningSandbox) -> None:
        plan = running.plan
        self._running = running
        self._remote = Remote(running)
        self._pairs = [
            Pair(bind, plan.mounts_beneath(bind.path), self._remote) for bind in plan.granted_binds
        ]
        self._lock = threading.Lock()
        self._told: set[tuple[str, str]] = set()

    def fill(self) -> None:
        """Copy the mounts in. It blocks."""
        for pair in self._pairs:
            source = pair.bind.source
            try:
                for point in (f"{source}/{path}" for path in pair.skipped):
                    if os.path.realpath(point) != point:
                        raise OSError(f"{point} has been replaced by a link")
                pair.survey_host()
            except OSError as error:
                raise PolicyError(
                    f"mounts: cannot copy {source}: {error}. No link is followed in a source or a target."
                ) from None
        with transfer.checking_reply(self._running):
            self._survey_guest(self._pairs)
            for pair in self._pairs:
                pair.guest.agreed = dict(pair.guest.now)  # only mount points so far
                pair.push()
        self._tell()

    @contextlib.contextmanager
    def standing_still(self) -> Iterator[list[SyncState]]:
        """Around a checkpoint. It gives what the copy's mirror has to `inherit`."""
        with self._lock:
            yield [pair.sync_state() for pair in self._pairs]

    def inherit(self, states: list[SyncState]) -> None:
        for pair, known in zip(self._pairs, states, strict=True):
            pair.host, pair.guest = known

    def unlisted(self) -> dict[str, int]:
        """The guest's directories whose changes have not been brought back, each with the error's number."""
        return {
            f"{pair.bind.path}/{path}".rstrip("/"): (
                errno.ENAMETOOLONG if path.count("/") + 1 >= MAX_DEPTH else errno.EACCES
            )
            for pair in self._pairs
            for path in pair.unlisted
        }

    def before_call(self) -> Op[None]:
        """Send in what the host has changed. If that is nothing, the guest is not asked."""
        yield from offload(lambda: self._at_boundary(always=False))

    def after_call(self) -> Op[None]:
        if any(pair.bind.writable for pair in self._pairs):
            yield from offload(lambda: self._at_boundary(always=True))

    def sync(self) -> Op[None]:
        yield from offload(lambda: self._round(always=True))

    def _at_boundary(self, *, always: bool) -> None:
        """A failure here must not cost the caller the result of its call."""
        try:
            with contextlib.suppress(SandboxClosedError):
                self._round(always=always)
        except OSError as error:
            caller.warn(f"The mounts could not be synchronised: {printable(str(error))}")

    def _round(self, *, always: bool) -> None:
        with self._lock, transfer.checking_reply(self._running):
            if self._running.connection.ending:
                raise SandboxClosedError(str(self._running.error()))
            try:
                pairs = self._survey_host(self._pairs)
                if not always and not any(pair.host.changed() for pair in pairs):
                    return
                writable = [pair for pair in pairs if pair.bind.writable]
                self._survey_guest(writable)
                pulled = [pair for pair in writable if pair.guest.changed()]
                for pair in pulled:
                    pair.pull()
                # Two mounts may show the same files, and a conflict leaves a new one.
                for pair in self._survey_host(pairs) if pulled else pairs:
                    pair.push()
            finally:
                self._tell()

    def _survey_host(self, pairs: list[Pair]) -> list[Pair]:
        """Return those whose source is still there."""
        present = []
        for pair in pairs:
            try:
                pair.survey_host()
                present.append(pair)
            except OSError as error:
                pair.troubles[pair.bind.source] = str(error.strerror)
        return present

    def _survey_guest(self, pairs: list[Pair]) -> None:
        by_path = {pair.bind.path: pair for pair in pairs}
        wanted = {path: (pair.skipped, pair.summary) for path, pair in by_path.items()}
        for path, summary, files in self._remote.survey(wanted) if pairs else ():
            by_path[path].see_guest(summary, files)

    def _tell(self) -> None:
        """What failed is tried again at each round, but reported only when it is news."""
        conflicts: dict[str, str] = {}
        troubles: dict[str, str] = {}
        for pair in self._pairs:
            conflicts |= pair.conflicts
            troubles |= pair.troubles
            pair.conflicts, pair.troubles = {}, {}
        news = {path: why for path, why in troubles.items() if (path, why) not in self._told}
        self._told = set(troubles.items()) or self._told
        _warn("Both the host and the sandbox changed", conflicts)
        _warn("Could not synchronise", news)


def _warn(what: str, reasons: Mapping[str, str]) -> None:
    if reasons:
        named = [f"{path} ({why})" for path, why in sorted(reasons.items())[:_MOST_NAMED]]
        more = f", and {len(reasons) - len(named)} more" if len(reasons) > len(named) else ""
        caller.warn(printable(f"{what} {', '.join(named)}{more}."))
