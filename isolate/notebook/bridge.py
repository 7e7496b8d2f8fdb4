"""Runs inside the sandbox: starts ipykernel, and passes its messages over stdio as sized JSON.

So the kernel needs no network, and no ZeroMQ parser on the host reads the guest's bytes.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import zmq
from jupyter_client.jsonutil import json_default
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

_STARTUP_SECONDS = 600
_QUIET_MILLISECONDS = 250


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(len(data).to_bytes(4, "big") + data)
    sys.stdout.buffer.flush()


def _pass_out(message: dict[str, Any], limit: int) -> None:
    record = {"type": message["msg_type"], "parent": message["parent_header"].get("msg_id")}
    data = json.dumps({**record, "content": message["content"]}, default=json_default).encode()
    if len(data) > limit:
        note = "[An output was left out: it passed limits.output.]\n"
        failure = {"status": "error", "ename": "OutputTooLarge", "evalue": note, "traceback": [note]}
        if record["type"].endswith("_reply"):
            data = json.dumps({**record, "content": {**failure, "execution_count": None}}).encode()
        else:
            data = json.dumps(
                {**record, "type": "stream", "content": {"name": "stderr", "text": note}}
            ).encode()
    _write(data)


def main(limit: int, startup: str, pip_source: str) -> None:
    folder = tempfile.mkdtemp()
    installs: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
    address = f"ipc://{folder}/install"
    installs.bind(address)
    startup += f"\nmain(shell, {address!r}, {pip_source!r})"
    first_line = f"exec(compile({startup!r}, '<startup>', 'exec'), dict(shell=get_ipython()))"
    manager = KernelManager(
        transport="ipc",
        ip=os.path.join(folder, "kernel"),
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # which leaves this Python's own ipykernel
    )
    settings = ["--HistoryManager.hist_file=:memory:", f"--IPKernelApp.exec_lines={first_line}"]
    manager.start_kernel(stdout=subprocess.DEVNULL, extra_arguments=settings)
    client = manager.blocking_client()
    client.start_channels(hb=False)
    client.wait_for_ready(_STARTUP_SECONDS)
    names = ("iopub", "shell", "control", "stdin")
    channels = {name: getattr(client, f"{name}_channel") for name in names}
    poller = zmq.Poller()
    for source in (0, installs, *(channel.socket for channel in channels.values())):
        poller.register(source, zmq.POLLIN)
    while True:
        ready = dict(poller.poll(_QUIET_MILLISECONDS))
        if not ready and not manager.is_alive():
            return
        if 0 in ready:
            name, message = json.loads(_read(int.from_bytes(_read(4), "big")))
            (installs.send_json if name == "install" else channels[name].send)(message)
        if installs in ready:
            _write(json.dumps({"type": "install", "parent": None, "content": installs.recv_json()}).encode())
        for channel in channels.values():
            if channel.socket in ready:
                _pass_out(channel.get_msg(), limit)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
