"""Let root run Python on this checkout as an ordinary user.

That user may be unable to read root's Python, the checkout or pip's settings. So root builds a venv
from the system's Python, and hands over a copy of the checkout.
"""

import contextlib
import fcntl
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import CACHE, SYSTEM_PATH, say

USER = "isolate-test"
# The prefixes of the variables that the user inherits. The rest of root's environment may hold secrets.
INHERITED = ("ISOLATE_", "PYTEST_", "HYPOTHESIS_", "OPENBLAS_", "LANG", "LC_", "TERM", "TZ")


def account() -> pwd.struct_passwd:
    tables = Path("/etc/subuid"), Path("/etc/subgid")
    try:
        entry = pwd.getpwnam(USER)
    except KeyError:
        say(f"Creating the account {USER}, with subordinate ids (`userdel --remove {USER}` removes it)")
        for table in tables:
            table.touch()  # useradd allots ids only in tables that exist.
        subprocess.run(["/usr/sbin/useradd", "--create-home", "--shell", "/bin/sh", USER], check=True)
        entry = pwd.getpwnam(USER)
    for table in tables:
        if f"\n{USER}:" not in f"\n{table.read_text()}":
            sys.exit(f"{USER} has no ids in {table}. Add 65536 with usermod --add-subuids and --add-subgids.")
    return entry


def copy_checkout(target: Path) -> None:
    """Copy the history and the working files, but neither what git ignores nor its configuration."""
    # Hard links would share their new owner with the checkout.
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", "--no-hardlinks", ".", target], check=True)
    subprocess.run(["git", "-C", target, "read-tree", "HEAD"], check=True)
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"])
    for name in os.fsdecode(listing).split("\0"):
        if os.path.isfile(name) or os.path.islink(name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, target / name, follow_symlinks=False)


@contextlib.contextmanager
def locked(venv: Path) -> Iterator[None]:
    with open(venv.with_suffix(".lock"), "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another run that uses {venv}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def start_python(
    name: str,
    requirements: Sequence[str],
    args: Sequence[str],
    env: Mapping[str, str],
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `python ARGS` as the user, in the venv `name` with the project and `requirements` installed."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, os.umask(0o022))  # The user must be able to read what root makes.
        user = account()
        venv = CACHE / f"venv-{name}"
        CACHE.mkdir(exist_ok=True)
        stack.enter_context(locked(venv))
        # Not in TMPDIR, which may be root's alone.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="checkout-", dir=CACHE)))
        copy_checkout(copy)
        say(f"Installing into {venv}, for {USER}")
        if not (venv / "bin/pip").exists():
            subprocess.run(["/usr/bin/python3", "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-qq", copy, *requirements], check=True)
        subprocess.run(["chown", "--recursive", "--no-dereference", f"{USER}:", copy], check=True)
        inherited = {
            key: value for key, value in os.environ.items() if key == "CI" or key.startswith(INHERITED)
        }
        identity = {"HOME": user.pw_dir, "USER": USER, "LOGNAME": USER, "PATH": f"{venv}/bin:{SYSTEM_PATH}"}
        process = subprocess.Popen(
            [venv / "bin/python", *args],
            cwd=copy,
            env={**inherited, **identity, **env},
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Root's terminal is not the user's to control.
        )
        stack.callback(stop, process)
        yield process


def stop(process: subprocess.Popen[bytes]) -> None:
    """Pass on an interruption, which does not reach another session, and allow time to clean up."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
