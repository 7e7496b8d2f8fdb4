"""Reading indexes, manifests and configs: which layers make the image for this machine."""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from ..errors import UnsupportedError, printable
from .blobs import Blobs, digest_of, not_an_image, open_blob, verify
from .image import Defect
from .originals import SETTING_NAMES

_T = TypeVar("_T")
_MAX_DOCUMENT_BYTES = 8 << 20
_MAX_LAYERS = 1024
_MAX_INDEX_DEPTH = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}
# containerd's, which Docker writes from 29.1, and BuildKit's.
_ATTACHMENT_ANNOTATIONS = ("io.containerd.manifest.subject", "vnd.docker.reference.type")
_COSIGN_KINDS = ("dev.cosignproject.cosign/sigs", "dev.cosignproject.cosign/atts")
_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")


@attrs.frozen
class Layer:
    """`digest` is of the file `name` as stored, where the format records one; `diff_id` of its tar stream."""

    name: str
    digest: str | None
    diff_id: str


@attrs.frozen
class Manifest:
    digest: str
    env: Mapping[str, str]
    layers: tuple[Layer, ...]
    settings: Mapping[str, Any]
    config: bytes


def architecture() -> str:
    return _ARCHITECTURES.get(platform.machine(), platform.machine())


def wrong_platform(offered: str) -> UnsupportedError:
    ours = f"linux/{architecture()}"
    return UnsupportedError(
        f"image: it is built for {printable(offered)}, but this machine's architecture is {ours}. "
        f"Use or build an image for {ours}."
    )


def of_archive(blobs: Blobs) -> Manifest:
    if blobs.locate("index.json"):
        return _of_index(blobs)
    if blobs.locate("manifest.json"):
        return _of_docker_save(blobs)
    raise not_an_image()


def of_download(blobs: Blobs) -> Manifest:
    """skopeo has chosen the platform, and checked the manifest against the digest that was asked for."""
    return _of_manifest(blobs, _parse(_read(blobs, "manifest.json"), "the manifest"))


def of_build(config: dict[str, Any]) -> Manifest:
    """A built image has no packed layers."""
    data = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    if len(data) > _MAX_DOCUMENT_BYTES:
        raise Defect(f"its config is larger than {_MAX_DOCUMENT_BYTES} bytes", "Set less in it.")
    return _of_config(data, [("", None)] * len(config["rootfs"]["diff_ids"]))


def _of_index(blobs: Blobs) -> Manifest:
    candidates = _for_this_machine(_parse(_read(blobs, "index.json"), "index.json"))
    _expect_one(len(candidates))
    for _ in range(_MAX_INDEX_DEPTH):
        document = _parse(_read(blobs, _name(candidates[0]), candidates[0], "the manifest"), "the manifest")
        if "manifests" not in _typed(document, dict, "the manifest"):
            return _of_manifest(blobs, document)
        candidates = _for_this_machine(document)
    raise Defect("its indexes are nested too deeply")


def _for_this_machine(index: object) -> list[str]:
    """The digests of the entries that can run here. Later variants of a processor come last."""
    by_variant: dict[str, list[str]] = {}
    others = set()
    for entry in _field(index, "manifests", list):
        digest = _digest(_field(entry, "digest", str))
        target = _typed(entry.get("platform") or {}, dict, "platform")
        offered = f"{target.get('os')}/{target.get('architecture')}"
        if _is_attachment(entry):
            continue
        if not target or offered == f"linux/{architecture()}":
            by_variant.setdefault(str(target.get("variant", "")), []).append(digest)
        elif offered != "unknown/unknown":  # That is an attestation.
            others.add(offered)
    if by_variant:
        return list(dict.fromkeys(by_variant[min(by_variant)]))
    raise wrong_platform(", ".join(sorted(others))) if others else Defect("its index lists no image")


def _is_attachment(entry: dict[str, Any]) -> bool:
    """A signature, a bill of materials or the like, which an index lists beside the image it is about."""
    annotations = _typed(entry.get("annotations") or {}, dict, "annotations")
    return (
        any(name in annotations for name in _ATTACHMENT_ANNOTATIONS)
        or annotations.get("kind") in _COSIGN_KINDS
        or entry.get("artifactType") not in (None, "", *_CONFIG_TYPES)
    )


def _of_manifest(blobs: Blobs, manifest: object) -> Manifest:
    digest = _digest(_field(_field(manifest, "config", dict), "digest", str))
    layers = [_digest(_field(layer, "digest", str)) for layer in _field(manifest, "layers", list)]
    config = _read(blobs, _name(digest), digest, "the config")
    return _of_config(config, [(_name(layer), layer) for layer in layers])


def _of_docker_save(blobs: Blobs) -> Manifest:
    images = _typed(_parse(_read(blobs, "manifest.json"), "manifest.json"), list, "manifest.json")
    _expect_one(len({_field(image, "Config", str) for image in images}))
    name = images[0]["Config"]
    # The config's file name is the only record of its digest.
    match = re.search(r"([0-9a-f]{64})(?:\.json)?$", name)
    if not match:
        raise Defect("its config is not named after a digest")
    layers = [_typed(layer, str, "Layers") for layer in _field(images[0], "Layers", list)]
    config = _read(blobs, name, f"sha256:{match[1]}", "the config")
    return _of_config(config, [(layer, None) for layer in layers])


def _of_config(data: bytes, files: list[tuple[str, str | None]]) -> Manifest:
    config = _parse(data, "the config")
    offered = f"{_field(config, 'os', str)}/{_field(config, 'architecture', str)}"
    if offered != f"linux/{architecture()}":
        raise wrong_platform(offered)
    diff_ids = _field(_field(config, "rootfs", dict), "diff_ids", list)
    if len(diff_ids) != len(files):
        raise Defect(f"its manifest has {len(files)} layers, but its config has {len(diff_ids)}")
    if len(files) > _MAX_LAYERS:
        raise Defect(f"it has more than {_MAX_LAYERS} layers", "Flatten it.")
    env, settings = {}, _typed(config.get("config") or {}, dict, "config")
    for setting in _typed(settings.get("Env") or [], list, "Env"):
        name, equals, value = _typed(setting, str, "Env").partition("=")
        if not name or "\0" in setting:
            raise Defect(f"its ENV has the invalid entry {setting[:80]!r}")
        if equals:  # To an engine a bare name means "unset".
            env[name] = value
    layers = (Layer(*file, _digest(diff_id)) for file, diff_id in zip(files, diff_ids, strict=True))
    kept = {name: settings.get(name) for name in SETTING_NAMES}
    return Manifest(digest_of(data), env, tuple(layers), kept, data)


def _expect_one(count: int) -> None:
    if count != 1:
        raise Defect(f"it holds {count} images", "Save just the one that you want.")


def _name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _read(blobs: Blobs, name: str, digest: str | None = None, what: str = "") -> bytes:
    with open_blob(blobs, name) as file:
        data = file.read(_MAX_DOCUMENT_BYTES + 1)
    if len(data) > _MAX_DOCUMENT_BYTES:
        raise Defect(f"{name} is larger than {_MAX_DOCUMENT_BYTES} bytes")
    if digest:
        verify(what, digest, digest_of(data))
    return data


def _parse(data: bytes, what: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Defect(f"{what} is not valid JSON ({error})") from error


def _digest(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"sha256:[0-9a-f]{64}", value)):
        raise Defect(f"{str(value)[:80]!r} is not a SHA-256 digest")
    return value


def _field(document: object, key: str, kind: type[_T]) -> _T:
    return _typed(document.get(key) if isinstance(document, dict) else None, kind, key)


def _typed(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise Defect(f"{what!r} is missing or malformed in its metadata")
    return value
