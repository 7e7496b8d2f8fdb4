"""Making and resuming sessions. The backend and the policy are the client's, never a saved state's."""

from __future__ import annotations

import functools
import uuid
from typing import Literal, Unpack

from agents.sandbox import Manifest
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxClientOptions,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from pydantic import ConfigDict
from typing_extensions import override

from ... import AsyncSandbox, Mount, Policy, PolicyError
from ...backends import Backend
from .._settings import Settings
from .session import Session


class IsolateSandboxClientOptions(BaseSandboxClientOptions):
    """`exposed_ports` are those that `resolve_exposed_port` may forward to the host's loopback."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["isolate"] = "isolate"
    exposed_ports: tuple[int, ...] = ()


class State(SandboxSessionState):
    type: Literal["isolate"] = "isolate"
    workdir: str  # as it was asked for; the manifest's root follows where each sandbox really has it


class IsolateSandboxClient(BaseSandboxClient[IsolateSandboxClientOptions | None]):
    """For `SandboxRunConfig(client=...)`. It takes the arguments of `Sandbox`, and makes one per session."""

    backend_id = "isolate"
    supports_default_options = True

    def __init__(
        self,
        backend: str | Backend | None = None,
        *,
        instrumentation: Instrumentation | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self._make = functools.partial(AsyncSandbox, backend, **settings)
        self._policy = self._make().policy
        self._instrumentation = instrumentation
        self._sessions: dict[uuid.UUID, Session] = {}

    @override
    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: IsolateSandboxClientOptions | None = None,
    ) -> SandboxSession:
        if not isinstance(options, IsolateSandboxClientOptions | None):
            raise PolicyError(f"options: expected IsolateSandboxClientOptions, not {type(options).__name__}.")
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        workdir = self._policy.workdir if manifest.root == Manifest().root else manifest.root
        id, ports = uuid.uuid4(), options.exposed_ports if options else ()
        saved = resolve_snapshot(snapshot, str(id))
        return self._open(
            State(session_id=id, manifest=manifest, snapshot=saved, exposed_ports=ports, workdir=workdir)
        )

    @override
    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, State):
            raise TypeError(f"This state is of a {state.type!r} sandbox. Resume it with that client.")
        state.assert_path_grants_rebound()
        return self._open(state)

    @override
    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    @override
    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, State)

    def _open(self, state: State) -> SandboxSession:
        manifest, policy = state.manifest, self._policy
        if policy.workdir not in (Policy().workdir, state.workdir):
            raise PolicyError(
                f"workdir: it is {policy.workdir}, but the manifest's root is {state.workdir}. Set one."
            )
        granted = [
            Mount(grant.host_path, grant.path, "ro" if grant.read_only else "rw")
            for grant in manifest.extra_path_grants
            if grant.host_path
        ]
        make = functools.partial(self._make, workdir=state.workdir, mounts=[*policy.mounts, *granted])
        session = Session(state, make)
        self._sessions = {id: kept for id, kept in self._sessions.items() if kept.sandbox.alive}
        if earlier := self._sessions.get(state.session_id):
            session.take_over(earlier)
        self._sessions[state.session_id] = session
        return self._wrap_session(session, instrumentation=self._instrumentation)
