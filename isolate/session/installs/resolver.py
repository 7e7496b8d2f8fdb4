"""Choosing and fetching wheels with the caller's pip and its settings."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ... import packages
from ...errors import InstallError, PolicyError, printable
from ...host import lifeline
from ...packages.target import Target
from ..drivers.steps import Notifier, Notify, Op, Wait, deadline_in, offload
from . import wheel_cache

_POLL = 0.02
# pip takes a name with one of these endings for a file.
_ARCHIVE = re.compile(r".*\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+)", re.IGNORECASE)
_MISSING_EXTRA = re.compile(r"(\S+) \S+ does not provide the extra")
_NOT_NEWS = ("Would install", "Saved ", "Successfully downloaded")
_OPTIONS = (
    "--only-binary=:all:",
    "--no-input",
    "--no-color",
    "--progress-bar=off",
    "--disable-pip-version-check",
)


def checked(requirement: object) -> str:
    """A requirement as pip is to get it: a name, with perhaps extras, versions and a marker."""
    advice = "Give each as its own argument, by name, as in install('rich>=13', 'httpx[http2]')."
    if not isinstance(requirement, str):
        raise PolicyError(f"install: a requirement must be text, not {type(requirement).__name__}. {advice}")
    with contextlib.suppress(InvalidRequirement):
        parsed = Requirement(requirement.strip())
        text = str(parsed)
        # pip would also try what comes before any marker or extras as a path.
        head = re.sub(r"\[[^\]]*\]$", "", text.partition(";")[0])
        if not parsed.url and not _ARCHIVE.fullmatch(head) and "/" not in head and text.isprintable():
            return text
    shown = re.sub(r"//[^/]*@", "//", requirement)
    raise PolicyError(
        f"install: {shown!r} is not a requirement by name; options, paths and URLs are refused. {advice}"
    )


@attrs.frozen
class Wheel:
    name: str
    version: str
    sha256: str | None

    @classmethod
    def of(cls, item: dict[str, Any]) -> Wheel:
        """From pip's installation report."""
        name, source = canonicalize_name(item["metadata"]["name"]), item["download_info"]
        if item.get("is_direct") or "archive_info" not in source:
            raise InstallError(
                printable(f"{name} is required by its URL. Only wheels from an index are taken.")
            )
        digest = source["archive_info"].get("hashes", {}).get("sha256", "")
        return cls(
            name, item["metadata"]["version"], digest if re.fullmatch("[0-9a-f]{64}", digest) else None
        )


@attrs.frozen
class Resolver:
    """`work` is an empty directory on the cache's file system."""

    target: Target
    work: Path
    on_progress: Callable[[str], object] | None
    deadline: float | None

    def resolve(self, requirements: Sequence[str]) -> Op[list[Wheel]]:
        """What has to be added. A version that the guest already has is kept if it will do."""
        installed = dict(self.target.installed)
        report = self.work / "report.json"
        while True:
            arguments = ["install", "--dry-run", f"--report={report}", "--", *requirements]
            output = yield from self._pip(arguments, installed)
            # Only an index can say what an extra needs: the guest must not choose what the host fetches.
            lacking = installed.keys() & map(canonicalize_name, _MISSING_EXTRA.findall(output))
            if not lacking:
                return list(map(Wheel.of, json.loads(report.read_bytes())["install"]))
            installed = {name: version for name, version in installed.items() if name not in lacking}

    def fetch(self, wheels: Sequence[Wheel]) -> Op[list[Path]]:
        """The files are in `work`, whether they came from the cache or from an index."""
        (copies := self.work / "cached").mkdir()
        cached = yield from offload(
            lambda: {wheel: wheel_cache.copy_out(wheel.sha256, copies) for wheel in wheels if wheel.sha256}
        )
        paths = [path for path in cached.values() if path]
        if missing := [checked(f"{w.name}=={w.version}") for w in wheels if not cached.get(w)]:
            downloads = self.work / "downloads"
            yield from self._pip(["download", "--no-deps", f"--dest={downloads}", "--", *missing], {})
            paths += downloads.glob("*.whl")
            yield from offload(lambda: wheel_cache.add(downloads.glob("*.whl"), self.work))
        return paths

    def _pip(self, arguments: list[str], installed: dict[str, str]) -> Op[str]:
        place = yield from offload(lambda: self._stubs(installed))
        script = os.fspath(packages.GUARDED_PIP)
        argv = [sys.executable, "-I", "-u", script, json.dumps(self.target.markers()), os.fspath(place)]
        argv += [arguments[0], *_OPTIONS, *self.target.pip_options(), *arguments[1:]]
        decoder, output, shown = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
        with contextlib.ExitStack() as cleanup:
            log = cleanup.enter_context(open(self.work / "pip.log", "wb"))
            reader = cleanup.enter_context(open(self.work / "pip.log", "rb"))
            # However the caller has set pip up, its warnings are needed here.
            environment = {**os.environ, "PIP_QUIET": "0", "TMPDIR": os.fspath(self.work)}
            pip = lifeline.start(argv, cleanup, stdout=log, stderr=log, env=environment)
            status = None
            while status is None:
                if self.deadline is not None and time.monotonic() > self.deadline:
                    raise InstallError(f"pip did not finish within the `timeout`.\n{_last_words(output)}")
                yield Wait(Notifier(), lambda: False, deadline_in(_POLL))
                status = pip.poll()
                output += decoder.decode(reader.read())
                lines, shown = output[shown : output.rfind("\n") + 1], output.rfind("\n") + 1
                for line in lines.splitlines():
                    if self.on_progress and line and not line.startswith(_NOT_NEWS):
                        yield Notify(self.on_progress, printable(line.replace(f" in {place}", "")) + "\n")
        if status:
            raise InstallError(f"Nothing was installed. pip says:\n{_last_words(output)}")
        return output

    def _stubs(self, installed: dict[str, str]) -> Path:
        """A directory in which pip finds the guest's packages, by name and version alone."""
        place = self.work / f"installed-{len(installed)}"
        place.mkdir(exist_ok=True)
        for name, version in installed.items():
            folder = place / f"{name.replace('-', '_')}-{version}.dist-info"
            folder.mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        return place


def _last_words(output: str) -> str:
    start = re.search(r"^\s*(ERROR|error|WARNING: Retrying)", output, re.MULTILINE)
    return printable(output[start.start() if start else 0 :].strip()[-4000:])
