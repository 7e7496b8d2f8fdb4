"""How the network looks from inside: the variables that lead programs to the proxy, and to its CA."""

from __future__ import annotations

from ..policy.rules import Rules
from .skeleton import HOSTNAME, PRIVATE

# On the sandbox's own loopback, above the ports that Linux hands out.
PROXY_PORT = 61080
DIRECTORY = f"{PRIVATE}/network"

_CERTIFICATES = f"{DIRECTORY}/certificates.pem"
_WGET_SETTINGS = f"{DIRECTORY}/wgetrc"
_OWN_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0", HOSTNAME)
_CERTIFICATE_VARIABLES = (
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
)


def files(certificates: str) -> dict[str, str]:
    # Built with GnuTLS, wget reads no variable for its certificates.
    return {_CERTIFICATES: certificates, _WGET_SETTINGS: f"ca_certificate = {_CERTIFICATES}\n"}


def environment(rules: Rules, local_names: tuple[str, ...] = ()) -> dict[str, str]:
    """These only show the way. What holds the code in is that there is no other."""
    # To allow "localhost:8000" is to mean the host's.
    named = {str(rule.only_host) for rule in rules.allowed}
    # ALL_PROXY is not a SOCKS URL, which httpx refuses to start with unless an extra is installed.
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{PROXY_PORT}")
    proxies["no_proxy"] = ",".join([*(name for name in _OWN_NAMES if name not in named), *local_names])
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        **dict.fromkeys(_CERTIFICATE_VARIABLES, _CERTIFICATES),
        "SYSTEM_WGETRC": _WGET_SETTINGS,
        "NODE_USE_ENV_PROXY": "1",
        # The system's packages are read-only, so this only lets pip fall back on the home directory.
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
    }
