"""pip, resolving for another Python and unable to build: `python -I guarded_pip.py MARKERS STUBS ARGS...`.

`--only-binary` is not enough, since pip still builds a dependency that a wheel names by its URL. And
`--python-version` picks wheels, but leaves environment markers to be judged by the Python that runs pip.
"""

from __future__ import annotations

import json
import os
import re
import runpy
import site
import sys
from typing import Any

# `main` patches pip's insides, which it may change in any release. pyproject.toml has the same bounds.
OLDEST, FIRST_UNTRIED = (23, 3), (26, 4)
_STARTS_A_PROGRAM = ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.spawn", "os.system")


def _forbid_programs(event: str, arguments: tuple[Any, ...]) -> None:
    """Every build, and every version control command, is a program that pip starts."""
    if event in _STARTS_A_PROGRAM and os.path.basename(arguments[0]) != "keyring":
        raise PermissionError("isolate installs only wheels from an index, and builds nothing on the host")


def _check_version() -> None:
    try:
        from pip import __version__ as version
    except ImportError:
        version = "none"
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < FIRST_UNTRIED:
        wanted = "pip>={}.{},<{}.{}".format(*OLDEST, *FIRST_UNTRIED)
        sys.exit(f"ERROR: isolate needs '{wanted}' in {sys.executable}, which has {version}. Install that.")


def main(markers: str, stubs: str, *arguments: str) -> None:
    _check_version()
    from pip._vendor.packaging import markers as pips_markers

    environment = json.loads(markers)
    pips_markers.default_environment = lambda: environment.copy()
    # What counts as installed is what the guest has, and not what the caller has.
    sys.path[:] = [*(path for path in sys.path if not path.startswith(tuple(site.getsitepackages()))), stubs]
    sys.argv = ["pip", *arguments]
    sys.addaudithook(_forbid_programs)
    runpy.run_module("pip", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
