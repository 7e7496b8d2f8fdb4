"""The root-owned copy of the fork server: what it consists of, and whether this caller should use it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from ....errors import BackendUnavailableError
from ....linux import lsm
from .. import bundle
from .client import MODULES

HOME = "/usr/local/libexec/isolate"
# A link to the one runsc that may keep its capabilities.
RUNSC_LINK = f"{HOME}/runsc"

_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_ENTRY = "backends.support.launcher.trusted"


@functools.cache
def sources() -> dict[str, str]:
    """The text of each file, by its path in the launcher's directory."""
    return {
        name.replace(".", "/") + ("/__init__.py" if is_package else ".py"): source
        for name, (is_package, source, _) in bundle.modules(*MODULES, _ENTRY).items()
    }


@functools.cache
def directory() -> str:
    """Named after the code, so that each release finds its own."""
    return f"{HOME}/{hashlib.sha256(repr(sorted(sources().items())).encode()).hexdigest()[:12]}"


def script(env: str, python: str) -> str:
    """All in its first line. An interpreter would open the script by name, which a link could redirect."""
    code = f"import sys; sys.path.append('{directory()}'); import _isolate.{_ENTRY} as t; t.main()"
    return f'#!{env} -S -i {python} -IBS -Xutf8 -c "{code}"\n'


def find() -> str | None:
    """The launcher, if root has installed this release's and the caller may need it."""
    if os.geteuid() == 0 or not os.path.isdir(HOME) or not lsm.has_apparmor():
        return None
    with contextlib.suppress(OSError):
        if _RESTRICTION.read_text().strip() == "0":
            return None
    launcher = f"{directory()}/launcher"
    return launcher if os.path.exists(launcher) else None


def check_runsc(path: str) -> None:
    if find() and os.path.realpath(RUNSC_LINK) != path:
        raise BackendUnavailableError(
            f"On this host, sandboxes start through the installed launcher, which may not run {path}.",
            f"As root, run `isolate mac install launcher --runsc {path}`. It has to be a file that only "
            "root can change.",
        )
