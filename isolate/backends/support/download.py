"""Fetching a runtime from its makers. Only `isolate setup` does so; a sandbox uses what is there."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ...errors import BackendUnavailableError, PolicyError, printable
from ...host import leftovers
from .downloaded import home_of

_SECONDS_OF_SILENCE = 60
_LONGEST_CHECKSUM_FILE = 4096
_REMEDY = "Check the network and try again, name a mirror with --url, or install the program yourself."


@contextlib.contextmanager
def installing(name: str) -> Iterator[Path]:
    """A directory to fill. It takes the place of the program's earlier one only if all goes well."""
    home = home_of(name)
    home.parent.mkdir(exist_ok=True)
    with leftovers.temporary_directory(home.parent) as work:
        (new := Path(work, "new")).mkdir()
        yield new
        if not (new / name).is_file():
            raise BackendUnavailableError(f"The download holds no {name}.", _REMEDY)
        if home.exists():
            home.rename(Path(work, "old"))
        new.rename(home)


def unpack_release(
    url: str, checksum_suffix: str, algorithm: str, target: Path, rename: Callable[[str], str | None]
) -> None:
    """Take from an archive the programs to which `rename` gives a name, once its checksum has matched."""
    with tempfile.TemporaryFile(dir=target) as file:
        with _opened(url + checksum_suffix) as response:
            expected = b"".join(response.read(_LONGEST_CHECKSUM_FILE).split()[:1]).decode(errors="replace")
        with _opened(url) as response:
            shutil.copyfileobj(response, file)
        file.seek(0)
        actual = hashlib.file_digest(file, algorithm).hexdigest()
        if actual != expected.lower():
            raise BackendUnavailableError(
                f"The checksum of {url} is {actual}, but {printable(expected[:200])} was published. "
                "Nothing was installed.",
                _REMEDY,
            )
        file.seek(0)
        try:
            _extract(file, target, rename)
        except (tarfile.TarError, EOFError) as error:
            raise BackendUnavailableError(f"{url} is not an archive: {error}.", _REMEDY) from None


def _extract(file: IO[bytes], target: Path, rename: Callable[[str], str | None]) -> None:
    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            name = rename(member.name.removeprefix("./")) if member.isfile() else None
            if name and (content := archive.extractfile(member)):
                (target / name).parent.mkdir(exist_ok=True)
                with open(target / name, "wb") as program:
                    shutil.copyfileobj(content, program)
                (target / name).chmod(0o755)


@contextlib.contextmanager
def _opened(url: str) -> Iterator[IO[bytes]]:
    _check_transport(url)
    try:
        with urllib.request.build_opener(_CheckedRedirects).open(
            url, timeout=_SECONDS_OF_SILENCE
        ) as response:
            yield response
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise BackendUnavailableError(f"Cannot download {url}: {printable(str(error))}.", _REMEDY) from None


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req, fp, code, msg, headers, newurl):  # type: ignore[no-untyped-def]
        with contextlib.ExitStack() as on_refusal:
            on_refusal.callback(fp.close)
            _check_transport(newurl)
            on_refusal.pop_all()
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _check_transport(url: str) -> None:
    """The checksum comes from the same place as the release, so only TLS vouches for the two."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "https" and (parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "::1")):
        raise PolicyError(f"--url: {printable(url)} is neither https nor on the loopback address.")
