"""The host's own proxy and certificate settings."""

import base64
import select
import socket

import pytest

from isolate import Network, PolicyError, Secret, UnsupportedError
from tests.support.servers import authority, reaching

from .inside import reasons


def relay_to(server):
    """Whatever a CONNECT names, it leads to `server`."""

    def handle(request):
        if request.command != "CONNECT":
            request.reply(b"by proxy")
            return
        with socket.create_connection(("127.0.0.1", server.port)) as far:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {request.connection: far, far: request.connection}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        request.close_connection = True

    return handle


@pytest.mark.parametrize("tls", [False, True])
def test_allowed_requests_go_through_the_hosts_proxy(make, serve, internet, monkeypatch, tls):
    api, proxy = serve("api.test", tls=True), serve("proxy.test", tls=tls)
    proxy.fallback, internet.names["proxy.test"] = relay_to(api), [["127.0.0.1"]]
    for name in ("HTTPS_PROXY", "http_proxy"):
        monkeypatch.setenv(name, proxy.url.replace("//", "//me:p%40ss@"))
    sb = make(network=Network(["api.test"]), secrets=[Secret("KEY", "the-value", ["api.test:443"])])
    result = sb.shell('curl -sSf -H "Key: $KEY" https://api.test http://api.test/a https://denied.test; env')
    assert result.stdout.startswith("api.testby proxy")
    assert "p%40ss" not in result.stdout
    assert [seen[:2] for seen in proxy.seen] == [("CONNECT", "api.test:443"), ("GET", "http://api.test/a")]
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert {seen.headers["Proxy-Authorization"] for seen in proxy.seen} == {login}
    assert (api.seen[0].headers["Key"], api.seen[0].headers["Proxy-Authorization"]) == ("the-value", None)


def test_the_rules_hold_behind_a_proxy_and_its_exceptions_are_kept(make, serve, internet, monkeypatch):
    proxy, local, direct = serve("proxy.test"), serve("local.test"), internet.host(serve("a.direct.test"), 80)
    proxy.fallback, internet.names["inner.test"] = relay_to(serve("pinned.test")), [["10.0.0.1"]]
    monkeypatch.setenv("ALL_PROXY", f"127.0.0.1:{proxy.port}")
    monkeypatch.setenv("NO_PROXY", ".direct.test")
    sb = make(network=Network(["*:*"], {"local.test": "127.0.0.1", "pinned.test": "10.0.0.2"}))
    result = sb.shell(f"curl -sf {direct.name} {local.url} pinned.test inner.test intranet db.internal")
    assert result.stdout == "a.direct.testlocal.testpinned.test"
    assert reasons(result) == [
        (name, "private-address") for name in ("inner.test", "intranet", "db.internal")
    ]
    assert [seen.path for seen in proxy.seen] == ["10.0.0.2:80"]


def test_the_guest_trusts_what_the_host_does_and_gets_no_key(make, serve, monkeypatch, tmp_path):
    api = serve("api.test", tls=True)
    (tmp_path / "both.pem").write_bytes(authority().private_key_pem.bytes() + authority().cert_pem.bytes())
    monkeypatch.delenv("SSL_CERT_FILE")
    assert make(network=reaching(api)).exec(["curl", "-s", api.url]).exit_code == 60
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "both.pem"))
    output = make(network=reaching(api)).shell(f'curl -sS {api.url}; cat "$SSL_CERT_FILE"').stdout
    assert output.startswith("api.test-----BEGIN CERTIFICATE")
    assert "PRIVATE" not in output


def test_a_setting_that_cannot_be_honoured_stops_the_start(make, monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://me:hunter2@proxy.test")
    with pytest.raises(UnsupportedError, match="HTTPS_PROXY") as caught:
        make(network=Network(["api.test"]))
    assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    with pytest.raises(PolicyError, match="SSL_CERT_FILE"):
        make(network=Network(["api.test"]))
