"""Hosts, parsed once and strictly, and which addresses are public. Nothing here does I/O."""

from __future__ import annotations

import functools
import re
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

Address = IPv4Address | IPv6Address
Block = IPv4Network | IPv6Network
# A name is in lower case, with no trailing dot.
Host = str | Address

# The port of a name that is only being looked up.
NO_PORT = 0
# What programs take for one host.
LOCALHOST: tuple[Host, ...] = ("localhost", IPv4Address("127.0.0.1"), IPv6Address("::1"))

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
# A resolver takes 127.1, 0x7f000001 and 2130706433 for addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[0-9]{1,5}")
_LONGEST_NAME = 253

# Spelled out, because what `ipaddress` calls global differs between releases of Python.
_NOT_PUBLIC = (
    "0.0.0.0/8",  # this host
    "10.0.0.0/8",
    "100.64.0.0/10",  # carrier-grade NAT, and overlay networks
    "127.0.0.0/8",
    "168.63.129.16/32",  # Azure's host agent
    "169.254.0.0/16",  # link-local, and most metadata services
    "172.16.0.0/12",
    "192.0.0.0/24",  # protocol assignments
    "192.0.2.0/24",  # documentation
    "192.88.99.0/24",  # 6to4 relays
    "192.168.0.0/16",
    "198.18.0.0/15",  # benchmarking
    "198.51.100.0/24",  # documentation
    "203.0.113.0/24",  # documentation
    "224.0.0.0/3",  # multicast, reserved and broadcast
    "::/3",  # with the next two, all that is not global unicast
    "4000::/2",
    "8000::/1",
    "2001::/23",  # protocol assignments, Teredo among them
    "2001:db8::/32",  # documentation
    "2002::/16",  # 6to4
    "3fff::/20",  # documentation
)
_NAT64_PREFIX = bytes.fromhex("0064ff9b") + bytes(8)


class Target(NamedTuple):
    """Where a connection is to go. This one value is matched, resolved and dialled."""

    host: Host
    port: int

    def __str__(self) -> str:
        return f"{spell(self.host)}:{self.port}"


def spell(host: Host) -> str:
    """As in a URL."""
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def parse_address(text: str) -> Address:
    """An IPv4 address in IPv6 clothes comes back as what it is."""
    if "%" in text:
        raise ValueError("an address cannot have a zone")
    address = ip_address(text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def parse_host(text: str) -> Host:
    """Raise `ValueError`, whose text says why but never quotes `text`."""
    if not text.isascii():
        raise ValueError("an international name must be in its xn-- form")
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if ":" in name or _NUMBER.fullmatch(labels[-1]):
        try:
            return parse_address(name[1:-1] if name[0] + name[-1] == "[]" and ":" in name else name)
        except ValueError:
            raise ValueError("it is not a valid address") from None
    if len(name) > _LONGEST_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it is not a valid host name")
    return name


def parse_port(text: str) -> int:
    if not _PORT.fullmatch(text) or not 0 < int(text) < 65536:
        raise ValueError("the port must be a number from 1 to 65535")
    return int(text)


def split_port(text: str) -> tuple[str, str | None]:
    """With a port, an IPv6 address needs its brackets."""
    host, colon, port = text.rpartition(":")
    return (host, port) if colon and (":" not in host or host.endswith("]")) else (text, None)


def parse_target(authority: str, default_port: int | None = None) -> Target:
    host, port = split_port(authority)
    return Target(parse_host(host), parse_port(str(default_port) if port is None else port))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address.packed.startswith(_NAT64_PREFIX)):
        return is_public(IPv4Address(address.packed[-4:]))
    return not any(address in block for block in _not_public())


@functools.cache
def _not_public() -> tuple[Block, ...]:
    return tuple(map(ip_network, _NOT_PUBLIC))
