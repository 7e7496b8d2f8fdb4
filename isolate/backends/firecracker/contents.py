"""Which of the host's files go on the root disk: the caller's Python, and the common shell tools."""

from __future__ import annotations

import functools
import glob
import os
import re
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence

import attrs

from ...errors import BackendUnavailableError, PolicyError
from ...plan.host import SYSTEM_PATH, host_userland, links_along
from ...plan.layout import AnyMount, Bind, Entry, ancestors, is_within

_PROGRAMS = """
    sh bash env [ arch b2sum base32 base64 basename cat chgrp chmod chown cksum comm cp csplit cut date dd
    df dirname du echo expand expr factor false fmt fold groups head hostname id install join kill link ln
    ls md5sum mkdir mkfifo mknod mktemp mv nice nl nohup nproc numfmt od paste printenv printf pwd readlink
    realpath rm rmdir seq sha1sum sha256sum sha512sum shuf sleep sort split stat stdbuf stty sum sync tac
    tail tee test timeout touch tr true truncate tsort tty uname unexpand uniq unlink wc whoami yes
    find xargs grep egrep fgrep sed awk diff cmp patch file which less more clear tput column rev hexdump
    tar gzip gunzip zcat bzip2 bunzip2 xz unxz zstd zip unzip
    ps pgrep pkill pidof top free uptime watch flock getopt setsid script mount findmnt getent getconf ldd
    adduser addgroup deluser useradd userdel usermod groupadd groupdel passwd gpasswd chfn su runuser
    ip ss git curl wget jq make perl node nodejs
"""
# What those programs read, run or load by name.
_DATA = """
    /usr/lib*/git-core /usr/share/git-core /usr/lib/*/perl-base /usr/lib/*/perl /usr/share/perl
    /usr/lib*/perl5 /usr/share/perl5 /usr/share/nodejs /usr/libexec/coreutils /usr/lib/file
    /usr/share/misc/magic* /usr/lib/locale/C.* /usr/lib/terminfo /usr/share/terminfo/[dlstvx]
    /usr/share/zoneinfo /usr/lib/ssl /usr/share/ca-certificates /usr/lib/*/ossl-modules
    /usr/lib/*/libgcc_s.so.1 /usr/lib64/libgcc_s.so.1 /usr/lib/*/libnss_files.so.2 /usr/lib/*/libnss_dns.so.2
    /usr/lib*/security/pam_deny.so /usr/lib*/security/pam_permit.so /usr/lib*/security/pam_rootok.so
    /usr/lib/*/security/pam_deny.so /usr/lib/*/security/pam_permit.so /usr/lib/*/security/pam_rootok.so
"""
_LIBRARY = re.compile(rb"^\t(?:\S+ => )?(/.*) \(0x", re.MULTILINE)
_FILES_AT_ONCE = 200


@attrs.frozen
class Selection:
    """One disk's files: the trees at `tops` without the `omitted` ones, and all that those link to.

    `identity` tells it from other selections of its kind that should be cached side by side.
    """

    kind: str
    tops: tuple[str, ...]
    omitted: frozenset[str] = frozenset()
    identity: tuple[str, ...] = ()

    @property
    def is_read_only(self) -> bool:
        return all(os.statvfs(top).f_flag & os.ST_RDONLY for top in self.tops if not os.path.islink(top))

    def glance(self) -> Iterator[tuple[str, os.stat_result]]:
        """The tops, with the names in each directory among them. Those of packages hold their versions."""
        for top in self.tops:
            status = os.lstat(top)
            names = set(os.listdir(top)) - {"__pycache__"} if stat.S_ISDIR(status.st_mode) else ()
            yield "/".join([top, *sorted(names)]), status

    def walk(self, *, with_bytecode: bool) -> Iterator[tuple[str, os.stat_result]]:
        omitted = self.omitted
        waiting = list(self.tops)
        while waiting:
            path = waiting.pop()
            try:
                status = os.lstat(path)
                names = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else ()
            except (FileNotFoundError, PermissionError):
                continue
            yield path, status
            for name in names:
                if (with_bytecode or name != "__pycache__") and (child := f"{path}/{name}") not in omitted:
                    waiting.append(child)


def selections(extra: Sequence[str]) -> list[Selection]:
    """Three disks, so that installing a package or making another venv rebuilds only the last."""
    binds = [part.source for part in host_userland().parts if isinstance(part, Bind)]
    base, library = os.path.realpath(sys.base_prefix), os.path.realpath(sysconfig.get_path("stdlib"))
    packages = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    own_packages = [os.path.realpath(path) for path in site.getsitepackages([sys.base_prefix])]

    system = [*_programs(), *(path for pattern in _DATA.split() for path in glob.glob(pattern))]
    system += [library, base_python(), *map(_find, extra)]
    if base != "/usr":
        system += (f"{base}/{part}" for part in ("lib", "lib64", "libexec", "share/terminfo", "ssl"))
    unused = [*own_packages, f"{library}/test", *glob.glob(f"{glob.escape(library)}/config-*")]
    unused += ("/usr/share/zoneinfo/posix", "/usr/share/zoneinfo/right")

    prefix = os.path.realpath(sys.prefix)
    # Under each of its names, so that `python` and `python3` share a disk.
    names = ("python", "python3", f"python{sysconfig.get_python_version()}")
    environment = [*packages, sys.executable]
    environment += (f"{os.path.dirname(sys.executable)}/{name}" for name in names)
    if prefix == "/usr":
        environment.append("/usr/local/bin")  # where pip puts the scripts of a system's Python
    elif prefix == base:
        environment += (f"{base}/{part}" for part in ("bin", "share"))
    else:
        environment += (path for path in binds if is_within(path, prefix))
        environment += (f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
    return [
        Selection("system", _shown(system), frozenset(unused), tuple(extra)),
        Selection("settings", _shown(path for path in binds if is_within(path, "/etc"))),
        Selection("environment", _shown(environment)),
    ]


def _programs() -> Iterator[str]:
    wanted = set(_PROGRAMS.split())
    for directory in filter(os.path.isdir, SYSTEM_PATH.split(":")):
        found = wanted.intersection(os.listdir(directory))
        wanted -= found
        yield from (f"{directory}/{name}" for name in found)


def base_python() -> str:
    """The interpreter that the system's disk has."""
    return os.path.realpath(f"{sys.base_prefix}/bin/python{sysconfig.get_python_version()}")


def _find(name: str) -> str:
    path = name if "/" in name else shutil.which(name, path=SYSTEM_PATH)
    if not path or not os.path.exists(path) or not enclosing_bind(os.path.realpath(path)):
        raise PolicyError(
            f"Firecracker.include: {name!r} is neither a program of the system nor a path beneath /usr. "
            "Install it there, or use a Mount."
        )
    return os.path.abspath(path)


def enclosing_bind(path: str) -> Bind | None:
    """The disk may hold only what the other backends show too."""
    mounts = _system_mounts()
    innermost = next((mounts[place] for place in (path, *ancestors(path)) if place in mounts), None)
    return innermost if isinstance(innermost, Bind) else None


@functools.cache
def _system_mounts() -> dict[str, AnyMount]:
    return {part.path: part for part in host_userland().parts if not isinstance(part, Entry)}


def _shown(paths: Iterable[str]) -> tuple[str, ...]:
    """The real path of each, and the links on the way to it. Those in /etc come with the settings."""
    found = set()
    for path in paths:
        if os.path.exists(path) and enclosing_bind(real := os.path.realpath(path)):
            found.add(real)
            links = links_along(path) if real != path else ()
            found.update(link.path for link in links if not is_within(link.path, "/etc"))
    return tuple(sorted(found))


def needed_by(selection: Selection, members: dict[str, os.stat_result]) -> tuple[str, ...]:
    """The files outside a selection that its links lead to, and the libraries that its programs load."""
    links = (path for path, status in members.items() if stat.S_ISLNK(status.st_mode))
    # /etc/alternatives leads to much that is not on the disk, and should not bring it in.
    targets = () if selection.kind == "settings" else _shown(filter(os.path.isfile, links))
    candidates = [p for p, status in members.items() if status.st_mode & 0o100 or ".so" in p]
    needed = {*targets, *_shown(libraries([*candidates, *targets]))} - members.keys()
    return tuple(sorted(path for path in needed if not is_within(path, "/etc")))


def libraries(paths: Iterable[str]) -> set[str]:
    """The shared libraries that the programs among `paths` load, as the system's loader finds them."""
    programs = list(filter(_is_program, paths))
    found: set[str] = set()
    for start in range(0, len(programs), _FILES_AT_ONCE):
        argv = [tool("ldd", "libc-bin"), *programs[start : start + _FILES_AT_ONCE]]
        done = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, env={}, check=False)
        found.update(map(os.fsdecode, _LIBRARY.findall(done.stdout)))
    return found


def _is_program(path: str) -> bool:
    if os.path.islink(path) or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb", buffering=0) as file:
        return file.read(4) == b"\x7fELF"


def tool(name: str, package: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:{SYSTEM_PATH}")
    if path is None:
        raise BackendUnavailableError(
            f"The firecracker backend needs {name}, which is not on PATH.", f"Install the package {package}."
        )
    return path
