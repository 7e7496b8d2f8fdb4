"""An image's config, and the instructions that change nothing else."""

from __future__ import annotations

import copy
import posixpath
import re
import signal
from typing import Any

from ..formats.dockerfile import Instruction
from ..formats.place import Place, UnreadableError
from ..images.manifests import architecture
from .syntax import Flags, number
from .variables import Expander

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_KEPT = ("architecture", "os", "variant", "author", "rootfs")
_TYPES = {"User": str, "WorkingDir": str, "Shell": list, "OnBuild": list} | dict.fromkeys(
    ("Labels", "Volumes", "ExposedPorts"), dict
)
_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "µs": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_DURATION_PART = r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})(ns|us|µs|ms|s|m|h)"
_PORTS = re.compile(r"(?:.*:)?([0-9]+)(?:-([0-9]+))?(?:/(tcp|udp|sctp)?)?")
_MOST_PORTS, _LARGEST_ENVIRONMENT = 200_000, 2 << 20


class Config:
    """`settings` is the document's "config", less `Env`, which is in `env`."""

    def __init__(self, base: dict[str, Any] | None, place: Place) -> None:
        base = copy.deepcopy(base) or {
            "architecture": architecture(),
            "os": "linux",
            "rootfs": {"diff_ids": []},
        }
        self._document = {name: base[name] for name in _KEPT if name in base}
        self.settings: dict[str, Any] = {k: v for k, v in (base.get("config") or {}).items() if v}
        for name, kind in _TYPES.items():
            value = self.settings.get(name, kind())
            texts = value if isinstance(value, list) else [value] * (kind is str)
            if type(value) is not kind or not all(
                isinstance(text, str) and "\0" not in text for text in texts
            ):
                raise UnreadableError(place, f"The image's {name} is malformed. Build it again.")
        pairs = (setting.partition("=") for setting in self.settings.pop("Env", ()))
        self.env: dict[str, str] = {name: value for name, equals, value in pairs if equals}
        self.env.setdefault("PATH", _PATH)
        if "config" not in base:  # as engines begin from scratch
            self.settings["WorkingDir"] = "/"
        self._has_own_command = False
        self._ports_named = 0

    def document(self, layers: list[str]) -> dict[str, Any]:
        """With the digests of the `layers` that the build has added to its base's."""
        settings = {**self.settings, "Env": [f"{name}={value}" for name, value in self.env.items()]}
        rootfs = {"type": "layers", "diff_ids": [*self._document["rootfs"]["diff_ids"], *layers]}
        return {**self._document, "config": settings, "rootfs": rootfs}

    @property
    def user(self) -> str:
        return str(self.settings.get("User", ""))

    def absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(
            posixpath.join("/", self.settings.get("WorkingDir", ""), path)
        ).lstrip("/")

    def in_shell(self, script: str) -> list[str]:
        return [*self.settings.get("Shell", ("/bin/sh", "-c")), script]

    def take(self, instruction: Instruction, expand: Expander) -> None:
        place, words = instruction.place, instruction.words
        match instruction.name:
            case "ENV":
                self.env |= _pairs(instruction, expand)
                check_size(self.env, place)
            case "LABEL":
                self.add("Labels", _pairs(instruction, expand))
                check_size(self.settings["Labels"], place)
            case "MAINTAINER":
                self._document["author"] = words[0]
            case "USER":
                if len((user := expand(words[0])).split()) > 1:
                    raise UnreadableError(place, "Write `USER NAME` or `USER UID:GID`, and nothing after it.")
                self.settings["User"] = user
            case "WORKDIR":
                self.settings["WorkingDir"] = self.absolute(expand(words[0]))
            case "SHELL":
                self.settings["Shell"] = list(words)
            case "CMD":
                self._has_own_command = True
                self._set_command("Cmd", instruction)
            case "ENTRYPOINT":
                self._set_command("Entrypoint", instruction)
                if not self._has_own_command:
                    self.settings.pop("Cmd", None)  # it was meant for the base's entry point
            case "EXPOSE":
                for word in " ".join(map(expand, words)).split():
                    ports = _ports(word, place)
                    self.add("ExposedPorts", {port: {} for port in ports})
                    self._ports_named += len(ports)
                    if self._ports_named > _MOST_PORTS:
                        raise UnreadableError(place, f"A stage exposes at most {_MOST_PORTS} ports.")
            case "VOLUME":
                if not all(paths := [expand(word).strip() for word in words]):
                    raise UnreadableError(place, "A VOLUME's path is empty.")
                self.add("Volumes", {path: {} for path in paths})
            case "STOPSIGNAL":
                self.settings["StopSignal"] = _signal(expand(words[0]), place)
            case "HEALTHCHECK":
                self.settings["Healthcheck"] = _health_check(instruction)

    def add(self, name: str, entries: dict[str, Any]) -> None:
        if entries:
            self.settings.setdefault(name, {}).update(entries)

    def _set_command(self, name: str, instruction: Instruction) -> None:
        words = list(instruction.words)
        self.settings.pop(name, None)
        if words:
            self.settings[name] = words if instruction.is_json else self.in_shell(words[0])


def check_size(pairs: dict[str, Any], place: Place) -> None:
    if sum(len(name) + len(str(value)) for name, value in pairs.items()) > _LARGEST_ENVIRONMENT:
        raise UnreadableError(place, "These values take more than 2 MiB together. Put them in a file.")


def _pairs(instruction: Instruction, expand: Expander) -> dict[str, str]:
    """Each sees the values from before the instruction."""
    pairs, size = {}, 0
    for name, value in zip(instruction.words[::3], instruction.words[1::3], strict=True):
        if not (name := expand(name)) or (instruction.name == "ENV" and "=" in name):
            raise UnreadableError(instruction.place, f"Write `{instruction.name} NAME=VALUE`.")
        pairs[name] = expand(value)
        if (size := size + len(name) + len(pairs[name])) > _LARGEST_ENVIRONMENT:
            check_size(pairs, instruction.place)
    return pairs


def _ports(word: str, place: Place) -> list[str]:
    if not (match := _PORTS.fullmatch(word.lower())):
        raise UnreadableError(place, f"{word[:40]!r} is not a port. Write it like 80, 53/udp or 8000-8010.")
    first, last = (number(text, 10, 65535, "A port", place) for text in (match[1], match[2] or match[1]))
    if first > last:
        raise UnreadableError(place, f"The range of ports {word!r} runs backwards.")
    return [f"{port}/{match[3] or 'tcp'}" for port in range(first, last + 1)]


def _signal(text: str, place: Place) -> str:
    name = "SIG" + text.upper().removeprefix("SIG")
    if name not in signal.Signals.__members__ and not re.fullmatch(r"SIG(RTM(IN\+|AX-))?[1-9][0-9]?", name):
        raise UnreadableError(place, f"{text[:40]!r} is not a signal. Write it like SIGTERM, or 15.")
    return text


def _health_check(instruction: Instruction) -> dict[str, Any]:
    place, (kind, *command), flags = instruction.place, instruction.words, Flags(instruction)
    if kind.upper() == "NONE":
        return {"Test": ["NONE"]}
    check: dict[str, Any] = {"Test": ["CMD" if instruction.is_json else "CMD-SHELL", *command]}
    for flag in "interval", "timeout", "start-period", "start-interval":
        if (text := flags.one(flag) or "0") != "0" and not re.fullmatch(f"(?:{_DURATION_PART})+", text):
            raise UnreadableError(place, f"--{flag} takes a duration such as 30s or 1m30s.")
        parts = re.findall(_DURATION_PART, text)
        check[flag.title().replace("-", "")] = sum(round(float(n) * _NANOSECONDS[unit]) for n, unit in parts)
    check["Retries"] = number(flags.one("retries") or "0", 10, 2**31 - 1, "--retries", place)
    return {name: value for name, value in check.items() if value}
