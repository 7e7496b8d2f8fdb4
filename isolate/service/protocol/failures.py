"""Exceptions as JSON, so that a client raises the class that the embedded sandbox would have."""

from __future__ import annotations

import errno
import os
from typing import Any

from ... import errors
from ...errors import BackendUnavailableError, SandboxError, printable
from ...result import ExecutionError, Result

_OURS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, SandboxError)]
_BUILT_IN = [TypeError, ValueError, OSError, TimeoutError, ProcessLookupError]
_KINDS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (*_OURS, ExecutionError, *_BUILT_IN)}
# By name, since the numbers differ between systems.
_CODES = {name: code for name, code in vars(errno).items() if name.startswith("E")}


class ConnectionLost(SandboxError):
    """The service may or may not have carried the request out."""


def kind_of(error: BaseException) -> type[Exception] | None:
    """The nearest class that a client knows."""
    return next((kind for kind in type(error).__mro__ if _KINDS.get(kind.__name__) is kind), None)


def describe(error: BaseException) -> dict[str, Any]:
    record: dict[str, Any] = {"type": (kind_of(error) or SandboxError).__name__, "message": str(error)}
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        name = None if error.filename is None else os.fsdecode(error.filename)
        record |= {"errno": errno.errorcode[error.errno], "strerror": error.strerror, "filename": name}
    elif isinstance(error, ExecutionError):
        record["result"] = error.result
    return record


def rebuild(record: object) -> Exception:
    told = record if isinstance(record, dict) else {"message": record}

    def text(key: str) -> str:
        return printable(str(told.get(key, "")))

    kind, filename = _KINDS.get(text("type"), SandboxError), told.get("filename")
    if code := _CODES.get(text("errno")):
        return OSError(code, text("strerror"), *([filename] if isinstance(filename, str) else []))
    if kind is BackendUnavailableError:
        cause, _, remedy = text("message").partition("\nRemedy: ")
        return BackendUnavailableError(cause, remedy)
    if kind is ExecutionError:
        result = told.get("result")
        return ExecutionError(result) if isinstance(result, Result) else SandboxError(text("message"))
    return kind(text("message"))
