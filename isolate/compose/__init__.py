"""Compose stacks: `project` reads and checks one, `stack` runs it, and `handle` is what a caller holds."""

from .errors import ComposeError
from .handle import AsyncCompose, Compose

__all__ = ["AsyncCompose", "Compose", "ComposeError"]
