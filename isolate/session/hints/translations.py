"""The C library's messages in the languages that a call asked for, from the host's catalogues."""

from __future__ import annotations

import functools
import gettext
import re
import struct
from collections.abc import Mapping

_CATALOGUES = ("/usr/share/locale", "/usr/share/locale-langpack")
_SETTING = re.compile(r"\b(?:LANGUAGE|LC_ALL|LC_MESSAGES|LANG)=['\"]?([a-z]{2,3}(?:_[A-Z]{2})?)\b")
_MESSAGES = {
    "libc": (
        "No such file or directory",
        "Permission denied",
        "Read-only file system",
        "No space left on device",
        "Operation not permitted",
        "Invalid argument",
        "Resource temporarily unavailable",
        "Network is unreachable",
        "Connection refused",
        "Address family not supported by protocol",
        "Temporary failure in name resolution",
        "Name or service not known",
    ),
    "bash": ("%s: command not found", "%s: unbound variable"),
}


def languages(code: str, environment: Mapping[str, str]) -> tuple[str, ...]:
    settings = " ".join([code, *(f"{name}={value}" for name, value in environment.items())])
    return tuple(sorted({name for name in _SETTING.findall(settings) if not name.startswith("en")}))[:3]


@functools.lru_cache(maxsize=8)
def to_english(languages: tuple[str, ...]) -> dict[str, str]:
    """The longest come first, since one translation may lie within another."""
    english = {}
    for path, messages in (
        (path, messages)
        for domain, messages in _MESSAGES.items()
        for directory in _CATALOGUES
        for path in gettext.find(domain, directory, languages, all=True)
    ):
        try:
            with open(path, "rb") as file:
                catalogue = gettext.GNUTranslations(file)
        except (OSError, ValueError, struct.error):
            continue  # without it, there is only no hint
        for message in messages:
            english[catalogue.gettext(message).removeprefix("%s")] = message.removeprefix("%s")
    return dict(sorted(english.items(), key=lambda pair: -len(pair[0])))
