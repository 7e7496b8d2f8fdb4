"""The guest's part in synchronising mounts. It runs in a worker with a writable view of their copies."""

from __future__ import annotations

from ..shared.replica import Receiver, Replica
from .files import chunks, write_all
from .workload import PRIVATE_FD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_VIEW_FD = PRIVATE_FD + 1


def _survey(_: str, mounts: dict[str, tuple[list[str], int | None]]) -> dict[str, Any]:
    """Each mount's summary, with its files unless the host has that summary already."""
    answer = {}
    for top, (skipped, known) in mounts.items():
        with Replica(_VIEW_FD, top) as replica:
            files = replica.survey(set(skipped))
        summary = hash(tuple(files.items()))
        answer[top] = {"summary": summary, "files": None if summary == known else files}
    return answer


def _digests(top: str, paths: list[str]) -> dict[str, bytes]:
    with Replica(_VIEW_FD, top) as replica:
        return replica.digests(paths)


def _remove(top: str, expected: dict[str, Any]) -> dict[str, str]:
    with Replica(_VIEW_FD, top) as replica:
        return replica.remove(expected)


def _send(top: str, paths: list[str]) -> None:
    with Replica(_VIEW_FD, top) as replica:
        write_all(1, replica.pack(paths))


def _receive(top: str, wanted: dict[str, Any], directories: list[str]) -> dict[str, Any]:
    with Replica(_VIEW_FD, top) as replica:
        receiver = Receiver(replica, wanted, directories, max_bytes=2**63)
        try:
            for chunk in chunks(0):
                receiver.feed(chunk)
        finally:
            receiver.close()
    return {"done": receiver.done, "failures": receiver.failures}


ACTIONS: dict[str, Callable[..., object]] = {
    "survey": _survey,
    "digests": _digests,
    "remove": _remove,
    "send": _send,
    "receive": _receive,
}
