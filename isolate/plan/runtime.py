"""The caller's interpreter, made to run the agent in an image that may have no Python, or another libc."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import stat
import subprocess
import sys
import sysconfig

import attrs

from ..errors import BackendUnavailableError
from .layout import Bind
from .skeleton import PRIVATE

_HOME = f"{PRIVATE}/runtime"
# The extension modules that the agent imports, where they are not built in.
_EXTENSIONS = ("_ctypes", "_socket", "_struct", "fcntl", "resource", "select")
_LIBRARY = re.compile(r"^\s*(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


@attrs.frozen
class Runtime:
    """`command` starts the interpreter, with the standard library alone, once `binds` are mounted."""

    binds: tuple[Bind, ...]
    command: tuple[str, ...]


@functools.cache
def portable_runtime() -> Runtime:
    executable = os.path.realpath(sys.executable)
    specs = filter(None, map(importlib.util.find_spec, _EXTENSIONS))
    extensions = [spec.origin for spec in specs if spec.origin and spec.has_location]
    # Python finds its library by this layout, relative to its executable.
    library = sysconfig.get_path("stdlib")
    python = f"{_HOME}/bin/python"
    sources = {python: executable, f"{_HOME}/{sys.platlibdir}/{os.path.basename(library)}": library}
    loader = []
    for name, path in _LIBRARY.findall(_list_libraries([executable, *extensions])):
        inside = f"{_HOME}/shared/{os.path.basename(name or path)}"
        sources[inside] = path
        if os.path.basename(path).startswith("ld"):
            loader = [inside, "--library-path", f"{_HOME}/shared"]
    binds = tuple(_bind(inside, os.path.realpath(source)) for inside, source in sources.items())
    return Runtime(binds, (*loader, python, "-I", "-S", "-X", "utf8"))


def _bind(inside: str, source: str) -> Bind:
    mode = os.stat(source).st_mode
    return Bind(inside, source, stat.S_ISDIR(mode), as_sandbox=not mode & stat.S_IROTH)


def _list_libraries(files: list[str]) -> str:
    try:
        # It fails for a static executable, which needs no library.
        done = subprocess.run(["ldd", *files], capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailableError(
            f"Cannot tell which libraries Python needs in an image: {error}.",
            "Install ldd, which comes with the C library (package libc-bin).",
        ) from None
    return os.fsdecode(done.stdout)
