"""`isolate kernel` and `isolate mcp`. What they need is imported only when they run."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

import click

from ..errors import PolicyError, SandboxError, UnsupportedError
from ..handles.sandbox import AsyncSandbox, Sandbox
from ..policy.flags import install_option, sandbox_arguments, sandbox_options


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(str(error)) from None


@click.command("mcp")
@sandbox_options
@install_option
def mcp_command(**flags: Any) -> None:
    """Serve one sandbox to a model, over MCP on stdio. Only these flags set its policy."""
    with _importing():
        from ..integrations.mcp import create_server
    server = create_server(**sandbox_arguments(flags))
    try:
        server.run("stdio")
    except ExceptionGroup as group:  # the server's task group wraps a failure to start
        if isinstance(group.exceptions[0], SandboxError):
            raise group.exceptions[0] from None
        raise


@click.group("kernel")
def kernel_commands() -> None:
    """A Jupyter kernel that runs inside a sandbox."""


@kernel_commands.command("install")
@sandbox_options
@install_option
@click.option("--name", metavar="NAME", help="[default: isolate-BACKEND]")
@click.option("--display-name", metavar="TEXT", help="What Jupyter's menus call it.")
@click.option("--sys-prefix", is_flag=True, help="Install it for this Python environment, not for the user.")
def install_command(name: str | None, display_name: str | None, sys_prefix: bool, **flags: Any) -> None:
    """Add a kernel to Jupyter. Each time that it starts, it gets a new sandbox with these flags."""
    with _importing():
        from ..notebook import kernel
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name):
        raise PolicyError(f"--name: {name!r} may hold only letters, digits, '.', '_' and '-'.")
    with Sandbox(**_kernel_arguments(flags)) as sandbox:
        kernel.check(sandbox)
    words = _as_words({**flags, "backend": sandbox.backend})
    if any(flags[flag] for flag in ("policy", "mounts", "image")):
        words.append(f"--directory={os.getcwd()}")
    try:
        path = kernel.install(
            words,
            name or f"isolate-{sandbox.backend}",
            display_name or f"Python (isolate: {sandbox.backend})",
            sys.prefix if sys_prefix else None,
        )
    except OSError as error:
        raise click.ClickException(f"Cannot write the kernel's files: {error}") from None
    click.echo(f"Installed {path}")


@kernel_commands.command("start")
@sandbox_options
@install_option
@click.option(
    "--directory", type=click.Path(exists=True, file_okay=False), help="Where relative paths start."
)
@click.argument("connection_file", type=click.File())
def start_command(connection_file: IO[str], directory: str | None, **flags: Any) -> None:
    """Run the kernel. Jupyter calls this."""
    with _importing():
        from ..notebook import kernel
    connection = json.load(connection_file)
    if directory:
        os.chdir(directory)
    asyncio.run(kernel.serve(AsyncSandbox(**_kernel_arguments(flags)), connection))


def _kernel_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    if flags["timeout"] is not None:
        raise PolicyError("--timeout: a kernel's cell runs until it is interrupted. Use limits.lifetime.")
    return sandbox_arguments(flags)


def _as_words(flags: dict[str, Any]) -> list[str]:
    """The command line that gives these flags."""
    words = []
    for option in start_command.params:
        value = flags.get(option.name or "")
        for item in value if isinstance(value, tuple) else [value]:
            if item not in (None, False):
                words.append(option.opts[0] if item is True else f"{option.opts[0]}={item}")
    return words
