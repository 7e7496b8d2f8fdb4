"""The operations that run code."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ...errors import ExecutionError, SandboxClosedError
from ...policy import values
from ...policy.mount import StrPath
from ...result import Result
from ..calls.call import Call
from ..calls.exchange import Capture, Feed
from ..calls.results import Input, OutputCallback, Streams, collect
from ..calls.tools import Toolbox
from ..drivers.steps import Op, deadline_in
from ..files import transfer
from ..session import Session
from . import arguments
from .arguments import FROM_POLICY, Timeout

Language = Literal["python", "bash", "javascript"]

# For each language: its programs, the flag that takes code, and code that runs the file at {path}.
_INTERPRETERS = {
    "bash": (["bash", "sh"], "-c", ". '{path}'"),
    "javascript": (["node", "nodejs"], "-e", "(0, eval)(require('fs').readFileSync('{path}', 'utf8'))"),
}
# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 120_000


class Runner(Session):
    toolbox: Toolbox | None = None

    def run(
        self,
        code: str,
        *,
        language: Language = "python",
        input: Input | None = None,
        variables: Mapping[str, object] | None = None,
        fresh: bool = False,
        timeout: Timeout = FROM_POLICY,
        cpu_time: float | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Op[Result]:
        """Run code. Python is a notebook cell: state persists, and the last expression is the value.

        Args:
            language: "bash" and "javascript" run as one-off programs.
            input: Its stdin. Without it, stdin is at end of file.
            variables: Plain data to bind first. Python only.
            fresh: Run Python as a script in a new process, with none of the cells' state.
            timeout: Seconds until all that the call started is ended. None means no limit.
            cpu_time: The same, in CPU seconds.
            on_stdout: Called with each piece of output as it comes, whatever `limits.output` keeps.
        """
        arguments.source_text("code", code)
        values.choice("language", language, ("python", *_INTERPRETERS))
        streams = self._streams(input, on_stdout, on_stderr)
        if language == "python":
            request = self.python_request(code, variables, ["<script>"] if fresh else None)
            return (yield from self.finish(request, streams, timeout, cpu_time))
        if variables:
            raise ValueError(
                f"variables are for Python only; give {language} its data as `input` or in a file"
            )
        return (yield from self.interpret(language, code, {}, streams, timeout, cpu_time))

    def exec(
        self,
        argv: Sequence[StrPath],
        *,
        input: Input | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        max_output: int | str | None = None,
        timeout: Timeout = FROM_POLICY,
        cpu_time: float | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Op[Result]:
        """Run one command, and return when it exits. Children that it left in the background live on.

        `cwd` is relative to the workdir, `env` adds to the policy's, and `user` needs `allow_root`.
        `max_output` takes the place of `limits.output`. The other arguments are those of `run`.
        """
        request = arguments.command(self.plan.policy, argv, cwd, env, user)
        streams = self._streams(input, on_stdout, on_stderr, max_output)
        return (yield from self.finish(request, streams, timeout, cpu_time))

    def shell(
        self,
        script: str,
        *,
        input: Input | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        max_output: int | str | None = None,
        timeout: Timeout = FROM_POLICY,
        cpu_time: float | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Op[Result]:
        """Run a script with bash, or with sh where there is no bash. The arguments are those of `exec`."""
        arguments.source_text("script", script)
        request = arguments.command(self.plan.policy, ["sh"], cwd, env, user)
        streams = self._streams(input, on_stdout, on_stderr, max_output)
        return (yield from self.interpret("bash", script, request, streams, timeout, cpu_time))

    def reset(self) -> Op[None]:
        """Start over with a new Python interpreter. Files and background processes stay."""
        result = yield from self.finish({"op": "reset"}, self._streams(None, None, None), FROM_POLICY, None)
        if result.reason == "timeout":
            raise ExecutionError(result)

    def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        pty: bool = False,
        rows: int = 24,
        columns: int = 80,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
    ) -> Op[Call]:
        """Start a command, and return a handle like `subprocess.Popen`.

        With `pty`, it gets a terminal of `rows` by `columns`. It runs until `timeout`, if one is given;
        `limits.timeout` does not apply. The other arguments are those of `exec`.
        """
        request = arguments.command(self.plan.policy, argv, cwd, env, user)
        if pty:
            request["terminal"] = arguments.terminal_size(rows, columns)
            request["env"] = {"TERM": self.plan.policy.env.get("TERM", "xterm-256color"), **(env or {})}
        seconds = arguments.timeout_of(self.plan.policy, timeout)
        call = Call((yield from self.link()), {**request, "follow": True, "stdin": True})
        if seconds:
            call.time_out_in(seconds)
        try:
            if not (yield call.wait(lambda: call.pid or call.outcome, deadline_in(call.link.start_patience))):
                call.link.connection.violate("a command was never started")
        except BaseException:
            call.discard()
            raise
        if call.link.connection.ending:
            raise call.link.error()
        return call

    def python_request(
        self, code: str, variables: Mapping[str, object] | None, script_argv: list[str] | None
    ) -> dict[str, Any]:
        request: dict[str, Any] = {"code": code}
        if variables is not None:
            request["variables"] = arguments.encoded_variables(variables)
        if self.plan.preload and self.plan.needs_new_python:
            request["preload"] = self.plan.preload
        if script_argv is None:
            if self.installs:
                request.update(installs=self.installs, packages=self.plan.package_directory)
            return {"op": "cell", "workdir": self.plan.policy.workdir, **request}
        return {"op": "script", "argv": script_argv, "wants_value": False, **request}

    def finish(
        self, request: dict[str, Any], streams: Streams, timeout: Timeout, cpu_time: float | None
    ) -> Op[Result]:
        seconds = arguments.timeout_of(self.plan.policy, timeout)
        if cpu_time is not None:
            request["cpu_time"] = values.seconds("cpu_time", cpu_time)
        link = yield from self.link()
        result = yield from collect(link, self.plan, request, streams, seconds, self.toolbox)
        yield from link.after_call()
        return result

    def interpret(
        self,
        language: str,
        code: str,
        request: dict[str, Any],
        streams: Streams,
        timeout: Timeout,
        cpu_time: float | None,
    ) -> Op[Result]:
        programs, flag, loader = _INTERPRETERS[language]
        if language == "bash" and "\0" in code:
            raise ValueError("a shell script cannot hold a NUL. Make one with printf, or send it as `input`")
        source, path, user = code.encode(errors="surrogateescape"), None, request.get("user")
        if code.startswith(("-", "+")):
            code = f" {code}"  # or it would be taken for an option
        if len(source) > _LONGEST_ARGUMENT or b"\0" in source:
            path = f"{self.plan.tmp}/.isolate-{secrets.token_hex(8)}"
            code = loader.format(path=path)
        words = [flag, code, *request.get("arguments", ())]
        request = {**request, "op": "command", "programs": programs, "arguments": words}
        try:
            if path:
                # As the user who will run it, or `sandbox` could change what root is about to run.
                link = yield from self.link()
                yield from transfer.request(link, self.plan, "write", path, user=user, feed=Feed.of(source))
            result = yield from self.finish(request, streams, timeout, cpu_time)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._remove_source(path, user)
            raise
        yield from self._remove_source(path, user)
        return result

    def _remove_source(self, path: str | None, user: str | None) -> Op[None]:
        if path and self.alive:
            with contextlib.suppress(OSError, SandboxClosedError):
                yield from transfer.request(
                    (yield from self.link()), self.plan, "remove", path, {"recursive": False}, user=user
                )

    def _streams(
        self,
        input: Input | None,
        on_stdout: OutputCallback | None,
        on_stderr: OutputCallback | None,
        max_output: int | str | None = None,
    ) -> Streams:
        for name, callback in (("on_stdout", on_stdout), ("on_stderr", on_stderr)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be a function that takes text, such as sys.stdout.write")
        limit = values.or_none(values.size, "max_output", max_output) or self.plan.policy.limits.output
        return Streams(input, Capture(limit, on_stdout), Capture(limit, on_stderr))
