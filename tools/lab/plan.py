"""What one run of the lab is asked to do, and how it can fail."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

# Where the lab finds the ports of `--reach`.
HOST_ADDRESS = "10.0.2.100"


class LabError(Exception):
    """The lab itself failed, as opposed to the command in it."""

    exit_code = 125

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\nRemedy: {remedy}")


class DeadlineError(LabError):
    exit_code = 124


@dataclass(frozen=True)
class Plan:
    command: list[str]
    cwd: Path
    env: dict[str, str]
    shares: list[Path]  # Host directories, shown read-only at the same paths.
    links: dict[Path, Path]  # Symbolic links to make outside the shares.
    as_user: bool
    uid: int  # The ordinary user's, who exists in every run.
    delegate: bool
    systemd: bool
    kernel: str  # Debian's package.
    modules: list[str]
    kernel_args: list[str]
    published: list[int]
    reached: list[int]
    memory_mib: int
    disk_mib: int
    cpus: int
    timeout: float
    show_console: bool

    @property
    def has_network(self) -> bool:
        return bool(self.published or self.reached)
