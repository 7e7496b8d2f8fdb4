"""What the code may know of a host tool: its signature and docstring, as plain data."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from ...shared.messages import ToolDescription


def describe(function: Callable[..., object]) -> ToolDescription:
    """A default that may be a secret becomes `...`. The tool still gets the real one."""
    inner: Any = function
    bound: set[str] = set()
    while isinstance(inner, functools.partial):
        inner, bound = inner.func, bound | inner.keywords.keys()
    described: ToolDescription = {"doc": inspect.getdoc(inner), "parameters": None, "annotations": {}}
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError, NameError):  # some built-in functions have none
        return described
    parameters = []
    for each in signature.parameters.values():
        is_shown = each.default is each.empty or (each.name not in bound and _is_public(each.default, inner))
        parameters.append(each.replace(annotation=each.empty, default=each.default if is_shown else ...))
    hints = {each.name: each.annotation for each in signature.parameters.values()}
    described["parameters"] = str(inspect.Signature(parameters))
    described["annotations"] = {
        name: hint if isinstance(hint, str) else inspect.formatannotation(hint)
        for name, hint in {**hints, "return": signature.return_annotation}.items()
        if hint is not signature.empty
    }
    return described


def _is_public(default: Any, function: Callable[..., object]) -> bool:
    """Text counts only if the function's source spells it out, and so not if it came from the environment."""
    if type(default) is str and default:
        try:
            source = inspect.getsource(function)
        except (OSError, TypeError, SyntaxError):
            return False
        return repr(default) in source or f'"{repr(default)[1:-1]}"' in source
    if type(default) in (str, bytes, tuple, list, dict):
        return not default
    return type(default) in (type(None), bool, int) or (type(default) is float and math.isfinite(default))
