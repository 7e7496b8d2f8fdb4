"""File requests to the guest, and whole trees in either direction."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ...errors import PolicyError, printable
from ...host import caller
from ...plan import Plan
from ...plan.host import links_along
from ...plan.layout import is_within
from ...shared import Violation, plain, trees
from ...shared.messages import FileAnswer, FileRequest, FileTask, MirrorRequest, checked
from ...shared.multiplexer import REPLY, STDERR, STDOUT
from ..calls.call import Call
from ..calls.exchange import Capture, Feed, Reader, exchange
from ..drivers.steps import Op, offload
from ..running import RunningSandbox

OUT_OF_ROOM = (errno.ENOSPC, errno.EFBIG, errno.ENOMEM)

# The bytes and items of an answer. A listing may have several hundred thousand files.
_LISTINGS = ("list", "fingerprints", "survey")
_ROOM_FOR_LISTING, _ROOM_FOR_ANSWER = (64 << 20, 4_000_000), (16 << 20, 100_000)
_MAX_ENTRIES = 1_000_000
# A file operation is not the workload, so a short `limits.timeout` meant for that does not cut it off.
_LEAST_TIMEOUT = 300.0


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
    timeout = running.plan.policy.limits.timeout
    return (yield from ask_worker(running, wanted, timeout and max(timeout, _LEAST_TIMEOUT), feed, reader))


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
    wanted["stdin"] = feed is not None
    call, path = Call(running, wanted), wanted["task"]["path"]
    reply, complaint = Capture(size), Capture(1024)
    readers = {STDOUT: reader or complaint.take, STDERR: complaint.take, REPLY: reply.take}
    with checking_reply(running):
        yield from exchange(call, feed, readers, timeout)
        outcome, reason = yield from call.conclude()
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
    shared = [str(mount.source) for mount in plan.policy.mounts if mount.mode == "rw"]
    for symlink in links_along(path):
        if any(is_within(symlink.path, source) for source in shared):
            raise OSError(errno.ELOOP, "A link that the sandbox can change is not followed", symlink.path)
    return os.path.realpath(path)


def upload(
    running: RunningSandbox,
    source: str,
    target: str,
    *,
    skipped: Container[str] = (),
    user: str | None = None,
) -> Op[list[str]]:
    """Copy a host file or tree in. Return what was left out for being neither file, directory nor link."""
    with closing(trees.pack(source, skipped)) as chunks:
        left_out = yield from request(
            running, {"action": "unpack", "path": target}, user=user, feed=Feed(chunks, blocks=True)
        )
    return checked_names(running, left_out)


def checked_names(running: RunningSandbox, answer: object) -> list[str]:
    with checking_reply(running):
        if not isinstance(answer, list) or not all(isinstance(name, str) for name in answer):
            raise Violation("a list of names is malformed")
    return answer


def download(
    running: RunningSandbox, source: str, target: str, max_bytes: int, user: str | None
) -> Op[list[str]]:
    """Copy a guest file or tree out. Return what was left out as unsafe."""
    with closing(trees.Unpacker(target, _stays_inside, _MAX_ENTRIES, max_bytes, on_host=True)) as unpacker:

        def write(data: bytes) -> Op[None]:
            yield from offload(lambda: unpacker.feed(data))

        yield from request(running, {"action": "pack", "path": source}, user=user, reader=write)
        with checking_reply(running):
            if not unpacker.complete:
                raise Violation("a tree was cut short")
    return unpacker.left_out


def _stays_inside(depth: int, target: str) -> bool:
    """Only leading `..` is allowed: after a name, which may be another link, it could lead anywhere."""
    names = [name for name in target.split("/") if name not in ("", ".")]
    climbs = names.count("..")
    return not target.startswith("/") and climbs <= depth and names[:climbs] == [".."] * climbs


def warn_left_out(names: list[str], source: str, what: str) -> None:
    if names:
        listed = printable(", ".join(name[:200] for name in names[:10])) + (
            ", ..." if len(names) > 10 else ""
        )
        caller.warn(f"Left out of the copy of {source}, as {what}: {listed}")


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
                yield from upload(running, source, mount.target, skipped=plan.not_copied(grant))
            else:
                # The target is a mount point, which can be written but not replaced.
                with open(trees.open_top(source), "rb") as file:
                    feed = Feed(iter(lambda: file.read(1 << 18), b""), blocks=True)
                    mode = os.fstat(file.fileno()).st_mode & 0o777 | 0o200
                    yield from request(
                        running, {"action": "write", "path": mount.target, "mode": mode}, feed=feed
                    )
        except OSError as error:
            is_full = error.errno in OUT_OF_ROOM
            remedy = "Raise limits.disk and limits.memory, or" if is_full else "You can"
            raise PolicyError(
                f"mounts: cannot copy {source}: {error}. {remedy} leave paths out with `exclude`."
            ) from None
