"""Packages that were installed for one Python, and have been restored under what may be another."""

from __future__ import annotations

import itertools
import json

from packaging import tags
from packaging.specifiers import SpecifierSet

from ...errors import InstallError, printable
from ...packages.target import Target
from ..drivers.steps import Op
from ..running import RunningSandbox
from .installing import inside

_LONGEST_FIELD, _MOST_TAGS = 200, 100


def adopt(running: RunningSandbox) -> Op[None]:
    """Point their programs at this Python, and raise `InstallError` if one is not made for it."""
    answer = yield from inside(
        running, "adopt", running.plan.package_directory, failure="They cannot be checked"
    )
    target = Target.parse(answer)
    version = tuple(map(int, target.version.split(".")[:2]))
    known = {
        *map(str, tags.cpython_tags(version, [target.abi], target.platforms)),
        *map(str, tags.compatible_tags(version, f"cp{version[0]}{version[1]}", target.platforms)),
    }
    try:
        needs = json.loads(answer)["needs"].items()
        unfit = [
            name for name, (offered, pythons) in needs if not _fits(offered, pythons, known, target.version)
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InstallError("Their descriptions cannot be read.") from None
    if unfit:
        raise InstallError(
            f"{printable(', '.join(unfit)[:500])} cannot run on this sandbox's Python {target.version} "
            f"({target.machine}, {target.libc}). Use the Python or the image that it was saved with."
        )


def _fits(wheel_tags: list[str], pythons: str, known: set[str], version: str) -> bool:
    # Some wheels compress their tags here too, as in py2.py3-none-any.
    choices = ([part.split(".") for part in text.lower().split("-")[:3]] for text in wheel_tags)
    offered = ("-".join(tag) for parts in choices for tag in itertools.product(*parts))
    runs = not wheel_tags or not known.isdisjoint(itertools.islice(offered, _MOST_TAGS))
    try:
        return runs and SpecifierSet(pythons[:_LONGEST_FIELD]).contains(version)
    except ValueError:
        return runs  # pip ignores a malformed requirement too
