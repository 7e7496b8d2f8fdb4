"""The host's end of a sandboxed Jupyter kernel. To Jupyter it is the kernel; it runs none of the code."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys
from importlib import resources
from typing import Any, NamedTuple

from ..errors import ProtocolError, UnsupportedError, needs_extra
from ..handles.sandbox import AsyncSandbox, Sandbox
from ..handles.spawned import AsyncSpawned
from ..host.atomic_file import AtomicFile
from ..host.rendering import safe_text
from ..session.drivers.in_loop import run_async
from ..session.ops import questions
from ..shared import Violation
from . import messages

with needs_extra("jupyter"):
    import zmq
    import zmq.asyncio
    from jupyter_client.jsonutil import json_default
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.session import Session

_KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.PUB, "hb": zmq.REP}
# A message gets this much room, however small `limits.output` is.
_LEAST_MESSAGE = 1024 * 1024
_REMEMBERED_REQUESTS = 10_000
_LINGER_MILLISECONDS = 1000
_LONGEST_LOG = 64 * 1024


def check(sandbox: Sandbox) -> None:
    """Raise now what would otherwise show in Jupyter only as a kernel that dies."""
    if sandbox.policy.syscalls == "strict":
        raise UnsupportedError("syscalls: a kernel has to start a process, which 'strict' forbids.")
    if not sandbox.exec(["python3", "-c", "import ipykernel"]).ok:
        raise UnsupportedError(
            "The sandbox's Python has no ipykernel. Add it to the image, or without an image: "
            "pip install 'isolate-sandbox[jupyter]'"
        )


def install(arguments: list[str], name: str, display_name: str, prefix: str | None) -> str:
    """Write the kernelspec, for the user or under `prefix`. Return its directory."""
    # -P, since Jupyter starts a kernel in the notebook's directory, where the guest may be able to write.
    argv = [sys.executable, "-P", "-m", "isolate", "kernel", "start", *arguments, "{connection_file}"]
    spec = {"argv": argv, "display_name": display_name, "language": "python", "interrupt_mode": "message"}
    # Jupyter's own installer deletes the earlier spec before it writes the new one.
    kernels = f"{prefix}/share/jupyter/kernels" if prefix else KernelSpecManager().user_kernel_dir
    directory = os.path.abspath(os.path.join(kernels, name.lower()))
    os.makedirs(directory, 0o755, exist_ok=True)
    with contextlib.closing(AtomicFile(os.path.realpath(f"{directory}/kernel.json"))) as draft:
        draft.file.write(json.dumps(spec, indent=1).encode())
        os.fchmod(draft.file.fileno(), 0o644)
        draft.publish()
    return directory


async def serve(sandbox: AsyncSandbox, connection: dict[str, Any]) -> None:
    """Return when the kernel has ended, Jupyter has gone, or SIGTERM has come."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    limit = max(sandbox.policy.limits.output, _LEAST_MESSAGE)
    package = resources.files(__name__.partition(".")[0])
    inside = ("notebook/bridge.py", "notebook/startup.py", "guest/magics/pip.py")
    bridge, *sources = (package.joinpath(name).read_text("utf-8") for name in inside)
    with contextlib.ExitStack() as stack:
        context = zmq.asyncio.Context()
        stack.callback(context.destroy, _LINGER_MILLISECONDS)
        sockets = {name: _bind(context, connection, name) for name in _KINDS}
        async with sandbox:
            process = await sandbox.spawn(["python3", "-c", bridge, str(limit), *sources])
            relay = Relay(sandbox, process, sockets, connection)
            works = [relay.from_guest(limit), *map(relay.from_jupyter, ("shell", "control", "stdin"))]
            watches = [_echo(sockets["hb"]), _log(process), _until_orphaned(), terminated.wait()]
            tasks = [asyncio.ensure_future(work) for work in (*works, *watches)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            done.pop().result()


def _bind(context: zmq.asyncio.Context, connection: dict[str, Any], name: str) -> zmq.asyncio.Socket:
    socket = context.socket(_KINDS[name])
    if _KINDS[name] == zmq.ROUTER:
        socket.router_handover = 1  # a page that is reloaded comes back under the same identity
    transport = connection["transport"]
    socket.bind(
        f"{transport}://{connection['ip']}{':' if transport == 'tcp' else '-'}{connection[f'{name}_port']}"
    )
    return socket


async def _echo(heartbeat: zmq.asyncio.Socket) -> None:
    while True:
        await heartbeat.send_multipart(await heartbeat.recv_multipart())


async def _log(process: AsyncSpawned) -> None:
    """Jupyter's log gets the start of stderr, which says why a kernel did not come up."""
    room = _LONGEST_LOG
    while data := await process.stderr.read1():
        sys.stderr.write(safe_text(data[:room].decode(errors="replace")))
        room = max(0, room - len(data))
    await asyncio.Event().wait()  # the last messages may still be on their way


async def _until_orphaned() -> None:
    parent = os.getppid()
    while "JPY_PARENT_PID" not in os.environ or os.getppid() == parent:
        await asyncio.sleep(1)


class _Request(NamedTuple):
    channel: str
    identities: list[bytes]
    header: dict[str, Any]


class Relay:
    """The guest never learns Jupyter's key, and writes no header: it can only name a request."""

    def __init__(
        self,
        sandbox: AsyncSandbox,
        process: AsyncSpawned,
        sockets: dict[str, zmq.asyncio.Socket],
        connection: dict[str, Any],
    ) -> None:
        self._sandbox = sandbox
        self._process = process
        self._latest: _Request | None = None
        self._sockets = sockets
        self._session = Session(
            key=connection["key"].encode(), signature_scheme=connection.get("signature_scheme", "hmac-sha256")
        )
        self._requests: dict[str, _Request] = {}
        self._writing = asyncio.Lock()

    async def from_jupyter(self, channel: str) -> None:
        while True:
            frames = await self._sockets[channel].recv_multipart()
            try:
                identities, parts = self._session.feed_identities(frames)
                message = self._session.deserialize(parts)
            except (ValueError, TypeError, KeyError, IndexError) as error:
                print(f"isolate: dropped a message on the {channel} channel: {error}", file=sys.stderr)
                continue
            self._requests[message["msg_id"]] = _Request(channel, identities, message["header"])
            if len(self._requests) > _REMEMBERED_REQUESTS:
                del self._requests[next(iter(self._requests))]
            await self._pass_in(channel, {**message, "buffers": []})

    async def _pass_in(self, channel: str, message: object) -> None:
        data = json.dumps([channel, message], default=json_default).encode()
        with contextlib.suppress(BrokenPipeError):  # `from_guest` is about to see the end
            async with self._writing:
                await self._process.stdin.write(len(data).to_bytes(4, "big") + data)

    async def _install(self, requirements: object) -> None:
        question = {"op": "install", "requirements": requirements}
        try:
            answer, hint = await run_async(questions.answer(self._sandbox._core, question, None))
        except Violation as violation:
            raise ProtocolError(f"The kernel sent a malformed message: {violation}.") from None
        if hint:
            content = {"name": "stderr", "text": f"{hint}\n"}
            await self._send("iopub", [b"stream"], "stream", content, self._latest)
        await self._pass_in("install", answer)

    async def from_guest(self, limit: int) -> None:
        while size := int.from_bytes(await self._process.stdout.read(4), "big"):
            try:
                if size > limit:
                    raise ValueError(f"it has {size} bytes")
                record = json.loads(await self._process.stdout.read(size))
                kind, request = str(record["type"]), self._requests.get(record["parent"])
                content = record["content"]
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise ProtocolError(f"The kernel sent a malformed message: {error}.") from None
            if kind == "execute_input":
                self._latest = request
            if kind == "install":
                await self._install(content)
            elif kind in messages.BROADCASTS:
                await self._send("iopub", [kind.encode()], kind, messages.BROADCASTS[kind](content), request)
            elif request and kind == "input_request":
                await self._send("stdin", request.identities, kind, messages.INPUT_REQUEST(content), request)
            elif request and kind in messages.REPLIES and request.header["msg_type"] == f"{kind[:-5]}request":
                reply = messages.REPLIES[kind](content)
                await self._send(request.channel, request.identities, kind, reply, request)

    async def _send(
        self, channel: str, prefix: list[bytes], kind: str, content: dict[str, Any], request: _Request | None
    ) -> None:
        message = self._session.msg(kind, content, parent=request.header if request else None)
        await self._sockets[channel].send_multipart(self._session.serialize(message, prefix))
