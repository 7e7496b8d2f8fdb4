"""The caller's end of the reaper. It starts on first use, and again if it has died."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading

from ...host import lifeline
from . import reaper


class _Reaper(lifeline.Helper):
    def __init__(self) -> None:
        # Not all of sys.path, which may lead into a directory that the guest can write.
        packages = os.path.dirname(sys.modules["docker"].__path__[0])
        argv = [sys.executable, "-I", reaper.__file__, str(os.getpid()), packages]
        super().__init__(argv, stdin=subprocess.PIPE)
        self.tell(_watched)

    def tell(self, news: reaper.News) -> None:
        assert self.process.stdin
        self.process.stdin.write(pickle.dumps(news))


_reapers = lifeline.Helpers[_Reaper]()
_watched: dict[str, reaper.Removal] = {}
_lock = threading.Lock()


def update(name: str, removal: reaper.Removal | None) -> None:
    """Have the container `name` removed if the caller dies. With None, it has gone already."""
    with _lock:
        reaper.apply(_watched, {name: removal})
        helper = _reapers.get(_Reaper)
        with contextlib.suppress(OSError):
            return helper.tell({name: removal})
        helper.stop()  # it has just died, and the next one hears of all
        _reapers.get(_Reaper)
        return None


def _leave_to_parent() -> None:
    global _lock
    _watched.clear()
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
