"""Each instruction's flags and number of words, and what a build refuses."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable

from ..errors import UnsupportedError, suggest
from ..formats.dockerfile import Dockerfile, Instruction
from ..formats.place import Place, UnreadableError, one_line
from ..images.manifests import architecture

_COPYING = ("chown", "chmod", "link", "exclude")
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security", "device"),
    "COPY": (*_COPYING, "from", "parents"),
    "ADD": (*_COPYING, "checksum", "unpack", "keep-git-dir"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_SWITCHES = ("link", "parents", "unpack", "keep-git-dir")
_REPEATABLE = ("mount", "exclude", "device")
_FRONTEND = re.compile(r"((index\.)?docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?")
_MOST_INSTRUCTIONS, _MOST_STAGES = 5000, 100

_MOUNT_ALIASES = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "readonly": "ro",
    "readwrite": "rw",
}
_MOUNT_OPTIONS = {
    "bind": ("target", "source", "from", "ro", "rw"),
    "cache": ("target", "id", "ro", "rw", "sharing", "from", "source", "mode", "uid", "gid"),
    "secret": ("target", "id", "source", "env", "required", "ro", "mode", "uid", "gid"),
    "tmpfs": ("target", "rw"),
}

Expand = Callable[[str], str]


def refusal(place: Place, what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(one_line(f"{place}: {what} is not supported. {remedy}"))


def check(dockerfile: Dockerfile) -> None:
    """All that is wrong whatever the variables are, so that it is told before any step runs."""
    if dockerfile.frontend and not _FRONTEND.fullmatch(dockerfile.frontend[1]):
        place, name = dockerfile.frontend
        raise refusal(place, f"The frontend {name!r}", "Use Docker's own syntax, and remove this line.")
    found = [*dockerfile.arguments, *(i for s in dockerfile.stages for i in (s.start, *s.instructions))]
    if len(found) > _MOST_INSTRUCTIONS or len(dockerfile.stages) > _MOST_STAGES:
        most = f"{_MOST_INSTRUCTIONS} instructions in {_MOST_STAGES} stages"
        raise UnreadableError(found[-1].place, f"A build takes at most {most}. Split it.")
    for instruction in found:
        check_instruction(instruction)


def check_instruction(instruction: Instruction) -> None:
    place, name, words = instruction.place, instruction.name, instruction.words
    flags = Flags(instruction)
    if name in ("COPY", "ADD") and len(words) < 2:
        raise UnreadableError(place, f"Write `{name} SOURCE... DESTINATION`.")
    if not words and name not in ("CMD", "ENTRYPOINT"):
        raise UnreadableError(place, f"{name} needs something after it.")
    if any(re.search("[\0\ud800-\udfff]", word) for word in words):
        raise UnreadableError(place, f"{name} cannot hold a NUL, or half of a surrogate pair.")
    if name == "SHELL" and not instruction.is_json:
        raise UnreadableError(place, 'Write SHELL as a JSON array, as in `SHELL ["/bin/bash", "-c"]`.')
    if name == "HEALTHCHECK" and (words[0].upper(), len(words) > 1) not in (("NONE", False), ("CMD", True)):
        raise UnreadableError(place, "Write `HEALTHCHECK [OPTIONS] CMD COMMAND`, or `HEALTHCHECK NONE`.")
    for mount in flags.all("mount"):
        if "$" not in mount and not re.search(r"(^|,)(type=ssh|size=)", mount):
            mount_options(mount, place, str)


def check_supported(instruction: Instruction, expand: Expand | None = None) -> None:
    """Without `expand`, a value that has a variable in it is left for later."""
    place = instruction.place
    flags = Flags(instruction)

    def known(name: str) -> list[str]:
        return [expand(v) if expand else v for v in flags.all(name) if expand or "$" not in v]

    ours = f"linux/{architecture()}"
    for platform in known("platform"):
        spelled = platform.lower().replace("x86_64", "amd64").replace("aarch64", "arm64")
        if platform and spelled.split("/")[:2] not in (["linux"], [architecture()], ours.split("/")):
            raise refusal(
                place, f"--platform={platform}", f"Nothing is emulated, and this machine is {ours}."
            )
    for network in set(known("network")) - {"default", "none"}:
        raise refusal(
            place, f"--network={network}", "Remove it, and list the hosts in the build's `network`."
        )
    for security in set(known("security")) - {"sandbox"}:
        raise refusal(place, f"--security={security}", "Each step stays in its sandbox. Remove the flag.")
    if flags.all("device"):
        raise refusal(place, "--device", "A step gets no device of the host's. Remove the flag.")
    for mount in known("mount"):
        mount_options(mount, place, str)
    for source in instruction.words[:-1] if instruction.name == "ADD" else ():
        if re.match(
            r"(git|ssh)://|git@[^/]+:|https?://[^#?]*\.git/?([#?]|$)", expand(source) if expand else source
        ):
            raise refusal(place, "ADD of a Git repository", "Use `RUN git clone`, or ADD an archive of it.")


class Flags:
    def __init__(self, instruction: Instruction) -> None:
        self._place = place = instruction.place
        self._values: dict[str, list[str]] = {}
        known = _FLAGS.get(instruction.name, ())
        for flag in instruction.flags:
            name, equals, value = flag.removeprefix("--").partition("=")
            if name not in known:
                choices = suggest(name, known) if known else "It takes none."
                raise UnreadableError(place, f"{instruction.name} has no flag --{name[:40]}. {choices}")
            if not equals and name not in _SWITCHES:
                raise UnreadableError(place, f"Write --{name}=VALUE, with no spaces.")
            if name in self._values and name not in _REPEATABLE:
                raise UnreadableError(place, f"--{name} is given twice.")
            self._values.setdefault(name, []).append(value if equals else "true")
            if name in _SWITCHES:
                self.switch(name)

    def all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def one(self, name: str) -> str:
        return "".join(self.all(name))

    def switch(self, name: str) -> bool | None:
        return boolean(self.one(name), self._place) if name in self._values else None


def boolean(text: str, place: Place) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise UnreadableError(place, f"Write true or false, not {text[:40]!r}.")
    return text.lower() in ("true", "t", "1")


def number(text: str, base: int, most: int, what: str, place: Place) -> int:
    if not re.fullmatch("[0-7]{1,10}" if base == 8 else "[0-9]{1,10}", text) or int(text, base) > most:
        kind = f"an octal number up to {most:o}" if base == 8 else f"a number up to {most}"
        raise UnreadableError(place, f"{what} has to be {kind}, not {text[:40]!r}.")
    return int(text, base)


def mount_options(text: str, place: Place, expand: Expand) -> dict[str, str]:
    """By their first names, and always with a `type`."""
    options = {"type": "bind"}
    for field in next(csv.reader([text[: csv.field_size_limit()]]), []):
        key, equals, value = field.partition("=")
        options[_MOUNT_ALIASES.get(key.lower(), key.lower())] = expand(value) if equals else "true"
    kind = options["type"] = options["type"].lower()
    if kind == "ssh":
        raise refusal(
            place, "--mount=type=ssh", "Your agent stays outside. Pass a key or a token as a secret."
        )
    if kind not in _MOUNT_OPTIONS:
        raise UnreadableError(place, f"There is no mount type {kind[:40]!r}. {suggest(kind, _MOUNT_OPTIONS)}")
    if kind == "tmpfs" and "size" in options:
        raise refusal(place, "The size of a tmpfs mount", "It counts towards limits.disk. Remove `size`.")
    for key in sorted(options.keys() - {"type", *_MOUNT_OPTIONS[kind]}):
        choices = suggest(key, _MOUNT_OPTIONS[kind])
        raise UnreadableError(place, f"A {kind} mount has no option {key[:40]!r}. {choices}")
    needs = ("id", "source", "target") if kind == "secret" else ("target",)
    if not any(map(options.get, needs)):
        raise UnreadableError(place, f"A {kind} mount needs `{needs[0]}=`.")
    if options.get("sharing", "shared") not in ("shared", "private", "locked"):
        raise UnreadableError(place, "A cache mount's sharing is shared, private or locked.")
    return options
