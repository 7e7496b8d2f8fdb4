"""The server's side of SOCKS5 (RFC 1928): CONNECT only, with no authentication."""

from __future__ import annotations

from ipaddress import ip_address

from ..policy.addresses import Target, parse_host, parse_port
from .streams import Rewound

VERSION = b"\x05"
GRANTED, FAILED, NOT_ALLOWED, UNREACHABLE = 0, 1, 2, 4

_NO_AUTHENTICATION, _NO_METHOD = b"\x00", b"\xff"
_CONNECT = 1
_NAME, _ADDRESS_SIZES = 3, {1: 4, 4: 16}


async def read_request(stream: Rewound) -> Target:
    """Raise `ValueError`, after telling the client, if it is not a request that we take."""
    if _NO_AUTHENTICATION not in await stream.take((await stream.take(2))[1]):
        await stream.write(VERSION + _NO_METHOD)
        raise ValueError("SOCKS is offered only without authentication")
    await stream.write(VERSION + _NO_AUTHENTICATION)
    version, command, _, kind = await stream.take(4)
    try:
        if version != VERSION[0] or command != _CONNECT or kind not in (_NAME, *_ADDRESS_SIZES):
            raise ValueError("of SOCKS, only CONNECT is offered")
        if kind == _NAME:
            host = (await stream.take((await stream.take(1))[0])).decode("latin-1")
        else:
            host = str(ip_address(await stream.take(_ADDRESS_SIZES[kind])))
        port = int.from_bytes(await stream.take(2))
        return Target(parse_host(host), parse_port(str(port)))
    except ValueError:
        await reply(stream, FAILED)
        raise


async def reply(stream: Rewound, code: int) -> None:
    await stream.write(VERSION + bytes([code, 0, 1]) + bytes(6))
