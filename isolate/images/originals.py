"""What a cached tree leaves out of its image: how it is to be run, and each file's owner and privileges.

They lie beside the tree, with its whole config. What an earlier release did not write is added when the
image is read again.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from ..errors import PolicyError, printable

ATTRIBUTES, SETTINGS, CONFIG = "attributes.json", "settings.json", "config.json"
SETTING_NAMES = ("User", "WorkingDir", "Entrypoint", "Cmd")


class Attributes(NamedTuple):
    """`capabilities` is the attribute `security.capability`, in its second revision and in hex."""

    uid: int
    gid: int
    mode: int
    capabilities: str = ""


@attrs.frozen
class Settings:
    """`command` is the entry point with its arguments. `highest` is the largest uid and gid of any file."""

    user: str
    workdir: str
    command: tuple[str, ...]
    highest: tuple[int, int]


def write(
    directory: str, config: bytes, settings: Mapping[str, Any], files: Mapping[str, Attributes]
) -> None:
    highest = [max((file[side] for file in files.values()), default=0) for side in (0, 1)]
    Path(directory, ATTRIBUTES).write_text(json.dumps(files))
    Path(directory, SETTINGS).write_text(json.dumps({**settings, "highest": highest}))
    Path(directory, CONFIG).write_bytes(config)


def are_beside(root: str | os.PathLike[str]) -> bool:
    return os.path.exists(f"{os.path.dirname(root)}/{SETTINGS}")


def are_complete(root: str | os.PathLike[str]) -> bool:
    """Whether the config is there too, which only builds, exports and health checks need."""
    return are_beside(root) and os.path.exists(f"{os.path.dirname(root)}/{CONFIG}")


def move(staged: str, root: str | os.PathLike[str]) -> None:
    for name in ATTRIBUTES, CONFIG, SETTINGS:  # the last says that all are there
        os.replace(f"{staged}/{name}", f"{os.path.dirname(root)}/{name}")


def attributes(root: str) -> dict[str, Attributes]:
    """By path in the image. A file that is not named is root's, with the mode that it has in the tree."""
    return {path: Attributes(*row) for path, row in _read(root, ATTRIBUTES).items()}


def config(root: str) -> dict[str, Any]:
    """The whole document. Only its platform, its layers and its `Env` have been checked."""
    found: dict[str, Any] = _read(root, CONFIG)
    return found


def settings(root: str) -> Settings:
    """They are checked only here, since an image that is not run by them is none the worse for a bad one."""
    found = _read(root, SETTINGS)

    def text(name: str, value: object) -> str:
        if not isinstance(value, str) or "\0" in value:
            raise PolicyError(printable(f"image: its {name} is malformed: {value!r:.200}. Build it again."))
        return value

    def words(name: str) -> list[str]:
        value = found.get(name) or []
        return [text(name, word) for word in (value if isinstance(value, list) else [value])]

    user, workdir = (text(name, found.get(name) or "") for name in ("User", "WorkingDir"))
    entrypoint = words("Entrypoint")
    command = (*([] if entrypoint == [""] else entrypoint), *words("Cmd"))
    return Settings(user, workdir, command, tuple(found["highest"]))


def _read(root: str, name: str) -> Any:
    path = Path(root).with_name(name)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PolicyError(f"image: cannot read {path}: {error}. Run `isolate images prune`.") from None
