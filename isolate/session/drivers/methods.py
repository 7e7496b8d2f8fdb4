"""A handle's sync and async methods, both made from one operation."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

from ...errors import suggest
from .in_loop import run_async
from .in_thread import run_blocking
from .steps import Op

T = TypeVar("T")
P = ParamSpec("P")
Method = TypeVar("Method", bound=Callable[..., object])
Core = TypeVar("Core")
Handle = TypeVar("Handle")
Core_co = TypeVar("Core_co", covariant=True)


class Facade(Protocol[Core_co]):
    @property
    def _core(self) -> Core_co: ...


def blocking(operation: Callable[Concatenate[Core, P], Op[T]]) -> Callable[Concatenate[Facade[Core], P], T]:
    """Make a method of a sync class from an operation of its `_core`, with the same arguments and docs."""

    def method(self: Facade[Core], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(_begin(method, operation, self._core, arguments, keywords))

    return _as_method(method, operation)


def awaitable(
    operation: Callable[Concatenate[Core, P], Op[T]],
) -> Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, T]]:
    """The same for an async class."""

    async def method(self: Facade[Core], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await run_async(_begin(method, operation, self._core, arguments, keywords))

    return _as_method(method, operation)


def with_handle(
    operation: Callable[Concatenate[Core, P], Op[T]],
    handle: Callable[..., Handle],
    make: Callable[[Core, T], Handle] | None = None,
) -> Callable[Concatenate[Core, P], Op[Handle]]:
    """The same operation, giving a sync or an async handle. By default that is made of the result alone."""

    def finish(core: Core, steps: Op[T]) -> Op[Handle]:
        result = yield from steps
        return make(core, result) if make else handle(result)

    @functools.wraps(operation)
    def wrapped(core: Core, /, *arguments: P.args, **keywords: P.kwargs) -> Op[Handle]:
        return finish(core, operation(core, *arguments, **keywords))

    wrapped.__annotations__ = {**operation.__annotations__, "return": handle.__name__}
    return wrapped


def _begin(
    method: Callable[..., object],
    operation: Callable[..., Op[T]],
    core: object,
    arguments: tuple[object, ...],
    keywords: dict[str, object],
) -> Op[T]:
    """A generator runs nothing until it is driven, so a `TypeError` here is about the arguments."""
    try:
        return operation(core, *arguments, **keywords)
    except TypeError as error:
        _, *known = inspect.signature(method).parameters
        unknown = [name for name in keywords if name not in known]
        problem = str(error).partition("() ")[2]
        if unknown and known:
            problem = f"got an unexpected keyword argument {unknown[0]!r}. {suggest(unknown[0], known)}"
        raise TypeError(f"{method.__qualname__}() {problem}") from None


def _as_method(method: Method, operation: Callable[..., object]) -> Method:
    """To `help()` it is an ordinary method of the class in which it is put, and returns no `Op`."""
    signature = inspect.signature(operation)
    first, *others = signature.parameters.values()
    returned = operation.__annotations__["return"].removeprefix("Op[").removesuffix("]")
    functools.update_wrapper(method, operation)
    annotations = {parameter.name: parameter.annotation for parameter in others}
    method.__annotations__ = {**annotations, "return": returned}
    parameters = [first.replace(name="self", annotation=first.empty), *others]
    vars(method)["__signature__"] = signature.replace(parameters=parameters, return_annotation=returned)
    return cast(Method, _Unnamed(method))


class _Unnamed:
    """Stands in a class's body until the class exists, and then gives way to the method."""

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __set_name__(self, owner: type, name: str) -> None:
        self._method.__module__, self._method.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
        setattr(owner, name, self._method)
