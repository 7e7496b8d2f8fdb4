"""Running `owned_copy`, with the ids that it needs."""

from __future__ import annotations

import errno
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from ..errors import BackendUnavailableError, SandboxError, printable
from ..linux.idmap import is_privileged, map_every_id

_PROGRAM = os.path.join(os.path.dirname(__file__), "owned_copy.py")
GET_IDS = "Install newuidmap (package uidmap), and give yourself 65536 ids in /etc/subuid and /etc/subgid"


def remove_with_subordinate_ids(path: str) -> None:
    """For a tree that the caller alone may not remove: a copy of an image, or a sandbox's own files."""
    try:
        run({"remove": path}, map_every_id)
    except (OSError, SandboxError) as error:
        if os.path.lexists(path):
            cause = error.cause if isinstance(error, BackendUnavailableError) else error
            raise SandboxError(
                printable(f"Cannot remove {path}, which holds files of your subordinate ids ({cause}).")
                + "\nRemedy: check your entries in /etc/subuid and /etc/subgid, or have root remove it."
            ) from error


def run(orders: dict[str, Any], map_ids: Callable[[int], None]) -> None:
    """`map_ids` takes the pid of an ordinary user's helper, which is waiting in its user namespace."""
    argv = [sys.executable, "-I", "-S", _PROGRAM, *([] if is_privileged() else ["unshare"])]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as helper:
        assert helper.stdout
        try:
            if helper.stdout.read(1) and not is_privileged():
                map_ids(helper.pid)
            code, words = helper.communicate(json.dumps(orders).encode())
        except BaseException:
            helper.kill()
            raise
    if not helper.returncode:
        return
    cause = printable(os.fsdecode(words).strip()[-500:])
    if code.isdigit() and int(code) not in (errno.EPERM, errno.EINVAL):
        raise OSError(int(code), cause)
    raise BackendUnavailableError(
        f"The image cache cannot hold files of other users: {cause}.",
        f"It takes unprivileged user namespaces, and ISOLATE_CACHE on a local disk. {GET_IDS}.",
    )
