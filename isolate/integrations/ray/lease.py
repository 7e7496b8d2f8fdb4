"""A sandbox on another machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from ... import SandboxClosedError, UnsupportedError
from ...service.protocol import operations
from . import node

_METHODS = (*operations.BY_VALUE, *operations.WITH_OWN_ROUTES)
_FILE_METHODS = (*operations.FILES_BY_VALUE, *operations.FILE_CONTENTS)
_LOCAL_ONLY = operations.WITH_A_CLIENT


def _refuse(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} does not reach across machines. Use it in a function given to `map`, which runs on the "
        "sandbox's own node."
    )


class _Proxy:
    def __init__(self, holder: Any, prefix: str, methods: tuple[str, ...]) -> None:
        self._holder = holder
        self._prefix = prefix
        self._methods = methods

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._methods + _LOCAL_ONLY:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def method(*arguments: Any, **keywords: Any) -> Any:
            for used in (name, *(key for key, value in keywords.items() if value is not None)):
                if used in _LOCAL_ONLY or operations.is_callback(used):
                    raise _refuse(used)
            return answer(self._holder.call.remote(self._prefix + name, arguments, keywords))

        return method


class RemoteSandbox(_Proxy):
    """What `RayPool.sandbox` leases: `Sandbox`'s methods, but for those that need the same machine."""

    def __init__(self, holder: Any, id: str, backend: str, workdir: str) -> None:
        super().__init__(holder, "", _METHODS)
        self.id = id
        self.backend = backend
        self.workdir = workdir
        self.files = _Proxy(holder, "files.", _FILE_METHODS)

    @property
    def alive(self) -> bool:
        try:
            return bool(answer(self._holder.is_alive.remote()))
        except SandboxClosedError:
            return False

    def close(self) -> None:
        try:
            answer(self._holder.call.remote("close", (), {}))
        except SandboxClosedError:
            return


@contextmanager
def closed_if_lost() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise SandboxClosedError(f"The sandbox is gone, with its lease or its node: {error}") from None


def answer(reference: Any) -> Any:
    with closed_if_lost():
        outcome = ray.get(reference)
    return node.unwrap(outcome)
