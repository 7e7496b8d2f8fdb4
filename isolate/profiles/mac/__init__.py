"""The AppArmor profiles and the SELinux module, filled in for this host. Nothing here loads one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from importlib import resources
from string import Template

from ...errors import PolicyError
from ...plan.host import host_userland
from ...plan.layout import Bind, is_within

APPARMOR_DIRECTORY = "/etc/apparmor.d"

_PLAIN_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_TAKEN_NAMES = re.compile(r"unconfined|isolate-(launcher.*|launched|runsc)")
# AppArmor 3 has no word for these, and allows both. From version 4, a profile has to.
_SINCE_ABI_4 = {
    "userns": "  userns,",
    "queues": "\n  # Message queues in its own namespace.\n  mqueue,",
}


def apparmor(name: str = "isolate", read: Iterable[str] = (), write: Iterable[str] = ()) -> str:
    """The sandbox's profile. It covers the running Python's environment, and the given guest paths."""
    if not _PLAIN_NAME.fullmatch(name) or _TAKEN_NAMES.fullmatch(name):
        raise PolicyError(f"--name: {name!r} cannot name this profile. Write it like 'isolate-grader'.")
    python = (part.path for part in host_userland().parts if isinstance(part, Bind))
    own = [path for path in python if not any(is_within(path, system) for system in ("/usr", "/etc"))]
    rules = [_tree(path, "rmix") for path in (*own, *read)] + [_tree(path, "rwlkmix") for path in write]
    return _fill("sandbox.apparmor", name=name, paths="\n".join(dict.fromkeys(rules)))


def selinux() -> str:
    return _text("sandbox.cil")


def launcher(home: str, env: str, runsc: str | None) -> str:
    rule = "\n  # But for the one runsc that root has named.\n  change_profile /** -> isolate-runsc,"
    return _fill(
        "launcher.apparmor",
        home=home,
        env=_literal(env),
        runsc_rule=rule if runsc else "",
        runsc_profile=_fill("runsc.apparmor", runsc=_literal(runsc)) if runsc else "",
    )


def _text(file: str) -> str:
    return resources.files(__name__).joinpath(file).read_text()


def _fill(file: str, **values: str) -> str:
    """A line that comes out empty is left out."""
    is_new = os.path.exists(f"{APPARMOR_DIRECTORY}/abi/4.0")
    values |= _SINCE_ABI_4 if is_new else dict.fromkeys(_SINCE_ABI_4, "")
    lines = [line for line in _text(file).splitlines(keepends=True) if values.get(line.strip()[1:]) != ""]
    return Template("".join(lines)).substitute(values, abi="4.0" if is_new else "3.0")


def _tree(path: str, rights: str) -> str:
    inside = os.path.normpath(path).strip("/")
    if not path.startswith("/") or not inside:
        raise PolicyError(f"{path!r} is not a path beneath /. Give it as the sandbox sees it, like /srv/job.")
    return f"  /{_literal(inside)}{{,/,/**}} {rights},"


def _literal(path: str) -> str:
    """Spell out every byte that AppArmor could take for a pattern, a variable or the end of a rule."""
    return re.sub(rb"[^\w/.-]", lambda match: b"\\x%02x" % match[0][0], os.fsencode(path)).decode()
