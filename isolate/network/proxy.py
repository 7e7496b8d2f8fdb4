"""One sandbox's egress proxy. It has no port on the host: each connection is a channel from the agent."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
import time

import h11

from ..plan import Plan, proxy_settings
from ..policy.rules import Rules
from ..shared import Violation
from ..shared.checking import checked
from ..shared.constants import KNOWN, MOST_CONNECTIONS, MOST_LOOKUPS, UNKNOWN
from ..shared.messages import ConnectRequest, ProxySettings, ResolveRequest
from ..shared.multiplexer import Channel
from .channels import Channels
from .client_connection import ClientConnection
from .dial import Dialer
from .gate import Gate
from .peers import Link
from .streams import ChannelStream, cancel, race

# A model can think for ten minutes before the first byte of its reply.
IDLE_TIMEOUT = 15 * 60.0


class Proxy:
    """Making one blocks. Its coroutines are for the reactor."""

    def __init__(self, plan: Plan, original: Proxy | None = None) -> None:
        """A running copy of a sandbox already trusts the authority of its `original`."""
        self._dialer = Dialer()
        self.gate = Gate(plan.id, plan.policy, self._dialer)
        self._clients: dict[asyncio.Task[None], ClientConnection] = {}
        self._has_way_out = bool(plan.policy.network.allow)
        self._lookups: set[asyncio.Task[None]] = set()
        self._certificates: str = self._dialer.certificates
        self._impostor: ssl.SSLContext | None = None
        if original:
            self._certificates, self._impostor = original._certificates, original._impostor
            self.gate.rules = original.gate.rules
        elif hosts := {host for rule, _ in self.gate.secrets if (host := rule.only_host) is not None}:
            from .authority import issue

            authority, self._impostor = issue(plan.id, hosts)
            self._certificates += authority

    def agent_setup(self) -> ProxySettings:
        files = proxy_settings.files(self._certificates) if self._has_way_out else {}
        return {"port": proxy_settings.PROXY_PORT, "files": files}

    def attach(self, connection: Channels) -> None:
        def accept(channel: Channel) -> None:
            dialled = _dialled(checked(ConnectRequest, channel.request))
            client = ClientConnection(self.gate, self._dialer, self._impostor)
            stream = ChannelStream(connection, channel, ours=False)
            if dialled and (link := self.gate.peers.get(dialled[0])):
                task = connection.loop.create_task(_serve_peer(link, stream, dialled[1]))
            else:
                task = connection.loop.create_task(_serve(client, stream, dialled))
            self._clients[task] = client
            task.add_done_callback(self._clients.pop)

        def resolve(channel: Channel) -> None:
            name = checked(ResolveRequest, channel.request)["name"]
            stream = ChannelStream(connection, channel, ours=False)
            task = connection.loop.create_task(_answer(self.gate, stream, name))
            self._lookups.add(task)
            task.add_done_callback(self._lookups.discard)

        connection.accept("connect", accept, MOST_CONNECTIONS)
        connection.accept("resolve", resolve, MOST_LOOKUPS)

    async def restrict(self, rules: Rules) -> None:
        self.gate.rules = self.gate.rules.narrowed(rules)
        doomed = []
        for task, client in self._clients.items():
            if client.route and (reason := self.gate.objection(client.route)):
                self.gate.record(client.route.target, reason, "an open connection was closed")
                doomed.append(task)
        await cancel(*doomed)

    async def close(self) -> None:
        await cancel(*self._clients, *self._lookups)


def _dialled(request: ConnectRequest) -> tuple[str, int] | None:
    if len(request) == 1:
        return None
    if request.keys() != {"op", "host", "port"} or not 0 <= request["port"] < 65536:
        raise Violation("a connection to the proxy came with arguments that are not a host and a port")
    return request["host"], request["port"]


async def _answer(gate: Gate, stream: ChannelStream, name: str) -> None:
    try:
        with contextlib.suppress(OSError):
            await stream.write(KNOWN if await gate.knows(name) else UNKNOWN)
    finally:
        stream.close(reset=False)


async def _serve(client: ClientConnection, stream: ChannelStream, dialled: tuple[str, int] | None) -> None:
    orderly = False
    try:
        with contextlib.suppress(OSError, h11.ProtocolError):
            orderly = (await race(client.serve(stream, dialled), _abandoned(stream)))[0]
    finally:
        stream.close(reset=not orderly)


async def _serve_peer(link: Link, stream: ChannelStream, port: int) -> None:
    orderly = False
    try:
        with contextlib.suppress(OSError):
            await link.relay(stream, port)
            orderly = True
    finally:
        stream.close(reset=not orderly)


async def _abandoned(stream: ChannelStream) -> None:
    while (left := stream.last_active + IDLE_TIMEOUT - time.monotonic()) > 0:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left):
                await stream.broken()
            # What the guest wrote before its socket failed may still be on its way to the server.
            seen = stream.last_active
            await asyncio.sleep(0.1)
            if seen == stream.last_active:
                return
