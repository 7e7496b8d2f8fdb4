"""The redirect as a legacy iptables table, which is all that gVisor has. The layouts are ip_tables.h's."""

from __future__ import annotations

import ctypes
import struct

from ..shared.c_modules import socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import RedirectRule

_SO_SET_REPLACE = 64
# Of the five hooks, the table `nat` lacks FORWARD.
_NAT_HOOKS = 0b11011
_ACCEPT = struct.pack("i", -2)
_PORT_SPECIFIED = 2
# An empty table has a policy for each hook, and an end. The kernel hands back their counters.
_OLD_ENTRIES, _COUNTERS_SIZE = 5, 16


def open_table(family: int) -> socket.socket:
    """gVisor takes a table only through a raw socket. One of this protocol receives nothing."""
    return socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW)


def install(table: socket.socket, rules: list[RedirectRule], port: int) -> None:
    size = len(rules[0]["address"])
    policy = _entry(bytes(size), bytes(size), b"", _extension(b"", _ACCEPT))
    own = b"".join(_rule(rule, port) for rule in rules)
    end = _entry(bytes(size), bytes(size), b"", _extension(b"ERROR", b"ERROR".ljust(30, b"\0")))
    entries = 2 * policy + own + 2 * policy + end
    step = len(policy)
    starts = (0, step, 0, 2 * step, 3 * step + len(own))
    policies = (0, step, 0, 2 * step + len(own), 3 * step + len(own))
    counters = ctypes.create_string_buffer(_OLD_ENTRIES * _COUNTERS_SIZE)
    sizes = (_NAT_HOOKS, _OLD_ENTRIES + len(rules), len(entries))
    head = struct.pack(
        "32s14IP", b"nat", *sizes, *starts, *policies, _OLD_ENTRIES, ctypes.addressof(counters)
    )
    table.setsockopt(socket.IPPROTO_IP if size == 4 else socket.IPPROTO_IPV6, _SO_SET_REPLACE, head + entries)


def _rule(rule: RedirectRule, port: int) -> bytes:
    match = _extension(b"tcp", struct.pack("4H4x", *rule["source_ports"], *rule["ports"]))
    target = _extension(b"", _ACCEPT)
    if rule["redirect"]:
        is_v4 = len(rule["address"]) == 4
        kind = struct.pack("II8x", 1, _PORT_SPECIFIED) if is_v4 else struct.pack("I32x", _PORT_SPECIFIED)
        target = _extension(b"REDIRECT", kind + struct.pack("!HH", port, port))
    return _entry(rule["address"], rule["mask"], match, target)


def _entry(address: bytes, mask: bytes, match: bytes, target: bytes) -> bytes:
    """With a `match`, it is for TCP alone."""
    protocol = socket.IPPROTO_TCP if match else 0
    if len(address) == 4:
        selector, rest = struct.pack("4x4s4x4s64xH2x", address, mask, protocol), struct.Struct("4xHH20x")
    else:
        selector = struct.pack("16x16s16x16s64xHxB4x", address, mask, protocol, bool(match))
        rest = struct.Struct("4xHH24x")
    target_at = len(selector) + rest.size + len(match)
    return selector + rest.pack(target_at, target_at + len(target)) + match + target


def _extension(name: bytes, data: bytes) -> bytes:
    data += bytes(-len(data) % 8)
    return struct.pack("H30s", 32 + len(data), name) + data
