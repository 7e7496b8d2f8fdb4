"""`Sandbox` and `AsyncSandbox`: two faces of one set of operations."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from typing import Self, Unpack

import attrs

from .. import backends
from ..errors import PolicyError, explaining_shortage
from ..policy import Policy, PolicyFields, values
from ..policy.mount import StrPath
from ..session import ops
from ..session.calls.tools import Toolbox, Tools
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.methods import awaitable, blocking, with_handle
from ..session.drivers.reactor import tool_loop
from ..session.drivers.steps import Op
from ..session.session import Session
from ..verify.operation import verify as verify_sandbox
from .changes import AsyncChanges, Changes
from .files import AsyncFiles, FileOperations, Files
from .forward import AsyncForward, Forward
from .interpreter import AsyncInterpreter, Interpreter
from .spawned import AsyncSpawned, Spawned


def _image_reference(image: StrPath) -> str:
    """A path object is always a path, and stays the same one if the caller changes directory."""
    text = values.path("image", image)
    return text if isinstance(image, str) else os.path.abspath(text)


def _module_names(preload: Sequence[str]) -> tuple[str, ...]:
    names = values.items("preload", preload)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise PolicyError(f"preload: {name!r} is not a module's name. Write it as after `import`.")
    return names


class SandboxArguments(PolicyFields, total=False):
    """The keywords of `Sandbox`, to type a function that passes them on."""

    policy: Policy | None
    image: StrPath | None
    preload: Sequence[str]
    tools: Tools | None
    restore: StrPath | None


_default_policy = functools.cache(Policy)
_BESIDES_THE_POLICYS = ("backend", *SandboxArguments.__optional_keys__ - PolicyFields.__optional_keys__)


class _Base:
    _loop_for_tools: Callable[[], asyncio.AbstractEventLoop]

    def __init__(
        self,
        backend: str | backends.Backend | None = None,
        *,
        policy: Policy | None = None,
        image: StrPath | None = None,
        preload: Sequence[str] = (),
        tools: Tools | None = None,
        restore: StrPath | None = None,
        **fields: Unpack[PolicyFields],
    ) -> None:
        if not isinstance(policy, Policy | None):
            raise PolicyError(f"policy: {policy!r} is not a Policy. To read a file, use Policy.from_file().")
        values.check_keys(type(self).__name__, fields, Policy, others=_BESIDES_THE_POLICYS)
        reference = None if image is None else _image_reference(image)
        if policy is None:
            policy = Policy(**fields) if fields else _default_policy()
        elif fields:
            policy = attrs.evolve(policy, **fields)
        with explaining_shortage():
            self._core = Session(backends.resolve(backend), policy, reference, _module_names(preload))
        if tools is not None:
            self._core.toolbox = Toolbox(
                tools, self.policy.limits.output, self._loop_for_tools, self._core.plan.request_size
            )
        if restore is not None:
            self._core.restore = os.path.abspath(values.path("restore", restore))

    def _fork(self, memory: bool) -> Op[Self]:
        twin = object.__new__(type(self))
        twin._core = yield from ops.fork.fork(self._core, memory=memory)
        return twin

    @property
    def id(self) -> str:
        """A random name, which its cgroup, container and log records carry too."""
        return self._core.plan.id

    @property
    def backend(self) -> str:
        """The backend's name."""
        return self._core.backend.name

    @property
    def policy(self) -> Policy:
        """The policy that it was made with."""
        return self._core.policy

    @property
    def workdir(self) -> str:
        """Where code starts, as a path in the sandbox."""
        return self._core.workdir

    @property
    def alive(self) -> bool:
        """True until the sandbox is closed or destroyed."""
        return self._core.alive

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self.backend}{'' if self.alive else ', closed'}>"


class Sandbox(_Base):
    """A compartment for untrusted code. It starts on entry or on first use, and any thread may call it.

    Args:
        backend: The depth of isolation, by name or as an object with options. The default is
            ISOLATE_BACKEND, or else "process", or with a warning "landlock" where the host forbids that.
        policy: What it may reach and use. Other keywords override the policy's fields.
        image: An OCI image to take the programs from, instead of the caller's own: a reference, an archive,
            or a root directory.
        preload: Modules to import ahead of the code: once for all sandboxes, where the backend can.
        tools: Functions of yours, sync or async, that sandboxed Python can call by these names. They run on
            the host, with whatever data the code gives them.
        restore: A file that `snapshot` wrote, on any backend, to start from. This sandbox's policy applies.
    """

    _loop_for_tools = staticmethod(tool_loop)

    run = blocking(ops.run.run)
    get = blocking(ops.get.get)
    exec = blocking(ops.commands.exec)
    shell = blocking(ops.commands.shell)
    spawn = blocking(with_handle(ops.spawn.spawn, Spawned, Spawned))
    interpreter = blocking(with_handle(ops.interpreter.interpreter, Interpreter, Interpreter))
    reset = blocking(ops.run.reset)
    mark = blocking(ops.changes.mark)
    changes = blocking(with_handle(ops.changes.changes, Changes, lambda _, found: Changes._of(found)))
    sync = blocking(ops.sync.sync)
    describe = blocking(ops.describe.describe)
    verify = blocking(verify_sandbox)
    restrict = blocking(ops.restrict.restrict)
    install = blocking(ops.install.install)
    forward = blocking(with_handle(ops.forward.forward, Forward))
    snapshot = blocking(ops.snapshot.snapshot)
    close = blocking(Session.close)

    def fork(self, *, memory: bool) -> Self:
        """Start an independent copy, with the same backend, policy, image, tools and present network.

        With `memory=False` it has the files that a snapshot would, and a new interpreter. Close it when done.
        """
        return run_blocking(self._fork(memory))

    @property
    def files(self) -> Files:
        """The operations on its files."""
        return Files(FileOperations(self._core))

    def __enter__(self) -> Self:
        run_blocking(self._core.open())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncSandbox(_Base):
    """`Sandbox` for asyncio: the same arguments, and the same methods, awaitable."""

    _loop_for_tools = staticmethod(asyncio.get_running_loop)

    run = awaitable(ops.run.run)
    get = awaitable(ops.get.get)
    exec = awaitable(ops.commands.exec)
    shell = awaitable(ops.commands.shell)
    spawn = awaitable(with_handle(ops.spawn.spawn, AsyncSpawned, AsyncSpawned))
    interpreter = awaitable(with_handle(ops.interpreter.interpreter, AsyncInterpreter, AsyncInterpreter))
    reset = awaitable(ops.run.reset)
    mark = awaitable(ops.changes.mark)
    changes = awaitable(
        with_handle(ops.changes.changes, AsyncChanges, lambda _, found: AsyncChanges._of(found))
    )
    sync = awaitable(ops.sync.sync)
    describe = awaitable(ops.describe.describe)
    verify = awaitable(verify_sandbox)
    restrict = awaitable(ops.restrict.restrict)
    install = awaitable(ops.install.install)
    forward = awaitable(with_handle(ops.forward.forward, AsyncForward))
    snapshot = awaitable(ops.snapshot.snapshot)
    close = awaitable(Session.close)

    async def fork(self, *, memory: bool) -> Self:
        """Start an independent copy, as `Sandbox.fork` does."""
        return await run_async(self._fork(memory))

    @property
    def files(self) -> AsyncFiles:
        """The operations on its files."""
        return AsyncFiles(FileOperations(self._core))

    async def __aenter__(self) -> Self:
        await run_async(self._core.open())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
