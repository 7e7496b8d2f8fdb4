"""Each way of breaking the stream, against each operation: one typed error, in time and in bounded memory."""

import asyncio
import os
import socket
import time

import pytest

from isolate import AsyncSandbox, Mount, Network, ProtocolError, Result, SandboxError
from isolate.shared import frames
from isolate.shared.multiplexer import REPLY, STDERR, STDIN, WINDOW
from tests.host import memory_below
from tests.waiting import seconds

from .agent import OUTCOME, Impostor, message

CHUNK = bytes(frames.MAX_DATA)
HURRY = 0.01


def spawn(sb, folder):
    with sb.spawn(["true"], timeout=sb.policy.limits.timeout) as command:
        command.wait()
    return sb.exec(["true"])  # a handle has only an exit code to give


def forward(sb, folder):
    with sb.forward(80) as door, socket.create_connection(("127.0.0.1", door.port)):
        return sb.exec(["true"])


OPERATIONS = {
    "run": lambda sb, folder: sb.run("1"),
    "script": lambda sb, folder: sb.run("1", fresh=True, input=CHUNK * 8),
    "exec": lambda sb, folder: sb.exec(["true"], on_stderr=len),
    "spawn": spawn,
    "interpreter": lambda sb, folder: sb.interpreter("bash"),
    "forward": forward,
    "read": lambda sb, folder: sb.files.read_bytes("a"),
    "write": lambda sb, folder: sb.files.write_bytes("a", CHUNK * 8),
    "list": lambda sb, folder: sb.files.list(),
    "upload": lambda sb, folder: sb.files.upload(folder),
    "download": lambda sb, folder: sb.files.download("a", folder),
    "changes": lambda sb, folder: sb.changes(),
    "mark": lambda sb, folder: sb.mark(),
    "sync": lambda sb, folder: sb.sync(),
    "tools": lambda sb, folder: sb.run("tool()"),
    "install": lambda sb, folder: sb.install("absent"),
    "snapshot": lambda sb, folder: sb.snapshot(folder / "saved"),
    "fork": lambda sb, folder: sb.fork(memory=False),
}


def needs(operation, folder):
    return {
        "sync": {"mounts": [Mount(folder, "/data", mode="rw")]},
        "tools": {"tools": {"tool": len}, "network": Network(["example.test"])},
    }.get(operation, {})


def forever(step):
    def act(request):
        while True:
            step(request)

    return act


def answer_and_trickle(request):
    request.tell(OUTCOME)
    forever(lambda request: (request.write(STDERR, b"."), time.sleep(0.002)))(request)


VIOLATIONS = {
    "noise": lambda r: r.send(b"\xff" * 100),
    "a huge frame": lambda r: r.send(frames.pack(frames.DATA, r.id)[:6] + b"\xff" * 4),
    "another channel": lambda r: r.send(message(OUTCOME, r.id + 100)),
    "the wrong way": lambda r: r.send(frames.pack(frames.DATA, r.id, STDIN, b"x")),
    "no such lane": lambda r: r.send(frames.pack(frames.DATA, r.id, 200, b"x")),
    "credit unearned": lambda r: r.send(frames.pack(frames.CREDIT, r.id, STDIN, (4 * WINDOW).to_bytes(4))),
    "a pause": lambda r: r.send(frames.pack(frames.PAUSE)),
    "a channel of its own": lambda r: r.send(frames.pack(frames.OPEN, 2, 0, message({"op": "file"})[10:])),
    "answers twice": lambda r: r.send(message(OUTCOME, r.id) * 2 + frames.pack(frames.CLOSE, r.id)),
    "no answer": lambda r: r.send(frames.pack(frames.CLOSE, r.id)),
    "wrong types": lambda r: r.finish(exit_code="0"),
    "out of range": lambda r: r.finish(signal=10**5000),
    "a flood of messages": forever(lambda r: r.send(message({}, r.id) * 1000)),
}
STALLS = {
    "silence": lambda r: None,
    "mid-frame": lambda r: r.send(frames.pack(frames.DATA, r.id, REPLY, bytes(100))[:50]),
    "hangs up": lambda r: r.hang_up(),
    "answers and trickles": answer_and_trickle,
    "floods within the window": forever(lambda r: r.write(STDERR, CHUNK)),
    "floods past the window": forever(lambda r: r.send(frames.pack(frames.DATA, r.id, STDERR, CHUNK))),
    "floods with empty frames": forever(lambda r: r.send(frames.pack(frames.DATA, r.id, REPLY) * 100)),
}


@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name != "forward"])
def test_a_violation_is_a_protocol_error_and_the_end(against, folder, operation):
    for name, act in VIOLATIONS.items():
        sb = against(act, **needs(operation, folder))
        with pytest.raises(ProtocolError):
            OPERATIONS[operation](sb, folder)
        assert (sb.alive, os.listdir(folder)) == (False, []), name


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_stall_or_a_flood_ends_by_the_deadline(against, folder, operation):
    for name, act in STALLS.items():
        sb = against(act, hurry=HURRY, **needs(operation, folder))
        started = time.monotonic()
        with memory_below(32 << 20):
            try:
                outcome = OPERATIONS[operation](sb, folder)
            except SandboxError as error:
                outcome = error
        assert isinstance(outcome, SandboxError) or (isinstance(outcome, Result) and not outcome.ok), name
        assert time.monotonic() - started < seconds(10), name
        assert (sb.alive, os.listdir(folder)) == (False, []), name


@pytest.mark.parametrize("act", [*VIOLATIONS.values(), *STALLS.values()], ids=[*VIOLATIONS, *STALLS])
def test_the_start_fails(against, act):
    with memory_below(32 << 20), pytest.raises(SandboxError):
        against(act, hurry=HURRY, from_the_start=True)


@pytest.mark.parametrize("act", STALLS.values(), ids=STALLS)
def test_the_event_loop_goes_on_and_a_task_can_be_cancelled(act):
    async def main():
        async with AsyncSandbox(agent := Impostor(act, reply_timeout=HURRY)) as sb:
            agent.turn()
            task = asyncio.create_task(sb.exec(["true"], timeout=None))
            await asyncio.to_thread(agent.acted.wait)
            task.cancel()
            await asyncio.wait([task], timeout=seconds(10))
            assert task.cancelled() or isinstance(task.exception(), SandboxError) or not task.result().ok
            assert not sb.alive

    asyncio.run(main())
