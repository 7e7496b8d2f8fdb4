"""What showing the walls costs. Nothing else does this work, so each figure stands against an allowance."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from isolate import Mount, Sandbox
from isolate.describe.start_check import StartCheck
from tests.host import plant

from . import peers
from .measure import Row, benchmark, timed

_HANGING = {
    "hanging.py": "import time\nclass Hanging: name, launch = 'hanging', lambda *_: time.sleep(600)\n",
    "hanging-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: hanging\nVersion: 1\n",
    "hanging-1.dist-info/entry_points.txt": "[isolate.backends]\nhanging = hanging:Hanging\n",
}


@benchmark
def start_check():
    """Both halves of the read-back, timed inside real starts, where nothing of /proc is cached yet."""
    spent = []

    def clocked(method):
        def wrapper(*arguments):
            start = time.perf_counter()
            method(*arguments)
            spent[-1] += (time.perf_counter() - start) * 1000

        return wrapper

    with (
        mock.patch.multiple(
            StartCheck, __init__=clocked(StartCheck.__init__), enforce=clocked(StartCheck.enforce)
        ),
        tempfile.TemporaryDirectory() as folder,
    ):
        for label, mounts in (("", []), (", with a mount", [Mount(folder)])):
            for _ in range(200):
                spent.append(0.0)
                peers.open_run_close("process", mounts=mounts)
            yield Row(f"`process`: the read-back in a start{label}", spent[-200:], "the allowance", [1], 1)


@benchmark
def verify():
    def check():
        assert sandbox.verify().ok

    with Sandbox("process") as sandbox:
        seconds = [sample / 1000 for sample in timed(check, 5)]
    yield Row("`process`: `verify()`", seconds, "the allowance", [5], 1, "s")


@benchmark
def doctor():
    """With a backend that never answers, as on a host whose KVM hangs."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(plant(Path(folder), _HANGING)), *sys.path])
        env = {**os.environ, "PYTHONPATH": path, "ISOLATE_ENGINE": "none", "ISOLATE_CACHE": f"{folder}/cache"}

        def consult():
            output = subprocess.check_output([sys.executable, "-m", "isolate", "doctor"], env=env, text=True)
            assert "did not start within" in output

        seconds = [sample / 1000 for sample in timed(consult, 1)]
    yield Row("`isolate doctor`, with a backend that hangs", seconds, "the allowance", [20], 1, "s")
