"""How much this program or a server holds, with its helpers, and whether that has grown."""

import gc
import glob
import mmap
import os
import re
import tempfile
import threading
import time

from isolate.session.drivers import in_loop
from tests import census, host

_MIB = 1024 * 1024
# An allocator keeps some of what it was given.
_SLACK = {"memory": 8 * _MIB, "helpers' memory": 8 * _MIB, "objects": 2000}


def _memory(pid):
    return int(host.status(pid).get("RssAnon", [0])[0]) * 1024


def _descriptors(pid):
    """A process that is not dumpable shows only the size of its table, which never shrinks."""
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except PermissionError:
        return int(host.status(pid)["FDSize"][0])


def _family(pid):
    return [member for child in census.children(pid) for member in (child, *_family(child))]


class Ids:
    """The id of every sandbox so far, which tells what is ours from what other runs have on the machine.

    They are in a file, since a set of 100,000 would look like a leak.
    """

    def __init__(self, file):
        self._fd = file.fileno()
        os.write(self._fd, b"\n")

    def add(self, id):
        os.write(self._fd, f"{id}\n".encode())

    def __contains__(self, id):
        with mmap.mmap(self._fd, 0, prot=mmap.PROT_READ) as lines:
            return lines.find(os.fsencode(f"\n{id}\n")) >= 0


def _of_owner(owner, ids=(), spared=()):
    """What the process that owns the sandboxes holds. Its children `spared` are an engine's."""
    ours = [pid for top in census.children(owner) if top not in spared for pid in (top, *_family(top))]
    living = list(filter(host.is_running, ours))
    # An engine starts a sandbox's processes elsewhere, and the agent's last argument is its id.
    pids = filter(str.isdigit, os.listdir("/proc"))
    elsewhere = [pid for pid in pids if host.read_process(pid, "cmdline")[-17:-1] in ids]
    of_our_launchers = tuple(f"isolate-{pid:06x}" for pid in (owner, *living))
    # A fork server may or may not have its spares just now. It holds two descriptors for each.
    spares = [len(census.spares(pid)) for pid in living]
    return {
        "helpers' descriptors": sum(map(_descriptors, living)) - 2 * sum(spares),
        "surplus spares": sum(max(0, count - census.MOST_SPARES) for count in spares),
        "threads": len(os.listdir(f"/proc/{owner}/task")),
        "processes": len({*living, *map(int, elsewhere)}),
        "zombies": len(ours) - len(living),
        "mounts": sum(
            tempfile.gettempdir() in line or any(id in ids for id in re.findall("[0-9a-f]{16}", line))
            for line in host.read_process(owner, "mountinfo").splitlines()
        ),
        "cgroups": sum(
            group.name[-16:] in ids or group.name.startswith(of_our_launchers)
            for group in host.cgroups_named("isolate-")
        ),
        "temporary files": len(os.listdir(tempfile.gettempdir()))
        + sum(path[-16:] in ids for path in glob.glob("/tmp/isolate-*")),
        "memory": _memory(owner),
        "helpers' memory": sum(map(_memory, living)),
    }


def of_this_program(backend, ids, spared):
    gc.collect()
    held = _of_owner(os.getpid(), ids, spared)
    # This pool starts threads as it needs them, up to its size, which a warm-up need not reach.
    pooled = sum(thread.name.startswith("isolate-async") for thread in threading.enumerate())
    return {
        **held,
        "threads": held["threads"] - min(pooled, in_loop._MOST_THREADS),
        "descriptors": census.descriptors(),
        "containers": len(census.containers(backend)),
        "objects": len(gc.get_objects()),
    }


def of_server(server):
    """Its directory holds its state and its cache. This program has adopted its orphans."""
    adopted = set(census.children(os.getpid())) - {server.process.pid}
    return {
        **_of_owner(server.process.pid),
        "orphans": sum(os.waitpid(pid, os.WNOHANG)[0] == 0 for pid in adopted - census.helpers()),
        "descriptors": _descriptors(server.process.pid),
        "stored files": sum(len(folders + files) for _, folders, files in os.walk(server.directory)),
    }


def settled(take):
    """A measure that has stopped changing: the last sandboxes' processes take a moment to be reaped."""
    last = take()
    for _ in range(20):
        time.sleep(0.5)
        last, before = take(), last
        if all(last[name] == before[name] for name in last.keys() - _SLACK.keys()):
            break
    return last


def growth(before, after):
    return {name: after[name] - before[name] for name in before if after[name] != before[name]}


def is_too_much(growth, **more_slack):
    return any(amount > (_SLACK | more_slack).get(name, 0) for name, amount in growth.items())
