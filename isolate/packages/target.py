"""The guest's Python, as it describes itself. That is hostile input to pip, so its form is strict."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

import attrs

from ..errors import InstallError

_FORMS = {
    "executable": r"/[^\x00-\x1f]{1,1000}",
    "implementation": r"cpython",
    "version": r"3\.[0-9]{1,2}\.[0-9]{1,3}",
    "machine": r"x86_64|aarch64",
    "libc": r"glibc 2\.[0-9]{1,2}|musl 1\.[0-9]",
}
_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,98}[a-z0-9])?")
_VERSION = re.compile(
    r"([0-9]{1,4}!)?[0-9]{1,14}(\.[0-9]{1,14}){0,5}"
    r"((a|b|rc)\d{1,9})?(\.post\d{1,14})?(\.dev\d{1,14})?(\+[a-z0-9]{1,20}(\.[a-z0-9]{1,20}){0,3})?",
    re.ASCII,
)
_MOST_INSTALLED = 5000
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@attrs.frozen
class Target:
    executable: str
    version: str
    machine: str
    libc: str
    free_threaded: bool
    installed: Mapping[str, str]

    @classmethod
    def parse(cls, text: bytes) -> Target:
        try:
            facts = json.loads(text)
        except (ValueError, RecursionError):
            facts = None
        if not isinstance(facts, dict) or not isinstance(facts.get("installed"), dict):
            raise InstallError("The sandbox's Python did not describe itself, so no wheels can be chosen.")
        for name, form in _FORMS.items():
            value = facts.get(name)
            if not isinstance(value, str) or not value.isprintable() or not re.fullmatch(form, value):
                raise InstallError(
                    f"The sandbox's Python gives its {name} as {ascii(value)[:80]}. Packages can be "
                    "installed for CPython on x86-64 or arm64, with glibc or musl."
                )
        installed = {
            name: version
            for name, version in list(facts["installed"].items())[:_MOST_INSTALLED]
            if _NAME.fullmatch(name) and isinstance(version, str) and _VERSION.fullmatch(version)
        }
        words = {name: facts[name] for name in ("executable", "version", "machine", "libc")}
        return cls(**words, free_threaded=facts.get("free_threaded") is True, installed=installed)

    @property
    def abi(self) -> str:
        return "cp" + "".join(self.version.split(".")[:2]) + "t" * self.free_threaded

    @property
    def platforms(self) -> list[str]:
        return [f"{name}_{self.machine}" for name in self._platforms()]

    def pip_options(self) -> list[str]:
        platforms = (f"--platform={name}" for name in self.platforms)
        return [f"--python-version={self.version}", "--implementation=cp", f"--abi={self.abi}", *platforms]

    def _platforms(self) -> list[str]:
        """The newest first. pip does not work out the older ones itself."""
        minor = int(self.libc.rpartition(".")[2])
        if self.libc.startswith("musl"):
            return [f"musllinux_1_{older}" for older in range(minor, -1, -1)]
        names = ((f"manylinux_2_{older}", _OLD_NAMES.get(older)) for older in range(minor, 4, -1))
        return [*(name for pair in names for name in pair if name), "linux"]

    def markers(self) -> dict[str, str]:
        """The variables of PEP 508."""
        return {
            "implementation_name": "cpython",
            "implementation_version": self.version,
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_release": "0",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": self.version,
            "python_version": self.version.rpartition(".")[0],
            "sys_platform": "linux",
        }
