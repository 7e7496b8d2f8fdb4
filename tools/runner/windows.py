"""A Python for Windows, under Wine. It shows what works there, and says nothing about any wall."""

import contextlib
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from . import SYSTEM_PATH, cached, conda, locked, packages, say

VERSION = "3.12"
_PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"


def _environment(prefix: Path) -> dict[str, str]:
    return {
        "PATH": SYSTEM_PATH,
        "HOME": str(prefix),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # Or Wine would try to download .NET and a browser, and would write menu entries.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
    }


@contextlib.contextmanager
def _serving(env: dict[str, str]) -> Iterator[None]:
    """One server for all the programs of the block. It ends with the block, and so do they."""
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        subprocess.run(["wineserver", "--persistent=60"], env=env, check=True, **quiet)
        # Wine's services inherit the streams of the first program, whose reader would wait for them.
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=env, check=True, **quiet)
        yield
    finally:
        subprocess.run(["wineserver", "--kill"], env=env)
        subprocess.run(["wineserver", "--wait"], env=env, check=True)


def _install_wine() -> None:
    if not shutil.which("wine", path=SYSTEM_PATH):
        say("Installing system packages: wine wine64")
        packages.update_lists()
        packages.as_root(*packages.APT, "install", "--yes", "--no-install-recommends", "wine", "wine64")


def prepare() -> tuple[list[str], dict[str, str]]:
    """Install what is missing. Return the command that runs Python, and its environment."""
    python = conda.environment("python-windows", "--platform=win-64", f"python={VERSION}")
    _install_wine()
    project = tomllib.loads(_PYPROJECT.read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["audit"], *extras["client"]]

    def install(site: Path) -> None:
        # Unlike pip, uv judges a requirement's markers for the platform that it installs for.
        target = ["--python-platform=windows", f"--python-version={VERSION}", f"--target={site}"]
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary=:all:"]
        subprocess.run([*uv, *target, *requirements], check=True)

    def boot(prefix: Path) -> None:
        say(f"Making the Wine prefix {prefix}")
        prefix.mkdir()
        with _serving(_environment(prefix)):
            pass

    with (
        cached("windows-packages", (VERSION, requirements), install) as site,
        cached("wine", packages.installed_version("wine"), boot) as prefix,
    ):
        path = ";".join(f"Z:{folder}" for folder in (_PYPROJECT.parent, site))
        env = {**_environment(prefix), "PYTHONPATH": path, "WINEPATH": f"Z:{python}/Library/bin"}
        return ["wine", str(python / "python.exe")], env


@contextlib.contextmanager
def running() -> Iterator[tuple[list[str], dict[str, str]]]:
    """What `prepare` returns, with Wine's server up until the block ends."""
    command, env = prepare()
    with locked(Path(env["WINEPREFIX"] + "-server")), _serving(env):
        yield command, env
