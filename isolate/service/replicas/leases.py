"""A Lease for each name. It says which replica answers for the name, and that one keeps its own order.

Only the holder changes or deletes a Lease, unless it hands the sandbox over or has been scaled away. Each
write names the version that it read, so of two that race, one fails. A Lease whose holder has no such sandbox
does no harm: it is how a loss is known, and the holder makes the next sandbox of that name.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import secrets
import weakref
from collections import Counter
from typing import Any

from kubernetes.aio import client

from ..core import decisions, tasks
from ..core.refusal import Refusal
from .control_plane import ApiUnavailable, ControlPlane
from .pods import Pods

_HOLDER = "isolate/replica"
_FORMAT = {"isolate/version": "1"}
_MOST_TRIES = 8
_SECONDS_BETWEEN_SWEEPS = 3600


class Leases:
    def __init__(self, api: ControlPlane, pods: Pods) -> None:
        self._api, self._pods = api, pods
        self._uses: Counter[str] = Counter()
        self._versions: dict[str, str] = {}
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def key(self, owner: str, name: str) -> str:
        """A digest, since a sandbox's name may be a person's, and has letters that an object's may not."""
        return f"{self._pods.set_name}-{hashlib.sha256(f'{owner}/{name}'.encode()).hexdigest()[:32]}"

    def is_in_use(self, key: str) -> bool:
        return key in self._uses

    async def holder(self, key: str) -> int | None:
        lease = await self._read(key)
        return self._pods.ordinal_of(lease.spec.holder_identity or "") if lease else None

    async def take(self, key: str, *, giver: int | None = None) -> int:
        """The holder. If that is this replica, it stays so until `drop` has been called as often."""
        me, leases = self._pods.me, self._api.coordination
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key in self._uses:
                self._uses[key] += 1
                return me
            for _ in range(_MOST_TRIES):
                taken: Any = await self._api.call(leases.create_namespaced_lease, body=self._lease(key, None))
                if not taken and (found := await self._read(key)):
                    holder = self._pods.ordinal_of(found.spec.holder_identity or "")
                    holder = me if holder is None else holder
                    if holder not in (me, giver) and not await self._pods.is_removed(holder):
                        return holder
                    body = self._lease(key, found.metadata.resource_version)
                    taken = await self._api.call(leases.replace_namespaced_lease, name=key, body=body)
                if taken:
                    self._uses[key], self._versions[key] = 1, taken.metadata.resource_version
                    return me
        raise Refusal(503, "Others keep claiming and freeing that name. Nothing was done. Try again.")

    async def drop(self, key: str) -> None:
        self._uses[key] -= 1
        if not self._uses[key]:
            del self._uses[key]
            await tasks.finish(self._delete(key, self._versions.pop(key)))

    async def sweep(self) -> None:
        """For ever. It deletes those of lost sandboxes, and those that could not be deleted in time."""
        selector = f"{_HOLDER}={self._pods.name_of(self._pods.me)}"
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
            with contextlib.suppress(ApiUnavailable):
                listing = self._api.coordination.list_namespaced_lease
                found: Any = await self._api.call(listing, label_selector=selector)
                for lease in found.items:
                    await self._delete(lease.metadata.name, lease.metadata.resource_version)

    async def _read(self, key: str) -> Any:
        return await self._api.call(self._api.coordination.read_namespaced_lease, name=key)

    async def _delete(self, key: str, version: str) -> None:
        options = client.V1DeleteOptions(preconditions=client.V1Preconditions(resource_version=version))
        async with self._locks.setdefault(key, asyncio.Lock()):
            try:
                if key not in self._uses:
                    delete = self._api.coordination.delete_namespaced_lease
                    await self._api.call(delete, name=key, body=options)
            except ApiUnavailable as error:
                decisions.log("lease-left", level=logging.WARNING, lease=key, cause=error.cause)

    def _lease(self, key: str, version: str | None) -> client.V1Lease:
        me = self._pods.name_of(self._pods.me)
        return client.V1Lease(
            metadata=client.V1ObjectMeta(
                name=key,
                resource_version=version,
                labels={_HOLDER: me, **_FORMAT},
                # A write that changes nothing keeps the version, and a late deletion would then succeed.
                annotations={"isolate/claim": secrets.token_hex(8)},
                owner_references=[self._pods.owner],
            ),
            spec=client.V1LeaseSpec(holder_identity=me),
        )
