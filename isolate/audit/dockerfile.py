"""A Dockerfile: whom the image runs as, what it asks to have mounted, and which steps leave the sandbox."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

import attrs
from e2b_dockerfile_utils import DockerfileAst, DockerfileInstruction, parse_dockerfile_ast

from ..errors import suggest
from ..formats import variables
from ..formats.place import Place, UnreadableError
from .checks import Checks, is_root
from .report import Report

_ONBUILD = re.compile(r"^[ \t]*ONBUILD[ \t]", re.IGNORECASE | re.MULTILINE)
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
    triggers: list[DockerfileInstruction] = attrs.Factory(list)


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
    # The parser skips what follows ONBUILD, and would take the body of its heredoc for instructions.
    deferred = {number for number, line in enumerate(text.split("\n"), 1) if _ONBUILD.match(line)}
    tree = _parse(_ONBUILD.sub("", text), locate)
    walk = _Walk(checks, locate, build_args, tree.escape_token)
    for instruction in tree.instructions:
        if instruction.start_line in deferred:
            walk.defer(instruction)
        else:
            walk.take(instruction)
    if not walk.stages:
        raise UnreadableError(locate(None), "There is no FROM, so this is not a Dockerfile.")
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


def _parse(text: str, locate: Callable[[int | None], Place]) -> DockerfileAst:
    if "\r" in text.rstrip() and "\n" not in text.rstrip():
        raise UnreadableError(locate(None), "Its lines end in CR alone. Save it with LF or CRLF.")
    try:
        return parse_dockerfile_ast(text)
    except ValueError as error:
        problem = re.sub(r"^Dockerfile parse error[^:]*: ", "", str(error))
        if problem.startswith("unknown instruction"):
            # Not quoted, since a Compose file can pass off any file of the caller's as a Dockerfile.
            problem = "unknown instruction. Check its spelling, and the `\\` that ends the line before"
        elif problem.startswith("unterminated heredoc"):
            problem += ". Its closing word has to stand alone on a line, without spaces"
        place = locate(getattr(error, "line", None))
        raise UnreadableError(place, f"This is not a valid Dockerfile: {problem}.") from None


@attrs.define
class _Walk:
    checks: Checks
    locate: Callable[[int | None], Place]
    build_args: Mapping[str, str]
    escape: str
    global_args: dict[str, str] = attrs.Factory(dict)
    stages: list[Stage] = attrs.Factory(list)
    named: dict[str, Stage] = attrs.Factory(dict)

    def take(self, instruction: DockerfileInstruction) -> None:
        place, name, words = self.locate(instruction.start_line), instruction.name, instruction.args
        if name == "FROM":
            self._begin_stage(place, words)
        elif name == "ARG":
            self._declare(place, words)
        elif not self.stages:
            raise UnreadableError(place, "Only ARG and comments may come before FROM in a Dockerfile.")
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
        elif name == "ONBUILD":
            raise UnreadableError(place, "Put one instruction after ONBUILD, on the same line.")

    def defer(self, instruction: DockerfileInstruction) -> None:
        """A trigger runs in each stage that is built on this one."""
        if instruction.name == "FROM" or not self.stages:
            raise UnreadableError(self.locate(instruction.start_line), "ONBUILD belongs after FROM.")
        self.stages[-1].triggers.append(instruction)

    def _expand(self, word: str, place: Place) -> str:
        values = self.stages[-1].args | self.stages[-1].env if self.stages else self.global_args
        return variables.expand(word, values, place, self.escape)

    def _begin_stage(self, place: Place, words: list[str]) -> None:
        if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
            raise UnreadableError(place, "Write `FROM IMAGE` or `FROM IMAGE AS NAME`, and nothing after it.")
        image = variables.expand(words[0], self.global_args, place, self.escape)
        stage = Stage(place, image, words[2].lower() if words[1:] else "")
        self.stages.append(stage)
        if parent := self.named.get(image.lower()):
            stage.image, stage.user = parent.image, parent.user
            stage.env, stage.args = dict(parent.env), dict(parent.args)
            stage.volumes = list(parent.volumes)
            for trigger in parent.triggers:
                self.take(trigger)
        if stage.name:
            self.named[stage.name] = stage

    def _declare(self, place: Place, words: list[str]) -> None:
        args = self.stages[-1].args if self.stages else self.global_args
        for word in words:
            name, has_default, default = word.partition("=")
            if name in self.build_args:
                args[name] = self.build_args[name]
            elif has_default:
                args[name] = self._expand(default, place)
            elif name in self.global_args:
                args[name] = self.global_args[name]

    def _set_user(self, place: Place, words: list[str]) -> None:
        user = self._expand(words[0], place) if words else None
        if user is None or len(user.split()) > 1:
            raise UnreadableError(place, "Write `USER NAME` or `USER UID:GID`, and nothing after it.")
        self.stages[-1].user = place, user
        if "$" in words[0] and not variables.missing(user):
            self.checks.report.note(
                place, f"{words[0]} was read as {user!r}. A build may give another value."
            )

    def _check_flags(self, place: Place, flags: list[str]) -> None:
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
