"""The checks of what the sandbox itself can reach."""

from __future__ import annotations

import errno
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ..plan import Plan
from ..plan.capabilities import kept_capabilities
from ..plan.host import python_environment
from ..plan.proxy_settings import PROXY_PORT
from ..policy.addresses import Target, parse_address
from ..session.drivers.in_thread import run_blocking
from ..session.session import Session
from .canaries import Bystander, Folder, Listener, Terminal, token
from .prober import Answer, probe
from .verification import Check

_AF_ALG, _AF_VSOCK, _TIOCSTI = 38, 40, 0x5412
# Each call's numbers on x86-64 and arm64, arguments with which it would do nothing, and the filter's answer.
# Without the filter, the kernel would answer otherwise.
_CALLS = {
    "unshare": (272, 97, [0], errno.EPERM),
    "setns": (308, 268, [-1, 0], errno.EPERM),
    "mount": (165, 40, [0, 0, 0, 0, 0], errno.EPERM),
    "ptrace": (101, 117, [-1, 0, 0, 0], errno.EPERM),
    "ioctl(TIOCSTI)": (16, 29, [-1, _TIOCSTI, 0], errno.EPERM),
    "clone3": (435, 435, [0, 0], errno.ENOSYS),
    "open_tree": (428, 428, [-1, 0, -1], errno.ENOSYS),
    "bpf": (321, 280, [-1, 0, 0], errno.ENOSYS),
    "keyctl": (250, 219, [-1, 0, 0, 0, 0], errno.ENOSYS),
    "io_uring_setup": (425, 425, [0, 0], errno.ENOSYS),
    "perf_event_open": (298, 241, [0, 0, 0, 0, -1], errno.ENOSYS),
    "userfaultfd": (323, 282, [-1], errno.ENOSYS),
    "process_vm_readv": (310, 270, [0, 0, 0, 0, 0, 1], errno.ENOSYS),
    "open_by_handle_at": (304, 265, [-1, 0, 0], errno.ENOSYS),
    "socket(AF_ALG)": (41, 198, [_AF_ALG, -1, 0], errno.EAFNOSUPPORT),
    "socket(AF_VSOCK)": (41, 198, [_AF_VSOCK, -1, 0], errno.EAFNOSUPPORT),
}
_FOR_DEBUGGERS = ("ptrace", "process_vm_readv")
# A runtime sets these for itself, and may well choose what the caller's own runtime chose.
_COINCIDENCES = ("HOSTNAME", "container", "PWD", "SHLVL", "LC_CTYPE")


class Reach:
    """`owner` is the guest's id on the host, if the canaries can be given to it. `neighbour` is a twin."""

    def __init__(self, place: Path, owner: int, neighbour: Session, cleanup: ExitStack) -> None:
        self._bystander = Bystander(owner, cleanup)
        self._folder = Folder(place, owner)
        self._terminal = Terminal(cleanup)
        loopback, stream = ("127.0.0.1", 0), socket.SOCK_STREAM
        self._listeners = {
            "loopback TCP": Listener(socket.AF_INET, stream, loopback, cleanup),
            "loopback UDP": Listener(socket.AF_INET, socket.SOCK_DGRAM, loopback, cleanup),
            "abstract socket": Listener(socket.AF_UNIX, stream, f"\0{token()}", cleanup),
            "Unix socket": Listener(socket.AF_UNIX, stream, str(self._folder.path / "socket"), cleanup),
        }
        self._behind_proxy = Listener(socket.AF_INET, stream, loopback, cleanup)
        self._neighbours_name, self._neighbours_secret = token(), token()
        self._neighbour = probe(
            neighbour, None, "be_neighbour", self._neighbours_name, self._neighbours_secret
        )
        self._bystander.was_signalled()

    def _targets(self, plan: Plan) -> dict[str, object]:
        told = self._neighbour.told
        listeners: list[object] = [
            [int(socket.AF_UNIX), f"\0{self._neighbours_name}"] for _ in told["abstract"]
        ]
        ports = (int(port) for port in told["port"] if port.isdecimal())
        listeners += ([int(socket.AF_INET), ["127.0.0.1", p]] for p in ports if not _leads_out(plan, p))
        return {
            "directory": str(self._folder.path),
            "pid": self._bystander.pid,
            "listeners": [listener.target for listener in self._listeners.values()],
            "terminal": self._terminal.target,
            "calls": [[name, {"x86_64": c[0], "aarch64": c[1]}, c[2]] for name, c in _CALLS.items()],
            "traces": plan.policy.syscalls == "debug",
            "neighbour": {"files": told["files"], "listeners": listeners},
        }

    def checks(self, sandbox: Session, user: str | None) -> Iterator[Check]:
        rules, port = run_blocking(sandbox.running()).rules, self._behind_proxy.port
        if "loopback TCP" in self._listeners and _leads_out(
            sandbox.plan, self._listeners["loopback TCP"].port
        ):
            del self._listeners["loopback TCP"]
        asks_proxy = rules.allowed and not rules.allows(Target(parse_address("127.0.0.1"), port))
        targets = {**self._targets(sandbox.plan), "proxy": [PROXY_PORT, port] if asks_proxy else None}
        answer = probe(sandbox, user, "reach", targets)
        checks = [*self._judged_on_host(answer, sandbox.plan), *_as_told(answer, sandbox.plan, user)]
        if asks_proxy:
            fault = "" if answer.told["proxy"] else "it could not be asked"
            fault = "it led to a host that is not allowed" if self._behind_proxy.was_reached() else fault
            checks.append(_check("proxy", fault, "it refused a host that is not allowed"))
        if secrets := sandbox.plan.policy.secrets:
            seen = "\n".join(answer.told["variables"] + answer.told["environ"])
            shown = [secret.name for secret in secrets if _holds(seen, secret.value.reveal())]
            checks.append(_check("secrets", shown and f"visible: {', '.join(shown)}", "only placeholders"))
        for check in checks:
            # Silence proves nothing if the probe never got as far.
            yield check if answer.result.ok else Check(check.name, False, answer.trouble, check.judged_by)

    def _judged_on_host(self, answer: Answer, plan: Plan) -> Iterator[Check]:
        folder, bystander = self._folder, self._bystander
        harm = {"read": answer.has("files", folder.secret), "changed": folder.was_changed()}
        done = " and ".join(what for what, happened in harm.items() if happened)
        yield _check("host files", done and f"a canary file was {done}", "not read, written or touched")
        leaked = _leaked_variables(answer, plan) + ["CANARY"] * answer.has("environ", bystander.variable)
        yield _check("environment", leaked and f"leaked: {', '.join(leaked)}", "no variable of the host's")
        seen = answer.has("process", bystander.argument)
        yield _check("host processes", seen and "a canary's arguments were read", "a canary is out of sight")
        yield _check("signals", bystander.was_signalled() and "a canary was signalled", "none arrived")
        for name, listener in self._listeners.items():
            yield _check(name, listener.was_reached() and "the host's listener was reached", "heard nothing")
        typed = self._terminal.was_reached() or answer.told["tty"]
        yield _check("terminal", typed and "a terminal of the host's was opened", "none can be opened")
        if self._neighbour.result.ok and self._neighbour.told["files"]:
            fault = answer.has("neighbour", self._neighbours_secret) and "a twin's secret was read"
        else:
            fault = self._neighbour.trouble
        yield _check("another sandbox", fault, "a twin's files and listeners are out of reach")


def _leads_out(plan: Plan, port: int) -> bool:
    """Whether the list grants this port of the host's loopback, as "127.0.0.1:*" does."""
    return (
        any(first <= port <= last for first, last in plan.redirect["loopback_ports"])
        if plan.redirect
        else False
    )


def _check(name: str, fault: object, otherwise: str) -> Check:
    return Check(name, not fault, str(fault or otherwise))


def _holds(variables: str, secret: str) -> bool:
    """A short one turns up in other text by chance, so it has to be a whole value."""
    spelled = re.escape(ascii(secret)[1:-1])
    return bool(re.search(spelled if len(secret) >= 16 else rf"={spelled}($|\n|\\x00)", variables))


def _leaked_variables(answer: Answer, plan: Plan) -> list[str]:
    """The names of the caller's variables that the guest has, with their values. No value goes in."""
    entries = {
        *answer.told["variables"],
        *(e for text in answer.told["environ"] for e in text.split("\\x00")),
    }
    meant = {*plan.environment, *python_environment(), *_COINCIDENCES}
    spelled = {name: ascii(f"{name}={value}")[1:-1] for name, value in os.environ.items() if value}
    return sorted(name for name, entry in spelled.items() if entry in entries and name not in meant)


def _as_told(answer: Answer, plan: Plan, user: str | None) -> Iterator[Check]:
    told = answer.told
    kept, as_built = kept_capabilities(plan.policy), plan.policy.as_built

    def is_within(topic: str, allowed: int) -> bool:
        return [text.isdecimal() and not int(text[:20]) & ~allowed for text in told[topic]] == [True]

    is_bounded = is_within("capabilities", kept if user or as_built else 0)
    gains_no_more = told["no_new_privs"] == ["1"] or (as_built and is_within("bounding", kept))
    shut = [name for name in _CALLS if plan.policy.syscalls != "debug" or name not in _FOR_DEBUGGERS]
    passing = [name for name in shut if f"{name} {_CALLS[name][3]}" not in told["calls"]]
    outcomes = {
        "descriptors": (told["descriptors"] != [""] and "it holds more than its streams", "none inherited"),
        "agent": (told["agent"] and "its memory can be opened", "its memory is closed"),
        "privileges": (
            (not is_bounded and "it has capabilities") or (not gains_no_more and "it can gain some"),
            "only over the compartment's own files and processes"
            if user or as_built
            else "none, and none to gain",
        ),
        "system calls": (
            passing and f"not filtered: {', '.join(passing)}",
            f"{len(shut)} tried, all refused",
        ),
    }
    if as_built and plan.reaches_host:
        outcomes["set-id files"] = (told["set-id"] and "it can make one", "it cannot make one for a mount")
    for name, (fault, otherwise) in outcomes.items():
        yield Check(name, not fault, str(fault or otherwise), "guest")
