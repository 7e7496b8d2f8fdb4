"""A deployment for SWE-ReX, and so for SWE-agent. No server runs in the sandbox."""

from __future__ import annotations

import asyncio
import logging
import shlex
from collections.abc import Callable
from typing import Unpack

from typing_extensions import override

from .. import AsyncInterpreter, AsyncSandbox, Result, SandboxArguments, UnsupportedError
from ..backends import Backend
from ..errors import needs_extra
from ._settings import seconds

with needs_extra("swe-rex"):
    from swerex import exceptions
    from swerex.deployment.abstract import AbstractDeployment
    from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
    from swerex.runtime import abstract as rex

__all__ = ["IsolateDeployment"]

_INTERRUPTED = 130


class IsolateDeployment(AbstractDeployment):
    """Each `start` makes a sandbox, with these arguments of `Sandbox`."""

    def __init__(self, backend: str | Backend | None = None, **arguments: Unpack[SandboxArguments]) -> None:
        self.logger = logging.getLogger(__name__)
        self._create: Callable[[], AsyncSandbox] = lambda: AsyncSandbox(backend, **arguments)
        self._hooks = CombinedDeploymentHook()
        self._runtime: _Runtime | None = None

    @override
    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    @override
    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self.runtime.is_alive()

    @override
    async def start(self) -> None:
        await self.stop()
        self._hooks.on_custom_step("Starting the sandbox")
        self._runtime = _Runtime(await self._create().__aenter__())

    @override
    async def stop(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            await runtime.close()

    @property
    @override
    def runtime(self) -> _Runtime:
        if self._runtime is None:
            raise exceptions.DeploymentNotStartedError
        return self._runtime

    @property
    def sandbox(self) -> AsyncSandbox:
        """The running sandbox."""
        return self.runtime.sandbox

    @override
    def __del__(self) -> None:
        """The base class would make an event loop here. A sandbox that is dropped ends by itself."""


class _Runtime(rex.AbstractRuntime):
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self._shells: dict[str, AsyncInterpreter] = {}
        self._cells: dict[asyncio.Task[Result], str] = {}

    @override
    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        alive = self.sandbox.alive
        return rex.IsAliveResponse(is_alive=alive, message="" if alive else "The sandbox is closed.")

    @override
    async def create_session(self, request: rex.CreateBashSessionRequest) -> rex.CreateBashSessionResponse:
        shell = await self.sandbox.interpreter("bash")
        if self._shells.setdefault(request.session, shell) is not shell:
            await shell.close()
            raise exceptions.SessionExistsError(f"The session {request.session!r} exists already.")
        # As in SWE-ReX's own runtime, the shell expands these, so that "~/.bashrc" works.
        sources = "\n".join(f"source {path}" for path in request.startup_source)
        result = await shell.run(sources, timeout=request.startup_timeout if sources else None)
        _check_in_time(result, sources)
        return rex.CreateBashSessionResponse(output=_merged(result))

    @override
    async def run_in_session(self, action: rex.BashAction | rex.BashInterruptAction) -> rex.BashObservation:
        shell = self._shell(action.session)
        if isinstance(action, rex.BashInterruptAction):
            for cell in [cell for cell, session in self._cells.items() if session == action.session]:
                cell.get_loop().call_soon_threadsafe(cell.cancel)
            return rex.BashObservation(exit_code=0)
        if action.is_interactive_command or action.is_interactive_quit or action.expect:
            raise UnsupportedError(
                "A session has no terminal, so it cannot wait for a program's prompt. Pipe the program its "
                "input, or use deployment.sandbox.spawn(argv, pty=True)."
            )
        syntax = await self.sandbox.exec(["bash", "-n"], input=action.command)
        if not syntax.ok:
            said = {"bash_stdout": syntax.stdout, "bash_stderr": syntax.stderr}
            raise exceptions.BashIncorrectSyntaxError(f"{action.command!r}: {syntax.stderr}", extra_info=said)
        cell = asyncio.create_task(
            shell.run(action.command, timeout=seconds(self.sandbox.policy, action.timeout))
        )
        self._cells[cell] = action.session
        try:
            await asyncio.wait([cell])
        finally:
            del self._cells[cell]
            cell.cancel()
        if cell.cancelled():
            return rex.BashObservation(exit_code=_INTERRUPTED, failure_reason="interrupted")
        result = cell.result()
        _check_in_time(result, action.command)
        if action.check == "raise":
            _check_exit_code(result, action.command, action.error_msg)
        exit_code = None if action.check == "ignore" else result.exit_code
        return rex.BashObservation(output=_merged(result), exit_code=exit_code)

    @override
    async def close_session(self, request: rex.CloseBashSessionRequest) -> rex.CloseBashSessionResponse:
        shell = self._shell(request.session)
        del self._shells[request.session]
        await shell.close()
        return rex.CloseBashSessionResponse()

    @override
    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        argv = [command.command] if isinstance(command.command, str) else command.command
        if command.shell:
            argv = ["/bin/sh", "-c", *argv]
        timeout = seconds(self.sandbox.policy, command.timeout)
        result = await self.sandbox.exec(argv, cwd=command.cwd, env=command.env, timeout=timeout)
        _check_in_time(result, shlex.join(argv))
        if command.check:
            _check_exit_code(result, shlex.join(argv), command.error_msg)
        if command.merge_output_streams:
            return rex.CommandResponse(stdout=_merged(result), exit_code=result.exit_code)
        return rex.CommandResponse(stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code)

    @override
    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        content = await self.sandbox.files.read_bytes(request.path)
        return rex.ReadFileResponse(
            content=content.decode(request.encoding or "utf-8", request.errors or "strict")
        )

    @override
    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await self.sandbox.files.write_text(request.path, request.content)
        return rex.WriteFileResponse()

    @override
    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        await self.sandbox.files.upload(request.source_path, request.target_path)
        return rex.UploadResponse()

    @override
    async def close(self) -> rex.CloseResponse:
        await self.sandbox.close()
        return rex.CloseResponse()

    def _shell(self, session: str) -> AsyncInterpreter:
        if session not in self._shells:
            raise exceptions.SessionDoesNotExistError(f"There is no session {session!r}. Create it first.")
        return self._shells[session]


def _merged(result: Result) -> str:
    text = "".join(data for kind, data in result.events if kind != "output")
    return f"{text}[{result.hint}]\n" if result.hint and not result.ok else text


def _check_in_time(result: Result, command: str) -> None:
    if result.reason == "timeout":
        raise exceptions.CommandTimeoutError(f"{command!r} timed out. Its output:\n{result}")


def _check_exit_code(result: Result, command: str, preface: str) -> None:
    if not result.ok:
        problem = f"{command!r} failed with exit code {result.exit_code}. Its output:\n{result}"
        raise exceptions.NonZeroExitCodeError(f"{preface}: {problem}" if preface else problem)
