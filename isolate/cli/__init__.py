"""The `isolate` command."""

from __future__ import annotations

import warnings
from typing import Any

import click

from ..errors import PolicyError, SandboxError
from .audit import audit_command
from .build import build_command
from .images import images
from .integrations import kernel_commands, mcp_command
from .lasting import attach_command, cp_command, create_command, ps_command, rm_command
from .mac import mac
from .run import exec_command, run_command
from .serve import serve_command
from .setup import setup
from .show import describe_command, doctor_command, verify_command

_USAGE_ERROR = 2
# As with `docker run` and `timeout`: the tool failed, not the code.
_SANDBOX_ERROR = 125
_INTERRUPTED = 130


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        warnings.formatwarning = lambda message, *place, **more: f"isolate: warning: {message}\n"
        try:
            return super().invoke(context)
        except SandboxError as error:
            click.echo(f"isolate: {error}", err=True)
            context.exit(_USAGE_ERROR if isinstance(error, PolicyError) else _SANDBOX_ERROR)
        except KeyboardInterrupt:
            context.exit(_INTERRUPTED)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="isolate-sandbox")
def main() -> None:
    """Run untrusted code in a sandbox."""


main.add_command(run_command)
main.add_command(exec_command)
main.add_command(create_command)
main.add_command(ps_command)
main.add_command(attach_command)
main.add_command(cp_command)
main.add_command(rm_command)
main.add_command(serve_command)
main.add_command(build_command)
main.add_command(audit_command)
main.add_command(describe_command)
main.add_command(verify_command)
main.add_command(doctor_command)
main.add_command(setup)
main.add_command(images)
main.add_command(mac)
main.add_command(kernel_commands)
main.add_command(mcp_command)
