"""`isolate describe`, `isolate verify` and `isolate doctor`."""

from __future__ import annotations

import json
from typing import Any

import click

from ..sandbox import Sandbox
from .options import sandbox_arguments, sandbox_options

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _print(report: Any, as_json: bool) -> None:
    click.echo(json.dumps(report.to_dict(), allow_nan=False) if as_json else str(report))


@click.command("describe")
@sandbox_options
@_json
@click.option("--seccomp", is_flag=True, help="Print only the seccomp profile, as Docker and Podman take it.")
def describe_command(as_json: bool, seccomp: bool, **flags: Any) -> None:
    """Start a sandbox, and show what it enforces."""
    from ..audit.describe import profile_text

    with Sandbox(**sandbox_arguments(flags)) as sandbox:
        description = sandbox.describe()
    if seccomp:
        click.echo(profile_text(description.seccomp["profile"]), nl=False)
    else:
        _print(description, as_json)
