"""Run untrusted code behind one interface, at the depth of isolation that you choose."""

from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from .builder import build, build_async
from .compose import AsyncCompose, Compose, ComposeError
from .describe.description import Description
from .errors import (
    BackendUnavailableError,
    BuildError,
    InstallError,
    PolicyError,
    ProtocolError,
    SandboxClosedError,
    SandboxError,
    SandboxNotFoundError,
    SnapshotError,
    UnsupportedError,
    WeakerIsolationWarning,
)
from .handles.changes import AsyncChanges, Changes
from .handles.files import AsyncFiles, FileInfo, Files
from .handles.forward import AsyncForward, Forward
from .handles.interpreter import AsyncInterpreter, Interpreter
from .handles.sandbox import AsyncSandbox, Sandbox, SandboxArguments
from .handles.spawned import AsyncSpawned, Spawned
from .policy import Limits, Mount, Network, Policy, PolicyFields, Secret
from .pool import AsyncPool, Pool
from .result import Denial, ErrorInfo, ExecutionError, Result, Usage
from .session.changes.marks import Mark
from .verify.verification import Check, Verification

if _TYPE_CHECKING:
    from .service.client import AsyncClient, Client

__version__ = "0.1.0"

__all__ = [
    "AsyncChanges",
    "AsyncClient",
    "AsyncCompose",
    "AsyncFiles",
    "AsyncForward",
    "AsyncInterpreter",
    "AsyncPool",
    "AsyncSandbox",
    "AsyncSpawned",
    "BackendUnavailableError",
    "BuildError",
    "Changes",
    "Check",
    "Client",
    "Compose",
    "ComposeError",
    "Denial",
    "Description",
    "ErrorInfo",
    "ExecutionError",
    "FileInfo",
    "Files",
    "Forward",
    "InstallError",
    "Interpreter",
    "Limits",
    "Mark",
    "Mount",
    "Network",
    "Policy",
    "PolicyError",
    "PolicyFields",
    "Pool",
    "ProtocolError",
    "Result",
    "Sandbox",
    "SandboxArguments",
    "SandboxClosedError",
    "SandboxError",
    "SandboxNotFoundError",
    "Secret",
    "SnapshotError",
    "Spawned",
    "UnsupportedError",
    "Usage",
    "Verification",
    "WeakerIsolationWarning",
    "build",
    "build_async",
]


def __getattr__(name: str) -> object:
    """The client is imported on first use."""
    if name not in ("AsyncClient", "Client"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .service import client

    return getattr(client, name)


def load_ipython_extension(shell: _Any) -> None:
    """What `%load_ext isolate` calls."""
    from .notebook import magic

    magic.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    """What `%unload_ext isolate` calls. It closes the sandboxes of `%%isolate`."""
    from .notebook import magic

    magic.unload(shell)
