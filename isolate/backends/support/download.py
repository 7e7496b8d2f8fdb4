"""Fetching a runtime from its makers. Only `isolate setup` does so; a sandbox uses what is there."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import IO

import attrs

from ...errors import BackendUnavailableError, PolicyError, printable
from ...host import leftovers
from ...host.atomic_directory import replace_directory
from ...host.locks import locked
from .downloaded import home_of

_SECONDS_OF_SILENCE = 60
_CHUNK = 1 << 16
_REMEDY = "Check the network and try again, name a mirror with --url, or install the program yourself."
_OTHER_RELEASE = "Check --release and --url, or leave them out to get the pinned release."


class NotPublished(BackendUnavailableError):
    """The server answered, and has no such file."""


@attrs.frozen
class Checksum:
    """`origin` says who vouches for it."""

    algorithm: str
    value: str
    origin: str


def pinned(algorithm: str, by_machine: Mapping[str, str]) -> Checksum:
    """One from our source, which neither a mirror nor the makers' server can change."""
    machine = os.uname().machine
    if machine not in by_machine:
        raise BackendUnavailableError(
            f"isolate has no checksum of the pinned release for {machine}.",
            "Install the program yourself, or name another release with --release.",
        )
    return Checksum(algorithm, by_machine[machine], "isolate's source")


def published(algorithm: str, url: str) -> Checksum:
    with contextlib.closing(_chunks(url)) as chunks:
        words = next(chunks, b"").split()
    return Checksum(algorithm, b"".join(words[:1])[:200].decode(errors="replace").lower(), url)


@contextlib.contextmanager
def installing(name: str) -> Iterator[Path]:
    """A directory to fill. It takes the place of the program's earlier one only if all goes well."""
    home = home_of(name)
    try:
        home.parent.mkdir(exist_ok=True)
        with leftovers.temporary_directory(home.parent) as work:
            (new := Path(work, "new")).mkdir()
            yield new
            if not (new / name).is_file():
                raise BackendUnavailableError(f"The download holds no {name}.", _OTHER_RELEASE)
            with locked(home.parent.resolve()):
                replace_directory(home, new)
    except OSError as error:
        raise BackendUnavailableError(
            f"{name} could not be written to {home.parent}: {error.strerror}. Nothing was installed.",
            "If the disk is full, free some space or set ISOLATE_CACHE to another directory.",
        ) from error


def unpack_release(url: str, checksum: Checksum, target: Path, rename: Callable[[str], str | None]) -> None:
    """Take from an archive the programs to which `rename` gives a name."""
    with _verified(url, checksum, target) as file:
        try:
            with tarfile.open(fileobj=file) as archive:
                for member in archive:
                    name = rename(member.name.removeprefix("./")) if member.isfile() else None
                    if name and (content := archive.extractfile(member)):
                        write_program(content, target / name)
        except (tarfile.TarError, EOFError) as error:
            raise BackendUnavailableError(f"{url} is not an archive: {error}.", _OTHER_RELEASE) from None


def fetch_program(url: str, checksum: Checksum, path: Path) -> None:
    with _verified(url, checksum, path.parent) as file:
        write_program(file, path)


def write_program(content: IO[bytes], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as program:
        shutil.copyfileobj(content, program)
        program.flush()
        os.fchmod(program.fileno(), 0o755)
        os.fsync(program.fileno())  # or a power cut could leave an empty file in the earlier one's place


@contextlib.contextmanager
def _verified(url: str, checksum: Checksum, directory: Path) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile(dir=directory) as file, contextlib.closing(_chunks(url)) as chunks:
        file.writelines(chunks)
        file.seek(0)
        actual = hashlib.file_digest(file, checksum.algorithm).hexdigest()
        if actual != checksum.value:
            raise BackendUnavailableError(
                f"The checksum of {url} is {actual}, but {checksum.origin} gives "
                f"{printable(checksum.value) or 'none'}. Nothing was installed.",
                "Try again. If it differs again, do not trust that server: name another with --url.",
            )
        file.seek(0)
        yield file


def _chunks(url: str) -> Generator[bytes, None, None]:
    """A generator, so that a failure to store a chunk is not taken for the network's."""
    _check_transport(url)
    try:
        opener = urllib.request.build_opener(_CheckedRedirects)
        with opener.open(url, timeout=_SECONDS_OF_SILENCE) as response:
            while chunk := response.read(_CHUNK):
                yield chunk
    except (OSError, http.client.HTTPException) as error:
        cause = f"Cannot download {url}: {printable(str(error))}."
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            if error.code == http.HTTPStatus.NOT_FOUND:
                raise NotPublished(cause, _OTHER_RELEASE) from None
            raise BackendUnavailableError(cause, "Try again later, or name a mirror with --url.") from None
        raise BackendUnavailableError(cause, _REMEDY) from None


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req, fp, code, msg, headers, newurl):  # type: ignore[no-untyped-def]
        with contextlib.ExitStack() as on_refusal:
            on_refusal.callback(fp.close)
            _check_transport(newurl)
            on_refusal.pop_all()
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _check_transport(url: str) -> None:
    """A published checksum comes from the same place as the release, so only TLS vouches for the two."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "https" and (parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "::1")):
        raise PolicyError(f"--url: {printable(url)} is neither https nor on the loopback address.")
