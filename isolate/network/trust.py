"""The certificate authorities that the host trusts. The guest is given the same, and the proxy uses them."""

from __future__ import annotations

import functools
import os
import re
import ssl
from pathlib import Path

from ..errors import PolicyError

_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# For a Python whose OpenSSL was built for another system.
_USUAL_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.[0-9]+")


def host_certificates() -> str:
    """As PEM. Nothing else is taken from the files, which may also hold a private key."""
    built_in = ssl.get_default_verify_paths()
    named = {name: os.environ[name] for name in _FILE_VARIABLES if os.environ.get(name)}
    for name, path in named.items():
        if not os.access(path, os.R_OK):
            raise PolicyError(f"network: {name} names {path}, which cannot be read. Correct it, or unset it.")
    files = [*named.values()] or [*filter(os.path.isfile, (built_in.openssl_cafile, *_USUAL_FILES))][:1]
    directories = (os.environ.get("SSL_CERT_DIR") or built_in.openssl_capath).split(os.pathsep)
    paths = dict.fromkeys(path for path in (*files, *directories) if os.access(path, os.R_OK))
    return _gather(tuple((path, os.stat(path).st_mtime_ns) for path in paths))


@functools.lru_cache(maxsize=1)
def _gather(versions: tuple[tuple[str, int], ...]) -> str:
    found: dict[str, str] = {}
    for path in (Path(name) for name, _ in versions):
        files = [f for f in path.iterdir() if _HASHED_NAME.fullmatch(f.name)] if path.is_dir() else [path]
        for file in files:
            if os.access(file, os.R_OK):
                for block in _CERTIFICATE.findall(file.read_text("ascii", "replace")):
                    found.setdefault("".join(block.split()), f"{block}\n")
    return "".join(found.values())


@functools.lru_cache(maxsize=1)
def client_context(certificates: str) -> ssl.SSLContext:
    """It is slow to make, so not on the reactor."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if certificates:
        context.load_verify_locations(cadata=certificates)
    return context
