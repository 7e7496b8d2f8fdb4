"""Ubuntu takes all capabilities from a user namespace's maker. Here a profile on Python does that."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import attrs

from isolate import BackendUnavailableError, Policy, Sandbox
from isolate.backends import process
from isolate.backends.support.launcher import client, installation
from isolate.backends.support.launcher.compartment import launch
from isolate.plan.plan import Plan

from .apparmor import OWN_LABEL, isolate, load
from .checks import as_user, canary, protects_canary, refused, root_is_held_too, works

if os.geteuid():
    Path(OWN_LABEL).write_text("changeprofile unconfined")  # as Ubuntu's callers are


def play():
    upper, work = tempfile.mkdtemp(), tempfile.mkdtemp()
    os.chmod(upper, 0o755)
    layers = f"lowerdir=/usr/local,upperdir={upper},workdir={work}"
    subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", "/usr/local"], check=True)
    rules = "/{,**} rwlkmix, network, unix, signal, ptrace, change_profile,"
    load(f"profile restricted {os.path.realpath(sys.executable)} flags=(attach_disconnected) {{ {rules} }}")
    as_user("launcher:is_needed")
    isolate("mac", "install", "launcher")
    as_user(
        "launcher:lends_no_capability", "launcher:runs_none_of_the_callers_code", "launcher:starts_process"
    )
    isolate("mac", "install", "launcher", "--runsc", shutil.which("runsc"))
    as_user("launcher:starts_gvisor")


def is_needed():
    refused("process", "isolate mac install launcher", kind=BackendUnavailableError)


def starts_process():
    with Sandbox(preload=["json"]) as sb:
        assert (sb.backend, sb.describe().mac["label"]) == ("process", "isolate-launched (enforce)")
        assert sb.run("import sys; sys.prefix, 'json' in sys.modules").value == (sys.prefix, True)
        works(sb)
    protects_canary("process", canary("/data"), "isolate//&isolate-launched (enforce)", apparmor="isolate")
    root_is_held_too("process", apparmor="isolate")
    refused("process", "mounts:", "mode='copy'", mounts=[canary("/etc/extra")])
    refused("gvisor", "--runsc", kind=BackendUnavailableError)


def launched(code, **changes):
    """What a program prints that is started as root of a namespace, with no seccomp and no agent."""
    launch_spec = process._launch_spec(Plan.of(os.urandom(8).hex(), Policy(allow_root=True)))
    launch_spec = attrs.evolve(launch_spec, argv=["/bin/sh", "-c", code], **changes)
    with contextlib.ExitStack() as cleanup:
        reader, writer = os.pipe()
        compartment = launch(launch_spec, writer, writer, cleanup)
        os.close(writer)
        with open(reader) as output:
            return output.read() + compartment.last_words()


def lends_no_capability():
    said = launched(f"""
        grep CapEff /proc/self/status
        hostname other && echo renamed
        mount -t tmpfs none /tmp && echo mounted
        echo changeprofile isolate-launcher-build > {OWN_LABEL} && echo changed
        cat {OWN_LABEL}
    """).splitlines()
    # It holds every capability, so only the profile stands in its way.
    assert said[0].endswith("ffffffff"), said
    assert said[1] == "isolate-launched (enforce)", said


def runs_none_of_the_callers_code():
    folder = Path(tempfile.mkdtemp())
    (folder / "sitecustomize.py").write_text(f"open('{folder}/ran', 'w')")

    with mock.patch.object(client, "python_environment", return_value={"PYTHONPATH": str(folder)}):
        client.ForkServer(("sitecustomize", "absent"), installation.find()).stop()
        assert not (folder / "ran").exists()
        client.ForkServer(()).stop()
        assert (folder / "ran").exists()


def starts_gvisor():
    assert launched("echo ran", is_runsc=True).endswith("installed for another runsc")
    with Sandbox("gvisor") as sb:
        assert sb.describe().mac["label"] == "isolate-runsc (enforce)"
        assert sb.run("6 * 7").value == 42
