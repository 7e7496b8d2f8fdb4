"""Hints about connections that never reached the proxy. Those that did are the result's `denials`."""

from __future__ import annotations

import re
from ipaddress import IPv4Address

from ...policy.addresses import Target
from ..drivers.steps import Op, offload
from . import on_host
from .complaints import Complaint
from .scene import Scene

_NO_NETWORK = (
    "The sandbox has no network, only its own loopback. `network=Network(allow=[...])` lets it reach hosts, "
    "and `install()` adds Python packages without one."
)
_ONLY_BY_PROXY = "The sandbox reaches hosts only by the proxy in $HTTPS_PROXY, with no DNS or plain TCP: {}."
_NO_ROUTE = "The sandbox has a route to an address only if `Network(allow=[...])` lists it, and only for TCP."
STRICT = "syscalls='strict' forbids new processes and network sockets."
_LOOPBACK_PORT = re.compile(r"(?:localhost|127\.0\.0\.1|::1)['\"\]]?(?::|,? ?port[ =]|, ?)(\d{1,5})\b")
_MOST_PORTS = 3


def _without_sockets(scene: Scene) -> str:
    return STRICT if scene.policy.syscalls == "strict" else scene.difference("loopback")


def no_sockets(scene: Scene, complaint: Complaint) -> str:
    return _without_sockets(scene)


def unreachable(scene: Scene, complaint: Complaint) -> str:
    if scene.result.denials:
        return ""
    if hint := _without_sockets(scene):
        return hint
    if not scene.policy.network.allow:
        return "" if scene.running.plan.has_proxy else _NO_NETWORK  # it may have tried a peer
    if lack := scene.running.start_check.lack_of_plain_tcp():
        return _ONLY_BY_PROXY.format(lack)
    # A name that does not resolve, and was not denied, is unknown to the host too.
    return _NO_ROUTE if re.search("unreachable|UNREACH|No route|connect to", complaint.line) else ""


def hosts_loopback(scene: Scene, complaint: Complaint) -> Op[str]:
    texts = (complaint.line, complaint.doing, scene.code)
    ports = [int(port) for port in next(filter(None, map(_LOOPBACK_PORT.findall, texts)), [])[:_MOST_PORTS]]
    if not ports:
        # curl says the same of an address that it has no route to.
        is_remote = re.search(r"connect to (?!127\.|0\.)\d+\.\d+\.\d+\.\d+ port", complaint.line)
        return unreachable(scene, complaint) if is_remote else ""
    if hint := _without_sockets(scene):
        return hint
    if scene.running.start_check.lack_of_plain_tcp() and any(
        scene.running.rules.allows(Target(IPv4Address("127.0.0.1"), port)) for port in ports
    ):
        return unreachable(scene, complaint)
    port = yield from offload(lambda: on_host.callers_listener(ports))
    if port is None:
        return ""
    return (
        f"The sandbox's loopback is its own, and port {port} is open on the host's. "
        f"Network(allow=['127.0.0.1:{port}']) lets the code reach it."
    )
