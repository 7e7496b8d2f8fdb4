"""What is the same about a registry whichever tool pulls from it."""

from __future__ import annotations

import ipaddress
import re
import shutil

from ..errors import BackendUnavailableError, printable
from .image import Defect
from .manifests import wrong_platform
from .reference import Name

# The tools give their reasons only as text. A reason not known here is still passed on whole.
_PLATFORM = r"no image found in (manifest list|image index)|no matching manifest|cannot be used on"
_MISMATCH = r"digest did not match|does not match (provided|selected|expected)|verification failed"
_RATE_LIMIT = r"too ?many ?requests|(status ?(code)?|registry):? 429\b|rate limit"
_SERVER_FAULT = r"(status ?(code)?|registry):? 5\d\d\b"
_HELPER = r"docker-credential-[\w-]+"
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
    cause = f"{tool} could not pull {name}: {reason}"

    def says(pattern: str) -> re.Match[str] | None:
        # Not in a URL or a reference, where the image's own name could hold the words.
        return re.search(pattern, re.sub(r"\S*://\S*|\S+/\S+:\S*", "", reason), re.IGNORECASE)

    if helper := says(_HELPER):
        step = f"{'Repair' if shutil.which(helper[0]) else 'Install'} {helper[0]}"
        return BackendUnavailableError(
            cause,
            f"{step}, or take it out of `credsStore` and `credHelpers` in ~/.docker/config.json or the "
            "containers' auth.json.",
        )
    if says(_RATE_LIMIT):
        return BackendUnavailableError(
            cause, f"The registry limits how often you pull. Log in (`{tool} login`), or wait and try again."
        )
    if says(_SERVER_FAULT):
        return BackendUnavailableError(cause, "The registry has a fault of its own. Try again later.")
    if says(_PLATFORM):
        return wrong_platform(f"other platforms ({tool} said: {reason})")
    if says(_MISMATCH):
        return Defect(f"digest mismatch ({tool} said: {reason})", "Push the image to its registry again.")
    if says(_UNKNOWN):
        return Defect(
            f"the registry has no such image, or does not let you see it ({tool} said: {reason})",
            f"Check the name and the tag, or run `{tool} login`. A path starts with '/' or './', and an "
            "image that only Docker or Podman has needs the extra isolate-sandbox[container].",
        )
    return BackendUnavailableError(
        cause,
        "Check the registry's address and your network. Only a loopback registry may use plain HTTP.",
    )
