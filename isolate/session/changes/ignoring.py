"""The `ignore` of `changes()`: the lines of a `.gitignore`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...plan.layout import is_within


def ignorer(patterns: list[str], tops: Iterable[str]) -> Callable[[str], bool]:
    """It tells whether to ignore an absolute path, as if the patterns stood in a file in each of `tops`."""
    if not patterns:
        return lambda path: False
    import pathspec

    lines = [line.removeprefix("\ufeff") for pattern in patterns for line in pattern.splitlines()]
    try:
        spec = pathspec.GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise ValueError(f"ignore: {error}. Write each as a line of a .gitignore.") from None
    # Otherwise "work*" would match the workdir itself, and hide everything.
    absolute = pathspec.GitIgnoreSpec.from_lines(line for line in lines if line.lstrip("!").startswith("/"))
    tops = list(tops)
    return lambda path: (
        absolute.match_file(path)
        or any(spec.match_file(path[len(top) :]) for top in tops if is_within(path, top))
    )
