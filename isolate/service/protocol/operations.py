"""The methods of a sandbox that work from afar. The routes, their OpenAPI document and the clients read this.

Arguments and documentation come from the embedded methods themselves, so a new keyword needs no line here.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from ...handles.files import AsyncFiles
from ...handles.interpreter import AsyncInterpreter
from ...handles.sandbox import AsyncSandbox

ROOT = "/v1/sandboxes"
# Names one request, for others that belong to it, and so that no proxy can have it carried out twice.
CALL_HEADER = b"isolate-call"
# While it has nothing else to say, the service sends an empty line this often.
HEARTBEAT_SECONDS = 15.0

# These take and give values, apart from their callbacks and an open file as `input`.
BY_VALUE = ("run", "exec", "shell", "reset", "sync", "describe", "verify", "install", "restrict")
FILES_BY_VALUE = ("list", "stat", "exists", "mkdir", "remove")
# These do too, but over HTTP they stream their content, or leave something with the service.
WITH_OWN_ROUTES = ("get", "changes")
FILE_CONTENTS = ("read_bytes", "read_text", "write_bytes", "write_text")
# These need a client at work beside the caller: they stream, use its paths or ports, or give a handle.
WITH_A_CLIENT = ("spawn", "forward", "snapshot", "fork", "interpreter", "mark", "upload", "download")
# The arguments of these hold code or data. Those of the rest are settings, and so are short.
WITH_DATA = ("run", "exec", "shell", "get", "interpreter.run")


def new_call_id() -> str:
    return os.urandom(12).hex()


def is_callback(keyword: str) -> bool:
    return keyword.startswith("on_")


class Method:
    """An embedded method, whose arguments travel by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _, *parameters = inspect.signature(function).parameters.values()
        self.parameters = {each.name: each for each in parameters}
        self.callbacks = {each.name: each.default for each in parameters if is_callback(each.name)}
        self.positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self.rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)

    def by_name(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> dict[str, Any]:
        named = dict(zip(self.positional, arguments, strict=False))
        if self.rest:
            named[self.rest] = list(arguments[len(self.positional) :])
        return {**self.callbacks, **named, **keywords}


# The operations whose arguments are those of the embedded method, by the name in their route.
METHODS = {
    **{name: Method(getattr(AsyncSandbox, name)) for name in BY_VALUE},
    **{f"files.{name}": Method(getattr(AsyncFiles, name)) for name in FILES_BY_VALUE},
    **{f"interpreter.{name}": Method(getattr(AsyncInterpreter, name)) for name in ("run", "reset")},
}
