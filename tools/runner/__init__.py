"""What `tests/run` and `noxfile.py` need from the machine. Standard library only: it runs before any venv."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

# Outside the checkout, and readable by every account that runs tests.
CACHE = Path("/var/cache/isolate-tests")
# Programs elsewhere, such as under a home directory, are out of reach of sandboxes and other accounts.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The programs of packages that are unpacked instead of installed.
DAEMON_ROOT = CACHE / "daemons"
DAEMON_PATH = f"{SYSTEM_PATH}:{DAEMON_ROOT}"
# Sandboxes and the lab see the package read-only, so each of them would compile it anew.
COMPILE = ("-m", "compileall", "-q", "isolate")


class MissingError(Exception):
    """The machine lacks something that the runner does not install."""


def say(message: str) -> None:
    print(f"tests > {message}", flush=True)


def own_cache() -> Path:
    """CACHE for root, who alone can write there."""
    return CACHE if os.geteuid() == 0 else Path.home() / ".cache/isolate-tests"


def _lock(file: IO[str], kind: int) -> None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        say(f"Waiting for another run that holds {file.name}")
        fcntl.flock(file, kind)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with open(f"{path}.lock", "w") as file:
        _lock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def cached(name: str, recipe: object, build: Callable[[Path], None]) -> Iterator[Path]:
    """The directory `name`, which `build` makes anew when `recipe` changes, but never while in use."""
    folder = own_cache() / name
    stamp = Path(f"{folder}.recipe")
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o022))  # Other accounts read what root makes.
        folder.parent.mkdir(parents=True, exist_ok=True)
        users = stack.enter_context(open(f"{folder}.users", "w"))
        with locked(folder):
            if not (folder.exists() and stamp.exists() and stamp.read_text() == repr(recipe)):
                _lock(users, fcntl.LOCK_EX)
                stamp.unlink(missing_ok=True)
                if folder.exists():
                    shutil.rmtree(folder)
                build(folder)
                stamp.write_text(repr(recipe))
            _lock(users, fcntl.LOCK_SH)
        yield folder
