"""`run --in NAME` and `exec --in NAME`: code for a sandbox that a service holds."""

from __future__ import annotations

import contextlib
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Any

import click

from ..errors import SandboxError
from ..policy import values
from ..result import Result
from .lasting import given

if TYPE_CHECKING:
    from ..service.client.sandbox import RemoteSandbox

Write = Callable[[bytes], object]

option = click.option("--in", "name", metavar="NAME", help="Use a sandbox that `isolate create` has made.")


def check_flags(flags: dict[str, Any]) -> None:
    for name in given(flags):
        if name not in ("timeout", "install", "forward"):
            context = click.get_current_context()
            flag = next(each.opts[0] for each in context.command.params if each.name == name)
            raise click.UsageError(f"With --in the sandbox exists already. Give {flag} to `isolate create`.")


def timeout_of(sandbox: RemoteSandbox, flags: dict[str, Any]) -> float | None:
    if flags["timeout"] is None:
        return sandbox.policy.limits.timeout
    return values.or_none(values.seconds, "--timeout", flags["timeout"])


def callbacks(stdout: Write, stderr: Write) -> dict[str, Any]:
    return {"on_stdout": lambda text: stdout(text.encode()), "on_stderr": lambda text: stderr(text.encode())}


def run(sandbox: RemoteSandbox, code: str, language: Any, argv: Sequence[str], **options: Any) -> Result:
    """Python is a cell of the sandbox's own interpreter, so that it sees what other clients have left."""
    if len(argv) > 1 and language == "python":
        sandbox.run(f"__import__('sys').argv[:] = {list(argv)!r}", timeout=options["timeout"])
    elif len(argv) > 1:
        words = ["bash", "-c", code] if language == "bash" else ["node", "-e", code, "--"]
        return sandbox.exec([*words, *argv], **options)
    return sandbox.run(code, language=language, **options)


def pass_through(
    sandbox: RemoteSandbox,
    argv: Sequence[str],
    user: str | None,
    timeout: float | None,
    streams: tuple[IO[bytes] | None, Write, Write],
) -> int | None:
    """Byte for byte, which a call's callbacks are not. The exit code, or None after a timeout."""
    stdin, stdout, stderr = streams

    def feed() -> None:
        with contextlib.suppress(OSError, SandboxError):
            while stdin and (data := stdin.read(1 << 18)):
                command.stdin.write(data)
            command.stdin.close()

    def copy(read: Callable[[], bytes], write: Write) -> None:
        try:
            while data := read():
                write(data)
        except BrokenPipeError:
            command.kill()
            raise

    with ThreadPoolExecutor(2) as threads, sandbox.spawn(argv, user=user) as command:
        threading.Thread(target=feed, daemon=True).start()
        copies = [
            threads.submit(copy, command.stdout.read1, stdout),
            threads.submit(copy, command.stderr.read1, stderr),
        ]
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = command.wait(timeout)
        command.kill()  # or what it left in the background would hold the output open
        for each in copies:
            each.result()
        return code
