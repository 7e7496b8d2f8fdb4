"""Running `owned_copy`, with the ids that it needs."""

from __future__ import annotations

import errno
import json
import os
import subprocess
import sys
from typing import Any

from ..errors import BackendUnavailableError, printable
from ..linux.idmap import IdMap, is_privileged

_PROGRAM = os.path.join(os.path.dirname(__file__), "owned_copy.py")
GET_IDS = "Install newuidmap (package uidmap), and give yourself 65536 ids in /etc/subuid and /etc/subgid"


def remove(directory: str) -> None:
    """Remove what belongs to the caller's subordinate ids."""
    run({"remove": directory}, IdMap.choose(with_pool=True), (0, 0))


def run(orders: dict[str, Any], ids: IdMap, user: tuple[int, int]) -> None:
    argv = [sys.executable, "-I", "-S", _PROGRAM, *([] if is_privileged() else ["unshare"])]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as helper:
        assert helper.stdout
        try:
            if helper.stdout.read(1) and not is_privileged():
                ids.apply(helper.pid, user)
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
