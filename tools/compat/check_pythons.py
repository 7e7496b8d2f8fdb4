"""Each way of having Python, as the caller. A way that this machine lacks is skipped, with the reason."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from isolate.backends.landlock.places import closed_to_others
from tests import host
from tests.waiting import seconds

VERSIONS = ("3.11", "3.12", "3.13")
PROJECT = {
    "pyproject.toml": '[project]\nname = "own"\nversion = "1"\n'
    '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n',
    "own/__init__.py": "ANSWER = 42",
}
# The same interpreter, with its compiled modules and the libraries behind them, by every way in.
CALLER = """
    same = "import sys; print(sys.version, sys.prefix)"
    with Sandbox(backend, mounts=[Mount(path) for path in {mounts!r}]) as sb:
        results = [sb.run(same), sb.run(same, fresh=True)]
        results += [sb.exec([name, "-c", same]) for name in ("python", "python3")]
        for result in results:
            assert result.check().stdout == f"{{sys.version}} {{sys.prefix}}\\n", result
        sb.run("import bz2, ctypes, hashlib, lzma, sqlite3, ssl, zlib; ssl.create_default_context()").check()
        sb.run("import multiprocessing; spawn = multiprocessing.get_context('spawn')")
        assert sb.run("spawn.Pool(1).map(abs, [-1])").check().value == [1]
        assert sb.run("import asyncio; await asyncio.sleep(0, 42)").value == 42
        assert sb.run("import time; time.sleep(300)", timeout=0.5).reason == "timeout"
        if {has_package!r}:
            assert sb.run("import own; own.ANSWER").check().value == 42
            sb.exec(["python", "-c", "import own"]).check()
    if {mounts!r}:
        with Sandbox(backend) as sb:
            assert sb.run("import own").error.name == "ModuleNotFoundError"
"""

pytestmark = pytest.mark.timeout(seconds(600))


def run(*argv):
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)


def tool(name):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not on PATH")


def find_system(version):
    return shutil.which(f"python{version}", path="/usr/bin:/usr/local/bin")


def find_pyenv(version):
    root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    return next(root.glob(f"versions/{version}.*/bin/python"), None)


def base(version):
    found = find_pyenv(version) or find_system(version)
    return found or pytest.skip(f"neither pyenv nor the system has Python {version}")


def install(python, place, *options):
    run(tool("uv"), "pip", "install", "--quiet", "--python", python, *options, host.plant(place, PROJECT))
    return python


def system(version, place):
    return find_system(version) or pytest.skip(f"the system has no python{version}")


def pyenv(version, place):
    return find_pyenv(version) or pytest.skip(f"pyenv has no Python {version}")


def venv(version, place, name="venv", options=()):
    run(base(version), "-m", "venv", "--without-pip", place / name)
    return install(place / name / "bin/python", place / "project", *options)


def uv(version, place):
    run(tool("uv"), "venv", "--quiet", "--python", base(version), place / ".venv")
    return install(place / ".venv/bin/python", place / "project")


def conda(version, place):
    channel = "--override-channels", "--channel=conda-forge"
    run(tool("micromamba"), "create", "--yes", "--prefix", place / "conda", *channel, f"python={version}")
    return install(place / "conda/bin/python", place / "project")


WAYS = {
    "system": system,
    "pyenv": pyenv,
    "venv": venv,
    "uv": uv,
    "conda": conda,
    "editable": functools.partial(venv, options=["--editable"]),
    "spaces": functools.partial(venv, name="my projects/an env"),
}


@pytest.fixture(scope="session")
def environment():
    """Makes each once, for all backends."""
    with tempfile.TemporaryDirectory(prefix="pythons-") as top:
        os.chmod(top, 0o755)

        @functools.cache
        def make(way, version):
            (place := Path(top, way + version)).mkdir(exist_ok=True)
            return WAYS[way](version, place), place

        yield make


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("way", WAYS)
def test_a_caller(backend, environment, way, version):
    python, place = environment(way, version)
    if backend == "landlock" and os.geteuid() == 0 and closed_to_others(os.path.realpath(python)):
        pytest.skip("landlock refuses a root caller whose Python is closed to other users")
    mounts = [str(place / "project")] if way == "editable" else []
    script = CALLER.format(mounts=mounts, has_package=(place / "project").exists())
    # It finds isolate's own dependencies in this environment, but not this environment's standard library.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    host.output_of(backend, script, python=python, path=libraries)
