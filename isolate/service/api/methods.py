"""The operations that are a sandbox's own methods, with callbacks, stdin and tools relayed to the client."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import operator
import secrets
import socket
from typing import Any, cast

import attrs

from ...describe.description import Description
from ...errors import SandboxClosedError
from ...handles.interpreter import AsyncInterpreter
from ...handles.sandbox import AsyncSandbox
from ...policy import Network, values
from ...result import Result
from ...session import ops
from ...session.drivers.in_loop import run_async
from ...session.ops.arguments import FROM_POLICY, Timeout
from ...shared import frames
from ...verify.verification import Verification
from ..core import narrowing
from ..core.refusal import Refusal, Widening
from ..protocol.operations import METHODS, Method
from .calls import OPERATIONS, Call, describe, operation
from .tools import relayed_tools

# Each takes memory or disk of the service's own.
_MOST_INTERPRETERS, _MOST_MARKS, _MOST_CHANGES = 256, 64, 32
_LONGEST_PATTERNS = 16_000
_CHECKS_OF_SECRETS = ("environment", "secrets")


async def _carry_out(
    name: str,
    method: Method,
    call: Call,
    *,
    input_follows: bool = False,
    tools: bytes | None = None,
    attached: dict[str, int] | None = None,
    interpreter: str = "",
    **arguments: Any,
) -> object:
    if not call.caller.trusted:
        _check_room(call, arguments)
        if "timeout" in arguments:
            _check_timeout(call, arguments["timeout"], method.parameters["timeout"].default)
        if name == "install" and not call.entry.policy.allow_install:
            raise Widening(
                "install: the server fetches the packages, and its policy does not allow that. Pick a policy "
                "with allow_install, or run pip inside, if its network reaches an index."
            )
    if attached:
        arguments["variables"] = await _attached_variables(call, attached)
    for keyword in method.callbacks:
        wanted = arguments.get(keyword)
        arguments[keyword] = functools.partial(_tell, call, keyword) if wanted else None
    rest = values.items(method.rest, arguments.pop(method.rest, ())) if method.rest else ()
    turn = call.calls.verifying if name == "verify" else contextlib.nullcontext()
    async with turn, call.entry.use() as sandbox:
        with contextlib.ExitStack() as cleanup:
            if name.startswith("interpreter."):
                function = getattr(interpreter_of(call, interpreter), name.partition(".")[2])
            else:
                function = operator.attrgetter(name)(sandbox)
            cleanup.enter_context(relayed_tools(call, sandbox, tools))
            if input_follows:
                arguments["input"] = await _further_input(call, cleanup)
            result = await function(*rest, **arguments)
    is_cell = name == "run" and arguments.get("language", "python") == "python" and not arguments.get("fresh")
    if (is_cell or name == "reset") and call.entry.take_state_lost() and isinstance(result, Result):
        return attrs.evolve(result, state_lost=True)
    if isinstance(result, Description) and not call.caller.trusted:
        return _without_the_host(result)
    if isinstance(result, Verification) and not call.caller.trusted:
        return _without_guesses(result)
    return result


def _without_the_host(description: Description) -> Description:
    return attrs.evolve(
        description,
        image=None if (description.image or "").startswith(("/", ".")) else description.image,
        mounts=[mount | {"host_path": None} for mount in description.mounts],
        limits={name: limit | {"cgroup": None} for name, limit in description.limits.items()},
        network=description.network | {"hosts": {}},
    )


def _without_guesses(verification: Verification) -> Verification:
    """Two checks compare the guest's word with the server's secrets, and so would confirm a guess."""
    checks = {check: check.name.partition(",")[0] for check in verification.checks}
    withheld = [name for name in checks.values() if name in _CHECKS_OF_SECRETS]
    why = "its outcome depends on the server's own values. Run `isolate verify` there"
    return attrs.evolve(
        verification,
        checks=tuple(check for check, name in checks.items() if name not in withheld),
        skipped={**verification.skipped, **dict.fromkeys(withheld, why)},
    )


def _check_timeout(call: Call, asked: object, usual: object = FROM_POLICY) -> None:
    """The ceiling is the named policy's. What the client has made of that is only its own default."""
    named = narrowing.pick(call.caller, call.service.policies, call.entry.arguments)
    if (most := named.policy.limits.timeout) is None:
        return
    if isinstance(usual, int | float):  # as `install` has, whatever the policy
        most = max(most, usual)
    if (values.or_none(values.seconds, "timeout", asked) or math.inf) > most:
        raise Widening(
            f"timeout: the server's policy allows {most:g} s at most. Use spawn() for longer work, or have "
            "limits.timeout raised in the server's configuration."
        )


def _check_room(call: Call, arguments: dict[str, Any]) -> None:
    """A call's output is kept in the service's memory, and so is a network's list."""
    if isinstance(network := arguments.get("network"), Network):
        narrowing.check_length(network)
    asked, most = arguments.get("max_output"), call.entry.policy.limits.output
    if asked is not None and values.size("max_output", asked) > most:
        raise Widening(f"max_output: the policy's limits.output is {most} bytes. Use on_stdout, or a file.")


async def _attached_variables(call: Call, sizes: dict[str, int]) -> dict[str, object]:
    """The content is each one's data in turn. Only the guest decodes it."""
    from ...data import Encoded

    content, variables = memoryview(await call.exchange.read_all(call.most_data)), dict[str, object]()
    if not all(type(size) is int and size >= 0 for size in sizes.values()) or sum(sizes.values()) != len(
        content
    ):
        raise ValueError("attached: give each variable's size in the content, which they must fill.")
    for name, size in sizes.items():
        variables[name], content = Encoded(content[:size]), content[size:]
    return variables


async def _tell(call: Call, keyword: str, value: object) -> None:
    await call.exchange.tell({keyword: value})


async def _further_input(call: Call, cleanup: contextlib.ExitStack) -> object:
    """A file that has what the client sends with `call.input`. The sandbox reads it as it would a pipe."""
    ours, theirs = map(cleanup.enter_context, socket.socketpair())
    file = cleanup.enter_context(theirs.makefile("rb", buffering=0))
    _, writer = await asyncio.open_connection(sock=ours.dup())
    cleanup.callback(writer.transport.abort)
    ours.close()

    async def take(data: bytes) -> bool:
        with contextlib.suppress(OSError, RuntimeError):  # the call is over, or its input has ended
            if data:
                writer.write(data)
                await writer.drain()
                return not writer.is_closing()
            writer.write_eof()
        return False

    call.take_input = take
    await call.exchange.tell({"ready": True})
    return file


def _register(name: str, method: Method) -> None:
    described = describe(name, functools.partial(_carry_out, name, method), method.function)
    applies = {
        "input_follows": "input" in method.parameters,
        "tools": "variables" in method.parameters,
        "attached": "variables" in method.parameters,
        "interpreter": name.startswith("interpreter."),
    }
    parameters = {key: each for key, each in described.parameters.items() if applies.get(key, True)}
    OPERATIONS[name] = described._replace(
        parameters=parameters, summary=inspect.getdoc(method.function) or name
    )


for _name, _method in METHODS.items():
    _register(_name, _method)


@operation("get", flows="out")
async def get(
    call: Call,
    expression: str,
    timeout: object = FROM_POLICY,
    interpreter: str | None = None,
    tools: bytes | None = None,
) -> None:
    """The value of a Python expression, as isolate/data encodes it. The guest's bytes are unchecked."""
    if timeout is not FROM_POLICY and not call.caller.trusted:
        _check_timeout(call, timeout)
    seconds = cast(Timeout, timeout)
    async with call.entry.use() as sandbox:
        with relayed_tools(call, sandbox, tools):
            if interpreter is None:
                encoded = await run_async(ops.get.get_encoded(sandbox._core, expression, timeout=seconds))
            else:
                request = interpreter_of(call, interpreter)._core.request_to_get(expression)
                encoded = await run_async(ops.get.fetch(sandbox._core, request, seconds))
    for piece in encoded.chunks(frames.MAX_DATA):
        await call.exchange.send_content(bytes(piece))


def _table(call: Call, kind: str) -> dict[str, Any]:
    table: dict[str, Any] = call.entry.live.setdefault(f"api.{kind}", {})
    return table


def _keep(call: Call, kind: str, thing: object, most: int) -> str:
    """The oldest makes way."""
    table = _table(call, kind)
    table[id := secrets.token_hex(8)] = thing
    if len(table) > most:
        del table[next(iter(table))]
    return id


def interpreter_of(call: Call, id: str) -> AsyncInterpreter:
    found: AsyncInterpreter | None = _table(call, "interpreters").get(id)
    if found is None:
        raise SandboxClosedError(
            "The interpreter is closed, as a pause closes it. Start another with interpreter()."
        )
    return found


@operation("interpreter", like=AsyncSandbox.interpreter)
async def start_interpreter(call: Call, **arguments: Any) -> str:
    """Start a further interpreter. The result is its id."""
    async with call.entry.use() as sandbox:
        if len(_table(call, "interpreters")) >= _MOST_INTERPRETERS:
            raise Refusal(429, f"The sandbox has {_MOST_INTERPRETERS} interpreters. Close one first.")
        return _keep(call, "interpreters", await sandbox.interpreter(**arguments), 2 * _MOST_INTERPRETERS)


@operation("interpreter.close")
async def close_interpreter(call: Call, interpreter: str) -> None:
    """End an interpreter, and stop its cells."""
    if found := _table(call, "interpreters").pop(interpreter, None):
        await found.close()


def _kept(call: Call, kind: str, id: str, most: int, method: str) -> Any:
    if id not in (table := _table(call, kind)):
        raise ValueError(
            f"The service keeps a sandbox's last {most} {kind} until it is paused, and has not this one. "
            f"Call {method}() again."
        )
    table[id] = table.pop(id)  # one that is in use stays
    return table[id]


@operation("mark")
async def mark(call: Call) -> str:
    """The id of this point in time, for `changes`."""
    entry = call.entry
    # Sparse files and mounts can make its copy larger than was reserved, so the next waits for the count.
    async with entry.live.setdefault("api.marking", asyncio.Lock()), entry.use() as sandbox:
        with call.service.reserving(entry.owner, entry.stored.disk):
            taken = await sandbox.mark()
        stores = {kept.store for kept in taken._kept.values() if not isinstance(kept, int)}
        call.service.kept_files.update({store: (entry.owner, store.size) for store in stores})
        return _keep(call, "marks", taken, _MOST_MARKS)


@operation("changes")
async def changes(call: Call, since: str | None = None, ignore: list[str] | None = None) -> dict[str, Any]:
    """What was `added`, `changed` and `deleted` since a mark or the start, and an `id` for its diff."""
    if not call.caller.trusted and sum(len(text) + 1 for text in ignore or ()) > _LONGEST_PATTERNS:
        raise Refusal(413, f"ignore: keep the patterns to {_LONGEST_PATTERNS} characters in all.")
    async with call.entry.use() as sandbox:
        start = None if since is None else _kept(call, "marks", since, _MOST_MARKS, "mark")
        found = await sandbox.changes(start, ignore=ignore or ())
        return {**attrs.asdict(found), "id": _keep(call, "changes", found, _MOST_CHANGES)}


@operation("changes.diff")
async def diff(call: Call, changes: str, directory: str | None = None) -> str:
    """A patch that `git apply` takes."""
    async with call.entry.use():
        return str(await _kept(call, "changes", changes, _MOST_CHANGES, "changes").diff(directory))
