"""What a template's name stands for: a token's own build or snapshot, or one of the server's policies.

A finished build is stored as templates/ID/record.json in the state directory, and its image in the cache.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
from pathlib import Path
from typing import Any

import attrs

from ...errors import PolicyError, SandboxNotFoundError
from ...images import inventory
from ...images.store import Store
from ..core import decisions
from ..core.callers import Caller, Holding
from ..core.refusal import NameTaken, Refusal
from ..core.service import Service
from ..core.store import typed
from .fields import Fields
from .sandboxes import KEY, Context

DEFAULT_TAG = "default"
_KIND = "templates"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_MOST_TAGS = 64


@attrs.define(kw_only=True)
class Built:
    """One with no tags is kept only while a sandbox or a snapshot needs its image."""

    id: str = typed(str)
    owner: str = typed(str)
    name: str = typed(str)
    tags: list[str] = typed(list)
    arguments: dict[str, Any] = typed(dict, repr=False)
    start: str = typed(str, repr=False)
    ready: str = typed(str, repr=False)
    size: int = typed(int)
    created: float = typed(float, int)

    @property
    def image(self) -> str:
        return str(self.arguments["image"])


@attrs.frozen
class Origin:
    """What a new sandbox starts from."""

    arguments: dict[str, Any]
    start: str = ""
    ready: str = ""
    restore: Path | None = None
    contexts: dict[str, Context] = attrs.Factory(dict)


def template_id(owner: str, name: str) -> str:
    return hashlib.sha256(f"{owner}/{name}".encode()).hexdigest()[:20]


def limits_in(request: Fields) -> dict[str, int]:
    limits = {"cpus": request.get("cpuCount", 0), "memory": request.get("memoryMB", 0) * 2**20}
    return {name: amount for name, amount in limits.items() if amount}


def checked_tags(tags: list[str]) -> list[str]:
    if len(tags) > _MOST_TAGS or not all(map(_NAME.fullmatch, tags)):
        raise PolicyError(f"tags: give up to {_MOST_TAGS}, each of letters, digits and _.-, such as 'v1.2'.")
    return list(dict.fromkeys(tags))


class Templates:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._all: dict[str, Built] = {}
        self.unfinished: set[str] = set()
        self._changing = asyncio.Lock()
        service.at_start.append(self._load)

    def _load(self) -> None:
        (self._service.store.directory / _KIND).mkdir(exist_ok=True)
        for built in sorted(self._service.store.load(_KIND, Built), key=lambda each: each.created):
            self.hold(built)

    def hold(self, built: Built) -> None:
        """From here on its image is its owner's to run, and counts against the ceilings."""
        self._all[built.id] = built
        self._service.built_images[built.id] = built.owner, built.image
        self._service.also_held[built.id] = built.owner, Holding(disk=built.size)

    def checked_name(self, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise PolicyError(f"name: cannot use {name[:200]!r}. Write up to 128 letters, digits and _.-")
        if name in self._service.policies:
            raise NameTaken(f"name: {name!r} is one of the server's own templates. Choose another.")
        return name

    def builds_of(self, caller: Caller, name_or_id: str | None = None) -> list[Built]:
        return [
            built
            for built in self._all.values()
            if built.owner == caller.name and built.tags
            if name_or_id in (None, built.name, template_id(built.owner, built.name))
        ]

    def find(self, caller: Caller, reference: str) -> Built | None:
        name, _, tag = reference.partition(":")
        builds = self.builds_of(caller, name)
        return next((built for built in builds if (tag or DEFAULT_TAG) in (*built.tags, built.id)), None)

    def is_policy(self, caller: Caller, name: str) -> bool:
        return name in self._service.policies and (caller.policies is None or name in caller.policies)

    def origin(self, caller: Caller, reference: str) -> Origin:
        if self.is_policy(caller, reference):
            return Origin({"policy": reference})
        if built := self.find(caller, reference):
            return Origin(built.arguments, built.start, built.ready)
        try:
            snapshot = self._service.snapshots.find(caller, reference)
            notes = snapshot.notes[KEY]
        except (SandboxNotFoundError, KeyError):
            offered = [name for name in self._service.policies if self.is_policy(caller, name)]
            raise Refusal(
                404, f"The template {reference[:200]!r} was not found. Build it, or use one of {offered}."
            ) from None
        return Origin(snapshot.arguments, notes["start"], notes["ready"], snapshot.path, notes["contexts"])

    async def tag(self, built: Built, tags: list[str]) -> None:
        """Each tag leaves the build that had it."""
        built.tags = checked_tags([*built.tags, *tags])
        await self.untag(
            [b for b in self.builds_of(Caller(built.owner), built.name) if b is not built], tags, built
        )

    async def untag(self, builds: list[Built], tags: list[str] | None, *first: Built) -> None:
        """None is every tag. `first` are stored before them, so that a crash loses no tag."""
        for built in builds:
            built.tags = [tag for tag in built.tags if tags is not None and tag not in tags]
        async with self._changing:
            for built in (*first, *builds):
                if built.id in self._all:
                    await asyncio.to_thread(self._service.store.write, _KIND, attrs.asdict(built))
        await self.sweep()

    async def delete(self, caller: Caller, name_or_id: str) -> None:
        if not (builds := self.builds_of(caller, name_or_id)):
            raise Refusal(404, f"You have no template or snapshot {name_or_id[:200]!r}.")
        await self.untag(builds, None)
        decisions.log("template-deleted", owner=caller.name, name=builds[0].name)

    async def sweep(self) -> None:
        service = self._service
        async with self._changing:
            for built in [each for each in self._all.values() if not each.tags]:
                owner = Caller(built.owner)
                users: list[Any] = [*service.list(owner), *service.snapshots.list(owner)]
                if built.id in self.unfinished or any(u.arguments.get("image") == built.image for u in users):
                    continue
                del self._all[built.id], service.built_images[built.id], service.also_held[built.id]
                await asyncio.to_thread(service.store.remove, _KIND, built.id)
                if all(other.image != built.image for other in self._all.values()):
                    await asyncio.to_thread(inventory.remove, Store(), built.image)
