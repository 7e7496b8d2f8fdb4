"""What is the same about a registry whichever tool pulls from it."""

from __future__ import annotations

import ipaddress
import re

from ..errors import BackendUnavailableError, printable
from .image import Defect
from .manifests import wrong_platform
from .reference import Name

# The tools give their reasons only as text. A reason not known here is still passed on whole.
_PLATFORM = r"no image found in (manifest list|image index)|no matching manifest|cannot be used on"
_MISMATCH = r"digest did not match|does not match (provided|selected|expected)|verification failed"
_UNKNOWN = r"manifest unknown|name unknown|not found|denied|unauthorized|authentication required"


def qualified(name: Name) -> Name:
    """A short name means Docker Hub, whatever search list the tool is configured with."""
    host = name.host or "docker.io"
    library = "library/" if host == "docker.io" and "/" not in name.repository else ""
    return Name(host, library + name.repository, name.version)


def is_loopback(host: str) -> bool:
    address = re.sub(r":\d+$", "", host).strip("[]")
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def pull_failure(name: Name, tool: str, reason: str) -> Exception:
    reason = printable(reason.strip()[-2000:])
    if re.search(_PLATFORM, reason, re.IGNORECASE):
        return wrong_platform(f"other platforms ({tool} said: {reason})")
    if re.search(_MISMATCH, reason, re.IGNORECASE):
        return Defect(f"digest mismatch ({tool} said: {reason})", "Push the image to its registry again.")
    if re.search(_UNKNOWN, reason, re.IGNORECASE):
        return Defect(
            f"the registry has no such image, or does not let you see it ({tool} said: {reason})",
            f"Check the name and the tag, or run `{tool} login`. A path starts with '/' or './', and an "
            "image that only Docker or Podman has needs the extra isolate-sandbox[container].",
        )
    return BackendUnavailableError(
        f"{tool} could not pull {name}: {reason}",
        "Check the registry's address and your network. Only a loopback registry may use plain HTTP.",
    )
