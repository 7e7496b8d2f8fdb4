"""Inspect's `sandbox="isolate"`: one sandbox for each sample."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import AsyncIterator
from typing import Any, Literal, overload

from typing_extensions import override

from .. import AsyncSandbox, Limits, Policy, PolicyError, SandboxError
from ..backends import Backend
from ..errors import needs_extra
from ._settings import seconds

with needs_extra("inspect-ai"):
    from inspect_ai.tool import ToolError
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )
    from pydantic import BaseModel, InstanceOf, field_serializer

__all__ = ["IsolateConfig", "IsolateSandboxEnvironment"]

_LEFT_OUT = "<object>"
_CANNOT_START = 126
# Exits with EACCES if $1 names no program that may be executed. It starts no process.
_CHECK_EXECUTABLE = f"""
name=$1 IFS=:
try() {{ [ -f "$1" ] && [ -x "$1" ] && exit 0; }}
case $name in */*) try "$name" ;; *) for place in $PATH; do try "${{place:-.}}/$name"; done ;; esac
exit {errno.EACCES}
"""
_DEFAULT_OUTPUT = Limits().output


class IsolateConfig(BaseModel, frozen=True, extra="forbid"):
    """The arguments of `Sandbox`, for `SandboxEnvironmentSpec("isolate", ...)`. `policy` may name a file."""

    backend: str | InstanceOf[Backend] | None = None
    policy: str | InstanceOf[Policy] | None = None
    image: str | None = None

    @field_serializer("backend", "policy")
    def _for_the_log(self, value: object) -> object:
        """An object may hold secrets, and logs get shared."""
        return value if isinstance(value, str | None) else _LEFT_OUT


@sandboxenv(name="isolate")
class IsolateSandboxEnvironment(SandboxEnvironment):
    """`sandbox` is the sample's own, for what Inspect's interface does not reach."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    @override
    def config_files(cls) -> list[str]:
        return ["isolate.toml"]

    @classmethod
    @override
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return IsolateConfig(**config)

    @classmethod
    @override
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await _sandbox_of(config).__aenter__())}

    @classmethod
    @override
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.close()

    @override
    def default_polling_interval(self) -> float:
        return 0.2

    @override
    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        policy, (limit, limit_text) = self.sandbox.policy, self._output_limit()
        async with self._as_inspects_errors(user):
            result = await self.sandbox.exec(
                cmd,
                input=input,
                cwd=cwd,
                env=env,
                user=user,
                max_output=limit,
                timeout=seconds(policy, timeout),
            )
        stdout, stderr = result.stdout, result.stderr
        if result.reason == "timeout":
            raise SandboxTimeoutError(result.hint, stdout + stderr, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(limit_text, stdout + stderr)
        if result.exit_code == _CANNOT_START:  # which a program that did start can exit with too
            async with self._as_inspects_errors(user):
                argv = ["/bin/sh", "-c", _CHECK_EXECUTABLE, "sh", cmd[0]]
                check = await self.sandbox.exec(argv, cwd=cwd, env=env, user=user)
            if check.exit_code == errno.EACCES:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        if result.reason == "memory":
            stderr += f"[{result.hint}]\n"
        return ExecResult(result.ok, result.exit_code, stdout, stderr)

    def _output_limit(self) -> tuple[int, str]:
        """Inspect's, which it raises for some commands of its own, unless the policy sets a lower one."""
        ours, theirs = self.sandbox.policy.limits.output, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if ours != _DEFAULT_OUTPUT and ours < theirs:
            return ours, f"{ours} bytes (limits.output)"
        return theirs, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR

    @override
    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        async with self._as_inspects_errors(user):
            data = contents.encode() if isinstance(contents, str) else contents
            await self.sandbox.files.write_bytes(file, data, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    @override
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limits = SandboxEnvironmentLimits
        async with self._as_inspects_errors(user):
            try:
                data = await self.sandbox.files.read_bytes(
                    file, max_bytes=limits.MAX_READ_FILE_SIZE, user=user
                )
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
                raise
        return data.decode() if text else data

    @contextlib.asynccontextmanager
    async def _as_inspects_errors(self, user: str | None) -> AsyncIterator[None]:
        """Inspect shows the model only the errors that it knows. Any other would end the sample."""
        try:
            yield
        except (FileNotFoundError, IsADirectoryError, PermissionError, TimeoutError):
            raise
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno == errno.EROFS:
                raise PermissionError(error.errno, error.strerror, error.filename) from None
            if isinstance(error, NotADirectoryError):
                raise FileNotFoundError(error.errno, error.strerror, error.filename) from None
            if user is not None and not await self._can_act_as(user) and await self._can_act_as(None):
                raise SandboxUserUnsupportedError(str(error)) from error
            raise ToolError(str(error)) from error
        except SandboxError as error:
            raise SandboxUnavailableError(str(error)) from error

    async def _can_act_as(self, user: str | None) -> bool:
        try:
            await self.sandbox.files.stat("/", user=user)
        except (OSError, SandboxError):
            return False
        return True


def _sandbox_of(config: SandboxEnvironmentConfigType | None) -> AsyncSandbox:
    if isinstance(config, str | None):
        config = IsolateConfig(policy=config)
    if not isinstance(config, IsolateConfig):
        raise PolicyError(
            f"sandbox: expected a policy file or an IsolateConfig, not {type(config).__name__}."
        )
    if _LEFT_OUT in (config.backend, config.policy):
        raise PolicyError(
            "sandbox: the log does not hold the backend or policy object that this task ran with. "
            "Run the task itself again; to retry from a log, use a backend's name and a policy file."
        )
    policy = Policy.from_file(config.policy) if isinstance(config.policy, str) else config.policy
    return AsyncSandbox(config.backend, policy=policy, image=config.image)
