"""Reading a Dockerfile into its stages, for audits and builds. No variable is expanded here."""

from __future__ import annotations

import re
from collections.abc import Callable

import attrs
from e2b_dockerfile_utils import DockerfileAst, DockerfileHeredoc, parse_dockerfile_ast

from .place import Place, UnreadableError

Locate = Callable[[int | None], Place]

_ONBUILD = re.compile(r"[ \t]*ONBUILD[ \t]", re.IGNORECASE)
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=(.+)", re.IGNORECASE)
_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")


@attrs.frozen
class Instruction:
    """`words` are as written. For ENV and LABEL they come in threes: name, value and separator.

    Attributes:
        text: The instruction on one line, without ONBUILD and without the bodies of its heredocs.
        is_json: Whether the words were a JSON array.
        is_trigger: Whether it followed ONBUILD, and so belongs to the builds that start from this one.
    """

    place: Place
    name: str
    text: str
    flags: tuple[str, ...]
    words: tuple[str, ...]
    is_json: bool
    heredocs: tuple[DockerfileHeredoc, ...]
    is_trigger: bool

    @property
    def whole_text(self) -> str:
        return "\n".join([self.text, *(heredoc.content + heredoc.name for heredoc in self.heredocs)])


@attrs.frozen
class Stage:
    """`start` is its FROM. `name` is in lower case, or empty."""

    start: Instruction
    name: str
    instructions: list[Instruction]


@attrs.frozen
class Dockerfile:
    """`arguments` are the ARGs before the first FROM. `frontend` is what `# syntax=` names, and where."""

    arguments: list[Instruction]
    stages: list[Stage]
    escape: str
    frontend: tuple[Place, str] | None


def parse(text: str, where: str | Locate) -> Dockerfile:
    """`text` is as `reading.read` gives it. `where` is the file's name, or gives the place of a line."""
    locate: Locate = (lambda line: Place(where, line)) if isinstance(where, str) else where
    instructions, escape = _instructions(text, locate)
    arguments: list[Instruction] = []
    stages: list[Stage] = []
    for instruction in instructions:
        place = instruction.place
        if instruction.is_trigger and (instruction.name in ("FROM", "MAINTAINER") or not stages):
            raise UnreadableError(place, "ONBUILD belongs after FROM, and cannot hold FROM or MAINTAINER.")
        if instruction.name == "ONBUILD":
            raise UnreadableError(place, "Put one instruction after ONBUILD, on the same line.")
        if instruction.name == "FROM":
            stages.append(_stage(instruction))
        elif stages:
            stages[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            arguments.append(instruction)
        else:
            raise UnreadableError(place, "Only ARG and comments may come before FROM in a Dockerfile.")
    if not stages:
        raise UnreadableError(locate(None), "There is no FROM, so this is not a Dockerfile.")
    return Dockerfile(arguments, stages, escape, _frontend(text, locate))


def parse_trigger(text: str, place: Place) -> Instruction:
    """One of the ONBUILD instructions in an image's config."""
    instructions, _ = _instructions(text, lambda line: place)
    if len(instructions) != 1 or instructions[0].is_trigger or instructions[0].name in ("FROM", "ONBUILD"):
        raise UnreadableError(place, "The image has a malformed ONBUILD. Build it again.")
    return instructions[0]


def _stage(start: Instruction) -> Stage:
    words = list(start.words)
    if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
        raise UnreadableError(
            start.place, "Write `FROM IMAGE` or `FROM IMAGE AS NAME`, and nothing after it."
        )
    name = words[2].lower() if words[1:] else ""
    if name and not _STAGE_NAME.fullmatch(name):
        raise UnreadableError(
            start.place, "A stage's name is a letter, then letters, digits, `_`, `.` or `-`."
        )
    return Stage(start, name, [])


def _instructions(text: str, locate: Locate) -> tuple[list[Instruction], str]:
    if "\r" in text.rstrip() and "\n" not in text.rstrip():
        raise UnreadableError(locate(None), "Its lines end in CR alone. Save it with LF or CRLF.")
    # The parser skips what follows ONBUILD, and would take the body of its heredoc for instructions.
    lines = text.replace("\r\n", "\n").split("\n")
    triggers = {number for number, line in enumerate(lines, 1) if _ONBUILD.match(line)}
    tree = _parse(lines, triggers, locate)
    if not triggers <= (starts := {found.start_line for found in tree.instructions}):
        tree = _parse(lines, triggers & starts, locate)  # the others are the text of a command or a heredoc
    return [
        Instruction(
            locate(found.start_line),
            found.name,
            found.original.strip(),
            tuple(found.flags),
            tuple(found.args),
            found.json,
            tuple(found.heredocs),
            found.start_line in triggers,
        )
        for found in tree.instructions
    ], tree.escape_token


def _parse(lines: list[str], triggers: set[int], locate: Locate) -> DockerfileAst:
    bare = (_ONBUILD.sub("", line, 1) if number in triggers else line for number, line in enumerate(lines, 1))
    try:
        return parse_dockerfile_ast("\n".join(bare))
    except (ValueError, RecursionError) as error:
        problem = re.sub(r"^Dockerfile parse error[^:]*: ", "", str(error))
        if problem.startswith("unknown instruction"):
            # Not quoted, since a Compose file can pass off any file of the caller's as a Dockerfile.
            problem = "unknown instruction. Check its spelling, and the `\\` that ends the line before"
        elif problem.startswith("unterminated heredoc"):
            problem += ". Its closing word has to stand alone on a line, without spaces"
        place = locate(getattr(error, "line", None))
        raise UnreadableError(place, f"This is not a valid Dockerfile: {problem}.") from None


def _frontend(text: str, locate: Locate) -> tuple[Place, str] | None:
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n", 3)[:3], 1):
        if not (match := _DIRECTIVE.match(line)):
            break
        if match[1].lower() == "syntax":
            return locate(number), match[2].strip()
    return None
