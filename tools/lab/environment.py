"""Which of the host's directories the lab needs in order to run the test environment."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .plan import LabError

CHECKOUT = Path(__file__).resolve().parents[2]
_SYSTEM = [Path(name) for name in ("/usr", "/bin", "/sbin", "/lib", "/lib64")]
_QUERY = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))"


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    prefix: Path
    base_prefix: Path


def find_interpreter(named: str | None) -> Interpreter:
    """Take the named interpreter, else the running venv's, else VIRTUAL_ENV's, else the running one."""
    if named is None and sys.prefix == sys.base_prefix and os.environ.get("VIRTUAL_ENV"):
        named = f"{os.environ['VIRTUAL_ENV']}/bin/python"
    python = named or sys.executable
    try:
        answer = subprocess.run([python, "-I", "-c", _QUERY], capture_output=True, check=True, timeout=60)
        return Interpreter(*map(Path, json.loads(answer.stdout)))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise LabError(
            f"{python} does not run as a Python interpreter: {error}", "Name a working one with --python."
        ) from error


def shares(python: Interpreter, extra: Iterable[Path]) -> list[Path]:
    """List the outermost directories to show, each under its given name and its real one."""
    wanted = {path for path in _SYSTEM if path.is_dir() and not path.is_symlink()}
    for path in (CHECKOUT, python.prefix, python.base_prefix, *extra):
        wanted |= {Path(os.path.abspath(path)), path.resolve()}
    for path in wanted:
        if not path.is_dir():
            raise LabError(f"{path} is not a directory.", "Give --share a directory that exists.")
        if str(path) in ("/", "/dev", "/etc", "/lab", "/proc", "/run", "/sys", "/tmp", "/var", "/home"):
            raise LabError(f"The lab needs {path} for itself.", "Share a directory beneath it.")
    return sorted(path for path in wanted if not wanted.intersection(path.parents))


def links(python: Interpreter, shared: list[Path]) -> dict[Path, Path]:
    """List the links that lead to the system's programs and to the interpreter."""
    found = {path: path.readlink() for path in _SYSTEM if path.is_symlink()}
    hop = python.executable
    while hop.is_symlink():
        if not any(hop.is_relative_to(path) for path in (*shared, *found)):
            found[hop] = hop.resolve()
        hop = Path(os.path.normpath(hop.parent / hop.readlink()))
    if python.prefix == python.base_prefix:  # Only a venv is sure to have a `python`.
        found |= {Path("/lab/bin", name): python.executable.resolve() for name in ("python", "python3")}
    return found


def search_path(python: Interpreter) -> str:
    return f"/lab/bin:{python.executable.parent}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
