"""The server name in a TLS ClientHello (RFC 8446, section 4.1.2), read without taking it off the stream."""

from __future__ import annotations

from .streams import Rewound

HANDSHAKE = b"\x16"

_CLIENT_HELLO, _SERVER_NAME = 1, b"\0\0"
_RECORD_HEADER, _MESSAGE_HEADER, _VERSION_AND_RANDOM = 5, 4, 34
_LONGEST, _MOST_RECORDS, _MOST_EXTENSIONS = 32 * 1024, 64, 128


async def server_name(stream: Rewound) -> str | None:
    """Raise `ValueError` unless the stream begins with a well-formed hello."""
    message, at = b"", 0
    for _ in range(_MOST_RECORDS):
        header = (await stream.peek(at + _RECORD_HEADER))[at : at + _RECORD_HEADER]
        start, at = at + _RECORD_HEADER, at + _RECORD_HEADER + int.from_bytes(header[3:])
        if header[:1] != HANDSHAKE or at > _LONGEST:
            break
        message += (await stream.peek(at))[start:at]
        if len(message) >= _MESSAGE_HEADER + int.from_bytes(message[1:_MESSAGE_HEADER]):
            return _name_in(message)
    raise ValueError("the TLS hello is malformed or too long")


def _name_in(message: bytes) -> str | None:
    if message[0] != _CLIENT_HELLO:
        raise ValueError("TLS must begin with a hello")
    rest = _vector(message[1:], 3)[0][_VERSION_AND_RANDOM:]
    for width in (1, 2, 1):  # the session id, the ciphers and the compression methods
        rest = _vector(rest, width)[1]
    extensions = _vector(rest, 2)[0] if rest else b""
    found: dict[bytes, bytes] = {}
    while extensions:
        kind = extensions[:2]
        if kind in found or len(found) == _MOST_EXTENSIONS:
            raise ValueError("the TLS hello repeats an extension, or has too many")
        found[kind], extensions = _vector(extensions[2:], 2)
    if _SERVER_NAME not in found:
        return None
    name, others = _vector(_vector(found[_SERVER_NAME], 2)[0][1:], 2)
    if others:
        raise ValueError("the TLS hello names several servers")
    return name.decode("latin-1")


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that begins with its own length."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("the TLS hello is malformed")
    return data[width:end], data[end:]
