"""The guest's part of an install, run by its own Python (3.8 or later) as `python -I -c`."""

from __future__ import annotations

import csv
import glob
import json
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig

# PYTHONPATH does not have .pth files read. This does, and then runs the module that it stands in front of.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, site, sys
here = os.path.dirname(__file__)
site.addsitedir(here)
spec = importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != here])
if spec:
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""

# The two ways in which an installer names a Python at the head of a program. The second is for odd paths.
_SHEBANG = re.compile(rb"#!/\S*/python[\d.]*t?\n|#!/bin/sh\n'''exec' .*python.* \"\$0\" \"\$@\"\n' '''\n")


def describe(directory: str, **more: object) -> None:
    """Print what decides which wheels fit, and what is installed already."""
    installed: dict[str, str] = {}
    for place in [directory, *sys.path]:
        # It finds nothing in a directory that is absent or shut, as an editable install's source may be.
        for entry in map(os.path.basename, glob.glob(f"{glob.escape(place)}/*-info")):
            match = re.fullmatch(r"([^-]+)-([^-]+)(-py[\d.]+)?\.(dist|egg)-info", entry)
            if match:
                installed.setdefault(_normal(match[1]), match[2])
    facts = {
        "executable": sys.executable,
        "implementation": sys.implementation.name,
        "version": "{}.{}.{}".format(*sys.version_info),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "machine": platform.machine(),
        "libc": _libc(),
        "installed": installed,
    }
    json.dump({**facts, **more}, sys.stdout)


def adopt(directory: str) -> None:
    """After a restore: have the programs run on this Python, and print what each package needs."""
    for path in glob.glob(f"{glob.escape(directory)}/bin/*"):
        if os.path.isfile(path) and not os.path.islink(path):
            _repoint(path)
    needs = {}
    for name, entry in _distributions(directory).items():
        pythons = _fields(f"{directory}/{entry}/METADATA", "Requires-Python")
        needs[name] = [_fields(f"{directory}/{entry}/WHEEL", "Tag"), ",".join(pythons)]
    describe(directory, needs=needs)


def _repoint(path: str) -> None:
    head = f"#!{sys.executable}\n"
    if " " in sys.executable or len(head) > 127:
        head = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''\n"
    with open(path, "rb") as file:
        match = _SHEBANG.match(file.read(4096))
        if not match or match[0] == os.fsencode(head):
            return
        file.seek(match.end())
        with open(f"{path}.new", "wb") as new:
            new.write(os.fsencode(head))
            shutil.copyfileobj(file, new)
    shutil.copymode(path, new.name)
    os.replace(new.name, path)


def _fields(path: str, name: str) -> list[str]:
    if not os.path.isfile(path):
        return []
    with open(path, encoding="utf-8", errors="replace") as file:
        headers = file.read(1024 * 1024).partition("\n\n")[0]
    return re.findall(rf"^{name}: *(.*\S)", headers, re.MULTILINE)


def _libc() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (OSError, ValueError):
        pass
    import subprocess

    for loader in glob.glob("/lib/ld-musl-*.so.1"):
        version = re.search(
            r"Version (\d+\.\d+)", subprocess.run([loader], capture_output=True, text=True).stderr
        )
        if version:
            return f"musl {version[1]}"
    return ""


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _distributions(directory: str) -> dict[str, str]:
    entries = (entry for entry in os.listdir(directory) if entry.endswith(".dist-info"))
    return {_normal(entry.partition("-")[0]): entry for entry in entries}


def merge(directory: str, staging: str) -> None:
    """Move the files in `staging`/new into place, over older versions. If that fails, all is put back."""
    new = f"{staging}/new"
    if glob.glob(f"{new}/*.pth"):
        with open(f"{new}/sitecustomize.py", "x") as file:
            file.write(_SITECUSTOMIZE)
    arriving = [
        os.path.relpath(os.path.join(parent, name), new)
        for parent, _, names in os.walk(new)
        for name in names
    ]
    present = _distributions(directory)
    leaving = list(arriving)
    for name in _distributions(new).keys() & present.keys():
        leaving += _recorded(directory, present[name])
    moves = [(f"{directory}/{path}", f"{staging}/old/{path}") for path in dict.fromkeys(leaving)]
    moves = [move for move in moves if os.path.isfile(move[0]) or os.path.islink(move[0])]
    moves += [(f"{new}/{path}", f"{directory}/{path}") for path in arriving]
    done = []
    try:
        # This also removes directories that it empties, which would pass for namespace packages.
        for source, target in moves:
            os.renames(source, target)
            done.append((target, source))
    except BaseException:
        for source, target in reversed(done):
            os.renames(source, target)
        raise
    shutil.rmtree(staging, ignore_errors=True)  # it has gone already, unless old files are in it


def _recorded(directory: str, distribution: str) -> list[str]:
    """The files of an installed distribution, with the bytecode that has been made of them since."""
    paths = glob.glob(f"{directory}/{glob.escape(distribution)}/**", recursive=True)
    if os.path.isfile(f"{directory}/{distribution}/RECORD"):
        with open(f"{directory}/{distribution}/RECORD", newline="", encoding="utf-8") as file:
            paths += (os.path.normpath(os.path.join(directory, row[0])) for row in csv.reader(file) if row)
    for parent, name in [os.path.split(glob.escape(path)) for path in paths if path.endswith(".py")]:
        paths += glob.glob(f"{parent}/__pycache__/{name[:-3]}.*.pyc")
    return [os.path.relpath(path, directory) for path in paths if path.startswith(f"{directory}/")]


if __name__ == "__main__":
    try:
        if sys.argv[1] == "merge":
            merge(*sys.argv[2:])
        else:
            (adopt if sys.argv[1] == "adopt" else describe)(sys.argv[2])
    except OSError as error:
        sys.exit(str(error))
