"""A file's content, up and down: `/files`, with the sandbox's token or a signed URL."""

from __future__ import annotations

import contextlib
import posixpath
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from ...handles.files import FileOperations
from ...session.drivers.in_loop import run_async
from ...session.drivers.steps import Notify, Op
from ...shared.messages import FileTask
from ..core.refusal import Refusal
from . import helper, uploads
from .access import admitted, by_signature, by_token, user_in
from .exchange import Exchange, reply
from .fields import unsupported
from .sandboxes import Access, using

_METADATA = "x-metadata-"
_MOST_FILES = 1000
# The file is the guest's, so a browser must never take it for a page of the service.
_INERT = {
    "content-disposition": "attachment",
    "content-security-policy": "sandbox; default-src 'none'",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "cross-origin",
    "cache-control": "no-store",
}


def _admitted(exchange: Exchange, operation: str) -> contextlib.AbstractAsyncContextManager[Access]:
    user = exchange.query.get("username", "")
    if "signature" in exchange.query:
        return admitted(exchange, by_signature(exchange, operation), user)
    return admitted(exchange, by_token(exchange), user or user_in(exchange.headers))


async def download(exchange: Exchange) -> None:
    async def send(data: bytes, *, is_last: bool = False) -> None:
        await exchange.begin("application/octet-stream", _INERT)
        await exchange.send(data, is_last=is_last)

    def pass_on(data: bytes) -> Op[None]:
        if data:
            yield Notify(send, data)

    async with _admitted(exchange, "read") as access, using(access.entry) as sandbox:
        path, most = access.path(exchange.query.get("path", "")), sandbox.policy.limits.disk
        task: FileTask = {"action": "read", "path": path, "max_bytes": most}
        reading = FileOperations(sandbox._core)._request(task, access.user, reader=pass_on)
        await exchange.while_connected(run_async(reading))
        await send(b"", is_last=True)


async def upload(exchange: Exchange) -> Response:
    """Nothing is written until the whole body has come, so a cut upload loses nothing."""
    metadata = {
        name.removeprefix(_METADATA): value
        for name, value in exchange.headers.items()
        if name.startswith(_METADATA)
    }
    async with _admitted(exchange, "write") as access, contextlib.AsyncExitStack() as cleanup:
        files = await _received(exchange, _content(exchange, access, cleanup), cleanup)
        written: list[dict[str, Any]] = []
        async with using(access.entry) as sandbox:
            for name, file in files:
                await file.seek(0)
                path = access.path(name)
                await helper.ask(sandbox, access.user, "write", path, file.size, metadata, input=file.file)
                written.append({"name": posixpath.basename(path), "type": "file", "path": path})
        return reply([entry | {"metadata": metadata} if metadata else entry for entry in written])


def _content(
    exchange: Exchange, access: Access, cleanup: contextlib.AsyncExitStack
) -> AsyncGenerator[bytes, None]:
    most, encoding = access.entry.policy.limits.disk, exchange.headers.get("content-encoding", "identity")
    if encoding not in ("identity", "gzip"):
        raise unsupported(f"The encoding {encoding[:40]!r}", "Send gzip, or the plain bytes.")
    pieces: AsyncIterator[bytes] = uploads.at_most(most, exchange.request.stream())
    if encoding == "gzip":
        pieces = uploads.at_most(most, uploads.gunzipped(pieces))
    room = cleanup.enter_context(contextlib.ExitStack())
    return uploads.reserved(exchange.service, access.entry.owner, pieces, room)


async def _received(
    exchange: Exchange, content: AsyncGenerator[bytes, None], cleanup: contextlib.AsyncExitStack
) -> list[tuple[str, UploadFile]]:
    path = exchange.query.get("path", "")
    if not exchange.headers.get("content-type", "").startswith("multipart/form-data"):
        if not path:
            raise Refusal(400, "path: this is required.")
        spool: Any = cleanup.enter_context(tempfile.SpooledTemporaryFile(uploads.STEP))  # noqa: SIM115
        file = UploadFile(spool, size=0)
        async for piece in content:
            await file.write(piece)
        return [(path, file)]
    parser = MultiPartParser(exchange.headers, content, max_files=1 if path else _MOST_FILES, max_fields=0)
    # A thousand files may be held at once.
    parser.spool_max_size = 16 * 1024
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise Refusal(400, f"The form cannot be read: {error.message}") from None
    cleanup.push_async_callback(form.close)
    files = [(path or f.filename or "", f) for f in form.getlist("file") if isinstance(f, UploadFile)]
    if not files or not all(name for name, _ in files):
        raise Refusal(400, "Send each file in a part named `file`, with its path as the file name.")
    return files
