"""Firecracker. On a host whose KVM works, run it as the others; else in the lab, as docs/lab.md shows."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isolate import BackendUnavailableError, Limits, Sandbox
from isolate.backends import Firecracker
from isolate.backends.firecracker import disks, initramfs, kernel, programs, spec
from isolate.plan.host import python_environment

from . import peers
from .measure import Row, benchmark, in_turns

LABEL = "`firecracker`, emulated" if os.environ.get("ISOLATE_LAB") else "`firecracker`"
BACKEND = Firecracker(boot_timeout=300) if os.environ.get("ISOLATE_LAB") else Firecracker()

ANSWER = f"import sys; {peers.CODE}; sys.stdout.flush(); import time; time.sleep(600)"
ECHO = f"""
import socket
listener = socket.socket(socket.AF_VSOCK)
listener.bind((socket.VMADDR_CID_ANY, 1024))
listener.listen()
{peers.CODE}
stream = listener.accept()[0]
while True: stream.send(stream.recv(100))
"""


@contextlib.contextmanager
def bare_firecracker(code):
    """Yield a function that boots the same kernel and disks into `python -c`, with no jail or API."""
    linux, layers, size = kernel.find(None, None), disks.root_disks(()), spec.Size.of(Limits())
    with tempfile.TemporaryDirectory() as directory:
        command, drivers = [sys.executable, "-c", code], [linux.path("modules")]
        first_steps = initramfs.build(drivers, len(layers), command, python_environment(), b"")
        Path(directory, "initramfs").write_bytes(first_steps)
        machine = {
            "boot-source": {
                "kernel_image_path": str(linux.path("image")),
                "initrd_path": "initramfs",
                "boot_args": " ".join(spec.KERNEL_ARGUMENTS),
            },
            "drives": [
                {
                    "drive_id": str(n),
                    "path_on_host": str(layer.path("disk")),
                    "is_root_device": False,
                    "is_read_only": True,
                }
                for n, layer in enumerate(layers)
            ],
            "machine-config": {"vcpu_count": size.cpus, "mem_size_mib": size.memory_mib},
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        }
        Path(directory, "machine.json").write_text(json.dumps(machine))
        argv = [programs.find(None), "--no-api", "--config-file", "machine.json"]

        @contextlib.contextmanager
        def boot():
            with subprocess.Popen(
                argv, cwd=directory, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
            ) as vmm:
                try:
                    assert b"42\r\n" in vmm.stdout
                    yield f"{directory}/vsock"
                finally:
                    vmm.kill()
                    os.unlink(f"{directory}/vsock")

        yield boot


@contextlib.contextmanager
def first_result():
    with Sandbox(BACKEND) as sandbox:
        assert sandbox.run(peers.CODE).stdout == "42\n"
        yield sandbox


def time_to_enter(context):
    began = time.perf_counter()
    with context():
        return time.perf_counter() - began


@benchmark
def microvm():
    try:
        time_to_enter(first_result)
    except BackendUnavailableError as error:
        print(f"Skipping firecracker: {error.cause}", file=sys.stderr)
        return
    with bare_firecracker(ANSWER) as boot:
        ours, theirs = zip(
            *((time_to_enter(first_result), time_to_enter(boot)) for _ in range(5)), strict=True
        )
    yield Row(f"{LABEL}: start to first result", ours, "bare Firecracker", theirs, 1.3, unit="s")

    with (
        bare_firecracker(ECHO) as boot,
        boot() as vsock,
        socket.socket(socket.AF_UNIX) as stream,
        first_result() as sandbox,
    ):
        stream.connect(vsock)
        stream.sendall(b"CONNECT 1024\n")
        assert stream.recv(100).startswith(b"OK")

        def call():
            assert sandbox.run(peers.CODE).stdout == "42\n"

        def round_trip():
            stream.sendall(b"42")
            assert stream.recv(100) == b"42"

        ours, theirs = in_turns(call, round_trip, count=300)
    yield Row(f"{LABEL}: a warm `run`", ours, "bare vsock round trip", theirs, 4)
