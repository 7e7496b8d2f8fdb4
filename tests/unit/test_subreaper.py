import errno
import os

from isolate.guest import subreaper


def test_a_subreaper_can_check_itself_under_musl(monkeypatch):
    """If it could not, it would decline every command, and each would cost three forks."""

    def as_in_musl(pid):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "sched_getscheduler", as_in_musl)
    scheduling, _ = subreaper._inherited()
    assert os.sched_getaffinity(0) in scheduling
