"""Between a sandbox's paths and a snapshot's names, which are the same on every backend."""

from __future__ import annotations

from collections.abc import Mapping

from ..plan import Plan
from ..plan.layout import is_within
from ..plan.skeleton import PRIVATE
from .archive import ROLES, ROOT

# Beneath a writable root, these are still not the sandbox's files.
NOT_FILES = ("/proc", "/sys", "/dev", PRIVATE)


class Places:
    def __init__(self, plan: Plan) -> None:
        paths = plan.policy.workdir, plan.home, plan.tmp, plan.package_directory
        self.roles = dict(zip(ROLES, paths, strict=True))
        self._own_root = plan.own_root

    def name_of(self, path: str) -> str:
        return _by_role(self.roles, path) or ROOT + path.removeprefix(self._own_root)

    def path_of(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        return self.roles.get(top, self._own_root).rstrip("/") + slash + rest or "/"

    def moved(self, target: str, saved_roles: Mapping[str, str]) -> str:
        """Where a link has to lead, if the directory that it led into is elsewhere now."""
        name = _by_role(saved_roles, target)
        return self.path_of(name) if name else target


def _by_role(roles: Mapping[str, str], path: str) -> str | None:
    """An image's workdir or home may be the root, which has a name already."""
    holders = [role for role in ROLES if roles[role] != "/" and is_within(path, roles[role])]
    role = max(holders, key=lambda role: len(roles[role]), default=None)
    return role and role + path[len(roles[role]) :]
