"""ADD of a URL. A sandbox fetches it, so it gets just as far as the build's `network` lets it."""

from __future__ import annotations

import email.utils
import hashlib
import posixpath
import tempfile
import urllib.parse
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO

from ..images.image import Defect
from ..images.originals import Attributes
from ..images.packing import Item
from ..images.streams import CHUNK
from ..session.calls.exchange import Capture
from ..session.calls.results import Streams
from ..session.drivers.steps import Op, offload
from ..session.ops import arguments
from ..session.ops.execute import finish
from ..session.session import Session
from .options import Options

_PROGRAM = """
import shutil, sys, urllib.request
try:
    with urllib.request.urlopen(sys.argv[1]) as reply:
        shutil.copyfileobj(reply, sys.stdout.buffer)
        if reply.length:
            sys.exit("the reply was cut short")
        sys.stderr.write(reply.headers.get("Last-Modified", ""))
except Exception as error:
    sys.exit(str(error))
"""


class _ToFile(Capture):
    def __init__(self, file: IO[bytes], room: int) -> None:
        super().__init__(0)
        self._file, self._room = file, room
        self.hash = hashlib.sha256()

    def take(self, data: bytes) -> Op[None]:
        if self._file.tell() + len(data) > self._room:
            raise Defect("the download is larger than limits.disk", "Raise that.")
        self.hash.update(data)
        yield from offload(lambda: self._file.write(data))


def download(options: Options, url: str, checksum: str, cleanup: ExitStack) -> Op[tuple[str, Item]]:
    """The file's name, which may be empty, and the file. It can be read until `cleanup` closes."""
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError as error:
        raise Defect(f"the URL is malformed ({error})", "Correct it.") from None
    if not options.policy.network.allow:
        raise Defect("the build has no network", f"Allow {parts.hostname!r} in `network`, or with --allow.")
    file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    body = _ToFile(file, options.policy.limits.disk)
    session = Session(options.backend, options.policy)
    try:
        request = arguments.command(options.policy, ["python", "-I", "-c", _PROGRAM, url], None, None, None)
        request["programs"] = session.plan.pythons
        result = yield from finish(
            session, request, Streams(None, body, Capture(2000)), arguments.FROM_POLICY, None
        )
    finally:
        yield from session.close()
    if not result.ok:
        raise Defect(
            f"the download failed: {result.stderr.strip() or result.reason}", result.hint or "Check the URL."
        )
    if checksum not in ("", found := f"sha256:{body.hash.hexdigest()}"):
        raise Defect(f"the download has the checksum {found}", "Check the URL and --checksum.")
    modified = 0
    with suppress(ValueError, OverflowError):
        modified = min(int(email.utils.parsedate_to_datetime(result.stderr).timestamp()), 1 << 32)

    def content() -> Iterator[bytes]:
        file.seek(0)
        return iter(lambda: file.read(CHUNK), b"")

    name = posixpath.basename(urllib.parse.unquote(parts.path))
    item = Item("", "file", Attributes(0, 0, 0o600), modified, file.tell(), content=content)
    return "" if name in (".", "..") or "\0" in name else name, item
