"""Reading many of the guest's files in one request, and keeping them on the host."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from ...shared import Violation, frames, plain
from ...shared.messages import ContentsTask
from ..calls.exchange import Feed
from ..drivers.steps import Op, offload
from ..files import transfer
from ..running import RunningSandbox

LARGEST_FILE = 64 << 20


class Store:
    """A file with no name, which goes when nothing refers to it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.fd = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.fd)
        self.size = 0

    def append(self, data: bytes) -> None:
        with open(self.fd, "ab", closefd=False) as file:
            self.size += file.write(data)


class Kept(NamedTuple):
    """A file's content, or a link's target."""

    mode: int
    store: Store
    offset: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.store.fd, self.size, self.offset)


def fetch(running: RunningSandbox, paths: Sequence[str], room: int) -> Op[dict[str, Kept | int]]:
    """Each path's content, or the number of the error that kept it away. Past `room` bytes, that is EFBIG."""
    if not paths:
        return {}
    store, decoder = Store(), frames.Decoder(frames.MAX_DATA)
    answers: list[Kept | int] = []
    start = 0

    def keep(data: bytes) -> None:
        nonlocal start
        pieces, end = [], store.size
        for kind, _, _, payload in decoder.feed(data):
            if kind == frames.DATA:
                pieces.append(payload)
                end += len(payload)
            else:
                code, mode = _ending(payload)
                answers.append(code or Kept(mode, store, start, end - start))
                start = end
            if end > room or end - start > LARGEST_FILE or len(answers) > len(paths):
                raise Violation("more content came than was asked for")
        store.append(b"".join(pieces))

    def take(data: bytes) -> Op[None]:
        yield from offload(lambda: keep(data))

    task: ContentsTask = {"action": "contents", "path": "/", "each": LARGEST_FILE, "in_all": room}
    feed = Feed.of(b"\0".join(map(os.fsencode, paths)))
    user = "0" if running.plan.policy.allow_root else None
    yield from transfer.request(running, task, user=user, feed=feed, reader=take)
    with transfer.checking_reply(running):
        if len(answers) < len(paths):
            raise Violation("the content of files was cut short")
    return dict(zip(paths, answers, strict=True))


def _ending(payload: bytes) -> tuple[int, int]:
    match plain.decode(payload, 3):
        case (int(code), int(mode)):
            return code % 4096, mode & 0xFFFF
    raise Violation("the end of a file's content is malformed")
