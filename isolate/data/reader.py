"""Putting a value together from an untrusted tree and its buffers.

A tree that no writer makes is a `Violation`. One that this side cannot build is `Unavailable`.
"""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..shared import Violation

# Keys can be chosen to collide, which makes filling a table take quadratic time. In CPU seconds:
_TIME_FOR_TABLES, _TIME_PER_KEY = 1.0, 20e-6
_KEYS_AT_ONCE = 128
_FIRST_SAMPLE = 1024
# Of frequencies that pandas checks row by row, in Python.
_MOST_STEPS = 50_000


class Unavailable(ValueError):
    """This side lacks a library or a time zone, or its version of a library cannot hold the value."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Violation(f"malformed data: {problem}")


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(
            f"it needs {name}, which cannot be imported there ({error}). Install {name}, or send plain data"
        ) from None


class Reader:
    """`kinds` has, for each kind of node, the function that builds it and the types of its fields."""

    def __init__(self, kinds: Mapping[str, tuple[Any, ...]], buffers: list[memoryview], room: int) -> None:
        self._kinds = kinds
        self._buffers = dict(enumerate(buffers))
        self._room = room
        self._time_for_tables = _TIME_FOR_TABLES
        self.steps_left = _MOST_STEPS

    def spend(self, size: int) -> None:
        """Call it before allocating. The writer has spent at least as much."""
        self._room -= size
        require(size >= 0 and self._room >= 0, "it passes the limit")

    def buffer(self, number: int, size: int | None = None) -> memoryview:
        """Each is given out once, or a small message could stand for a huge value."""
        require(number in self._buffers, "a column has no bytes of its own")
        content = self._buffers.pop(number)
        require(size in (None, len(content)), "a column's length does not match its shape")
        return content

    def read(self, tree: Any) -> Any:
        kind = type(tree)
        if kind is list:
            return [self.read(member) for member in tree]
        if kind is dict:
            return {key: self.read(member) for key, member in tree.items()}
        if kind is not tuple:
            return tree
        if tree[:1] == ("tuple",):
            return tuple([self.read(member) for member in tree[1:]])
        return self.node(tree, self._kinds)

    def node(self, tree: Any, kinds: Mapping[str, tuple[Any, ...]]) -> Any:
        """Build a node that has to be of one of these kinds."""
        is_known = type(tree) is tuple and tree and type(tree[0]) is str and tree[0] in kinds
        require(is_known, "a part is of a kind that is not allowed there")
        build, *types = kinds[tree[0]]
        fields = tree[1:]
        if list(map(type, fields)) != types:
            fit = all(wanted is object or type(field) is wanted for field, wanted in zip(fields, types))
            require(fit and len(fields) == len(types), f"the fields of a {tree[0]} are wrong")
        return build(self, *fields)

    def fill(self, add: Callable[[Any], None], entries: list[Any]) -> None:
        self._time_for_tables += _TIME_PER_KEY * len(entries)
        for batch in _batches(entries):
            self._hash(add, batch)

    def try_keys(self, index: Any) -> None:
        """pandas hashes a whole index in one step, so ever larger random samples of it are timed first."""
        size = _FIRST_SAMPLE
        if len(index) <= size or isinstance(index, library("pandas").RangeIndex):
            return
        order = library("numpy.random").default_rng().permutation(len(index))
        while size < len(index):
            self._time_for_tables += _TIME_PER_KEY * size
            self._hash(lambda sample: sample.is_unique, index.take(order[:size]))
            size *= 2

    def _hash(self, work: Callable[[Any], object], keys: Any) -> None:
        started = time.thread_time()
        try:
            work(keys)
        except TypeError:
            raise Violation("malformed data: a key cannot be hashed") from None
        self._time_for_tables -= time.thread_time() - started
        if self._time_for_tables < 0:
            raise Unavailable("the keys of a set, a dict or an index collide too often. Send a list")


def _batches(entries: list[Any]) -> Iterator[list[Any]]:
    return (entries[at : at + _KEYS_AT_ONCE] for at in range(0, len(entries), _KEYS_AT_ONCE))
