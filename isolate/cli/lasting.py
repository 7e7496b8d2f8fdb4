"""`isolate create`, `ps`, `attach`, `cp` and `rm`: a service's sandboxes, from a shell."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import click

from ..errors import PolicyError, SandboxError, SandboxNotFoundError, printable
from ..policy import Limits
from ..policy.file import read_fields
from ..policy.flags import sandbox_arguments, sandbox_options

if TYPE_CHECKING:
    from ..service.client.client import Client, SandboxInfo
    from ..service.client.sandbox import RemoteSandbox

_FIELD_OF_FLAG = {"allow": "network", "add_host": "network"} | dict.fromkeys(
    attrs.fields_dict(Limits), "limits"
)
_SHELL = ("sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi")
_COLUMNS = ("NAME", "ID", "BACKEND", "STATE", "AGE", "UNUSED", "LABELS")


def connect() -> Client:
    """ISOLATE_URL and ISOLATE_TOKEN choose the service. A flag would show the token to other users."""
    from ..service.client.client import Client

    try:
        return Client()
    except ImportError as error:  # It names the extra.
        raise SandboxError(str(error)) from None


@contextlib.contextmanager
def found(name: str) -> Iterator[RemoteSandbox]:
    with connect() as client, client.get(name) as sandbox:
        yield sandbox


def given(flags: dict[str, Any]) -> list[str]:
    return [name for name, value in flags.items() if value not in (None, ())]


@click.command("create")
@click.argument("name")
@click.option("--named-policy", metavar="NAME", help="One of the server's policies, for the flags to narrow.")
@sandbox_options
@click.option("--idle", metavar="TIME", help="Destroy it after this long without use, such as 30m.")
@click.option("--lifetime", metavar="TIME", help="Destroy it after this long, used or not.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="A note that `ps` shows.")
def create_command(
    name: str, named_policy: str | None, idle: str | None, labels: tuple[str, ...], **flags: Any
) -> None:
    """Make a sandbox that lasts, unless it exists, and print its id.

    This and the commands that take a NAME use the service at ISOLATE_URL, or else your own.
    """
    if not all("=" in label for label in labels):
        raise PolicyError("--label: write it like user=ada.")
    arguments = sandbox_arguments(flags)
    policy = arguments.pop("policy")
    # Only what was asked for is sent. The rest is left to the server's policy.
    asked = {_FIELD_OF_FLAG.get(flag, flag) for flag in given(flags)} - {"policy", *arguments}
    asked |= read_fields(Path(flags["policy"])).keys() if flags["policy"] else set()
    arguments |= {field: getattr(policy, field) for field in asked}
    notes = {key: value for key, _, value in (label.partition("=") for label in labels)}
    with connect() as client:
        click.echo(client.sandbox(name, policy=named_policy, idle=idle, labels=notes, **arguments).id)


@click.command("ps")
@click.option("--json", "as_json", is_flag=True, help="Print the records as JSON.")
def ps_command(as_json: bool) -> None:
    """List your sandboxes on the service."""
    with connect() as client:
        records = client.list()
    if as_json:
        click.echo(json.dumps([attrs.asdict(record) for record in records]))
        return
    rows = [_COLUMNS, *map(_row, records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(record: SandboxInfo) -> tuple[str, ...]:
    labels = ",".join(f"{key}={value}" for key, value in record.labels.items())
    times = _since(record.created), _since(record.last_used)
    cells = (record.name or "-", record.id, record.backend, record.state, *times, labels)
    return tuple(" ".join(printable(cell).split()) for cell in cells)


def _since(then: float) -> str:
    seconds = max(0, time.time() - then)
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next(
        (f"{seconds // size:.0f}{unit}" for unit, size in units if seconds >= size), f"{seconds:.0f}s"
    )


@click.command("attach", context_settings={"allow_interspersed_args": False})
@click.option("--user", "-u", metavar="NAME", help="Another user than `sandbox`, if it allows root.")
@click.argument("name")
@click.argument("argv", nargs=-1)
def attach_command(name: str, argv: tuple[str, ...], user: str | None) -> NoReturn:
    """Open a shell, or run ARGV, on a terminal in a sandbox. The sandbox stays when you leave."""
    if not has_terminal():
        raise click.UsageError(f"attach needs a Unix terminal. Without one: isolate exec --in {name} COMMAND")
    from .terminal import interact

    with found(name) as sandbox:
        sys.exit(interact(sandbox, argv[argv[:1] == ("--",) :] or _SHELL, user, None))


def has_terminal() -> bool:
    return sys.platform != "win32" and os.isatty(0) and os.isatty(1)


@click.command("cp")
@click.argument("source")
@click.argument("target")
@click.option("--user", "-u", metavar="NAME", help="Another user than `sandbox`, if it allows root.")
def cp_command(source: str, target: str, user: str | None) -> None:
    """Copy a file or a tree into a sandbox or out of it. Write the side that is inside as NAME:PATH.

    A file goes into a TARGET that is a directory, and a tree's content is added to it.
    """
    (from_name, source), (to_name, target) = _place(source), _place(target)
    if bool(from_name) == bool(to_name):
        raise click.UsageError(
            "Write one of the two as NAME:PATH, and a path of yours with a colon as ./PATH."
        )
    with found(from_name or to_name) as sandbox:
        try:
            if from_name:
                sandbox.files.download(
                    source, os.path.join(target, "") if os.path.isdir(target) else target, user=user
                )
            else:
                is_directory = (
                    sandbox.files.exists(target, user=user) and sandbox.files.stat(target, user=user).is_dir
                )
                sandbox.files.upload(source, target.rstrip("/") + "/" if is_directory else target, user=user)
        except OSError as error:
            click.echo(f"isolate: {printable(str(error))}", err=True)
            sys.exit(1)


def _place(text: str) -> tuple[str, str]:
    """The sandbox's name, if there is one, and the path."""
    match = re.fullmatch(r"([A-Za-z0-9][^:/\\]*):(.*)", text, re.DOTALL)
    is_drive = sys.platform == "win32" and text[1:2] == ":"
    return (match[1], match[2] or ".") if match and not is_drive else ("", text)


@click.command("rm")
@click.argument("names", nargs=-1, required=True)
@click.option("--force", "-f", is_flag=True, help="Do not mind one that does not exist.")
def rm_command(names: tuple[str, ...], force: bool) -> None:
    """Destroy sandboxes, by name or id."""
    missing = []
    with connect() as client:
        for name in names:
            try:
                client.get(name).destroy()
            except SandboxNotFoundError as error:
                missing.append(str(error))
    if missing and not force:
        raise SandboxError("\n".join(missing))
