"""A code executor for Google's Agent Development Kit."""

from __future__ import annotations

import base64
import mimetypes
import posixpath
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, Unpack

from typing_extensions import override

from .. import Mark, Result, Sandbox, SandboxArguments, SandboxError
from ..backends import Backend
from ..errors import needs_extra

with needs_extra("google-adk"):
    from google.adk.agents.invocation_context import InvocationContext
    from google.adk.code_executors import BaseCodeExecutor
    from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult, File

__all__ = ["IsolateExecutor"]

# Of one block's artifacts.
_MOST_FILES, _MOST_BYTES = 20, 32 << 20
_NOT_ARTIFACTS = (".*", "__pycache__", "node_modules")


class IsolateExecutor(BaseCodeExecutor):  # type: ignore[misc]
    """Pass it as `Agent(code_executor=...)`. Each of ADK's sessions gets a sandbox of its own.

    The keywords are those of `Sandbox` and of `BaseCodeExecutor`. Past `max_sessions`, the sandbox that was
    used least recently is closed.
    """

    _create: Callable[[], Sandbox]
    _max_sessions: int
    _sandboxes: dict[tuple[str, str, str], Sandbox]
    _lock: threading.Lock

    def __init__(
        self,
        backend: str | Backend | None = None,
        *,
        max_sessions: int = 64,
        **arguments: Unpack[SandboxArguments],
    ) -> None:
        given: dict[str, Any] = dict(arguments)
        fields = {name: given.pop(name) for name in BaseCodeExecutor.model_fields if name in given}
        super().__init__(**{"stateful": True, **fields})
        if max_sessions < 1:
            raise ValueError("max_sessions must be 1 or more")
        self._create = lambda: Sandbox(backend, **given)
        self._create()  # A bad argument is named now. Nothing starts.
        self._max_sessions, self._sandboxes, self._lock = max_sessions, {}, threading.Lock()

    @override
    def execute_code(
        self, invocation_context: InvocationContext, code_execution_input: CodeExecutionInput
    ) -> CodeExecutionResult:
        with self._sandbox_for(invocation_context) as sandbox:
            for file in code_execution_input.input_files:
                if not sandbox.files.exists(file.name):
                    sandbox.files.write_bytes(file.name, _content(file))
            # Without that service, ADK fails on any file.
            mark = sandbox.mark() if invocation_context.artifact_service else None
            timeout = self.timeout_seconds or sandbox.policy.limits.timeout
            try:
                result = sandbox.run(code_execution_input.code, timeout=timeout)
                files, notes = _artifacts(sandbox, mark, result) if mark and result.ok else ([], [])
            except (SandboxError, OSError, ValueError) as error:
                return CodeExecutionResult(stderr=f"Error: {error}")
        # ADK takes any stderr for a failure, and then shows the model nothing else.
        text = "\n".join([str(result), *notes])
        if result.ok:
            return CodeExecutionResult(stdout=text, output_files=files, exit_code=0)
        return CodeExecutionResult(stderr=text or f"Exit code {result.exit_code}", exit_code=result.exit_code)

    def close(self) -> None:
        """Destroy every session's sandbox."""
        with self._lock:
            sandboxes, self._sandboxes = self._sandboxes, {}
        for sandbox in sandboxes.values():
            sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sandbox_for(self, context: InvocationContext) -> AbstractContextManager[Sandbox]:
        if not self.stateful:
            return self._create()
        key = context.app_name, context.user_id, context.session.id
        with self._lock:
            known = self._sandboxes.pop(key, None)
            sandbox = self._sandboxes[key] = known if known and known.alive else self._create()
            oldest = [self._sandboxes.pop(key) for key in list(self._sandboxes)[: -self._max_sessions]]
        for each in oldest:
            each.close()
        return nullcontext(sandbox)


def _content(file: File) -> bytes:
    return file.content if isinstance(file.content, bytes) else base64.b64decode(file.content)


def _artifacts(sandbox: Sandbox, mark: Mark, result: Result) -> tuple[list[File], list[str]]:
    """The figures that the block showed and the files that it wrote, with notes on what is left out."""
    images = [output["image/png"] for output in result.outputs if "image/png" in output]
    files = [File(f"figure-{n}.png", image, "image/png") for n, image in enumerate(images[:_MOST_FILES], 1)]
    changes = sandbox.changes(mark, ignore=_NOT_ARTIFACTS)
    paths = sorted([*changes.added, *changes.changed])
    notes, room = [], _MOST_BYTES
    for path in paths[:_MOST_FILES]:
        # In ADK a name that starts with "user:" would be shared with the user's other sessions.
        name = posixpath.relpath(path, sandbox.workdir).replace(":", "_")
        try:
            content = sandbox.files.read_bytes(path, max_bytes=room)
        except OSError as error:
            notes.append(f"[{name!r} was not saved as an artifact: {error.strerror}]")
            continue
        room = max(room - len(content), 1)
        files.append(
            File(
                name.replace("../", ""), content, mimetypes.guess_type(name)[0] or "application/octet-stream"
            )
        )
    if max(len(paths), len(images)) > _MOST_FILES:
        notes.append(f"[Only the first {_MOST_FILES} files and figures were saved as artifacts]")
    return files, notes
