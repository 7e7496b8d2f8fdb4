"""Running one of the probes in a sandbox, and starting the twins that some of them need."""

from __future__ import annotations

import collections
import functools
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from ..policy import Limits, Mount
from ..result import Result
from ..session.calls.exchange import Capture
from ..session.calls.results import Streams, collect
from ..session.drivers.in_thread import run_blocking
from ..session.ops.execute import script_request
from ..session.session import Session

_MOST_OUTPUT = 1024 * 1024
_NO_GRANTS: dict[str, Any] = {
    "workdir": "/workspace",
    "env": {},
    "syscalls": "default",
    "devices": (),
    "gpus": (),
    "require": (),
    "network": None,
    "secrets": (),
}


@attrs.frozen
class Answer:
    """What a probe printed, by topic. It is the guest's word."""

    result: Result
    told: dict[str, list[str]]

    def has(self, topic: str, secret: str) -> bool:
        return any(secret in text for text in self.told[topic])

    @property
    def trouble(self) -> str:
        return f"the probe did not finish: {self.result.to_text(max_chars=300).strip()}"


@functools.cache
def _source() -> str:
    return (pkgutil.get_data(__name__, "probes.py") or b"").decode()


def probe(
    sandbox: Session,
    user: str | None,
    name: str,
    *arguments: object,
    timeout: float | None = None,
    output: int = _MOST_OUTPUT,
) -> Answer:
    running = run_blocking(sandbox.running())
    request = script_request(sandbox, f"{_source()}\n{name}(*given)", {"given": list(arguments)}, ["<probe>"])
    request.update({"user": user, "agents_python": True, "preload": ()})
    streams = Streams(None, Capture(output), Capture(output))
    result = run_blocking(collect(running, request, streams, timeout or running.start_timeout))
    told = collections.defaultdict(list)
    for topic, _, text in (line.partition("\t") for line in result.stdout.splitlines()):
        told[topic].append(text)
    return Answer(result, told)


class _Twin(Session):
    def _warn_of_watchdog(self, limits: list[str]) -> None:
        """Its limits are ours and not the caller's. The report names what holds them."""


@contextmanager
def twin(original: Session, *mounts: Mount, **limits: Any) -> Iterator[Session]:
    """A sandbox behind the same wall, with small limits and none of the original's grants."""

    policy = attrs.evolve(original.plan.policy, **_NO_GRANTS, mounts=mounts, limits=Limits(**limits))
    if original.plan.on_disk:
        policy = attrs.evolve(policy, storage="disk")
    sandbox = _Twin(original.backend, policy, original.plan.image)
    try:
        run_blocking(sandbox.running())
        yield sandbox
    finally:
        run_blocking(sandbox.close())
