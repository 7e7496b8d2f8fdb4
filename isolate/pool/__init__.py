"""Sandboxes started ahead of need, each used once."""

from .pool import AsyncPool, Pool

__all__ = ["AsyncPool", "Pool"]
