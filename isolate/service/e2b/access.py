"""Which sandbox a request is for, and whether it has that sandbox's own token or signature."""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import hmac
import re
import time
from collections.abc import AsyncIterator, Iterator

from starlette.datastructures import Headers
from starlette.types import Scope

from ...errors import ProtocolError, SandboxClosedError
from ..core.entry import Entry
from ..core.refusal import Refusal
from ..core.service import Service
from .exchange import Exchange
from .sandboxes import KEY, USUAL_TIMEOUT, Access, is_paused, notes_of, wake

TRAFFIC_HEADER = "e2b-traffic-access-token"
# Those of E2B's daemon and of its interpreter, which the service stands in for.
OWN_PORTS = (49983, 49999)

_HOST = re.compile(r"([0-9]{1,5})-([0-9a-f]{20})\.")
_BAD_REQUESTS = (errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EFBIG)


def named_in(host: str) -> tuple[int, str] | None:
    """The port and the sandbox's id in PORT-ID.DOMAIN."""
    found = _HOST.match(host.lower())
    return (int(found[1]), found[2]) if found else None


def gone(id: str, cause: str = "It has ended, or never existed.") -> Refusal:
    """The SDKs go by this status, and by the words "was not found"."""
    return Refusal(502, f"The sandbox {id[:40]!r} was not found. {cause}")


def entry_of(service: Service, id: str) -> Entry:
    if not (entry := service.by_id(id)) or KEY not in entry.notes:
        raise gone(id)
    return entry


def is_same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())


def by_token(exchange: Exchange, *, or_traffic_token: bool = False) -> Entry:
    headers = exchange.headers
    _, in_host = named_in(headers.get("host", "")) or (0, "")
    if not (id := headers.get("e2b-sandbox-id", in_host)):
        raise Refusal(401, "Name the sandbox in E2b-Sandbox-Id, and give its token in X-Access-Token.")
    notes = notes_of(entry := entry_of(exchange.service, id))
    if is_same(headers.get("x-access-token"), notes["token"]):
        return entry
    if or_traffic_token and is_same(headers.get(TRAFFIC_HEADER), notes["traffic_token"]):
        return entry
    raise Refusal(401, "The sandbox's access token is missing or wrong. Sandbox.connect() gets it.")


def signature(token: str, path: str, operation: str, user: str, expiry: str | None) -> str:
    text = ":".join([path, operation, user, token, *filter(None, [expiry])])
    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    return f"v1_{base64.b64encode(digest).decode().rstrip('=')}"


def by_signature(exchange: Exchange, operation: str) -> Entry:
    """A signed URL does not name its sandbox, so each token is tried."""
    query = exchange.query
    path, user, expiry = query.get("path", ""), query.get("username", ""), query.get("signature_expiration")
    # With a colon in it, one signature would stand for other paths and users too.
    if len(path) + len(user) > 8192 or ":" in user or (expiry and not re.fullmatch(r"[0-9]{1,19}", expiry)):
        raise Refusal(401, "invalid signature")
    given = query["signature"].replace(" ", "+")
    for entry in exchange.service.every():
        if KEY in entry.notes and is_same(
            given, signature(notes_of(entry)["token"], path, operation, user, expiry)
        ):
            if expiry and int(expiry) < time.time():
                raise Refusal(401, "signature is already expired")
            return entry
    raise Refusal(401, "invalid signature")


def user_in(headers: Headers) -> str:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(credentials, validate=True).decode().partition(":")[0]
    except ValueError:
        raise Refusal(400, "Authorization: expected a user's name, in base64.") from None


async def ensure_running(service: Service, entry: Entry) -> None:
    notes = notes_of(entry)
    if is_paused(entry):
        if not (notes["auto_resume"] and notes["keeps_memory"]):
            raise gone(entry.id, "It is paused, and Sandbox.connect() resumes it.")
        await wake(service, entry, max(notes["timeout"], USUAL_TIMEOUT))


@contextlib.contextmanager
def counted(scope: Scope, entry: Entry) -> Iterator[None]:
    """Against the requests that the sandbox's owner may have open. Errors take E2B's statuses."""
    try:
        with scope["app"].share_of(entry.owner):
            yield
    except (SandboxClosedError, ProtocolError) as error:
        raise gone(entry.id, str(error)) from None
    except OSError as error:
        if error.errno in _BAD_REQUESTS:
            raise Refusal(400, str(error)) from None
        raise


@contextlib.asynccontextmanager
async def admitted(exchange: Exchange, entry: Entry, user: str = "") -> AsyncIterator[Access]:
    with counted(exchange.request.scope, entry):
        await ensure_running(exchange.service, entry)
        yield Access.of(entry, user)
