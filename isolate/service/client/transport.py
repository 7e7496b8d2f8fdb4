"""Requests to one service, on kept connections. None is ever sent twice."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import ssl
import weakref
from collections.abc import Iterator
from typing import Any

import httpx

from ... import errors
from ...errors import BackendUnavailableError, PolicyError, SandboxError, printable
from ...host import caller
from ...session.drivers.steps import Op, offload
from ...shared import Violation
from ..protocol import failures, streams, values
from ..protocol.failures import ConnectionLost
from ..protocol.operations import CALL_HEADER, HEARTBEAT_SECONDS, ROOT
from ..protocol.streams import Body
from .connections import AsyncConnection, BlockingConnection, Connection, until_closed

# The service keeps a connection for longer, so it does not close one just as we use it.
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=4)
_TIMEOUTS = {"connect": 10.0, "read": 6 * HEARTBEAT_SECONDS, "write": 600.0, "pool": 10.0}
_MOST_IDLE = 16
_LOCAL_STARTS = 3
_NOT_CONNECTED = (httpx.ConnectError, httpx.ConnectTimeout)

_transports: weakref.WeakSet[Transport] = weakref.WeakSet()
_streams: weakref.WeakKeyDictionary[Connection, Any] = weakref.WeakKeyDictionary()
# Never collected in a fork, where closing them would disturb the parent.
_inherited: list[object] = []


class Transport:
    def __init__(self, url: str | None, token: str | None) -> None:
        url = (os.environ.get("ISOLATE_URL", "").strip() or None) if url is None else url
        if url is None and token is not None:
            raise PolicyError(
                "token: give the service's `url` too, or set ISOLATE_URL. A local one needs none."
            )
        self.is_local, self.closed = url is None, False
        self.url = _checked_url("http://localhost" if url is None else url)
        self._prefix = self.url.raw_path.rstrip(b"/") + ROOT.encode()
        self._headers = [] if self.is_local else _authorization(token)
        self._options: dict[str, Any] = {"limits": _LIMITS, "verify": _tls_context(self.url.scheme)}
        self._idle: dict[bool, list[Connection]] = {False: [], True: []}
        self.handles: weakref.WeakSet[Any] = weakref.WeakSet()
        self._close_idle = weakref.finalize(self, _close_all, self._idle)
        _transports.add(self)

    def __str__(self) -> str:
        return "the local service" if self.is_local else f"the service at {self.url}"

    def close(self) -> Op[None]:
        """It is closed at once. The operation waits for the last of its connections."""
        self.closed = True
        self._close_idle()
        return until_closed()

    def send(
        self,
        method: str,
        path: str,
        arguments: dict[str, Any] | None = None,
        content: Body | None = None,
        *,
        is_async: bool,
        call: str | None = None,
    ) -> Op[Reply]:
        """`is_async` says which driver runs this. Close the reply."""
        if self.closed:
            raise SandboxError("The client is closed. Make a new one.")
        headers = [*self._headers, (b"content-type", streams.JSON if content is None else streams.STREAM)]
        if call:
            headers.append((CALL_HEADER, call.encode()))
        body = _body(b"" if arguments is None else values.encode(arguments), content)
        target = {"timeout": _TIMEOUTS, "target": self._prefix + path.encode()}
        is_gone = False  # the local service leaves when it has nothing to hold
        for starts_left in reversed(range(_LOCAL_STARTS if self.is_local else 1)):
            if self.is_local and (is_gone or not os.path.exists(self._options.get("uds", ""))):
                self._options["uds"] = yield from offload(_start_local)
            connection = self._take(is_async)
            sent = connection.content(body)
            request = httpx.Request(method, self.url, headers=headers, content=sent, extensions=target)
            try:
                return Reply(self, connection, (yield from connection.send(request)), is_async)
            except _NOT_CONNECTED as error:
                connection.close()
                if not starts_left:
                    raise self._unreachable(error) from None
                is_gone = True  # nothing has been sent
            except BaseException as error:
                connection.close()
                if isinstance(error, httpx.TransportError):
                    raise self.lost(error) from None
                raise
        raise AssertionError

    def _take(self, is_async: bool) -> Connection:
        with contextlib.suppress(IndexError):
            return self._idle[is_async].pop()
        return (AsyncConnection if is_async else BlockingConnection)(self._options)

    def give_back(self, connection: Connection, is_async: bool) -> None:
        if self.closed or len(self._idle[is_async]) >= _MOST_IDLE:
            connection.close()
        else:
            self._idle[is_async].append(connection)

    def lost(self, cause: object) -> ConnectionLost:
        return ConnectionLost(
            f"The connection to {self} was lost: {str(cause).rstrip('.') or type(cause).__name__}. The call "
            "may have run, in whole or in part, and was not sent again."
        )

    def _unreachable(self, error: Exception) -> BackendUnavailableError:
        remedy = "Check the address, and that `isolate serve` runs there."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "If you trust its certificate's authority, name that file in SSL_CERT_FILE."
        return BackendUnavailableError(f"Cannot connect to {self}: {str(error) or 'it timed out'}.", remedy)


class Reply:
    """The parts of one response. Closing it early ends the call on the service."""

    def __init__(
        self, transport: Transport, connection: Connection, response: httpx.Response, is_async: bool
    ) -> None:
        self._transport, self._response, self._is_async = transport, response, is_async
        self._connection: Connection | None = connection
        _streams[connection] = response.extensions["network_stream"]
        self._decoder = streams.Decoder()
        self._parts: collections.deque[streams.Part] = collections.deque()
        self._kind = response.headers.get("content-type", "").partition(";")[0].encode()
        self._ended = self.is_answered = False
        self.is_alive = True
        self.workdir: str | None = None  # only if a resume has moved it

    def next(self) -> Op[streams.Part]:
        """The part that has `result` is the last. An `error` is raised."""
        if self._kind not in (streams.JSON, streams.STREAM):
            raise self._foreign()
        while not self._parts:
            if self._ended:
                raise self._transport.lost("the reply was cut short")
            yield from self._read()
        part = self._parts.popleft()
        if isinstance(part, bytes):
            return part
        warn(part)
        if "result" in part or "error" in part:
            yield from self._finish(part)
        elif self._kind == streams.JSON:
            raise self._foreign()
        return part

    def _read(self) -> Op[None]:
        if not self._connection:
            raise self._transport.lost("it was closed")
        try:
            data = yield from self._connection.read()
            self._ended = not data
            self._parts += self._decoder.feed(data or b"\n" * (self._kind == streams.JSON))
        except httpx.TransportError as error:
            raise self._transport.lost(error) from None
        except Violation as violation:
            raise self._foreign(f", and {violation}") from None

    def _finish(self, last: dict[str, Any]) -> Op[None]:
        self.is_answered, self.is_alive = True, last.get("alive") is not False
        self.workdir = last.get("workdir")
        with contextlib.suppress(ConnectionLost):
            if not self._ended:
                yield from self._read()
        if self._ended and self._connection:
            self._transport.give_back(self._connection, self._is_async)
            self._connection = None
        if "error" in last:
            raise failures.rebuild(last["error"])

    def _foreign(self, more: str = "") -> SandboxError:
        return SandboxError(
            printable(
                f"The reply from {self._transport} is not isolate's: its status is "
                f"{self._response.status_code}{more}. Check the address, and any proxy on the way."
            )
        )

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def warn(part: dict[str, Any]) -> None:
    for warning in part.get("warnings", ()):
        is_weaker = warning["type"] == errors.WeakerIsolationWarning.__name__
        caller.warn(
            printable(warning["message"]), errors.WeakerIsolationWarning if is_weaker else UserWarning
        )


def _body(line: bytes, content: Body | None) -> Body:
    def joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
        yield line + b"\n"
        batch = bytearray()
        for piece in pieces:
            batch += piece
            if len(batch) >= 1 << 16:  # a tree of small files comes in very small pieces
                yield bytes(batch)
                batch.clear()
        if batch:
            yield bytes(batch)

    if content is None:
        return line
    if not isinstance(content, bytes):
        return joined(content)
    step = 1 << 18
    if len(content) <= step:
        return b"%b\n%b" % (line, content)
    return joined(content[at : at + step] for at in range(0, len(content), step))


def _checked_url(url: object) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, TypeError):
        parsed = httpx.URL(url.strip() if isinstance(url, str) else url)  # type: ignore[arg-type]
        if parsed.userinfo or parsed.query:
            raise PolicyError("url: it may have no password or query. Give the token as `token`.")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise PolicyError(f"url: cannot read {url!r}. Write it like 'https://sandboxes.example.com'.")


def _authorization(token: object) -> list[tuple[bytes, bytes]]:
    token = os.environ.get("ISOLATE_TOKEN", "") if token is None else token
    if not isinstance(token, str) or not (token := token.strip()).isascii() or not token.isprintable():
        raise PolicyError("token: it must be one line of ASCII text. Copy it again.")
    return [(b"authorization", f"Bearer {token}".encode())] if token else []


def _tls_context(scheme: str) -> ssl.SSLContext:
    """Loading the authorities takes a while, and plain HTTP has no use for them."""
    return httpx.create_ssl_context() if scheme == "https" else _trusting_nobody()


@functools.cache
def _trusting_nobody() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _start_local() -> str:
    from ..local import ensure_local

    return str(ensure_local())


def _close_all(idle: dict[bool, list[Connection]]) -> None:
    for connections in idle.values():
        while connections:
            connections.pop().close()


def _leave_to_parent() -> None:
    """A call or an unnamed sandbox lasts while its connection is open, so a fork must keep none open."""
    _inherited.extend(_streams)
    for transport in _transports:
        for connections in transport._idle.values():
            connections.clear()
    for stream in _streams.values():
        with contextlib.suppress(OSError, AttributeError), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), stream.get_extra_info("socket").fileno(), inheritable=False)
    _streams.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
