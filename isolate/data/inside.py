"""Runs in the sandbox's Python: takes variables in, and hands the value of `get` out."""

from __future__ import annotations

import ast
import contextlib
import mmap
import os
from typing import TYPE_CHECKING, Any

from ..shared import Violation, plain
from .codec import decode, encode
from .reader import Unavailable
from .writer import NotData, TooLarge

if TYPE_CHECKING:
    from ..shared.messages import DataOptions

_LONGEST_PROBLEM = 1000
_HUGE_PAGE = 2 * 1024 * 1024
_MADV_HUGEPAGE = 14


def bind(namespace: dict[str, Any], options: DataOptions) -> None:
    """The variables come first on stdin. Either all are bound, or none is."""
    values = {}
    for name, size in options["sizes"].items():
        view = content = _allocate(size)
        while view:
            count = os.readv(0, [view])
            if not count:
                raise EOFError(f"variables: {name!r} did not arrive whole")
            view = view[count:]
        values[name] = receive(content, options["limit"], f"the variable {name!r}")
    namespace.update(values)


def _allocate(size: int) -> memoryview:
    """Faulting in small pages would take as long as the transfer."""
    if size < _HUGE_PAGE:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(_MADV_HUGEPAGE)
    return memoryview(memory)


def receive(content: bytes | memoryview, limit: int, what: str) -> Any:
    try:
        return decode(content, limit)
    except (Unavailable, Violation) as problem:  # whoever passed it on may not have looked at it
        raise ValueError(f"{what} cannot enter the sandbox: {problem}.") from None


def checked_expression(source: str) -> str:
    """A statement has no value, and is a `SyntaxError` before it can run."""
    compile(source, "<get>", "eval", ast.PyCF_ONLY_AST, dont_inherit=True)
    return source


def send(fd: int, value: object, name: str, limit: int) -> bytes | None:
    """Write the value, or return why not: whether it is too large, and the problem."""
    try:
        encoded = encode(value, limit, name)
    except NotData as problem:
        return plain.encode((isinstance(problem, TooLarge), str(problem)[:_LONGEST_PROBLEM]))
    for piece in encoded.pieces:
        view = memoryview(piece)
        while view:
            view = view[os.write(fd, view) :]
    return None


def arguments_of(arguments: tuple[object, ...], keywords: dict[str, object], limit: int) -> bytes:
    """For a host tool. Raises a TypeError that names the argument at fault."""
    try:
        return bytes(encode((arguments, keywords), limit, "", keeps_scalars=False))
    except NotData as problem:
        problem.path = {"[0]": "args", "[1]": "kwargs"}.get(problem.path[:3], "it") + problem.path[3:]
        raise
