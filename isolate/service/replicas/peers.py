"""Connections to the other replicas. Each end must show the one certificate that they all share."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from ...errors import PolicyError
from ...network.streams import cancel
from ..core.refusal import Refusal
from ..server.connections import keep_alive
from .pods import Pods

# On the port for replicas, a request without this is a replica's own. Every client's request is given it.
HOPS = "isolate-replica-hops"

_SECONDS_TO_CONNECT = 5
_SECONDS_FOR_AN_ANSWER = 10
# A replica that is slow to say how full it is should not get the sandbox, nor hold it up.
_SECONDS_FOR = {"fullness": 3}
_LONGEST_HEADER = 64 * 1024


class Away(Exception):
    """A replica cannot take a request now. Nothing was done, so it may be sent again."""


class Cut(Refusal):
    def __init__(self) -> None:
        super().__init__(
            502,
            "The connection to the replica that holds the sandbox was lost. The call may have run, in whole "
            "or in part, and was not sent again.",
        )


def tls_context(directory: Path, *, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_cert_chain(directory / "tls.crt", directory / "tls.key", password="")
        # Not the rest of a chain: its authority signs for others too.
        own, end, _ = (directory / "tls.crt").read_text("ascii", "ignore").partition(ssl.PEM_FOOTER)
        context.load_verify_locations(cadata=own + end)
    except OSError as error:
        raise PolicyError(
            f"--replicas: cannot use tls.crt and tls.key in {directory}: {error.strerror or error}. Mount a "
            "Secret there with a certificate as PEM, and its key with no password."
        ) from None
    return context


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp sends a GET, PUT or DELETE again if it sees that the connection was lost."""
    try:
        return await send(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise Away from None
    except aiohttp.ClientError:
        raise Cut from None


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    keep_alive(made)
    return made


class Peers:
    def __init__(self, pods: Pods, certificates: Path) -> None:
        self._pods, self._tls = pods, tls_context(certificates, is_server=False)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls, limit=0, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_CONNECT),
            middlewares=[_only_once],
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
            auto_decompress=False,
            max_line_size=_LONGEST_HEADER,
            max_field_size=_LONGEST_HEADER,
        ) as self.session:
            yield

    def url(self, ordinal: int, path: str, query: str = "") -> URL:
        """`path` and `query` are already quoted."""
        if not (pod := self._pods.known.get(ordinal)) or not pod.address or not pod.port:
            raise Away
        host = f"[{pod.address}]" if ":" in pod.address else pod.address
        authority = f"{host}:{pod.port}"
        return URL.build(scheme="https", authority=authority, path=path, query_string=query, encoded=True)

    def others(self) -> list[int]:
        return [ordinal for ordinal in self._pods.known if ordinal != self._pods.me]

    async def ask(self, ordinal: int, question: str, **facts: object) -> Any:
        """One of `Answers`. None if the replica gives none."""
        with contextlib.suppress(Away, Cut, aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(_SECONDS_FOR.get(question, _SECONDS_FOR_AN_ANSWER)),
                self.session.post(self.url(ordinal, f"/{question}"), json=facts) as response,
            ):
                return await response.json() if response.ok else None
        return None

    async def ask_each(self, ordinals: Iterable[int], question: str, **facts: object) -> dict[int, Any]:
        """Those that give no answer are left out."""
        asked = list(ordinals)
        answers = await asyncio.gather(*(self.ask(ordinal, question, **facts) for ordinal in asked))
        return {each: answer for each, answer in zip(asked, answers, strict=True) if answer is not None}

    async def search(self, question: str, **facts: object) -> tuple[int | None, bool]:
        """The first other replica to say yes, and whether any had given no answer."""
        asking = {asyncio.create_task(self.ask(each, question, **facts)): each for each in self.others()}
        is_unsure = False
        try:
            while asking:
                done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    ordinal = asking.pop(task)
                    if task.result():
                        return ordinal, is_unsure
                    is_unsure |= task.result() is None
            return None, is_unsure
        finally:
            await cancel(*asking)
