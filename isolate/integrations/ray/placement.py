"""Which nodes can run a pool's sandboxes. Each is asked by really starting one there."""

from __future__ import annotations

import threading
import time
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from ... import BackendUnavailableError, Limits, PolicyError
from . import node

_NODE_LABEL = "ray.io/node-id"
_SECONDS_BETWEEN_LOOKS = 2.0
# A node that refused is asked again after a pause, which doubles with each refusal.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 120.0
# A first start may have to pull an image, or build a root disk.
_SECONDS_TO_PROBE = 1800

job = ray.remote(max_retries=0)(node.do_job)


def _on(ids: list[str]) -> dict[str, Any]:
    return {"label_selector": {_NODE_LABEL: f"in({','.join(ids)})"}}


class _Retry(NamedTuple):
    at: float
    pause: float


class Placement:
    def __init__(self, arguments: dict[str, Any], limits: Limits) -> None:
        self._arguments = arguments
        self._needs = {"CPU": limits.cpus or 1, "memory": limits.memory or 0}
        self._lock = threading.Lock()
        self._verdicts: dict[str, Exception | None] = {}
        self._probes: dict[str, Any] = {}
        self._retries: dict[str, _Retry] = {}
        self._living: dict[str, dict[str, Any]] = {}
        self._looked_at = -_SECONDS_BETWEEN_LOOKS

    def options(self, nodes: list[str]) -> dict[str, Any]:
        """Ray's options for a task or actor that holds one sandbox on one of `nodes`."""
        cpus = self._needs["CPU"]
        # Above one, Ray takes only whole numbers.
        return {
            "num_cpus": cpus if cpus < 1 else -(-cpus // 1),
            "memory": self._needs["memory"],
            **_on(nodes),
        }

    def capacity(self) -> int:
        """How many sandboxes fit on the able nodes at once."""
        nodes = self.able_nodes(wait_for_all=True)
        return sum(self._room(self._living.get(id, {})) for id in nodes) or 1

    def able_nodes(self, *, wait_for_all: bool = False, look_now: bool = False) -> list[str]:
        """Raises if there is none. A node that has just joined is used once its probe is through."""
        with self._lock:
            if look_now or time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
                self._look()
            for id in list(self._probes):
                self._collect(id, _SECONDS_TO_PROBE if wait_for_all or not self._able() else 0)
            return self._able() or self._refuse()

    def _able(self) -> list[str]:
        return sorted(id for id in self._living if self._verdicts.get(id, True) is None)

    def _room(self, facts: dict[str, Any]) -> int:
        resources = facts.get("Resources", {})
        return int(min(resources.get(name, 0) // need for name, need in self._needs.items() if need))

    def _look(self) -> None:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        self._living = {facts["NodeID"]: facts for facts in nodes if facts["Alive"]}
        self._looked_at = time.monotonic()
        self._probes = {id: probe for id, probe in self._probes.items() if id in self._living}
        due = {id for id, retry in self._retries.items() if retry.at <= self._looked_at}
        for id in self._living.keys() - (self._verdicts.keys() - due) - self._probes.keys():
            if self._room(self._living[id]):
                self._probes[id] = job.options(num_cpus=0, **_on([id])).remote(
                    self._arguments, _nothing, None
                )
            else:
                self._verdicts[id] = PolicyError("limits.cpus or limits.memory is more than the node has.")

    def _collect(self, id: str, seconds: float) -> None:
        if not ray.wait([self._probes[id]], timeout=seconds)[0]:
            return
        try:
            worked, error = ray.get(self._probes.pop(id))
            self._verdicts[id] = None if worked else error
        except RayError as error:
            self._verdicts[id] = error
        earlier = self._retries.pop(id, None)
        if self._verdicts[id] is not None:
            pause = min(2 * earlier.pause, _LONGEST_PAUSE) if earlier else _FIRST_PAUSE
            self._retries[id] = _Retry(time.monotonic() + pause, pause)

    def _refuse(self) -> list[str]:
        failures = {id: self._verdicts.get(id) or "it did not answer" for id in self._living}
        if failures and all(isinstance(failure, PolicyError) for failure in failures.values()):
            raise PolicyError(f"On every node: {next(iter(failures.values()))}")
        reasons = [
            f"{self._living[id]['NodeName']} ({id[:8]}): {why}" for id, why in list(failures.items())[:5]
        ]
        raise BackendUnavailableError(
            "\n".join(["No living node of the Ray cluster can start this sandbox.", *reasons]),
            "Install isolate and the backend on a node that has room for the policy's limits.",
        )


def _nothing(sandbox: object, item: object) -> None:
    pass
