"""The VM's read-only disks: built without privileges, shared between VMs, and kept up to date."""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import sys
from collections.abc import Iterable, Mapping

import attrs

from ...errors import printable
from ...host.etc_copy import EtcCopy
from ...plan.etc import current_copy
from ...plan.host import package_times
from ...plan.layout import ancestors
from ...plan.skeleton import SANDBOX_ID
from . import cache, contents, squashfs
from .contents import Selection

_NOBODY = 65534

# What this process has compared in full, and how the package directories looked then.
_compared: dict[tuple[object, ...], tuple[list[int], list[cache.Record]]] = {}


def root_disks(
    extra: tuple[str, ...], *, with_packages: bool = True, etc: EtcCopy | None = None
) -> list[cache.Record]:
    """The disks of the caller's environment, lowest layer first, built again if it has changed.

    Every file is looked at once in a process, and again whenever a package has been installed or removed.
    `etc` is the copy of /etc that a plan shows.
    """
    etc = etc or current_copy()
    copies = (etc.path,) if etc else ()
    times = package_times("/usr/bin", "/etc/ld.so.cache", *copies)
    key = cache.directory(), extra, with_packages
    seen, records = _compared.get(key, ([], []))
    if seen != times or not all(record.path("disk").exists() for record in records):
        wanted = (s for s in contents.selections(extra) if with_packages or s.kind != "environment")
        records = [
            _up_to_date(attrs.evolve(s, tops=s.tops + copies) if s.kind == "settings" else s) for s in wanted
        ]
        _compared[key] = times, records
    for record in records:
        record.check()
    return records


def _up_to_date(selection: Selection) -> cache.Record:
    # Another venv of the same Python shares the system's disk.
    prefix = sys.prefix if selection.kind == "environment" else sys.base_prefix
    name = cache.name_for(selection.kind, prefix, sys.hexversion, selection.identity)
    glance = _fingerprint(selection.glance())

    def in_full(files: Selection | list[str]) -> str:
        # Bytecode is left out, since merely importing a module writes it.
        chosen = files if isinstance(files, Selection) else Selection("needed", tuple(files))
        return _fingerprint(chosen.walk(with_bytecode=False))

    def current() -> cache.Record | None:
        record = cache.load(name)
        if not record or record.facts["state"][0] != glance:
            return None
        # Where nothing can be edited in place, a glance is enough. Such file systems are often remote.
        if selection.is_read_only:
            return record
        return (
            record
            if record.facts["state"][1:] == [in_full(selection), in_full(record.facts["needed"])]
            else None
        )

    if record := current():
        return record
    with cache.building():
        if record := current():
            return record
        before = in_full(selection)
        members = dict(selection.walk(with_bytecode=True))
        needed = list(contents.needed_by(selection, members))
        facts = {"needed": needed, "state": [glance, before, in_full(needed)]}
        members.update((path, os.lstat(path)) for path in needed)
        write = functools.partial(squashfs.write, f"the {selection.kind} disk", "", _as_guest_sees(members))
        return cache.save(name, [prefix], {"disk": write}, facts)


def image_disk(image: str, root: str, *, can_change: bool) -> cache.Record:
    """As on a shared kernel, the files of the tree's owner belong to the guest user."""
    tree = Selection("image", (root,))
    name = cache.name_for("image", root)
    facts = {"state": [_fingerprint(tree.walk(with_bytecode=True)) if can_change else ""]}
    if (record := cache.load(name)) and record.facts == facts:
        return record
    with cache.building():
        if (record := cache.load(name)) and record.facts == facts:
            return record
        owner = os.stat(root).st_uid
        files = {
            path[len(root) :]: (status.st_mode & 0o1777, SANDBOX_ID if status.st_uid == owner else _NOBODY)
            for path, status in tree.walk(with_bytecode=True)
            if path != root and (status.st_mode & stat.S_IROTH or os.access(path, os.R_OK))
        }
        write = functools.partial(squashfs.write, f"the disk of {printable(image)}", root, files)
        return cache.save(name, [root], {"disk": write}, facts)


def built_image_disk(image: str, root: str) -> cache.Record:
    """With the owners, modes and capabilities that the image gave. They mean nothing until a VM mounts it."""
    from ...images import originals

    name = cache.name_for("built", root)
    if record := cache.load(name):
        return record
    with cache.building():
        if record := cache.load(name):
            return record
        tree = Selection("image", (root,)).walk(with_bytecode=True)
        files = {
            path[len(root) :]: (stat.S_IMODE(status.st_mode), 0) for path, status in tree if path != root
        }
        label, given = f"the disk of {printable(image)}", originals.attributes(root)
        write = functools.partial(squashfs.write, label, root, files, originals=given)
        return cache.save(name, [root], {"disk": write}, {})


def _fingerprint(members: Iterable[tuple[str, os.stat_result]]) -> str:
    def describe(path: str, status: os.stat_result) -> str:
        if stat.S_ISREG(status.st_mode):
            return f"{path}\0{status.st_mode} {status.st_size} {status.st_mtime_ns}"
        return f"{path}\0{os.readlink(path) if stat.S_ISLNK(status.st_mode) else status.st_mode}"

    return hashlib.sha256(os.fsencode("\0".join(describe(*member) for member in members))).hexdigest()


def _as_guest_sees(members: Mapping[str, os.stat_result]) -> dict[str, tuple[int, int]]:
    """What the guest could read on a shared kernel is open to all; the rest is left out."""
    modes = {}
    for path, status in sorted(members.items()):
        parent = os.path.dirname(path)
        if (parent in members and parent not in modes) or ".opt-" in os.path.basename(path):
            continue
        if status.st_mode & stat.S_IROTH or _shown_as_own(path, status):
            modes[path] = 0o755 if status.st_mode & 0o100 else 0o644
    parents = {parent: 0o755 for path in modes for parent in ancestors(path)}
    return {path: (mode, 0) for path, mode in (parents | modes).items()}


def _shown_as_own(path: str, status: os.stat_result) -> bool:
    if os.geteuid():
        return os.access(path, os.R_OK)
    bind = contents.enclosing_bind(path)
    return bool(bind and bind.as_sandbox and status.st_uid == os.stat(bind.source).st_uid)
