"""The entries of an allow-list, and what a list of them permits. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from ipaddress import ip_network

import attrs

from ..errors import PolicyError
from .addresses import (
    Address,
    Block,
    Host,
    Target,
    is_public,
    parse_address,
    parse_host,
    parse_port,
    spell,
    split_port,
)

WEB_PORTS = (80, 443)

_FORMS = "Write it like 'example.com', '*.example.com', 'example.com:8443' or '192.0.2.7:5432'."
_URL = re.compile(r"(?:[A-Za-z][\w+.-]*://)?(?:[^/?#]*@)?([^/?#@]*)(?:[/?#].*)?", re.DOTALL)
_BLOCK = re.compile(r"([0-9.]+|[0-9a-fA-F]*:[0-9a-fA-F:]*)/[0-9]+")


@attrs.frozen
class Rule:
    """`pattern` is a name, "*." and a name, "*", or a block of addresses. No `ports` means all of them."""

    pattern: str | Block
    ports: tuple[int, ...]

    @classmethod
    def parse(cls, setting: str, entry: object) -> Rule:
        if not isinstance(entry, str):
            raise PolicyError(f"{setting}: an entry must be text, not {type(entry).__name__}. {_FORMS}")
        try:
            return cls._parse(entry.strip())
        except ValueError as error:
            problem = error
        url = _URL.fullmatch(entry.strip())
        if url and url[1] != entry.strip() and not _BLOCK.match(entry.strip()):
            # The URL itself is not quoted, as it may hold a password.
            try:
                advice = f"Write {str(cls._parse(url[1]))!r}, which stands for every path there."
            except ValueError:
                advice = _FORMS
            raise PolicyError(f"{setting}: an entry is a host and perhaps a port, not a URL. {advice}")
        raise PolicyError(f"{setting}: cannot read {entry!r}: {problem}. {_FORMS}")

    @classmethod
    def _parse(cls, entry: str) -> Rule:
        host, port = split_port(entry)
        ports = WEB_PORTS if port is None else () if port == "*" else (parse_port(port),)
        if host == "*":
            return cls(host, ports)
        if _BLOCK.fullmatch(bare := host.removeprefix("[").removesuffix("]")):
            return cls(ip_network(bare), ports)
        wild = "*." if host.startswith("*.") else ""
        if "*" in host.removeprefix(wild):
            raise ValueError("* can stand only for whole labels, at the start")
        parsed = parse_host(host.removeprefix(wild))
        if isinstance(parsed, str):
            return cls(wild + parsed, ports)
        if wild:
            raise ValueError("* cannot be part of an address")
        return cls(ip_network(parsed), ports)

    def __str__(self) -> str:
        pattern, host = self.pattern, self.only_host
        text = spell(host) if host is not None else f"[{pattern}]" if ":" in str(pattern) else str(pattern)
        return text if self.ports == WEB_PORTS else f"{text}:{self.ports[0] if self.ports else '*'}"

    @property
    def only_host(self) -> Host | None:
        """The host, unless this stands for many."""
        if isinstance(self.pattern, str):
            return None if self.pattern.startswith("*") else self.pattern
        return self.pattern.network_address if self.pattern.num_addresses == 1 else None

    def matches(self, target: Target) -> bool:
        return self.has_port(target.port) and self.has_host(target.host)

    def has_port(self, port: int) -> bool:
        return not self.ports or port in self.ports

    def has_host(self, host: Host) -> bool:
        if not isinstance(self.pattern, str):
            return not isinstance(host, str) and host in self.pattern
        if not isinstance(host, str):
            return self.pattern == "*" and is_public(host)
        return host.endswith(self.pattern[1:]) if self.pattern.startswith("*") else host == self.pattern

    def has_hosts_of(self, other: Rule) -> bool:
        if isinstance(other.pattern, str):
            return self.has_host(other.pattern)  # a "*" in it is matched as a label would be
        if isinstance(self.pattern, str) and other.only_host is None:
            return False
        return self.has_host(other.pattern[0]) and self.has_host(other.pattern[-1])

    def shared_with(self, other: Rule) -> Rule | None:
        """What both allow, if all the hosts of one are the other's too."""
        ports = tuple(port for port in self.ports or other.ports if other.has_port(port))
        if self.ports and not ports:
            return None
        if self.has_hosts_of(other):
            return Rule(other.pattern, ports)
        return Rule(self.pattern, ports) if other.has_hosts_of(self) else None


@attrs.frozen
class Rules:
    """An allow-list, with the names that are pinned to an address."""

    allowed: tuple[Rule, ...]
    pins: Mapping[str, Address]

    @classmethod
    def of(cls, allow: Iterable[str], hosts: Mapping[str, str]) -> Rules:
        pins = {name: parse_address(address) for name, address in hosts.items()}
        return cls(tuple(Rule.parse("network.allow", entry) for entry in allow), pins)

    def allows(self, target: Target) -> bool:
        return any(rule.matches(target) for rule in self.allowed)

    def allows_name(self, name: str) -> bool:
        """On any port."""
        return any(rule.has_host(name) for rule in self.allowed)

    def may_dial(self, target: Target, address: Address) -> bool:
        """Whether a target that is allowed may be reached at this address."""
        if is_public(address) or (isinstance(target.host, str) and self.pins.get(target.host) == address):
            return True
        return self.allows(Target(address, target.port))

    def overlaps(self, rule: Rule) -> bool:
        return any(
            own.has_hosts_of(rule) and (not rule.ports or any(map(own.has_port, rule.ports)))
            for own in self.allowed
        )

    def covers(self, rule: Rule) -> bool:
        wider = [own for own in self.allowed if own.has_hosts_of(rule)]
        # Only a rule for all ports has port 0.
        return all(any(own.has_port(port) for own in wider) for port in rule.ports or (0,))

    def narrowed(self, to: Rules) -> Rules:
        """Every pin stays, since a name without its pin would lead somewhere new."""
        for rule in to.allowed:
            if not self.covers(rule):
                raise PolicyError(
                    f"network.allow: {str(rule)!r} would widen what is allowed now, which is "
                    f"{list(map(str, self.allowed))}. A network can only be narrowed; make a new sandbox."
                )
        for name, address in to.pins.items():
            if self.pins.get(name) != address:
                raise PolicyError(
                    f"network.hosts: {name!r} cannot be given a new address once the sandbox is made. "
                    "Leave `hosts` out, and its entries stay as they are."
                )
        return Rules(to.allowed, self.pins)
