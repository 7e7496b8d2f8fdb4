"""Choosing which complaint ended a call, and asking the rules about it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable

import attrs

from ...errors import SandboxClosedError, printable
from ...result import Result
from ...shared.messages import CodeRequest
from ..drivers.steps import Op, offload
from ..running import RunningSandbox
from . import complaints, debuggers, files, network, others, owners, translations
from .complaints import Complaint
from .scene import Scene

_RULES: dict[str, tuple[Callable[[Scene, Complaint], str | Op[str]], ...]] = {
    "ENOENT": (files.out_of_sight, files.unwritable),
    "EACCES": (files.out_of_sight, files.unwritable),
    "EROFS": (files.out_of_sight, files.unwritable),
    "ENOSPC": (files.no_room,),
    "EPERM": (others.forbidden_call, files.set_id),
    "EINVAL": (others.unmapped_owner,),
    "EAGAIN": (others.too_many_processes,),
    "EAFNOSUPPORT": (network.no_sockets,),
    "ECONNREFUSED": (network.hosts_loopback,),
    "unreachable": (network.unreachable,),
    "module": (others.missing_module,),
    "program": (others.missing_program, files.out_of_sight),
    "variable": (others.missing_variable,),
    "root": (others.forbidden_call, others.needs_root),
}
# These fail without a word.
_QUIET_TEST = re.compile(r"\s*(grep|test|\[\[?|false|cmp|diff|which|command -v)(\s|$)")
# Each may cost a look inside the sandbox.
_MOST_EXAMINED = 3


def with_hint(running: RunningSandbox, request: CodeRequest, result: Result) -> Op[Result]:
    """For a call that failed."""
    if result._hint:
        return result
    try:
        hint = yield from _explain(Scene(running, request, result))
    except (SandboxClosedError, OSError):
        return result  # it stands, though the sandbox is gone or the host cannot be asked
    return attrs.evolve(result, hint=printable(hint)) if hint else result


def _explain(scene: Scene) -> Op[str]:
    if hint := (yield from owners.lost(scene)):
        return hint
    languages = translations.languages(scene.code, scene.environment)
    english = (yield from offload(lambda: translations.to_english(languages))) if languages else {}
    unexplained: list[Complaint] = []
    for complaint in complaints.read(scene.result, scene.code, english):
        if unexplained and not _may_follow_from(unexplained[0], complaint, scene.code):
            continue
        if _ended_in_another_test(complaint, scene.code):
            break
        if hint := others.declared_difference(scene, complaint) or debuggers.refused(scene, complaint):
            return hint
        for rule in _RULES.get(complaint.kind, ()):
            verdict = rule(scene, complaint)
            if hint := verdict if isinstance(verdict, str) else (yield from verdict):
                return hint
        if complaint.kind and (complaint.paths or complaint.kind != "ENOENT"):
            unexplained.append(complaint)
        if len(unexplained) == _MOST_EXAMINED:
            break
    return ""


def _may_follow_from(last: Complaint, earlier: Complaint, code: str) -> bool:
    """Whether `last` misses a file that an earlier step was to make. If not, the code got over that step."""
    names = filter(None, map(posixpath.basename, last.paths))
    return last.kind == "ENOENT" and any(name in earlier.line or code.count(name) > 1 for name in names)


def _ended_in_another_test(complaint: Complaint, code: str) -> bool:
    """Whether a script went on after the complaint, and has the exit code of a test of something else."""
    *before, last = re.split(r"[;\n]", code.strip())
    if not before or not _QUIET_TEST.match(last) or re.search(r"\bset -\w{0,9}e", code):
        return False
    return not any(word in last for word in (*complaint.paths, complaint.line.partition(":")[0]))
