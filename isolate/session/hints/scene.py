"""What is known of a failed call: its request, the plan, and whatever a look inside the sandbox shows."""

from __future__ import annotations

import functools
import pkgutil
import posixpath
import re
from collections.abc import Sequence
from typing import Any, cast

import attrs

from ...result import Result
from ...shared import plain
from ...shared.messages import CodeRequest, ScriptRequest
from ..calls.exchange import Capture
from ..calls.results import Streams, collect
from ..drivers.steps import Op
from ..running import RunningSandbox

_LONGEST_CODE, _LONGEST_ANSWER = 100_000, 256 * 1024


@attrs.frozen
class Place:
    """A path, as `inside.places` tells of it."""

    path: str
    real: str
    state: str
    owner: str


class Scene:
    def __init__(self, running: RunningSandbox, request: CodeRequest, result: Result) -> None:
        given = cast(dict[str, Any], request)
        self.running, self.result = running, result
        self.plan, self.policy = running.plan, running.plan.policy
        words = [*given.get("programs", ())[:1], *given.get("arguments", ())]
        self.code: str = (given.get("code") or " ".join(words))[:_LONGEST_CODE]
        self.user: str | None = given.get("user")
        self.cwd: str = posixpath.join(self.policy.workdir, given.get("cwd") or "")
        self.environment = {**self.plan.environment, **(given.get("env") or {})}
        self._places: dict[tuple[str, ...], list[Place]] = {}

    @property
    def is_root(self) -> bool:
        return self.user in ("root", "0") if self.user else self.plan.user[0] == 0

    @property
    def limits_itself(self) -> bool:
        """Whether a limit that the code ran into may be one that it set."""
        return re.search(r"\b(ulimit|setrlimit|prlimit|stack_size)\b", self.code) is not None

    def difference(self, name: str) -> str:
        return next((each.text for each in self.plan.differences if each.name == name), "")

    def places(self, paths: Sequence[str]) -> Op[list[Place]]:
        key = tuple(paths)
        if key and key not in self._places:
            told = yield from self.ask("places", *key)
            is_sound = len(told) == 3 * len(key) and all(real.startswith("/") for real in told[::3])
            rows = zip(key, told[::3], told[1::3], told[2::3], strict=True) if is_sound else ()
            self._places[key] = [Place(*row) for row in rows]
        return self._places.get(key, [])

    def ask(self, function: str, *arguments: str) -> Op[list[str]]:
        """Call a function of `inside`. The answer is empty if that fails."""
        request: ScriptRequest = {
            "op": "script",
            "code": f"{_source()}\nos.write(1, os.fsencode('\\0'.join({function}(*given))))",
            "variables": {"given": plain.encode(list(arguments))},
            "argv": ["<hint>"],
            "wants_value": False,
            "agents_python": True,
            "user": self.user,
            "cwd": "/",
        }
        streams = Streams(None, Capture(_LONGEST_ANSWER), Capture(1024))
        answer = yield from collect(self.running, request, streams, self.running.guest.reply_timeout)
        return answer.stdout.split("\0") if answer.ok and answer.stdout and not answer.truncated else []


@functools.cache
def _source() -> str:
    return (pkgutil.get_data(__name__, "inside.py") or b"").decode()
