"""The redirect as nftables rules. The numbers are those of linux/netfilter/nf_tables.h."""

from __future__ import annotations

import struct

from . import netlink
from .netlink import attribute, nested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import RedirectRule

_SUBSYSTEM = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEWTABLE, _NEWCHAIN, _NEWRULE = 0, 3, 6
_NAME = b"isolate\0"
_OUTPUT_HOOK, _NAT_PRIORITY = 3, -100
_VERDICT_REGISTER, _REGISTER = 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_META_L4PROTO, _TCP = 16, b"\x06"
_EQUAL, _AT_MOST, _AT_LEAST = 0, 3, 5
_ACCEPT = 1
# Where the destination lies in an IP header, by the size of an address.
_DESTINATION = {4: 16, 16: 24}


def install(family: int, rules: list[RedirectRule], port: int) -> None:
    hook = nested(4, _number(1, _OUTPUT_HOOK), _number(2, _NAT_PRIORITY))
    steps = [
        (_NEWTABLE, attribute(1, _NAME)),
        (_NEWCHAIN, attribute(1, _NAME) + attribute(3, _NAME) + hook + attribute(7, b"nat\0")),
        *((_NEWRULE, attribute(1, _NAME) + attribute(2, _NAME) + _rule(rule, port)) for rule in rules),
    ]
    edge = struct.pack("!BBH", 0, 0, _SUBSYSTEM)
    batch = netlink.message(_BATCH_BEGIN, 0, edge)
    for number, (kind, body) in enumerate(steps, 1):
        flags = netlink.CREATE | netlink.APPEND * (kind == _NEWRULE) | netlink.ACK * (number == len(steps))
        batch += netlink.message(_SUBSYSTEM << 8 | kind, flags, struct.pack("!BBH", family, 0, 0) + body)
    netlink.ask(netlink.NETFILTER, batch + netlink.message(_BATCH_END, 0, edge))


def _rule(rule: RedirectRule, port: int) -> bytes:
    first = rule["address"]
    last = bytes(byte | ~mask & 0xFF for byte, mask in zip(first, rule["mask"]))
    expressions = [
        _expression(b"meta", _number(1, _REGISTER), _number(2, _META_L4PROTO)),
        _compare(_EQUAL, _TCP),
        _between(_NETWORK_HEADER, _DESTINATION[len(first)], first, last),
        _between(_TRANSPORT_HEADER, 0, *map(_port, rule["source_ports"])),
        _between(_TRANSPORT_HEADER, 2, *map(_port, rule["ports"])),
    ]
    if rule["redirect"]:
        expressions += (
            _load(_REGISTER, attribute(1, _port(port))),
            _expression(b"redir", _number(1, _REGISTER)),
        )
    else:
        expressions.append(_load(_VERDICT_REGISTER, nested(2, _number(1, _ACCEPT))))
    return nested(4, *expressions)


def _between(header: int, offset: int, first: bytes, last: bytes) -> bytes:
    field = _number(1, _REGISTER), _number(2, header), _number(3, offset), _number(4, len(first))
    return _expression(b"payload", *field) + _compare(_AT_LEAST, first) + _compare(_AT_MOST, last)


def _compare(how: int, value: bytes) -> bytes:
    return _expression(b"cmp", _number(1, _REGISTER), _number(2, how), nested(3, attribute(1, value)))


def _load(register: int, data: bytes) -> bytes:
    return _expression(b"immediate", _number(1, register), nested(2, data))


def _expression(name: bytes, *fields: bytes) -> bytes:
    return nested(1, attribute(1, name + b"\0"), nested(2, *fields))


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!i", value))


def _port(port: int) -> bytes:
    return struct.pack("!H", port)
