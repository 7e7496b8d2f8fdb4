"""A host on which no wall can be built."""

import os
import subprocess
import sys

import pytest

from isolate.backends.gvisor import runsc
from isolate.backends.selection.starts import Start
from isolate.doctor.doctor import Diagnosis
from tests import host
from tests.backends import require

EVERY_WAY_TO_ASK = """
import os, isolate, isolate.backends
try:
    os.pidfd_open(os.getpid())
    print("capable")
except OSError:
    pass
for backend in None, "process", "landlock", "gvisor", "firecracker", isolate.backends.Process():
    try:
        isolate.Sandbox(backend)
    except isolate.BackendUnavailableError as error:
        print(error.cause)
"""


def test_a_host_that_is_itself_gvisor_is_named(tmp_path):
    require("gvisor")
    flags = [f"--root={tmp_path}", "--network=none", "--ignore-cgroups", f"--rootless={bool(os.geteuid())}"]
    argv = [runsc.locate(), *flags, "do", sys.executable, "-c", EVERY_WAY_TO_ASK]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=host.CHECKOUT)
    lines = done.stdout.splitlines()
    if "capable" in lines:
        pytest.skip("this runsc has pidfd_open")
    assert lines == lines[:1] * 6 != [], done.stderr
    assert lines[0].startswith("This host is itself a gVisor sandbox")
    assert "pidfd_open" in lines[0]


def test_the_doctor_says_a_shared_cause_once():
    text = str(Diagnosis([Start(name, False, 0, "The cause.", "The remedy.") for name in "abc"]))
    assert (text.count("The cause."), text.count("As for a.")) == (1, 2)
