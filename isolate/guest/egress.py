"""The proxy's port. Each connection that comes or is redirected to it becomes a channel to the host."""

from __future__ import annotations

import errno

from ..shared.c_modules import socket
from ..shared.constants import MOST_CONNECTIONS
from ..shared.multiplexer import Multiplexer
from .loop import READ, Loop
from .loopback import Dial, Splice
from .redirect import Redirect, dialled
from .relay import Relay
from .resolver import Resolver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import ConnectRequest, ProxySettings

_BACKLOG = 1024
_PAUSE_AFTER_FAILURE = 0.1


class ProxyListener:
    def __init__(
        self, loop: Loop, multiplexer: Multiplexer, settings: ProxySettings, redirect: Redirect | None
    ) -> None:
        for path, text in settings["files"].items():
            with open(path, "x") as file:
                file.write(text)
        self._loop = loop
        self._multiplexer = multiplexer
        self._open = 0
        self._resolver = Resolver(loop, multiplexer, redirect.dns) if redirect and redirect.dns else None
        self._sockets = [_listen(socket.AF_INET, "127.0.0.1", settings["port"])]
        if redirect and socket.AF_INET6 in redirect.families:
            try:
                self._sockets.append(_listen(socket.AF_INET6, "::1", settings["port"]))
            except OSError as error:  # IPv6 is switched off
                redirect.refusal = error.errno or errno.EIO
        self._watch()

    def _watch(self) -> None:
        for listening in self._sockets if self._open < MOST_CONNECTIONS else ():
            self._loop.watch(listening.fileno(), READ, lambda ready=listening: self._accept(ready))  # type: ignore[misc]

    def _accept(self, listening: socket.socket) -> None:
        for each in self._sockets:
            self._loop.unwatch(each.fileno(), READ)
        try:
            client = socket.socket(listening.family, socket.SOCK_STREAM, 0, listening._accept()[0])  # type: ignore[attr-defined]
        except OSError:  # out of descriptors, most likely
            self._loop.call_later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        self._open += 1
        if target := dialled(client):
            self._serve_plain(client, *target)
        else:
            self._relay(client, {"op": "connect"})
        self._watch()

    def _serve_plain(self, client: socket.socket, address: str, port: int) -> None:
        """On a port of the loopback that is listed, a server of the sandbox's own still comes first."""
        host = self._resolver.host_at(address) if self._resolver else address

        def carry_on(own_server: socket.socket | None) -> None:
            if own_server:
                Splice(self._loop, client, own_server)
                self._on_done()
            else:
                self._relay(client, {"op": "connect", "host": host, "port": port})

        if host == address and (address.startswith("127.") or address == "::1"):
            Dial(self._loop, [address], port, carry_on, unredirected=True)
        else:
            carry_on(None)

    def _relay(self, client: socket.socket, request: ConnectRequest) -> None:
        Relay(self._loop, client, self._multiplexer.open(request), self._on_done)

    def _on_done(self) -> None:
        self._open -= 1
        self._watch()


def _listen(family: int, address: str, port: int) -> socket.socket:
    listening = socket.socket(family)
    listening.bind((address, port))
    listening.listen(_BACKLOG)
    listening.setblocking(False)
    return listening
