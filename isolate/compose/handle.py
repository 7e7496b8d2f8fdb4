"""`Compose` and `AsyncCompose`: two faces of one stack."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

import attrs

from ..errors import PolicyError, needs_extra, suggest
from ..handles.sandbox import AsyncSandbox, Sandbox, _image_reference
from ..policy import Policy, PolicyFields, values
from ..policy.mount import StrPath
from ..policy.rules import Rule
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking

if TYPE_CHECKING:
    from ..backends import Backend

Handle = TypeVar("Handle", Sandbox, AsyncSandbox)


class _Base(Generic[Handle]):
    _kind: type[Handle]

    def __init__(
        self,
        path: StrPath | Mapping[str, Any],
        *,
        backend: str | Backend | None = None,
        policy: Policy | None = None,
        services: Mapping[str, Mapping[str, Any]] | None = None,
        overrides: Iterable[StrPath | Mapping[str, Any]] = (),
        variables: Mapping[str, str] | None = None,
        profiles: Iterable[str] = (),
        directory: StrPath | None = None,
        readable: Iterable[StrPath] = (),
        reachable: Iterable[str] | None = None,
        write_project: bool = True,
        start_timeout: float | str | None = 900,
        on_progress: Callable[[str], object] | EllipsisType | None = ...,
        **fields: Unpack[PolicyFields],
    ) -> None:
        with needs_extra("compose"):
            from . import project
            from .service import Grant
            from .stack import Stack

        if not isinstance(policy, Policy | None):
            raise PolicyError(f"policy: {policy!r} is not a Policy. To read a file, use Policy.from_file().")
        others = _Base.__init__.__kwdefaults__ or ()
        common, each = _evolved(policy or Policy(), type(self).__name__, fields, others), services or {}
        if not isinstance(each, Mapping) or not all(isinstance(own, Mapping) for own in each.values()):
            raise PolicyError("services: write it like {'db': {'backend': 'gvisor'}}.")
        values.flag("write_project", write_project)
        rules = None
        if reachable is not None:
            rules = tuple(Rule.parse("reachable", entry) for entry in values.items("reachable", reachable))

        def grant_for(name: str) -> Grant:
            own = dict(each.get(name, {}))
            depth, image = own.pop("backend", backend), own.pop("image", None)
            granted = _evolved(common, f"services.{name}", own, ("backend", "image"))
            reference = None if image is None else _image_reference(image)
            return Grant(depth, granted, reference, write_project, rules)

        sources = [path, *values.items("overrides", overrides)]
        found = project.read(
            [each if isinstance(each, Mapping) else values.path("path", each) for each in sources],
            directory=None if directory is None else os.path.expanduser(values.path("directory", directory)),
            variables={**common.env, **values.environment("variables", variables or {})},
            readable=[values.path("readable", folder) for folder in values.items("readable", readable)],
            profiles=values.items("profiles", profiles),
            grant_for=grant_for,
        )
        for name in each.keys() - set(found.defined):
            raise PolicyError(f"services: the file has no service {name!r}. {suggest(name, found.defined)}")
        seconds = values.or_none(values.seconds, "start_timeout", start_timeout)
        self._core = Stack(found, seconds, {} if on_progress is ... else {"on_progress": on_progress})
        self._handles: dict[str, Handle] = {}

    def __getitem__(self, name: str) -> Handle:
        """The service's sandbox."""
        return self._handles.setdefault(name, self._core.service(name).handle(self._kind))

    def __iter__(self) -> Iterator[str]:
        """The services' names, in the file's order."""
        return iter(self._core.project.services)

    def __len__(self) -> int:
        return len(self._core.project.services)

    @property
    def lacks_network(self) -> bool:
        """Whether an engine would give a build or a service the internet, which `network` does not."""
        return any(service.lacks_network for service in self._core.project.services.values())

    def logs(self, name: str) -> str:
        """The last 64 KiB that the service's command wrote, to stdout and stderr."""
        return self._core.service(name).log

    def extensions(self, name: str | None = None) -> dict[str, Any]:
        """The `x-` keys of a service, or else of the project. Each scalar in them is text, as written."""
        from .values import plain

        node = self._core.project.node
        if name is not None:
            self._core.check_name(name)
            node = node["services"][name]
        return {key: plain(child) for key, child in node.mapping().items() if key.startswith("x-")}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(self)}>"


def _evolved(policy: Policy, name: str, fields: Mapping[str, Any], others: Iterable[str]) -> Policy:
    values.check_keys(name, fields, Policy, others=others)
    if fields.get("as_built", True) is not True:
        raise PolicyError("as_built: a service always runs as its image was built. Leave the setting out.")
    return attrs.evolve(policy, **{**fields, "as_built": True})


class Compose(_Base[Sandbox]):
    """A Compose file's services, each in a sandbox. Entry builds and starts them, and waits for their health.

    The file is untrusted. It is read and checked at once, and gets its own folder and what is granted here.

    Args:
        path: A Compose file, its directory, or a mapping with the same content.
        backend: The depth of the services and their builds, as for `Sandbox`.
        policy: For every service. Other keywords override its fields. Limits that it sets are ceilings on
            the file's. They and `network` hold for the builds too. The file may bind what lies in `mounts`.
        services: By name, keywords for one service alone: `backend`, `image` and the policy's fields.
        overrides: Further files or mappings, to merge over the first in their order.
        variables: For `${NAME}`, over those of the project's `.env`. Your environment is not read.
        profiles: The profiles to switch on.
        directory: The project's folder, which paths start from. The default is the first file's.
        readable: Further folders that the files may read.
        reachable: Entries of an allow-list. The services get only what both this and `network` allow, and
            their builds all of `network`. It grants nothing, so it may come from an untrusted file.
        write_project: Whether a service may bind the project's folder in order to write to it.
        start_timeout: Seconds for all services to get healthy, once their images are ready.
        on_progress: As for `build`.
    """

    _kind = Sandbox

    def wait(self, name: str, timeout: float | None = None) -> int:
        """Wait for a service's exit code. After `timeout` seconds, raise `subprocess.TimeoutExpired`."""
        return run_blocking(self._core.wait(name, timeout))

    def stop(self, name: str) -> None:
        """Stop one service with its `stop_signal` and `stop_grace_period`, and close its sandbox."""
        run_blocking(self._core.stop(name))

    def close(self) -> None:
        """Stop every service, and remove the volumes. Calling this again does nothing."""
        run_blocking(self._core.close())

    def __enter__(self) -> Self:
        run_blocking(self._core.open())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncCompose(_Base[AsyncSandbox]):
    """`Compose` for asyncio: the same arguments, and an `AsyncSandbox` for each service."""

    _kind = AsyncSandbox

    async def wait(self, name: str, timeout: float | None = None) -> int:
        """Wait for a service's exit code, as `Compose.wait` does."""
        return await run_async(self._core.wait(name, timeout))

    async def stop(self, name: str) -> None:
        """Stop one service, as `Compose.stop` does."""
        await run_async(self._core.stop(name))

    async def close(self) -> None:
        """Stop every service, as `Compose.close` does."""
        await run_async(self._core.close())

    async def __aenter__(self) -> Self:
        await run_async(self._core.open())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
