"""Users and groups, by the tables of the image that is being built."""

from __future__ import annotations

from ..images.image import Defect
from ..plan.as_built import find_account

MOST_ID = 2**32 - 2
_REMEDY = "Add it in an earlier step, or give its number."


def owner(root: str, text: str) -> tuple[int, int]:
    """For `--chown` and WORKDIR. A bare number is the group's too."""
    user, _, group = text.partition(":")
    uid, gid = (_id(user),) * 2 if user.isdecimal() else _account(root, user or "root")[:2]
    return uid, _group(root, group) if group else gid


def identity(root: str, text: str) -> tuple[str, str]:
    """For RUN: the `user` to give a sandbox, and its home. Naming a group leaves out all others."""
    user, _, group = text.partition(":")
    user = user or "0"
    if user.isdecimal() and not find_account(root, "passwd", user):
        return f"{_id(user)}:{_group(root, group or '0')}", "/root" if user == "0" else "/"
    uid, _, home = _account(root, user)
    return f"{uid}:{_group(root, group)}" if group else user, home


def _account(root: str, name: str) -> tuple[int, int, str]:
    if row := find_account(root, "passwd", name):
        return _id(row[2]), _id(row[3]), row[5]
    if name == "root":
        return 0, 0, "/root"
    raise Defect(f"the user {name[:100]!r} is not in the image's /etc/passwd", _REMEDY)


def _group(root: str, name: str) -> int:
    if name.isdecimal():
        return _id(name)
    if row := find_account(root, "group", name):
        return _id(row[2])
    if name == "root":
        return 0
    raise Defect(f"the group {name[:100]!r} is not in the image's /etc/group", _REMEDY)


def _id(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or int(text) > MOST_ID:
        raise Defect(f"{text[:100]!r} is not an id", "Give a smaller number.")
    return int(text)
