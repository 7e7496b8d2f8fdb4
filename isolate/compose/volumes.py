"""Where a stack's volumes are kept.

One that a single service writes to is just that service's own directory, with the image's files and owners,
and within its limits. Any other is a directory of the host, mounted in each service that names it.
"""

from __future__ import annotations

import collections
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack

import attrs

from ..errors import printable
from ..host import leftovers
from ..images import Image
from ..images.owned_helper import remove_with_subordinate_ids
from ..plan.as_built import real_path
from ..plan.grants import check_placement
from ..plan.layout import is_within
from ..policy import Mount
from .errors import check_unmoved
from .mounts import SHARED_MEMORY, Volume, missing_directories
from .service import Service

_PREFIX = "isolate-volumes-"


class Volumes:
    """Its methods block."""

    def __init__(self, services: Iterable[Service], cleanup: ExitStack) -> None:
        uses = (use for service in services for use in service.mounts if isinstance(use, Volume))
        self._uses = collections.Counter(use.name for use in uses if use.name)
        self._cleanup = cleanup
        self._folder = ""
        self._made: dict[object, str] = {}

    def prepare(self, service: Service, image: Image) -> tuple[list[Mount], list[str]]:
        """The service's mounts, and the directories that it needs of its own."""
        root, directories = str(image.root), []
        mounts = {mount.target: mount for mount in service.policy.mounts}
        for use in service.mounts:
            target = target_in(root, use.target)
            if isinstance(use, Mount):
                mounts[target] = attrs.evolve(use, target=target)  # which follows links again
                check_unmoved(use.source, mounts[target].source)
            elif self._is_shared(use, service):
                source = self._directory(use.name or (service.name, target))
                if use.copies_image and os.path.isdir(root + target) and not os.listdir(source):
                    shutil.copytree(root + target, source, symlinks=True, dirs_exist_ok=True)
                mounts[target] = Mount(source, target, "ro" if use.read_only else "rw")
            else:
                directories.append(target)
        for path in missing_directories(list(mounts.values())):
            path.mkdir(parents=True, exist_ok=True)
        return list(mounts.values()), directories

    def _is_shared(self, use: Volume, service: Service) -> bool:
        others = (other for other in (*service.mounts, *service.policy.mounts) if other is not use)
        is_covered = any(is_within(use.target, other.target) for other in others)
        return self._uses[use.name] > 1 or use.read_only or not use.copies_image or is_covered

    def _directory(self, key: object) -> str:
        if not self._folder:
            leftovers.sweep(tempfile.gettempdir(), _PREFIX, remove=_remove)
            self._folder = tempfile.mkdtemp(prefix=_PREFIX)  # not in the cache, which no mount may show
            self._cleanup.callback(_remove, self._folder)
            leftovers.mark(self._folder)
        if key not in self._made:
            self._made[key] = os.path.join(self._folder, str(len(self._made)))
            os.mkdir(self._made[key])
            os.chmod(self._made[key], 0o755)
        return self._made[key]


def target_in(root: str, target: str) -> str:
    """Where a mount lands in an image. /var/run, for one, is a link in most."""
    if (real := real_path(root, target)) != target and real != SHARED_MEMORY:
        check_placement(printable(f"volumes: {target[:200]} is a link in the image"), real)
    return real


def _remove(folder: str) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # a service left files of other users, or nested them too deeply
        remove_with_subordinate_ids(folder)
