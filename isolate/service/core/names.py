"""Who has which name. Services that act as one would share this."""

from __future__ import annotations

from typing import Protocol


class Names(Protocol):
    async def claim(self, owner: str, name: str, id: str) -> None:
        """Called only for a name that this service does not hold. It raises if another does."""

    async def release(self, owner: str, name: str, id: str) -> None:
        """The sandbox of that id is gone."""


class UnsharedNames:
    """For a service on its own, whose table of sandboxes is the whole truth."""

    async def claim(self, owner: str, name: str, id: str) -> None:
        pass

    async def release(self, owner: str, name: str, id: str) -> None:
        pass
