"""The operations of a sandbox. Each is written once, and serves both the sync and the async class."""

from . import (
    changes,
    commands,
    describe,
    fork,
    forward,
    get,
    install,
    interpreter,
    restrict,
    run,
    snapshot,
    spawn,
    sync,
)

__all__ = [
    "changes",
    "commands",
    "describe",
    "fork",
    "forward",
    "get",
    "install",
    "interpreter",
    "restrict",
    "run",
    "snapshot",
    "spawn",
    "sync",
]
