"""A guest's own HTTP or WebSocket server, at the host name PORT-ID.DOMAIN.

The server and its pages are hostile. A request for such a name never reaches the service's routes, and the
service refuses whatever a page sends to its own names.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Iterable

import h11
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.typing import Subprotocol

from ...network.streams import ChannelStream, SocketStream, race, splice
from ...session import ops
from ...session.drivers.in_loop import run_async
from ...shared.constants import MOST_CONNECTIONS
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.service import Service
from .access import TRAFFIC_HEADER, counted, ensure_running, entry_of, is_same
from .exchange import failure, until_disconnected
from .sandboxes import live_of, notes_of, using

Pairs = list[tuple[bytes, bytes]]

_PIECE = 64 * 1024
_LARGEST_MESSAGE = 16 * 2**20
_OF_ONE_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade"}
_NOT_FOR_THE_GUEST = {TRAFFIC_HEADER.encode(), b"x-access-token", b"proxy-authorization", b"expect"}
# Each would act on more than the preview's own origin.
_NOT_FROM_THE_GUEST = {b"clear-site-data", b"strict-transport-security", b"alt-svc"}
_COOKIES_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


async def serve(service: Service, port: int, id: str, scope: Scope, receive: Receive, send: Send) -> None:
    relay = _Relay(scope, receive, send)
    try:
        ops.forward.check_ports(port, 0)
        entry = entry_of(service, id)
        wishes, token = notes_of(entry)["network"], Headers(scope=scope).get(TRAFFIC_HEADER)
        if not wishes.get("allowPublicTraffic", True) and not is_same(
            token, notes_of(entry)["traffic_token"]
        ):
            raise Refusal(403, f"This preview is not public. Send the sandbox's token in {TRAFFIC_HEADER}.")
        with counted(scope, entry):
            await ensure_running(service, entry)
            headers = to_guest(
                scope["headers"], wishes.get("maskRequestHost", "").replace("${PORT}", str(port))
            )
            async with _dialled(entry, port) as guest:
                try:
                    await (relay.http if scope["type"] == "http" else relay.websocket)(guest, headers)
                except (OSError, h11.ProtocolError, WebSocketException):
                    raise Refusal(
                        502, f"The sandbox is running but port is not open, or gave no valid answer: {port}."
                    ) from None
    except Exception as error:
        response = failure(error)
        if not relay.has_begun:
            await response(scope, receive, send)


def to_guest(headers: Iterable[tuple[bytes, bytes]], host: str) -> Pairs:
    dropped = _OF_ONE_HOP | _NOT_FOR_THE_GUEST
    kept = ((name, value) for name, value in headers if name not in dropped)
    return [(name, host.encode() if host and name == b"host" else value) for name, value in kept]


def from_guest(headers: Iterable[tuple[bytes, bytes]]) -> Pairs:
    pairs = list(headers)
    dropped = _OF_ONE_HOP | _NOT_FROM_THE_GUEST
    if any(name == b"transfer-encoding" for name, _ in pairs):
        dropped |= {b"content-length"}  # it was not what framed the body
    kept = ((name, value) for name, value in pairs if name not in dropped)
    return [(name, _COOKIES_DOMAIN.sub(b"", x) if name == b"set-cookie" else x) for name, x in kept]


@contextlib.asynccontextmanager
async def _dialled(entry: Entry, port: int) -> AsyncIterator[socket.socket]:
    """One end of a socket pair, so that nothing listens on the host."""
    async with using(entry, stream=True) as sandbox:
        connection, live = (await run_async(ops.forward.reachable(sandbox._core))).connection, live_of(entry)
        if live.connections >= MOST_CONNECTIONS:
            raise Refusal(429, f"The sandbox has {MOST_CONNECTIONS} connections to its previews. Close some.")
        ours, theirs = socket.socketpair()
        loop, is_over = asyncio.get_running_loop(), asyncio.Event()

        def release() -> None:
            live.connections -= 1

        async def relay() -> None:
            with theirs:
                guest = ChannelStream(
                    connection, connection.open({"op": "dial", "port": port}, _idle), ours=True
                )
                with contextlib.suppress(OSError):
                    await race(splice(guest, SocketStream(theirs)), is_over.wait())
            guest.close(reset=True)
            await guest.closed()  # it counts until then, or an agent could make channels pile up

        live.connections += 1
        relaying = asyncio.run_coroutine_threadsafe(relay(), connection.loop)
        relaying.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(release))
        try:
            with ours:
                yield ours
        finally:
            connection.loop.call_soon_threadsafe(is_over.set)


def _idle() -> None:
    pass


class _Relay:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        self.has_begun = False

    async def http(self, guest: socket.socket, headers: Pairs) -> None:
        loop, protocol = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
        guest.setblocking(False)
        if "transfer-encoding" in Headers(scope=self._scope):
            headers.append((b"transfer-encoding", b"chunked"))
        headers.append((b"connection", b"close"))

        async def write(event: h11.Event) -> None:
            await loop.sock_sendall(guest, protocol.send(event) or b"")

        async def ask() -> None:
            with contextlib.suppress(OSError):  # the guest may have answered without reading it all
                await write(h11.Request(method=self._scope["method"], target=self._target, headers=headers))
                while (message := await self._receive())["type"] == "http.request":
                    if message["body"]:
                        await write(h11.Data(message["body"]))
                    if not message.get("more_body"):
                        await write(h11.EndOfMessage())
                        break
            await until_disconnected(self._receive)

        async def answer() -> None:
            while not isinstance(event := protocol.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    protocol.receive_data(await loop.sock_recv(guest, _PIECE))
                elif isinstance(event, h11.Response) and event.status_code < 600:
                    self.has_begun = True
                    head = {"status": event.status_code, "headers": from_guest(event.headers)}
                    await self._send({"type": "http.response.start", **head})
                elif isinstance(event, h11.Data):
                    await self._send({"type": "http.response.body", "body": event.data, "more_body": True})
                elif not isinstance(event, h11.InformationalResponse):
                    raise ConnectionResetError
                await asyncio.sleep(0)  # a fast guest must not keep the loop to itself
            await self._send({"type": "http.response.body"})

        await race(ask(), answer())

    async def websocket(self, guest: socket.socket, headers: Pairs) -> None:
        given = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        passed = [pair for pair in given if pair[0] != "host" and not pair[0].startswith("sec-websocket-")]
        async with connect(
            f"ws://{dict(given)['host']}{self._target.decode('latin-1')}",
            sock=guest,  # with which it neither dials, nor follows a redirect
            proxy=None,
            additional_headers=passed,
            user_agent_header=None,
            subprotocols=list(map(Subprotocol, self._scope["subprotocols"])) or None,
            compression=None,
            max_size=_LARGEST_MESSAGE,
            max_queue=1,
            ping_interval=None,
            close_timeout=1,
        ) as server:
            self.has_begun = True
            await self._send({"type": "websocket.accept", "subprotocol": server.subprotocol})
            await race(self._inwards(server), self._outwards(server))

    async def _inwards(self, server: ClientConnection) -> None:
        while (message := await self._receive())["type"] != "websocket.disconnect":
            if message["type"] == "websocket.receive":
                with contextlib.suppress(ConnectionClosed):  # the other direction reports it
                    await server.send(message["bytes"] if message.get("text") is None else message["text"])
        await server.close(sendable(message.get("code")))

    async def _outwards(self, server: ClientConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            async for data in server:
                await self._send(
                    {"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data}
                )
        ending = {"code": sendable(server.close_code), "reason": server.close_reason}
        with contextlib.suppress(RuntimeError):  # the client closed first
            await self._send({"type": "websocket.close", **ending})


def sendable(code: int | None) -> int:
    """Some codes only tell that none was sent."""
    return 1000 if code == 1005 else 1011 if code in (None, 1006, 1015) else code or 1011
