"""Inspect's `sandbox="isolate"`: for each sample, one sandbox, or one for each service of its stack."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import AsyncIterator
from typing import Any, Literal, overload

from typing_extensions import override

from .. import AsyncCompose, AsyncSandbox, Limits, Policy, PolicyError, SandboxError
from ..backends import Backend
from ..errors import needs_extra
from ._settings import seconds

with needs_extra("inspect-ai"):
    from inspect_ai.tool import ToolError
    from inspect_ai.util import (
        ComposeConfig,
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

    from . import _inspect_stacks as stacks

__all__ = ["IsolateConfig", "IsolateSandboxEnvironment"]

_POLICY_FILE = "isolate.toml"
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
    """The arguments of `Sandbox`, for `SandboxEnvironmentSpec("isolate", ...)`. `policy` may name a file.

    `compose` names a Compose file or a Dockerfile, in place of an `image`.
    """

    backend: str | InstanceOf[Backend] | None = None
    policy: str | InstanceOf[Policy] | None = None
    image: str | None = None
    compose: str | None = None

    @field_serializer("backend", "policy")
    def _for_the_log(self, value: object) -> object:
        """An object may hold secrets, and logs get shared."""
        return value if isinstance(value, str | None) else _LEFT_OUT


@sandboxenv(name="isolate")
class IsolateSandboxEnvironment(SandboxEnvironment):
    """`sandbox` and `stack` are the sample's own, for what Inspect's interface does not reach."""

    def __init__(self, sandbox: AsyncSandbox, stack: AsyncCompose | None = None) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.stack = stack

    @classmethod
    @override
    def config_files(cls) -> list[str]:
        return [_POLICY_FILE, *stacks.FILE_NAMES]

    @classmethod
    @override
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else IsolateConfig(**config)

    @classmethod
    @override
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, source = _settings_of(config)
        policy = Policy.from_file(settings.policy) if isinstance(settings.policy, str) else settings.policy
        if source is None:
            sandbox = AsyncSandbox(settings.backend, policy=policy, image=settings.image)
            return {"default": cls(await sandbox.__aenter__())}
        stack = stacks.stack_of(source, metadata, backend=settings.backend, policy=policy)
        names = stacks.default_first(stack)
        await stack.__aenter__()
        return {name: cls(stack[name], stack) for name in names}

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
            ours = environment.as_type(cls)
            await (ours.stack or ours.sandbox).close()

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


def _settings_of(
    config: SandboxEnvironmentConfigType | None,
) -> tuple[IsolateConfig, str | ComposeConfig | None]:
    """Ours, and the task's stack if it has one."""
    if (
        config is None
        or isinstance(config, ComposeConfig)
        or (isinstance(config, str) and stacks.is_stack(config))
    ):
        return IsolateConfig(policy=os.environ.get(stacks.POLICY_VARIABLE) or None), config
    if isinstance(config, str):
        # Inspect passes on only the first of `config_files` that it finds.
        directory, name = os.path.split(config)
        return IsolateConfig(policy=config), stacks.stack_in(directory) if name == _POLICY_FILE else None
    if not isinstance(config, IsolateConfig):
        raise PolicyError(
            "sandbox: expected a policy file, a Compose file, a Dockerfile, a ComposeConfig or an "
            f"IsolateConfig, not {type(config).__name__}."
        )
    if _LEFT_OUT in (config.backend, config.policy):
        raise PolicyError(
            "sandbox: the log does not hold the backend or policy object that this task ran with. "
            "Run the task itself again; to retry from a log, use a backend's name and a policy file."
        )
    if config.image and config.compose:
        raise PolicyError("sandbox: `compose` names its own images. Leave `image` out.")
    if config.policy is None:
        config = config.model_copy(update={"policy": os.environ.get(stacks.POLICY_VARIABLE) or None})
    return config, config.compose
