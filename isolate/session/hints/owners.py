"""The hint for an image that was not run as it was built, when its files' owners are what the code missed."""

from __future__ import annotations

import os
import re

from ...plan.layout import ancestors
from ...plan.skeleton import SANDBOX_ID
from ..drivers.steps import Op, offload
from .scene import Scene

_TAIL, _MOST_LINES, _MOST_PATHS = 4096, 8, 4
# As sudo, sshd, PostgreSQL and git put it. A service's script goes on to say only that it failed.
_WRONG_OWNER = re.compile(
    r"is owned by uid \d+, should be|must be owned by|(wrong|dubious|bad) ownership|has group or world access"
)
_DENIED = "Permission denied"
_NOT_MOVED = re.compile(r"renaming '.*' failed: Invalid cross-device link")
_PATH = re.compile(r"""(?<![^\s'"=(])/[^\s'":,;()\0]+""")


def lost(scene: Scene) -> Op[str]:
    root = scene.plan.image_root
    if not (root and scene.plan.image_id) or scene.policy.as_built:
        return ""
    text = (scene.result.stderr_bytes or scene.result.stdout_bytes)[-_TAIL:].decode(errors="replace")
    for age, line in enumerate(reversed(text.strip().split("\n")[-_MOST_LINES:])):
        paths = [path for path in _PATH.findall(line)[:_MOST_PATHS] if _is_the_images(scene, root, path)]
        if paths and (found := _WRONG_OWNER.search(line)) and found[0] not in scene.code:
            return "Here all of the image's files belong to `sandbox`. as_built=True keeps their owners."
        if age:
            continue
        if _NOT_MOVED.search(line) and not scene.policy.mounts:
            return "An image's directories can be renamed only with as_built=True."
        # `sandbox` owns them all, and root may use them, so it was another user who was refused.
        if paths and _DENIED in line and _DENIED not in scene.code and scene.policy.allow_root:
            path = paths[0]
            if uid := (yield from offload(lambda: _former_owner(root, path))):  # noqa: B023
                return f"{path} was built for the user {uid}. as_built=True keeps the image's owners."
    return ""


def _is_the_images(scene: Scene, root: str, path: str) -> bool:
    """Whether the image has it or its directory. No link is followed, or this would tell of the host."""
    mount = scene.plan.layout.mount_at(path)
    if (mount and not getattr(mount, "layered", False)) or os.path.normpath(path) != path:
        return False
    steps = [*reversed(list(ancestors(path))), path]
    if any(os.path.islink(root + step) for step in steps):
        return False
    return any(os.path.lexists(root + step) for step in steps[-2:])


def _former_owner(root: str, path: str) -> int:
    from ...images import originals

    given = originals.attributes(root) if originals.are_beside(root) else {}
    found = given.get(path if os.path.lexists(root + path) else os.path.dirname(path))
    return found.uid if found and found.uid != SANDBOX_ID else 0
