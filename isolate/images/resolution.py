"""From a reference to an image. A cache hit stays in this file and the store."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from ..errors import PolicyError, SandboxError, printable
from .image import Defect, Image
from .reference import Archive, Cacheable, Id, Name, RootDirectory, name_or_id, parse
from .store import DRAFT_PREFIX, Record, Source, Store, key_of


def resolve(reference: str | os.PathLike[str], cleanup: ExitStack) -> Image:
    """The image, from the cache if it is there. It cannot be pruned until `cleanup` closes."""
    parsed = parse(reference)
    if isinstance(parsed, RootDirectory):
        return Image(parsed.digest, Path(parsed.path), MappingProxyType({}), cached=False)
    store = Store()
    try:
        return _cached(store, parsed, cleanup) or _fetch(store, parsed, cleanup, refresh=False)
    except OSError as error:
        raise store.failure(error) from error


def pull(
    reference: str | os.PathLike[str],
    cleanup: ExitStack,
    source: Literal["engine", "registry"] | None = None,
) -> Image:
    """Like `resolve`, but ask again: `source`, or else wherever the cached image came from."""
    parsed = parse(reference)
    if isinstance(parsed, RootDirectory):
        raise PolicyError(f"image: {parsed.path} is a root directory. It is used in place, with no pull.")
    if source and not (isinstance(parsed, Name) or (isinstance(parsed, Id) and source == "engine")):
        raise PolicyError(f"image: {parsed} cannot come from the {source}. Leave the source out.")
    store = Store()
    try:
        return _fetch(store, parsed, cleanup, refresh=True, source=source)
    except OSError as error:
        raise store.failure(error) from error


def tag(reference: str | os.PathLike[str], name: str) -> str:
    """Make `name` stand for the image in this cache, and return its digest."""
    tagged, store = str(checked_tag(name)), Store()
    with ExitStack() as cleanup:
        image = resolve(reference, cleanup)
        if not image.cached:
            raise PolicyError(f"tag: {image.root} is a root directory. Give an image's name or archive.")
        record = Record(tagged, image.digest, "tag")
        try:
            if store.recall(key_of(tagged)) != record:
                with store.working_on(key_of(tagged)) as work:
                    store.remember(record, str(work))
        except OSError as error:
            raise store.failure(error) from error
    return image.digest


def is_only_here(reference: Name | Id) -> bool:
    """Whether it is a tag of this cache's, or an id that the cache has and that may be a build's."""
    if os.name != "posix":
        return False
    store = Store()
    if isinstance(reference, Id):
        return any(digits.startswith(reference.digits) for digits in store.contents("sha256"))
    record = store.recall(key_of(str(reference)))
    return bool(record and record.source == "tag" and os.path.exists(store.directory(record.digest)))


def checked_tag(name: object) -> Name:
    parsed = name_or_id(name) if isinstance(name, str) else None
    if not isinstance(parsed, Name) or parsed.version.startswith("@"):
        raise PolicyError(
            f"tag: {name!r} is not a name for an image. Write it in lower case, like 'app:1.0'."
        )
    return parsed


def config_of(reference: str | os.PathLike[str]) -> dict[str, Any]:
    """How the image is to be run, by the names of the OCI format. The values are the image's, unchecked."""
    from . import originals

    with ExitStack() as cleanup:
        return originals.config(str(resolve_whole(reference, cleanup).root)).get("config") or {}


def resolve_whole(reference: str | os.PathLike[str], cleanup: ExitStack) -> Image:
    """Like `resolve`, for an image with its owners and its config."""
    from . import originals

    image = resolve(reference, cleanup)
    if not image.cached:
        raise PolicyError(
            f"image: {image.root} is a root directory, which has no config. Give an image's name or archive."
        )
    if not originals.are_complete(image.root):
        add_originals(reference, image, cleanup, "image", "its config")
    return image


def add_originals(
    reference: str | os.PathLike[str],
    image: Image,
    cleanup: ExitStack,
    setting: str = "as_built",
    lacking: str = "its owners",
) -> None:
    """Read again the very image that an earlier release cached. What `reference` stands for stays."""
    from . import originals
    from .fetch import Fetch

    parsed, store = parse(reference), Store()
    assert not isinstance(parsed, RootDirectory)
    key = key_of(str(parsed))
    try:
        with store.working_on(key) as work:
            if work is None:
                raise FileNotFoundError("it was deleted while in use")
            if not originals.are_complete(image.root):
                record = store.recall(key)
                Fetch(store, parsed, work, cleanup, only=image.digest).run(record.source if record else None)
    except OSError as error:
        raise store.failure(error) from error
    except (Defect, SandboxError) as error:
        raise PolicyError(
            f"{setting}: an earlier release cached {printable(str(parsed))} without {lacking}, and it cannot "
            f"be read again: {error if isinstance(error, SandboxError) else printable(str(error))}\n"
            f"To take what it stands for now, run `isolate images pull {printable(str(parsed))}`."
        ) from error


def _stamp(reference: Cacheable) -> str:
    return reference.stamp if isinstance(reference, Archive) else ""


def _cached(store: Store, reference: Cacheable, cleanup: ExitStack) -> Image | None:
    record = store.recall(key_of(str(reference)))
    if record and record.stamp == _stamp(reference):
        return store.open(record.digest, cleanup)
    if isinstance(reference, Id):
        for digits in store.contents("sha256"):
            # Anyone can guess how a draft's id begins, and its files are another build's.
            is_named = digits.startswith(reference.digits) and not digits.startswith(DRAFT_PREFIX)
            if is_named or digits == reference.digits:
                return store.open(f"sha256:{digits}", cleanup)
    return None


def _fetch(
    store: Store, reference: Cacheable, cleanup: ExitStack, *, refresh: bool, source: Source | None = None
) -> Image:
    from .fetch import Fetch  # It brings tarfile, subprocess and more, which a cache hit does without.

    key = key_of(str(reference))
    store.sweep()
    with store.working_on(key) as work:
        if work is None:
            raise FileNotFoundError("it was deleted while in use")
        # Whoever had the turn before us may have done the work.
        if not refresh and (image := _cached(store, reference, cleanup)):
            return image
        if refresh and not source and (record := store.recall(key)):
            source = record.source
        try:
            image, source = Fetch(store, reference, work, cleanup).run(source)
        except Defect as defect:
            raise PolicyError(printable(f"image: {reference}: {defect}")) from defect
        store.remember(Record(str(reference), image.digest, source, _stamp(reference)), work)
        return image
