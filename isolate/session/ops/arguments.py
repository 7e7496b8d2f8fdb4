"""Checking a call's arguments, before anything is sent."""

from __future__ import annotations

import enum
import keyword
import os
from collections.abc import Mapping, Sequence
from typing import Final

from ...backends.support import bundle
from ...errors import PolicyError
from ...plan import Plan
from ...plan.skeleton import SANDBOX_ID
from ...policy import Policy, values
from ...policy.mount import StrPath
from ...shared import frames, plain
from ...shared.messages import CommandRequest, PythonOptions

_MOST_ITEMS = 10_000_000


class FromPolicy(enum.Enum):
    """The default of `timeout`, where None already means no limit."""

    TIMEOUT = enum.auto()

    def __repr__(self) -> str:
        return "limits.timeout"


FROM_POLICY: Final = FromPolicy.TIMEOUT
Timeout = float | FromPolicy | None


def timeout_of(policy: Policy, timeout: Timeout) -> float | None:
    return (
        policy.limits.timeout
        if timeout is FROM_POLICY
        else values.or_none(values.seconds, "timeout", timeout)
    )


def guest_user(policy: Policy, user: str | int | None) -> str | None:
    if user is None or (str(user) in ("sandbox", str(SANDBOX_ID)) and not policy.as_built):
        return None
    if not policy.allow_root:
        raise PolicyError(f"user: running as {user!r} needs allow_root=True in the policy.")
    return str(user)


def command(
    policy: Policy,
    argv: Sequence[StrPath],
    cwd: StrPath | None,
    env: Mapping[str, str] | None,
    user: str | int | None,
) -> CommandRequest:
    if isinstance(argv, str | bytes):
        raise TypeError("argv must be a list, such as ['ls', '-l']. For a command line, use shell().")
    words = [os.fsdecode(word) for word in argv]
    if not words or any("\0" in word for word in words):
        raise ValueError("argv must name a program, and hold no NUL")
    return {
        "op": "command",
        "programs": words[:1],
        "arguments": words[1:],
        "cwd": None if cwd is None else values.path("cwd", cwd),
        "env": None if env is None else values.environment("env", env),
        "user": guest_user(policy, user),
    }


def source_text(name: str, code: object) -> str:
    if not isinstance(code, str):
        raise TypeError(f"{name} must be text, not {type(code).__name__}")
    return code


def encoded_variables(variables: Mapping[str, object], plan: Plan) -> PythonOptions:
    """Plain data travels in the request. The rest needs the codec, and is streamed."""
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must map names to values, not be a {type(variables).__name__}")
    encoded, richer, room = {}, {}, frames.MAX_REQUEST
    for name, value in variables.items():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"variables: {name!r} is not a Python name")
        try:
            encoded[name] = plain.encode(value, room, _MOST_ITEMS)
            room -= len(encoded[name])
        except plain.TooLarge as problem:
            raise ValueError(
                f"variables: cannot send {name!r}, as {problem}. Send large data as `input` or with `files`."
            ) from None
        except plain.NotPlain:
            richer[name] = value
    options = _streamed(richer, plain.limit_for(plan.policy.limits.output)) if richer else {}
    options["variables"] = encoded
    return options


def _streamed(variables: Mapping[str, object], limit: int) -> PythonOptions:
    sizes, attached = encoded_data(variables, limit)
    return {"data": {"codec": bundle.pack_late("data"), "limit": limit, "sizes": sizes}, "attached": attached}


def encoded_data(variables: Mapping[str, object], limit: int) -> tuple[dict[str, int], list[memoryview]]:
    """Each one's size, and all their bytes."""
    from ... import data

    sizes, attached = {}, list[memoryview]()
    for name, value in variables.items():
        try:
            encoded = data.encode(value, limit, name, keeps_scalars=False)
        except data.TooLarge as problem:
            raise ValueError(
                f"variables: cannot send {name!r}, as {problem}. Raise limits.output, of which data may take "
                "32 times, or write a file."
            ) from None
        except data.NotData as problem:
            raise TypeError(f"variables: cannot send {name!r}, as {problem}.") from None
        sizes[name] = len(encoded)
        attached += encoded.chunks(frames.MAX_DATA)
    return sizes, attached


def terminal_size(rows: int, columns: int) -> tuple[int, int]:
    if not all(isinstance(side, int) and 0 < side < 2**16 for side in (rows, columns)):
        raise ValueError(f"a terminal cannot have {rows!r} rows and {columns!r} columns")
    return rows, columns
