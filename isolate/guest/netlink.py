"""Netlink, through which a network namespace is given addresses, routes and nftables rules."""

from __future__ import annotations

import os
import struct

from ..shared.c_modules import socket

ROUTE, NETFILTER = 0, 12

REQUEST, ACK, CREATE, APPEND = 0x1, 0x4, 0x400, 0x800
_HEADER = struct.Struct("IHHII")
_ERROR, _NESTED = 2, 0x8000
_LONGEST_ANSWER, _PATIENCE = 65536, 10.0

_RTM_NEWADDR, _RTM_NEWROUTE = 20, 24
_IFA_ADDRESS, _IFA_LOCAL, _IFA_F_NODAD = 1, 2, 2
_RTA_OIF = 4
_MAIN_TABLE, _BY_BOOT, _UNICAST = 254, 3, 1
_LOOPBACK, _HOST_SCOPE = 1, 254


def family_of(address: bytes) -> socket.AddressFamily:
    return socket.AF_INET if len(address) == 4 else socket.AF_INET6


def attribute(kind: int, data: bytes) -> bytes:
    return struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def message(kind: int, flags: int, body: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body


def ask(protocol: int, messages: bytes) -> None:
    """One of `messages` asks for an `ACK`. Any failure is answered ahead of that, and is raised."""
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    try:
        kernel.settimeout(_PATIENCE)
        kernel.sendto(messages, (0, 0))
        answer = kernel.recv(_LONGEST_ANSWER)
    finally:
        kernel.close()
    if _HEADER.unpack_from(answer)[1] == _ERROR and (
        code := -struct.unpack_from("i", answer, _HEADER.size)[0]
    ):
        raise OSError(code, os.strerror(code))


def add_to_loopback(address: bytes, prefix: int) -> None:
    scope = _HOST_SCOPE if address[0] == 127 else 0
    body = struct.pack("BBBBI", family_of(address), prefix, _IFA_F_NODAD, scope, _LOOPBACK)
    body += attribute(_IFA_LOCAL, address) + attribute(_IFA_ADDRESS, address)
    ask(ROUTE, message(_RTM_NEWADDR, ACK | CREATE, body))


def route_all_to_loopback(family: int) -> None:
    body = struct.pack("8BI", family, 0, 0, 0, _MAIN_TABLE, _BY_BOOT, 0, _UNICAST, 0)
    ask(ROUTE, message(_RTM_NEWROUTE, ACK | CREATE, body + attribute(_RTA_OIF, struct.pack("I", _LOOPBACK))))
