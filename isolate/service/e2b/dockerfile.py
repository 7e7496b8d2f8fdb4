"""From a template's steps to a Dockerfile. A client's text never becomes an instruction of its own."""

from __future__ import annotations

import json
import posixpath
import re

from ..core.refusal import Refusal
from .fields import Fields, unsupported
from .policies import HOME, USER
from .sandboxes import in_shell

# The name of the one image that it reads, for `contexts`.
BASE_IMAGE = "base-image"
FILES_HASH = re.compile(r"[0-9a-f]{1,128}")

_MOST_STEPS = 200
_ACCOUNT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,63})?")
_VARIABLE, _MODE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*"), re.compile(r"[0-7]{3,4}")
_ADD_THE_USER = f"""
if ! grep -q '^{USER}:' /etc/passwd; then
    id=1000; while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "{USER}:x:$id:$id::{HOME}:/bin/bash" >> /etc/passwd && echo "{USER}:x:$id:" >> /etc/group
fi && mkdir -p {HOME} && chown {USER}: {HOME}
"""


class Dockerfile:
    """
    Attributes:
        archives: The hashes of the uploads that it reads, each as HASH.tar in the context.
        user, workdir: As the last step leaves them.
    """

    def __init__(self, steps: list[object], owner: str, user: str = USER, workdir: str = HOME) -> None:
        if len(steps) > _MOST_STEPS:
            raise Refusal(400, f"steps: keep to {_MOST_STEPS}.")
        self.archives: list[str] = []
        self.user, self.workdir = user, workdir
        # With the owner in the first step, no token is given a layer that was cached for another.
        first = json.dumps(["/bin/sh", "-c", _ADD_THE_USER, owner])
        self._lines = [f"FROM {BASE_IMAGE}", "USER 0:0", f"RUN {first}", f"USER {user}"]
        self._lines.append(f"WORKDIR {_quoted(workdir)}")
        for step in steps:
            self._add(Fields(step, "a step"))

    def __str__(self) -> str:
        stages = (f"FROM scratch AS files-{name}\nADD {name}.tar /" for name in self.archives)
        return "\n".join([*stages, *self._lines, ""])

    def _add(self, step: Fields) -> None:
        kind, given = step.need("type"), step.texts("args")
        first, second, third, fourth = [*given, "", "", "", ""][:4]
        if kind == "RUN":
            self._as(second, f"RUN {json.dumps(in_shell(first))}")
        elif kind == "USER":
            self.user = _matching(_ACCOUNT, "USER", first)
            self._lines.append(f"USER {self.user}")
        elif kind == "WORKDIR":
            self.workdir = posixpath.normpath(posixpath.join(self.workdir, first))
            self._lines.append(f"WORKDIR {_quoted(self.workdir)}")
        elif kind == "ENV" and not len(given) % 2:
            for name, value in zip(given[::2], given[1::2], strict=True):
                text = _quoted(value, expands=True)
                self._lines.append(f"ENV {_matching(_VARIABLE, 'ENV', name)}={text}")
        elif kind == "COPY":
            name = _matching(FILES_HASH, "filesHash", step.need("filesHash"))
            self.archives += [name] * (name not in self.archives)
            flags = f"--from=files-{name} --chown={_matching(_ACCOUNT, 'COPY', third or self.user)}"
            flags += f" --chmod={_matching(_MODE, 'COPY', fourth)}" if fourth else ""
            self._lines.append(f"COPY {flags} {json.dumps([_quoted(first), _quoted(second)])}")
        else:
            raise unsupported(f"The step {kind[:40]!r} with {len(given)} arguments", "Use a RUN.")

    def _as(self, user: str, line: str) -> None:
        if user:
            self._lines += [f"USER {_matching(_ACCOUNT, 'RUN', user)}", line, f"USER {self.user}"]
        else:
            self._lines.append(line)


def _matching(pattern: re.Pattern[str], place: str, text: str) -> str:
    if not pattern.fullmatch(text):
        raise Refusal(400, f"{place}: cannot use {text[:100]!r}.")
    return text


def _quoted(text: str, *, expands: bool = False) -> str:
    if not text.isprintable():
        raise unsupported("A control character in a path or a variable", "Write such text with a RUN.")
    return '"' + re.sub(r'["\\]' if expands else r'["\\$]', r"\\\g<0>", text) + '"'
