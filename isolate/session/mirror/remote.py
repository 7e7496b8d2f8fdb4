"""Requests to the guest's side of the mounts, with every answer checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import attrs

from ...shared import Violation, trees
from ...shared.checking import checked
from ...shared.messages import MirrorRequest, MirrorTask, MountSurvey, Receipt, ReceiveTask
from ...shared.plain import field
from ...shared.replica import Receiver, Replica, checked_stamp
from ..calls.exchange import Feed, Reader
from ..drivers.in_thread import run_blocking
from ..drivers.steps import Op
from ..files import transfer
from ..running import RunningSandbox

if TYPE_CHECKING:
    from ...shared.messages import Stamp

_PATHS_AT_ONCE = 2000
_SLOWEST_BYTES_PER_SECOND = 1024 * 1024


@attrs.frozen
class Remote:
    """Its methods block. A malformed answer is a `Violation`."""

    running: RunningSandbox

    def survey(
        self, mounts: Mapping[str, tuple[list[str], int | None]]
    ) -> Iterator[tuple[str, int, dict[str, Stamp] | None]]:
        """Each mount's summary, and its files unless that is the summary given with its skipped paths."""
        answer = self._ask({"action": "survey", "path": "/", "mounts": dict(mounts)})
        for top, (skipped, _) in mounts.items():
            record = checked(MountSurvey, field(answer, top, dict))
            files = record["files"]
            yield top, record["summary"], None if files is None else _checked(files, set(skipped))

    def digests(self, top: str, paths: Sequence[str], size: int) -> dict[str, object]:
        answers = (
            self._ask({"action": "digests", "path": top, "paths": batch}, size) for batch in _batches(paths)
        )
        return {path: digest for answer in answers for path, digest in _mapping(answer).items()}

    def remove(self, top: str, expected: Mapping[str, Stamp]) -> dict[str, str]:
        failures: dict[str, str] = {}
        for batch in _batches(sorted(expected, reverse=True)):
            failures |= _failures(
                self._ask({"action": "delete", "path": top, "expected": {p: expected[p] for p in batch}}),
                batch,
            )
        return failures

    def fetch(self, top: str, paths: Sequence[str], size: int, receiver: Receiver) -> None:
        def take(data: bytes) -> Op[None]:
            receiver.feed(data)
            yield from ()

        with closing(receiver):
            for batch in _batches(paths):
                self._ask({"action": "send", "path": top, "paths": batch}, size, reader=take)

    def deliver(
        self, top: str, source: Replica, paths: Sequence[str], size: int, there: Mapping[str, Stamp]
    ) -> Iterator[tuple[dict[str, tuple[Stamp, Stamp]], dict[str, str]]]:
        """Yield what arrived and what did not, batch by batch. The caller keeps `there` up to date."""
        for batch in _batches(paths):
            parents = {path.rpartition("/")[0] for path in batch}
            task: ReceiveTask = {
                "action": "receive",
                "path": top,
                "wanted": {path: (path, there.get(path)) for path in batch},
                "directories": [path for path in parents if path in there and there[path][0] == "directory"],
            }
            with closing(source.pack(batch)) as chunks:
                answer = checked(Receipt, self._ask(task, size, feed=Feed(chunks, blocks=False)))
            done = answer["done"]
            if not done.keys() <= set(batch) or any(
                type(s) is not tuple or len(s) != 2 for s in done.values()
            ):
                raise Violation("a receipt for a mount's files is malformed")
            stamps = {path: (checked_stamp(ours), checked_stamp(its)) for path, (ours, its) in done.items()}
            yield stamps, _failures(answer["failures"], batch)

    def _ask(
        self,
        task: MirrorTask,
        size: int = 0,
        *,
        feed: Feed | None = None,
        reader: Reader | None = None,
    ) -> Any:
        # The caller's timeout does not cover this, so the guest must not be able to draw it out for long.
        size = min(size, self.running.guest.mirror_size or 0)
        seconds = self.running.start_timeout + size / _SLOWEST_BYTES_PER_SECOND
        wanted: MirrorRequest = {"op": "mirror", "task": task}
        return run_blocking(transfer.ask_worker(self.running, wanted, seconds, feed=feed, reader=reader))


def _batches(paths: Sequence[str]) -> Iterator[list[str]]:
    return (list(paths[at : at + _PATHS_AT_ONCE]) for at in range(0, len(paths), _PATHS_AT_ONCE))


def _mapping(answer: object) -> dict[str, Any]:
    if not isinstance(answer, dict):
        raise Violation("an answer about a mount is not a mapping")
    return answer


def _failures(answer: object, asked: Sequence[str]) -> dict[str, str]:
    failures = _mapping(answer)
    return {path: field(failures, path, str)[:200] for path in asked if path in failures}


def _checked(files: dict[str, Any], skipped: set[str]) -> dict[str, Stamp]:
    """Each path has a plain name and lies in a directory that came before it, so none leaves the tree."""
    stamps = {"": checked_stamp(files.get(""))}
    for path, stamp in files.items():
        parent, _, name = path.rpartition("/")
        if not path:
            continue
        is_plain = trees.is_name(name) and not path.startswith("/")
        is_placed = parent in stamps and stamps[parent][0] not in ("file", "link")
        if not is_plain or not is_placed or path in skipped or path.count("/") >= trees.MAX_DEPTH:
            raise Violation("a mount's survey names a path outside it")
        stamps[path] = checked_stamp(stamp)
    return stamps
