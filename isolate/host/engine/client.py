"""A connection to one engine, and its failures in isolate's terms."""

from __future__ import annotations

import contextlib
import importlib.util
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

from ...errors import BackendUnavailableError, printable

if TYPE_CHECKING:
    from docker import APIClient
    from docker.tls import TLSConfig

INSTALL_SDK = "Install the extra: pip install 'isolate-sandbox[container]'."
_TIMEOUT_SECONDS = 60


def has_sdk() -> bool:
    # A directory named `docker` on sys.path, which many projects have, is a package with no origin.
    spec = importlib.util.find_spec("docker")
    return spec is not None and spec.origin is not None


@attrs.frozen
class Engine:
    """An engine that has answered. `api` is the SDK's low-level client, and `info` its `info()`."""

    url: str
    kind: Literal["docker", "podman"]
    rootless: bool
    api: APIClient = attrs.field(repr=False)
    info: Mapping[str, Any] = attrs.field(repr=False)
    tls: TLSConfig | None = attrs.field(default=None, repr=False)

    @classmethod
    def at(cls, url: str, cleanup: contextlib.ExitStack, tls: TLSConfig | None = None) -> Engine:
        import docker

        with _translated(url, "answer"):
            api = docker.APIClient(
                url, timeout=_TIMEOUT_SECONDS, tls=tls or False, use_ssh_client=url.startswith("ssh:")
            )
            cleanup.callback(api.close)
            info = api.info()
        # Only Podman has the key; Docker says so among its security options.
        kind: Literal["docker", "podman"] = "podman" if "Rootless" in info else "docker"
        rootless = bool(info.get("Rootless")) or "name=rootless" in (info.get("SecurityOptions") or ())
        return cls(url, kind, rootless, api, info, tls)

    def trying_to(self, action: str) -> contextlib.AbstractContextManager[None]:
        """Turn a failure of the engine, or of the connection to it, into `BackendUnavailableError`."""
        return _translated(self.url, action)


def _probe(path: str) -> None:
    """The SDK leaks its socket when it cannot connect."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(True)  # whatever the caller has made the default
        try:
            probe.connect(path)
        except OSError as error:
            raise ConnectionError(error.errno, error.strerror or str(error)) from None


@contextlib.contextmanager
def _translated(url: str, action: str) -> Iterator[None]:
    from docker.errors import APIError, DockerException
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    try:
        if url.startswith("unix:///") and sys.platform != "win32":
            _probe(url.removeprefix("unix://"))
        yield
    except APIError as error:
        raise BackendUnavailableError(
            f"The engine at {url} refused to {action}: {printable(str(error.explanation))}",
            "See the engine's log.",
        ) from error
    except (DockerException, RequestException, HTTPError, ConnectionError, TimeoutError) as error:
        raise BackendUnavailableError(
            f"The engine at {url} failed to {action}: {printable(str(_first_cause(error)))}",
            "Start it, and check that you may use its socket. Or name another in ISOLATE_ENGINE.",
        ) from error


def _first_cause(error: BaseException) -> BaseException:
    """The SDK wraps a plain "connection refused" in three other exceptions."""
    while not (isinstance(error, OSError) and error.errno) and (
        inner := error.__cause__ or error.__context__
    ):
        error = inner
    return error
