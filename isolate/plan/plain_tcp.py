"""What lets a program that knows no proxy reach it: a resolver's settings, and the rules of a redirect."""

from __future__ import annotations

from ipaddress import ip_network

import attrs

from ..policy.addresses import Block
from ..policy.rules import Rule, Rules
from ..shared.constants import STAND_IN_PREFIX, UNREDIRECTED_PORTS
from ..shared.messages import RedirectRule, RedirectSettings
from .layout import AnyMount, Entry
from .proxy_settings import PROXY_PORT

_RESOLVER = "127.0.0.53"
_STAND_INS = ip_network((STAND_IN_PREFIX + bytes(2), 16))
_ALL_PORTS = (0, 65535)
# By IP version: the loopback, an address of the sandbox's own to connect from, and all addresses.
_BLOCKS = {4: ("127.0.0.0/8", "198.18.0.1", "0.0.0.0/0"), 6: ("::1/128", "2001:2::1", "::/0")}


def with_resolver(parts: list[Entry | AnyMount]) -> list[Entry | AnyMount]:
    """The system's `parts`, with an /etc that leads the C library to the guest agent's resolver."""
    ours = Entry("/etc/resolv.conf", "file", f"nameserver {_RESOLVER}\n", mode=0o644)
    return [*(_with_dns(part) for part in parts if part.path != ours.path), ours]


def _with_dns(part: Entry | AnyMount) -> Entry | AnyMount:
    if isinstance(part, Entry) and part.path == "/etc/nsswitch.conf":
        return attrs.evolve(part, content=part.content.replace("hosts: files\n", "hosts: files dns\n"))
    return part


def redirect(rules: Rules) -> RedirectSettings:
    """What goes to the proxy, which judges it: the stand-ins for names, and listed ports of the loopback.

    So do all other addresses, if the list has any of that IP version. Otherwise they have no route.
    """
    listed = [(block, rule.ports) for rule in rules.allowed if (block := _addresses(rule))]
    table, sources, loopback_ports = [], [], []
    for version in sorted({4, *(block.version for block, _ in listed)}):
        loopback, source, everywhere = map(ip_network, _BLOCKS[version])
        table.append(_rule(loopback, redirect=False, source_ports=UNREDIRECTED_PORTS))
        table += [_rule(_STAND_INS, redirect=True)] * (version == 4)
        is_routed = version == 4 and any(rule.pattern == "*" for rule in rules.allowed)
        for block, ports in (each for each in listed if each[0].version == version):
            is_routed |= block.prefixlen < loopback.prefixlen or not block.overlaps(loopback)
            if block.overlaps(loopback):
                shared = max(block, loopback, key=lambda each: each.prefixlen)
                spans = [(port, port) for port in ports] or [_ALL_PORTS]
                table += (_rule(shared, redirect=True, ports=span) for span in spans)
                loopback_ports += spans
        if is_routed:
            table += (_rule(own, redirect=False) for own in (loopback, source))
            table.append(_rule(everywhere, redirect=True))
            sources.append(source.network_address.packed)
    return {
        "port": PROXY_PORT,
        "resolver": _RESOLVER,
        "sources": sources,
        "loopback_ports": loopback_ports,
        "rules": table,
    }


def _addresses(rule: Rule) -> Block | None:
    if not isinstance(rule.pattern, str):
        return rule.pattern
    return ip_network("127.0.0.1") if rule.pattern == "localhost" else None


def _rule(
    block: Block,
    *,
    redirect: bool,
    ports: tuple[int, int] = _ALL_PORTS,
    source_ports: tuple[int, int] = _ALL_PORTS,
) -> RedirectRule:
    return {
        "address": block.network_address.packed,
        "mask": block.netmask.packed,
        "ports": ports,
        "source_ports": source_ports,
        "redirect": redirect,
    }
