"""From a client's arguments to a sandbox's settings. One that is not trusted can only narrow a policy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ... import backends
from ...errors import PolicyError, suggest
from ...handles.sandbox import AsyncSandbox
from ...plan.layout import is_within
from ...policy import Limits, Network, Policy, Secret, values
from ...policy.network import rules_of
from ...policy.rules import Rule
from ..arguments import BESIDES_THE_POLICYS, FIELDS, decode_backend, decode_field, table
from .callers import Caller
from .refusal import Widening

DEFAULT = "default"
_MOST_RULES = 1000


@attrs.frozen(kw_only=True)
class NamedPolicy:
    """
    Attributes:
        backend: As `decode_backend` takes it. A client may name a deeper one.
        images: What a client may ask for in place of `image`.
        pool: How many are kept ready.
        idle: Seconds. The default for its sandboxes, and the most that a client may ask for.
    """

    policy: Policy = attrs.field(factory=Policy)
    backend: object = None
    image: str | None = None
    images: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    pool: int = 0
    idle: float | None = None


@attrs.frozen
class Settings:
    backend: backends.Backend
    policy: Policy
    image: str | None
    preload: tuple[str, ...]

    def sandbox(self, restore: str | None = None) -> AsyncSandbox:
        return AsyncSandbox(
            self.backend, policy=self.policy, image=self.image, preload=self.preload, restore=restore
        )


def pick(caller: Caller, policies: Mapping[str, NamedPolicy], arguments: Mapping[str, Any]) -> NamedPolicy:
    name = arguments.get("policy", DEFAULT)
    offered = [each for each in policies if caller.policies is None or each in caller.policies]
    if not isinstance(name, str):
        raise PolicyError(f"policy: give the name of one of the server's. {suggest('', offered)}")
    if name not in offered:
        raise PolicyError(
            f"policy: the server offers you none named {name[:100]!r}. {suggest(name, offered)}"
        )
    return policies[name]


def settings_of(named: NamedPolicy, arguments: Mapping[str, Any], *, trusted: bool) -> Settings:
    values.check_keys("sandbox", arguments, Policy, others=BESIDES_THE_POLICYS)
    base = named.policy
    changes: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in FIELDS:
            changes[name] = _override(name, base, value) if trusted else narrow(name, base, value)
    workdir = changes.get("workdir", base.workdir)
    # Its directory would be made in the host's files, or laid over what a mount hides.
    if not trusted and workdir != base.workdir and any(is_within(workdir, m.target) for m in base.mounts):
        raise _wider("workdir", "only one outside its mounts")
    if "network" in changes and "secrets" not in changes:
        changes["secrets"] = _still_allowed(base.secrets, changes["network"])
    backend = decode_backend(arguments.get("backend", named.backend) if trusted else named.backend)
    image, preload = arguments.get("image", named.image), arguments.get("preload", named.preload)
    preload = values.items("preload", preload)
    if not trusted and "backend" in arguments:
        backend = _deeper(backend, arguments["backend"])
    if not trusted and image not in (named.image, *named.images):
        raise _wider("image", "only an image that its `images` lists")
    # The host may import these, once for all sandboxes.
    if not trusted and not all(module in named.preload for module in preload):
        raise _wider("preload", f"only {list(named.preload)}")
    return Settings(backend, attrs.evolve(base, **changes) if changes else base, image, preload)


def narrow(name: str, base: Policy, value: object) -> object:
    """A field that has no rule yet is the server's alone."""
    return RULES.get(name, _servers_own)(name, getattr(base, name), value)


def _wider(name: str, allowed: str) -> Widening:
    return Widening(
        f"{name}: a client can only narrow the server's policy, which allows {allowed}. Leave the setting "
        "out, pick another policy, or have one added to the server's configuration."
    )


def _override(name: str, base: Policy, value: object) -> object:
    if name == "limits":
        return attrs.evolve(base.limits, **table(name, value))
    return decode_field(name, value)


def _servers_own(name: str, given: object, value: object) -> object:
    if value is not None:
        raise _wider(name, "no client to set this")
    return given


def _all_or_none(name: str, given: object, value: object) -> object:
    """The value is never decoded, since even an error would tell what the host has."""
    if value not in ([], None):
        raise _wider(name, "no client to name any, only to give up all with []")
    return FIELDS[name].default


def _free(name: str, given: object, value: object) -> object:
    return decode_field(name, value)


def _added(name: str, given: Any, value: object) -> object:
    wanted = decode_field(name, value)
    return {**given, **wanted} if isinstance(given, Mapping) else given | wanted


def _only_off(name: str, given: object, value: object) -> object:
    if decode_field(name, value) and not given:
        raise _wider(name, "only false")
    return value


def _syscalls(name: str, given: Any, value: object) -> object:
    order = ("strict", "default", "debug")
    if order.index(decode_field(name, value)) > order.index(given):
        raise _wider(name, f"{given!r} at most")
    return value


def _storage(name: str, given: object, value: object) -> object:
    if decode_field(name, value) == "disk" and given == "memory":
        raise _wider(name, "only 'memory'")
    return value or given


def _limits(name: str, given: Any, value: object) -> object:
    wanted, defaults, changes = decode_field(name, value), Limits(), {}
    for limit in table(name, value):
        asked, most = getattr(wanted, limit), getattr(given, limit)
        if (asked or math.inf) <= (most or math.inf):
            changes[limit] = asked
        # A `Limits` sends these two even if its maker never set them.
        elif limit not in ("output", "timeout") or asked != getattr(defaults, limit):
            is_size = limit in ("memory", "disk", "disk_bandwidth", "output")
            shown = values.in_units(most) if is_size else f"{most:.10g}"
            raise _wider(f"limits.{limit}", f"{shown} at most")
    return attrs.evolve(given, **changes)


def check_length(network: Network) -> None:
    """Each connection is held against the whole list, on a thread that all sandboxes share."""
    if len(network.allow) > _MOST_RULES:
        raise PolicyError(f"network.allow: keep to {_MOST_RULES} entries. One like '*.example.com' is many.")


def _network(name: str, given: Any, value: object) -> object:
    wanted: Network = decode_field(name, value)
    check_length(wanted)
    if wanted.hosts:
        raise _wider("network.hosts", "no client to pin a name")
    try:
        rules_of(given).narrowed(rules_of(wanted))
    except PolicyError:
        raise _wider("network.allow", f"{list(given.allow) or 'no network'}") from None
    return Network(wanted.allow, given.hosts if wanted.allow else {})


RULES: dict[str, Callable[[str, Any, object], object]] = {
    "mounts": _all_or_none,
    "devices": _all_or_none,
    "gpus": _all_or_none,
    "secrets": _all_or_none,
    "apparmor": _servers_own,
    "selinux": _servers_own,
    "workdir": _free,
    "env": _added,
    "require": _added,
    "allow_root": _only_off,
    "as_built": _only_off,
    "allow_install": _only_off,
    "syscalls": _syscalls,
    "storage": _storage,
    "limits": _limits,
    "network": _network,
}


def _still_allowed(secrets: tuple[Secret, ...], network: Any) -> list[Secret]:
    rules = rules_of(network)
    hosts = {
        secret: [host for host in secret.hosts if rules.overlaps(Rule.parse("secrets.hosts", host))]
        for secret in secrets
    }
    return [Secret(secret.name, secret.value, left) for secret, left in hosts.items() if left]


def _deeper(given: backends.Backend, name: object) -> backends.Backend:
    depths = backends.names_by_depth()
    deeper = depths[: depths.index(given.name)] if given.name in depths else []
    if name == given.name:
        return given
    if name not in deeper:
        raise _wider("backend", f"only the names {[given.name, *reversed(deeper)]}, without options")
    return decode_backend(name)
