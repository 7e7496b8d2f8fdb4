"""Which caller a request comes from, and whether a page in a browser could have sent it."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import secrets
from collections.abc import Collection, Mapping

from starlette.requests import HTTPConnection
from starlette.types import Scope

from ..core.callers import Caller
from ..core.refusal import Refusal

CALLER = "isolate.caller"


def new_token() -> str:
    """E2B's SDKs take no other shape."""
    return f"e2b_{secrets.token_hex(24)}"


def digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def identify(headers: Mapping[bytes, bytes], callers: Mapping[bytes, Caller]) -> Caller | None:
    """Only digests are compared, so the time that it takes tells nothing of any token."""
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    token = headers.get(b"x-api-key") or (bearer.strip() if scheme.lower() == b"bearer" else b"")
    return callers.get(digest(token)) if token else None


def caller_of(connection: HTTPConnection | Scope) -> Caller:
    caller: Caller | None = connection.get(CALLER)
    if caller is None:
        raise Refusal(
            401,
            "The token is missing or wrong. Give one of the server's as Client(token=...), in ISOLATE_TOKEN "
            "or E2B_API_KEY, or as 'Authorization: Bearer TOKEN'.",
        )
    return caller


def refuse_browsers(headers: Mapping[bytes, bytes], hosts: Collection[str] | None) -> None:
    """`hosts` are the names that this server answers to, besides addresses and localhost. None is any."""
    if b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
        raise Refusal(403, "A page in a browser may not call this service. Call it from your own server.")
    if hosts is None:
        return
    host = headers.get(b"host", b"").decode("latin-1").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
    if name in ("localhost", "127.0.0.1") or name.endswith(".localhost"):
        return
    if any(name == own or (own.startswith("*.") and name.endswith(own[1:])) for own in hosts):
        return
    # A page that has pointed its own name at this machine still sends that name.
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return
    raise Refusal(
        421, "This server does not answer to that host name. Add it to `hosts` in the server's configuration."
    )
