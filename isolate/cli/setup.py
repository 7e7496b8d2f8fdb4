"""`isolate setup`: get what a backend needs. Nothing else in isolate downloads a program."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from ..errors import BackendUnavailableError

say = functools.partial(click.echo, err=True)


def _release_options(command: Callable[..., None]) -> Any:
    command = click.option("--url", metavar="URL", help="A mirror of the makers' releases.")(command)
    command = click.option("--release", metavar="VERSION", help="Instead of the pinned release.")(command)
    return click.option("--download", is_flag=True, help="Download it even if one is installed.")(command)


@click.group()
def setup() -> None:
    """Download and prepare what a backend needs, without root."""
    if sys.platform != "linux":
        raise BackendUnavailableError(
            f"These backends need Linux, and this is {sys.platform}.", "Use a Linux VM."
        )


@setup.command()
@_release_options
def gvisor(download: bool, release: str | None, url: str | None) -> None:
    """Download runsc if it is missing, and try it."""
    from ..backends.gvisor import runsc, setup

    if download or release or not runsc.locate():
        _download("gVisor", setup, url, release)
    say(f"gVisor is {runsc.locate()}.")
    _try("gvisor")


@setup.command()
@_release_options
@click.option(
    "--kernel",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A vmlinux or vmlinuz for the guest. The default is the distribution's.",
)
@click.option(
    "--modules",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="That kernel's modules, if they are not in the usual place.",
)
def firecracker(
    download: bool, release: str | None, url: str | None, kernel: Path | None, modules: Path | None
) -> None:
    """Download Firecracker if it is missing, prepare a guest kernel and the root disk, and boot them."""
    from ..backends.firecracker import programs, setup

    if modules and not kernel:
        raise click.UsageError("--modules belongs with --kernel.")
    if download or release or not programs.locate("firecracker"):
        _download("Firecracker", setup, url, release)
    say(f"Firecracker is {programs.locate('firecracker')}.")
    setup.prepare_guest(kernel, modules, (), say)
    _try("firecracker")


def _download(name: str, program: ModuleType, url: str | None, release: str | None) -> None:
    say(f"Downloading {name} {release or program.VERSION}.")
    checksum = program.install(url or program.RELEASES, release or program.VERSION)
    say(f"It matches the checksum in {checksum.origin}.")


def _try(backend: str) -> None:
    from ..handles.sandbox import Sandbox

    with Sandbox(backend) as sandbox:
        sandbox.run("pass").check()
    say(f"backend={backend!r} works.")
