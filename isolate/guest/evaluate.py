"""Running Python source in the workload's process, and describing what came of it."""

from __future__ import annotations

import _ast
import builtins
import os
import sys
import time

from ..shared import plain
from ..shared.c_modules import signal
from . import display, import_hooks, spawning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, TracebackType
    from typing import Any

    from ..shared.messages import PythonReply

_OUR_PACKAGE = __name__.partition(".")[0] + "."
_CO_COROUTINE = 0x80

_sources: dict[str, str] = {}


def become_main(on_interrupt: Callable[[int, Any], None]) -> dict[str, Any]:
    """Make this process look like a Python that has just started, and return its new `__main__`."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.argv = [""]
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, "")
    sys.path_importer_cache.clear()
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    time.tzset()
    signal.signal(signal.SIGINT, on_interrupt)
    renew_stdin()
    display.install()
    import_hooks.install({**display.ADAPTATIONS, "multiprocessing.spawn": spawning.adapt})
    # Line buffering lets output stream, and keeps it if the process is killed.
    encoding, errors = _stream_encoding()
    streams = {"stdout": (1, errors), "stderr": (2, "backslashreplace")}
    for name, (fd, errors) in streams.items():
        stream = open(fd, "w", 1, encoding, errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return main.__dict__


def bind(namespace: dict[str, Any], variables: dict[str, bytes]) -> None:
    for name, encoded in variables.items():
        namespace[name] = plain.decode(encoded)


def renew_stdin() -> None:
    encoding, errors = _stream_encoding()
    stream = open(0, encoding=encoding, errors=errors, closefd=False)  # noqa: SIM115
    sys.stdin = sys.__stdin__ = stream  # type: ignore[misc]


def _stream_encoding() -> tuple[str, str]:
    encoding, _, errors = os.environ.get("PYTHONIOENCODING", "").partition(":")
    return encoding or "utf-8", errors or "strict"


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            continue  # the code may have closed it, or put anything in its place


def standard(name: str) -> Any:
    """Import a standard module late, where a file in the workdir cannot stand in for it."""
    if name not in sys.modules:
        path = sys.path
        sys.path = [entry for entry in path if entry]
        try:
            __import__(name)
        finally:
            sys.path = path
    return sys.modules[name]


def parse(source: str, filename: str, flags: int) -> Any:
    return compile(source, filename, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)


def note_source(filename: str, source: str) -> None:
    """For tracebacks."""
    _sources[filename] = source
    if "linecache" in sys.modules:
        publish_sources()


def evaluate(
    source: str,
    filename: str,
    namespace: dict[str, Any],
    wait: Callable[[Any], Any] | None,
    parse: Callable[[str, str, int], Any] = parse,
) -> object:
    """Run `source`, and return its last expression. Top-level `await` is allowed if `wait` is given."""
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if wait else 0
    note_source(filename, source)
    tree = parse(source, filename, flags)
    parts = []
    if tree.body and isinstance(tree.body[-1], _ast.Expr):
        expression = _ast.Expression(tree.body.pop().value)
        parts.append(compile(expression, filename, "eval", flags, dont_inherit=True))
    if tree.body or not parts:
        parts.insert(0, compile(tree, filename, "exec", flags, dont_inherit=True))
    with spawning.Definitions(tree, filename, namespace):
        if wait and (parts[0].co_flags | parts[-1].co_flags) & _CO_COROUTINE:
            return wait(_run_in_loop(parts, namespace))
        for part in parts:
            value = eval(part, namespace)
    # A cell that defined no function will be in no later traceback, and a sandbox may run millions.
    if wait and not any(type(constant) is type(part) for part in parts for constant in part.co_consts):
        _sources.pop(filename, None)
        getattr(sys.modules.get("linecache"), "cache", {}).pop(filename, None)
    return value


async def _run_in_loop(parts: list[CodeType], namespace: dict[str, Any]) -> object:
    """All of a cell runs inside the loop, even if only its last line awaits."""
    for part in parts:
        value = eval(part, namespace)
        if part.co_flags & _CO_COROUTINE:
            value = await value
    return value


def publish_sources() -> None:
    cache = standard("linecache").cache
    for filename, source in _sources.items():
        cache[filename] = (len(source), None, [line + "\n" for line in source.split("\n")], filename)
    _sources.clear()


def exit_code_of(request: SystemExit) -> int:
    if isinstance(request.code, int):
        return request.code & 0xFF
    if request.code is not None:
        print(request.code, file=sys.stderr)
    return int(request.code is not None)


def describe_value(value: object, limit: int, is_quiet: bool = False) -> PythonReply:
    """Display the last expression. Return it too, if it is plain data of at most `limit` bytes."""
    if value is None:
        return {}
    if not is_quiet:
        display.collector.add(value, is_last=True)
    try:
        return {"value": plain.encode(value, limit)}
    except plain.TooLarge:
        return {"truncated": True}
    except plain.NotPlain:
        return {}


def describe_error(error: BaseException, limit: int) -> PythonReply:
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    try:
        publish_sources()
        _hide_our_frames(error)
        text = "".join(standard("traceback").format_exception(type(error), error, error.__traceback__))
    except Exception:  # out of memory or descriptors, say
        text = f"{type(error).__name__}: {message}\n"
    parts = [type(error).__name__, message, text]
    name, message, text = clipped = [display.clip(part, limit) for part in parts]
    return {"error": {"name": name, "message": message, "traceback": text}, "truncated": clipped != parts}


def _hide_our_frames(error: BaseException) -> None:
    """In the error, in those that led to it, and in the members of a group."""
    errors: list[BaseException | None] = [error]
    seen = set()
    while errors:
        each = errors.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _own_frames(each)
            is_group = isinstance(each, getattr(builtins, "BaseExceptionGroup", ()))
            errors += [
                each.__cause__,
                each.__context__,
                *(getattr(each, "exceptions", ()) if is_group else ()),
            ]


def _own_frames(error: BaseException) -> TracebackType | None:
    """The traceback from the code's first frame on, without any of ours."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if not module.startswith(_OUR_PACKAGE) and (entries or not module.startswith("asyncio.")):
            entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(entries):
        kept.tb_next, entry = entry, kept
    return entry
