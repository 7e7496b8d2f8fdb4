"""How an override file, or a service that extends another, combines with its base."""

from __future__ import annotations

import attrs

from .nodes import OVERRIDE, RESET, Node

# Of the keys that are read. Others have short forms of their own, and may differ in shape.
_MERGED = {
    *("services", "volumes", "networks", "secrets", "configs", "driver_opts", "external", "build", "args"),
    *("cap_add", "cap_drop", "devices", "security_opt", "volumes_from", "entitlements"),
    *("deploy", "resources", "limits", "pre_start", "post_start", "pre_stop"),
    *("environment", "env_file", "depends_on", "healthcheck", "extra_hosts", "tmpfs", "links", "profiles"),
    *("reservations", "ports", "aliases", "additional_contexts"),
}
# Their keys are the user's own words, which may happen to be among those above.
_PAIRS = ("args", "environment", "additional_contexts")


def merge(base: Node, over: Node, path: tuple[str, ...] = ()) -> Node:
    """Mappings merge, lists grow, and the rest is replaced. `path` leads from the top of the project."""
    if over.tag in (RESET, OVERRIDE) or not base:
        return over
    if not over:
        return base
    if len(path) > 3 and path[-2] in _PAIRS:
        return over
    if path and len(path) != 2 and path[-1] not in _MERGED and path[2:-1] != ("networks",):
        return over
    if len(path) > 2:
        base, over = long_form(path[-1], base), long_form(path[-1], over)
    over.scope.allowance.spend(
        over.place, values=1 + len(base.value or ()) // 8
    )  # it is copied, but not deeply
    if isinstance(base.value, list):
        return over.holding(base.sequence() + over.sequence())
    if isinstance(base.value, str) or (path[-1:] == ("external",) and isinstance(over.value, str)):
        return over
    merged = dict(base.mapping())
    for key, value in over.mapping().items():
        merged[key] = merge(merged[key], value, (*path, key)) if key in merged else value
    # A service is reported where it is first defined, or where it extends another.
    return (over if "extends" in over.mapping() else base).holding(merged)


def long_form(key: str, node: Node) -> Node:
    if key == "build" and isinstance(node.value, str):
        return node.holding({"context": node})
    if key in ("networks", "depends_on") and isinstance(node.value, list):
        return node.holding({item.text(): item.holding({}) for item in node.sequence()})
    if key in ("env_file", "tmpfs") and isinstance(node.value, str):
        return node.holding([node])
    if key == "extra_hosts" and isinstance(node.value, dict):
        hosts = ((name, address) for name, given in node.value.items() for address in given.one_or_more())
        return node.holding([address.holding(f"{name}={address.value}") for name, address in hosts])
    if key in _PAIRS and isinstance(node.value, list):
        pairs = ((item, *str(item.value).partition("=")) for item in node.sequence())
        return node.holding(
            {name: item.holding(value if equals else None) for item, name, equals, value in pairs}
        )
    return node


def settled(node: Node) -> Node:
    """Without the tags, which speak only of the base that they were written over."""
    value = node.value
    node.scope.allowance.spend(node.place, values=1)
    if isinstance(value, dict):
        value = {key: settled(child) for key, child in value.items() if child.tag != RESET}
    return attrs.evolve(node, value=value, tag=None)
