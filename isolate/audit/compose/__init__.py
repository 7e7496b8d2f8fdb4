"""Auditing a Compose project, one service at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...formats.compose.project import Loader
from ..checks import Checks
from ..report import Report
from .service import Service


def audit(
    files: Sequence[tuple[str, str]],
    env: Mapping[str, str],
    env_files: Sequence[str],
    build_args: Mapping[str, str],
    *,
    discovered: bool,
) -> Report:
    """`files` are names with their text. `discovered` means that the user named only their directory."""
    report = Report("compose", files[0][0])
    project = Loader(report).load(files, env, env_files, discovered=discovered)
    for name, node in project["services"].mapping().items():
        Service(Checks(report, f"service {name}"), project, node, build_args).check()
    return report
