"""The owner and all of its helpers go in the same instant. To the next start, that was in an earlier boot."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

from isolate import Sandbox
from isolate.backends import Container
from isolate.host import leftovers
from isolate.host.paths import cache_directory
from tests import census, host
from tests.waiting import eventually

from . import life


def _changed(field, value):
    fields = leftovers.stamp().split(":")
    fields[field] = value
    return ":".join(fields)


def _cut_off(backend, stamp):
    """Return the id of a sandbox whose owner had `stamp`."""
    sb, (ready, tell) = Sandbox(backend), os.pipe()
    if not (owner := os.fork()):
        try:
            with mock.patch.object(leftovers, "stamp", return_value=stamp):
                sb.shell("mkdir -p closed/inner && touch closed/inner/file && chmod 0 closed").check()
                leftovers.make_directory(cache_directory())
            os.write(tell, b".")
            signal.pause()
        finally:
            os._exit(1)
    os.close(tell)
    assert os.read(ready, 1)
    os.close(ready)
    # The engine lives on, and would remove a container that exited. So that is only stopped.
    everyone = {owner, *host.descendants(owner)}
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in host.descendants(id=sb.id) if number == signal.SIGSTOP else ():
            if host.read_process(pid, "cmdline").endswith(f"\0{sb.id}\0"):
                os.kill(pid, number)
        for pid in everyone:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    assert eventually(lambda: not any(map(host.is_running, everyone)))
    for group in host.cgroups_named(sb.id):  # these are in the kernel's memory
        assert eventually(lambda: not (group / "cgroup.procs").read_text())  # noqa: B023
        group.rmdir()
    return sb.id


def _plant_strangers(parent, name, earlier):
    """Each looks like a leftover but for one thing."""
    elsewhere = Path(f"elsewhere-{name}").absolute()
    elsewhere.mkdir()
    os.symlink(earlier, elsewhere / leftovers.MARK)
    os.symlink(elsewhere, parent / f"{name}link")
    marks = {
        "unmarked": None,
        "alive": leftovers.stamp(),
        "other-machine": earlier.replace(earlier.split(":")[1], "0" * 16),
        "other-namespace": _changed(3, "1").rpartition(":")[0] + ":99999999",
        "other-version": "0" + earlier,
    }
    for kind, mark in marks.items():
        (parent / f"{name}{kind}").mkdir()
        if mark:
            os.symlink(mark, parent / f"{name}{kind}" / leftovers.MARK)
    return [parent / f"{name}link" / leftovers.MARK, *(parent / f"{name}{kind}" for kind in marks)]


def power_cut(backend):
    os.environ["ISOLATE_CACHE"] = os.path.abspath("cache")
    earlier, tmp, cache = _changed(2, "an-earlier-boot"), Path(tempfile.gettempdir()), cache_directory()
    id = _cut_off(backend, earlier)
    (work,) = cache.glob("isolate-work-*")
    keeps_things = backend == "landlock" or isinstance(backend, Container)
    assert bool(census.remains(backend, id)) == keeps_things
    strangers = _plant_strangers(tmp, "isolate-", earlier) + _plant_strangers(cache, "isolate-work-", earlier)

    with Sandbox(backend) as living:
        assert _next_start(backend) == 0
        assert living.shell("ls").ok
    assert not work.exists()
    assert all(map(os.path.lexists, strangers))
    os.mkdir("empty")
    assert not list(tmp.glob(f"*{id}*"))
    tempfile.tempdir = "empty"
    census.assert_nothing_remains(backend, id)


def _next_start(backend):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    try:
        with leftovers.temporary_directory(cache_directory()):
            life.assert_another_works(backend)
        os._exit(0)
    finally:
        os._exit(1)
