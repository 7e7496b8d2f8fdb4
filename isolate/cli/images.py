"""`isolate images`: manage the image cache."""

from __future__ import annotations

import contextlib
import json
from typing import Literal

import attrs
import click

from ..errors import printable
from ..images import inventory, pull, tag
from ..images.build_cache import BuildCache


@click.group()
def images() -> None:
    """Manage the cache of unpacked images."""


@images.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
def list_command(as_json: bool) -> None:
    """List the cached images, newest first."""
    listings = inventory.list_images()
    if as_json:
        rows = [attrs.asdict(item) | {"added": item.added.isoformat(timespec="seconds")} for item in listings]
        click.echo(json.dumps(rows, indent=2))
        return
    click.echo(f"{'ID':12}  {'SIZE':>10}  {'ADDED':16}  REFERENCES")
    for item in listings:
        added = f"{item.added.astimezone():%Y-%m-%d %H:%M}"
        click.echo(f"{_short(item)}  {_size(item.size):>10}  {added}  {_references(item)}")


@images.command("pull")
@click.argument("references", nargs=-1, required=True)
@click.option(
    "--from",
    "source",
    type=click.Choice(["engine", "registry"]),
    help="Where to take a name from. The default is where it came from last time.",
)
def pull_command(references: tuple[str, ...], source: Literal["engine", "registry"] | None) -> None:
    """Fetch or refresh images, and print their digests."""
    for reference in references:
        with contextlib.ExitStack() as cleanup:
            click.echo(pull(reference, cleanup, source).digest)


@images.command("tag")
@click.argument("reference")
@click.argument("name")
def tag_command(reference: str, name: str) -> None:
    """Make NAME stand for an image, and print its digest."""
    click.echo(tag(reference, name))


@images.command("export")
@click.argument("reference")
@click.argument("file")
def export_command(reference: str, file: str) -> None:
    """Write an image to FILE, as an OCI archive with one layer."""
    from ..images.oci_archive import export

    export(reference, file)


@images.command("prune")
@click.option(
    "--unreferenced", is_flag=True, help="Remove only images that no reference stands for any more."
)
@click.option("--steps", is_flag=True, help="Remove only the cached steps and cache mounts of builds.")
def prune_command(unreferenced: bool, steps: bool) -> None:
    """Remove every image that no sandbox is using, and what builds have cached."""
    removed, in_use = (
        ([], []) if steps and not unreferenced else inventory.prune(only_unreferenced=unreferenced)
    )
    of_builds = BuildCache().prune() if steps or not unreferenced else []
    for verdict, items in ("Removed", removed), ("In use ", in_use):
        for item in items:
            click.echo(f"{verdict}  {_short(item)}  {_references(item)}")
    if of_builds:
        click.echo(f"Removed  {len(of_builds)} of the builds' cached steps")
    click.echo(f"Freed {_size(sum(item.size for item in [*removed, *of_builds]))}")


def _short(item: inventory.Listing) -> str:
    return item.digest.removeprefix("sha256:")[:12]


def _references(item: inventory.Listing) -> str:
    return printable(", ".join(item.references)) or "-"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
