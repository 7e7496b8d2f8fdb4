"""Plain TCP: the sandbox's own kernel turns each connection that would leave towards the proxy's port.

This only shows the way, as the proxy's variables do. The namespace still has no interface but loopback.
"""

from __future__ import annotations

import errno
import struct

from ..shared.c_modules import socket
from . import iptables, netlink, nftables, route_helper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..shared.messages import RedirectRule, RedirectSettings

_SO_ORIGINAL_DST = 80
_DNS_PORT = 53


class Redirect:
    """Make it while the agent still has its capabilities. `refusal` is the errno, if the kernel would not.

    With `user_space`, the kernel is gVisor's.
    """

    def __init__(self, settings: RedirectSettings, *, user_space: bool) -> None:
        self.refusal = 0
        self.dns: socket.socket | None = None
        self.families: list[socket.AddressFamily] = []
        self._settings = settings
        self._tables: list[tuple[socket.socket, list[RedirectRule]]] = []
        self._helper: socket.socket | None = None
        try:
            for family in socket.AF_INET, socket.AF_INET6:
                if rules := [r for r in settings["rules"] if netlink.family_of(r["address"]) == family]:
                    self._install(family, rules, user_space)
            self._add_addresses(user_space)
            self.dns = _bind_dns(settings["resolver"])
        except OSError as error:
            self.refusal = error.errno or errno.EIO

    def _install(self, family: socket.AddressFamily, rules: list[RedirectRule], user_space: bool) -> None:
        if user_space:
            table = iptables.open_table(family)
            iptables.install(table, rules, self._settings["port"])
            self._tables.append((table, rules))
        else:
            nftables.install(family, rules, self._settings["port"])
        self.families.append(family)

    def _add_addresses(self, user_space: bool) -> None:
        # With no address but 127.0.0.1, glibc takes the machine to have no IPv4 (AI_ADDRCONFIG).
        netlink.add_to_loopback(socket.inet_aton(self._settings["resolver"]), 8)
        sources = self._settings["sources"]
        if sources and user_space:
            self._helper = route_helper.start(sources)
            route_helper.ask(self._helper)
        for address in () if user_space else sources:
            netlink.add_to_loopback(address, 8 * len(address))
            netlink.route_all_to_loopback(netlink.family_of(address))

    def renew(self) -> None:
        """In a copy. gVisor leaves its tables and routes out of a checkpoint."""
        try:
            for table, rules in self._tables:
                iptables.install(table, rules, self._settings["port"])
            if self._helper:
                route_helper.ask(self._helper)
        except OSError as error:
            self.refusal = error.errno or errno.EIO

    def diverts(self, port: int) -> bool:
        """Whether a connection to this port of the loopback may be turned."""
        return any(first <= port <= last for first, last in self._settings["loopback_ports"])


def _bind_dns(address: str) -> socket.socket:
    dns = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    dns.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the workload may have a server of its own
    dns.bind((address, _DNS_PORT))
    return dns


def dialled(client: socket.socket) -> tuple[str, int] | None:
    """Where a connection to the proxy's port was going, unless it was to that port."""
    family = client.family
    try:
        if family == socket.AF_INET:
            port, address = struct.unpack(
                "!2xH4s8x", client.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16)
            )
        else:
            told = client.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
            port, address = struct.unpack("!2xH4x16s4x", told)
        original = socket.inet_ntop(family, address), port
        return None if original == client.getsockname()[:2] else original
    except OSError:  # it was not redirected, or has been reset already
        return None
