"""What a client's request for a build comes to, within the server's policy."""

from __future__ import annotations

from typing import Any

import attrs

from ...images.reference import is_path
from ..core import narrowing
from ..core.callers import Caller
from ..core.narrowing import NamedPolicy, Settings
from ..core.refusal import Widening
from ..core.service import Service
from . import policies
from .dockerfile import Dockerfile
from .fields import Fields, unsupported
from .templates import Templates

# What the SDKs ask for when a template names no image.
_USUAL_IMAGE = "e2bdev/base"


@attrs.frozen
class Plan:
    """`settings` are for its steps, and `arguments` for its sandboxes."""

    dockerfile: Dockerfile
    base_image: str
    settings: Settings
    arguments: dict[str, Any]
    start: str
    ready: str
    is_forced: bool


def plan_of(
    service: Service, templates: Templates, caller: Caller, limits: dict[str, int], request: Fields
) -> Plan:
    request.only("fromImage", "fromTemplate", "force", "steps", "startCmd", "readyCmd")
    parent_name = request.get("fromTemplate", "")
    parent = templates.find(caller, parent_name)
    arguments: dict[str, Any] = {
        "policy": parent.arguments["policy"] if parent else parent_name or policies.BASE
    }
    named = narrowing.pick(caller, service.policies, arguments)
    if not named.policy.allow_root:
        raise Widening(
            f"A build runs as root, which the server's policy {arguments['policy']!r} does not allow. Have "
            "allow_root set there."
        )
    policy = named.policy
    if policy.require or policy.apparmor or policy.selinux or policy.syscalls == "strict":
        raise unsupported(
            "A build under `require`, `apparmor`, `selinux` or strict system calls",
            "Build the image elsewhere, and name it in a policy.",
        )
    arguments |= {"limits": limits} if limits else {}
    steps, owner = request.get("steps", list[object]()), caller.name
    inherited = (parent.arguments["env"]["USER"], parent.arguments["workdir"]) if parent else ()
    dockerfile = Dockerfile(steps, owner, *inherited)
    is_forced = request.get("force", False) or any(Fields(step).get("force", False) for step in steps)
    environment = policies.identity(dockerfile.user.partition(":")[0])
    return Plan(
        dockerfile,
        parent.image if parent else _base_image(named, request.get("fromImage", "") or _USUAL_IMAGE),
        narrowing.settings_of(named, arguments, trusted=False),
        arguments | {"workdir": dockerfile.workdir, "env": environment},
        request.get("startCmd", parent.start if parent else ""),
        request.get("readyCmd", parent.ready if parent else ""),
        is_forced,
    )


def _base_image(named: NamedPolicy, asked: str) -> str:
    """The client's text only picks from the server's list. It never reaches the image store."""
    from ...builder.options import canonical

    if asked == _USUAL_IMAGE and named.image:
        return named.image
    listed = [image for image in (named.image, *named.images) if image and not is_path(image)]
    if len(asked) <= 300 and not is_path(asked):
        for image in listed:
            if canonical(image) == canonical(asked):
                return image
    raise Widening(
        f"fromImage: the server's policy does not list {asked[:200]!r}. Use one of {listed}, or have it "
        "added to `images` of [policies.base] in the server's configuration."
    )
