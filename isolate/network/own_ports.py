"""Ports on which this process itself serves. No policy lets a sandbox reach them."""

from __future__ import annotations

import errno
import socket

from ..policy.addresses import Address

_reserved: set[int] = set()


def reserve(port: int) -> None:
    _reserved.add(port)


def is_reserved(address: Address, port: int) -> bool:
    if port not in _reserved:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    # Only an address of this machine's can be bound. Binding sends nothing.
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno != errno.EADDRNOTAVAIL or address.is_loopback
    return True
