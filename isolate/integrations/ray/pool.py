"""`RayPool`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar, Unpack

import attrs
import ray
from ray.exceptions import ActorUnschedulableError, RayError, RayTaskError, TaskUnschedulableError
from typing_extensions import override

from ... import Policy, PolicyError, PolicyFields, Sandbox, SandboxArguments, SandboxClosedError
from ...backends import Backend
from ...pool.pool import Mapper
from . import node, placement
from .lease import RemoteSandbox, closed_if_lost

T = TypeVar("T")
R = TypeVar("R")

# A job that is lost this often is more likely the cause than the victim.
_ATTEMPTS = 4
_CALLS_AT_ONCE = 32
_SECONDS_BETWEEN_CHECKS = 1.0

_holder: Any = ray.remote(node.Holder)


class RayPool(Mapper):
    """Sandboxes on the nodes of the Ray cluster that `ray.init` has joined.

    Each takes its policy's `limits.cpus` (or one CPU) and `limits.memory` from a node on which the backend
    starts. `map` runs the function on that node, and runs it again elsewhere if the node dies.

    Args:
        size: How many exist at once. The default is as many as fit on the cluster now.
        backend: This and the other arguments are those of `Sandbox`.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        backend: str | Backend | None = None,
        **arguments: Unpack[SandboxArguments],
    ) -> None:
        if not ray.is_initialized():
            raise PolicyError("RayPool needs a cluster. Call ray.init() first.")
        given: dict[str, Any] = dict(arguments)
        others = SandboxArguments.__annotations__.keys() - PolicyFields.__annotations__.keys()
        fields = {name: given.pop(name) for name in arguments if name not in others}
        policy = attrs.evolve(given.pop("policy", None) or Policy(), **fields)
        self._arguments = {**given, "backend": backend, "policy": policy}
        self._placement = placement.Placement(self._arguments, policy.limits)
        super().__init__(self._placement.capacity() if size is None else size)
        self._places = threading.Semaphore(self.size)
        self._holders: set[Any] = set()
        self._closed = False

    @contextmanager
    def sandbox(self, *, timeout: float | None = None) -> Iterator[RemoteSandbox]:
        """Lease a fresh sandbox. If its node dies, its calls raise `SandboxClosedError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._place(timeout), ExitStack() as cleanup:
            while True:
                nodes = self._placement.able_nodes()
                holder = _holder.options(
                    max_concurrency=_CALLS_AT_ONCE, **self._placement.options(nodes)
                ).remote(self._arguments)
                self._holders.add(holder)
                cleanup.callback(self._dismiss, holder)
                opening = holder.open.remote()
                with closed_if_lost():
                    if outcome := self._outcome(opening, nodes, deadline):
                        break
            sandbox = RemoteSandbox(holder, *node.unwrap(outcome))
            cleanup.callback(sandbox.close)
            yield sandbox

    def close(self) -> None:
        """Destroy every sandbox, the leased ones too, and drop the jobs. The cluster stays up."""
        self._closed = True
        self._drop_jobs()
        for holder in tuple(self._holders):
            self._dismiss(holder)
        self._workers.shutdown()

    def __enter__(self) -> Self:
        self._placement.able_nodes(wait_for_all=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @override
    def _do(self, function: Callable[[Sandbox, T], R], item: T) -> R:
        losses: list[RayError] = []
        with self._place(None):
            while len(losses) < _ATTEMPTS:
                nodes = self._placement.able_nodes()
                task = placement.job.options(**self._placement.options(nodes))
                reference = task.remote(self._arguments, function, item)
                try:
                    outcome = self._outcome(reference, nodes, None)
                except RayTaskError:  # the function or its result could not be pickled
                    raise
                except RayError as error:
                    losses.append(error)
                    continue
                except BaseException:
                    ray.cancel(reference, force=True)
                    raise
                if outcome:
                    result: R = node.unwrap(outcome)
                    return result
                ray.cancel(reference, force=True)
        raise SandboxClosedError(f"The job's worker or node died {_ATTEMPTS} times: {losses[-1]}")

    def _outcome(self, reference: Any, nodes: list[str], deadline: float | None) -> node.Outcome | None:
        """None if all the nodes that it could run on have gone. Ray then refuses it, or waits for ever."""
        while not ray.wait([reference], timeout=_SECONDS_BETWEEN_CHECKS)[0]:
            self._check_open()
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("no node had room for a sandbox in time")
            if set(nodes).isdisjoint(self._placement.able_nodes()):
                return None
        try:
            outcome: node.Outcome = ray.get(reference)
        except (TaskUnschedulableError, ActorUnschedulableError):
            if set(nodes).isdisjoint(self._placement.able_nodes(look_now=True)):
                return None
            raise
        return outcome

    @contextmanager
    def _place(self, timeout: float | None) -> Iterator[None]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._places.acquire(
            timeout=min(_SECONDS_BETWEEN_CHECKS, timeout or _SECONDS_BETWEEN_CHECKS)
        ):
            self._check_open()
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"none of the pool's {self.size} sandboxes came free in {timeout} s")
        try:
            self._check_open()
            yield
        finally:
            self._places.release()

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxClosedError("The pool is closed.")

    def _dismiss(self, holder: Any) -> None:
        self._holders.discard(holder)
        ray.kill(holder)
