"""Sockets that behave the same whatever the caller has given to `socket.setdefaulttimeout`."""

from __future__ import annotations

import socket

# Room for a lane's window, so that bulk need not wait in mid-frame. It is a ceiling, and takes no memory.
_SEND_BUFFER = 1024 * 1024


def pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Ours and theirs. Both block, which a default timeout would undo, also in a process that gets one."""
    ends = socket.socketpair(type=kind)
    for end in ends:
        end.setblocking(True)
    ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return ends
