"""Virtual environments outside the checkout, with the project installed from its wheel."""

import contextlib
import os
import subprocess
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from uv import find_uv_bin

from . import account, cached, say

SYSTEM_PYTHON = Path("/usr/bin/python3")


def install_command(python: Path | str) -> list[str]:
    """Sandboxes see a venv read-only, so it is compiled now, or each of them would do that anew."""
    # Hard links into uv's cache would keep the modes of whichever umask filled it.
    options = ["--quiet", "--compile-bytecode", "--link-mode=copy", f"--python={python}"]
    return [find_uv_bin(), "pip", "install", *options]


@contextlib.contextmanager
def prepared(name: str, requirements: Sequence[str], python: Path = SYSTEM_PYTHON) -> Iterator[Path]:
    """Yield the venv `name`. An edit to the source installs the project again, and leaves the rest."""

    def create(venv: Path) -> None:
        say(f"Making the venv {venv}")
        subprocess.run([python, "-m", "venv", venv], check=True)

    def install(marker: Path) -> None:
        local = [name for name in requirements if name.startswith(".")]
        again = [f"--reinstall-package={name}" for name in map(_distribution, [".", *local])]
        subprocess.run([*install_command(venv / "bin/python"), *again, ".", *requirements], check=True)
        marker.mkdir()

    with cached(f"venv-{name}", (os.path.realpath(python), *requirements), create) as venv:
        source = account.fingerprint("pyproject.toml", "isolate/", "examples/")
        with cached(f"venv-{name}/project", source, install):
            yield venv


def _distribution(folder: str) -> str:
    return tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]["name"]
