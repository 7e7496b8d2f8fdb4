"""One mount's two trees, and the transfers that bring them to agree."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from ...linux.idmap import is_privileged
from ...plan.layout import Bind
from ...shared import Violation
from ...shared.replica import Receiver, Replica
from .merge import Side, decide, is_beneath
from .remote import Remote

if TYPE_CHECKING:
    from ...shared.messages import Stamp

# What is known of the host's side and the guest's.
SyncState = tuple[Side, Side]

_NOBODY = 65534
# It is unlike any real stamp, so the host's file counts as changed.
_OUTDATED: Stamp = ("outdated", 0, 0, 0, 0, 0)
_LONGEST_STEM = 200


@contextlib.contextmanager
def _on_host(top: str) -> Iterator[Replica]:
    root = os.open("/", os.O_PATH)
    try:
        with Replica(root, top) as replica:
            yield replica
    finally:
        os.close(root)


class Pair:
    """`troubles` and `conflicts` collect what the caller has to be told, by path on the host."""

    def __init__(self, bind: Bind, skipped: list[str], remote: Remote) -> None:
        self.bind = bind
        self.skipped = skipped
        self.host, self.guest = Side(), Side()
        self.summary: int | None = None
        self.troubles: dict[str, str] = {}
        self.conflicts: dict[str, str] = {}
        self.unlisted: list[str] = []
        self._remote = remote
        self._kind = "directory" if bind.is_directory else "file"
        self._guests_survey: dict[str, Stamp] = {}

    def sync_state(self) -> SyncState:
        host, guest = (Side(dict(side.agreed), dict(side.now)) for side in (self.host, self.guest))
        return host, guest

    def survey_host(self) -> None:
        with _on_host(self.bind.source) as replica:
            survey = replica.survey(set(self.skipped))
        if survey[""][0] != self._kind:
            raise OSError(errno.EINVAL, f"It is no longer a {self._kind} that can be read")
        self._note(dict.fromkeys(self.host.see(survey), "It cannot be listed"))

    def see_guest(self, summary: int, survey: dict[str, Stamp] | None) -> None:
        if survey is not None:
            self._guests_survey = survey
        if self._guests_survey.get("", ("",))[0] not in (self._kind, "closed"):
            raise Violation("a mount has changed its kind")
        self.summary = summary
        self.unlisted = self.guest.see(self._guests_survey)
        self._note(dict.fromkeys(self.unlisted, "The sandbox's copy cannot be listed"))

    def pull(self) -> None:
        moves = decide(self.host, self.guest)
        self._resolve(moves.disputed)
        moves = decide(self.host, self.guest)
        for path in moves.revived:
            self.conflicts[self._on_host(path)] = "one side deleted it, and the other's version was kept"
        paths = self._free(moves.pull, moves.disputed)
        if not paths:
            return
        # A move is a deletion and an arrival. In this order, a failure leaves the host one of the two.
        last = _in_nobodys_way(paths, self.guest, self.host)
        with _on_host(self.bind.source) as replica:
            arriving = self._remove_on_host(replica, sorted({*paths} - {*last}))
            wanted = {path: (path, self.host.now.get(path)) for path in arriving}
            directories = [path for path in self.host.now if self.host.kind(path) == "directory"]
            receiver = self._receiver(replica, wanted, directories)
            try:
                self._remote.fetch(self.bind.path, arriving, _size(arriving, self.guest), receiver)
            finally:
                self._record(receiver.done, receiver.failures, self.guest, self.host)
            missing = {self.guest.now[path][5] for path in arriving if path not in receiver.done} - {0}
            self._remove_on_host(
                replica, [path for path in last if self.guest.agreed.get(path, _OUTDATED)[5] not in missing]
            )

    def _remove_on_host(self, replica: Replica, paths: list[str]) -> list[str]:
        doomed = _in_the_way(paths, self.guest, self.host)
        return self._after_removal(paths, doomed, replica.remove(doomed), self.guest, self.host)

    def push(self) -> None:
        moves = decide(self.host, self.guest)
        paths, top = self._free(moves.push, moves.disputed), self.bind.path
        doomed = _in_the_way(paths, self.host, self.guest)
        leaving = self._after_removal(paths, doomed, self._remote.remove(top, doomed), self.host, self.guest)
        if leaving:
            with _on_host(self.bind.source) as replica:
                size = _size(leaving, self.host)
                for done, failures in self._remote.deliver(top, replica, leaving, size, self.guest.now):
                    self._record(done, failures, self.host, self.guest)

    def _resolve(self, disputed: set[str]) -> None:
        """The host's version keeps the name. The guest's is saved beside it, unless the two are the same."""
        alike = sorted(path for path in disputed if self.host.now[path][:3] == self.guest.now[path][:3])
        theirs = self._remote.digests(self.bind.path, alike, _size(alike, self.guest))
        with _on_host(self.bind.source) as replica:
            same = {path for path, digest in replica.digests(alike).items() if theirs.get(path) == digest}
        for path in sorted(disputed):
            if path in same:
                self.host.settle(path, self.host.now[path])
                self.guest.settle(path, self.guest.now[path])
            else:
                self._set_aside(path)

    def _set_aside(self, path: str) -> None:
        directory, name = posixpath.split(self._on_host(path))
        stem = os.fsdecode(os.fsencode(name)[:_LONGEST_STEM])
        aside = f"{directory}/{stem}.sandbox-{secrets.token_hex(4)}"
        members = sorted(member for member in self.guest.now if is_beneath(member, {path}))
        with _on_host(aside) as replica:
            wanted = {member: (member[len(path) + 1 :], None) for member in members}
            receiver = self._receiver(replica, wanted, ())
            self._remote.fetch(self.bind.path, members, _size(members, self.guest), receiver)
        self._note(receiver.failures)
        if receiver.done:
            self.conflicts[self._on_host(path)] = f"the sandbox's version is now {aside}"
        if len(receiver.done) == len(members):
            for member, (stamp, _) in receiver.done.items():
                self.guest.settle(member, stamp)
                self.host.agreed[member] = _OUTDATED

    def _receiver(
        self, replica: Replica, wanted: Mapping[str, tuple[str, Stamp | None]], directories: Collection[str]
    ) -> Receiver:
        # Sparse files and hard links could otherwise take far more room here than the guest has.
        room = self._remote.running.guest.mirror_size or 0
        stranger = _NOBODY if is_privileged() else None
        return Receiver(replica, wanted, directories, room, stranger, spare=tempfile.gettempdir())

    @staticmethod
    def _free(paths: set[str], disputed: set[str]) -> list[str]:
        return sorted(path for path in paths if not disputed or not is_beneath(path, disputed))

    def _after_removal(
        self, paths: list[str], doomed: Collection[str], failures: dict[str, str], origin: Side, target: Side
    ) -> list[str]:
        """Note what has gone. Return what is left to be sent."""
        self._note(failures)
        for path in paths:
            if path not in failures and (path in doomed or path not in origin.now):
                target.settle(path, None)
                origin.agreed.pop(path, None)
        return [path for path in paths if path in origin.now and path not in failures]

    def _record(
        self, done: Mapping[str, tuple[Stamp, Stamp]], failures: dict[str, str], origin: Side, target: Side
    ) -> None:
        self._note(failures)
        for path, (sent, written) in done.items():
            origin.settle(path, sent)
            target.settle(path, written)

    def _note(self, failures: Mapping[str, str]) -> None:
        self.troubles.update((self._on_host(path), why) for path, why in failures.items())

    def _on_host(self, path: str) -> str:
        return f"{self.bind.source}/{path}" if path else self.bind.source


def _in_the_way(paths: list[str], origin: Side, target: Side) -> dict[str, Stamp]:
    """What was deleted, and what cannot be replaced by a rename. The top itself always stays."""
    return {
        path: target.now[path]
        for path in paths
        if path
        and path in target.now
        and (
            path not in origin.now or (origin.kind(path) == "directory") != (target.kind(path) == "directory")
        )
    }


def _in_nobodys_way(paths: list[str], origin: Side, target: Side) -> list[str]:
    """What was deleted, unless something arrives under its name or a parent's. Case may be ignored."""
    replaced = (path for path in paths if path in origin.now and origin.kind(path) != target.kind(path))
    taken = {path.casefold() for path in replaced}
    return [path for path in paths if path not in origin.now and not is_beneath(path.casefold(), taken)]


def _size(paths: Collection[str], side: Side) -> int:
    return sum(side.now[path][2] for path in paths)
