"""What a service runs, and how that is stopped and restarted: the file's settings, over the image's."""

from __future__ import annotations

import contextlib
import math
import re
import signal
from collections.abc import Mapping
from typing import Any

import attrs

from ..errors import PolicyError, printable
from ..formats.compose.nodes import Node
from . import values

_GRACE, _LONGEST_GRACE = 10.0, 120.0


@attrs.frozen
class Command:
    """`restarts` is how many there may be. Without `restarts_always`, they follow only a failure."""

    entrypoint: tuple[str, ...] | None
    arguments: tuple[str, ...] | None
    has_terminal: bool
    keeps_stdin: bool
    restarts: float
    restarts_always: bool
    stop_signal: int | None
    grace: float

    @classmethod
    def of(cls, service: Node) -> Command:
        restart = service["restart"].text() or "no"
        if not (
            found := re.fullmatch(r"no|false|(always|unless-stopped)|(on-failure)(?::(\d{1,9}))?", restart)
        ):
            values.refuse(
                service["restart"], "restart", "Write no, always, unless-stopped or on-failure[:N]."
            )
        with values.blaming(service["stop_signal"], "stop_signal"):
            stop_signal = _signal(name) if (name := service["stop_signal"].text()) else None
        period = service["stop_grace_period"]
        grace = values.seconds(period, "stop_grace_period") if period else _GRACE
        if grace > _LONGEST_GRACE:
            values.note(period, "stop_grace_period", f"A service gets at most {_LONGEST_GRACE:g} s to stop.")
        return cls(
            values.words(service["entrypoint"], "entrypoint"),
            values.words(service["command"], "command"),
            values.flag(service["tty"], "tty"),
            values.flag(service["stdin_open"], "stdin_open"),
            (int(found[3] or 0) or math.inf) if found[1] or found[2] else 0,
            bool(found[1]),
            stop_signal,
            min(grace, _LONGEST_GRACE),
        )

    def argv(self, config: Mapping[str, Any]) -> tuple[str, ...]:
        """An `entrypoint` in the file drops the image's CMD too."""
        entrypoint, arguments = self.entrypoint, self.arguments
        if arguments is None:
            arguments = _words(config, "Cmd") if entrypoint is None else ()
        if entrypoint is None:
            entrypoint = _words(config, "Entrypoint")
        return *(() if entrypoint == ("",) else entrypoint), *arguments

    def signal(self, config: Mapping[str, Any]) -> int:
        return self.stop_signal or _signal(str(config.get("StopSignal") or "SIGTERM"))


def _words(config: Mapping[str, Any], name: str) -> tuple[str, ...]:
    """The start of a sandbox has checked them."""
    found = config.get(name) or []
    return tuple(found) if isinstance(found, list) else (found,)


def _signal(name: str) -> int:
    if re.fullmatch("[0-9]{1,2}", name) and 0 < int(name) <= 64:
        return int(name)
    bare = name.upper().removeprefix("SIG")
    if real_time := re.fullmatch(r"RTMIN\+([12]?[0-9])", bare):
        return signal.SIGRTMIN + int(real_time[1])
    with contextlib.suppress(KeyError):
        return signal.Signals[f"SIG{bare}"]
    raise PolicyError(printable(f"{name[:50]!r} is not a signal to stop with. Write it like SIGTERM."))
