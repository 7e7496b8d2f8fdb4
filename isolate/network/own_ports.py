"""Ports on which this process itself serves, or its replicas. No policy lets a sandbox reach them."""

from __future__ import annotations

import errno
import socket

from ..policy.addresses import Address

_reserved: set[int] = set()
_elsewhere: tuple[set[int], set[Address]] = set(), set()


def reserve(port: int) -> None:
    _reserved.add(port)


def reserve_elsewhere(ports: set[int], addresses: set[Address]) -> None:
    """At these addresses and at every private one, since a Service's or a new pod's address is not known."""
    global _elsewhere
    _elsewhere = ports, addresses


def is_reserved(address: Address, port: int) -> bool:
    address, (ports, addresses) = getattr(address, "ipv4_mapped", None) or address, _elsewhere
    if port in ports and (address in addresses or not address.is_global):
        return True
    if port not in _reserved:
        return False
    # Only an address of this machine's can be bound. Binding sends nothing.
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL or address.is_loopback
    return True
