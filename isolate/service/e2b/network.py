"""From what a client wishes of the network to an allow-list within the server's."""

from __future__ import annotations

from ipaddress import ip_network

from ...handles.sandbox import AsyncSandbox
from ...policy import Network
from ...policy.network import rules_of
from ...policy.rules import WEB_PORTS, Rule, Rules
from ...session.drivers.in_loop import run_async
from ...session.drivers.reactor import on_reactor
from ..core.refusal import Refusal, Widening
from .fields import Fields, unsupported

_EVERYWHERE = "0.0.0.0/0"
_MOST_ENTRIES = 256


def allowed(offered: Network, wish: Fields, *, has_internet: bool) -> Rules:
    """E2B's default is the internet, which here means all that the server's policy has."""
    rules, allow, deny = rules_of(offered), wish.texts("allowOut"), wish.texts("denyOut")
    if len(allow) + len(deny) > _MOST_ENTRIES:
        raise Refusal(400, f"network: keep allowOut and denyOut to {_MOST_ENTRIES} entries.")
    named = [rule for entry in allow if entry != _EVERYWHERE for rule in _part_of(rules, entry)]
    is_closed = not has_internet or any(not ip_network(entry, strict=False).prefixlen for entry in deny)
    if _EVERYWHERE in allow or not (is_closed or deny):
        return rules
    if not is_closed and rules.allowed:
        raise unsupported(
            "Denying only some addresses", f"Put {_EVERYWHERE} in denyOut, and what is needed in allowOut."
        )
    return Rules(tuple(dict.fromkeys(named)), rules.pins)


def _part_of(rules: Rules, entry: str) -> list[Rule]:
    """An entry of E2B's has no port, and so gets those that the server allows."""
    wanted = Rule.parse("network.allowOut", entry)
    if wanted.ports != WEB_PORTS:
        found = [wanted] * rules.covers(wanted)
    else:
        found = [Rule(wanted.pattern, own.ports) for own in rules.allowed if own.has_hosts_of(wanted)]
        found += [own for own in rules.allowed if wanted.has_hosts_of(own) and rules.covers(own)]
    if not found:
        raise Widening(
            f"network.allowOut: the server's policy does not allow {entry[:200]!r}. Leave it out, or have it "
            "added to the template's `network` in the server's configuration."
        )
    return found


async def apply(sandbox: AsyncSandbox, wanted: Rules) -> None:
    """Unlike `restrict`, this may give back what an earlier call took, up to the sandbox's policy."""
    checked = rules_of(sandbox.policy.network).narrowed(wanted)
    proxy = (await run_async(sandbox._core.running())).proxy

    async def replace() -> None:
        assert proxy
        proxy.gate.rules = checked
        await proxy.restrict(checked)

    if proxy:
        await run_async(on_reactor(replace))
