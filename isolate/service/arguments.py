"""A sandbox's arguments as JSON, shaped as in the policy file: what a client sends and the service stores."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import attrs

from .. import backends
from ..errors import PolicyError
from ..policy import Limits, Mount, Network, Policy, Secret, values
from ..policy.limits import is_default
from ..policy.network import Hidden
from ..policy.policy import has_default_workdir

BESIDES_THE_POLICYS = ("policy", "backend", "image", "preload")
FIELDS: dict[str, Any] = {str(field.alias): field for field in attrs.fields(Policy)}


def encode(
    *,
    backend: str | backends.Backend | None = None,
    policy: Policy | str | None = None,
    image: str | os.PathLike[str] | None = None,
    preload: object = (),
    **fields: object,
) -> dict[str, Any]:
    """What is left out is left to the named policy."""
    values.check_keys("sandbox", fields, Policy, others=BESIDES_THE_POLICYS)
    if isinstance(policy, Policy):
        document = encode_policy(attrs.evolve(policy, **fields))  # type: ignore[arg-type]
    elif isinstance(policy, str | None):
        document = {name: _plain(FIELDS[name].converter(value)) for name, value in fields.items()}
        document |= {"policy": policy} if policy is not None else {}
    else:
        raise PolicyError(f"policy: {policy!r} is neither a Policy nor the name of one on the server.")
    if backend is not None:
        document["backend"] = _encode_backend(backend)
    if image is not None:
        text = values.path("image", image)
        # The service has another working directory.
        document["image"] = text if isinstance(image, str) and text[0] != "." else os.path.abspath(text)
    if names := values.items("preload", preload):
        document["preload"] = list(names)
    return document


def encode_policy(policy: Policy) -> dict[str, Any]:
    """It holds the values of secrets."""
    document = {name: _plain(getattr(policy, name)) for name in FIELDS}
    if has_default_workdir(policy):
        del document["workdir"]
    if policy.as_built:
        del document["allow_root"]
    return document


def decode_policy(document: Mapping[str, Any]) -> Policy:
    values.check_keys("policy", document, Policy)
    return Policy(**{name: decode_field(name, value) for name, value in document.items()})


def decode_field(name: str, value: Any) -> Any:
    """One checked field of a `Policy`. For `mounts` and `devices`, this looks at the host's files."""
    if name == "limits":
        value = Limits(**table(name, value))
    elif name == "network" and value is not None:
        value = Network(**table(name, value))
    elif name in ("mounts", "secrets"):
        kind, needed = (Mount, {"source"}) if name == "mounts" else (Secret, {"name", "value"})
        if not isinstance(value, list) or not all(isinstance(e, dict) and needed <= e.keys() for e in value):
            raise PolicyError(f"{name}: expected a list of tables, each with {' and '.join(sorted(needed))}.")
        value = [_mount(entry) if name == "mounts" else kind(**entry) for entry in value]
    return FIELDS[name].converter(value)


def _mount(entry: dict[str, Any]) -> Mount:
    """The client resolved its source. A link in it now may be a sandbox's, made since or before a pause."""
    mount = Mount(**entry)
    if str(mount.source) != os.path.abspath(entry["source"]):
        raise PolicyError(
            f"mounts: {entry['source']} leads through a link, which is not followed. Give the real path."
        )
    return mount


def decode_backend(value: object) -> backends.Backend:
    """A name, or a table of a `name` and that backend's options."""
    if isinstance(value, str | None):
        return backends.resolve(value)
    options = dict(table("backend", value))
    if not isinstance(name := options.pop("name", None), str):
        raise PolicyError("backend: give its name, or a table with a `name` and its options.")
    backend: Any = backends.resolve(name)
    if options and not attrs.has(type(backend)):
        raise PolicyError(f"backend: {name!r} takes no options here. Give only its name.")
    if options:
        values.check_keys("backend", options, type(backend))
    decoded: backends.Backend = attrs.evolve(backend, **options) if options else backend
    return decoded


def table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise PolicyError(f"{name}: expected a table of settings, not {type(value).__name__}.")
    return value


def _encode_backend(backend: object) -> object:
    if isinstance(backend, str):
        return backend
    if not type(backend).__module__.startswith(f"{backends.__name__}."):
        raise PolicyError(f"backend: {backend!r} cannot be sent to a service. Give an installed one's name.")
    built_in: Any = backend
    changed = {
        field.alias: _plain(value)
        for field in attrs.fields(type(built_in))
        if field.init and (value := getattr(built_in, field.name)) != field.default
    }
    return {"name": built_in.name, **changed} if changed else built_in.name


def _plain(value: Any) -> Any:
    if isinstance(value, Hidden):
        return value.reveal()
    if isinstance(value, Limits):
        limits = attrs.asdict(value).items()
        return {name: x for name, x in limits if not is_default(x) and (x is not None or name in _LIFTABLE)}
    if attrs.has(type(value)):
        return {field.alias: _plain(getattr(value, field.name)) for field in attrs.fields(type(value))}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [_plain(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


# The limits for which None was written on purpose.
_LIFTABLE = {field.name for field in attrs.fields(Limits) if field.default is not None}
