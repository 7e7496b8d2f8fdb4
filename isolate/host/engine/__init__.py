"""Finding and reaching Docker or Podman. The `docker` SDK is imported only when one is wanted."""

from .client import INSTALL_SDK, Engine, has_sdk
from .discovery import connect, find

__all__ = ["INSTALL_SDK", "Engine", "connect", "find", "has_sdk"]
