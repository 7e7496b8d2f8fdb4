"""What becomes of each key of a service: it is honoured, has no effect by its nature, or is refused."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import suggest
from ..formats.compose.keys import SERVICE_KEYS
from ..formats.compose.nodes import Node
from ..formats.place import UnreadableError
from ..plan.capabilities import NAMES, kept_capabilities
from ..policy import Policy
from . import values
from .values import note, refuse

# By the other modules of this folder.
_READ = """
    build command configs container_name cpu_period cpu_quota cpus depends_on deploy entrypoint env_file
    environment extends extra_hosts healthcheck hostname image links mem_limit network_mode networks
    pids_limit platform profiles pull_policy restart runtime secrets shm_size stdin_open stop_grace_period
    stop_signal storage_opt tmpfs tty user volumes working_dir
"""
# The guest agent is always the init, any port can be reached, and there is no swap, scheduler or log driver.
_WITHOUT_EFFECT = """
    annotations attach cpu_shares develop expose init label_file labels logging mem_reservation
    mem_swappiness memswap_limit
"""
ACCEPTED = frozenset((_READ + _WITHOUT_EFFECT).split())

_REMOVE = "Remove it, here or in one of `overrides`"
_NAMESPACE = f"A sandbox shares no namespace with the host or with another service. {_REMOVE}."
_RESOLVER = f"Names are looked up by the host, and only those that `network=` allows. {_REMOVE}."
_REFUSALS = {
    "privileged": f"It would give the service the host. {_REMOVE}. Root in the sandbox needs no such key.",
    "use_api_socket": f"The engine's socket would give the service the host. {_REMOVE}.",
    **dict.fromkeys(("pid", "ipc", "uts", "userns_mode", "cgroup"), _NAMESPACE),
    **dict.fromkeys(("dns", "dns_opt", "dns_search"), _RESOLVER),
    "read_only": f"A service's root is writable, though no change reaches its image. {_REMOVE}.",
    "ulimits": f"{_REMOVE}, and run `ulimit` in the command.",
    "volumes_from": "Give both services the same named volume instead.",
    "scale": "Each service runs once. Give each copy a name of its own.",
    "blkio_config": f"{_REMOVE}, and set Limits(disk_bandwidth=...) or Limits(disk_iops=...).",
}
# These say no more than would hold without them.
_AS_WITHOUT = {"ipc": ("private", "shareable"), "cgroup": ("private",), "scale": ("1",)}
_FLAGS = ("privileged", "use_api_socket", "read_only", "oom_kill_disable")


def check(service: Node, policy: Policy) -> list[UnreadableError]:
    """Every key that is refused outright."""
    refusals = []
    for key, node in values.given(service).items():
        try:
            _BY_GRANT.get(key, _check_key)(node, key, policy)
        except UnreadableError as refusal:
            refusals.append(refusal)
    return refusals


def _check_key(node: Node, key: str, policy: Policy) -> None:
    if key not in SERVICE_KEYS:
        refuse(node, key, f"A service has no such key. {suggest(key, SERVICE_KEYS).partition('Choose')[0]}")
    if key in ACCEPTED or (key in _FLAGS and not values.flag(node, key)):
        return
    if key not in _AS_WITHOUT or node.text() not in _AS_WITHOUT[key]:
        refuse(node, key, _REFUSALS.get(key, f"A sandbox has nothing like it. {_REMOVE}."))


def _ports(node: Node, key: str, policy: Policy) -> None:
    note(node, key, "A file opens no port on the host. To reach one, call stack[NAME].forward(PORT).")


def _capabilities(node: Node, key: str, policy: Policy) -> None:
    held = {name.removeprefix("CAP_") for bit, name in NAMES.items() if kept_capabilities(policy) >> bit & 1}
    for item in node.one_or_more():
        name = item.text().upper().removeprefix("CAP_")
        if key == "cap_drop":
            if name == "ALL" or name in held:
                refuse(item, key, f"Root in a sandbox keeps {', '.join(sorted(held))}. {_REMOVE}.")
        elif name == "SYS_PTRACE":
            _needs_debugging(item, key, policy)
        elif name not in held:
            refuse(item, key, f"No sandbox has {name}. {_REMOVE}.")


def _security_options(node: Node, key: str, policy: Policy) -> None:
    for item in node.one_or_more():
        if item.text().replace(":", "=") != "seccomp=unconfined":
            refuse(item, key, f"{item.text()} is not for a file to choose: the policy does. {_REMOVE}.")
        _needs_debugging(item, key, policy)


def _needs_debugging(item: Node, key: str, policy: Policy) -> None:
    if policy.syscalls != "debug":
        refuse(item, key, f"{item.text()} is not granted. For debuggers, pass syscalls='debug'.")
    note(item, key, f"In place of {item.text()}, the service has what syscalls='debug' allows.")


def _devices(node: Node, key: str, policy: Policy) -> None:
    for item in node.sequence():
        is_short = isinstance(item.value, str)
        paths = item.text().split(":") if is_short else [item["source"].text(), item["target"].text()]
        if paths[0] not in policy.devices:
            refuse(
                item, key, f"{paths[0]} is not granted. If you trust the service, pass it in devices=[...]."
            )
        if any(path not in ("", paths[0], "rw", "rwm") for path in paths[1:]):
            refuse(item, key, f"A device keeps its path and its permissions. Write only {paths[0]}.")


def check_gpus(node: Node, key: str, policy: Policy) -> None:
    if not policy.gpus:
        refuse(node, key, "No GPU is granted. If you trust the service with the driver, pass gpus='all'.")
    for request in node.value if isinstance(node.value, list) else [node]:
        if isinstance(request.value, dict) and (
            request["device_ids"] or request["count"].text() not in ("", "all", "-1")
        ):
            note(
                request, key, "The service has all that `gpus` grants. To choose, set that in services={...}."
            )


_BY_GRANT: dict[str, Callable[[Node, str, Policy], None]] = {
    "ports": _ports,
    "cap_add": _capabilities,
    "cap_drop": _capabilities,
    "security_opt": _security_options,
    "devices": _devices,
    "gpus": check_gpus,
}
