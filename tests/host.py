"""What tests do and see on the host's side of the wall."""

import contextlib
import os
import pickle
import secrets
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

from tests.waiting import seconds

CHECKOUT = Path(__file__).resolve().parent.parent


def token():
    return f"canary-{secrets.token_hex(8)}"


def plant(top, files):
    """Write `files`, a mapping of relative path to text, beneath `top`."""
    top.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def contents(top):
    """The text of each regular file beneath `top`."""
    files = (path for path in top.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(top)): path.read_text() for path in files}


def succeeding(sandbox, scripts, **options):
    """Those of the shell `scripts` that succeed, all tried in one call."""
    lines = (f"if ( {script} ) >/dev/null; then echo {n}; fi" for n, script in enumerate(scripts))
    result = sandbox.shell("\n".join(lines), **options).check()
    return [scripts[int(number)] for number in result.stdout.split()]


def read_process(pid, name):
    """A file of /proc/PID, or nothing if the process has gone or keeps it to itself."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def status(pid):
    rows = (line.partition(":") for line in read_process(pid, "status").splitlines())
    return {name: value.split() for name, _, value in rows}


def is_running(pid):
    return status(pid).get("State", ["Z"])[0] not in "ZX"


def is_spare(pid):
    """A child that the fork server has made ahead of need. It belongs to no sandbox."""
    found = status(pid)
    return found.get("Name") == ["isolate-spare"] and found["NSpid"][-1] == "1"


def descendants(ancestor=None, id=None):
    """The living processes beneath `ancestor`, or beneath this one, but for the fork server's spares.

    A runtime may start a sandbox's processes elsewhere, so those that carry its `id`, and theirs, count too.
    """
    parents = {int(pid): status(pid).get("PPid") for pid in os.listdir("/proc") if pid.isdigit()}
    found = {pid for pid in parents if id and id in read_process(pid, "cmdline")}
    generation = {ancestor or os.getpid(), *found}
    while generation := {pid for pid, parent in parents.items() if parent and int(parent[0]) in generation}:
        found |= generation
    return {pid for pid in found if is_running(pid) and not is_spare(pid)}


def cgroups_named(part):
    """The cgroups directly beneath this process's own whose name holds `part`."""
    own = {line.split(":", 2)[2].lstrip("/") for line in read_process("self", "cgroup").splitlines()}
    roots = [Path("/sys/fs/cgroup"), *Path("/sys/fs/cgroup").glob("*/")]
    return [group for root in roots for path in own for group in (root / path).glob(f"*{part}*")]


@contextlib.contextmanager
def caller(backend, script, *, python=sys.executable, path=sys.path, **options):
    """A program of its own that uses isolate. It has `backend`, and pipes for its stdin and stdout."""
    prelude = (
        f"import os, pickle, sys; sys.path += {[str(CHECKOUT), *path]!r}\n"
        f"from isolate import *; backend = pickle.loads({pickle.dumps(backend)!r})\n"
    )
    argv = [python, "-u", "-c", prelude + textwrap.dedent(script)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def output_of(backend, script, **options):
    """Run a `caller` to its end, which must be a good one."""
    with caller(backend, script, **options) as child:
        output = child.communicate(timeout=seconds(100))[0]
    assert child.returncode == 0, output
    return output


def own_python(prefix):
    """Make a virtual environment whose interpreter is a copy that this user owns."""
    subprocess.run([sys.executable, "-m", "venv", "--copies", "--without-pip", prefix], check=True)
    return prefix / "bin/python"


@contextlib.contextmanager
def memory_below(size):
    """What Python allocates in the block, in any thread, stays below `size` at its peak."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
