"""Auditing Kubernetes manifests, one pod at a time."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

from ...formats.place import Place, UnreadableError
from ..checks import Checks
from ..report import Report
from . import objects, values
from .pod import Pod, check_host_path


def audit(files: Sequence[tuple[str, str]]) -> Report:
    """`files` are names with their text."""
    report = Report("kubernetes", ", ".join(name for name, _ in files))
    every = [found for name, text in files for found in objects.read(name, text, report)]
    by_namespace: dict[str, objects.Defaults] = defaultdict(objects.Defaults)
    for found in every:
        by_namespace[found.namespace].take_from(found)
    summary = "No object here describes a pod."
    for found in every:
        checks = Checks(report, str(found))
        if found.kind == "PersistentVolume":
            for path in filter(None, (found.node["spec"][key]["path"] for key in ("hostPath", "local"))):
                check_host_path(checks, path)
        for metadata, spec in found.pods():
            Pod(checks, metadata, spec, by_namespace[found.namespace]).check()
            summary = "A manifest cannot limit processes. That takes the kubelet's podPidsLimit."
    report.note(Place(files[0][0]), summary)
    return report


def files_in(directory: str) -> list[str]:
    """Those that `kubectl apply -f` would take."""
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise UnreadableError(directory, f"{error.strerror}. Check its permissions.") from None
    if "Chart.yaml" in names:
        raise values.unrendered(directory)
    return [
        os.path.join(directory, name) for name in names if name.lower().endswith((".yaml", ".yml", ".json"))
    ]
