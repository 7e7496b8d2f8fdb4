"""Inspect's `sandbox="isolate"`: one sandbox for each sample."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, Literal, overload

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
    def config_files(cls) -> list[str]:
        return ["isolate.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return IsolateConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await _sandbox_of(config).__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.close()

    def default_polling_interval(self) -> float:
        return 0.2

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
        with _as_inspects_errors():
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
        if result.exit_code == _CANNOT_START and stderr == f"isolate: {cmd[0]}: Permission denied\n":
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

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspects_errors():
            data = contents.encode() if isinstance(contents, str) else contents
            await self.sandbox.files.write_bytes(file, data, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limits = SandboxEnvironmentLimits
        with _as_inspects_errors():
            try:
                data = await self.sandbox.files.read_bytes(
                    file, max_bytes=limits.MAX_READ_FILE_SIZE, user=user
                )
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None) from None
                raise
        return data.decode() if text else data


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


@contextlib.contextmanager
def _as_inspects_errors() -> Iterator[None]:
    """Inspect shows the model only the errors that it knows. Any other would end the sample."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, TimeoutError):
        raise
    except (OSError, ValueError) as error:
        if str(error).startswith("user:") or "isolate: unknown user" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        if isinstance(error, OSError) and error.errno == errno.EROFS:
            raise PermissionError(error.errno, error.strerror, error.filename) from None
        if isinstance(error, NotADirectoryError):
            raise FileNotFoundError(error.errno, error.strerror, error.filename) from None
        raise ToolError(str(error)) from error
    except SandboxError as error:
        raise SandboxUnavailableError(str(error)) from error
