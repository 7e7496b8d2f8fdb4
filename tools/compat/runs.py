"""One module of CPython's tests, run outside or in a sandbox, to the outcome of each of its cases."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from isolate import Limits, Mount, Sandbox
from tests.waiting import seconds
from tools.runner import SYSTEM_PATH

from .suite import PYTHON

PASSED = "passed"
_DRIVER = Path(__file__).with_name("driver.py")
_REPORT = "report"
_SECONDS = 900
# The capabilities last only until the loopback is up.
OWN_NETWORK = [
    *("unshare", "--user", "--map-current-user", "--net", "--keep-caps", "sh", "-c"),
    'ip link set lo up && exec setpriv --inh-caps=-all --ambient-caps=-all env --default-signal "$@"',
    "sh",
]


def _command(module, cases):
    return [PYTHON, _DRIVER.name, _REPORT, str(seconds(_SECONDS)), module, *cases]


def outside(suite, module, cases=()):
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "HOME": home, "TMPDIR": home, "PYTHONPATH": suite}
        shutil.copy(_DRIVER, home)
        done = subprocess.run(
            [*OWN_NETWORK, *_command(module, cases)],
            cwd=home,
            env=env,
            input=b"",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        report = Path(home, _REPORT)
        if not report.exists():
            raise RuntimeError(f"{module} gave no report outside: {os.fsdecode(done.stdout[-2000:])}")
        return _outcomes(report.read_bytes())


@contextlib.contextmanager
def sandbox(backend, suite):
    limits, env = Limits(timeout=seconds(_SECONDS + 60)), {"PYTHONPATH": str(suite)}
    with Sandbox(backend, mounts=[Mount(suite)], limits=limits) as sb:
        sb.files.upload(_DRIVER)
        yield functools.partial(_inside, sb, env)


def in_a_new_sandbox(backend, suite, module, cases=()):
    with sandbox(backend, suite) as run:
        return run(module, cases)


def _inside(sb, env, module, cases=()):
    sb.files.write_bytes(_REPORT, b"")
    result = sb.exec(_command(module, cases), env=env)
    if not result.ok:
        print(f"{module} was cut short: {result.to_text(max_chars=2000)}", flush=True)
    return _outcomes(sb.files.read_bytes(_REPORT)) if sb.alive else {}


def _outcomes(report):
    """By case: `PASSED`, or the first thing that happened instead."""
    outcomes = {}
    for name, outcome in map(json.loads, report.splitlines()):
        if outcomes.get(name, PASSED) == PASSED:
            outcomes[name] = outcome
    return outcomes
