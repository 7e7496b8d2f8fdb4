"""One sandbox as the SDK sees it: commands, files, and the workspace's snapshot."""

from __future__ import annotations

import dataclasses
import io
import logging
from collections.abc import Callable
from pathlib import Path

from agents.sandbox.errors import (
    ExecNonZeroError,
    ExecTimeoutError,
    ExecTransportError,
    ExposedPortUnavailableError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from typing_extensions import override

from ... import AsyncSandbox, SandboxError
from .._settings import seconds
from . import archive
from .terminals import Terminals, failed

_FAILURES = (OSError, ValueError, SandboxError)
# The SDK applies a manifest with these, and takes for granted that it is root.
_ROOTS_PROGRAMS = ("groupadd", "useradd", "usermod", "chgrp")
_REPLACED = b"[The sandbox was destroyed and replaced. Its processes and its unsaved files are gone.]\n"

_log = logging.getLogger(__package__)


class Session(BaseSandboxSession):
    def __init__(self, state: SandboxSessionState, make: Callable[[], AsyncSandbox]) -> None:
        self.state = state
        self._use(make())
        self._make = make
        self._started = False
        self._notice = b""
        self._env: dict[str, str] = {}
        self._terminals = Terminals()
        self._endpoints: dict[tuple[str, int], ExposedPortEndpoint] = {}

    def _use(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self.state.manifest = self.state.manifest.model_copy(update={"root": sandbox.workdir})

    def take_over(self, earlier: Session) -> None:
        """Go on in the sandbox of a session that was never shut down, if it grants just what ours would."""
        if earlier.sandbox.policy == self.sandbox.policy:
            self._use(earlier.sandbox)
            self._set_start_state_preserved(earlier._started)

    @override
    async def _ensure_backend_started(self) -> None:
        if not self.sandbox.alive:
            if self._started:  # the runner starts a session again when it finds it dead
                _log.warning("Sandbox %s was destroyed, and is being replaced.", self.sandbox.id)
                self._notice = _REPLACED
            self._use(self._make())
            self._set_start_state_preserved(False)
        self._env = await self.state.manifest.environment.resolve()
        await self.sandbox.__aenter__()
        if not self._system_state_preserved_on_start():
            await self.provision_manifest_accounts()

    @override
    def should_provision_manifest_accounts_on_resume(self) -> bool:
        return False  # done by then, so that a snapshot's files find their owners

    @override
    async def _after_start(self) -> None:
        self._started = True
        self._set_start_state_preserved(True)

    @override
    async def _after_start_failed(self) -> None:
        if not self._workspace_state_preserved_on_start():
            await self.sandbox.close()

    @override
    async def _shutdown_backend(self) -> None:
        self._started = False
        await self.sandbox.close()

    @override
    async def running(self) -> bool:
        return self._started and self.sandbox.alive

    @override
    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        key = self.sandbox.id, port
        if key not in self._endpoints or not self.sandbox.alive:
            try:
                forward = await self.sandbox.forward(port)  # it closes with the sandbox
            except SandboxError as error:
                raise ExposedPortUnavailableError(
                    port=port,
                    exposed_ports=self.state.exposed_ports,
                    reason="backend_unavailable",
                    cause=error,
                ) from error
            self._endpoints[key] = ExposedPortEndpoint(forward.host, forward.port)
        return self._endpoints[key]

    # Commands.

    @override
    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)  # a user would mean sudo
        timeout = seconds(self.sandbox.policy, timeout)
        try:
            result = await self.sandbox.exec(argv, env=self._env, user=_name(user), timeout=timeout)
        except _FAILURES as error:
            raise ExecTransportError(
                command=argv, message=str(error), cause=error, retryable=False
            ) from error
        if result.reason == "timeout":
            raise ExecTimeoutError(command=argv, timeout_s=timeout)
        if result.truncated:  # the SDK parses some output, and its result cannot say that part is missing
            message = f"The output passed limits.output, which is {self.sandbox.policy.limits.output} bytes."
            raise ExecTransportError(command=argv, message=message, retryable=False)
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.exit_code)

    @override
    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    @override
    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        if command[0] == "useradd" and command[-1] in ("root", "sandbox"):
            command = ("id", command[-1])  # every sandbox has these
        result = await self.exec(
            *command, shell=False, user="root" if command[0] in _ROOTS_PROGRAMS else None
        )
        if not result.ok():
            raise ExecNonZeroError(result, command=command)
        return result

    @override
    def supports_pty(self) -> bool:
        return True

    @override
    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv, policy = self._prepare_exec_command(*command, shell=shell, user=None), self.sandbox.policy
        try:
            process = await self.sandbox.spawn(argv, pty=tty, env=self._env, user=_name(user))
        except _FAILURES as error:
            return failed(error)
        id = self._terminals.add(process, tty, seconds(policy, timeout), policy.limits.output)
        update = await self._terminals.first_update(id, yield_time_s, max_output_tokens)
        notice, self._notice = self._notice, b""
        return dataclasses.replace(update, output=notice + update.output)

    @override
    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        return await self._terminals.type(session_id, chars, yield_time_s, max_output_tokens)

    @override
    async def pty_terminate_all(self) -> None:
        await self._terminals.close()

    # Files.

    @override
    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    @override
    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        inside = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.sandbox.files.read_bytes(inside, user=_name(user)))
        except FileNotFoundError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except _FAILURES as error:
            raise WorkspaceArchiveReadError(path=path, cause=error) from error

    @override
    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        inside = await self._validate_path_access(path, for_write=True)
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            await self.sandbox.files.write_bytes(inside, content, user=_name(user))
        except _FAILURES as error:
            raise WorkspaceArchiveWriteError(path=path, cause=error, message=str(error)) from error

    # Snapshots.

    @override
    async def _persist_snapshot(self) -> None:
        if self.sandbox.alive:
            await super()._persist_snapshot()
        elif self._started:
            _log.warning("Sandbox %s was destroyed, so its workspace is not saved.", self.sandbox.id)

    @override
    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False  # it only spares a restore into files that outlived the session, and ours do not

    @override
    def _workspace_resume_mount_skip_relpaths(self) -> set[Path]:
        """A restore first empties the workspace, which must not reach the host's files."""
        return super()._workspace_resume_mount_skip_relpaths() | self._live_mounts()

    def _live_mounts(self) -> set[Path]:
        root = Path(self.sandbox.workdir)
        live = {Path(mount.target): mount.mode != "copy" for mount in self.sandbox.policy.mounts}
        if next((live[path] for path in (root, *root.parents) if path in live), False):
            return {Path(".")}
        return {path.relative_to(root) for path in live if live[path] and path.is_relative_to(root)}

    @override
    async def persist_workspace(self) -> io.IOBase:
        skipped = self._persist_workspace_skip_relpaths() | self._live_mounts()
        try:
            return await archive.pack(
                self.sandbox, skipped, "root" if self.sandbox.policy.allow_root else None
            )
        except _FAILURES as error:
            root, context = self._workspace_root_path(), {"reason": str(error)}
            raise WorkspaceArchiveReadError(path=root, cause=error, context=context) from error

    @override
    async def hydrate_workspace(self, data: io.IOBase) -> None:
        manifest, root = self.state.manifest, self._workspace_root_path()
        keeps_owners = self.sandbox.policy.allow_root and (manifest.users or manifest.groups)
        stream = coerce_write_payload(path=root, data=data).stream
        try:
            await archive.unpack(self.sandbox, stream, self._live_mounts(), "root" if keeps_owners else None)
        except _FAILURES as error:
            raise WorkspaceArchiveWriteError(path=root, cause=error, message=str(error)) from error


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user
