"""Changing a module once the code has imported it, so that we import nothing that the code does not."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any


def install(adaptations: Mapping[str, Callable[[Any], None]]) -> None:
    """Each function is called with the module of that name."""
    sys.meta_path.insert(0, _Finder(adaptations))
    for name, adapt in adaptations.items():
        if name in sys.modules:  # preloaded
            adapt(sys.modules[name])


class _Finder:
    def __init__(self, adaptations: Mapping[str, Callable[[Any], None]]) -> None:
        self._adaptations = adaptations

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._adaptations:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._adaptations[name])
        return spec


class _Loader:
    def __init__(self, loader: Any, adapt: Callable[[Any], None]) -> None:
        self._loader, self._adapt = loader, adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._adapt(module)
