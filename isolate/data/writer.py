"""Taking a value apart, into a tree of plain data and the raw bytes of its columns.

A tuple in the tree is a *node*: the name of a kind, and that kind's fields. All else stands for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..shared.plain import MAX_DEPTH

# What things count for in a limit, in bytes, since they take more memory than their encoding does.
ITEM_COST = 64
CELL_COST = 32
COLUMN_COST = 2048
# Each buffer starts at a multiple of this, so that an array can use it where it lies.
ALIGNMENT = 16

_AS_THEY_ARE = {type(None), bool, int, float, str, bytes}


class NotData(TypeError):
    """A part of the value cannot be encoded. `path` leads to it, as Python would spell it."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path = ""

    def __str__(self) -> str:
        path = self.path if len(self.path) < 200 else f"{self.path[:100]}...{self.path[-100:]}"
        return f"{path} {self.args[0]}"


class TooLarge(NotData):
    """The value is data, but passes the limit."""


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


class Writer:
    """Each of `writers` gives the tree of a value, or NotImplemented for one that is not its own."""

    def __init__(
        self, writers: Sequence[Callable[[Writer, Any], Any]], limit: int, keeps_scalars: bool
    ) -> None:
        self.buffers: list[memoryview] = []
        self._room = limit
        self.keeps_scalars = keeps_scalars
        self._writers = writers
        self._writer_of: dict[type, Sequence[Callable[[Writer, Any], Any]]] = {}
        self._limit = limit
        self._items = limit // ITEM_COST
        self._depth = 0

    def check(self, size: int) -> None:
        if size > self._room:
            raise TooLarge(f"is larger than {self._limit} bytes")

    def spend(self, size: int) -> None:
        self.check(size)
        self._room -= size

    def buffer(self, content: Any) -> int:
        """Add raw bytes, without copying them, and return their number."""
        view = memoryview(content).cast("B")
        self.spend(len(view) + -len(view) % ALIGNMENT)
        self.buffers.append(view)
        return len(self.buffers) - 1

    def write(self, value: Any) -> Any:
        if type(value) in _AS_THEY_ARE:
            return value
        if self._depth >= MAX_DEPTH:
            raise NotData(f"is nested more than {MAX_DEPTH} deep, or contains itself")
        self._depth += 1
        try:
            if isinstance(value, (list, tuple, dict, set, frozenset)):
                return self._container(value)
            for write in self._writer_of.get(type(value), self._writers):
                tree = write(self, value)
                if tree is not NotImplemented:
                    self._writer_of[type(value)] = (write,)
                    return tree
        finally:
            self._depth -= 1
        if isinstance(value, (str, int, float, bytes, bytearray)):  # a subclass travels as its base
            return value
        raise NotData(f"is of type {type_name(value)}, which is not data")

    def part(self, step: str, value: Any, write: Callable[[Writer, Any], Any] | None = None) -> Any:
        """Write what `step` leads to."""
        try:
            return write(self, value) if write else self.write(value)
        except NotData as problem:
            problem.path = step + problem.path
            raise

    def members(
        self,
        values: Sequence[Any],
        labels: Iterable[Any],
        step: str = "[{!r}]",
        write: Callable[[Writer, Any], Any] | None = None,
    ) -> list[Any]:
        """Write each. If one fails, `step` with its label leads to it."""
        write = write or Writer.write
        self._items -= len(values)
        if self._items < 0:
            raise TooLarge(f"has more than {self._limit // ITEM_COST} items")
        trees: list[Any] = []
        try:
            for value in values:
                trees.append(value if type(value) in _AS_THEY_ARE else write(self, value))
        except NotData as problem:
            problem.path = step.format(list(labels)[len(trees)]) + problem.path
            raise
        return trees

    def _container(self, value: Any) -> Any:
        places = range(len(value))
        if isinstance(value, list):
            return self.members(value, places)
        if isinstance(value, tuple):
            return ("tuple", *self.members(value, places))
        if not isinstance(value, dict):
            kind = "set" if isinstance(value, set) else "frozenset"
            return kind, self.members(list(value), places, " (its member {})")
        keys = self.members(list(value), places, " (its key {})")
        values = self.members(list(value.values()), value)
        if all(isinstance(key, str) for key in keys):
            return dict(zip(keys, values))
        return "dict", keys, values
