"""The operations that join a sandbox to the outside: its network, forwards and installs."""

from __future__ import annotations

import functools
import socket
import sys
from collections.abc import Callable

from ...errors import PolicyError
from ...handles.forward import Forwarding
from ...policy import Network, values
from ...policy.network import network_of, rules_of
from ..drivers.reactor import on_reactor
from ..drivers.steps import Op
from ..session import Session


def _to_stderr(line: str) -> None:
    print(line, end="", file=sys.stderr, flush=True)


def restrict(session: Session, *, network: Network | None) -> Op[None]:
    """Narrow the network for good, and close the connections that it no longer allows.

    `None`, like an empty list, is no network. To widen it is a `PolicyError`.
    """
    wanted = rules_of(network_of(network))
    link = yield from session.link()
    if link.proxy:
        yield from on_reactor(functools.partial(link.proxy.restrict, wanted))
    else:
        link.rules.narrowed(wanted)


def forward(session: Session, port: int, *, host_port: int = 0) -> Op[Forwarding]:
    """Give a server on the guest's `port` an address on the host's loopback, until that is closed.

    The server need not be listening yet. Without a `host_port`, a free one is chosen.
    """
    for name, number, least in (("port", port, 1), ("host_port", host_port, 0)):
        if type(number) is not int or not least <= number < 65536:
            raise PolicyError(f"forward: {name} must be a number from {least} to 65535, not {number!r}.")
    session.plan.check_sockets("forward")
    link = yield from session.link()
    link.check_loopback("forward")
    from ...network.listener import Listener

    try:
        listening = socket.create_server(("127.0.0.1", host_port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise PolicyError(f"forward: {error.strerror}. Choose another host_port, or leave it out.") from None
    forwarding = Forwarding(
        link, Listener(link.connection, listening, port), listening.getsockname(), session
    )
    link.listeners.add(forwarding.listener)
    if link.connection.ending:  # too late for the link to close it
        yield from forwarding.close()
        raise link.error()
    return forwarding


def install(
    session: Session,
    *requirements: str,
    on_progress: Callable[[str], object] | None = _to_stderr,
    timeout: float | None = 600,
) -> Op[dict[str, str]]:
    """Install Python packages, whatever the sandbox's own network, and return the versions that were added.

    The host fetches wheels under the caller's pip settings, and runs none of their code. After an
    `InstallError`, nothing has changed.

    Args:
        requirements: Such as "rich>=13". An option, a path or a URL is a `PolicyError`.
        on_progress: Called with each line of progress. By default they go to stderr.
        timeout: Seconds for resolving and downloading.
    """
    seconds = values.or_none(values.seconds, "timeout", timeout)
    if on_progress is not None and not callable(on_progress):
        raise TypeError("on_progress must be a function that takes text, such as sys.stdout.write, or None")
    if not requirements:
        return {}
    from ..installs import installing, resolver

    wanted = list(map(resolver.checked, requirements))
    link = yield from session.link()
    yield from session.installing.acquire()
    try:
        return (yield from installing.install(link, wanted, on_progress, seconds))
    finally:
        session.installs += 1
        session.installing.release()
