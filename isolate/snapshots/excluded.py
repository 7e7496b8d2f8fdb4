"""The files of a snapshot that the restorer's mounts exclude."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ..plan import Plan
from ..plan.layout import ancestors, is_within
from ..plan.links import resolved
from ..plan.patterns import is_match


class Excluded:
    """Patterns are matched against the snapshot's own paths, since the host may have no such file.

    Attributes:
        paths: What is hidden, with all beneath it, by the guest's paths.
    """

    def __init__(self, plan: Plan) -> None:
        self.paths: set[str] = set()
        self._grants = {grant.mount.target: grant for grant in plan.grants if grant.mount.mode == "copy"}
        self._on_host = {f"{top}/{path}" for top, grant in self._grants.items() for path in grant.hidden}

    def __contains__(self, path: str) -> bool:
        return bool(self.paths) and not self.paths.isdisjoint((path, *ancestors(path)))

    def find(self, members: Iterable[tuple[str, str, str]]) -> None:
        """Take each member's path, kind and target. As on the host, a link's file is hidden with it."""
        judged: set[str] = set()
        symlinks: dict[str, str] = {}
        groups: dict[str, list[str]] = {}
        for path, kind, target in members:
            for step in itertools.takewhile(lambda step: step not in judged, (path, *ancestors(path))):
                judged.add(step)
                if self._is_named(step):
                    self.paths.add(step)
            if kind == "link":
                symlinks[path] = target
            elif kind == "hardlink":
                groups.setdefault(target, [target]).append(path)
        for path in self.paths & symlinks.keys():
            real, top = resolved(path, symlinks.get) or path, self._mount_of(path)
            if top and real != top and is_within(real, top):
                self.paths.add(real)
        for names in groups.values():
            if any(name in self for name in names):
                self.paths.update(names)

    def _mount_of(self, path: str) -> str | None:
        return next((step for step in ancestors(path) if step in self._grants), None)

    def _is_named(self, path: str) -> bool:
        top = self._mount_of(path)
        patterns = self._grants[top].mount.exclude if top else ()
        return path in self._on_host or any(is_match(path[len(top or "") + 1 :], each) for each in patterns)
