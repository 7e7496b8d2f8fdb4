"""What a sandbox has besides its policy when it is a service of a Compose stack."""

from __future__ import annotations

from collections.abc import Iterator

import attrs

from ..shared.constants import SERVICE_ADDRESS
from .layout import Entry, Scratch


@attrs.frozen(kw_only=True)
class ServiceSetup:
    """The names have been checked.

    Attributes:
        names: What it calls itself, besides `hostname`.
        peers: The names of the services that it may connect to.
        hosts: Further lines of /etc/hosts, as a name and an address.
        user: In place of the image's `USER`.
        directories: Made if the image lacks them.
        emptied: Directories that show nothing of the image.
    """

    hostname: str
    names: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    hosts: tuple[tuple[str, str], ...] = ()
    user: str = ""
    directories: tuple[str, ...] = ()
    emptied: tuple[str, ...] = ()

    @property
    def local_names(self) -> tuple[str, ...]:
        """Those that are not for the proxy to look up."""
        return self.hostname, *self.names, *self.peers, *(name for name, _ in self.hosts)

    def parts(self) -> Iterator[Entry | Scratch]:
        own = [(name, SERVICE_ADDRESS) for name in dict.fromkeys((self.hostname, *self.names))]
        lines = [("localhost", "127.0.0.1"), ("localhost", "::1")]
        lines += (line for line in (*self.hosts, *own) if line[0] != "localhost")
        yield Entry("/etc/hosts", "file", "".join(f"{address} {name}\n" for name, address in lines), 0o644)
        yield Entry("/etc/hostname", "file", f"{self.hostname}\n", 0o644)
        yield from map(Entry, self.directories)
        yield from (Scratch(path, mode=0o1777, owner="root") for path in self.emptied)
