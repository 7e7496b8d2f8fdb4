"""Reaching a server from the host: directly, or through the proxy that the host itself is behind."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Sequence
from ipaddress import ip_network

import attrs
import h11

from ..errors import UnsupportedError
from ..policy.addresses import Address, Host, Target, parse_address, parse_host
from . import trust
from .messages import Peer
from .peers import PeerStream
from .streams import ByteStream, SocketStream, TlsStream, cancel

_CONNECT_TIMEOUT = 30.0
# How long one address has before the next is tried too (RFC 8305).
_HEAD_START = 0.25
_MOST_ADDRESSES = 8
# The resolver's threads are shared, so one sandbox's slow names must not take them all.
_LOOKUPS_AT_ONCE = 2


class Unreachable(Exception):
    """The text may be shown to the guest."""


@attrs.frozen
class Route:
    """A target that is allowed, and the addresses that were checked. With none, the host's proxy looks."""

    target: Target
    addresses: tuple[Address, ...] = ()
    pinned: bool = False


@attrs.frozen
class HostProxy:
    target: Target
    secure: bool
    login: tuple[tuple[bytes, bytes], ...] = attrs.field(repr=False)

    @classmethod
    def parse(cls, url: str) -> HostProxy:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            usual_port = {"http": 80, "https": 443}[parts.scheme]
            target = Target(parse_host(parts.hostname or ""), parts.port or usual_port)
        except (KeyError, ValueError):
            raise UnsupportedError(
                "network: the host's own proxy, in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY, has to be a URL "
                "such as http://proxy.example.com:3128, or the same with https."
            ) from None
        pair = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        login = ((b"Proxy-Authorization", b"Basic " + base64.b64encode(pair)),) if parts.username else ()
        return cls(target, parts.scheme == "https", login)


@attrs.frozen
class Upstream:
    """A connection. With `via`, it ends at that proxy, which takes plain HTTP requests for whole URLs."""

    stream: ByteStream
    socket: SocketStream | PeerStream
    via: HostProxy | None = None


def look_up(name: str) -> list[Address]:
    """It blocks."""
    answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(parse_address(str(answer[4][0]).partition("%")[0]) for answer in answers))


async def connect(address: Address, port: int) -> socket.socket:
    with contextlib.ExitStack() as cleanup:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        connection = cleanup.enter_context(socket.socket(family))
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
        cleanup.pop_all()
    return connection


class Dialer:
    """One sandbox's. The host's settings are read when it is made."""

    def __init__(self) -> None:
        self.certificates = trust.host_certificates()
        settings = urllib.request.getproxies()
        urls = {scheme: settings.get(scheme) or settings.get("all") for scheme in ("http", "https")}
        self._proxies = {scheme: HostProxy.parse(url) for scheme, url in urls.items() if url}
        self._exceptions = settings.get("no", "")
        self._context: ssl.SSLContext | None = None
        self._lookups: dict[str, asyncio.Future[list[Address]]] = {}

    def proxy_for(self, route: Route, *, plain: bool) -> HostProxy | None:
        proxy = self._proxies.get("http" if plain else "https")
        # To a proxy, loopback would mean its own.
        if not proxy or any(address.is_loopback for address in route.addresses):
            return None
        if urllib.request.proxy_bypass_environment(str(route.target), {"no": self._exceptions}):  # type: ignore[attr-defined]
            return None
        for entry in self._exceptions.split(","):
            with contextlib.suppress(ValueError):
                if any(address in ip_network(entry.strip(), strict=False) for address in route.addresses):
                    return None
        return proxy

    async def resolve(self, host: Host) -> tuple[Address, ...]:
        """Nothing, if the name is unknown."""
        if not isinstance(host, str):
            return (host,)
        while host not in self._lookups and len(self._lookups) >= _LOOKUPS_AT_ONCE:
            await asyncio.wait(self._lookups.values(), return_when=asyncio.FIRST_COMPLETED)
        if host not in self._lookups:
            self._lookups[host] = asyncio.get_running_loop().run_in_executor(None, _answers, host)
            self._lookups[host].add_done_callback(lambda _: self._lookups.pop(host))
        return tuple(await asyncio.shield(self._lookups[host]))

    async def open(self, route: Route, *, plain: bool = False) -> Upstream:
        """`plain` says that the connection is for unencrypted HTTP requests."""
        proxy = self.proxy_for(route, plain=plain)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                if proxy:
                    return await self._through(proxy, route, plain)
                stream = await _connect_to_any(route.addresses, route.target.port)
                return Upstream(stream, stream)
        except (OSError, h11.ProtocolError) as error:
            raise Unreachable(("the host's own proxy failed: " if proxy else "") + describe(error)) from None

    async def secure(self, stream: ByteStream, host: Host) -> TlsStream:
        """Raise `ssl.SSLCertVerificationError` unless the server proves to be `host`."""
        if not self._context:
            loop = asyncio.get_running_loop()
            self._context = await loop.run_in_executor(None, trust.client_context, self.certificates)
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            return await TlsStream(stream, self._context, str(host)).shake_hands()

    async def _through(self, proxy: HostProxy, route: Route, plain: bool) -> Upstream:
        with contextlib.ExitStack() as cleanup:
            raw = await _connect_to_any(await self.resolve(proxy.target.host), proxy.target.port)
            cleanup.callback(raw.close)
            stream: ByteStream = await self.secure(raw, proxy.target.host) if proxy.secure else raw
            upstream = Upstream(stream, raw, proxy)
            if route.pinned or not plain:
                target = Target(route.addresses[0], route.target.port) if route.pinned else route.target
                upstream = Upstream(await _tunnel(stream, proxy, target), raw)
            cleanup.pop_all()
        return upstream


def describe(error: Exception) -> str:
    """In words of our own, or of the system's. A parser's would quote the server."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionError) or type(error) is OSError:
        return os.strerror(error.errno) if error.errno else "it hung up"
    return "it hung up, or its reply was malformed"


def _answers(name: str) -> list[Address]:
    try:
        return look_up(name)
    except OSError:
        return []


async def _tunnel(stream: ByteStream, proxy: HostProxy, target: Target) -> ByteStream:
    peer, authority = Peer(h11.CLIENT, stream), str(target).encode()
    request = h11.Request(method="CONNECT", target=authority, headers=[(b"Host", authority), *proxy.login])
    await peer.send(request, h11.EndOfMessage())
    while isinstance(reply := await peer.receive(), h11.InformationalResponse):
        pass
    if reply.status_code // 100 != 2:
        raise Unreachable(f"the host's own proxy answered {reply.status_code}")
    return peer.take_over()


async def _connect_to_any(addresses: Sequence[Address], port: int) -> SocketStream:
    if not addresses:
        raise Unreachable("the name is unknown")
    if len(addresses) == 1:
        return SocketStream(await connect(addresses[0], port))
    # The families take turns, since a host often has a route for only one.
    turns = {
        address: [a.version for a in addresses[:n]].count(address.version)
        for n, address in enumerate(addresses)
    }
    waiting = sorted(turns, key=turns.__getitem__)[:_MOST_ADDRESSES]
    attempts: list[asyncio.Task[None]] = []
    connected: list[socket.socket] = []

    async def attempt(address: Address) -> None:
        connected.append(await connect(address, port))

    try:
        try:
            while not connected:
                if waiting:
                    attempts.append(asyncio.create_task(attempt(waiting.pop(0))))
                running = [task for task in attempts if not task.done()]
                if not running:
                    attempts[0].result()
                await asyncio.wait(running, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*attempts)
        return SocketStream(connected.pop(0))
    finally:
        for loser in connected:
            loser.close()
