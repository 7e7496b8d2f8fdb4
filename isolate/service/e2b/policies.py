"""The named policies that E2B's default templates stand for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from ...policy.policy import has_default_workdir
from ..core.narrowing import DEFAULT, NamedPolicy
from ..core.service import Service

BASE = "base"
BUILT_IN = (BASE, "code-interpreter-v1")
USER, HOME = "user", "/home/user"


def identity(user: str) -> dict[str, str]:
    return {"USER": user, "LOGNAME": user, "HOME": "/root" if user == "root" else f"/home/{user}"}


def add_built_in(service: Service) -> None:
    """They follow `default`, so a server that has set its depth or its limits gives no way round them."""
    for name in BUILT_IN:
        named = service.policies.get(name) or attrs.evolve(service.policies[DEFAULT], pool=0)
        policy = named.policy
        if name not in service.policies and named == NamedPolicy():
            policy = attrs.evolve(policy, allow_root=True, limits=attrs.evolve(policy.limits, timeout=None))
        if has_default_workdir(policy) and not policy.as_built:
            policy = attrs.evolve(policy, workdir=HOME, env={**identity(USER), **policy.env})
        service.policies[name] = attrs.evolve(named, policy=policy)


def attempts(service: Service, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments to try in turn. A built-in gives up root on a machine that has only one user to give."""
    yield arguments
    policy = service.policies[arguments["policy"]].policy
    is_needed = policy.as_built or "image" in arguments
    if arguments["policy"] in BUILT_IN and policy.allow_root and not is_needed:
        yield arguments | {"allow_root": False}
