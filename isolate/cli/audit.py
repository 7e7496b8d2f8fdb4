"""`isolate audit`."""

from __future__ import annotations

import json
import os
import sys
from typing import Any, NoReturn

import click

from ..errors import SandboxError

_FINDINGS = 1
_UNREADABLE = 2


def _values(context: click.Context, option: click.Parameter, words: tuple[str, ...]) -> dict[str, str]:
    values = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not name or not (equals or name in os.environ):
            raise click.BadParameter(f"{word!r} is not NAME=VALUE, nor a variable of yours.")
        values[name] = value if equals else os.environ[name]
    return values


@click.command("audit")
@click.argument("targets", nargs=-1, required=True, metavar="TARGET [OVERRIDE]...")
@click.option(
    "--as",
    "kind",
    type=click.Choice(["dockerfile", "compose", "kubernetes", "container"]),
    help="What TARGET is. [default: by its name and content]",
)
@click.option(
    "--env", "-e", multiple=True, metavar="NAME[=VALUE]", callback=_values, help="A Compose variable."
)
@click.option("--env-file", "env_files", multiple=True, metavar="FILE", help="Read this instead of .env.")
@click.option(
    "--build-arg", "build_args", multiple=True, metavar="NAME[=VALUE]", callback=_values, help="An ARG."
)
@click.option("--stage", metavar="NAME", help="The Dockerfile's stage that is run. [default: the last]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def audit_command(targets: tuple[str, ...], as_json: bool, **flags: Any) -> NoReturn:
    """Report what a Dockerfile, Compose file, Kubernetes manifest or container leaves open.

    TARGET is a file, a directory, `-` for stdin, or a container's name or id. Further Compose files
    override the first, and further manifests add to it. The exit code is 0 for no findings, 1 for findings,
    and 2 for unreadable input.
    """
    from ..audit.targets import Options, audit

    try:
        report = audit(targets, Options(**flags))
    except SandboxError as error:
        click.echo(f"isolate: {error}", err=True)
        sys.exit(_UNREADABLE)
    click.echo(json.dumps(report.to_dict(), indent=2) if as_json else report.to_text())
    sys.exit(_FINDINGS if report.findings else 0)
