"""`build` and `build_async`: two faces of one operation. What does the work is imported at the first call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ParamSpec

from ..backends import Backend
from ..policy import Limits, Network
from ..policy.mount import StrPath
from ..session.drivers.in_loop import run_async
from ..session.drivers.in_thread import run_blocking
from ..session.drivers.steps import Op

P = ParamSpec("P")


def _to_terminal(line: str) -> None:
    from ..images import progress

    progress.say(line)


def _build(
    context: StrPath,
    *,
    dockerfile: StrPath | IO[str] | None = None,
    tag: str | Sequence[str] | None = None,
    args: Mapping[str, str] | None = None,
    target: str | None = None,
    backend: str | Backend | None = None,
    network: Network | None = None,
    limits: Limits | None = None,
    secrets: Mapping[str, str | bytes | Path] | None = None,
    contexts: Mapping[str, str | Path] | None = None,
    labels: Mapping[str, str] | None = None,
    cache: bool = True,
    on_progress: Callable[[str], object] | None = _to_terminal,
) -> Op[str]:
    """Build a Dockerfile, each RUN in a sandbox, and return the image's id, for `image=`.

    Args:
        context: The directory that COPY reads.
        dockerfile: Its path, relative to the context, or an open text file. By default `Dockerfile`.
        tag: One or more names for the image.
        args: The values of its ARGs.
        target: The stage to build, instead of the last.
        backend: Where each RUN runs, as for `Sandbox`.
        network: What RUN and ADD may connect to. By default, nothing.
        limits: For each RUN. By default an hour, and half of the host's memory up to 8 GiB. The timeout
            holds for each COPY and ADD too.
        secrets: For `RUN --mount=type=secret`, by id: a value, or a `Path` to read it from.
        contexts: By name, what FROM and `--from` mean instead: an image, or the `Path` of a directory.
        labels: Labels to add to the image.
        cache: If false, every step is done again.
        on_progress: Takes each step's title and each line of its output. By default a terminal shows them.
    """
    given = dict(locals())
    from .stages import build_image

    return build_image(given)


def _faces(
    operation: Callable[P, Op[str]],
) -> tuple[Callable[P, str], Callable[P, Coroutine[Any, Any, str]]]:
    def build(*arguments: P.args, **keywords: P.kwargs) -> str:
        return run_blocking(operation(*arguments, **keywords))

    async def build_async(*arguments: P.args, **keywords: P.kwargs) -> str:
        """`build` for asyncio. Cancelling it ends the step that is running."""
        return await run_async(operation(*arguments, **keywords))

    build.__doc__ = operation.__doc__
    for face in build, build_async:
        face.__qualname__ = face.__name__
        vars(face)["__signature__"] = inspect.signature(operation).replace(return_annotation="str")
    operation.__qualname__ = "build"  # as a TypeError about its arguments names it
    return build, build_async


build, build_async = _faces(_build)
