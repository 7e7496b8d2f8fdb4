"""A workspace backend for Pydantic AI."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Self, Unpack

from .. import AsyncSandbox, FileInfo, SandboxError
from ..backends import Backend
from ..errors import needs_extra
from ._settings import Settings, seconds

with needs_extra("pydantic-ai"):
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        Workspace,
        WorkspaceCommand,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )
    from pydantic_ai.workspaces.protocol import validate_timeout

__all__ = ["IsolateWorkspace"]

_PROVIDER = "isolate"
# It never forks, which is slow under gVisor, and so gives up at a link that it cannot enter.
_REALPATH = """
path=$1 rest=
until cd -P "${path:-/}" 2>/dev/null; do
    [ -L "$path" ] || [ -z "$path" ] && exit 1
    rest=/${path##*/}$rest path=${path%/*}
done
printf %s "${PWD%/}$rest"
"""
# A workspace outlasts the run, and the object, that made it.
_LIVE: dict[WorkspaceRef, AsyncSandbox] = {}


class IsolateWorkspace:
    """A sandbox for `agent.run(workspace=...)`. It starts on first use, and lasts until `destroy`.

    It takes the arguments of `Sandbox`, or else the `ref` of a workspace that this process made.
    """

    def __init__(
        self,
        backend: str | Backend | None = None,
        *,
        ref: WorkspaceRef | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if ref and (backend or settings):
            raise ValueError("A workspace keeps the settings that it was made with. Pass `ref` alone.")
        self._ref = ref
        self._unused = None if ref else AsyncSandbox(backend, **settings)
        self._working_dir: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        """None until the first use."""
        return self._ref

    @property
    def sandbox(self) -> AsyncSandbox:
        """The sandbox itself. Asking for it counts as a use."""
        if self._unused:
            for ref, sandbox in list(_LIVE.items()):
                if not sandbox.alive:
                    _LIVE.pop(ref, None)
            self._ref = WorkspaceRef(provider=_PROVIDER, id=self._unused.id)
            _LIVE[self._ref], self._unused = self._unused, None
        found = self._ref and _LIVE.get(self._ref)
        if not found or not found.alive:
            raise WorkspaceUnavailableError(
                f"{self._ref} has been destroyed, or belongs to another process. Make a new workspace."
            )
        return found

    async def destroy(self) -> None:
        """Destroy the sandbox and all in it. Calling this again does nothing."""
        with contextlib.suppress(WorkspaceUnavailableError):
            await self.sandbox.close()
        if self._ref:
            _LIVE.pop(self._ref, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.destroy()

    @contextlib.contextmanager
    def _using(self) -> Iterator[AsyncSandbox]:
        try:
            yield self.sandbox
        except SandboxError as error:
            if isinstance(error, ValueError):
                raise
            raise WorkspaceUnavailableError(str(error)) from error

    async def working_dir(self) -> str:
        workdir = self.sandbox.workdir
        self._working_dir = self._working_dir or await self.realpath(workdir)
        return self._working_dir

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if shell != isinstance(command, str):
            raise TypeError("A command is a string with shell=True, or a list of arguments without it.")
        validate_timeout(timeout)
        with self._using() as sandbox:
            timeout = seconds(sandbox.policy, timeout)
            if isinstance(command, str):
                result = await sandbox.shell(command, cwd=cwd, env=env, timeout=timeout)
            else:
                result = await sandbox.exec(command, cwd=cwd, env=env, timeout=timeout)
        stdout, stderr = result.stdout, result.stderr
        if not result.ok and not sandbox.alive:
            raise WorkspaceUnavailableError(f"The sandbox was destroyed during the command. {result.hint}")
        if result.reason == "timeout":
            raise WorkspaceTimeoutError(result.hint, stdout=stdout, stderr=stderr)
        if result.truncated:
            limit = sandbox.policy.limits.output
            stdout, stderr = (
                data[: limit // 2].decode(errors="replace")
                for data in (result.stdout_bytes, result.stderr_bytes)
            )
            message = f"The command's output passed limits.output, which is {limit} bytes."
            raise WorkspaceOutputLimitError(message, limit=limit, stdout=stdout, stderr=stderr)
        if result.reason == "memory":
            stderr += f"[{result.hint}]\n"
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        with self._using() as sandbox:
            return await sandbox.files.read_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        with self._using() as sandbox:
            await sandbox.files.write_bytes(path, data)

    async def exists(self, path: str) -> bool:
        with self._using() as sandbox:
            return await sandbox.files.exists(path)

    async def make_dir(self, path: str) -> None:
        with self._using() as sandbox:
            await sandbox.files.mkdir(path)

    async def stat(self, path: str) -> FileEntry:
        with self._using() as sandbox:
            return _entry(path, await sandbox.files.stat(path))

    async def list_dir(self, path: str) -> list[FileEntry]:
        entries = []
        with self._using() as sandbox:
            for info in await sandbox.files.list(path):
                child = posixpath.join(path, info.name)
                if info.kind == "link":
                    with contextlib.suppress(OSError):  # one that leads nowhere is listed as itself
                        info = await sandbox.files.stat(child)
                entries.append(_entry(child, info))
        return entries

    async def remove(self, path: str) -> None:
        with self._using() as sandbox:
            # Without the slash, which would have a link to a directory taken for that directory.
            is_dir = (await sandbox.files.stat(path.rstrip("/") or "/", follow_symlinks=False)).is_dir
            if is_dir:
                real = await self.realpath(posixpath.join(sandbox.workdir, path))
                if posixpath.commonpath([real, await self.working_dir()]) == real:
                    raise ValueError(f"Refusing to remove {path}: it is, or holds, the working directory.")
            await sandbox.files.remove(path, recursive=is_dir)

    async def move(self, src: str, dst: str) -> None:
        await self.make_dir(posixpath.dirname(dst))
        moved = await self.run(["mv", "-fT", "--", src, dst])
        if moved.exit_code:
            complaint = moved.stderr.strip()
            codes = (code for code in errno.errorcode if complaint.endswith(f": {os.strerror(code)}"))
            raise OSError(next(codes, errno.EIO), complaint)

    async def realpath(self, path: str) -> str:
        if path.startswith("/") and posixpath.normpath(path) == path:
            quick = await self.run(["sh", "-c", _REALPATH, "sh", path])
            if not quick.exit_code and "\N{REPLACEMENT CHARACTER}" not in quick.stdout:
                return quick.stdout or "/"
        # The rest goes to the script that Pydantic AI has for a backend with only commands.
        commands = SimpleNamespace(ref=self.ref, working_dir=self.working_dir, run=self.run)
        return await Workspace(commands).realpath(path)


def _entry(path: str, info: FileInfo) -> FileEntry:
    return FileEntry(name=info.name, path=path, is_dir=info.is_dir, size=info.size if info.is_file else None)
