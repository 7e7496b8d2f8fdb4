"""What isolate is compared with, each doing the same work and checking its answer."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from isolate import Sandbox

CODE = "print(6 * 7)"
PANDAS = "import pandas; print(pandas.Series([6, 7]).prod())"
# What a peer has to show in order to run this interpreter.
PROGRAMS = ["/usr", *(path for path in {sys.prefix, sys.base_prefix} if not path.startswith("/usr"))]


def open_run_close(backend, code=CODE, **arguments):
    with Sandbox(backend, **arguments) as sandbox:
        assert sandbox.run(code).stdout == "42\n"


def bubblewrap(code=CODE):
    argv = ["bwrap", "--unshare-all", "--proc", "/proc", "--dev", "/dev"]
    argv += (word for path in PROGRAMS for word in ("--ro-bind", path, path))
    argv += (word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}"))
    assert subprocess.check_output([*argv, sys.executable, "-c", code]) == b"42\n"


@contextlib.contextmanager
def ipykernel():
    """Yield a function that makes one warm call, and waits for its output as a notebook does."""
    from jupyter_client.manager import KernelManager

    with tempfile.TemporaryDirectory() as directory:
        manager = KernelManager(transport="ipc", ip=f"{directory}/kernel")
        manager.start_kernel(stderr=subprocess.DEVNULL)
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)

        def call():
            messages = []
            client.execute_interactive(CODE, output_hook=messages.append, store_history=False)
            assert "".join(message["content"].get("text", "") for message in messages) == "42\n"

        try:
            yield call
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def bare_runsc(code=CODE):
    """Yield a function that runs this interpreter under `runsc run`, with the least bundle that works."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory, "rootfs")
        root.mkdir()
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": str(root), "readonly": True},
            "process": {"args": [sys.executable, "-c", code], "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": p, "source": p, "type": "bind", "options": ["rbind", "ro"]} for p in PROGRAMS
            ],
            "linux": {
                "namespaces": [{"type": kind} for kind in ("user", "pid", "mount", "network", "ipc", "uts")],
                "uidMappings": [{"containerID": 0, "hostID": os.getuid(), "size": 1}],
                "gidMappings": [{"containerID": 0, "hostID": os.getgid(), "size": 1}],
            },
        }
        Path(directory, "config.json").write_text(json.dumps(spec))
        argv = ["runsc", f"--root={directory}/state", "--network=none", "--ignore-cgroups", "run"]

        def run():
            command = [*argv, f"--bundle={directory}", secrets.token_hex(8)]
            assert subprocess.check_output(command, stdin=subprocess.DEVNULL) == b"42\n"

        yield run
