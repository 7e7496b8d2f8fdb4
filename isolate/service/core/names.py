"""What services that act as one share: who has which name, and what each owner holds."""

from __future__ import annotations

import secrets
from typing import Protocol

from .callers import Holding


class Names(Protocol):
    def new_id(self) -> str:
        """Twenty hex digits."""

    async def held_elsewhere(self, owner: str) -> list[Holding]:
        """What each of the other services has of the owner's."""

    async def claim(self, owner: str, name: str, id: str) -> None:
        """Called only for a name that this service does not hold. `NameTaken` if another does."""

    async def release(self, owner: str, name: str, id: str) -> None:
        """The sandbox of that id is gone."""


class UnsharedNames:
    """For a service on its own, whose table of sandboxes is the whole truth."""

    def new_id(self) -> str:
        return secrets.token_hex(10)

    async def held_elsewhere(self, owner: str) -> list[Holding]:
        return []

    async def claim(self, owner: str, name: str, id: str) -> None:
        pass

    async def release(self, owner: str, name: str, id: str) -> None:
        pass
