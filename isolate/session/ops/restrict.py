"""`restrict`: a narrower network for a running sandbox."""

from __future__ import annotations

import functools

from ...policy import Network
from ...policy.network import network_of, rules_of
from ..drivers.reactor import on_reactor
from ..drivers.steps import Op
from ..session import Session


def restrict(session: Session, *, network: Network | None) -> Op[None]:
    """Narrow the network for good, and close the connections that it no longer allows.

    `None`, like an empty list, is no network. To widen it is a `PolicyError`.
    """
    wanted = rules_of(network_of(network))
    running = yield from session.running()
    if running.proxy:
        yield from on_reactor(functools.partial(running.proxy.restrict, wanted))
    else:
        running.rules.narrowed(wanted)
