"""Hints about what the caller has and the sandbox has not, and about processes, system calls and users."""

from __future__ import annotations

import os
import re
import sys

import attrs

from ...plan.layout import is_within
from ..drivers.steps import Op, offload
from . import on_host
from .complaints import Complaint
from .network import STRICT
from .scene import Scene

# Standard modules that Python has dropped. No package of that name is what the code wants.
_DROPPED = {
    *("BaseHTTPServer", "ConfigParser", "Cookie", "HTMLParser", "Queue", "SimpleHTTPServer", "SocketServer"),
    *(
        "StringIO",
        "Tkinter",
        "__builtin__",
        "cPickle",
        "cStringIO",
        "commands",
        "cookielib",
        "httplib",
        "imp",
    ),
    *("md5", "sets", "thread", "urllib2", "urlparse", "xmlrpclib"),
}
_FORKING = r"fork|spawn|subprocess|Popen|os\.system"
_FORBIDDEN_CALLS = (
    r"\b(unshare|setns|nsenter|u?mount|pivot_root|(set)?hostname|settimeofday|"
    r"clock_settime|set date|reboot|dmesg|namespace)\b"
)
_HIGHEST_ID = 65535


def declared_difference(scene: Scene, complaint: Complaint) -> str:
    """A sign is an error's words. In "xattr...not supported", the failure also has to mention xattr."""
    for difference in () if scene.limits_itself else scene.plan.differences:
        for sign in difference.signs:
            *about, words = sign.split("...")
            is_told = words in complaint.line and words not in scene.code
            if is_told and all(complaint.mentions(re.escape(part)) for part in about):
                return difference.text
    return ""


def missing_module(scene: Scene, complaint: Complaint) -> Op[str]:
    """A package's name may differ from its module's, and a guess could name a squatter's. So none is made."""
    found = re.search(r"No module named '?([A-Za-z]\w{0,63})(?![\w.])", complaint.line, re.ASCII)
    name = found[1] if found else ""
    if not name or name in sys.stdlib_module_names or name in _DROPPED:
        return ""
    if complaint.doing.strip() and not complaint.mentions("import"):
        return ""  # a pickle, say, which names its author's own modules too
    present = yield from scene.ask("modules", scene.policy.workdir, name)
    if not present or any(_is_slip(name, other) for other in {*present, *sys.stdlib_module_names}):
        return ""
    if (yield from offload(lambda: on_host.has_own_module(name))):
        return (
            f"The caller imports {name!r} from a directory that the sandbox does not see. Add it to `mounts`."
        )
    if scene.policy.allow_install:
        return (
            f"{name!r} is not installed in the sandbox. A Python cell can add its package with %pip install."
        )
    return f"{name!r} is not installed in the sandbox. The caller can add its package with `install()`."


def _is_slip(typed: str, name: str) -> bool:
    """The same but for case, a swap of neighbours, a wrong letter, or one more or less in the middle."""
    typed, name = typed.lower(), name.lower()
    if len(typed) == len(name):
        swaps = (typed[:at] + typed[at + 1] + typed[at] + typed[at + 2 :] for at in range(len(typed) - 1))
        wrong = sum(one != other for one, other in zip(typed, name, strict=True))
        return wrong <= (len(name) > 4) or name in swaps
    short, long = sorted((typed, name), key=len)
    shortened = (long[:at] + long[at + 1 :] for at in range(1, len(long) - 1))
    return len(long) == len(short) + 1 > 5 and short in shortened


def missing_program(scene: Scene, complaint: Complaint) -> Op[str]:
    name = complaint.line.split(": ")[-2]
    if scene.plan.image and complaint.line == "isolate: python3: command not found":
        return "The image has no python3 on its PATH. Use one that has, or run its own programs with `exec`."
    path = None if scene.plan.image else (yield from offload(lambda: on_host.program(name)))
    if not path:
        return ""
    shown = [*(str(mount.source) for mount in scene.policy.mounts), "/usr", "/bin", "/sbin", sys.prefix]
    if any(is_within(os.path.abspath(path), top) for top in shown):
        return ""
    return f"{name!r} is on the caller's PATH, outside the sandbox. It needs `mounts`, and a PATH in `env`."


def missing_variable(scene: Scene, complaint: Complaint) -> str:
    found = re.search(r"^KeyError: '(\w{1,100})'|(\w{1,100}): (?:unbound|parameter)", complaint.line)
    if not found or (found[1] and not complaint.mentions(r"\benviron\b")):
        return ""
    name = found[1] or found[2]
    if name in scene.environment:
        return ""
    # The same whether the caller has it or not, which is not for the code's reader to learn.
    if on_host.looks_secret(name):
        advice = "None of the caller's variables enter. `secrets` supplies credentials."
        return advice if name.isupper() else ""
    return (
        f"None of the caller's variables enter. `env` can set {name}." if on_host.has_variable(name) else ""
    )


def too_many_processes(scene: Scene, complaint: Complaint) -> Op[str]:
    limit = scene.policy.limits.processes
    if limit is None or scene.limits_itself or not complaint.mentions(rf"{_FORKING}|thread"):
        return ""
    # Processes and threads are numbered in turn, so a low number shows that there never were so many.
    newest = "".join((yield from scene.ask("newest_pid")))
    if re.fullmatch(r"[0-9]{1,9}", newest) and int(newest) < limit:
        return ""
    return f"The sandbox was at limits.processes, which is {limit} and counts threads."


def forbidden_call(scene: Scene, complaint: Complaint) -> str:
    if scene.policy.syscalls == "strict" and complaint.mentions(_FORKING):
        return STRICT
    is_called = re.search(rf"\.{_FORBIDDEN_CALLS}\(", complaint.doing)
    if is_called or attrs.evolve(complaint, doing="").mentions(_FORBIDDEN_CALLS):
        return "The sandbox forbids that system call, even to root. No setting allows it."
    return ""


def needs_root(scene: Scene, complaint: Complaint) -> str:
    if scene.is_root or complaint.doing.strip():  # an exception is as likely to mean a tree's root
        return ""
    if scene.policy.as_built:
        return "The code runs as the image's USER. Run it with user='root'."
    if scene.policy.allow_root:
        return "The code runs as an ordinary user, and sudo cannot change that. Run it with user='root'."
    otherwise = scene.difference("userland") or "The system's programs can be changed only in an `image`."
    return f"The code runs as an ordinary user. Root takes `allow_root=True` and user='root'. {otherwise}"


def unmapped_owner(scene: Scene, complaint: Complaint) -> str:
    numbers = re.findall(r"(?<![\w./-])[0-9]{5,10}\b", f"{complaint.line} {complaint.doing} {scene.code}")
    if not scene.is_root or not complaint.mentions("owner|chown|chgrp|group"):
        return ""
    if not any(int(number) > _HIGHEST_ID for number in numbers):
        return ""
    return f"The sandbox has the user and group ids 0 to {_HIGHEST_ID} only. For tar, add --no-same-owner."
