"""What `tests/run` and `noxfile.py` need from the machine. Standard library only: it runs before any venv."""

from pathlib import Path

# Outside the checkout, and readable by every account that runs tests.
CACHE = Path("/var/cache/isolate-tests")
# Programs elsewhere, such as under a home directory, are out of reach of sandboxes and other accounts.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The programs of packages that are unpacked instead of installed.
DAEMON_ROOT = CACHE / "daemons"
DAEMON_PATH = f"{SYSTEM_PATH}:{DAEMON_ROOT}"


def say(message: str) -> None:
    print(f"tests > {message}", flush=True)
