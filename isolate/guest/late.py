"""Packages of ours that are not in the bundle. A call that needs one brings it, from `bundle.pack_late`."""

from __future__ import annotations

import _thread
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ROOT = __name__.partition(".")[0]
_loading = _thread.RLock()


def load(name: str, fetch: Callable[[], bytes]) -> Any:
    """The module of that name, such as "data.inside". `fetch` gives its package, if that is not here yet."""
    name = f"{_ROOT}.{name}"
    package = None if name in sys.modules else fetch()
    with _loading:
        if package is None or name in sys.modules:
            return sys.modules[name]
        finder, path = _Finder(*marshal.loads(package)), sys.path
        sys.meta_path.insert(0, finder)
        sys.path = [entry for entry in path if entry]  # a file in the workdir must not stand in for `uuid`
        try:
            __import__(name)
        finally:
            sys.path = path
            sys.meta_path.remove(finder)
    return sys.modules[name]


class _Finder:
    def __init__(self, version: int, modules: dict[str, tuple[bool, str, bytes]]) -> None:
        self._version, self._modules = version, modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = type(os.__spec__)
        return spec(name, self, is_package=self._modules[name][0]) if name in self._modules else None

    def create_module(self, spec: Any) -> None:
        pass

    def exec_module(self, module: Any) -> None:
        _, source, code = self._modules[module.__name__]
        is_same = self._version == sys.hexversion
        exec(marshal.loads(code) if is_same else compile(source, module.__name__, "exec"), vars(module))
