"""`isolate build`."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import click

from ..builder import build
from ..errors import BuildError, PolicyError
from ..policy import Network

_FAILED = 1


@click.command("build")
@click.argument("context", default=".")
@click.option("--file", "-f", metavar="PATH", help="The Dockerfile, or - for stdin. [default: the context's]")
@click.option("--tag", "-t", multiple=True, metavar="NAME", help="A name for the image.")
@click.option("--build-arg", multiple=True, metavar="NAME[=VALUE]", help="Set an ARG, or pass your variable.")
@click.option("--target", metavar="STAGE", help="Build this stage, instead of the last.")
@click.option("--backend", "-b", metavar="NAME", help="Where each RUN runs. [default: process]")
@click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Let RUN and ADD connect to a host.")
@click.option("--add-host", multiple=True, metavar="NAME=ADDRESS", help="Pin a name to an address.")
@click.option("--secret", multiple=True, metavar="id=ID[,src=FILE|,env=NAME]", help="For a secret mount.")
@click.option(
    "--build-context",
    multiple=True,
    metavar="NAME=FOLDER|docker-image://IMAGE",
    help="What FROM and --from mean by NAME.",
)
@click.option("--label", multiple=True, metavar="NAME=VALUE", help="Add a label to the image.")
@click.option("--memory", metavar="SIZE", help="For each RUN. [default: half of the host's, up to 8GiB]")
@click.option("--cpus", metavar="CORES", help="For each RUN.")
@click.option("--processes", metavar="COUNT", help="For each RUN. [default: 4096]")
@click.option("--disk", metavar="SIZE", help="What one RUN may write. [default: 3/4 of the default memory]")
@click.option("--timeout", metavar="SECONDS", help="For each step, or none. [default: 3600]")
@click.option("--no-cache", is_flag=True, help="Do every step again.")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
def build_command(context: str, file: str | None, no_cache: bool, quiet: bool, **flags: Any) -> None:
    """Build the Dockerfile in CONTEXT, and print the image's id."""
    from ..builder.options import default_limits
    from ..formats.reading import read_stream

    limits = {name: flags[name] for name in ("memory", "cpus", "processes", "disk", "timeout") if flags[name]}
    dockerfile = (
        io.StringIO(read_stream(sys.stdin.buffer, "stdin")) if file == "-" else file and Path(file).absolute()
    )
    arguments = (
        text if "=" in text else f"{text}={os.environ[text]}"
        for text in flags["build_arg"]
        if "=" in text or text in os.environ
    )
    try:
        image = build(
            context,
            dockerfile=dockerfile or None,
            tag=flags["tag"],
            args=_pairs("--build-arg", arguments),
            target=flags["target"],
            backend=flags["backend"],
            network=Network(flags["allow"], _pairs("--add-host", flags["add_host"])),
            limits=attrs.evolve(default_limits(), **limits),
            secrets=dict(map(_secret, flags["secret"])),
            contexts={
                name: _context(text)
                for name, text in _pairs("--build-context", flags["build_context"]).items()
            },
            labels=_pairs("--label", flags["label"]),
            cache=not no_cache,
            on_progress=None if quiet else lambda line: click.echo(line, err=True),
        )
    except BuildError as error:
        click.echo(f"isolate: {error if quiet else error._without_output}", err=True)
        sys.exit(_FAILED)
    click.echo(image)


def _pairs(flag: str, texts: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, equals, pairs[name] = text.partition("=")
        if not equals:
            raise PolicyError(f"{flag}: write NAME=VALUE.")
    return pairs


def _context(text: str) -> str | Path:
    return text.removeprefix("docker-image://") if text.startswith("docker-image://") else Path(text)


def _secret(text: str) -> tuple[str, str | Path]:
    """As Docker's: with only an id, it is the variable of that name, or else the file."""
    fields = _pairs("--secret", text.split(","))
    if not (name := fields.get("id")) or fields.keys() - {"id", "src", "source", "env", "type"}:
        raise PolicyError("--secret: write it like id=token,src=FILE or id=token,env=NAME.")
    source = fields.get("src") or fields.get("source")
    if "env" in fields or fields.get("type") == "env" or (not source and name in os.environ):
        if (variable := fields.get("env") or source or name) not in os.environ:
            raise PolicyError(f"--secret: {variable} is not set here.")
        return name, os.environ[variable]
    return name, Path(source or name)
