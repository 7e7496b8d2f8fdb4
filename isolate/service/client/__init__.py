"""`Client`: the sandboxes of a service, from any process and any operating system."""

from .client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
