"""A code executor for AutoGen's agents and tools."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Literal, Unpack

from typing_extensions import override

from .. import AsyncInterpreter, AsyncSandbox, SandboxArguments, SandboxError
from ..backends import Backend
from ..errors import needs_extra

with needs_extra("autogen"):
    from autogen_core import CancellationToken
    from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult

__all__ = ["IsolateExecutor"]

_LANGUAGES: dict[str, Literal["python", "bash", "javascript", "r"]] = {
    "python": "python",
    "python3": "python",
    "py": "python",
    "bash": "bash",
    "sh": "bash",
    "shell": "bash",
    "javascript": "javascript",
    "js": "javascript",
    "r": "r",
}
_TIMED_OUT, _CANNOT_START = 124, 126


class IsolateExecutor(CodeExecutor):
    """Each language keeps its state from block to block. The arguments are those of `Sandbox`.

    Attributes:
        sandbox: Where the code runs. One that is stopped or destroyed is replaced at the next block.
    """

    def __init__(self, backend: str | Backend | None = None, **arguments: Unpack[SandboxArguments]) -> None:
        self._create: Callable[[], AsyncSandbox] = lambda: AsyncSandbox(backend, **arguments)
        self.sandbox = self._create()
        self._interpreters: dict[str, AsyncInterpreter] = {}

    @override
    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        """Run the blocks in turn, up to the first that fails."""
        await self.start()
        work = asyncio.ensure_future(self._run_all(code_blocks))
        cancellation_token.link_future(work)
        return await work

    @override
    async def start(self) -> None:
        if not self.sandbox.alive:
            self.sandbox, self._interpreters = self._create(), {}
        await self.sandbox.__aenter__()

    @override
    async def stop(self) -> None:
        await self.sandbox.close()

    @override
    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def _run_all(self, blocks: list[CodeBlock]) -> CodeResult:
        texts, exit_code = [], 0
        for block in blocks:
            exit_code, text = await self._run(block)
            texts.append(text)
            if exit_code:
                break
        return CodeResult(exit_code, "\n".join(filter(None, texts)))

    async def _run(self, block: CodeBlock) -> tuple[int, str]:
        """What the model can mend is an answer, since an exception would end the agent's run."""
        language = _LANGUAGES.get(block.language.lower())
        if language is None:
            return (
                _CANNOT_START,
                f"There is no language {block.language!r}. Use python, bash, javascript or r.",
            )
        try:
            if language != "python" and language not in self._interpreters:
                self._interpreters[language] = await self.sandbox.interpreter(language)
            result = await self._interpreters.get(language, self.sandbox).run(block.code)
        except (SandboxError, ValueError) as error:
            return _CANNOT_START, f"Error: {error}"
        return _TIMED_OUT if result.reason == "timeout" else result.exit_code, str(result)
