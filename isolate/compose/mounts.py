"""A service's `volumes`, `tmpfs`, `secrets` and `configs`, and which of the host's paths they may have."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from ..errors import suggest
from ..formats.compose.folders import described, followed
from ..formats.compose.nodes import Node
from ..plan.grants import check_placement
from ..plan.layout import ancestors
from ..plan.patterns import is_match
from ..policy import Mount
from ..policy.mount import check_source
from ..policy.values import guest_path
from . import values
from .values import refuse

# A drive letter's colon separates nothing.
_SHORT_FORM = re.compile(r"(?:((?:[A-Za-z]:(?=[\\/][^:]*:/))?[^:]+):)?([^:]+)(?::([^:]*))?")
_IS_PATH = re.compile(r"[./\\~]|[A-Za-z]:")
# The last five are hints for Docker Desktop and SELinux.
_OPTIONS = ("ro", "rw", "nocopy", "rprivate", "private", "z", "Z", "cached", "delegated", "consistent")
SHARED_MEMORY = "/dev/shm"


@attrs.frozen
class Volume:
    """One use of a volume, which lasts as long as the stack. An anonymous one has no `name`."""

    name: str
    target: str
    read_only: bool
    copies_image: bool


@attrs.define
class Mounts:
    """`granted` are the caller's own mounts. `files` are to be written before the command starts."""

    project: Node
    granted: Sequence[Mount]
    write_project: bool
    by_target: dict[str, Mount | Volume] = attrs.Factory(dict)
    emptied: list[str] = attrs.Factory(list)
    files: dict[str, str] = attrs.Factory(dict)

    def read(self, service: Node) -> None:
        # Of several at one target the last one counts, which is how an override replaces a mount.
        entries = {_target(e["target"], "volumes"): e for e in map(_long_form, service["volumes"].sequence())}
        for target, entry in entries.items():
            self._add(entry, target)
        for entry in service["tmpfs"].one_or_more():
            path, _, options = entry.text().partition(":")
            self._add_tmpfs(entry, _target(entry.holding(path.replace("$", "$$")), "tmpfs"), bool(options))
        for section, folder in ("secrets", "/run/secrets"), ("configs", "/"):
            for entry in service[section].sequence():
                self._add_file(entry, section, folder)

    def _add(self, entry: Node, target: str) -> None:
        known = ("type", "source", "target", "read_only", "consistency", "bind", "volume", "tmpfs")
        values.check_keys(entry, "volumes", known)
        values.check_keys(entry["bind"], "volumes.bind", ("create_host_path", "selinux"))
        values.check_keys(entry["volume"], "volumes.volume", ("nocopy",))
        kind = values.choice(entry["type"], "volumes.type", ("volume", "bind", "tmpfs"), "volume")
        read_only, source = values.flag(entry["read_only"], "volumes.read_only"), entry["source"]
        if kind == "tmpfs":
            self._add_tmpfs(entry, target, bool(values.given(entry["tmpfs"])) or read_only)
        elif target == SHARED_MEMORY:
            refuse(entry, "volumes", f"{target} is the sandbox's own. For more room there, set `shm_size`.")
        elif kind == "bind":
            if not source.text():
                refuse(entry, "volumes", "A bind needs a `source`.")
            creates = values.flag(entry["bind"]["create_host_path"], "volumes.bind.create_host_path")
            self.by_target[target] = self._bind(
                source, "volumes", target, read_only=read_only, creates=creates
            )
        else:
            if source.text():
                _check_volume(self._definition("volumes", source))
            copies = not values.flag(entry["volume"]["nocopy"], "volumes.volume.nocopy")
            self.by_target[target] = Volume(source.text(), target, read_only, copies)

    def _add_tmpfs(self, entry: Node, target: str, has_options: bool) -> None:
        if has_options:
            values.note(entry, "tmpfs", f"{target} takes no options: it is writable, within limits.disk.")
        self.emptied.append(target)

    def _add_file(self, entry: Node, section: str, folder: str) -> None:
        entry = entry.holding({"source": entry}) if isinstance(entry.value, str) else entry
        values.check_keys(entry, section, ("source", "target"))
        definition = self._definition(section, entry["source"])
        values.check_keys(definition, section, ("file", "environment", "content", "name", "labels"))
        path = posixpath.join(folder, (entry["target"] or entry["source"]).text())
        target = _target(entry.holding(path.replace("$", "$$")), section)
        if file := definition["file"]:
            self.by_target[target] = self._bind(file, section, target, read_only=True, creates=False)
        elif variable := definition["environment"]:
            self.files[target] = values.variable(variable)
        else:
            self.files[target] = definition["content"].text()

    def _definition(self, section: str, mention: Node) -> Node:
        if (name := mention.text()) not in (defined := self.project[section].mapping()):
            choices = suggest(name, defined) if defined else "Add it there."
            refuse(mention, section, f"{name!r} is not among the file's top-level `{section}`. {choices}")
        return defined[name]

    def _bind(self, source: Node, key: str, target: str, *, read_only: bool, creates: bool) -> Mount:
        path, folders = source.host_path(), source.scope.folders
        assert folders
        if re.match("[A-Za-z]:", source.text()):
            refuse(
                source, key, f"{source.text()} lies outside the project. Write a path relative to the file."
            )
        real = followed(path, source.place)
        grants = [grant for grant in self.granted if real.is_relative_to(grant.source)]
        if grants:
            nearest = max(grants, key=lambda grant: len(grant.source.parts))
            for inner in self.granted:
                if inner.target.startswith(f"{nearest.target}/") and _overlap(real, _under(nearest, inner)):
                    problem = f"{inner.target} is mounted over a part of {real}, which a bind would uncover."
                    refuse(source, key, f"{problem} Use it at {nearest.target}, or bind another folder.")
            mount = _part_of(nearest, real, target, source, key, read_only=read_only)
        elif real.name.endswith(".sock") and not folders.hold(real):
            refuse(
                source,
                key,
                f"{path} is a socket, and an engine's gives a service the host. Remove the mount.",
            )
        elif not folders.hold(real):
            remedy = f"To grant it, pass mounts=[Mount({str(real)!r}, mode={'ro' if read_only else 'rw'!r})]."
            refuse(source, key, f"{described(path)} lies outside the project, {folders.own}. {remedy}")
        elif read_only:
            mount = Mount(real, target)
        elif self.write_project and real.is_relative_to(folders.own) and ".git" not in real.parts:
            # A hook that a service left there would run on the host.
            protected = [".git"] if os.path.lexists(real / ".git") else []
            mount = Mount(real, target, "rw", readonly=protected)
        else:
            refuse(source, key, f"{real} may only be read. Add :ro, or grant it in mounts=[...] as 'rw'.")
        if os.path.lexists(real) or not creates or mount.mode != "rw":
            with values.blaming(source, key):
                check_source(mount)
        return mount


def _under(outer: Mount, inner: Mount) -> Path:
    """The path of the host that `inner` is mounted on."""
    return outer.source / posixpath.relpath(inner.target, outer.target)


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _part_of(grant: Mount, real: Path, target: str, source: Node, key: str, *, read_only: bool) -> Mount:
    if real != grant.source and (grant.exclude or grant.readonly):
        refuse(source, key, f"{grant.source} is granted with patterns, so only as a whole. Grant {real} too.")
    if grant.mode == "ro" and not read_only:
        values.note(source, key, f"{real} is read-only, as it was granted.")
    mode = "ro" if read_only else grant.mode
    return Mount(real, target, mode, grant.exclude, grant.readonly, allow_credentials=grant.allow_credentials)


def _long_form(entry: Node) -> Node:
    if not isinstance(entry.value, str):
        if not entry["target"]:
            refuse(entry, "volumes", "A volume needs a `target`. In SOURCE:TARGET, put no space.")
        return entry
    if not (parts := _SHORT_FORM.fullmatch(entry.text())):
        refuse(entry, "volumes", f"Write {entry.text()!r} as SOURCE:TARGET or SOURCE:TARGET:MODE.")

    def literal(text: object) -> Node:
        return entry.holding(str(text).replace("$", "$$"))

    source = parts[1] or ""
    options = [values.choice(literal(word), "volumes", _OPTIONS) for word in (parts[3] or "").split(",")]
    return entry.holding(
        {
            "type": literal("bind" if _IS_PATH.match(source) else "volume"),
            "source": literal(source),
            "target": literal(parts[2]),
            "read_only": literal("ro" in options),
            "bind": entry.holding({"create_host_path": literal(True)}),
            "volume": entry.holding({"nocopy": literal("nocopy" in options)}),
        }
    )


def _target(node: Node, key: str) -> str:
    with values.blaming(node, key):
        if (target := guest_path("target", node.text())) != SHARED_MEMORY:
            check_placement("target", target)
    return target


def _check_volume(definition: Node) -> None:
    for key in values.given(definition).keys() & {"external", "driver_opts"}:
        if not isinstance(definition[key].value, str) or values.flag(definition[key], f"volumes.{key}"):
            problem = "A volume is the stack's own, and ends with it. For lasting files, bind a folder."
            refuse(definition[key], f"volumes.{key}", problem)
    values.check_keys(definition, "volumes", ("driver", "name", "labels", "external"))
    values.choice(definition["driver"], "volumes.driver", ("local",))


def missing_directories(mounts: Sequence[Mount]) -> Iterator[Path]:
    """What an engine would make: the source of a writable bind, and a mount point inside one."""
    wanted = [mount.source for mount in mounts if mount.mode == "rw"]
    for inner in (mount for mount in mounts if not mount.source.is_file()):
        above = (mount for mount in mounts if inner.target.startswith(f"{mount.target}/"))
        outer = max(above, key=lambda mount: len(mount.target), default=None)
        if outer and outer.mode == "rw" and not _is_protected(outer, inner):
            wanted.append(_under(outer, inner))
    return (path for path in wanted if os.path.realpath(path) == str(path) and not path.exists())


def _is_protected(outer: Mount, inner: Mount) -> bool:
    path = posixpath.relpath(inner.target, outer.target)
    steps = itertools.product((path, *ancestors(path)), (*outer.readonly, *outer.exclude))
    return any(itertools.starmap(is_match, steps))
