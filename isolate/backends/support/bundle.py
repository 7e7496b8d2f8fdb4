"""Our code, packed for an interpreter that cannot import it: the guest's, and the fork server's.

The interpreter is started as `python -c LOADER module:function FD`, and reads the bundle from that
descriptor. The modules arrive as the package `_isolate`, which leaves the name `isolate` to the user.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import marshal
import sys
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import IO, Any

_ROOT = __name__.partition(".")[0]

# Many images have no .pyc files, and would compile `__future__` at each start. Hence the stand-in.
# An agent needs the real one, for late packages in a root that has no Python.
# gVisor copies all of a forked process's memory, so what has been loaded is let go, and so is a bundle
# without sources, which no new Python will ask for.
# Once glibc has freed the block of 1 MiB, it stops mapping and unmapping a buffer for each large read.
_LOADER = """\
import marshal, os, sys
if sys.path[:1] == [""]: del sys.path[0]
def fill(view):
    while view: view = view[os.readv(int(sys.argv[2]), [view]) or sys.exit(1):]
size = bytearray(4)
fill(memoryview(size))
bundle = bytearray(4 + int.from_bytes(size, "big"))
bundle[:4] = size
fill(memoryview(bundle)[4:])
if sys.argv[2] != "0": os.close(int(sys.argv[2]))
loader, version, modules = marshal.loads(memoryview(bundle)[4:])
if modules["_isolate"][1] is None: bundle = None
class Finder:
    def find_spec(self, name, path, target=None, modules=modules, spec=type(os.__spec__)):
        if name in modules: return spec(name, self, is_package=modules[name][0])
    def create_module(self, spec): pass
    def exec_module(self, module):
        _, source, code = modules.pop(module.__name__)
        same = source is None or version == sys.hexversion
        exec(marshal.loads(code) if same else compile(source, module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Finder())
module, function = ("_isolate." + sys.argv[1]).split(":")
future = type(sys)("__future__")
future.annotations = None
if module.endswith(".interpreter"): sys.modules.setdefault("__future__", future)
__import__(module)
if sys.modules.get("__future__") is future: del sys.modules["__future__"]
del sys.meta_path[0]
bytes(1 << 20)
vars(sys.modules["_isolate"]).update(bundle=bundle, loader=loader)
os._exit(getattr(sys.modules[module], function)())
"""
# On one line, so that it does not swamp the guest's `ps`.
LOADER = f"exec({_LOADER!r})"


def command(python: Sequence[str], entry: str, fd: int = 0) -> list[str]:
    return [*python, "-c", LOADER, entry, str(fd)]


@functools.cache
def pack(*more: str, sources: bool = True) -> bytes:
    """`sources` are half of it. Without them, the agent cannot start a new Python for the workload."""
    found = {
        name: (is_package, text if sources else None, code)
        for name, (is_package, text, code) in modules(*more).items()
    }
    # Version 2 of the format can be read by every Python 3.
    body = marshal.dumps((LOADER, sys.hexversion, found), 2)
    return len(body).to_bytes(4, "big") + body


@functools.cache
def pack_late(package: str) -> bytes:
    """A package that few calls need, and which those bring with them. See `guest.late`."""
    found = {f"_isolate.{name}": _load(f"{_ROOT}.{name}") for name in _members(package)}
    return marshal.dumps((sys.hexversion, found), 2)


@contextlib.contextmanager
def as_file(*more: str) -> Iterator[IO[bytes]]:
    """The bundle, for a helper's stdin. Unlike with a pipe, the caller need not wait while it is read."""
    from ...shared import libc  # only Linux has it, and a remote engine takes bundles from any OS

    with open(libc.memfd_create("bundle"), "w+b") as file:
        file.write(pack(*more))
        file.seek(0)
        yield file


def modules(*more: str) -> dict[str, tuple[bool, str, bytes]]:
    """The shared code, the guest, and the modules named in `more`. Their parent packages are left empty."""
    names = [*_members("shared"), *_members("guest"), *more]
    found: dict[str, tuple[bool, str, bytes]] = {}
    for name in names:
        parts = name.split(".")
        for depth in range(len(parts)):
            parent = ".".join(["_isolate", *parts[:depth]])
            found.setdefault(parent, (True, "", marshal.dumps(compile("", parent, "exec"))))
        found[f"_isolate.{name}"] = _load(f"{_ROOT}.{name}")
    return found


@functools.cache
def _members(package: str) -> list[str]:
    # Not pkgutil's listing, which is empty if descriptors run out just then, and would be cached so.
    names = sorted(
        f"{package}.{entry.name.removesuffix('.py')}"
        for entry in resources.files(f"{_ROOT}.{package}").iterdir()
        if entry.name != "__init__.py" and (entry.name.endswith(".py") or (entry / "__init__.py").is_file())
    )
    # Inside, only the type checker imports the messages' definitions, and nothing checks them.
    return [package, *(name for name in names if name not in ("shared.messages", "shared.checking"))]


@functools.cache
def _load(name: str) -> tuple[bool, str, bytes]:
    spec: Any = importlib.util.find_spec(name)
    return (
        spec.loader.is_package(name),
        spec.loader.get_source(name),
        marshal.dumps(spec.loader.get_code(name)),
    )
