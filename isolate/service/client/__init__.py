"""`Client`: the sandboxes of a service, from any process and any operating system."""

from .client import AsyncClient, Client, SandboxInfo
from .sandbox import AsyncRemoteSandbox, RemoteSandbox

__all__ = ["AsyncClient", "AsyncRemoteSandbox", "Client", "RemoteSandbox", "SandboxInfo"]
