"""Run untrusted code behind one interface, at the depth of isolation that you choose."""

from .audit.description import Description
from .audit.verification import Check, Verification
from .changes import Changes
from .errors import (
    BackendUnavailableError,
    ExecutionError,
    PolicyError,
    ProtocolError,
    SandboxClosedError,
    SandboxError,
    UnsupportedError,
    WeakerIsolationWarning,
)
from .files import FileInfo
from .policy import Limits, Mount, Policy
from .pool import AsyncPool, Pool
from .result import ErrorInfo, Result, Usage
from .sandbox import AsyncSandbox, Sandbox
from .spawned import AsyncSpawned, Spawned

__all__ = [
    "AsyncPool",
    "AsyncSandbox",
    "AsyncSpawned",
    "BackendUnavailableError",
    "Changes",
    "Check",
    "Description",
    "ErrorInfo",
    "ExecutionError",
    "FileInfo",
    "Limits",
    "Mount",
    "Policy",
    "PolicyError",
    "Pool",
    "ProtocolError",
    "Result",
    "Sandbox",
    "SandboxClosedError",
    "SandboxError",
    "Spawned",
    "UnsupportedError",
    "Usage",
    "Verification",
    "WeakerIsolationWarning",
]
