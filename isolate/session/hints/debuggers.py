"""Hints about what `syscalls="debug"` allows: tracing, core files and chroot."""

from __future__ import annotations

import re

from .complaints import Complaint
from .scene import Scene

_ALLOWS = "syscalls='debug' allows debuggers, tracers, leak checkers and core files."
_OUT_OF_REACH = (
    "A process can have one tracer, which has to run as the same user. The guest agent cannot be traced, "
    "nor, under kernel.yama.ptrace_scope=1, what another call's program has forked."
)
_TAIL = 2048


def refused(scene: Scene, complaint: Complaint) -> str:
    is_allowed = scene.policy.syscalls == "debug"
    if _is_chroot(complaint):
        if scene.policy.as_built:
            return "" if scene.is_root else "chroot takes user='root'."
        if is_allowed and scene.is_root:
            return ""
        needs = "chroot takes syscalls='debug', `allow_root=True` and user='root'."
        return scene.difference("userland") or needs
    if _cannot_trace(scene, complaint):
        return _OUT_OF_REACH if is_allowed else scene.difference("debuggers") or _ALLOWS
    if not is_allowed and (_is_leak_check(scene, complaint) or _is_core_limit(complaint)):
        return scene.difference("debuggers") or _ALLOWS
    return ""


def _is_chroot(complaint: Complaint) -> bool:
    is_named = ".chroot(" in complaint.doing or re.search(r"\bchroot(: cannot change|\()", complaint.line)
    return complaint.kind == "EPERM" and bool(is_named)


def _cannot_trace(scene: Scene, complaint: Complaint) -> bool:
    if complaint.line.startswith("During startup program exited"):  # gdb gives the reason as a warning
        output = scene.result.stderr_bytes or scene.result.stdout_bytes
        return b"ptrace: Operation not permitted" in output[-_TAIL:]
    if "py-spy" in scene.code and re.search(r"with elevated permissions|: EPERM: ", complaint.line):
        return True
    return complaint.kind == "EPERM" and re.search(r"\bptrace(\b|_)", complaint.line, re.I) is not None


def _is_leak_check(scene: Scene, complaint: Complaint) -> bool:
    """It has the same words for a program that is being traced, which without the setting none is."""
    words = "LeakSanitizer does not work under ptrace"
    return words in complaint.line and words not in scene.code


def _is_core_limit(complaint: Complaint) -> bool:
    return complaint.kind == "EPERM" and "ulimit: core file size" in complaint.line
