"""One replica's parts, and what its service shares with the others."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.routing import Router

from ...errors import BackendUnavailableError
from ..core.callers import Holding
from ..core.refusal import NameTaken
from ..core.service import Service
from .answers import Answers
from .control_plane import ApiUnavailable, ControlPlane
from .handover import Handover
from .ids import Ids
from .leases import Leases
from .peers import Peers, tls_context
from .pods import Pods


class Replica:
    """It is its service's `Names`. `certificates` has tls.crt and tls.key."""

    def __init__(self, certificates: Path) -> None:
        name, namespace = (os.environ.get(each, "").strip() for each in ("POD_NAME", "POD_NAMESPACE"))
        if not (name and namespace):
            raise BackendUnavailableError(
                "--replicas: POD_NAME or POD_NAMESPACE is not set.",
                "Set both from the pod's metadata, as the chart does.",
            )
        self.tls = tls_context(certificates, is_server=True)
        self._api = ControlPlane(namespace)
        self.pods = Pods(self._api, name)
        self.peers = Peers(self.pods, certificates)
        self.leases = Leases(self._api, self.pods)
        self.ids = Ids(self.pods.me)
        # What no sandbox may be shown.
        self.private = [
            certificates,
            Path(os.environ.get("KUBECONFIG") or "/var/run/secrets/kubernetes.io/serviceaccount"),
        ]

    @contextlib.asynccontextmanager
    async def joined(self, service: Service) -> AsyncIterator[None]:
        self.answers = Answers(service)
        self.handover = Handover(service, self.pods, self.peers, self.leases)
        self.own_routes = Router([*self.answers.routes(), self.handover.route], redirect_slashes=False)
        try:
            async with self._api.connected(), self.pods.watched(), self.peers.connected():
                yield
        except ApiUnavailable as error:
            raise BackendUnavailableError(
                f"--replicas: {error.cause}", "A replica needs it to start, but not to go on running."
            ) from None

    def new_id(self) -> str:
        return self.ids.new()

    async def claim(self, owner: str, name: str, id: str) -> None:
        if await self.leases.take(self.leases.key(owner, name)) != self.pods.me:
            raise NameTaken(f"name: another replica has a sandbox named {name!r}. Ask for it again.")

    async def release(self, owner: str, name: str, id: str) -> None:
        await self.leases.drop(self.leases.key(owner, name))

    async def held_elsewhere(self, owner: str) -> list[Holding]:
        answers = await self.peers.ask_each(self.peers.others(), "holding", owner=owner)
        return [Holding(*answer) for answer in answers.values()]
