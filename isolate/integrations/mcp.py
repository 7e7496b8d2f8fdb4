"""An MCP server whose tools run code and commands, and handle files, in one sandbox."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal, Unpack

from .. import AsyncSandbox, Result, SandboxArguments, SandboxError
from ..backends import Backend
from ..errors import needs_extra

with needs_extra("mcp"):
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
    from pydantic import Field

__all__ = ["create_server"]

Seconds = Annotated[
    float | None, Field(gt=0, allow_inf_nan=False, description="Seconds, at most the server's own limit.")
]

_IMAGE_TYPES = {"image/png": b"\x89PNG\r\n\x1a\n", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8"}
# What one answer may put in a model's context.
_MOST_CHARACTERS, _MOST_IMAGES, _MOST_ENTRIES = 20_000, 20, 1000


def create_server(backend: str | Backend | None = None, **arguments: Unpack[SandboxArguments]) -> MCPServer:
    """The arguments are those of `Sandbox`. No tool can change them."""
    tools = _Tools(backend, arguments)
    policy = tools.sandbox.policy
    mounts = "".join(f" {mount.target} is mounted ({mount.mode})." for mount in policy.mounts)
    workdir = "the working directory" if policy.as_built else policy.workdir  # the image is not read yet
    server = MCPServer(
        "isolate",
        instructions=f"These tools share one Linux sandbox. Paths are relative to {workdir}.{mounts}",
        lifespan=tools.lifespan,
        log_level="WARNING",
    )
    for tool in (tools.run_code, tools.run_command, tools.write_file, tools.reset):
        server.add_tool(tool, structured_output=False)
    if policy.allow_install:
        server.add_tool(tools.install, structured_output=False)
    for reader in (tools.read_file, tools.list_files):
        server.add_tool(reader, structured_output=False, annotations=ToolAnnotations(read_only_hint=True))
    return server


class _Tools:
    """The model reads the docstrings of the public methods."""

    def __init__(self, backend: str | Backend | None, arguments: SandboxArguments) -> None:
        self._create: Callable[[], AsyncSandbox] = lambda: AsyncSandbox(backend, **arguments)
        self.sandbox = self._create()

    @contextlib.asynccontextmanager
    async def lifespan(self, server: MCPServer) -> AsyncIterator[None]:
        await self.sandbox.__aenter__()  # so that a backend which cannot start fails the server at once
        try:
            yield
        finally:
            await asyncio.shield(self._replace())

    async def run_code(
        self, code: str, language: Literal["python", "bash", "javascript"] = "python", timeout: Seconds = None
    ) -> CallToolResult:
        """Run code. Python is a notebook cell: variables persist, and the last expression and plots show."""
        async with self._use() as sandbox:
            return _report(await sandbox.run(code, language=language, timeout=self._capped(timeout)))

    async def run_command(self, command: str, timeout: Seconds = None) -> CallToolResult:
        """Run a shell command in the working directory. Files and background processes persist."""
        async with self._use() as sandbox:
            return _report(await sandbox.shell(command, timeout=self._capped(timeout)))

    async def read_file(
        self, path: str, offset: Annotated[int, Field(ge=0, description="Characters to skip.")] = 0
    ) -> CallToolResult:
        """Read a text file, or look at a PNG, JPEG or GIF image."""
        async with self._use() as sandbox:
            data = await sandbox.files.read_bytes(path, max_bytes=sandbox.policy.limits.output)
        for mime_type, signature in _IMAGE_TYPES.items():
            if data.startswith(signature):
                image = ImageContent(data=base64.b64encode(data).decode(), mime_type=mime_type)
                return CallToolResult(content=[image])
        if b"\0" in data:
            raise ToolError(f"{path} is a binary file of {len(data)} bytes. Examine it with run_code.")
        text, end = data.decode(errors="replace"), offset + _MOST_CHARACTERS
        more = f"\n[{len(text) - end} more characters: go on with offset={end}]" if len(text) > end else ""
        return CallToolResult(content=[TextContent(text=text[offset:end] + more)])

    async def write_file(self, path: str, content: str, encoding: Literal["text", "base64"] = "text") -> str:
        """Write a file, replacing any that is there, and make its directories."""
        async with self._use() as sandbox:
            data = content.encode() if encoding == "text" else base64.b64decode(content, validate=True)
            await sandbox.files.write_bytes(path, data)
        return f"Wrote {len(data)} bytes."

    async def list_files(self, path: str = ".") -> str:
        """List a directory: the kind, size in bytes and name of each entry."""
        async with self._use() as sandbox:
            entries = await sandbox.files.list(path)
        lines = [f"{entry.kind} {entry.size} {entry.name!r}" for entry in entries[:_MOST_ENTRIES]]
        more = [f"[{len(entries) - len(lines)} more entries]"] if len(entries) > len(lines) else []
        return "\n".join(lines + more) or "[empty]"

    async def install(self, packages: Annotated[list[str], Field(min_length=1, max_length=200)]) -> str:
        """Install Python packages by name, such as "seaborn" or "rich>=13". They can be imported at once."""
        async with self._use() as sandbox:
            added = await sandbox.install(*packages, on_progress=None)
        names = ", ".join(f"{name} {version}" for name, version in added.items())
        return f"Installed {names}." if added else "They were installed already."

    async def reset(self) -> str:
        """Start over with a new Python interpreter. Files stay."""
        async with self._use() as sandbox:
            await sandbox.reset()
        return "The interpreter is new."

    def _capped(self, timeout: float | None) -> float | None:
        return min(filter(None, (timeout, self.sandbox.policy.limits.timeout)), default=None)

    async def _replace(self) -> None:
        old, self.sandbox = self.sandbox, self._create()
        await old.close()

    @contextlib.asynccontextmanager
    async def _use(self) -> AsyncIterator[AsyncSandbox]:
        sandbox = self.sandbox
        try:
            yield sandbox
        except (SandboxError, OSError, ValueError) as error:
            problem = str(error)[:_MOST_CHARACTERS].encode(errors="replace").decode()
            if not sandbox.alive:
                problem += " The next call gets a new sandbox, without the earlier files and variables."
                if sandbox is self.sandbox:
                    await self._replace()
            raise ToolError(problem) from None


def _report(result: Result) -> CallToolResult:
    images: list[ContentBlock] = [
        ImageContent(data=output[mime_type], mime_type=mime_type)
        for output in result.outputs
        for mime_type in _IMAGE_TYPES
        if mime_type in output
    ]
    text = result.to_text(_MOST_CHARACTERS) or "[no output]"
    if len(images) > _MOST_IMAGES:
        text += f"\n[Only the first {_MOST_IMAGES} of {len(images)} images are shown.]"
    return CallToolResult(content=[TextContent(text=text), *images[:_MOST_IMAGES]], is_error=not result.ok)
