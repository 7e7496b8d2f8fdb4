"""A sandbox's own certificate authority, which lets the proxy add secrets to HTTPS requests.

It signs one certificate, for the hosts that have secrets, and then its key is dropped.
"""

from __future__ import annotations

import datetime
import os
import ssl
import tempfile
from collections.abc import Iterable

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from ..policy.addresses import Host

_YEAR = datetime.timedelta(days=365)
_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def issue(sandbox_id: str, hosts: Iterable[Host]) -> tuple[str, ssl.SSLContext]:
    """Return the authority's certificate as PEM, and a context that serves as any of `hosts`."""
    signer, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    issuer = f"isolate sandbox {sandbox_id}"
    authority = (
        _draft(issuer, key=signer, issuer=issuer, signer=signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .sign(signer, hashes.SHA256())
    )
    names = [x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host) for host in hosts]
    leaf = (
        _draft("isolate proxy", key=key, issuer=issuer, signer=signer)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    return authority.public_bytes(_PEM).decode(), _server_context(leaf, key)


def _draft(
    subject: str, *, key: ec.EllipticCurvePrivateKey, issuer: str, signer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, issuer)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _YEAR)  # a virtual machine's clock may be behind
        .not_valid_after(now + 10 * _YEAR)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def _server_context(leaf: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    # From so near, a ticket arrives just as the client sends its request. One that reads in a second thread,
    # as `websockets.sync` does, then enters OpenSSL twice at once and can lose the request.
    context.num_tickets = 0
    # `ssl` loads a key only from a file, so the file gets it under a password that is never written.
    password = os.urandom(32).hex().encode()
    sealed = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(
            leaf.public_bytes(_PEM) + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, sealed)
        )
        context.load_cert_chain(file.name, password=password)
    return context
