"""What this program and its sandboxes hold on the host. Nothing of anybody else's is counted."""

import asyncio
import contextlib
import gc
import glob
import os
import tempfile
import threading

from isolate.backends import Container
from isolate.backends.container.spec import LABEL
from isolate.session.drivers.reactor import reactor
from isolate.shared import libc
from tests import host
from tests.waiting import eventually

# These serve all of a caller's sandboxes, and stay until it exits.
_HELPERS = (
    "backends.support.launcher.server",
    "backends.support.watchdog.server",
    "backends.support.disk.watchdog",
    "container/reaper.py",
)
# Of each fork server: a blank one, and one with a root.
MOST_SPARES = 2


def adopt_orphans():
    """So that a process whose parent has died still counts as ours."""
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)


def parent(pid):
    return int(host.status(pid).get("PPid", [0])[0])


def _all_children(pid):
    tasks = (os.path.basename(path) for path in glob.glob(f"/proc/{pid}/task/*"))
    return [int(child) for task in tasks for child in host.read_process(pid, f"task/{task}/children").split()]


def children(pid):
    """Zombies too, but no spares."""
    return [child for child in _all_children(pid) if not host.is_spare(child)]


def spares(server):
    return [child for child in _all_children(server) if host.is_spare(child)]


def helpers():
    """A fork of one keeps its command line, but has left its session."""
    return {
        pid
        for pid in children(os.getpid())
        if any(name in host.read_process(pid, "cmdline") for name in _HELPERS)
        and host.status(pid).get("NSpid", [])[1:] == []
        and host.status(pid).get("Name") != ["isolate-supervi"]  # the kernel keeps 15 bytes
    }


def open_files():
    """What each descriptor leads to. It is read on the reactor, which so has nothing open just then."""

    async def look():
        found = {}
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):  # the listing's own
                found[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
        return found

    return asyncio.run_coroutine_threadsafe(look(), reactor()).result()


def descriptors():
    return len(open_files())


def containers(backend):
    """The ids of the sandboxes that the backend's engine knows, if it has an engine."""
    if not isinstance(backend, Container):
        return []
    import docker

    with docker.APIClient(backend.engine) as api:
        return [row["Labels"][LABEL] for row in api.containers(all=True, filters={"label": LABEL})]


def remains(backend, id, spared=()):
    """What is left of the sandbox `id`, when no other is open. The program has a TMPDIR of its own."""
    processes = host.descendants(id=id) - helpers() - set(spared)
    found = {
        "processes": {pid: host.read_process(pid, "cmdline")[-200:] for pid in processes},
        "spares": [pid for server in helpers() for pid in spares(server)[MOST_SPARES:]],
        "threads": [thread for thread in threading.enumerate() if thread.name == "isolate-destroy"],
        "cgroups": host.cgroups_named(id),
        "mounts": [line for line in host.read_process("self", "mountinfo").splitlines() if id in line],
        "files": [*os.listdir(tempfile.gettempdir()), *glob.glob(f"/tmp/*{id}*")],
        "containers": [name for name in containers(backend) if name == id],
    }
    return {kind: things for kind, things in found.items() if things}


def assert_nothing_remains(backend, id, most_descriptors=None, spared=()):
    assert eventually(lambda: not remains(backend, id, spared)), remains(backend, id, spared)
    if most_descriptors is not None and descriptors() > most_descriptors:
        gc.collect()  # the SDK's connections are in cycles
        assert eventually(lambda: descriptors() <= most_descriptors, 5), (descriptors(), most_descriptors)
