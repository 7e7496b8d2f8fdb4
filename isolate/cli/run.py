"""`isolate run` and `isolate exec`."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, NoReturn, get_args

import click

from ..errors import PolicyError, printable
from ..handles.sandbox import Sandbox
from ..host.rendering import SafeStream
from ..policy.addresses import parse_port
from ..policy.flags import sandbox_arguments, sandbox_options
from ..result import Result
from ..session.calls.exchange import Capture
from ..session.calls.results import Streams
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.steps import Notify, Op
from ..session.ops import arguments
from ..session.ops.arguments import FROM_POLICY
from ..session.ops.execute import finish, interpret, script_request
from ..session.ops.run import Language
from . import inside, lasting

if TYPE_CHECKING:
    from ..service.client.sandbox import RemoteSandbox

_LANGUAGE_OF_SUFFIX = {".sh": "bash", ".bash": "bash", ".js": "javascript", ".cjs": "javascript"}
_TIMED_OUT = 124
_BROKEN_PIPE = 141

_cpu_time = click.option("--cpu-time", metavar="SECONDS", help="End the code after this much CPU time.")
_json = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON, instead of the output."
)
_install = click.option("--install", multiple=True, metavar="REQUIREMENT", help="Add a Python package first.")
_forward = click.option(
    "--forward", multiple=True, metavar="[HOST_PORT:]PORT", help="Put a guest's port on the host's loopback."
)


class _Passthrough(Capture):
    """Writes a stream out as it comes, and keeps only enough of it for a hint.

    It goes byte for byte, except to a terminal, which the code may colour but not drive.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(16384, self.write)
        self._file = file
        self._for_terminal = SafeStream() if file.isatty() else None

    def take(self, data: bytes) -> Op[None]:
        self.keep(data)
        yield Notify(self.write, data)

    def write(self, data: Any) -> None:
        self._file.write(self._for_terminal.take(data) if self._for_terminal else data)
        self._file.flush()


@click.command("run")
@click.argument("file", required=False)
@click.argument("args", nargs=-1)
@click.option("--code", "-c", metavar="CODE", help="The code itself, instead of a FILE.")
@click.option(
    "--language", "-l", type=click.Choice(get_args(Language)), help="[default: by suffix, else python]"
)
@inside.option
@sandbox_options
@_install
@_forward
@_cpu_time
@_json
def run_command(
    file: str | None,
    args: tuple[str, ...],
    code: str | None,
    language: str | None,
    name: str | None,
    cpu_time: Any,
    as_json: bool,
    **flags: Any,
) -> NoReturn:
    """Run code from -c, a FILE or stdin, and exit with its exit code.

    ARGS reach the code as its arguments. Put `--` before them if one begins with a dash.
    """
    if code is not None:
        argv = ["-c", *([] if file is None else [file]), *args]
    else:
        argv = [file or "-", *args]
        language = language or _LANGUAGE_OF_SUFFIX.get(Path(argv[0]).suffix)
    has_stdin = code is not None or argv[0] != "-"
    if name is not None:
        inside.check_flags(flags)
        source = _read_code(argv[0], language or "python") if code is None else code
        with lasting.found(name) as held:
            options = _options(held, flags, cpu_time, has_stdin, as_json)
            _conclude(
                held, flags, lambda: inside.run(held, source, language or "python", argv, **options), as_json
            )
    sandbox = Sandbox(**sandbox_arguments(flags))
    code = _read_code(argv[0], language or "python") if code is None else code
    streams, session = _streams(sandbox, has_stdin, as_json), sandbox._core
    if language in (None, "python"):
        request = script_request(session, code, None, argv)
        request["wants_value"] = as_json
        operation = finish(session, request, streams, FROM_POLICY, cpu_time)
    else:
        assert language
        words = [language, *argv] if language == "bash" else [language, "--", *argv]
        command = arguments.command(sandbox.policy, words, None, None, None)
        operation = interpret(session, language, code, command, streams, FROM_POLICY, cpu_time)
    _conclude(sandbox, flags, lambda: run_blocking(operation), as_json)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, required=True)
@inside.option
@sandbox_options
@click.option("--user", "-u", metavar="NAME", help="Another user than `sandbox`. Needs --allow-root.")
@_install
@_forward
@_cpu_time
@_json
def exec_command(
    argv: tuple[str, ...], name: str | None, user: str | None, cpu_time: Any, as_json: bool, **flags: Any
) -> NoReturn:
    """Run one command, and exit with its exit code.

    On a terminal it is interactive, with a terminal of its own and no timeout but --timeout.
    """
    if name is not None:
        inside.check_flags(flags)
        with lasting.found(name) as held:
            _exec_in(held, argv, user, cpu_time, as_json, flags)
    sandbox = Sandbox(**sandbox_arguments(flags))
    request = arguments.command(sandbox.policy, argv, None, None, user)
    if not as_json and cpu_time is None and os.isatty(0) and os.isatty(1):
        from .terminal import interact

        with _prepared(sandbox, flags):
            sys.exit(
                interact(sandbox, argv, user, sandbox.policy.limits.timeout if flags["timeout"] else None)
            )
    streams = _streams(sandbox, has_stdin=True, as_json=as_json)
    operation = finish(sandbox._core, request, streams, FROM_POLICY, cpu_time)
    _conclude(sandbox, flags, lambda: run_blocking(operation), as_json)


def _exec_in(
    held: RemoteSandbox,
    argv: tuple[str, ...],
    user: str | None,
    cpu_time: Any,
    as_json: bool,
    flags: dict[str, Any],
) -> NoReturn:
    if as_json or cpu_time is not None:
        options = _options(held, flags, cpu_time, True, as_json)
        _conclude(held, flags, lambda: held.exec(argv, user=user, **options), as_json)
    timeout = inside.timeout_of(held, flags)
    with _prepared(held, flags):
        if lasting.has_terminal():
            from .terminal import interact

            sys.exit(interact(held, argv, user, timeout if flags["timeout"] else None))
        writes = _Passthrough(sys.stdout.buffer).write, _Passthrough(sys.stderr.buffer).write
        code = inside.pass_through(held, argv, user, timeout, (_stdin(), *writes))
    if code is None:
        click.echo(
            f"isolate: The command was ended after {timeout:g} s. --timeout gives it longer.", err=True
        )
    sys.exit(_TIMED_OUT if code is None else code)


def _options(
    held: RemoteSandbox, flags: dict[str, Any], cpu_time: Any, has_stdin: bool, as_json: bool
) -> dict[str, Any]:
    """The keywords of a call to a sandbox that a service holds."""
    options = {
        "input": _stdin() if has_stdin else None,
        "timeout": inside.timeout_of(held, flags),
        "cpu_time": cpu_time,
    }
    writes = _Passthrough(sys.stdout.buffer).write, _Passthrough(sys.stderr.buffer).write
    return options if as_json else options | inside.callbacks(*writes)


def _read_code(name: str, language: str) -> str:
    if name == "-" and os.isatty(0):
        raise click.UsageError(
            "Give the code with -c, as a FILE, or on stdin. For a shell: isolate exec bash"
        )
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").replace("\r\n", "\n")
        if language == "python":
            return importlib.util.decode_source(data)
        return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    except OSError as error:
        raise click.UsageError(
            f"Cannot read {name}: {error.strerror}. To give code itself, use -c."
        ) from None
    except (SyntaxError, UnicodeError) as error:
        raise click.UsageError(f"Cannot decode {name}: {error}. Save it as UTF-8.") from None


def _stdin() -> IO[bytes] | None:
    # Unbuffered, since Python cannot exit while another thread waits in a buffered read.
    return open(0, "rb", buffering=0, closefd=False) if sys.stdin else None


def _streams(sandbox: Sandbox, has_stdin: bool, as_json: bool) -> Streams:
    stdin = _stdin() if has_stdin else None
    if as_json:
        return Streams(stdin, Capture(sandbox.policy.limits.output), Capture(sandbox.policy.limits.output))
    return Streams(stdin, _Passthrough(sys.stdout.buffer), _Passthrough(sys.stderr.buffer))


@contextlib.contextmanager
def _prepared(sandbox: Sandbox | RemoteSandbox, flags: dict[str, Any]) -> Iterator[None]:
    forwards = list(map(_ports, flags["forward"]))
    try:
        with sandbox:
            if flags["install"]:
                sandbox.install(*flags["install"])
            for host_port, port in forwards:
                url = sandbox.forward(port, host_port=host_port).url
                click.echo(f"isolate: port {port} is at {url}", err=True)
            yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain again as it exits
        sys.exit(_BROKEN_PIPE)


def _ports(text: str) -> tuple[int, int]:
    host_port, colon, port = text.rpartition(":")
    try:
        return parse_port(host_port) if colon else 0, parse_port(port)
    except ValueError as error:
        raise PolicyError(f"--forward: {text!r} is not [HOST_PORT:]PORT: {error}.") from None


def _conclude(
    sandbox: Sandbox | RemoteSandbox, flags: dict[str, Any], call: Callable[[], Result], as_json: bool
) -> NoReturn:
    with _prepared(sandbox, flags):
        result = call()
    if as_json:
        click.echo(json.dumps(result.to_dict(), allow_nan=False))
    else:
        # A cell, unlike a script, does not print these itself.
        if not isinstance(sandbox, Sandbox):
            if result.error and result.error.traceback not in result.stderr:
                click.echo(printable(result.error.traceback.rstrip()), err=True)
            if result.state_lost:
                click.echo("isolate: The interpreter was replaced, and its variables are gone.", err=True)
        for line in result._advice():
            click.echo(f"isolate: {line}", err=True)
    sys.exit(_TIMED_OUT if result.reason == "timeout" else result.exit_code)
