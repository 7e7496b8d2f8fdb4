"""Between a sandbox's paths and a snapshot's names, which are the same on every backend."""

from __future__ import annotations

from collections.abc import Mapping

from ..plan import Plan
from ..plan.skeleton import PRIVATE
from .archive import ROLES, ROOT

# Beneath a writable root, these are still not the sandbox's files.
NOT_FILES = ("/proc", "/sys", "/dev", PRIVATE)


class Places:
    def __init__(self, plan: Plan) -> None:
        paths = plan.policy.workdir, plan.home, plan.tmp, plan.package_directory
        self.roles = dict(zip(ROLES, paths, strict=True))
        self._own_root = plan.own_root
        self._prefixes = _prefixes(self.roles)

    def name_of(self, path: str) -> str:
        return _by_role(self._prefixes, path) or ROOT + path.removeprefix(self._own_root)

    def path_of(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        return self.roles.get(top, self._own_root).rstrip("/") + slash + rest or "/"

    def moved(self, target: str, saved_roles: Mapping[str, str]) -> str:
        """Where a link has to lead, if the directory that it led into is elsewhere now."""
        name = _by_role(_prefixes(saved_roles), target)
        return self.path_of(name) if name else target


def _prefixes(roles: Mapping[str, str]) -> list[tuple[str, str]]:
    """The innermost first. An image's workdir or home may be the root, which has a name already."""
    found = [(f"{roles[role]}/", role) for role in ROLES if roles[role] != "/"]
    return sorted(found, key=lambda pair: -len(pair[0]))


def _by_role(prefixes: list[tuple[str, str]], path: str) -> str | None:
    ended = f"{path}/"
    for prefix, role in prefixes:
        if ended.startswith(prefix):
            return role + path[len(prefix) - 1 :]
    return None
