"""`isolate serve`."""

from __future__ import annotations

from pathlib import Path

import click

from ..errors import SandboxError, needs_extra

_FILE = click.Path(dir_okay=False)


@click.command("serve")
@click.option("--port", type=click.IntRange(0, 65535), default=8700, show_default=True, help="0 picks one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs TLS.")
@click.option("--config", type=click.Path(path_type=Path), help="A file of tokens, policies and ceilings.")
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where paused sandboxes are kept. By default in the cache, by port.",
)
@click.option("--tls-cert", type=_FILE, help="The server's certificate chain, as PEM.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@click.option(
    "--behind-proxy", is_flag=True, help="A proxy in front ends TLS, so listen anywhere without it."
)
@click.option(
    "--replicas",
    type=click.Path(file_okay=False, path_type=Path),
    help="Act as one service with this StatefulSet's other pods. Their tls.crt and tls.key are here.",
)
def serve_command(
    port: int,
    host: str,
    config: Path | None,
    state: Path | None,
    tls_cert: str | None,
    tls_key: str | None,
    behind_proxy: bool,
    replicas: Path | None,
) -> None:
    """Serve sandboxes that last, over HTTP.

    ISOLATE_TOKEN is a token for it. With none there or in the file, one is made and shown once. SIGTERM
    pauses the sandboxes, and the next server with the same state resumes each on its first use.
    """
    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("Give both --tls-cert and --tls-key.")
    try:
        with needs_extra("server"):
            from ..service.server.public import serve
        if replicas:
            with needs_extra("kubernetes"):
                from ..service.replicas import serving  # noqa: F401
    except ImportError as error:
        raise SandboxError(str(error)) from None
    tls = (tls_cert, tls_key) if tls_cert and tls_key else None
    if lost := serve(
        host=host,
        port=port,
        config_file=config,
        state=state,
        tls=tls,
        behind_proxy=behind_proxy,
        replicas=replicas,
    ):
        raise SandboxError(f"{lost} of the sandboxes could not be paused, and are lost. The log says why.")
