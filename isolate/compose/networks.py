"""Which services reach which, by what names, and which have the way out that the caller granted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import attrs

from ..errors import suggest
from ..formats.compose.merging import long_form
from ..formats.compose.nodes import Node
from ..policy import Network
from ..policy.addresses import parse_address
from . import values
from .values import refuse

_LONGEST_HOSTNAME = 63
_BY_NAME = "Services have no addresses of their own. Leave it out, and connect by name."


@attrs.frozen
class Attachment:
    """`names` are the service's on each of its networks. `links` are its own names for other services."""

    hostname: str
    names: Mapping[str, tuple[str, ...]]
    links: Mapping[str, str]
    has_way_out: bool

    @classmethod
    def of(cls, name: str, service: Node, project: Node) -> Attachment:
        own = [values.host_name(service, "services", name)]
        for key in "container_name", "hostname":
            if text := service[key].text():
                own.append(values.host_name(service[key], key, text))
        hostname = own[-1] if service["hostname"].text() else own[0][:_LONGEST_HOSTNAME]
        if len(hostname) > _LONGEST_HOSTNAME:
            refuse(service["hostname"], "hostname", f"Use at most {_LONGEST_HOSTNAME} characters.")
        joined = long_form("networks", service["networks"]).mapping()
        if mode := _mode(service["network_mode"]):
            if joined:
                refuse(service["networks"], "networks", "The service has a `network_mode` too. Keep one.")
            return cls(hostname, {}, {}, has_way_out=mode != "none")
        joined = joined or {"default": service.holding(None)}
        names = {network: (*own, *_aliases(settings)) for network, settings in joined.items()}
        internal = [_is_internal(network, node, project["networks"]) for network, node in joined.items()]
        return cls(hostname, names, dict(_links(service)), has_way_out=not all(internal))

    @property
    def own_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in self.names.values() for name in names))


def peers_of(name: str, attachments: Mapping[str, Attachment]) -> dict[str, str]:
    """The service behind each name that this one can look up. Of two with one name, the first has it."""
    own, peers = attachments[name], dict[str, str]()
    for other, theirs in attachments.items():
        if shared := [network for network in theirs.names if network in own.names]:
            linked = (alias for alias, target in own.links.items() if target == other)
            for alias in (*(alias for network in shared for alias in theirs.names[network]), *linked):
                peers.setdefault(alias, other)
    return {alias: other for alias, other in peers.items() if alias not in ("localhost", *own.own_names)}


def extra_hosts(service: Node, attachment: Attachment, network: Network) -> Iterator[tuple[str, str]]:
    key = "extra_hosts"
    for entry in long_form(key, service[key]).sequence():
        text, address = [*re.split("[=:]", entry.text(), maxsplit=1), ""][:2]
        name = values.host_name(entry, key, text)
        if address != "host-gateway":
            try:
                yield name, str(parse_address(address.strip("[]")))
            except ValueError:
                refuse(entry, key, f"Write it as NAME=ADDRESS, not {entry.text()!r}.")
        elif not attachment.has_way_out:
            values.note(entry, key, f"{name} leads nowhere, since the service has no way out.")
        elif name not in network.hosts:
            grant = f"Network(allow=['{name}:PORT'], hosts={{{name!r}: '127.0.0.1'}})"
            refuse(entry, key, f"host-gateway is the host itself. To grant a port of it, pass {grant}.")


def _mode(node: Node) -> str:
    if (mode := node.text()) not in ("", "none", "bridge", "default"):
        refuse(
            node,
            "network_mode",
            f"{mode!r} is refused, since a sandbox shares no network with the host or with another service. "
            "Leave it out: services reach each other by name, and `network=` grants the rest.",
        )
    return mode


def _aliases(settings: Node) -> Iterator[str]:
    for key, node in values.given(settings).items():
        if key not in ("aliases", "priority", "gw_priority"):
            refuse(node, f"networks.{key}", _BY_NAME)
    for alias in settings["aliases"].one_or_more():
        yield values.host_name(alias, "networks.aliases", alias.text())


def _is_internal(name: str, mention: Node, networks: Node) -> bool:
    if name != "default" and name not in networks.mapping():
        choices = suggest(name, ["default", *networks.mapping()])
        refuse(mention, "networks", f"{name!r} is not among the file's `networks`. {choices}")
    network = networks[name]
    external = network["external"]
    if isinstance(external.value, dict) or values.flag(external, "networks.external"):
        refuse(external, "networks.external", "A stack joins no network of the host's. Leave it out.")
    if values.given(network["ipam"]) or values.flag(network["enable_ipv6"], "networks.enable_ipv6"):
        key = "ipam" if network["ipam"] else "enable_ipv6"
        refuse(network[key], f"networks.{key}", _BY_NAME)
    known = ("driver", "internal", "name", "labels", "attachable", "external", "ipam", "enable_ipv6")
    values.check_keys(network, "networks", known)
    values.choice(network["driver"], "networks.driver", ("bridge", "overlay"))
    return values.flag(network["internal"], "networks.internal")


def _links(service: Node) -> Iterator[tuple[str, str]]:
    for link in service["links"].sequence():
        target, _, alias = link.text().partition(":")
        yield values.host_name(link, "links", alias or target), target
