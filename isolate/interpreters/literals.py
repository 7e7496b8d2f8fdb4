"""A call's `variables` and `env`, spelled in another language. Text never becomes code."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ..shared import frames, plain

_BASH_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LARGEST_EXACT_DOUBLE = 2**53
_LARGEST_R_INTEGER = 2**31 - 1


def checked(variables: Mapping[str, object]) -> dict[str, object]:
    """A copy that is made of the built-in types alone."""
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must map names to values, not be a {type(variables).__name__}")
    copy = {}
    for name, value in variables.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"variables: {name!r} is not a name")
        try:
            copy[name] = plain.decode(plain.encode(value, frames.MAX_REQUEST // 8))
        except plain.NotPlain as problem:
            raise TypeError(
                f"variables: cannot send {name!r}, as {problem}. Outside Python, use plain data or a file."
            ) from None
    return copy


def bash_variables(variables: Mapping[str, object]) -> str:
    """Commands. In a variable that is an array already, `declare` would expand text that is in brackets."""
    commands = []
    for name, value in variables.items():
        _check_bash_name("variables", name)
        if isinstance(value, list | tuple):
            word = f"({' '.join(_bash_word(name, item) for item in value)})"
        else:
            word = _bash_word(name, value)
        commands.append(f"builtin compgen -A arrayvar -X '!{name}' >/dev/null && builtin unset -v {name}")
        commands.append(f"declare -g {name}={word}")
    return "; ".join(commands)


def bash_env(env: Mapping[str, str]) -> str:
    """Assignments to put before a command, on one line."""
    for name in env:
        _check_bash_name("env", name)
    return " ".join(f"{name}={_bash_word(name, text)}" for name, text in env.items())


def _check_bash_name(argument: str, name: str) -> None:
    if not _BASH_NAME.fullmatch(name):
        raise ValueError(f"{argument}: {name!r} is not a name in bash")


def _bash_word(name: str, value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if type(value) not in (str, int, float):
        raise TypeError(
            f"variables: {name!r} holds a {type(value).__name__}. Bash takes text, numbers and lists."
        )
    if "\0" in str(value):
        raise ValueError(f"variables: {name!r} holds a NUL, which bash cannot. Send it as `input`.")
    return shlex.quote(str(value)).replace("\n", "'$'\\n''")


def javascript_variables(variables: Mapping[str, object]) -> str:
    for name in variables:
        if not name.replace("$", "_").isidentifier():
            raise ValueError(f"variables: {name!r} is not a name in JavaScript")
    return javascript(variables)


def javascript(value: Any) -> str:
    if isinstance(value, Mapping):
        # In brackets, even "__proto__" is an ordinary key.
        return "{" + ",".join(f"[{json.dumps(key)}]:{javascript(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(javascript, value))}]"
    if isinstance(value, bytes):
        return f"Buffer.from('{value.hex()}','hex')"
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_DOUBLE:
        return f"{value:#x}n"
    return json.dumps(value)


def r(value: Any) -> str:
    """A list of scalars of one kind is a vector, with NA for None."""
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and abs(value) <= _LARGEST_R_INTEGER:
        return f"{value}L"
    if isinstance(value, int) and abs(value) > _LARGEST_EXACT_DOUBLE:
        raise ValueError(
            "variables: R cannot hold an integer beyond 2**53 exactly. Send it as text or a float."
        )
    if isinstance(value, int | float):
        return (
            float(value).hex() if math.isfinite(value) else str(value).replace("i", "I").replace("nan", "NaN")
        )
    if isinstance(value, str):
        return _r_text(value)
    if isinstance(value, bytes):
        return f"as.raw(c({','.join(map(str, value))}))"
    if isinstance(value, Mapping):
        return _r_list(value)
    kinds = {type(item) for item in value if item is not None}
    if kinds and (kinds <= {int, float} or kinds in ({str}, {bool})):
        return f"c({','.join('NA' if item is None else r(item) for item in value)})"
    return f"list({','.join(map(r, value))})"


def _r_list(items: Mapping[str, object]) -> str:
    names = ",".join(map(_r_text, items))
    return f"structure(list({','.join(map(r, items.values()))}),names=as.character(c({names})))"


def _r_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("variables: text in R cannot hold a NUL. Send it as bytes.")
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\r", "\\r") + '"'
