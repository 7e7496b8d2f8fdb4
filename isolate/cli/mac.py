"""`isolate mac`: show and install the AppArmor and SELinux profiles."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..errors import PolicyError, UnsupportedError
from ..policy.flags import Command

_FLAGS_OF = {"apparmor": ("name", "read", "write"), "selinux": (), "launcher": ("runsc",)}
_OPTIONS = (
    click.argument("kind", type=click.Choice(list(_FLAGS_OF))),
    click.option("--name", metavar="NAME", help="apparmor: the profile's name. [default: isolate]"),
    click.option("--read", multiple=True, metavar="PATH", help="apparmor: let code read this guest path."),
    click.option("--write", multiple=True, metavar="PATH", help="apparmor: let code change this guest path."),
    click.option("--runsc", metavar="FILE", help="launcher: let it run this runsc, for gvisor."),
)


def _options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.group()
def mac() -> None:
    """Show or install the AppArmor and SELinux profiles.

    `apparmor` and `selinux` confine the code in a sandbox. `launcher` lets sandboxes start where AppArmor
    restricts user namespaces, as on Ubuntu 24.04.
    """


@mac.command()
@_options
def show(kind: str, **flags: Any) -> None:
    """Print a profile, as it would be installed here."""
    click.echo(_text(kind, flags), nl=False)


@mac.command()
@_options
def install(kind: str, **flags: Any) -> None:
    """Install a profile and load it. This takes root."""
    text = _text(kind, flags)
    from ..backends.support.launcher import installer
    from ..profiles.mac import install as loading

    if kind == "apparmor":
        name = flags["name"] or "isolate"
        click.echo(f"Loaded {loading.apparmor(name, text)}. Use it with apparmor={name!r}.")
    elif kind == "selinux":
        loading.selinux(text)
        click.echo("Loaded the module isolate. Use it with selinux='isolate_t'.")
    else:
        click.echo(f"Installed {installer.install(flags['runsc'])}. Sandboxes now start through it.")


def _text(kind: str, flags: dict[str, Any]) -> str:
    if sys.platform != "linux":
        raise UnsupportedError(f"AppArmor and SELinux are Linux's, and this is {sys.platform}.")
    from ..backends.support.launcher import installer
    from ..profiles import mac as profiles

    given = {name: value for name, value in flags.items() if value not in (None, ())}
    if idle := sorted(given.keys() - _FLAGS_OF[kind]):
        raise PolicyError(f"--{idle[0]} does not apply to {kind}. Leave it out.")
    if kind == "launcher":
        return installer.profile(flags["runsc"])
    return profiles.apparmor(**given) if kind == "apparmor" else profiles.selinux()
