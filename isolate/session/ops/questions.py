"""Answering what a running cell asks of the host: the magics' code, or an install. It may ask anything."""

from __future__ import annotations

from ...backends.support import bundle
from ...errors import InstallError, PolicyError
from ...shared import Violation
from ...shared.checking import checked
from ...shared.messages import CellAnswer, CellQuestion
from ..drivers.steps import Op
from ..session import Session
from .install import install

_MOST_REQUIREMENTS, _LONGEST_REQUIREMENT = 200, 200
_LONGEST_INSTALL = 600
_NOT_ALLOWED = (
    "Nothing was installed: code may not install packages here. The caller can allow it with "
    "allow_install=True (--install for %%isolate, a kernel or the MCP server), or call install()."
)
_BY_NAME = (
    "Nothing was installed: give packages by name, as in 'rich>=13' or 'httpx[http2]'. "
    "Paths, URLs and options such as --index-url are refused."
)


def answer(session: Session, question: object, seconds: float | None) -> Op[tuple[CellAnswer, str]]:
    """The answer, and what only the caller may learn. `seconds` is what the cell has left."""
    asked = checked(CellQuestion, question)
    if asked["op"] == "magics":
        return {"package": bundle.pack_late("guest.magics")}, ""
    requirements = asked.get("requirements", [])
    if not all(type(each) is str for each in requirements):
        raise Violation("a requirement is not text")
    if not session.policy.allow_install:
        return {"error": _NOT_ALLOWED, "has_network": bool(session.policy.network.allow)}, ""
    if len(requirements) > _MOST_REQUIREMENTS or any(
        len(each) > _LONGEST_REQUIREMENT for each in requirements
    ):
        return {"error": f"Nothing was installed: ask for at most {_MOST_REQUIREMENTS} short names."}, ""
    timeout = _LONGEST_INSTALL if seconds is None else min(max(seconds, 0.01), _LONGEST_INSTALL)
    try:
        added = yield from install(session, *requirements, on_progress=None, timeout=timeout)
    except PolicyError:
        return {"error": _BY_NAME}, ""
    except InstallError as error:
        # pip's words name the caller's index and paths.
        return {"error": f"Could not install {' '.join(requirements)}."}, str(error)
    return {"installed": added, "directory": session.plan.package_directory}, ""
