"""What the sandbox could not do. What the code did is data, in a `Result`."""

from __future__ import annotations

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator


class SandboxError(Exception):
    """The base of every exception that isolate defines."""


class BackendUnavailableError(SandboxError):
    """The backend cannot start on this host. No code has run."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\nRemedy: {self.remedy}"


class PolicyError(SandboxError, ValueError):
    """A setting is malformed, or names something that does not exist."""


class UnsupportedError(SandboxError):
    """A setting is valid, but this backend cannot honour it on this host."""


class SandboxClosedError(SandboxError):
    """The sandbox was closed or destroyed."""


class SandboxNotFoundError(SandboxError, LookupError):
    """The service holds no sandbox of yours with that name or id."""


class ProtocolError(SandboxError):
    """The guest broke the protocol, so the sandbox was destroyed."""


class InstallError(SandboxError):
    """Packages could not be resolved or installed. The sandbox is as it was."""


class SnapshotError(SandboxError):
    """A snapshot could not be taken, or is refused. The old file and the saved sandbox are as they were."""


class BuildError(SandboxError):
    """A Dockerfile is malformed, or one of its steps failed. The steps before that one stay cached.

    Attributes:
        output: What a failed RUN printed.
        exit_code: Its exit code. None for any other failure.
    """

    def __init__(self, message: str, output: str = "", exit_code: int | None = None) -> None:
        super().__init__(message)
        self._without_output = message  # for one who has watched the progress
        self.output = output
        self.exit_code = exit_code


class WeakerIsolationWarning(UserWarning):
    """The host holds a setting by a weaker mechanism than the best one."""


# All but plain ASCII, and the spaces and joiners that `repr` escapes though ordinary writing needs them.
_DOUBTFUL = re.compile("[^ -~\n\t\xa0\u2000-\u200a\u200c\u200d\u202f\u3000]")


def printable(text: str) -> str:
    """Escape control and invisible characters, so that the guest's text cannot drive a terminal."""
    return _DOUBTFUL.sub(lambda found: repr(found[0])[1:-1], text)


SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


def shortage(error: OSError, cause: str) -> BackendUnavailableError | None:
    """The error for a start that failed for want of descriptors, processes or memory."""
    if error.errno in SHORTAGES:
        return BackendUnavailableError(
            f"The host ran short while starting the sandbox: {cause}.",
            "Close other sandboxes, or raise the limits on open files and processes (ulimit -n, -u).",
        )
    return None


@contextlib.contextmanager
def explaining_shortage() -> Iterator[None]:
    """Around the whole of a start, since any step of it can run short, even an import."""
    try:
        yield
    except (OSError, ImportError) as error:
        first = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(first, OSError):
            raise
        cause = printable(str(first.strerror) + (f": {first.filename}" if first.filename else ""))
        if first.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BackendUnavailableError(
                f"A disk of the host filled up while starting the sandbox: {cause}.",
                "Make room there, or point TMPDIR and ISOLATE_CACHE at another.",
            ) from error
        if short := shortage(first, cause):
            raise short from error
        raise


def preload_error(failure: str) -> PolicyError:
    return PolicyError(
        f"preload: cannot import {printable(failure[:2000])}. Install it in the Python that the sandbox "
        "runs, or take it out of `preload`."
    )


def suggest(word: object, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, and list the rest."""
    names = {name.lower(): name for name in sorted(choices)}
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.65)
    guess = f"Did you mean {names[nearest[0]]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names.values())}."


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps a module's imports from its framework, to say how to get one that is missing or too old."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{error}. Install the extra: pip install 'isolate-sandbox[{extra}]'", name=error.name
        ) from error
