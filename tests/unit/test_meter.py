import contextlib
import os

import pytest

from isolate.linux.meter import Meter
from isolate.shared import libc


def test_a_process_that_exits_between_two_looks_no_longer_counts(tmp_path, monkeypatch):
    """A made-up /proc, since a real exit cannot be timed to fall in between."""
    process = tmp_path / "proc/7"
    process.mkdir(parents=True)
    (process / "status").write_text("RssAnon: 4096 kB\n")
    resident = Meter._resident

    def then_exit(meter, pid):
        found = resident(meter, pid)
        (process / "status").write_text("State: Z\n")
        return found

    with contextlib.ExitStack() as cleanup:
        root = os.open(tmp_path, os.O_RDONLY)
        cleanup.callback(os.close, root)
        meter = Meter(root, cleanup)
        assert meter.process_memory(enough=1) == 4096 * 1024
        monkeypatch.setattr(Meter, "_resident", then_exit)
        assert meter.process_memory(enough=1) == 0


def test_nothing_is_signalled_through_the_callers_own_proc(monkeypatch):
    """The signals are only recorded, since they would reach every process of the machine."""
    sent = []
    monkeypatch.setattr(libc, "pidfd_send_signal", lambda *arguments: sent.append(arguments))
    with contextlib.ExitStack() as cleanup:
        root = os.open("/", os.O_RDONLY)
        cleanup.callback(os.close, root)
        with pytest.raises(OSError, match="the caller's own"):
            Meter(root, cleanup).pause()
    assert sent == []
