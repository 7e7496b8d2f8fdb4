"""Records and descriptors over a Unix stream socket, between the caller and its own helpers."""

from __future__ import annotations

import errno
import marshal
import os
import struct

from ....shared import libc, plain
from ....shared.c_modules import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ..messages import ChildOrders, Failure, Record

_SIZES = struct.Struct("II")
_DESCRIPTORS_AT_ONCE = 200


def send(peer: socket.socket, record: Record, fds: Sequence[int] = ()) -> None:
    body = plain.encode(record)
    message = _SIZES.pack(len(body), len(fds)) + body
    # The first descriptors go with the record, so that the peer is woken once.
    sent = peer.sendmsg([message], _rights(fds[:_DESCRIPTORS_AT_ONCE]))
    if sent < len(message):
        peer.sendall(message[sent:])
    for start in range(_DESCRIPTORS_AT_ONCE, len(fds), _DESCRIPTORS_AT_ONCE):
        peer.sendmsg([b"."], _rights(fds[start : start + _DESCRIPTORS_AT_ONCE]))


def failure_of(error: OSError) -> Failure:
    """The answer of a helper that has failed."""
    message = f"{error.strerror}: {error.filename}" if error.filename else str(error.strerror)
    return {"errno": error.errno, "message": message, "step": libc.step_of(error)}


def error_of(failure: Failure) -> OSError:
    return libc.at_step(failure["step"], OSError(failure["errno"], failure["message"]))


def _rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []


def send_orders(peer: socket.socket, orders: ChildOrders, fds: Sequence[int]) -> None:
    """Orders are long, and go from the caller to its own Python. So `marshal` is safe, and far quicker."""
    send(peer, {"orders": marshal.dumps(orders)}, fds)  # type: ignore[arg-type]


def receive_orders(peer: socket.socket) -> tuple[ChildOrders, list[int]]:
    record, fds = receive(peer)
    return marshal.loads(record["orders"]), fds


def receive_answer(peer: socket.socket) -> tuple[Any, list[int]]:
    """Raise the helper's error, if it answers with a `Failure`."""
    record, fds = receive(peer)
    if "errno" in record:
        raise error_of(record)
    return record, fds


def receive(peer: socket.socket) -> tuple[Any, list[int]]:
    """The receiver names the `Record` that it expects. Raise `EOFError` if the peer has gone."""
    fds: list[int] = []
    try:
        head, is_whole = _read_with_rights(peer, _SIZES.size, fds)
        size, count = _SIZES.unpack(head + _read(peer, _SIZES.size - len(head)))
        record = plain.decode_record(_read(peer, size))
        while is_whole and len(fds) < count:
            is_whole = _read_with_rights(peer, 1, fds)[1]
        if not is_whole:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    except BaseException:
        for fd in fds:
            os.close(fd)
        raise
    return record, fds


def _read_with_rights(peer: socket.socket, size: int, fds: list[int]) -> tuple[bytes, bool]:
    """Add the descriptors that come along to `fds`. Return the data, and whether there was room for all."""
    room = socket.CMSG_SPACE(4 * _DESCRIPTORS_AT_ONCE)
    data, rights, flags, _ = peer.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
    fds += (fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed))
    if not data:
        raise EOFError
    return data, not flags & socket.MSG_CTRUNC


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = peer.recv(size - len(data))
        if not more:
            raise EOFError
        data += more
    return data
