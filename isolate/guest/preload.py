"""Importing modules ahead of the code, in a process that others are then copied from."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# Generators that a copy would share with its original, and the function that seeds each anew.
# The module `random` sees to its own after a fork.
_GENERATORS = {"numpy.random": "seed", "torch": "seed"}


def import_all(names: Iterable[str]) -> str | None:
    """Return what went wrong, if anything did."""
    for name in names:
        try:
            __import__(name)
        except BaseException as error:
            return f"{name!r} ({type(error).__name__}: {str(error)[:500]})"
    return None


def reseed() -> None:
    for name, function in _GENERATORS.items():
        if name in sys.modules:
            getattr(sys.modules[name], function)()
