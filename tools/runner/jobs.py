"""The jobs of each mode, longest first. A job is one or more calls of nox, and keeps one core busy.

tests/selection.py says which tests belong to each mode and part.
"""

import os

Job = list[list[str]]


def _tests(mode: str, parts: str, as_root: bool = True) -> Job:
    """The ordinary user goes first, since root also runs what that user had to skip."""
    options = ["--", f"--mode={mode}", f"--parts={parts}"]
    sessions = ["tests-user", "tests"] if as_root and os.geteuid() == 0 else ["tests-user"]
    return [["-s", session, *options] for session in sessions]


def _session(name: str, *arguments: str) -> Job:
    return [["-s", name, "--", *arguments]]


_SHORT_FOR_CLIENT = ("files", "spawn", "tools")
_SMALL = {
    "python-3.14": _session("pythons(3.14)", "--mode=short"),
    "lint": _session("lint"),
    "windows": _session("windows"),
    "docs": _session("docs"),
}


MODES = {
    "quick": {
        "rest": _session("tests", "--mode=quick", "--parts=rest"),
        "process": _session("tests", "--mode=quick", "--parts=process"),
        "lint": _session("lint"),
    },
    "ci": {
        "rest": _tests("ci", "rest"),
        "gvisor": _tests("ci", "gvisor"),
        "integrations": _session("integrations", "--mode=ci"),
        "process": _tests("ci", "process"),
        "firecracker": _session("lab", "--mode=ci"),
        "client": _session("client", *(f"tests/conformance/test_{name}.py" for name in _SHORT_FOR_CLIENT)),
        "short": _tests("ci", "landlock,podman,docker", as_root=False),
        **_SMALL,
    },
    "all": {
        "lab": _session("lab", "--deselect=tests/lab/test_backends.py"),
        "firecracker": _session("lab", "tests/lab/test_backends.py"),
        "rest": _tests("all", "rest"),
        "gvisor": _tests("all", "gvisor"),
        "docker": _tests("all", "docker", as_root=False),
        "podman": _tests("all", "podman", as_root=False),
        "integrations": _session("integrations"),
        "process": _tests("all", "process"),
        "suites": _session("suites"),
        "harbor": _session("harbor"),
        "landlock": _tests("all", "landlock"),
        "client": _session("client"),
        "kubernetes": _session("kubernetes"),
        "bubblewrap": _session("bubblewrap"),
        **_SMALL,
    },
}
