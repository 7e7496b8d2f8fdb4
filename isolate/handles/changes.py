"""`Changes` and `AsyncChanges`: lists of paths, from which a patch can be asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Self

import attrs

from ..errors import SandboxClosedError
from ..policy import values
from ..policy.mount import StrPath
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.steps import Op
from ..session.ops.changes import Comparison


@attrs.frozen(slots=False, eq=False)
class Changes:
    """What `changes()` found, as sorted, absolute paths in the sandbox. It is false if there are none."""

    added: list[str]
    changed: list[str]
    deleted: list[str]

    @classmethod
    def _of(cls, comparison: Comparison) -> Self:
        changes = cls(*comparison.found)
        vars(changes)["_make_patch"] = comparison.diff
        return changes

    def _diff(self, directory: StrPath | None) -> Op[str]:
        make_patch: Callable[[str | None], Op[str]] | None = vars(self).get("_make_patch")
        if make_patch is None:
            raise SandboxClosedError("diff: these changes are a copy, with no sandbox. Call changes() again.")
        return make_patch(None if directory is None else os.fspath(values.path("directory", directory)))

    def diff(self, directory: StrPath | None = None) -> str:
        """A patch that `git apply` takes, for the workdir or `directory`. The sandbox must still be open."""
        return run_blocking(self._diff(directory))

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.deleted)

    def __eq__(self, other: object) -> bool:
        return attrs.astuple(self) == attrs.astuple(other) if isinstance(other, Changes) else NotImplemented

    def __reduce__(self) -> tuple[object, ...]:
        return Changes, (self.added, self.changed, self.deleted)


class AsyncChanges(Changes):
    """`Changes` from an `AsyncSandbox`."""

    async def diff(self, directory: StrPath | None = None) -> str:  # type: ignore[override]
        """The patch, as `Changes.diff` gives it."""
        return await run_async(self._diff(directory))
