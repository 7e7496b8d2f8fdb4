"""Python source run as a script, in a process of its own."""

from __future__ import annotations

import _io
import atexit
import gc
import os
import sys

from ..shared import libc, plain
from ..shared.c_modules import signal
from . import display, evaluate, late, preload, spawning, tools
from .workload import PRIVATE_FD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..shared.messages import PythonReply, ScriptRequest

_REQUEST_FD = PRIVATE_FD + 1
_TOOL_SOCKET_FD = PRIVATE_FD + 2


def hand_over(request: ScriptRequest) -> None:
    """Leave the request where `main` finds it, even if a new interpreter is started in between."""
    fd = libc.memfd_create("script")
    with open(fd, "wb") as file:
        file.write(plain.encode(request))
        file.seek(0)
        os.dup2(fd, _REQUEST_FD)
    if "tools" in request:
        os.set_inheritable(_TOOL_SOCKET_FD, True)


def main() -> int:
    with open(_REQUEST_FD, "rb") as file:
        request: ScriptRequest = plain.decode(file.read())
    os.set_inheritable(PRIVATE_FD, False)
    pid = os.getpid()
    namespace = evaluate.become_main(signal.default_int_handler)
    if "tools" in request:
        tools.install(namespace, _TOOL_SOCKET_FD, request["tools"])
    display.collector.limit = request["max_output"]
    evaluate.bind(namespace, request.get("variables", {}))
    sys.argv = request["argv"]
    preload.import_all(request.get("preload", ()))
    exit_code, reply = _run(request, namespace)
    _shut_down(namespace)
    display.collector.take(reply)
    if reply and os.getpid() == pid:
        with open(PRIVATE_FD, "wb") as file:
            file.write(plain.encode(reply))
    return exit_code


def _run(request: ScriptRequest, namespace: dict[str, Any]) -> tuple[int, PythonReply]:
    filename = namespace["__file__"] = request["argv"][0]
    spawning.note_script(request["code"], filename)
    try:
        if "data" in request:
            late.load("data.inside", lambda: request["data"]["codec"]).bind(namespace, request["data"])
        value = evaluate.evaluate(request["code"], filename, namespace, None)
        return 0, evaluate.describe_value(value if request["wants_value"] else None, request["max_output"])
    except SystemExit as exit:
        return evaluate.exit_code_of(exit), {}
    except BaseException as error:
        reply = evaluate.describe_error(error, request["max_output"])
        evaluate.flush()
        with open(2, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(reply["error"]["traceback"])
        return 1, reply


def _shut_down(namespace: dict[str, Any]) -> None:
    """What Python does on its way out, without the cost of taking every module apart."""
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    for candidate in gc.get_objects():
        if issubclass(type(candidate), _io._IOBase):
            try:
                candidate.flush()
            except Exception:
                continue
    # Modules and functions go last, since the destructors of the other objects may use them.
    for name, value in list(namespace.items()):
        if not callable(value) and not isinstance(value, type(sys)) and not name.startswith("__"):
            namespace[name] = None
    value = None
    gc.collect()
    evaluate.flush()
