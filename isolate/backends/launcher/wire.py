"""Records and descriptors over a Unix stream socket, between the caller and its own helpers."""

from __future__ import annotations

import errno
import marshal
import os
import struct

from ...guest.light import socket
from ...protocol import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_SIZES = struct.Struct("II")
_DESCRIPTORS_AT_ONCE = 200


def send(peer: socket.socket, record: dict[str, Any], fds: Sequence[int] = ()) -> None:
    body = plain.encode(record)
    peer.sendall(_SIZES.pack(len(body), len(fds)) + body)
    for start in range(0, len(fds), _DESCRIPTORS_AT_ONCE):
        batch = fds[start : start + _DESCRIPTORS_AT_ONCE]
        peer.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(batch)}i", *batch))])


def send_orders(peer: socket.socket, orders: dict[str, Any], fds: Sequence[int]) -> None:
    """Orders are long, and go from the caller to its own Python. So `marshal` is safe, and far quicker."""
    send(peer, {"orders": marshal.dumps(orders)}, fds)


def receive_orders(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    record, fds = receive(peer)
    return marshal.loads(record["orders"]), fds


def receive(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raise `EOFError` if the peer has gone."""
    size, count = _SIZES.unpack(_read(peer, _SIZES.size))
    record = plain.decode_record(_read(peer, size))
    fds: list[int] = []
    while len(fds) < count:
        data, rights, flags, _ = peer.recvmsg(
            1, socket.CMSG_SPACE(4 * _DESCRIPTORS_AT_ONCE), socket.MSG_CMSG_CLOEXEC
        )
        fds += (fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed))
        if not data or flags & socket.MSG_CTRUNC:
            for fd in fds:
                os.close(fd)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) if data else EOFError
    return record, fds


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = peer.recv(size - len(data))
        if not more:
            raise EOFError
        data += more
    return data
