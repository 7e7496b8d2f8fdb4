"""Hints about files: those that the sandbox does not see, may not change, or has no room for."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable

from ...backends.base import WATCHDOG
from ...plan import Plan
from ...plan.grants import Grant
from ...plan.layout import Bind, Scratch, is_within
from ..calls.limit_hints import size
from ..drivers.steps import Op, offload
from . import on_host
from .complaints import Complaint
from .scene import Place, Scene

_KERNELS = ("/dev", "/proc", "/sys")
_WORD = r"""['"]?([^\s'";&|)]+)"""
_MOVES_TO = re.compile(rf"(?:\bcd +|\s-C *|chdir\(|\bcwd ?[=:] ?){_WORD}")
_SEARCHES = re.compile(rf"\s-I *{_WORD}")
# What a failure says, or shows of its code, when it was to change a file.
_WRITING = (
    r"^(touch|mkdir|tee|rm|rmdir|mv|ln|install|chmod|truncate|mktemp):|\bfor writ|output file|temporary file"
    r"|(cannot|can't|could(n't| not)|unable to|failed to) (create|touch|remove|write|save|lock|mkdir|make)"
    r"""|[,=] ?['"]([wax][bt+]*|r[bt]?\+b?)(:\w+)?['"]|O_CREAT|O_WRONLY|database|FileOutputStream"""
    r"|\b(mkdirs?|makedirs|mkdtemp|mkstemp|unlink|rmdir|rename|rmtree|writeFile|appendFile)(Sync)?\b"
    r"|\b(basicConfig|\w*FileHandler|\w+Writer|imwrite|imsave|urlretrieve|make_archive|extractall)\("
    r"|\.(save|savefig|savez|savetxt|write_text|write_bytes|touch|remove|to_[a-z]+)\("
)
# What comes before a path in code that writes to it.
_WRITES_TO = (
    r"(>|\s-[oO]|\s--out[\w-]{0,9}=?|\bof=|\btar -?\w{0,5}c\w{0,5}f|\bzip( -\w{1,5})?"
    r"""|(writeFile|appendFile|createWriteStream)(Sync)?\() *['"]?"""
)
_MOST_NAMED = 5


def _places(scene: Scene, complaint: Complaint) -> Op[list[Place]]:
    """A relative path is taken from where the code last moved to, and from where a compiler searches."""
    directory = posixpath.join(scene.cwd, *_MOVES_TO.findall(scene.code)[-1:])
    searched = (posixpath.join(directory, path) for path in _SEARCHES.findall(scene.code)[:3])
    bases = [directory, *searched]
    paths = (posixpath.join(base, path) for path in complaint.paths for base in bases)
    return (yield from scene.places([path for path in dict.fromkeys(paths) if "\0" not in path]))


def _was_writing(scene: Scene, complaint: Complaint) -> bool:
    targets = "|".join(map(re.escape, complaint.paths))
    is_target = bool(targets) and re.search(rf"{_WRITES_TO}({targets})(?![\w./-])", scene.code)
    return complaint.kind == "EROFS" or bool(is_target) or complaint.mentions(_WRITING)


def _grant_of(plan: Plan, path: str) -> Grant | None:
    return next((grant for grant in reversed(plan.grants) if is_within(path, grant.mount.target)), None)


def _holder(grant: Grant, path: str, parts: Iterable[str]) -> str | None:
    """Which of these parts of the mount holds `path`."""
    return next((top for part in parts if is_within(path, top := f"{grant.mount.target}/{part}")), None)


def out_of_sight(scene: Scene, complaint: Complaint) -> Op[str]:
    plan = scene.plan
    places = yield from _places(scene, complaint)
    for place in places:
        grant = _grant_of(plan, place.real)
        if grant and grant.mount.exclude and (hidden := _holder(grant, place.real, grant.hidden)):
            # In a copy, the code is free to make a file of that name.
            if grant.mount.mode != "copy" or place.state == "missing":
                return f"{hidden!r} is hidden by its mount's `exclude`."
        elif place.state != "open" and complaint.kind != "EROFS":
            is_writing = _was_writing(scene, complaint)
            if hint := (yield from offload(lambda: _left_on_host(scene, place, is_writing))):  # noqa: B023
                return hint
    if complaint.kind == "EACCES" and any(place.state == "shut" for place in places):
        return "" if _was_writing(scene, complaint) else scene.difference("tmp")
    if complaint.kind == "ENOENT" and places and all(place.state == "missing" for place in places):
        return (yield from offload(lambda: _beside_the_caller(scene, complaint)))
    return ""


def _left_on_host(scene: Scene, place: Place, is_writing: bool) -> str:
    plan, path = scene.plan, place.real
    if on_host.has_device(path):
        setting = "gpus" if path.startswith("/dev/nvidia") else "devices"
        return f"{path} is a device of the host's. `{setting}` passes one in, where the backend can."
    is_own = any(is_within(path, top) for top in (plan.policy.workdir, plan.home))
    if is_own or _grant_of(plan, path) or (place.state != "missing" and plan.layout.mount_at(path)):
        return ""
    if not on_host.has(path):
        # A new file in a directory of the host's. One such as /mnt or /tmp is not what was meant.
        path = posixpath.dirname(path)
        if not is_writing or path.count("/") < 2 or not on_host.has(path):
            return ""
    for grant in reversed(plan.grants):
        source, target = str(grant.mount.source), grant.mount.target
        if is_within(path, source):
            return f"That is the host's path. In the sandbox it is {target + path[len(source) :]!r}."
    return f"{path!r} is on the host, but the sandbox sees only what `mounts` grants."


def _beside_the_caller(scene: Scene, complaint: Complaint) -> str:
    """Code that was written for the caller's own working directory."""
    here = on_host.working_directory()
    mounts = scene.policy.mounts
    if _MOVES_TO.search(scene.code) or _was_writing(scene, complaint):
        return ""
    if any(is_within(here, str(mount.source)) or is_within(scene.cwd, mount.target) for mount in mounts):
        return ""
    for path in complaint.paths:
        name = posixpath.relpath(path, scene.cwd) if is_within(path, scene.cwd.rstrip("/")) else path
        is_plain = not name.startswith(("/", "..")) and name in scene.code
        if is_plain and scene.code.count(name) == 1 and on_host.has(f"{here}/{name}"):
            return f"{name!r} is in the caller's directory, but the sandbox sees only what `mounts` grants."
    return ""


def unwritable(scene: Scene, complaint: Complaint) -> Op[str]:
    if not _was_writing(scene, complaint):
        return ""
    plan = scene.plan
    places = yield from _places(scene, complaint)
    for place in places:
        if complaint.kind != "EROFS" and any(is_within(place.real, top) for top in _KERNELS):
            continue
        if not _is_writable(plan, place.real):
            # What is missing may also be the source of a copy or a move, or a file to remove.
            if complaint.kind != "ENOENT" or (
                place.state == "missing" and not complaint.mentions(r"stat\b|remove|unlink|rename|rmtree|^mv")
            ):
                return _why_unwritable(plan, place.real)
        elif complaint.kind == "EACCES" and place.owner == "root" and scene.policy.allow_root:
            return "" if scene.is_root else "Only root can write there. Run the command with user='root'."
    # Only the plan makes anything read-only, and a relative path may have been from any directory.
    is_placed = any(path.startswith("/") for path in complaint.paths)
    return _where(plan) if complaint.kind == "EROFS" and not is_placed else ""


def _is_writable(plan: Plan, path: str) -> bool:
    mount = plan.layout.mount_at(path)
    if mount is None:
        return plan.has_writable_root
    return isinstance(mount, Scratch) or (isinstance(mount, Bind) and mount.writable)


def _why_unwritable(plan: Plan, path: str) -> str:
    grant = _grant_of(plan, path)
    if grant and grant.mount.mode == "ro":
        return f"{grant.mount.target} is mounted in mode 'ro'; 'copy' or 'rw' can be changed. {_where(plan)}"
    if grant and (protected := _holder(grant, path, grant.protected)):
        why = "its mount's `readonly` protects it" if grant.mount.readonly else "the caller runs code from it"
        return f"{protected!r} cannot be changed: {why}."
    return _where(plan)


def _where(plan: Plan) -> str:
    own = [plan.policy.workdir, plan.home, plan.tmp, *(mount.target for mount in plan.policy.mounts)]
    writable = [path for path in dict.fromkeys(own) if _is_writable(plan, path)]
    named = [f"{path} ($TMPDIR)" if path == plan.tmp != "/tmp" else path for path in writable[:_MOST_NAMED]]
    return f"The code cannot write there. It can write in {', '.join(named)}."


def no_room(scene: Scene, complaint: Complaint) -> Op[str]:
    """The files may be gone by now, so this rules out the other things that can be full."""
    plan = scene.plan
    if "/dev/full" in scene.code + complaint.line or complaint.mentions("watch|inotify|shmget|semget"):
        return ""
    live = [mount.target for mount in plan.policy.mounts if mount.mode == "rw"]
    if any(is_within(path, top) for path in complaint.paths for top in live):
        return ""
    if live and plan.tmp not in (yield from scene.ask("nearly_full", plan.tmp)):
        return ""
    if plan.on_disk and scene.running.guest.mechanisms["disk"] == WATCHDOG:
        return "The host's disk is full. Free some space there."
    if plan.on_disk:
        return f"Files may take {size(plan.storage_size)}: limits.disk."
    return f"Files may take {size(plan.storage_size)}: limits.disk, or 3/4 of limits.memory if that is less."


def set_id(scene: Scene, complaint: Complaint) -> Op[str]:
    """Nothing but the rule against set-id files refuses a file's owner a change of mode."""
    live = [mount.target for mount in scene.policy.mounts if mount.mode == "rw"]
    if not live or not complaint.mentions(r"chmod|permissions|change mode|by group|copy(mode|stat)"):
        return ""
    places = yield from _places(scene, complaint)
    if not places or any(place.owner != "user" and not scene.is_root for place in places):
        return ""
    return (
        f"No file can be made set-uid or set-gid while a mount is in mode 'rw', as {live[0]} is. "
        "Leave out that bit (for git, --shared), or use mode='copy'."
    )
