"""Let root run Python on this checkout as an ordinary user.

That user may be unable to read root's Python, the checkout or pip's settings. So root builds a venv
from the system's Python, and hands over a copy of the checkout.
"""

import contextlib
import functools
import hashlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import COMPILE, SYSTEM_PATH, cached, say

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


def working_files() -> list[str]:
    listing = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"])
    return sorted(
        name for name in os.fsdecode(listing).split("\0") if os.path.isfile(name) or os.path.islink(name)
    )


def fingerprint(*prefixes: str) -> str:
    """It changes with any working file whose path starts with one of `prefixes`."""
    digest = hashlib.sha256()
    for name in working_files():
        if name.startswith(prefixes):
            content = os.readlink(name) if os.path.islink(name) else Path(name).read_bytes()
            digest.update(repr((name, os.lstat(name).st_mode, content)).encode())
    return digest.hexdigest()


def copy_checkout(target: Path) -> None:
    """Copy the history and the working files, but neither what git ignores nor its configuration."""
    # Hard links would share their new owner with the checkout.
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", "--no-hardlinks", ".", target], check=True)
    subprocess.run(["git", "-C", target, "read-tree", "HEAD"], check=True)
    for name in working_files():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, target / name, follow_symlinks=False)


def _hand_over(copy: Path) -> None:
    copy_checkout(copy)
    subprocess.run(["chown", "--recursive", "--no-dereference", f"{USER}:", copy], check=True)


@contextlib.contextmanager
def start_python(
    venv: Path, args: Sequence[str], env: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `python ARGS` of `venv` as the user. Sessions share a copy of the checkout, and its bytecode."""
    user = account()
    recipe = user.pw_uid, subprocess.check_output(["git", "rev-parse", "HEAD"]), fingerprint("")
    with cached("checkout", recipe, _hand_over) as copy:
        inherited = {
            key: value for key, value in os.environ.items() if key == "CI" or key.startswith(INHERITED)
        }
        identity = {"HOME": user.pw_dir, "USER": USER, "LOGNAME": USER, "PATH": f"{venv}/bin:{SYSTEM_PATH}"}
        start = functools.partial(
            subprocess.Popen,
            cwd=copy,
            env={**inherited, **identity, **env},
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Root's terminal is not the user's to control.
        )
        start([venv / "bin/python", *COMPILE]).wait()
        process = start([venv / "bin/python", *args])
        try:
            yield process
        finally:
            stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Pass on an interruption, which does not reach another session, and allow time to clean up."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
