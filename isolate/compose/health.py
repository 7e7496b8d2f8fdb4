"""A service's health check: the file's, over the image's own."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

import attrs

from ..errors import PolicyError
from ..formats.compose.nodes import Node
from ..handles.sandbox import AsyncSandbox
from . import values

# The file's key, and the image's. The image's are in nanoseconds.
_TIMES = {"interval": "Interval", "timeout": "Timeout", "start_period": "StartPeriod"}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_KEPT_OUTPUT = 4096


@attrs.frozen
class HealthCheck:
    test: tuple[str, ...] = ("NONE",)
    interval: float = 30
    timeout: float = 30
    start_period: float = 0
    retries: int = 3

    async def failure(self, sandbox: AsyncSandbox) -> str | None:
        """Wait until the check passes, or has failed for good. Then tell what it said.

        It runs more often than each `interval`, so that a start need not wait for one. Only as many failures
        count as would have with an engine.
        """
        if (kind := self.test[0]) == "NONE":
            return None
        argv = self.test[1:] if kind == "CMD" else ["/bin/sh", "-c", " ".join(self.test[1:])]
        counts_from = time.monotonic() + self.start_period + self.interval
        failures, pause = 0, _FIRST_PAUSE
        while True:
            counts = time.monotonic() >= counts_from
            result = await sandbox.exec(argv, timeout=self.timeout, max_output=_KEPT_OUTPUT)
            if result.ok:
                return None
            if counts:
                failures, counts_from = failures + 1, time.monotonic() + self.interval
            if failures >= self.retries:
                ended = "timed out" if result.reason == "timeout" else f"exited with {result.exit_code}"
                said = (result.stdout + result.stderr).strip()
                return f"its health check {ended}" + f", saying: {said}" * bool(said)
            await asyncio.sleep(max(_FIRST_PAUSE, min(pause, counts_from - time.monotonic())))
            pause = min(pause * 1.5, _LONGEST_PAUSE)


def in_file(node: Node) -> dict[str, Any]:
    """The fields that the file sets."""
    values.check_keys(node, "healthcheck", ("test", "retries", "disable", "start_interval", *_TIMES))
    values.seconds(node["start_interval"], "healthcheck.start_interval")
    fields: dict[str, Any] = {key: values.seconds(node[key], f"healthcheck.{key}") for key in _TIMES}
    fields["retries"] = max(0, int(values.number(node["retries"], "healthcheck.retries")))
    test = node["test"]
    if values.flag(node["disable"], "healthcheck.disable"):
        fields["test"] = ("NONE",)
    elif test.value:
        listed = test.holding([test.holding("CMD-SHELL"), test]) if isinstance(test.value, str) else test
        fields["test"] = values.words(listed, "healthcheck.test")
        if not _is_test(fields["test"]):
            values.refuse(
                test, "healthcheck.test", 'Write ["CMD", PROGRAM, ...], ["CMD-SHELL", TEXT] or ["NONE"].'
            )
    return {name: value for name, value in fields.items() if value}


def in_image(config: Mapping[str, Any]) -> dict[str, Any]:
    found = config.get("Healthcheck") or {}
    names = {**_TIMES, "retries": "Retries"}
    if not (
        isinstance(found, dict)
        and (not found.get("Test") or _is_test(found["Test"]))
        and all(type(n := found.get(name) or 0) is int and 0 <= n < 2**63 for name in names.values())
    ):
        raise PolicyError("image: its Healthcheck is malformed. Build it again.")
    fields = {
        key: found[name] / 1e9 if key in _TIMES else found[name]
        for key, name in names.items()
        if found.get(name)
    }
    return fields | ({"test": tuple(found["Test"])} if found.get("Test") else {})


def _is_test(words: object) -> bool:
    if not isinstance(words, list | tuple) or not all(isinstance(w, str) and "\0" not in w for w in words):
        return False
    return bool(words) and (words[0] == "NONE" or (words[0] in ("CMD", "CMD-SHELL") and len(words) > 1))
