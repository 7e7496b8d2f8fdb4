"""How much this program and its helpers hold, and whether that has grown."""

import gc
import glob
import os
import re
import tempfile
import time

from tests import census, host

_MIB = 1024 * 1024
# An allocator keeps some of what it was given. The set of ids grows too.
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


def measure(backend, ids, spared):
    """`ids` are those of every sandbox so far. The processes `spared`, with their families, are an engine."""
    gc.collect()
    ours = [pid for top in census.children(os.getpid()) if top not in spared for pid in (top, *_family(top))]
    living = list(filter(host.is_running, ours))
    # An engine starts a sandbox's processes elsewhere, and the agent's last argument is its id.
    pids = filter(str.isdigit, os.listdir("/proc"))
    elsewhere = [pid for pid in pids if host.read_process(pid, "cmdline")[-17:-1] in ids]
    return {
        "descriptors": census.descriptors(),
        "helpers' descriptors": sum(map(_descriptors, living)),
        "threads": len(os.listdir("/proc/self/task")),
        "processes": len({*living, *map(int, elsewhere)}),
        "zombies": len(ours) - len(living),
        "mounts": sum(
            any(id in ids for id in re.findall("[0-9a-f]{16}", line))
            for line in host.read_process("self", "mountinfo").splitlines()
        ),
        "cgroups": sum(group.name[-16:] in ids for group in host.cgroups_named("isolate-")),
        "containers": len(census.containers(backend)),
        "temporary files": len(os.listdir(tempfile.gettempdir()))
        + sum(path[-16:] in ids for path in glob.glob("/tmp/isolate-*")),
        "memory": _memory(os.getpid()),
        "helpers' memory": sum(map(_memory, living)),
        "objects": len(gc.get_objects()),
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


def is_too_much(growth):
    return any(amount > _SLACK.get(name, 0) for name, amount in growth.items())
