"""The process that `backends.selection.starts` runs: it starts one backend, and prints how that went."""

from __future__ import annotations

import json
import time
import warnings
from typing import Any

from .. import backends
from ..backends.base import HasStartTimeout
from ..errors import BackendUnavailableError, SandboxError
from ..handles.sandbox import Sandbox


def main(name: str, deadline: str) -> None:
    began = time.monotonic()
    warnings.simplefilter("ignore")
    facts: dict[str, Any]
    try:
        facts = {"works": True, **_start(name, float(deadline))}
    except BackendUnavailableError as error:
        facts = {"works": False, "cause": error.cause, "remedy": error.remedy}
    except SandboxError as error:
        facts = {"works": False, "cause": str(error), "remedy": "Act on that, or use another backend."}
    print(json.dumps({"backend": name, "seconds": round(time.monotonic() - began, 3), **facts}), flush=True)


def _start(name: str, deadline: float) -> dict[str, Any]:
    backend = backends.resolve(name)
    if isinstance(backend, HasStartTimeout):
        backend = backend.with_start_timeout(deadline)
    with Sandbox(backend) as sandbox:
        sandbox.run("pass").check()
        description = sandbox.describe()
    held = {name: description.limits[name]["mechanism"] for name in ("memory", "processes", "disk")}
    facts = {name: getattr(description, name) for name in ("kernel", "layers", "not_covered")}
    return {**facts, "mechanisms": held}
