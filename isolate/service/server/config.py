"""The server's configuration file: tokens, named policies and ceilings."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from ...errors import PolicyError, suggest
from ...policy import Policy, values
from ...policy import file as policy_file
from ..arguments import table
from ..core.callers import LOCAL, Caller, Ceilings
from ..core.narrowing import DEFAULT, NamedPolicy, settings_of
from .auth import digest

VERSION = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_SHORTEST_TOKEN = 16
_MOST_SANDBOXES = 1000


@attrs.frozen(kw_only=True)
class Bounds:
    """
    Attributes:
        body: Bytes in a request that is read whole. A file is streamed, and bounded by `limits.disk`.
        stall: Seconds for which a client may send nothing of a request, or read nothing of a reply.
    """

    body: int = 64 * 2**20
    stall: float = 60.0
    connections: int = 4096


@attrs.frozen(kw_only=True)
class Config:
    """`callers` are by the digest of their token."""

    callers: Mapping[bytes, Caller] = attrs.field(factory=dict, repr=False)
    policies: Mapping[str, NamedPolicy] = attrs.field(factory=dict)
    ceilings: Ceilings = Ceilings(sandboxes=_MOST_SANDBOXES)
    bounds: Bounds = Bounds()
    hosts: tuple[str, ...] = ()
    token_files: tuple[Path, ...] = ()

    def with_token(self, token: str, caller: Caller, source: str) -> Config:
        """No message quotes the token."""
        token = token.strip()
        if len(token) < _SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise PolicyError(
                f"{source}: a token needs {_SHORTEST_TOKEN} or more characters of ASCII, with no space. Make "
                "one with: echo e2b_$(openssl rand -hex 24)"
            )
        return self.with_digest(digest(token.encode()), caller, source)

    def with_digest(self, key: bytes, caller: Caller, source: str) -> Config:
        if self.callers.get(key, caller).name != caller.name:
            raise PolicyError(f"{source}: {self.callers[key].name!r} has the same token. Give each its own.")
        return attrs.evolve(self, callers={key: caller, **self.callers})


def read_config(path: Path) -> Config:
    with _within(os.fspath(path)):
        return config_of(policy_file.read_table(path), path.absolute().parent)


def config_of(fields: dict[str, Any], directory: Path) -> Config:
    if (version := values.count("version", fields.get("version", VERSION))) != VERSION:
        raise PolicyError(f"version: this release reads version {VERSION}, not {version}. Upgrade isolate.")
    _check_keys("the file", fields, ("version", "hosts", "ceilings", "requests", "policies", "tokens"))
    with _within("ceilings"):
        given = table("ceilings", fields.get("ceilings", {}))
        _check_keys("ceilings", given, attrs.fields_dict(Ceilings))
        ceilings = _ceilings({"sandboxes": _MOST_SANDBOXES, **given})
    policies = {}
    for name, entry in _named_tables("policies", fields):
        with _within(f"policies.{name}"):
            policies[name] = _policy(entry, directory)
    hosts = values.items("hosts", fields.get("hosts", ()))
    if not all(isinstance(host, str) and re.fullmatch(r"(\*\.)?[\w.-]+", host.strip()) for host in hosts):
        raise PolicyError("hosts: write names without a scheme or port, such as ['sandboxes.example.com'].")
    config = Config(
        policies=policies,
        ceilings=ceilings,
        bounds=_bounds(table("requests", fields.get("requests", {}))),
        hosts=tuple(host.strip().lower() for host in hosts),
    )
    for name, entry in _named_tables("tokens", fields):
        with _within(f"tokens.{name}"):
            config = _add_token(config, name, entry, directory)
    return config


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{place}: {str(error).removeprefix(f'{place}: ')}") from None


def _check_keys(place: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in given:
        if key not in known:
            raise PolicyError(f"{place}: unknown setting {key!r}. {suggest(key, known)}")


def _named_tables(kind: str, fields: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = fields.get(kind, {})
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise PolicyError(f"{kind}: write a table for each, as [{kind}.NAME].")
    for name, entry in entries.items():
        if not _NAME.fullmatch(name):
            raise PolicyError(f"{kind}: a name has up to 63 letters, digits and _.-, unlike {name[:70]!r}.")
        yield name, dict(entry)


def _ceilings(fields: dict[str, Any]) -> Ceilings:
    return Ceilings(
        sandboxes=values.or_none(values.count, "sandboxes", fields.get("sandboxes")),
        memory=values.or_none(values.size, "memory", fields.get("memory"), least=16 * 2**20),
        disk=values.or_none(values.size, "disk", fields.get("disk"), least=256 * 1024),
    )


def _bounds(fields: dict[str, Any]) -> Bounds:
    readers: dict[str, Any] = {"body": values.size, "stall": values.seconds, "connections": values.count}
    _check_keys("requests", fields, readers)
    return Bounds(**{name: readers[name](f"requests.{name}", value) for name, value in fields.items()})


def _policy(fields: dict[str, Any], directory: Path) -> NamedPolicy:
    own = [name for name in attrs.fields_dict(NamedPolicy) if name != "policy"]
    values.check_keys("policy", fields, Policy, others=own, in_file=True)
    given = {name: fields.pop(name) for name in own if name in fields}
    if isinstance(backend := given.get("backend"), str):
        backend = backend.strip().lower()

    def image_at(reference: object) -> str:
        text = values.path("image", reference)
        return os.path.normpath(directory / text) if text.startswith(".") else text

    named = NamedPolicy(
        policy=Policy(**policy_file.fields_of(fields, directory)),
        backend=backend,
        image=image_at(given["image"]) if "image" in given else None,
        images=tuple(values.path("images", each) for each in values.items("images", given.get("images", ()))),
        preload=values.items("preload", given.get("preload", ())),
        pool=values.count("pool", given["pool"]) if given.get("pool", 0) != 0 else 0,
        idle=values.or_none(values.seconds, "idle", given.get("idle")),
    )
    settings_of(named, {}, trusted=True).sandbox()  # this checks the settings together, and starts nothing
    return named


def _add_token(config: Config, name: str, fields: dict[str, Any], directory: Path) -> Config:
    sources = ("from_env", "from_file", "sha256")
    if len(fields.keys() & set(sources)) != 1 or "token" in fields:
        raise PolicyError(
            "the file never holds a token. Give one of `from_env`, a variable that does; `from_file`, a file "
            "that does; or `sha256`, its digest in hex."
        )
    _check_keys(f"tokens.{name}", fields, (*sources, "policies", *attrs.fields_dict(Ceilings)))
    if name == LOCAL.name:
        raise PolicyError("that name is the local service's owner's. Choose another.")
    allowed = None
    if "policies" in fields:
        allowed = frozenset(
            values.path("policies", each) for each in values.items("policies", fields["policies"])
        )
    caller = Caller(name, ceilings=_ceilings(fields), policies=allowed)
    if "sha256" in fields:
        if not isinstance(text := fields["sha256"], str) or not re.fullmatch(r"\s*[0-9a-fA-F]{64}\s*", text):
            raise PolicyError("sha256: expected 64 hex digits, as from: printf %s TOKEN | sha256sum")
        return config.with_digest(bytes.fromhex(text.strip()), caller, "sha256")
    if "from_env" in fields:
        # The variable's name is not quoted, in case it is the token itself.
        variable = fields["from_env"]
        if not (token := os.environ.get(variable.strip(), "") if isinstance(variable, str) else ""):
            raise PolicyError("from_env: that variable is not set in the server's environment.")
        return config.with_token(token, caller, "from_env")
    try:
        path = directory / values.path("from_file", fields["from_file"])
        config = attrs.evolve(config, token_files=(*config.token_files, path))
        return config.with_token(path.read_text("utf-8-sig", "replace"), caller, "from_file")
    except OSError as error:
        raise PolicyError(f"from_file: cannot read it: {error.strerror}.") from None


def check_offered(config: Config, policies: Iterable[str]) -> None:
    """Once the route sets have added their own."""
    known = {DEFAULT, *policies}
    for caller in config.callers.values():
        for name in sorted((caller.policies or known) - known):
            raise PolicyError(f"tokens.{caller.name}: there is no policy {name!r}. {suggest(name, known)}")
