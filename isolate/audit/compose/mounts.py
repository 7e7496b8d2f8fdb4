"""Every way in which a service can be handed a path of the host."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ...formats.compose.nodes import Node
from ...formats.place import Place, UnreadableError

# A drive letter's colon separates nothing.
_SHORT_FORM = re.compile(r"((?:[A-Za-z]:(?=[\\/].*:))?[^:]+):((?:[A-Za-z]:(?=\\))?[^:]+)(?::[^:]*)?")
_NOT_RELATIVE = re.compile(r"[/\\~]|\$\{|[A-Za-z]:")


def host_sources(project: Node, service: Node) -> Iterator[tuple[Place, str]]:
    """Paths, in which a variable may be unknown."""
    # Of several at one target the last one counts, which is how an override replaces a mount.
    for entry, source, kind in dict(map(_volume, service["volumes"].sequence())).values():
        if kind == "volume" and "${" not in source:
            definition = project["volumes"][source]
            if device := definition["driver_opts"]["device"]:
                yield device.place, _absolute(device, device.text())
            elif definition["external"]:
                entry.scope.notes.note(
                    definition.place, f"What the external volume {source} holds is not known."
                )
        elif source and kind not in ("tmpfs", "image"):
            yield entry.place, _absolute(entry, source)
    yield from dict(map(_device, service["devices"].sequence())).values()
    # Outside a swarm these are bind mounts.
    for section in "secrets", "configs":
        for entry in service[section].sequence():
            name = entry if isinstance(entry.value, str) else entry["source"]
            if file := project[section][name.text()]["file"]:
                yield file.place, _absolute(file, file.text())


def _volume(entry: Node) -> tuple[str, tuple[Node, str, str]]:
    if not isinstance(entry.value, str):
        if not entry["target"]:
            raise UnreadableError(entry.place, "A volume needs a `target`. In SOURCE:TARGET, put no space.")
        source = entry["source"]
        return entry["target"].text(), (source, source.text(), entry["type"].text())
    text = entry.text()
    if ":" not in text:
        # An anonymous volume, unless a variable hides the rest.
        return text, (entry, text if text.startswith("${") else "", "volume")
    if not (parts := _SHORT_FORM.fullmatch(text)):
        raise UnreadableError(
            entry.place, f"Write the volume {text!r} as SOURCE:TARGET or SOURCE:TARGET:MODE."
        )
    is_path = parts[1].startswith(".") or _NOT_RELATIVE.match(parts[1])
    return parts[2], (entry, parts[1], "bind" if is_path else "volume")


def _device(entry: Node) -> tuple[str, tuple[Place, str]]:
    if isinstance(entry.value, str):
        parts = entry.text().split(":")
        return parts[:2][-1], (entry.place, parts[0])
    return (entry["target"] or entry["source"]).text(), (entry["source"].place, entry["source"].text())


def _absolute(node: Node, path: str) -> str:
    if _NOT_RELATIVE.match(path):
        return path
    return os.path.normpath(os.path.join(os.path.abspath(node.scope.directory), path))
