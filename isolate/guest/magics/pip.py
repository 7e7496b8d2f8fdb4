"""`pip install` in a cell, carried out by the host. The sandboxed Jupyter kernel runs this file too, so it
imports nothing of ours. The host trusts nothing that is decided here."""

from __future__ import annotations

import importlib
import os
import re
import shlex
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_COMMAND = re.compile(
    r"""\s*(?:(?:\S*python[\d.]*['"]?\s+-m\s+)?(?:uv\s+)?|\S*/)pip[\d.]*\s+(?:-q+\s+)?install"""
    r"""((?:\s+(?!\d?[<>]|[|&;#])(?:'[^']*'|"[^"]*"|[^\s'";&|])+)*)(.*)""",
    re.DOTALL,
)
# These change only what pip says, or where it keeps things.
_HARMLESS = re.compile(
    r"-[qv]+|--(quiet|verbose|user|system|no-cache(-dir)?|no-input|no-color|break-system-packages"
    r"|disable-pip-version-check|no-warn-[a-z-]+|root-user-action=\w+|progress-bar=\w+|prefer-binary)"
)
_UPGRADE = re.compile(r"-q*Uq*|--upgrade")


class InstallError(Exception):
    __module__ = "builtins"  # so that a traceback has only its name


def intercept(
    command: str, ask: Callable[[list[str]], Mapping[str, Any]], run: Callable[[str], object]
) -> bool:
    """Return false unless the command is an install. `run` runs a command, and returns its exit code."""
    found = _COMMAND.match(command)
    if not found:
        return False
    words = [word for word in shlex.split(found[1]) if not _HARMLESS.fullmatch(word)]
    requirements = _with_files_read([word for word in words if not _UPGRADE.fullmatch(word)])
    if not requirements:
        raise InstallError("pip install: name a package.")
    answer = {"installed": {}} if all(map(_is_installed, requirements)) else ask(requirements)
    if answer.get("has_network") and run(command) == 0:  # pip itself could reach an index
        _refresh(site.getusersitepackages())
        return True
    if "installed" not in answer:
        raise InstallError(answer.get("error", "Packages can be installed only by a cell that is running."))
    added = " ".join(f"{name}-{version}" for name, version in answer["installed"].items())
    report = f"Requirement already satisfied: {' '.join(requirements)}"
    if added:
        _refresh(answer["directory"])
        report = f"Successfully installed {added}"
    if any(map(_UPGRADE.fullmatch, words)):
        report += "\nA version that is here already is kept. For a newer one, ask for it, as in 'name>=2'."
    if found[2].strip():  # a pipe, a redirection, or a further command
        run(f"echo {shlex.quote(report)} {found[2]}")
    else:
        print(report)
    return True


def _with_files_read(words: list[str]) -> list[str]:
    requirements: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word in ("-r", "--requirement"):
            with open(next(remaining, ""), encoding="utf-8-sig") as file:
                requirements += filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in file))
        else:
            requirements.append(word)
    return requirements


def _is_installed(requirement: str) -> bool:
    """Only a bare name is judged here."""
    from importlib import metadata

    try:
        return bool(re.fullmatch(r"\w[\w.-]*", requirement) and metadata.version(requirement))
    except metadata.PackageNotFoundError:
        return False


def _refresh(directory: str) -> None:
    sys.path_importer_cache.pop(directory, None)
    importlib.invalidate_caches()
    if os.path.isdir(directory):
        site.addsitedir(directory)
