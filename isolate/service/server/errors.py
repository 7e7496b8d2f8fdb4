"""From an exception to a status, and a body that says what to do."""

from __future__ import annotations

import errno
import logging
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ... import errors
from ..core import decisions

_STATUSES: tuple[tuple[type[BaseException] | tuple[type[BaseException], ...], int], ...] = (
    ((errors.SandboxNotFoundError, FileNotFoundError, ProcessLookupError), 404),
    ((errors.SandboxClosedError, errors.ProtocolError), 410),
    (errors.UnsupportedError, 501),
    (errors.BackendUnavailableError, 503),
    ((ValueError, TypeError), 400),
    (PermissionError, 403),
    (TimeoutError, 504),
    (errors.SandboxError, 422),
)


def status_of(error: BaseException) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    if isinstance(status := getattr(error, "status", None), int):
        return status
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return 507
    found = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), None)
    return found or (409 if isinstance(error, OSError) else 500)


def type_name(error: BaseException) -> str:
    """Its nearest class that a client has."""
    known = (kind for kind in type(error).__mro__ if kind.__module__ in (errors.__name__, "builtins"))
    return "SandboxError" if isinstance(error, HTTPException) else next(known).__name__


def response_for(error: BaseException) -> JSONResponse:
    status, message = status_of(error), str(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, HTTPException):
        message = f"{HTTPStatus(status).phrase}. /openapi.json lists this service's routes."
        headers |= error.headers or {}
    elif status == 500:
        decisions.logger.log(logging.ERROR, "A request failed.", exc_info=error)
        message = "The service failed. Its log has the cause; please report it."
    if status in (401, 408, 413):
        headers["Connection"] = "close"  # or the rest of the body would be read, however long
    body = {"type": type_name(error), "message": message.encode(errors="backslashreplace").decode()}
    return JSONResponse({"error": body}, status, headers)
