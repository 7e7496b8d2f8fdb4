"""Sockets that behave the same whatever the caller has given to `socket.setdefaulttimeout`."""

from __future__ import annotations

import socket


def pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Both ends block. A default timeout would make them non-blocking, also in a process that gets one."""
    ends = socket.socketpair(type=kind)
    for end in ends:
        end.setblocking(True)
    return ends
