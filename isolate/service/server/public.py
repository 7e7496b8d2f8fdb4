"""`isolate serve`: the service on a TCP port, for those who have a token."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import ssl
from functools import partial
from pathlib import Path

from ...errors import BackendUnavailableError, PolicyError
from ...host.paths import cache_directory
from ...network import own_ports
from ...plan.host import host_userland
from ...plan.layout import Bind, Layout
from ...policy import Policy
from ..core.callers import Caller
from ..core.service import Service
from ..core.store import Store
from . import auth, running
from .app import App
from .config import Config, check_offered, read_config

# The owner of what ISOLATE_TOKEN makes, or the token that is made in its place.
_OWNER = Caller("default")
_BACKLOG = 2048


def serve(
    *,
    host: str,
    port: int,
    config_file: Path | None,
    state: Path | None,
    tls: tuple[str, str] | None,
    behind_proxy: bool,
    replicas: Path | None = None,
) -> int:
    """Serve until SIGTERM or SIGINT. Return how many sandboxes could not be paused then."""
    config, made = _with_a_token(read_config(config_file) if config_file else Config())
    if tls:
        _check_certificate(*tls)
    replica = None
    if replicas:
        from ..replicas import serving
        from ..replicas.replica import Replica

        if made:
            raise PolicyError("--replicas: all need the same tokens. Set ISOLATE_TOKEN, or give --config.")
        replica = Replica(replicas)
    running.prepare_process()
    with _listen(host, port, may_be_public=bool(tls) or behind_proxy) as listener:
        address, bound = listener.getsockname()[:2]
        own_ports.reserve(bound)
        store = Store(state or cache_directory() / "service" / f"port-{bound}")
        private = [store.directory, *config.token_files, *filter(None, [config_file, tls and Path(tls[1])])]
        _check_not_in_system([store.directory, *config.token_files, *([Path(tls[1])] if tls else [])])
        if replica:
            _check_not_in_system(replica.private)
            private += replica.private
        for name, named in config.policies.items():
            _check_hidden(name, named.policy, private)
        service = Service(
            store,
            policies=config.policies,
            callers=config.callers.values(),
            ceilings=config.ceilings,
            names=replica,
        )
        is_local = ipaddress.ip_address(address).is_loopback and not behind_proxy
        app = App(
            service, config.callers, hosts=config.hosts or (() if is_local else None), bounds=config.bounds
        )
        check_offered(config, service.policies)

        def announce() -> None:
            if made:
                print(f"Token (shown once; set ISOLATE_TOKEN to choose your own): {made}")
            spelt = f"[{address}]" if ":" in address else address
            print(f"Serving on {'https' if tls else 'http'}://{spelt}:{bound}", flush=True)

        if replica:
            listen = partial(_listen, host, may_be_public=True)
            asyncio.run(
                serving.run(
                    replica, service, app, listener, config, listen=listen, tls=tls, on_ready=announce
                )
            )
        else:
            asyncio.run(running.run(service, app, [listener], config.bounds, tls=tls, on_ready=announce))
    return service.unsaved


def _with_a_token(config: Config) -> tuple[Config, str | None]:
    # The variable is taken away, so that no program which the service starts has it.
    if given := os.environ.pop("ISOLATE_TOKEN", ""):
        if auth.digest(given.strip().encode()) in config.callers:
            return config, None
        named = next((caller for caller in config.callers.values() if caller.name == _OWNER.name), _OWNER)
        return config.with_token(given, named, "ISOLATE_TOKEN"), None
    if config.callers:
        return config, None
    token = auth.new_token()
    return config.with_token(token, _OWNER, "the new token"), token


def _check_certificate(certificate: str, key: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise PolicyError(
            f"--tls-cert, --tls-key: cannot use them: {error.strerror or error}. Give a PEM certificate "
            "chain, and its key with no password."
        ) from None


def _check_not_in_system(secret: list[Path]) -> None:
    system = Layout.of(host_userland().parts)
    for path in (path.resolve() for path in secret):
        if isinstance(shown := system.mount_at(str(path)), Bind):
            raise PolicyError(
                f"{path} is in {shown.path}, which every sandbox without an image can read. Move it, as to "
                "/etc/isolate or /var/lib/isolate."
            )


def _check_hidden(name: str, policy: Policy, private: list[Path]) -> None:
    for mount in policy.mounts:
        for path in (path.resolve() for path in private):
            if path.is_relative_to(mount.source) or mount.source.is_relative_to(path):
                raise PolicyError(
                    f"policies.{name}: the mount of {mount.source} would show the server's own {path} to "
                    "the code. Move one of the two."
                )


def _listen(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise PolicyError(
                f"--host: {host!r} is not loopback, so tokens would cross the network in the clear. Give "
                "--tls-cert and --tls-key, or --behind-proxy if a proxy in front ends TLS."
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise BackendUnavailableError(
            f"Cannot listen on {host} port {port}: {error.strerror}.", "Choose another with --host or --port."
        ) from None
