"""`run_code` and its contexts, on the sandbox's further interpreters."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from ...handles.interpreter import AsyncInterpreter
from ...handles.sandbox import AsyncSandbox
from ...network.streams import race
from ...session.ops.interpreter import Cells
from ..core.entry import Entry
from ..core.refusal import Refusal
from . import helper
from .access import admitted, by_token
from .exchange import MOST_CONTENT, Exchange, encoded, reply
from .fields import unsupported
from .results import PREFACE, Lines, Results, error_line
from .sandboxes import Access, Context, live_of, notes_of, using

_LANGUAGES = {"python": "python", "javascript": "javascript", "js": "javascript", "bash": "bash", "r": "r"}
_MOST_CONTEXTS = 64
_LOST = "isolate: this context began again without its variables, since only the sandbox's files were kept.\n"


def _language(name: str) -> str:
    if (language := _LANGUAGES.get(name.strip().lower() or "python")) is None:
        raise unsupported(f"The language {name[:40]!r}", "Use python, javascript, bash or r.")
    return language


def _new_context(language: str, cwd: str) -> Context:
    return {"language": language, "cwd": cwd, "count": 0, "interpreter": None, "was_lost": False}


def _contexts(entry: Entry, *languages: str) -> dict[str, Context]:
    """A language's default context has its name for an id. None is started before it is used."""
    contexts = notes_of(entry)["contexts"]
    for language in ("python", "javascript", *languages):
        contexts.setdefault(language, _new_context(language, entry.workdir))
    return contexts


def _context(entry: Entry, id: str) -> Context:
    if not (context := _contexts(entry).get(id)):
        raise Refusal(404, f"The context {id[:100]!r} was not found. Create one.")
    return context


async def _add_extras(interpreter: AsyncInterpreter) -> None:
    if interpreter._core.language == "python":
        source = f"{helper.source('results')}\ninstall(display, {PREFACE!r})"
        (await interpreter.run(f"exec({source!r}, {{'__name__': 'e2b'}})")).check()


async def _interpreter(entry: Entry, sandbox: AsyncSandbox, id: str) -> AsyncInterpreter:
    live = live_of(entry)
    async with contextlib.nullcontext() if id in live.interpreters else live.starting_context:
        context = _context(entry, id)
        if found := live.interpreters.get(id):
            return found
        if context["interpreter"]:  # it has come through a pause or a fork with the memory
            cells = Cells(sandbox._core, context["language"], None, context["cwd"])
            cells._id = context["interpreter"]
            interpreter = AsyncInterpreter(sandbox._core, cells)
        else:
            language: Any = context["language"]
            interpreter = await sandbox.interpreter(language, cwd=context["cwd"])
            try:
                await _add_extras(interpreter)
            except BaseException:
                await interpreter.close()
                raise
            context["interpreter"] = interpreter._core._id
        live.interpreters[id] = interpreter
        return interpreter


async def execute(exchange: Exchange) -> None:
    async with admitted(exchange, by_token(exchange)) as access:
        request, entry = await exchange.fields(MOST_CONTENT), access.entry
        id, language = request.get("context_id", ""), request.get("language", "")
        if id and language:
            raise Refusal(400, "Give a context or a language, not both.")
        if not id:
            _contexts(entry, id := _language(language))
        work = _run(exchange, entry, id, request.get("code", ""), request.table("env_vars"))
        await exchange.while_connected(work, encoded({"type": "keepalive"}) + b"\n")
        await exchange.send(b"", is_last=True)


async def _run(exchange: Exchange, entry: Entry, id: str, code: str, env: dict[str, str]) -> None:
    async with using(entry) as sandbox:
        interpreter, context = await _interpreter(entry, sandbox, id), _context(entry, id)
        lines, results = Lines(exchange), Results(context["language"])
        context["count"] += 1
        await lines.send({"type": "number_of_executions", "execution_count": context["count"]})
        if context["was_lost"]:
            context["was_lost"] = False
            await lines.say("stderr", _LOST)

        async def run_cell() -> None:
            try:
                result = await interpreter.run(
                    code,
                    env=env,
                    on_stdout=lambda text: lines.say("stdout", text),
                    on_stderr=lambda text: lines.say("stderr", text),
                    on_output=lambda output: lines.send(results.line_for(output)),
                )
            except ValueError as error:
                await lines.send(
                    {"type": "error", "name": "ValueError", "value": str(error), "traceback": ""}
                )
                return
            await lines.send(error_line(result))
            if result.state_lost:
                await _add_extras(interpreter)

        await race(run_cell(), lines.keep_flushing())
        await lines.send({"type": "end_of_execution"})


@contextlib.asynccontextmanager
async def _managing(exchange: Exchange) -> AsyncIterator[tuple[Access, AsyncSandbox]]:
    """On these routes the SDKs send only the traffic token."""
    entry = by_token(exchange, or_traffic_token=True)
    async with admitted(exchange, entry) as access, using(entry) as sandbox:
        yield access, sandbox


def _described(id: str, context: Context) -> dict[str, str]:
    return {"id": id, "language": context["language"], "cwd": context["cwd"]}


async def list_contexts(exchange: Exchange) -> Response:
    async with _managing(exchange) as (access, _):
        return reply([_described(*pair) for pair in _contexts(access.entry).items()])


async def create_context(exchange: Exchange) -> Response:
    async with _managing(exchange) as (access, sandbox):
        request, contexts, id = await exchange.fields(), _contexts(access.entry), str(uuid.uuid4())
        if len(contexts) >= _MOST_CONTEXTS:
            raise Refusal(429, f"The sandbox has {_MOST_CONTEXTS} contexts. Remove one first.")
        cwd = access.path(request.get("cwd", "") or access.entry.workdir)
        context = contexts[id] = _new_context(_language(request.get("language", "")), cwd)
        try:
            await _interpreter(access.entry, sandbox, id)
        except BaseException:
            contexts.pop(id, None)
            raise
        return reply(_described(id, context))


async def restart_context(exchange: Exchange) -> Response:
    async with _managing(exchange) as (access, sandbox):
        interpreter = await _interpreter(access.entry, sandbox, exchange.path["id"])
        await interpreter.reset()
        await _add_extras(interpreter)
        _context(access.entry, exchange.path["id"]).update({"count": 0, "was_lost": False})
        return reply({})


async def remove_context(exchange: Exchange) -> Response:
    async with _managing(exchange) as (access, sandbox):
        entry, id = access.entry, exchange.path["id"]
        if _context(entry, id)["interpreter"]:
            await (await _interpreter(entry, sandbox, id)).close()
        live_of(entry).interpreters.pop(id, None)
        _contexts(entry).pop(id, None)
        return reply({})
