"""The policy file: TOML or JSON, with the fields of `Policy` and a format version."""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from ..errors import PolicyError
from . import values
from .limits import Limits
from .mount import Mount
from .network import Network, Secret, secret_from_environment

VERSION = 1


def read_fields(path: Path) -> dict[str, Any]:
    """The keywords for `Policy` that the file holds."""
    return fields_of(read_table(path), path.parent)


def read_table(path: Path) -> dict[str, Any]:
    return _table("the file", _parse(_read_text(path), path))


def fields_of(fields: dict[str, Any], directory: Path) -> dict[str, Any]:
    """A relative mount source is relative to `directory`."""
    version = fields.pop("version", VERSION)
    if values.count("version", version) != VERSION:
        raise PolicyError(f"version: this release reads version {VERSION}, not {version}. Upgrade isolate.")
    fields |= {key: _keyword(fields[key]) for key in ("syscalls", "gpus", "require") if key in fields}
    if "limits" in fields:
        values.check_keys("limits", _table("limits", fields["limits"]), Limits)
        fields["limits"] = Limits(**fields["limits"])
    if "mounts" in fields:
        fields["mounts"] = [_mount(entry, directory) for entry in values.items("mounts", fields["mounts"])]
    if "network" in fields:
        fields["network"] = Network(**_table("network", fields["network"]))
    if "secrets" in fields:
        entries = fields["secrets"]
        fields["secrets"] = list(map(_secret, entries if isinstance(entries, list) else [None]))
    return fields


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PolicyError(f"cannot read the policy file: {error.strerror}.") from None
    # Windows PowerShell saves UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise PolicyError(f"byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, path: Path) -> object:
    if not text.strip():
        raise PolicyError(f"the file is empty. For the default policy, write `version = {VERSION}` in it.")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = _cause(text, error)
        raise PolicyError(f"not valid {'JSON' if is_json else 'TOML'}: {error}.{cause}") from None


def _cause(text: str, error: Exception) -> str:
    """What the parser stopped at, where its own words leave that out. The line may hold a secret."""
    # tomllib gives its position in no other way before Python 3.14.
    place = re.search(r"line (\d+),? column (\d+)", str(error))
    if not place:
        return ""
    rest = text.split("\n", int(place[1]) - 1)[-1][int(place[2]) - 1 :]
    if rest.startswith("```"):
        return " Remove the lines of backticks."
    if not rest[:1].isascii():
        return f" It has U+{ord(rest[0]):04X} {unicodedata.name(rest[0], '')} there. Type it again in ASCII."
    if isinstance(error, json.JSONDecodeError):
        if rest.startswith(("//", "/*", "#")):
            return " JSON has no comments, though TOML does."
        if rest.startswith(("}", "]")) and text[: error.pos].rstrip().endswith(","):
            return " Remove the comma after the last entry."
    return ""


def _keyword(value: Any) -> Any:
    """One of a fixed set of words, or a list of them, in any case."""
    if isinstance(value, list):
        return [_keyword(item) if isinstance(item, str) else item for item in value]
    return value.strip().lower() if isinstance(value, str) else value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table


def _table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise PolicyError(f"{name}: expected a table of settings, not {value!r}.")
    return value


def _secret(entry: object) -> Secret:
    """No message quotes the entry, in case someone has put the value in it."""
    if not isinstance(entry, dict) or not {"name", "hosts"} <= entry.keys() <= {"name", "hosts", "from_env"}:
        raise PolicyError(
            "secrets: each [[secrets]] table has a `name`, `hosts` and perhaps `from_env`. The file never "
            "holds the value: that is read from your variable of that name, or the one in `from_env`."
        )
    return secret_from_environment(entry["name"], entry.get("from_env", entry["name"]), entry["hosts"])


def _mount(entry: object, directory: Path) -> Mount:
    fields = _table("mounts", entry)
    values.check_keys("mounts", fields, Mount)
    if "source" not in fields:
        raise PolicyError("mounts: each mount needs a source.")
    if "mode" in fields:
        fields["mode"] = _keyword(fields["mode"])
    source = os.path.expanduser(values.path("mounts.source", fields["source"]))
    return Mount(**{**fields, "source": directory / source})
