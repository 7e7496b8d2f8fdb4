"""Creating, attaching to and removing one container."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import attrs

from ...errors import BackendUnavailableError, PolicyError, SandboxError, UnsupportedError, printable
from ...host import leftovers
from ...host.engine import Engine
from ...plan import Plan
from ...policy import Limits
from ...shared import Violation, plain
from ...shared.checking import checked
from ..base import Backend, Guest, Wall
from ..support import bundle
from ..support.launcher import CHILD_MODULES
from ..support.launcher.orders import unreachable_mount
from ..support.messages import ContainerReport
from ..support.override import override
from . import engines, reaper, reaper_client, remote, spec
from .stream import AttachStream, as_socket

_MODULES = (*CHILD_MODULES, "backends.container.image_root", "backends.container.inside")
_SECONDS_TO_START = 120
_PROFILE = "seccomp.json"


@attrs.frozen(kw_only=True)
class Container(Backend):
    """A rootless Podman or Docker container, with the agent's own namespaces, seccomp and Landlock inside.

    Attributes:
        engine: The engine's URL, such as "unix:///run/user/1000/docker.sock", if not the one that is found.
        allow_rootful: Accept an engine whose containers have the ids of its host, root included.
        remote: Whether the engine lacks this machine's files. By default, an engine is remote unless it is
            on a Unix socket and runs on this kernel.
        agent_image: For a remote engine, an image that you trust, whose `python3` runs the guest agent.
            By default the engine gets a copy of the caller's Python, if that can run there.
    """

    name = "container"
    takes_label = True
    keeps_files_on_disk = True
    passes_gpus = True

    engine: str | None = None
    allow_rootful: bool = False
    remote: bool | None = None
    agent_image: str | None = None

    def __attrs_post_init__(self) -> None:
        texts = (("engine", str | None), ("agent_image", str | None))
        for name, kind in *texts, ("allow_rootful", bool), ("remote", bool | None):
            if not isinstance(value := getattr(self, name), kind):
                raise PolicyError(f"Container({name}=...): {value!r} is not of the type {kind}.")

    @override
    def launch(self, plan: Plan, cleanup: ExitStack) -> Guest:
        engine = engines.connect(self.engine, cleanup)
        gaps = self._check_privilege(engine)
        is_here = engines.shares_kernel(engine)
        if not is_here if self.remote is None else self.remote:
            if plan.on_disk:
                from ..support.disk.fallback import in_memory_instead

                plan = in_memory_instead(
                    plan, "a remote engine cannot keep files on disk", "Use a local one."
                )
            contents = remote.contents(plan, engine, self.agent_image, cleanup)
        elif is_here and self.agent_image is not None:
            raise PolicyError(
                "Container(agent_image=...): it is only for a remote engine. Add remote=True, or drop it."
            )
        elif is_here:
            from . import local

            contents = local.contents(plan, engine, cleanup)
        else:
            raise BackendUnavailableError(
                f"The engine at {engine.url} does not run on this machine.", "Leave remote=False out."
            )
        container = _Container(engine, plan.id, cleanup)
        stream = container.start(contents, plan.policy.limits)
        report = _build(stream, contents)
        guest = Guest(
            stream=stream,
            plan=contents.plan,
            setup={
                "netfilter": "nftables",
                **contents.setup,
                **contents.plan.landlock_setup(report["landlock"]),
            },
            wall=Wall(
                not_covered={**gaps, **contents.not_covered, **spec.swap_gap(plan.policy.limits, report)}
            ),
            mechanisms={"processes": "rlimit", "disk": "tmpfs"},
            last_words=lambda: stream.last_words() or container.engine_trouble(),
        )
        if is_here:
            from . import watch

            if watch.from_host(guest, contents.plan, container.pid(), cleanup):
                if contents.disk:
                    contents.disk.hold(guest)
                return guest
        if contents.disk:
            raise UnsupportedError(
                "storage: the container's processes are out of reach, so nothing can hold its files to "
                "limits.disk. Use an engine of your own, or pass storage='memory'."
            )
        remote.trust_cgroup(guest, plan.policy.limits, report)
        return guest

    def _check_privilege(self, engine: Engine) -> dict[str, str]:
        """Return what the caller has accepted."""
        if engine.rootless or spec.has_feature(engine, "userns"):
            return {}
        if not self.allow_rootful:
            raise BackendUnavailableError(
                f"The engine at {engine.url} is rootful, so a container's ids are those of its host.",
                "Use rootless Podman or Docker, or turn on Docker's userns-remap. To accept that, as is "
                "reasonable in Docker Desktop's virtual machine, pass backend=Container(allow_rootful=True).",
            )
        return {"rootful_engine": "The engine is rootful, so a fault in it gives root of its host."}


class _Container:
    def __init__(self, engine: Engine, id: str, cleanup: ExitStack) -> None:
        self._engine, self._cleanup = engine, cleanup
        self._name = f"isolate-{id}"
        # After Ctrl-C, the engine may carry on with a request to create.
        self._may_yet_appear = False
        self._is_here = engines.shares_kernel(engine)
        is_ours = self._is_here and engines.owner(engine) == os.geteuid()
        self._podman = shutil.which("podman") if is_ours and engine.kind == "podman" else None

    def start(self, contents: spec.Contents, limits: Limits) -> AttachStream:
        self._cleanup.callback(self._discard)
        try:
            return self._start(contents, limits)
        except BackendUnavailableError as error:
            # An engine gives one status for all that its runtime refuses, so its own words have to tell.
            refusal = str(getattr(error.__cause__, "explanation", ""))
            if "executable file" in refusal and "not found" in refusal:
                raise remote.no_python(is_agents_image=not contents.not_covered) from error
            # Rootless Podman is seldom delegated this controller, and then refuses rather than drops it.
            if not (limits.cpus and "cpu" in refusal):
                raise
        self._remove()
        return self._start(contents, attrs.evolve(limits, cpus=None))

    def _start(self, contents: spec.Contents, limits: Limits) -> AttachStream:
        engine, api = self._engine, self._engine.api
        with self._seccomp_option(contents) as seccomp, engine.trying_to("create the container"):
            request = spec.request(engine, contents, limits, seccomp)
            self._may_yet_appear = True
            try:
                api.create_container_from_config(request, self._name)  # type: ignore[no-untyped-call]
            except Exception:
                self._may_yet_appear = False
                raise
        self._may_yet_appear = False
        self._tell_reaper(created=True)
        with engine.trying_to("start the container"):
            # Podman would otherwise take a certain pair of bytes for a request to detach.
            wanted = {"stream": 1, "stdin": 1, "stdout": 1, "stderr": 1, "detachKeys": ""}
            stream = AttachStream(as_socket(api.attach_socket(self._name, wanted), self._cleanup))
            api.start(self._name)
        return stream

    @contextlib.contextmanager
    def _seccomp_option(self, contents: spec.Contents) -> Iterator[str]:
        """Docker takes the profile itself, and Podman only a file, which it may read as another user."""
        profile = json.dumps(spec.seccomp_profile(contents.plan))
        parent = "/tmp" if self._is_here else tempfile.gettempdir()
        folder = "" if self._engine.kind == "docker" else leftovers.name_in(parent, self._name)
        self._tell_reaper(created=False, folder=folder)
        if not folder:
            yield profile
            return
        path = os.path.join(leftovers.make_directory(parent, self._name), _PROFILE)
        try:
            with open(path, "x") as file:
                file.write(profile)
            os.chmod(path, 0o644)
            os.chmod(folder, 0o755)
            yield path
        finally:
            leftovers.remove_directory(folder, _PROFILE)

    def _tell_reaper(self, *, created: bool, folder: str = "") -> None:
        client = engines.client_arguments(self._engine)
        reaper_client.update(
            self._name, {"client": client, "created": created, "podman": self._podman, "folder": folder}
        )

    def pid(self) -> int:
        with self._engine.trying_to("inspect the container"):
            return int(self._engine.api.inspect_container(self._name)["State"]["Pid"])

    def engine_trouble(self) -> str:
        try:
            with self._engine.trying_to("answer"):
                self._engine.api.ping()
        except BackendUnavailableError as error:
            return error.cause
        return ""

    def _discard(self) -> None:
        """What is not known to have gone stays on the reaper's list."""
        self._remove()
        if not self._may_yet_appear:
            reaper_client.update(self._name, None)

    def _remove(self) -> None:
        from docker.errors import APIError

        try:
            with self._engine.trying_to(f"remove the container {self._name}"):
                reaper.remove(self._engine.api, self._name)
        except BackendUnavailableError as error:
            if isinstance(error.__cause__, APIError):
                raise
            # The engine has gone. Docker removes the container when it next starts.
            if self._podman:
                reaper.remove_without_service(self._podman, self._name)


def _build(stream: AttachStream, contents: spec.Contents) -> ContainerReport:
    """Have the first process build its root. No code has run when it reports."""
    orders = plain.encode(contents.orders)
    try:
        line = stream.exchange(bundle.pack(*_MODULES) + len(orders).to_bytes(4) + orders, _SECONDS_TO_START)
        report = plain.decode_record(bytes.fromhex(line.decode()))
        if "fault" not in report:
            return checked(ContainerReport, report)
    except (EOFError, TimeoutError, Violation, ValueError, KeyError, TypeError, OverflowError) as error:
        what = {EOFError: "exited", TimeoutError: "hung"}.get(type(error), "answered nonsense")
        raise BackendUnavailableError(
            f"The container's first process {what} while starting. {stream.last_words()}".strip(),
            "If limits.memory is very small, raise it. On a remote engine, name an image that has Python "
            "3.8 or later, with ctypes, in Container(agent_image=...).",
        ) from None
    raise _explain(report["fault"], printable(str(report.get("message"))))


def _explain(fault: object, message: str) -> SandboxError:
    if fault == "mount":
        return unreachable_mount(message)
    if fault == "ids":
        return UnsupportedError(
            f"allow_root: the engine has too few subordinate ids for more users ({message})."
        )
    if fault == "other ids":
        return UnsupportedError(
            "as_built: the engine does not use your subordinate ids as isolate does. Keep one range in "
            "/etc/subuid and /etc/subgid, and restart the engine (for Podman, `podman system migrate`)."
        )
    if fault == "source":
        return BackendUnavailableError(
            f"The engine does not show {message} as it is here.", remote.USE_REMOTE
        )
    return BackendUnavailableError(
        f"The agent could not confine itself in the container: {message}.",
        "It takes Linux 5.14 or later, and an engine that applies seccomp profiles and lets a container make "
        "a user namespace. On Ubuntu 24.04, AppArmor allows that to a rootless engine only.",
    )
