"""What a sandbox's mounts show of the host. A copy to or from those places has to take care."""

from __future__ import annotations

import errno
import os
import posixpath
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from ...plan import Plan
from ...plan.host import links_along
from ...plan.layout import ancestors, is_within
from ...shared.unpacking import Unpacker

MAX_ENTRIES = 1_000_000


def rw_sources(plan: Plan) -> list[str]:
    return [str(mount.source) for mount in plan.policy.mounts if mount.mode == "rw"]


class Mounted(NamedTuple):
    """Plain data, since a client on the same host needs it too. A pair is a guest path and a host path."""

    shared: Sequence[str] = ()
    # The sandbox has never seen these, so whatever it has in their place is no newer version.
    spared: Sequence[str] = ()
    mounts: Sequence[tuple[str, str]] = ()
    binds: Sequence[tuple[str, str]] = ()

    @classmethod
    def of(cls, plan: Plan) -> Mounted:
        return cls(
            rw_sources(plan),
            [f"{grant.mount.source}/{path}" for grant in plan.grants for path in grant.hidden],
            [(grant.mount.target, str(grant.mount.source)) for grant in plan.grants],
            [(bind.path, bind.source) for bind in plan.granted_binds],
        )

    def resolve(self, path: str) -> str:
        for symlink in links_along(path):
            if any(is_within(symlink.path, source) for source in self.shared):
                raise OSError(errno.ELOOP, "A link that the sandbox can change is not followed", symlink.path)
        return os.path.realpath(path)

    def seen_inside(self, target: str) -> list[str]:
        """Through a live mount, the guest would find a copy to `target` here while it is being made."""
        return _translated(target, [(source, path) for path, source in self.binds])

    def unpacker(self, source: str, target: str, file_target: str, max_bytes: int) -> Unpacker:
        spared = set(self.spared)
        for path in (target, file_target):
            self._check_not_spared(source, path, spared)
        return Unpacker(
            target,
            tempfile.gettempdir(),
            file_top=file_target,
            on_host=True,
            spared=spared,
            # A rename would undo the mount that shows or protects one of these.
            mount_sources={source for _, source in self.binds},
            shared=self.shared,
            max_entries=MAX_ENTRIES,
            max_bytes=max_bytes,
        )

    def _check_not_spared(self, source: str, target: str, spared: set[str]) -> None:
        """An excluded directory may still take what comes from elsewhere, as one for results does."""
        is_its_own = target in _translated(posixpath.normpath(source), self.mounts)
        is_excluded = not spared.isdisjoint((target, *ancestors(target)))
        if (target in spared and os.path.isfile(target)) or (
            is_its_own and is_excluded and os.path.exists(target)
        ):
            raise OSError(
                errno.EEXIST, "A mount excludes this, so it is not replaced. Name another target", target
            )


def _translated(path: str, pairs: Sequence[tuple[str, str]]) -> list[str]:
    return [there + path[len(here) :] for here, there in pairs if is_within(path, here)]
