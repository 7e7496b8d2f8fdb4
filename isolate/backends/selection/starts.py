"""Whether each backend really starts here.

Each is tried in a process of its own. That can be killed at the deadline whatever hangs, and a sandbox dies
with its owner.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import attrs

from ...errors import printable

DEADLINE = 15.0

_ENTRY = (
    "import sys; sys.path[:] = sys.argv[3:]; from isolate.doctor.start_one import main; main(*sys.argv[1:3])"
)


@attrs.frozen
class Start:
    """`cause` and `remedy` are for one that failed. `timed_out` means that it was never heard from."""

    backend: str
    works: bool
    seconds: float
    cause: str | None = None
    remedy: str | None = None
    timed_out: bool = False
    kernel: str | None = None
    layers: list[str] = attrs.field(factory=list)
    mechanisms: dict[str, str] = attrs.field(factory=dict)
    not_covered: dict[str, str] = attrs.field(factory=dict)


def try_starting(names: Iterable[str], deadline: float) -> Iterator[Start]:
    """All are started at once, and reported in the order given."""
    end = time.monotonic() + deadline
    with ExitStack() as cleanup:
        for name, process, output in [(name, *_spawn(name, deadline, cleanup)) for name in names]:
            try:
                process.wait(max(0.0, end - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
            yield _outcome(name, process.returncode, output, deadline)


def _spawn(name: str, deadline: float, cleanup: ExitStack) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    # A file, since a helper that outlives the process would keep a pipe open.
    output = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    # Not the current directory, which may hold what untrusted code wrote.
    paths = [*filter(None, sys.path), str(Path(__file__).parents[3])]
    argv = [sys.executable, "-P", "-c", _ENTRY, name, str(deadline), *paths]
    process = cleanup.enter_context(
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    )
    cleanup.callback(process.kill)
    return process, output


def _outcome(name: str, exit_code: int | None, output: IO[bytes], deadline: float) -> Start:
    output.seek(0)
    lines = output.read().decode(errors="replace").splitlines()
    for line in lines:
        if line.startswith('{"backend": '):
            return Start(**json.loads(line))
    if exit_code is None:
        remedy = "On a slow or busy host, run `isolate doctor --deadline 120`. Or use another backend."
        return Start(
            name, False, deadline, f"It did not start within {deadline:g} s.", remedy, timed_out=True
        )
    cause = f"Its trial exited with status {exit_code}. {printable(' '.join(lines[-1:]))}".strip()
    return Start(name, False, 0.0, cause, f"Run `isolate run -b {name} -c pass` to see the whole error.")
