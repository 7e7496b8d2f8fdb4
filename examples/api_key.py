"""Call an HTTPS API with a key that the code cannot read: `python examples/api_key.py [BACKEND]`.

The API is a stand-in on loopback. With a real one, there is no need for `local_api` or `Network(hosts=...)`.
"""

import contextlib
import datetime
import http.server
import os
import secrets
import ssl
import sys
import tempfile
import threading
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from isolate import Network, Sandbox, Secret

KEY = f"sk-{secrets.token_hex(16)}"

CODE = """
import os, urllib.request

def get(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ['API_KEY']}"})
    return urllib.request.urlopen(request).read().decode()
"""


def main(backend=None):
    with local_api() as port:
        api = f"api.example.test:{port}"
        network = Network(allow=[api], hosts={"api.example.test": "127.0.0.1"})
        with Sandbox(backend, network=network, secrets=[Secret("API_KEY", KEY, hosts=[api])]) as sb:
            sb.run(CODE).check()
            print(f"on {sb.backend}, the API says:", sb.run(f"get('https://{api}/')").check().value)
            print("the code sees:", sb.run("os.environ['API_KEY']").value)
            for denial in sb.run("get('https://other.example.test/')").denials:
                print(denial)


class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_right = self.headers["Authorization"] == f"Bearer {KEY}"
        self.send_response(200 if is_right else 401)
        self.end_headers()
        self.wfile.write(b"the key is right" if is_right else b"the key is wrong")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def local_api():
    """Serve `Api` over HTTPS, with a certificate that this process is told to trust."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=api.example.test"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("api.example.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, clear = serialization.Encoding.PEM, serialization.NoEncryption()
    with tempfile.TemporaryDirectory() as folder, http.server.HTTPServer(("127.0.0.1", 0), Api) as server:
        file = Path(folder, "api.pem")
        file.write_bytes(
            certificate.public_bytes(pem) + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, clear)
        )
        os.environ["SSL_CERT_FILE"] = str(file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(file)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:2])
