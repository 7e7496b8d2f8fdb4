"""Who the replicas are and where, as the API server last said. A replica is known by its ordinal."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import re
import signal
import time
from collections.abc import AsyncIterator
from typing import Any

import attrs
from kubernetes.aio import client, watch

from ...errors import BackendUnavailableError
from ...network import own_ports
from ...network.streams import cancel
from ..core import decisions
from .control_plane import FAILURES, ApiUnavailable, ControlPlane
from .ids import MOST_REPLICAS

_PORT_NAME = "peers"
_SECONDS_FOR_A_WATCH = 240
_SECONDS_BETWEEN_TRIES = 2
_REMEDY = "Run it in a StatefulSet's pod, as the chart does."


@attrs.frozen
class Pod:
    """`ports` are all of the server's container's, and `port` is the one for other replicas."""

    uid: str
    address: str | None
    port: int | None
    ports: frozenset[int]
    is_ready: bool

    @classmethod
    def of(cls, pod: Any) -> Pod:
        tables = ({port.name: port.container_port for port in one.ports or ()} for one in pod.spec.containers)
        ports = next((table for table in tables if _PORT_NAME in table), {})
        is_ready = any(each.type == "Ready" and each.status == "True" for each in pod.status.conditions or ())
        return cls(
            pod.metadata.uid,
            pod.status.pod_ip,
            ports.get(_PORT_NAME),
            frozenset(ports.values()),
            is_ready and not pod.metadata.deletion_timestamp,
        )


class Pods:
    def __init__(self, api: ControlPlane, own_name: str) -> None:
        self.set_name, _, ordinal = own_name.rpartition("-")
        if not (self.set_name and re.fullmatch("[0-9]{1,4}", ordinal) and int(ordinal) < MOST_REPLICAS):
            raise BackendUnavailableError(
                f"--replicas: POD_NAME is {own_name!r}, and not NAME-0 to NAME-{MOST_REPLICAS - 1}.", _REMEDY
            )
        self.me = int(ordinal)
        self.known: dict[int, Pod] = {}
        self._api = api
        self._wanted, self._wanted_at = 0, 0.0
        self._is_replaced = False

    def name_of(self, ordinal: int) -> str:
        return f"{self.set_name}-{ordinal}"

    def ordinal_of(self, name: str) -> int | None:
        found = re.fullmatch(rf"{re.escape(self.set_name)}-([0-9]{{1,9}})", name)
        return int(found[1]) if found else None

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        if not (found := await self._stateful_set()):
            raise BackendUnavailableError(f"--replicas: there is no StatefulSet {self.set_name!r}.", _REMEDY)
        if found.spec.ordinals and found.spec.ordinals.start:
            raise BackendUnavailableError(
                "--replicas: the StatefulSet's ordinals do not start at 0.", _REMEDY
            )
        self.owner = client.V1OwnerReference(
            api_version="apps/v1", kind="StatefulSet", name=self.set_name, uid=found.metadata.uid
        )
        self._selector = ",".join(map("=".join, (found.spec.selector.match_labels or {}).items()))
        version = await self._list()
        if not (own := self.known.get(self.me)) or not own.port:
            raise BackendUnavailableError(
                f"--replicas: there is no pod {self.name_of(self.me)!r} with a port named {_PORT_NAME!r}.",
                _REMEDY,
            )
        self.port, self._uid = own.port, own.uid
        self._note_change()
        following = asyncio.create_task(self._follow(version))
        try:
            yield
        finally:
            await cancel(following)

    async def wanted(self) -> int:
        """The ordinals below this have a pod, or will get one."""
        self._wanted_at = time.monotonic()
        await self._stateful_set()
        return self._wanted

    async def seems_removed(self, ordinal: int) -> bool:
        """Scaled away, and stopped. Any client can cause this question, so the API server is spared."""
        if ordinal in self.known or ordinal == self.me:
            return False
        if time.monotonic() - self._wanted_at > _SECONDS_BETWEEN_TRIES:
            with contextlib.suppress(ApiUnavailable):
                await self.wanted()
        return ordinal >= self._wanted

    async def is_removed(self, ordinal: int) -> bool:
        """The same from fresh facts alone, since it frees the replica's names."""
        if ordinal in self.known or ordinal < await self.wanted():
            return False
        selector = f"metadata.name={self.name_of(ordinal)}"
        found = await self._api.call(self._api.core.list_namespaced_pod, field_selector=selector)
        return found is not None and not found.items

    async def _stateful_set(self) -> Any:
        found: Any = await self._api.call(self._api.apps.read_namespaced_stateful_set, name=self.set_name)
        self._wanted = found.spec.replicas if found else 0
        return found

    async def _list(self) -> str:
        found: Any = await self._api.call(self._api.core.list_namespaced_pod, label_selector=self._selector)
        pods = ((self.ordinal_of(pod.metadata.name), pod) for pod in found.items)
        self.known = {ordinal: Pod.of(pod) for ordinal, pod in pods if ordinal is not None}
        return str(found.metadata.resource_version)

    async def _follow(self, version: str | None) -> None:
        while True:
            try:
                version = version or await self._list()
                self._note_change()
                # A connection that has gone quiet for good must not pass for a cluster that is unchanged.
                async with asyncio.timeout(_SECONDS_FOR_A_WATCH + 30):
                    await self._watch(version)
            except (ApiUnavailable, ValueError, *FAILURES) as error:
                decisions.log("api-away", level=logging.WARNING, cause=type(error).__name__)
            version = None
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    async def _watch(self, version: str) -> None:
        async with watch.Watch().stream(
            self._api.core.list_namespaced_pod,
            namespace=self._api.namespace,
            label_selector=self._selector,
            resource_version=version,
            timeout_seconds=_SECONDS_FOR_A_WATCH,
        ) as events:
            async for event in events:
                if not isinstance(event, dict):
                    raise ValueError("The stream was cut within an event.")
                if (ordinal := self.ordinal_of(event["object"].metadata.name)) is None:
                    continue
                if event["type"] == "DELETED":
                    self.known.pop(ordinal, None)
                    self._wanted_at = 0
                else:
                    self.known[ordinal] = Pod.of(event["object"])
                self._note_change()

    def _note_change(self) -> None:
        pods = self.known.values()
        own_ports.reserve_elsewhere(
            {port for pod in pods for port in pod.ports},
            {ipaddress.ip_address(pod.address) for pod in pods if pod.address},
        )
        # Only a forced deletion leaves this process running. Its successor takes its names, so it must stop.
        if not self._is_replaced and getattr(self.known.get(self.me), "uid", None) != self._uid:
            self._is_replaced = True
            decisions.log("pod-deleted", level=logging.ERROR)
            signal.raise_signal(signal.SIGTERM)
