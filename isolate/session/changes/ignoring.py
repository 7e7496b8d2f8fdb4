"""The `ignore` of `changes()`: the lines of a `.gitignore`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from ...plan.layout import is_within


def ignorer(patterns: list[str], tops: Iterable[str]) -> Callable[[str], bool]:
    """It tells whether to ignore an absolute path, as if the patterns stood in a file in each of `tops`."""
    if not patterns:
        return lambda path: False
    from ...formats import gitignore

    lines = [line.removeprefix("\ufeff") for pattern in patterns for line in pattern.splitlines()]
    try:
        relative = gitignore.matcher(lines)
    except ValueError as error:
        raise ValueError(f"ignore: {error}. Write each as a line of a .gitignore.") from None
    # Otherwise "work*" or "/*" would match the workdir itself, and hide everything.
    absolute = gitignore.matcher(line for line in lines if re.match(r"!?/[^*?\[/]+(/|$)", line))
    tops = list(tops)
    return lambda path: (
        absolute(path) or any(relative(path[len(top) :]) for top in tops if is_within(path, top))
    )
