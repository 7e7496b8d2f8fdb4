"""What runs on a node, outside the wall."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ... import Sandbox

# Whether it worked, and the value or the exception. Left to Ray, an exception would change its type.
Outcome = tuple[bool, Any]


def attempt(function: Callable[[], object]) -> Outcome:
    try:
        return True, function()
    except Exception as error:
        return False, error


def unwrap(outcome: Outcome) -> Any:
    worked, value = outcome
    if not worked:
        raise value
    return value


def do_job(arguments: dict[str, Any], function: Callable[[Sandbox, Any], object], item: object) -> Outcome:
    def job() -> object:
        with Sandbox(**arguments) as sandbox:
            return function(sandbox, item)

    return attempt(job)


class Holder:
    """An actor that holds one leased sandbox. The sandbox dies with the actor's process."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def open(self) -> Outcome:
        def start() -> tuple[str, str, str]:
            self._sandbox = Sandbox(**self._arguments).__enter__()
            return self._sandbox.id, self._sandbox.backend, self._sandbox.workdir

        return attempt(start)

    def is_alive(self) -> Outcome:
        return True, self._sandbox.alive

    def call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Outcome:
        return attempt(lambda: operator.attrgetter(name)(self._sandbox)(*arguments, **keywords))
