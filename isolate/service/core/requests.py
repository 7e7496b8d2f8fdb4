"""Checking what a client says of a sandbox besides its arguments."""

from __future__ import annotations

import json
import re

from ...errors import PolicyError
from ...policy import values
from .refusal import Widening

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+=-]{0,127}")
_MOST_LABELS, _LONGEST_LABELS = 64, 16 * 1024
_LONGEST_ARGUMENTS = 512 * 1024


def name_of(name: object) -> str | None:
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise PolicyError(
            f"name: cannot use {repr(name)[:200]}. Write up to 128 letters, digits and _.@+=-, beginning "
            "with a letter or digit, such as 'chat-42'."
        )
    return name


def labels_of(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, dict) or not all(isinstance(x, str) for pair in labels.items() for x in pair):
        raise PolicyError("labels: expected text by name, such as {'user': 'ada'}.")
    if len(labels) > _MOST_LABELS or sum(len(k) + len(v) for k, v in labels.items()) > _LONGEST_LABELS:
        raise PolicyError(f"labels: keep to {_MOST_LABELS} of them, and {_LONGEST_LABELS} characters in all.")
    return dict(labels)


def idle_of(idle: object, most: float | None) -> float | None:
    seconds = values.or_none(values.seconds, "idle", idle)
    if seconds and most and seconds > most:
        raise Widening(f"idle: the server's policy allows {most:g} seconds at most. Ask for less.")
    return seconds or most


def check_size(arguments: object) -> None:
    """They stay in memory and on disk for as long as the sandbox does."""
    if not isinstance(arguments, dict):
        raise PolicyError("arguments: expected a table of settings, such as {'backend': 'gvisor'}.")
    if arguments and len(json.dumps(arguments)) > _LONGEST_ARGUMENTS:
        raise PolicyError(f"arguments: keep them under {_LONGEST_ARGUMENTS} bytes. Put data in a file.")
