"""`forward`: a guest's port on the host's loopback."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

import attrs

from ...errors import PolicyError
from ..drivers.reactor import on_reactor
from ..drivers.steps import Op
from ..running import Link
from ..session import Session

if TYPE_CHECKING:
    from ...network.listener import Listener


@attrs.frozen
class Forwarding:
    link: Link
    listener: Listener
    address: tuple[str, int]
    owner: object  # the sandbox lives for as long as its forwards are in use

    def close(self) -> Op[None]:
        """Free the port, and cut the connections through it. Calling this again does nothing."""
        if self.link.is_ours:
            yield from on_reactor(self.listener.close)
            self.link.listeners.discard(self.listener)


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
