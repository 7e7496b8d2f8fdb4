"""`isolate describe`, `isolate verify` and `isolate doctor`."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

from ..handles.sandbox import Sandbox
from ..policy import values
from ..policy.flags import sandbox_arguments, sandbox_options
from ..verify.verification import Verification

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _print(report: Any, as_json: bool) -> None:
    click.echo(json.dumps(report.to_dict(), allow_nan=False) if as_json else str(report))


@click.command("describe")
@sandbox_options
@_json
@click.option("--seccomp", is_flag=True, help="Print only the seccomp profile, as Docker and Podman take it.")
def describe_command(as_json: bool, seccomp: bool, **flags: Any) -> None:
    """Start a sandbox, and show what it enforces."""
    from ..describe.describe import profile_text

    with Sandbox(**sandbox_arguments(flags)) as sandbox:
        description = sandbox.describe()
    if seccomp:
        click.echo(profile_text(description.seccomp["profile"]), nl=False)
    else:
        _print(description, as_json)


@click.command("verify")
@sandbox_options
@_json
@click.option("--all", "everywhere", is_flag=True, help="Check every backend that starts here, side by side.")
def verify_command(as_json: bool, everywhere: bool, **flags: Any) -> None:
    """Probe a sandbox from inside, and exit with 1 if a wall does not hold.

    The probes are harmless. They aim only at files, processes and listeners that this command makes.
    """
    from .comparison import Comparison, compare

    arguments = sandbox_arguments(flags)
    report: Comparison | Verification
    if not everywhere:
        with Sandbox(**arguments) as sandbox:
            report = sandbox.verify()
    elif arguments.pop("backend") is None:
        report = compare(**arguments)
    else:
        raise click.UsageError("Give --all or --backend, not both.")
    _print(report, as_json)
    sys.exit(not report.ok)


@click.command("doctor")
@_json
@click.option("--deadline", metavar="SECONDS", help="How long the backends get to start. [default: 15]")
def doctor_command(as_json: bool, deadline: str | None) -> None:
    """Start each backend, and say which work, what the others lack, and which suits which threat.

    It exits with 1 if none works.
    """
    from ..backends.selection.starts import DEADLINE
    from ..doctor.doctor import diagnose

    diagnosis = diagnose(DEADLINE if deadline is None else values.seconds("--deadline", deadline))
    _print(diagnosis, as_json)
    sys.exit(not any(start.works for start in diagnosis.starts))
