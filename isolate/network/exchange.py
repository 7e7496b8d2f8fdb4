"""One HTTP request and its reply, passed on as they come."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Container
from typing import NamedTuple

import h11

from ..policy.addresses import Host, Target, parse_target, spell
from .dial import HostProxy, Unreachable, describe
from .messages import Peer
from .secrets import Substitution
from .streams import cancel, splice

_URL = re.compile(rb"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_FRAMING = (b"content-length", b"transfer-encoding")
_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te upgrade".split()
)
_TO_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Origin(NamedTuple):
    target: Target
    secure: bool

    @property
    def authority(self) -> bytes:
        is_usual = self.target.port == (443 if self.secure else 80)
        return (spell(self.target.host) if is_usual else str(self.target)).encode()


class Mismatch(Exception):
    """A request names another host than the one that it is being sent to."""

    def __init__(self, named: Target) -> None:
        self.named = named


def locate(
    request: h11.Request, tunnel: Origin | None, aliases: Container[Host] = ()
) -> tuple[Origin, bytes]:
    """Where a request is for, and its path there. Raise `ValueError` if it is malformed.

    Its `Host` header may have one of the `aliases` in place of the tunnel's host.
    """
    headers = dict(request.headers)
    if all(name in headers for name in _FRAMING):
        raise ValueError("it has both a length and a transfer encoding")
    if url := _URL.fullmatch(request.target):
        secure = url[1].lower() == b"https"
        origin = Origin(parse_target(url[2].decode("latin-1"), 443 if secure else 80), secure)
        path = url[3] if url[3].startswith(b"/") else b"/" + url[3]
    elif tunnel and request.method != b"CONNECT" and request.target.startswith((b"/", b"*")):
        origin, path = tunnel, request.target
    else:
        raise ValueError("a request to a proxy must name a whole http or https URL")
    if tunnel and origin != tunnel:
        raise Mismatch(origin.target)
    if b"host" in headers:
        named = parse_target(headers[b"host"].decode("latin-1"), origin.target.port)
        if named != origin.target and not (named.host in aliases and named.port == origin.target.port):
            raise Mismatch(named)
    return origin, path


def rewrite(
    request: h11.Request, origin: Origin, path: bytes, via: HostProxy | None, secrets: Substitution
) -> h11.Request:
    """The request for the server. Its host is spelled from what was judged, not as the guest wrote it."""
    headers = [(name, secrets.fill(value)) for name, value in _end_to_end(request) if name.lower() != b"host"]
    if secrets.used:  # an echo could not be masked in a compressed reply
        headers = [header for header in headers if header[0].lower() != b"accept-encoding"]
        headers.append((b"Accept-Encoding", b"identity"))
    # Any other protocol, such as h2c, could carry requests that are never judged.
    if dict(request.headers).get(b"upgrade", b"").lower() == b"websocket":
        headers += _TO_WEBSOCKET
    if via:
        headers += via.login
        path = b"http://" + origin.authority + (b"" if path.startswith(b"*") else path)
    return h11.Request(method=request.method, target=path, headers=[(b"Host", origin.authority), *headers])


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> list[tuple[bytes, bytes]]:
    listed = b",".join(value for name, value in message.headers if name == b"connection").lower().split(b",")
    dropped = _OF_ONE_HOP.union(name.strip() for name in listed).difference(_FRAMING)
    return [header for header in message.headers.raw_items() if header[0].lower() not in dropped]


async def exchange(guest: Peer, server: Peer, request: h11.Request, secrets: Substitution) -> None:
    """Raise `Unreachable` if the server fails, and `h11.RemoteProtocolError` if the guest's body is bad."""
    await _tell(server, request)
    if not any(name in _FRAMING for name, _ in request.headers):
        await _upload(guest, server)
        switched = await _download(guest, server, secrets)
    else:
        # Side by side, since a server may answer before it has the whole body, or must ask for it.
        upload = asyncio.create_task(_upload(guest, server))
        download = asyncio.create_task(_download(guest, server, secrets))
        try:
            await asyncio.wait((upload, download), return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            switched = await download
        finally:
            await cancel(upload, download)
    if switched:
        await splice(guest.take_over(), server.take_over())


async def _tell(server: Peer, event: h11.Event) -> bool:
    """A server that has stopped reading may have said why, so a failure is left for the reader to find."""
    with contextlib.suppress(OSError):
        await server.send(event)
        return True
    return False


async def _upload(guest: Peer, server: Peer) -> None:
    while isinstance(event := await guest.receive(), h11.Data):
        if not await _tell(server, event):
            return
    await _tell(server, h11.EndOfMessage())


async def _download(guest: Peer, server: Peer, secrets: Substitution) -> bool:
    """Return whether the connection has become a WebSocket."""
    while True:
        try:
            event = await server.receive()
        except (OSError, h11.RemoteProtocolError) as error:
            raise Unreachable(describe(error)) from None
        if isinstance(event, h11.Data):
            await guest.send(h11.Data(secrets.mask_stream(event.data)))
        elif isinstance(event, h11.EndOfMessage):
            await guest.send(h11.EndOfMessage())
            return False
        else:
            headers = [(secrets.mask(name), secrets.mask(value)) for name, value in _end_to_end(event)]
            switched = server.http.their_state is h11.SWITCHED_PROTOCOL
            headers += _TO_WEBSOCKET if switched else []
            reason = secrets.mask(event.reason)
            await guest.send(type(event)(status_code=event.status_code, reason=reason, headers=headers))
            if switched:
                return True
