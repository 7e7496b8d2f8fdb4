"""One connection from the guest to the proxy: HTTP requests, or a tunnel by CONNECT, SOCKS5 or plain TCP."""

from __future__ import annotations

import asyncio
import contextlib
import http
import re
import ssl
from collections.abc import AsyncIterator

import h11

from ..policy.addresses import LOCALHOST, Host, Target, parse_host, parse_port, parse_target
from ..policy.rules import WEB_PORTS
from . import hello, socks
from .dial import Dialer, Route, Unreachable, Upstream, describe
from .exchange import Mismatch, Origin, exchange, locate, rewrite
from .gate import Gate, Refused
from .messages import Peer
from .secrets import Substitution
from .streams import ByteStream, Rewound, TlsStream, race, splice

# For a request's head or a handshake, from its first byte.
HEAD_TIMEOUT = 30.0

_LOOKS_LIKE_HTTP = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE) (/|https?://)")


class ClientConnection:
    """`impostor` serves as the hosts that have secrets. `route` is where the connection leads just now."""

    def __init__(self, gate: Gate, dialer: Dialer, impostor: ssl.SSLContext | None) -> None:
        self.route: Route | None = None
        self._gate = gate
        self._dialer = dialer
        self._impostor = impostor
        self._aliases: tuple[Host, ...] = ()
        self._upstream: Upstream | None = None
        self._server: tuple[Origin, Peer] | None = None

    async def serve(self, stream: ByteStream, dialled: tuple[str, int] | None = None) -> None:
        """Return after an orderly end, a refusal included. After an exception, the stream is to be reset.

        A plain connection comes with the host and port that the guest says were `dialled`.
        """
        guest = Rewound(stream)
        try:
            with contextlib.suppress(EOFError, Refused):
                if dialled:
                    await self._serve_plain(guest, *dialled)
                elif (await guest.peek(1)).startswith(socks.VERSION):
                    await self._serve_socks(guest)
                else:
                    await self._serve_http(guest, None)
        except BaseException:
            self._hang_up(reset=True)
            raise
        self._hang_up()

    def _hang_up(self, *, reset: bool = False) -> None:
        if self._upstream:
            self._upstream.socket.close(reset=reset)
        self._upstream = self._server = None

    @contextlib.asynccontextmanager
    async def _parsing(self, target: Target | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(HEAD_TIMEOUT):
                yield
        except TimeoutError:
            self._gate.refuse(target, "malformed", "it did not arrive in time")
        except ValueError as error:
            self._gate.refuse(target, "malformed", str(error))
        except Mismatch as mismatch:
            self._gate.refuse(mismatch.named, "mismatch")

    async def _dial(self, target: Target, *, plain: bool = False) -> Upstream:
        self._hang_up()
        self.route = None
        if link := self._gate.peers.get(target.host):  # from a program that does not heed `no_proxy`
            try:
                stream = link.dial(target.port)
            except ConnectionRefusedError as error:
                raise Unreachable(describe(error)) from None
            self._upstream = Upstream(stream, stream)
            return self._upstream
        self.route = await self._gate.route(target, plain=plain)
        try:
            self._upstream = await self._dialer.open(self.route, plain=plain)
        except Unreachable as problem:
            self._gate.log("allowed", target, f"but could not reach it: {problem}")
            raise
        return self._upstream

    async def _serve_plain(self, guest: Rewound, host: str, port: int) -> None:
        """The protocol is unknown, so a reset is the only way to say no."""
        try:
            async with self._parsing(None):
                target = self._gate.named(Target(parse_host(host), parse_port(str(port))))
            upstream = await self._dial(target)
        except (Refused, Unreachable):
            raise ConnectionResetError from None
        self._aliases = LOCALHOST if target.host in LOCALHOST else ()
        await self._serve_tunnel(guest, upstream, target)

    async def _serve_socks(self, guest: Rewound) -> None:
        async with self._parsing(None):
            target = await socks.read_request(guest)
        try:
            upstream = await self._dial(target)
        except (Refused, Unreachable) as problem:
            await socks.reply(guest, socks.NOT_ALLOWED if isinstance(problem, Refused) else socks.UNREACHABLE)
            return
        await socks.reply(guest, socks.GRANTED)
        await self._serve_tunnel(guest, upstream, target)

    async def _serve_tunnel(self, guest: Rewound, upstream: Upstream, target: Target) -> None:
        """Look at how the guest begins, to hold it to its target and to add its secrets."""
        if target.host in self._gate.peers:
            await splice(guest, upstream.stream)
            return
        self._gate.log("allowed", target, "a tunnel")
        server = Rewound(upstream.stream)
        is_web = target.port in WEB_PORTS
        # In SSH, SMTP and others, the server speaks first.
        if not is_web and not (await race(_first_word(guest), _first_word(server)))[0]:
            await splice(guest, server)
            return
        self._upstream = Upstream(server, upstream.socket)
        opening = await guest.peek(1)
        if opening.startswith(hello.HANDSHAKE) and (is_web or b"\x03".startswith(opening[1:2])):
            await self._serve_tls(guest, server, target)
        elif is_web or _LOOKS_LIKE_HTTP.match(opening):
            await self._serve_http(guest, Origin(target, secure=False))
        else:
            await splice(guest, server)

    async def _serve_tls(self, guest: Rewound, server: ByteStream, target: Target) -> None:
        async with self._parsing(target):
            name = await hello.server_name(guest)
            if name is None and isinstance(target.host, str) and target.port in WEB_PORTS:
                raise ValueError("the TLS hello names no server")
            if name is not None and parse_host(name) not in (target.host, *self._aliases):
                raise Mismatch(Target(parse_host(name), target.port))
            opened = self._impostor if self._gate.secrets_for(target) else None
            inner = opened and await TlsStream(guest, opened).shake_hands()
        if inner:
            await self._serve_http(inner, Origin(target, secure=True))
            await inner.end()
        else:
            await splice(guest, server)

    async def _serve_http(self, stream: ByteStream, tunnel: Origin | None) -> None:
        lookahead = Rewound(stream)
        guest = Peer(h11.SERVER, lookahead)
        try:
            try:
                while guest.http.trailing_data[0] or await _first_word(lookahead):
                    await self._serve_request(guest, tunnel)
                    if not guest.reuse():
                        return
            except h11.RemoteProtocolError:
                self._gate.refuse(
                    tunnel and tunnel.target, "malformed", "it is not HTTP, or its head is too long"
                )
        except Refused as refusal:
            status = {"malformed": 400, "certificate": 502}.get(refusal.denial.reason, 403)
            await _apologise(guest, status, str(refusal))
        except Unreachable as problem:
            await _apologise(guest, 502, f"The host is allowed, but could not be reached: {problem}.")

    async def _serve_request(self, guest: Peer, tunnel: Origin | None) -> None:
        async with self._parsing(tunnel and tunnel.target):
            request = await guest.receive()
            wants_tunnel = request.method == b"CONNECT" and not tunnel
            if wants_tunnel:
                target = parse_target(request.target.decode("latin-1"))
                if not isinstance(await guest.receive(), h11.EndOfMessage):
                    raise ValueError("CONNECT cannot have a body")
            else:
                origin, path = locate(request, tunnel, self._aliases)
        if wants_tunnel:
            upstream = await self._dial(target)
            await guest.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
            await self._serve_tunnel(guest.take_over(), upstream, target)
            return
        server = await self._server_for(origin, in_tunnel=bool(tunnel))
        assert self._upstream
        # The guest must not be able to have a secret for HTTPS sent in the clear.
        is_downgrade = origin.target.port == 443 and not origin.secure
        secrets = Substitution(() if is_downgrade else self._gate.secrets_for(origin.target))
        onward = rewrite(request, origin, path, self._upstream.via, secrets)
        self._gate.log("allowed", origin.target, ", with ".join(["a request", *sorted(secrets.used)]))
        await exchange(guest, server, onward, secrets)

    async def _server_for(self, origin: Origin, *, in_tunnel: bool) -> Peer:
        """The last request's connection if it will do, or a tunnel's that is yet unused, or a new one."""
        upstream = self._upstream
        if upstream and self._server:
            last, server = self._server
            is_idle = server.reuse() and not server.http.trailing_data[0] and upstream.socket.is_quiet()
            if last == origin and is_idle:
                return server
        if not upstream or self._server or not upstream.socket.is_quiet():
            upstream = await self._dial(origin.target, plain=not origin.secure and not in_tunnel)
        try:
            stream = (
                await self._dialer.secure(upstream.stream, origin.target.host)
                if origin.secure
                else upstream.stream
            )
        except ssl.SSLCertVerificationError as error:
            self._gate.refuse(origin.target, "certificate", error.verify_message)
        except OSError as error:
            raise Unreachable(describe(error)) from None
        self._server = origin, Peer(h11.CLIENT, stream)
        return self._server[1]


async def _first_word(stream: Rewound) -> bool:
    """Wait until there is something to read, or never will be."""
    try:
        return bool(await stream.peek(1))
    except EOFError:
        return False


async def _apologise(guest: Peer, status: int, text: str) -> None:
    if guest.http.our_state is h11.SWITCHED_PROTOCOL:
        return
    if guest.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        raise ConnectionAbortedError  # half a reply has gone, and must not pass for a whole one
    body = f"isolate: {text}\n".encode()
    headers = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), ("Connection", "close")]
    await guest.send(h11.Response(status_code=status, reason=http.HTTPStatus(status).phrase, headers=headers))
    with contextlib.suppress(h11.LocalProtocolError):  # the reply to HEAD has no body
        await guest.send(h11.Data(body), h11.EndOfMessage())
