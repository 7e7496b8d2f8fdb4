"""DNS inside the sandbox. A name that the host allows gets a stand-in address, which leads to the proxy.

No query leaves the sandbox: the host is sent the bare name, and says yes or no.
"""

from __future__ import annotations

import struct

from ..shared.c_modules import socket
from ..shared.constants import KNOWN, MOST_LOOKUPS, STAND_IN_PREFIX, UNKNOWN
from ..shared.multiplexer import STDOUT, Channel, Multiplexer
from .loop import READ, Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HEADER = struct.Struct("!6H")
_LONGEST_QUERY, _LONGEST_LABEL, _LONGEST_NAME = 512, 63, 253
_REPLY_OR_OPCODE, _RECURSIVE_REPLY = 0xF800, 0x8180
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_ADDRESS_ON_INTERNET = b"\0\1\0\1"
_SAME_NAME = b"\xc0\x0c"
_SECONDS_VALID = 60
_REVERSE = (".in-addr.arpa", ".ip6.arpa")
# When the stand-ins are used up, the oldest go.
_MOST_NAMES = 65534
_MOST_ASKERS = 256


class Query:
    """Raise `ValueError` unless `packet` is one question (RFC 1035, section 4.1)."""

    def __init__(self, packet: bytes, sender: Any) -> None:
        if len(packet) < _HEADER.size:
            raise ValueError
        self._id, flags, questions = _HEADER.unpack_from(packet)[:3]
        labels, at = [], _HEADER.size
        while at < len(packet) and 0 < packet[at] <= _LONGEST_LABEL:
            labels.append(packet[at + 1 : at + 1 + packet[at]])
            at += 1 + packet[at]
        if flags & _REPLY_OR_OPCODE or questions != 1 or len(packet) < at + 5 or packet[at]:
            raise ValueError
        self.name = b".".join(labels).lower().decode("latin-1")
        self.sender = sender
        self._question = packet[_HEADER.size : at + 5]

    def reply(self, code: int, address: bytes = b"") -> bytes:
        """A name has an IPv4 address, and no record of any other kind."""
        record = b""
        if address and self._question.endswith(_ADDRESS_ON_INTERNET):
            record = _SAME_NAME + _ADDRESS_ON_INTERNET + struct.pack("!IH", _SECONDS_VALID, 4) + address
        return (
            _HEADER.pack(self._id, _RECURSIVE_REPLY | code, 1, bool(record), 0, 0) + self._question + record
        )


class Resolver:
    def __init__(self, loop: Loop, multiplexer: Multiplexer, bound: socket.socket) -> None:
        self._loop = loop
        self._multiplexer = multiplexer
        self._socket = bound
        self._waiting: dict[str, list[Query]] = {}
        self._names: dict[bytes, str] = {}
        self._addresses: dict[str, bytes] = {}
        self._given = 0
        bound.setblocking(False)
        loop.watch(bound.fileno(), READ, self._receive)

    def host_at(self, address: str) -> str:
        """The name that this address stands in for, or else itself."""
        return address if ":" in address else self._names.get(socket.inet_aton(address), address)

    def _receive(self) -> None:
        """All that wait, since a client asks for both kinds of address at once, and one look-up will do."""
        for _ in range(_MOST_ASKERS):
            if len(self._waiting) >= MOST_LOOKUPS:
                self._loop.unwatch(self._socket.fileno(), READ)  # the rest wait in the kernel's queue
                return
            try:
                self._ask(Query(*self._socket.recvfrom(_LONGEST_QUERY)))
            except ValueError:
                continue
            except PermissionError:  # a security module's, which would be the same for ever
                self._loop.unwatch(self._socket.fileno(), READ)
                return
            except OSError:
                return

    def _ask(self, query: Query) -> None:
        name = query.name
        if not 0 < len(name) <= _LONGEST_NAME or name.endswith(_REVERSE):
            self._send(query, _NO_SUCH_NAME)
        elif name not in self._waiting:
            self._waiting[name] = [query]
            channel = self._multiplexer.open({"op": "resolve", "name": name})
            channel.on_change = lambda: self._on_change(name, channel)
        elif len(self._waiting[name]) < _MOST_ASKERS:
            self._waiting[name].append(query)

    def _on_change(self, name: str, channel: Channel) -> None:
        if not channel.closed:
            return
        channel.on_change = None
        verdict = channel.lanes[STDOUT].buffer
        code = _NO_ERROR if verdict == KNOWN else _NO_SUCH_NAME if verdict == UNKNOWN else _SERVER_FAILURE
        address = self._stand_in(name) if code == _NO_ERROR else b""
        for query in self._waiting.pop(name):
            self._send(query, code, address)
        self._loop.watch(self._socket.fileno(), READ, self._receive)

    def _stand_in(self, name: str) -> bytes:
        if name not in self._addresses:
            self._given = self._given % _MOST_NAMES + 1
            address = STAND_IN_PREFIX + struct.pack("!H", self._given)
            self._addresses.pop(self._names.get(address, ""), None)
            self._names[address], self._addresses[name] = name, address
        return self._addresses[name]

    def _send(self, query: Query, code: int, address: bytes = b"") -> None:
        try:
            self._socket.sendto(query.reply(code, address), query.sender)
        except OSError:
            return  # as if it was lost on the way
