"""On gVisor: a process that gives the loopback its routes, at the start and again in each copy.

That takes CAP_NET_ADMIN, which the agent gives up. This process keeps it and no other, under an id and in a
user namespace that the workload has no power over. It takes no orders but "now".
"""

from __future__ import annotations

import errno
import os

from ..shared import libc
from ..shared.c_modules import socket
from . import confine, netlink

_CAP_NET_ADMIN = 12
_PR_SET_KEEPCAPS = 8
_OUT_OF_REACH = 65537


def start(addresses: list[bytes]) -> socket.socket:
    ours, theirs = socket.socketpair()
    if not os.fork():
        try:
            libc.close_all_but(theirs.fileno())
            _serve(theirs, addresses)
        finally:
            os._exit(0)
    theirs.close()
    return ours


def ask(helper: socket.socket) -> None:
    helper.send(b".")
    if code := (helper.recv(1) or bytes([errno.ESRCH]))[0]:
        raise OSError(code, os.strerror(code))


def _serve(agent: socket.socket, addresses: list[bytes]) -> None:
    libc.prctl(libc.PR_SET_NAME, b"isolate-routes")
    libc.prctl(_PR_SET_KEEPCAPS, 1)
    os.setresgid(_OUT_OF_REACH, _OUT_OF_REACH, _OUT_OF_REACH)
    os.setresuid(_OUT_OF_REACH, _OUT_OF_REACH, _OUT_OF_REACH)
    confine.keep_only_capabilities(1 << _CAP_NET_ADMIN)
    libc.prctl(libc.PR_SET_DUMPABLE, 0)
    while agent.recv(1):
        code = 0
        for address in addresses:
            try:
                netlink.add_to_loopback(address, 0)  # gVisor routes the address's whole subnet
            except OSError as error:
                code = code if error.errno == errno.EEXIST else error.errno or errno.EIO
        agent.send(bytes([code]))
