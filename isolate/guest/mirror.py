"""The guest's part in synchronising mounts. It runs in a worker with a writable view of their copies."""

from __future__ import annotations

from ..shared.replica import Receiver, Replica
from .files import chunks, write_all
from .workload import PRIVATE_FD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import MirrorTask, MountSurvey, Receipt, Stamp

_VIEW_FD = PRIVATE_FD + 1


def carry_out(task: MirrorTask) -> object:
    if task["action"] == "survey":
        return _survey(task["mounts"])
    if task["action"] == "receive":
        return _receive(task["path"], task["wanted"], task["directories"])
    with Replica(_VIEW_FD, task["path"]) as replica:
        if task["action"] == "delete":
            return replica.remove(task["expected"])
        if task["action"] == "digests":
            return replica.digests(task["paths"])
        write_all(1, replica.pack(task["paths"]))
    return None


def _survey(mounts: dict[str, tuple[list[str], int | None]]) -> dict[str, MountSurvey]:
    """Each mount's summary, with its files unless the host has that summary already."""
    answer: dict[str, MountSurvey] = {}
    for top, (skipped, known) in mounts.items():
        with Replica(_VIEW_FD, top) as replica:
            files = replica.survey(set(skipped))
        summary = hash(tuple(files.items()))
        answer[top] = {"summary": summary, "files": None if summary == known else files}
    return answer


def _receive(top: str, wanted: dict[str, tuple[str, Stamp | None]], directories: list[str]) -> Receipt:
    with Replica(_VIEW_FD, top) as replica:
        receiver = Receiver(replica, wanted, directories, max_bytes=2**63)
        try:
            for chunk in chunks(0):
                receiver.feed(chunk)
        finally:
            receiver.close()
    return {"done": receiver.done, "failures": receiver.failures}
