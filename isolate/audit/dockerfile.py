"""A Dockerfile: whom the image runs as, what it asks to have mounted, and which steps leave the sandbox."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from ..errors import suggest
from ..formats import variables
from ..formats.dockerfile import Instruction, parse
from ..formats.place import Place, UnreadableError
from .checks import Checks, is_root
from .report import Report

_SET_USER = "end the stage with `USER 10001`"


@attrs.define
class Stage:
    place: Place
    image: str
    name: str = ""
    user: tuple[Place, str] | None = None
    env: dict[str, str] = attrs.Factory(dict)
    args: dict[str, str] = attrs.Factory(dict)
    volumes: list[tuple[Place, str]] = attrs.Factory(list)
    triggers: list[Instruction] = attrs.Factory(list)


def audit(name: str, text: str, build_args: Mapping[str, str], target: str | None) -> Report:
    report = Report("dockerfile", name)
    checks = Checks(report, "image")
    check_user(checks, build(checks, text, lambda line: Place(name, line), build_args, target))
    report.note(
        Place(name),
        "Privileges, mounts, namespaces, profiles and limits are set when a container starts. "
        "Audit the Compose file or the container for those.",
    )
    return report


def build(
    checks: Checks,
    text: str,
    locate: Callable[[int | None], Place],
    build_args: Mapping[str, str],
    target: str | None,
) -> Stage:
    """Check every step and the image's volumes, and return the stage that becomes the image."""
    dockerfile = parse(text, locate)
    walk = _Walk(checks, build_args, dockerfile.escape)
    for instruction in dockerfile.arguments:
        walk.take(instruction)
    for written in dockerfile.stages:
        walk.begin_stage(written.start.place, written.start.words[0], written.name)
        for instruction in written.instructions:
            if instruction.is_trigger:  # it runs in each stage that is built on this one
                walk.stages[-1].triggers.append(instruction)
            else:
                walk.take(instruction)
    if stage := walk.named.get(target.lower()) if target else walk.stages[-1]:
        for place, volume in stage.volumes:
            checks.declared_volume(place, volume)
        return stage
    choices = suggest(target, walk.named) if walk.named else "No stage has a name."
    raise UnreadableError(locate(None), f"There is no stage {target!r}. {choices}")


def check_user(checks: Checks, stage: Stage) -> None:
    if stage.user is None:
        unless = "" if stage.image == "scratch" else f", unless {stage.image} sets another user"
        checks.root(stage.place, f"No USER is set, so the code runs as root{unless}.", _SET_USER)
        return
    place, user = stage.user
    if names := ", ".join(variables.missing(user.partition(":")[0])):
        fix = "Give the value with --build-arg, or write the user out."
        checks.undetermined(place, f"The user depends on {names}, whose value is not known.", fix)
    elif is_root(user):
        checks.root(place, f"The last USER is {user!r}, so the code runs as root.", _SET_USER)


@attrs.define
class _Walk:
    checks: Checks
    build_args: Mapping[str, str]
    escape: str
    global_args: dict[str, str] = attrs.Factory(dict)
    stages: list[Stage] = attrs.Factory(list)
    named: dict[str, Stage] = attrs.Factory(dict)

    def take(self, instruction: Instruction) -> None:
        place, name, words = instruction.place, instruction.name, instruction.words
        if name == "ARG":
            self._declare(place, words)
        elif name == "ENV":
            pairs = zip(words[::3], words[1::3], strict=True)
            self.stages[-1].env |= {
                self._expand(key, place): self._expand(text, place) for key, text in pairs
            }
        elif name == "USER":
            self._set_user(place, words)
        elif name == "VOLUME":
            self.stages[-1].volumes += ((place, self._expand(word, place)) for word in words)
        elif name == "RUN":
            self._check_flags(place, instruction.flags)

    def _expand(self, word: str, place: Place) -> str:
        values = self.stages[-1].args | self.stages[-1].env if self.stages else self.global_args
        return variables.expand(word, values, place, self.escape)

    def begin_stage(self, place: Place, word: str, name: str) -> None:
        image = variables.expand(word, self.global_args, place, self.escape)
        stage = Stage(place, image, name)
        self.stages.append(stage)
        if parent := self.named.get(image.lower()):
            stage.image, stage.user = parent.image, parent.user
            stage.env, stage.args = dict(parent.env), dict(parent.args)
            stage.volumes = list(parent.volumes)
            for trigger in parent.triggers:
                self.take(trigger)
        if stage.name:
            self.named[stage.name] = stage

    def _declare(self, place: Place, words: Sequence[str]) -> None:
        args = self.stages[-1].args if self.stages else self.global_args
        for word in words:
            name, has_default, default = word.partition("=")
            if name in self.build_args:
                args[name] = self.build_args[name]
            elif has_default:
                args[name] = self._expand(default, place)
            elif name in self.global_args:
                args[name] = self.global_args[name]

    def _set_user(self, place: Place, words: Sequence[str]) -> None:
        user = self._expand(words[0], place) if words else None
        if user is None or len(user.split()) > 1:
            raise UnreadableError(place, "Write `USER NAME` or `USER UID:GID`, and nothing after it.")
        self.stages[-1].user = place, user
        if "$" in words[0] and not variables.missing(user):
            self.checks.report.note(
                place, f"{words[0]} was read as {user!r}. A build may give another value."
            )

    def _check_flags(self, place: Place, flags: Sequence[str]) -> None:
        for flag in flags:
            name, _, word = flag.partition("=")
            if name not in ("--security", "--network"):
                continue
            value = self._expand(word, place)
            if variables.missing(value):
                self.checks.undetermined(place, f"The value of {flag} is not known.", "Write it out.")
            elif name == "--network":
                self.checks.namespace(place, "network", value, f"Remove `{flag}` from this build step.")
            elif value == "insecure":
                self.checks.privileged(place, f"`{flag}` from this build step")
