"""`forward`: a guest's port on the host's loopback."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

import attrs

from ...errors import PolicyError
from ..drivers.reactor import on_reactor
from ..drivers.steps import Op
from ..running import RunningSandbox
from ..session import Session

if TYPE_CHECKING:
    from ...network.listener import Listener


@attrs.frozen
class Forwarding:
    running: RunningSandbox
    listener: Listener
    address: tuple[str, int]
    owner: object  # the sandbox lives for as long as its forwards are in use

    def close(self) -> Op[None]:
        """Free the port, and cut the connections through it. Calling this again does nothing."""
        if self.running.is_ours:
            yield from on_reactor(self.listener.close)
            self.running.listeners.discard(self.listener)


def forward(session: Session, port: int, *, host_port: int = 0) -> Op[Forwarding]:
    """Give a server on the guest's `port` an address on the host's loopback, until that is closed.

    The server need not be listening yet. Without a `host_port`, a free one is chosen.
    """
    check_ports(port, host_port)
    running = yield from reachable(session)
    from ...network.listener import Listener

    listening = listen(host_port)
    forwarding = Forwarding(
        running, Listener(running.connection, listening, port), listening.getsockname(), session
    )
    running.listeners.add(forwarding.listener)
    if running.connection.ending:  # too late for the sandbox to close it
        yield from forwarding.close()
        raise running.error()
    return forwarding


def check_ports(port: int, host_port: int) -> None:
    for name, number, least in (("port", port, 1), ("host_port", host_port, 0)):
        if type(number) is not int or not least <= number < 65536:
            raise PolicyError(f"forward: {name} must be a number from {least} to 65535, not {number!r}.")


def reachable(session: Session) -> Op[RunningSandbox]:
    session.plan.check_sockets("forward")
    running = yield from session.running()
    running.check_loopback("forward")
    return running


def listen(host_port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", host_port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise PolicyError(f"forward: {error.strerror}. Choose another host_port, or leave it out.") from None
