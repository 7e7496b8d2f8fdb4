"""What a sandbox may connect to, and the credentials that are added on the way."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping

import attrs

from ..errors import PolicyError
from . import values
from .addresses import parse_host
from .rules import Rule, Rules

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def _entries(setting: str, given: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(Rule.parse(setting, entry)) for entry in values.items(setting, given)))


def _allow(given: Iterable[str]) -> tuple[str, ...]:
    return _entries("network.allow", given)


def _pins(given: Mapping[str, str]) -> Mapping[str, str]:
    pins: dict[str, str] = {}
    for key, value in values.environment("network.hosts", given).items():
        try:
            name, address = parse_host(key.strip()), parse_host(value.strip())
            if not isinstance(name, str) or isinstance(address, str):
                raise ValueError("it must lead from a name to an address")
        except ValueError as error:
            raise PolicyError(
                f"network.hosts: cannot read {key!r} = {value!r}: {error}. Write it like "
                "{'db.internal': '10.0.0.5'}, and put ports in `allow`."
            ) from None
        if pins.setdefault(name, str(address)) != str(address):
            raise PolicyError(f"network.hosts: {name!r} is given two addresses. Keep one.")
    return values.FrozenMapping(pins)


@values.names_unknown_keywords
@attrs.frozen
class Network:
    """What the sandbox may connect to, through a proxy on the host. It has no interface to the outside.

    Attributes:
        allow: Entries such as "example.com", "*.example.com:8443", "10.0.0.5:5432" or "10.0.0.0/8:*".
            Without a port, an entry means 80 and 443. "*" is every public address. An empty list is no
            network.
        hosts: Names pinned to addresses, which need not be public. A name still has to be in `allow`.
    """

    allow: tuple[str, ...] = attrs.field(default=(), converter=_allow)
    hosts: Mapping[str, str] = attrs.field(factory=dict, converter=_pins)


def rules_of(network: Network) -> Rules:
    return Rules.of(network.allow, network.hosts)


def network_of(value: Network | None) -> Network:
    if not isinstance(value, Network | None):
        raise PolicyError(
            f"network: {value!r} is not a Network. Write it like Network(allow=['example.com'])."
        )
    return value or Network()


class Hidden:
    """Text that no repr, `attrs.asdict` or JSON encoder shows."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def reveal(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hidden) and other._text == self._text

    def __hash__(self) -> int:
        return hash(Hidden)

    def __repr__(self) -> str:
        return "<hidden>"


@values.names_unknown_keywords
@attrs.frozen(init=False)
class Secret:
    """A credential that the code can use but not read.

    Attributes:
        name: The variable that holds a placeholder in the sandbox.
        value: What the proxy puts in the placeholder's place, in request headers.
        hosts: The only hosts that get it, each by its exact name, and allowed by the `Network`. Without a
            port, an entry means 80 and 443.
    """

    name: str
    value: Hidden
    hosts: tuple[str, ...]

    def __init__(self, name: str, value: str | Hidden, hosts: Iterable[str] = ()) -> None:
        # No message quotes the name before it is known not to be the value, put in the wrong place.
        if not isinstance(name, str) or not _VARIABLE.fullmatch(name):
            raise PolicyError(
                "secrets.name: it must be a variable's name, as in Secret('API_KEY', value, ...)."
            )
        text = value.reveal() if isinstance(value, Hidden) else value
        if not isinstance(text, str) or not text:
            raise PolicyError(
                f"secrets.{name}: the value is empty, or not text. Is your variable for it set?"
            )
        if not text.isascii() or not text.isprintable() or text != text.strip():
            raise PolicyError(
                f"secrets.{name}: a header can hold only printable ASCII, with no space or line end around "
                "it. If the value came from a file, strip it."
            )
        entries = _entries("secrets.hosts", hosts)
        if not entries or any(Rule.parse("secrets.hosts", entry).only_host is None for entry in entries):
            raise PolicyError(
                f"secrets.{name}: name each host that may get it exactly, as in hosts=['api.example.com']."
            )
        self.__attrs_init__(name, Hidden(text), entries)

    @property
    def placeholder(self) -> str:
        """What the code sees. It depends on the name alone, so a file that holds it stays good."""
        return f"isolate-secret-{hashlib.sha256(self.name.encode()).hexdigest()[:24]}"


def secret_from_environment(name: str, variable: object, hosts: Iterable[str]) -> Secret:
    """`variable` is not quoted, in case it is the value itself."""
    value = os.environ.get(variable, "") if isinstance(variable, str) else ""
    return Secret(name, value, hosts)


def secrets_of(given: Iterable[Secret]) -> tuple[Secret, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    secrets = tuple(given) if is_list else ()
    if not is_list or not all(isinstance(secret, Secret) for secret in secrets):
        raise PolicyError(
            "secrets: expected a list, such as [Secret('API_KEY', value, hosts=['example.com'])]."
        )
    return secrets


def check_secrets(secrets: Iterable[Secret], network: Network, env: Mapping[str, str]) -> None:
    taken = set(env)
    for secret in secrets:
        if secret.name in taken:
            raise PolicyError(f"secrets.{secret.name}: `env` or another secret has this name. Keep one.")
        taken.add(secret.name)
        for entry in secret.hosts:
            if not rules_of(network).overlaps(Rule.parse("secrets.hosts", entry)):
                raise PolicyError(
                    f"secrets.{secret.name}: the network does not allow {entry!r}. Add it to "
                    "Network(allow=[...]); without a port, an entry means 80 and 443."
                )
