"""File requests to the guest, and whole trees in either direction."""

from __future__ import annotations

import errno
import math
import os
import posixpath
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ...errors import PolicyError, printable
from ...host import caller
from ...plan import Plan
from ...plan.layout import Mask
from ...shared import Violation, frames, lock_keeping, plain, trees
from ...shared.checking import checked
from ...shared.constants import SMALL_FILE
from ...shared.messages import (
    FileAnswer,
    FileRequest,
    FileTask,
    MirrorRequest,
    PackTask,
    UnpackTask,
    WriteTask,
)
from ...shared.multiplexer import REPLY, STDERR, STDOUT
from ..calls.call import Call
from ..calls.exchange import Capture, Feed, Reader, WholeFeed, exchange
from ..drivers.steps import Op, offload
from ..running import RunningSandbox
from .mounted import Mounted, rw_sources

OUT_OF_ROOM = (errno.ENOSPC, errno.EFBIG, errno.ENOMEM)

# The bytes and items of an answer. A listing may have several hundred thousand files.
_LISTINGS = ("list", "fingerprints", "survey")
_ROOM_FOR_LISTING, _ROOM_FOR_ANSWER = (64 << 20, 4_000_000), (16 << 20, 100_000)
# A file operation is not the workload, so a short `limits.timeout` meant for that does not cut it off.
_LEAST_TIMEOUT = 300.0
# After one of these the worker stays, unless it would take a noticeable part of the sandbox's limits.
_SMALL = ("read", "write", "stat", "list", "mkdir", "remove", "save", "fingerprints")
_LEAST_PROCESSES_TO_KEEP, _SHARE_OF_MEMORY_TO_KEEP = 64, 0.1


@contextmanager
def checking_reply(running: RunningSandbox) -> Iterator[None]:
    """Around reading what the guest sent: if it is malformed, the sandbox is destroyed."""
    try:
        yield
    except Violation as violation:
        running.connection.violate(violation)
        raise running.error() from None


def request(
    running: RunningSandbox,
    task: FileTask,
    *,
    user: str | None = None,
    feed: Feed | None = None,
    reader: Reader | None = None,
) -> Op[Any]:
    """Have a file worker do a task. Return its answer, unchecked, or raise its `OSError`."""
    wanted: FileRequest = {"op": "file", "task": task, "user": user}
    limits = running.plan.policy.limits
    if task["action"] in _SMALL and not feed and (limits.processes or math.inf) >= _LEAST_PROCESSES_TO_KEEP:
        wanted["keep_below"] = int(limits.memory * _SHARE_OF_MEMORY_TO_KEEP) if limits.memory else 2**63
    return (yield from ask_worker(running, wanted, timeout_of(running.plan), feed, reader))


def timeout_of(plan: Plan) -> float | None:
    timeout = plan.policy.limits.timeout
    return timeout and max(timeout, _LEAST_TIMEOUT)


def ask_worker(
    running: RunningSandbox,
    wanted: FileRequest | MirrorRequest,
    timeout: float | None,
    feed: Feed | None,
    reader: Reader | None,
) -> Op[Any]:
    size, items = wanted["room"] = (
        _ROOM_FOR_LISTING if wanted["task"]["action"] in _LISTINGS else _ROOM_FOR_ANSWER
    )
    if feed:
        wanted["stdin"] = True
    call, path = Call(running, wanted), wanted["task"]["path"]
    reply, complaint = Capture(size), Capture(1024)
    readers = {STDOUT: reader or complaint.take, STDERR: complaint.take, REPLY: reply.take}
    with checking_reply(running):
        yield from exchange(call, feed, readers, timeout)
        outcome, reason = yield from call.conclude(has_children=False)
        if running.connection.ending:
            raise running.error()
        if reason != "exit" or outcome.exit_code:
            code = {"timeout": errno.ETIMEDOUT, "memory": errno.ENOMEM}.get(reason, errno.EIO)
            words = printable(complaint.value().decode(errors="replace").strip())
            raise OSError(code, words or f"The operation was cut short ({reason})", path)
        if reply.truncated:
            raise Violation("an answer about files is too long")
        answer = checked(FileAnswer, plain.decode(reply.value(), items))
        if error := answer.get("error"):
            code, name = error["errno"] % 4096, error["filename"] or path
            raise OSError(code, printable(error["message"][:200]), posixpath.join(path, name[:4096]))
    return answer.get("value")


def resolve_on_host(plan: Plan, path: str) -> str:
    """`path` without links. One that lies in an "rw" mount may be the guest's, so it is refused."""
    return Mounted(shared=rw_sources(plan)).resolve(path)


def hidden_paths(plan: Plan) -> list[str]:
    """The guest's paths at which something stands in for what a mount excludes."""
    return [mount.path for mount in plan.layout.mounts if isinstance(mount, Mask) and mount.granted]


def _framed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        view = memoryview(piece)
        for at in range(0, len(view), frames.MAX_DATA):
            yield frames.pack(frames.DATA, payload=view[at : at + frames.MAX_DATA])
    yield frames.pack(frames.END)


def write(running: RunningSandbox, path: str, content: bytes | Iterator[bytes], user: str | None) -> Op[None]:
    """Replace a guest's file whole. An iterator may block."""
    task: WriteTask = {"action": "write", "path": path, "spare": running.plan.tmp}
    feed: Feed | None
    if not isinstance(content, bytes):
        feed = Feed(_framed(content), blocks=True)
    elif len(content) > SMALL_FILE:
        task["size"], feed = len(content), WholeFeed(content)
    else:
        task["content"], feed = content, None
    yield from request(running, task, user=user, feed=feed)


def upload(
    running: RunningSandbox,
    source: str,
    target: str,
    *,
    file_target: str | None = None,
    user: str | None = None,
) -> Op[list[str]]:
    """Copy a host file or tree in. Return what was left out for being neither file, directory nor link."""
    task: UnpackTask = {
        "action": "unpack",
        "path": target,
        "file_path": file_target or target,
        "spare": running.plan.tmp,
    }
    with closing(trees.pack(source)) as chunks:
        left_out = yield from request(running, task, user=user, feed=Feed(chunks, blocks=True))
    return checked_names(running, left_out)


def checked_names(running: RunningSandbox, answer: object) -> list[str]:
    with checking_reply(running):
        if not isinstance(answer, list) or not all(isinstance(name, str) for name in answer):
            raise Violation("a list of names is malformed")
    return answer


def download(
    running: RunningSandbox, source: str, target: str, file_target: str, max_bytes: int, user: str | None
) -> Op[None]:
    """Copy a guest tree to `target`, or a file to `file_target`. Nothing changes until all of it is here."""
    mounted = Mounted.of(running.plan)
    unpacker = mounted.unpacker(source, target, file_target, max_bytes)
    task: PackTask = {
        "action": "pack",
        "path": source,
        "hidden": hidden_paths(running.plan),
        "skipped": mounted.seen_inside(target),
        "drafts": unpacker.prefix,
    }

    def take(data: bytes) -> Op[None]:
        yield from offload(lambda: unpacker.feed(data))

    with closing(unpacker):
        yield from request(running, task, user=user, reader=take)
        with checking_reply(running):
            if not unpacker.complete:
                raise Violation("a tree was cut short")
        yield from offload(unpacker.finish)
    warn_of_download(source, unpacker.left_out, unpacker.left_alone)


def warn_of_download(source: str, left_out: list[str], left_alone: list[str]) -> None:
    warn_left_out(left_out, source, "special files or links that lead outside")
    warn_left_out(left_alone, source, "they would replace what a mount excludes")


def warn_left_out(names: list[str], source: str, what: str) -> None:
    if names:
        listed = printable(", ".join(name[:200] for name in names[:10])) + (
            ", ..." if len(names) > 10 else ""
        )
        caller.warn(f"Left out of the copy of {source}, as {what}: {listed}")


def _fill(running: RunningSandbox, source: str, target: str) -> Op[None]:
    """The target is a mount point, which can be written but not replaced."""
    fd = trees.open_top(source)
    try:
        feed = Feed(_framed(iter(lambda: os.read(fd, frames.MAX_DATA), b"")), blocks=True)
        status = os.fstat(fd)
        mode, modified = status.st_mode & 0o777 | 0o200, status.st_mtime_ns
        yield from request(
            running, {"action": "fill", "path": target, "mode": mode, "modified": modified}, feed=feed
        )
    finally:
        lock_keeping.close(fd)


def _fill_tree(running: RunningSandbox, source: str, target: str, skipped: Container[str]) -> Op[None]:
    from .copying import Copier

    copier, points = Copier(source, skipped), [mount.path for mount in running.plan.layout.mounts]
    with closing(copier.frames()) as chunks:
        feed = Feed(chunks, blocks=True)
        yield from request(running, {"action": "restore", "path": target, "mount_points": points}, feed=feed)
    warn_left_out(copier.left_out, source, "special files")


def copy_in(running: RunningSandbox, replaced: Container[str] = ()) -> Op[None]:
    """Fill the "copy" mounts, but for those whose targets are in `replaced`."""
    plan = running.plan
    for grant in plan.grants:
        mount = grant.mount
        if mount.mode != "copy" or mount.target in replaced:
            continue
        source = os.fspath(mount.source)
        try:
            if os.path.realpath(source) != source:
                raise OSError(errno.ELOOP, "It has been replaced by a link")
            if mount.source.is_dir():
                yield from _fill_tree(running, source, mount.target, plan.not_copied(grant))
            else:
                yield from _fill(running, source, mount.target)
        except OSError as error:
            is_full = error.errno in OUT_OF_ROOM
            remedy = "Raise limits.disk and limits.memory, or" if is_full else "You can"
            raise PolicyError(
                f"mounts: cannot copy {source}: {error}. {remedy} leave paths out with `exclude`."
            ) from None
