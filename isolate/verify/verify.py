"""A live check of a sandbox: harmless probes from inside, at canaries of its own making, judged outside."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import attrs

from ..linux.idmap import is_privileged
from ..session.drivers.in_thread import run_blocking
from ..session.running import RunningSandbox
from ..session.session import Session
from .canaries import private_directory
from .mounts_and_limits import LIMITS, ROOTS_LIMITS, MountsAndLimits
from .reach import Reach
from .verification import Check, Verification


def verify(sandbox: Session) -> Verification:
    """It blocks."""
    running = run_blocking(sandbox.running())
    faults = running.while_open(lambda: list(running.start_check.faults()))
    checks = [Check("read-back", not faults, "; ".join(faults) or "the wall is still as its backend claims")]
    users = [None, "root"] if running.plan.policy.allow_root else [None]
    with ExitStack() as cleanup:
        place = private_directory(running.plan, cleanup)
        trials = MountsAndLimits(sandbox, place, os.geteuid(), cleanup)
        reach = Reach(place, _canaries_owner(running), trials.twin, cleanup)
        for user in users:
            checks += _by(user, [*reach.checks(sandbox, user), *trials.mounts(user)])
        for user, name in itertools.product(users, LIMITS):
            if user is None or name in ROOTS_LIMITS:
                checks += _by(user, trials.limit(name, user))
    return Verification(sandbox.backend.name, tuple(checks), trials.skipped)


def _by(user: str | None, checks: Iterable[Check]) -> Iterator[Check]:
    return (attrs.evolve(check, name=f"{check.name}, as {user}") if user else check for check in checks)


def _canaries_owner(running: RunningSandbox) -> int:
    """The guest's id on the host, if the caller is root and so can give things to it."""
    start_check = running.start_check
    if not (is_privileged() and start_check.process and start_check.sees_agent):
        return os.geteuid()
    process = start_check.process
    if running.plan.policy.allow_root:
        for inside, on_host, count in running.while_open(lambda: process.id_map("uid_map")):
            if inside <= running.plan.user[0] < inside + count:
                return on_host + running.plan.user[0] - inside
    return min(running.while_open(process.status).uids)
