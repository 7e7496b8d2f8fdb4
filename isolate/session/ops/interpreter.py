"""`interpreter`: a further interpreter, with state of its own."""

from __future__ import annotations

import contextlib
import posixpath
import secrets
from collections.abc import Mapping
from typing import Any, Literal

from ...errors import SandboxClosedError, UnsupportedError, printable
from ...policy import values
from ...policy.mount import StrPath
from ...result import ExecutionError, Result
from ...shared.messages import CellRequest, ResetRequest
from ..calls.results import Input, OutputCallback, Streams
from ..calls.timeline import RichOutputCallback
from ..drivers.steps import Op
from ..session import Session
from . import arguments
from .arguments import FROM_POLICY, Timeout
from .execute import cell_request, finish, streams_of
from .get import value_of

Language = Literal["python", "bash", "javascript", "r"]

_NOT_FOUND = 127
_CLOSED = "The interpreter is closed. Start another with interpreter()."
_LONGEST_COMPLAINT = 200
# Times the backend's reply timeout, to start or end one. A start may import what is preloaded.
_ALLOWANCE = 12


def interpreter(
    session: Session,
    language: Language = "python",
    *,
    user: str | int | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
) -> Op[Cells]:
    """Start a further interpreter, with state of its own, which runs side by side with the others.

    A bash one keeps its directory, variables and functions. `user`, `cwd` and `env` are those of `exec`.
    """
    from ...interpreters import languages

    values.choice("language", language, tuple(languages.PACKAGES))
    command = arguments.command(session.policy, [language], cwd, env, user)
    running = yield from session.running()
    cells = Cells(session, language, command["user"], command["cwd"])
    request = cells.request(None)
    request["launch"] = languages.launch(language, command["env"])
    try:
        timeout = running.guest.reply_timeout * _ALLOWANCE
        result = yield from finish(session, request, streams_of(session, None, None, None), timeout, None)
        if result.exit_code == _NOT_FOUND:
            complaint = printable(result.stderr.removeprefix("isolate: ").strip()[:_LONGEST_COMPLAINT])
            package = languages.PACKAGES[language]
            place = "in the image" if session.plan.image else "on the host"
            raise UnsupportedError(
                f"interpreter({language!r}): {complaint}. Install the package {package} {place}."
            )
        result.check()
    except GeneratorExit:
        raise
    except BaseException:
        yield from cells.close()
        raise
    return cells


class Cells:
    """The operations of one further interpreter. The guest agent queues its cells."""

    def __init__(self, session: Session, language: str, user: str | None, cwd: str | None) -> None:
        self.session, self.language = session, language
        self.closed = False
        self._id = secrets.token_hex(8)
        self._user, self._cwd = user, cwd

    def request(self, code: str | None, variables: Mapping[str, object] | None = None) -> CellRequest:
        request = cell_request(self.session, "", variables)
        request["code"], request["interpreter"] = code, self._id
        request["user"], request["cwd"] = self._user, self._cwd
        if self._cwd:
            request["workdir"] = posixpath.normpath(posixpath.join(request["workdir"], self._cwd))
        return request

    def run(
        self,
        code: str,
        *,
        input: Input | None = None,
        variables: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Timeout = FROM_POLICY,
        cpu_time: float | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
        on_output: RichOutputCallback | None = None,
    ) -> Op[Result]:
        """Run a cell, after any that are waiting. The arguments are those of `Sandbox.run`.

        `env` is set for this cell alone. Outside Python, `variables` are plain data, and `input` is read to
        its end before the cell starts.
        """
        arguments.source_text("code", code)
        streams = streams_of(self.session, input, on_stdout, on_stderr, on_output=on_output)
        environment = {} if env is None else values.environment("env", env)
        if self.language == "python":
            request = self.request(code, variables)
        else:
            request = self.request(code)
            request["bindings"] = self._bindings(code, variables, environment)
        if environment:
            request["env"] = environment
        return (yield from self._finish(request, streams, timeout, cpu_time))

    def get(self, expression: str, *, timeout: Timeout = FROM_POLICY) -> Op[Any]:
        """The value of an expression as data, as from `Sandbox.get`. Python only."""
        return (yield from value_of(self.session, self.request_to_get(expression), timeout))

    def request_to_get(self, expression: str) -> CellRequest:
        if self.language != "python":
            raise ValueError(f"get() is for Python only. In {self.language}, use the `value` of run().")
        if self.closed:
            raise SandboxClosedError(_CLOSED)
        return self.request(expression)

    def _bindings(self, code: str, variables: Mapping[str, object] | None, env: dict[str, str]) -> list[str]:
        from ...interpreters import languages, literals

        driver = languages.DRIVERS[self.language]
        if "\0" in code:
            raise ValueError(f"code in {self.language} cannot hold a NUL. Send such data as `input`")
        data = {} if variables is None else literals.checked(variables)
        bindings = [driver.variables(data) if data else "", driver.env(env) if env else ""]
        for text in (code, *bindings):
            text.encode(errors="surrogateescape")  # raises here, and not inside at the cost of the state
        return bindings

    def reset(self) -> Op[None]:
        """Start over, with the first directory and environment. Files and background processes stay."""
        request: ResetRequest = {"op": "reset", "interpreter": self._id}
        result = yield from self._finish(request, streams_of(self.session, None, None, None))
        if result.reason == "timeout":
            raise ExecutionError(result)

    def close(self) -> Op[None]:
        """End it, and stop its cells. Files and background processes stay. A second call does nothing."""
        was_closed, self.closed = self.closed, True
        if was_closed or not self.session.alive:
            return
        request: ResetRequest = {"op": "reset", "interpreter": self._id, "close": True}
        with contextlib.suppress(SandboxClosedError):  # it has ended with its sandbox
            timeout = (yield from self.session.running()).guest.reply_timeout * _ALLOWANCE
            yield from finish(
                self.session, request, streams_of(self.session, None, None, None), timeout, None
            )

    def _finish(
        self,
        request: CellRequest | ResetRequest,
        streams: Streams,
        timeout: Timeout = FROM_POLICY,
        cpu_time: float | None = None,
    ) -> Op[Result]:
        if not self.closed:
            result = yield from finish(self.session, request, streams, timeout, cpu_time)
            if result.ok or not self.closed:
                return result
        raise SandboxClosedError(_CLOSED)
