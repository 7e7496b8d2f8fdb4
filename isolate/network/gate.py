"""The proxy's decisions: what one sandbox may reach, and the record of what it was refused."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import NoReturn

import attrs

from ..policy import Policy, Secret
from ..policy.addresses import LOCALHOST, NO_PORT, Host, Target, parse_host
from ..policy.network import rules_of
from ..policy.rules import Rule
from ..result import Denial
from . import own_ports
from .dial import Dialer, Route
from .peers import Link

logger = logging.getLogger("isolate.network")
logger.addHandler(logging.NullHandler())

_MOST_DENIALS = 100
# A name under one of these, or with no dot at all, is never a public host's.
_LOCAL_DOMAINS = (".localhost", ".local", ".localdomain", ".internal", ".home.arpa")


class Refused(Exception):
    """A denial, already on record. The text is for the guest."""

    def __init__(self, denial: Denial, detail: str = "") -> None:
        told = attrs.evolve(denial, address=None)  # the guest must not learn what inner names resolve to
        super().__init__(f"{told} ({detail})" if detail else str(told))
        self.denial = denial


class Gate:
    def __init__(self, sandbox_id: str, policy: Policy, dialer: Dialer) -> None:
        self.rules = self._first_rules = rules_of(policy.network)
        self.secrets = [
            (Rule.parse("secrets.hosts", entry), secret)
            for secret in policy.secrets
            for entry in secret.hosts
        ]
        # The other services of its stack, by name. The rules are about the way out, and do not cover these.
        self.peers: Mapping[Host, Link] = {}
        self._id = sandbox_id
        self._dialer = dialer
        self._witnesses: dict[int, list[Denial]] = {}

    @contextlib.contextmanager
    def witness(self) -> Iterator[list[Denial]]:
        """Collect the denials meanwhile, each once. Any thread may."""
        denials: list[Denial] = []
        self._witnesses[id(denials)] = denials
        try:
            yield denials
        finally:
            del self._witnesses[id(denials)]

    def secrets_for(self, target: Target) -> list[Secret]:
        if target.host in self.peers:  # a Compose file can give a service any name
            return []
        return [secret for rule, secret in self.secrets if rule.matches(target)]

    async def route(self, target: Target, *, plain: bool = False) -> Route:
        """A name is looked up only once it is allowed, and every answer is checked."""
        self._check(Route(target))
        if isinstance(target.host, str) and target.host in self.rules.pins:
            route = Route(target, (self.rules.pins[target.host],), pinned=True)
        else:
            route = Route(target, await self._dialer.resolve(target.host))
        self._check(route)
        if not route.addresses and self._dialer.proxy_for(route, plain=plain) and self._may_be_local(target):
            self.refuse(target, "private-address")
        return route

    async def knows(self, text: str) -> bool:
        """Whether a name is to resolve inside. It is looked up only if it is allowed on some port."""
        try:
            name = parse_host(text)
        except ValueError as error:
            self.record(None, "malformed", str(error))
            return False
        if not isinstance(name, str):
            return False
        if name in self.peers:
            return self.peers[name].incoming.connection() is not None
        target = Target(name, NO_PORT)
        for rules, reason in ((self._first_rules, "not-allowed"), (self.rules, "restricted")):
            if not rules.allows_name(name):
                self.record(target, reason, "a look-up")
                return False
        self.log("allowed", target, "a look-up")
        if name in self.rules.pins or self._dialer.proxy_for(Route(target), plain=False):
            return True  # behind a proxy, the host may have no resolver of its own
        return bool(await self._dialer.resolve(name))

    def named(self, target: Target) -> Target:
        """A program looks `localhost` up in its own files, so its connection comes with the address."""
        by_name = Target("localhost", target.port)
        is_listed = any(rule.pattern == "localhost" and rule.matches(by_name) for rule in self.rules.allowed)
        return by_name if is_listed and target.host in LOCALHOST else target

    def _may_be_local(self, target: Target) -> bool:
        """For a name that only the host's own proxy can look up, and that nothing but "*" allows."""
        name = str(target.host)
        named = any(rule.pattern != "*" and rule.matches(target) for rule in self.rules.allowed)
        return not named and ("." not in name or name.endswith(_LOCAL_DOMAINS))

    def objection(self, route: Route) -> str | None:
        """The reason to deny a route under the present rules, if there is one."""
        for rules, reasons in (
            (self._first_rules, ("not-allowed", "private-address")),
            (self.rules, ("restricted", "restricted")),
        ):
            if not rules.allows(route.target):
                return reasons[0]
            if not all(rules.may_dial(route.target, address) for address in route.addresses):
                return reasons[1]
        if any(own_ports.is_reserved(address, route.target.port) for address in route.addresses):
            return "own-service"
        return None

    def _check(self, route: Route) -> None:
        if reason := self.objection(route):
            private = (each for each in route.addresses if not self._first_rules.may_dial(route.target, each))
            address = str(next(private)) if reason == "private-address" else None
            raise Refused(self.record(route.target, reason, address=address))

    def refuse(self, target: Target | None, reason: str, detail: str = "") -> NoReturn:
        """`detail` must not quote the guest or a server."""
        raise Refused(self.record(target, reason, detail), detail) from None

    def record(
        self, target: Target | None, reason: str, detail: str = "", *, address: str | None = None
    ) -> Denial:
        denial = Denial(str(target.host), target.port, reason, address) if target else Denial("", 0, reason)
        for denials in tuple(self._witnesses.values()):
            if len(denials) < _MOST_DENIALS and denial not in denials:
                denials.append(denial)
        self.log("denied", target, f"{reason}: {detail}" if detail else reason, logging.WARNING)
        return denial

    def log(self, decision: str, target: Target | None, detail: str = "", level: int = logging.INFO) -> None:
        if logger.isEnabledFor(level):
            host, port = (str(target.host), target.port) if target else ("", 0)
            facts = {"sandbox": self._id, "decision": decision, "host": host, "port": port}
            words = f"{decision} {target if port else host or 'a request'}" + (
                f" ({detail})" if detail else ""
            )
            logger.log(level, "sandbox %s: %s", self._id, words, extra=facts)
