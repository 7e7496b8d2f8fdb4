"""Harbor's `-e isolate.integrations.harbor:IsolateEnvironment`: for each trial, a stack of sandboxes."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from typing_extensions import override

from .. import AsyncCompose, AsyncSandbox, Limits, Policy, SandboxClosedError
from ..errors import needs_extra

with needs_extra("harbor"):
    from harbor.constants import MAIN_SERVICE_NAME
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.trial.config import ResourceMode
    from pydantic import Field

    from . import _harbor_stacks as stacks

__all__ = ["IsolateEnvironment"]

_CANNOT_START = 126
_DEFAULT_TIMEOUT = Limits().timeout


class _Options(EnvironmentOptions):
    backend: str | None = Field(None, description="The depth of isolation, such as gvisor.")
    policy: Path | None = Field(None, description="A policy file: the most that a task may have.")
    readable: list[Path] = Field([], description="Folders besides its own that a task's files may read.")

    def read_policy(self) -> Policy:
        return Policy.from_file(self.policy) if self.policy else Policy()


class IsolateEnvironment(BaseEnvironment):
    """A Harbor task's services, each in a sandbox. The options are `backend`, `policy` and `readable`."""

    options_model = _Options
    options: _Options
    _stack: AsyncCompose | None = None

    @staticmethod
    @override
    def type() -> str:
        return "isolate"

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        # No dynamic_network_policy: Harbor widens the network after each phase, and a sandbox never does.
        return EnvironmentCapabilities(
            gpus=True,
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            docker_compose=True,
        )

    @classmethod
    @override
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @classmethod
    @override
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        cls._parse_options_model(_Options, kwargs).read_policy()

    @property
    def stack(self) -> AsyncCompose:
        """The trial's own, for what Harbor's interface does not reach."""
        if self._stack is None:
            raise SandboxClosedError("The environment has not been started.")
        return self._stack

    @functools.cached_property
    def _policy(self) -> Policy:
        return self.options.read_policy()

    @property
    @override
    def _uses_compose(self) -> bool:
        """So the task's variables are given once, at the start, where the policy's win."""
        return True

    @override
    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    @override
    async def start(self, force_build: bool) -> None:
        self._stack = self._new_stack(force_build)
        if self._stack.lacks_network:
            stacks.tell_of_network()
        await self._stack.__aenter__()
        if workdir := self.task_env_config.workdir:
            await self._sandbox().files.mkdir(workdir, user="root")
        await self._upload_environment_dir_after_start()
        binds = {mount["target"] for mount in self._host_mounts}
        made = await self.ensure_dirs([path for path in self._mount_targets() if path not in binds])
        if made and made.return_code:
            raise RuntimeError(f"Cannot make the folders for Harbor's logs: {made.stderr}")

    def _new_stack(self, force_build: bool) -> AsyncCompose:
        directory, task, policy = self.environment_dir.absolute(), self.task_env_config, self._policy
        file = directory / definition.COMPOSE_FILE_NAME
        for path in directory, file:
            stacks.check_no_link_out(path, self.options.readable)
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            directory, docker_image=task.docker_image, force_build=force_build
        )
        cpus, memory_mb = self._effective_cpus, self._effective_memory_mb
        main = stacks.main_service(
            directory,
            task.docker_image if is_prebuilt else None,
            policy.limits,
            cpus=cpus,
            memory_mb=memory_mb,
            storage_mb=task.storage_mb,
        )
        env = stacks.without_secrets(self._startup_env(), policy)
        # The names that Harbor gives a task's Compose file.
        variables = {
            "CONTEXT_DIR": str(directory),
            "MAIN_IMAGE_NAME": "harbor-main",
            "PREBUILT_IMAGE_NAME": task.docker_image or "",
            "CPUS": str(cpus or ""),
            "MEMORY": f"{memory_mb}M" if memory_mb else "",
        }
        return AsyncCompose(
            {"services": {MAIN_SERVICE_NAME: main}},
            overrides=[*([file] if file.exists() else []), *self.extra_docker_compose_paths],
            directory=directory,
            variables={**env, **variables},
            readable=self.options.readable,
            write_project=False,  # or one trial could change the task for the next
            backend=self.options.backend,
            policy=policy,
            reachable=stacks.reachable(self.network_policy),
            services={MAIN_SERVICE_NAME: {"env": {**env, **policy.env}, **self._main_settings()}},
            start_timeout=None,  # Harbor has its own
            on_progress=self.logger.debug,
        )

    def _main_settings(self) -> dict[str, Any]:
        task, policy = self.task_env_config, self._policy
        settings: dict[str, Any] = {"mounts": [*policy.mounts, *stacks.mounts(self._host_mounts)]}
        if task.storage_mb and not policy.storage:  # in memory, its files would count towards memory_mb
            settings["storage"] = "disk"
        if ResourceMode.LIMIT in (self._cpu_resource_mode, self._memory_resource_mode):
            settings["require"] = policy.require | {"cgroup"}
        if task.gpus is not None:
            settings["gpus"] = stacks.gpus(policy, task.gpus)
            if task.gpus and task.gpu_types:
                self.logger.warning("gpu_types picks no GPU here. Name the indices in the policy's `gpus`.")
        return settings

    @override
    async def stop(self, delete: bool) -> None:
        if self._stack is not None:
            await self._stack.close()

    @override
    async def stop_service(self, service: str) -> None:
        await self.stack.stop(service)

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self.service_exec(command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)

    @override
    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            cwd, env, user = (
                cwd or self.task_env_config.workdir,
                self._merge_env(env),
                self._resolve_user(user),
            )
        # A whole AI agent may be one command, which Harbor cancels when its time is up.
        limit = self._policy.limits.timeout
        timeout = timeout_sec or (None if limit == _DEFAULT_TIMEOUT else limit)
        tell = self._output_callback()
        try:
            result = await self._sandbox(service).shell(
                stacks.masked(command, self._policy),
                cwd=cwd,
                env=stacks.without_secrets(env, self._policy),
                user=user,
                timeout=timeout,
                on_stdout=(lambda text: tell(text, "stdout")) if tell else None,
                on_stderr=(lambda text: tell(text, "stderr")) if tell else None,
            )
        except OSError as error:  # such as a missing `cwd`, for which Docker too gives only a status
            return ExecResult(stderr=f"{error}\n", return_code=_CANNOT_START)
        if result.reason == "timeout":
            raise RuntimeError(f"Command timed out after {timeout:g} seconds")  # as Harbor's providers do
        if result.truncated:
            self.logger.warning("A command's output passed limits.output, so its middle is left out.")
        hint = f"[{result.hint}]\n" if result.reason == "memory" else ""
        return ExecResult(stdout=result.stdout, stderr=result.stderr + hint, return_code=result.exit_code)

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        files = self._sandbox().files
        if (
            await files.exists(target_path, user="root")
            and (await files.stat(target_path, user="root")).is_dir
        ):
            target_path += "/"
        await files.upload(source_path, target_path, user="root")

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._sandbox().files.upload(source_dir, target_dir, user="root")

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    @override
    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._sandbox(service).files.download(source_path, target_path, user="root")

    @override
    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._sandbox(service).files.download(source_dir, target_dir, user="root")

    def _sandbox(self, service: str | None = None) -> AsyncSandbox:
        return self.stack[service or MAIN_SERVICE_NAME]
