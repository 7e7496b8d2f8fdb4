"""Host tools that run in the client. They belong to a call, since each client of a sandbox has its own.

Questions and answers pass through as bytes. The client checks them, as a local caller would.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator

from ...handles.sandbox import AsyncSandbox
from ...session.calls import call as guest
from ...session.calls.tools import Toolbox, ToolCalls
from ...shared import Violation, frames
from ...shared.constants import MAX_IN_FLIGHT
from ...shared.messages import CodeRequest
from ..core.refusal import Refusal
from .calls import Call

_offered: contextvars.ContextVar[Toolbox | None] = contextvars.ContextVar("offered", default=None)


class _WhicheverIsOffered(Toolbox):
    def offer(self, request: CodeRequest) -> bool:
        return bool((toolbox := _offered.get()) and toolbox.offer(request))

    def calls(self, call: guest.Call) -> ToolCalls:
        toolbox = _offered.get()
        assert toolbox
        return toolbox.calls(call)


class _ClientsTools(Toolbox):
    client: Call

    def calls(self, call: guest.Call) -> ToolCalls:
        return _Relay(self, call)


class _Relay(ToolCalls):
    def __init__(self, toolbox: _ClientsTools, call: guest.Call) -> None:
        super().__init__(toolbox, call)
        self._client, self._unanswered = toolbox.client, set[int]()
        self._client.take_answer = self._take_answer

    def _serve(self, ticket: int, question: bytes) -> object:
        if len(self._unanswered) >= MAX_IN_FLIGHT or ticket in self._unanswered:
            raise Violation("too many tool calls at once")
        self._unanswered.add(ticket)
        return self._client.exchange.tell(
            {"tool": {"ticket": ticket, "question": question, "room": self._toolbox.max_data}}
        )

    def _take_answer(self, ticket: int, answer: bytes) -> None:
        if len(answer) > self._toolbox.max_data + frames.MAX_DATA:
            raise Refusal(
                413, f"A tool's answer may have {self._toolbox.max_data} bytes. Write it to a file."
            )
        if ticket in self._unanswered and self._is_open():
            self._unanswered.remove(ticket)
            self._send(ticket, answer)


@contextlib.contextmanager
def relayed_tools(call: Call, sandbox: AsyncSandbox, descriptions: bytes | None) -> Iterator[None]:
    """`descriptions` are the client's own, and only the code's interpreter reads them."""
    if descriptions is None:
        yield
        return
    session, loop = sandbox._core, asyncio.get_running_loop
    if not isinstance(session.toolbox, _WhicheverIsOffered):
        session.toolbox = _WhicheverIsOffered({}, 0, loop)
    most = min(session.plan.request_size, call.most_data - frames.MAX_DATA)
    toolbox = _ClientsTools({}, sandbox.policy.limits.output, loop, most)
    toolbox.client, toolbox.descriptions = call, descriptions
    token = _offered.set(toolbox)
    try:
        yield
    finally:
        _offered.reset(token)
