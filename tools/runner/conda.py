"""Pythons that Debian does not package, from conda-forge."""

import os
import shutil
import subprocess
from pathlib import Path

from . import MissingError, cached, say


def environment(name: str, *arguments: str) -> Path:
    """The prefix `name`. The first call makes it, with `arguments` for `micromamba create`."""

    def create(prefix: Path) -> None:
        if not shutil.which("micromamba"):
            raise MissingError(
                "micromamba is not on PATH, and it takes that to get a Python from conda-forge"
            )
        say(f"Installing {' '.join(arguments)} from conda-forge into {prefix}")
        command = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        command += ["--override-channels", "--channel", "conda-forge", *arguments]
        # Its downloads lie beside the prefixes, which link to them.
        env = {**os.environ, "MAMBA_ROOT_PREFIX": str(prefix.with_name("mamba"))}
        subprocess.run(command, env=env, check=True)

    with cached(name, arguments, create) as prefix:
        return prefix


def python(version: str) -> Path:
    return environment(f"python-{version}", f"python={version}", "pip") / "bin/python"
