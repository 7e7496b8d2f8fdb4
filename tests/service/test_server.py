"""`isolate serve` as a process: its tokens, its bounds, and what its end leaves."""

import contextlib
import hashlib
import http.server
import re
import signal
import socket
import ssl
import threading

import httpx
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from isolate import Client, Limits, Network, PolicyError, SandboxError, SandboxNotFoundError
from isolate.linux import procfs
from isolate.service.server.auth import refuse_browsers
from tests.cli.command import isolate
from tests.waiting import eventually, seconds

from .serving import TOKEN, serving

OTHER = "e2b_" + "07" * 24
SECRET = "the-value-of-the-secret"
CONFIG = f"""
hosts = ["sandboxes.test"]
requests = {{ body = "64KiB", stall = {seconds(3)}, connections = 40 }}

[policies.loopback]
network.allow = ["127.0.0.1:*", "localhost:*", "inner.test:*"]
network.hosts."inner.test" = "127.0.0.1"
secrets = [{{ name = "KEY", hosts = ["inner.test"] }}]

[tokens.other]
sha256 = "{hashlib.sha256(OTHER.encode()).hexdigest()}"
sandboxes = 1
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), CONFIG, env={"KEY": SECRET}) as server:
        yield server
    assert "Traceback" not in server.log()
    assert not any(secret in server.log() for secret in (TOKEN, OTHER, SECRET))


@pytest.fixture
def client(server):
    with Client(server.url, token=TOKEN) as client:
        yield client


@pytest.fixture(scope="module")
def web(server):
    with httpx.Client(
        base_url=server.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False
    ) as web:
        yield web


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=seconds(20))
    connection.sendall(data)
    return connection


def head(request, *headers, token=TOKEN):
    lines = [f"{request} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def until_closed(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


def test_only_health_needs_no_token(web, server):
    for wrong in ("", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", f"Basic {TOKEN}", TOKEN):
        for path in ("/v1/sandboxes", "/v1/sandboxes/a", "/metrics"):
            reply = web.get(path, headers={"Authorization": wrong})
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
            assert "ISOLATE_TOKEN" in reply.json()["error"]["message"]
    for path in ("/healthz", "/readyz"):
        assert web.get(path, headers={"Authorization": ""}).status_code == 200
    assert web.get("/v1/sandboxes", headers={"Authorization": "", "X-API-Key": TOKEN}).status_code == 200
    assert 'refused status=401 peer="127.0.0.1" method="GET" path="/metrics"' in server.log()


def test_a_token_has_only_its_own_sandboxes_and_ceilings(server, client, web):
    with Client(server.url, token=OTHER) as other, client.sandbox() as ours, other.sandbox() as theirs:
        assert [record.id for record in other.list()] == [theirs.id]
        with pytest.raises(SandboxNotFoundError):
            other.get(ours.id)
        assert web.delete(f"/v1/sandboxes/{theirs.id}").status_code == 404
        with pytest.raises(SandboxError, match=r"ceiling on sandboxes is 1: .* Destroy a sandbox"):
            other.sandbox()
        assert (ours.run("1").value, theirs.run("2").value) == (1, 2)
    assert 'refused status=429 owner="other"' in server.log()


def test_a_client_over_tcp_names_nothing_of_the_host(client, web, tmp_path):
    reply = web.put("/v1/sandboxes/a", json={"arguments": {"mounts": [{"source": str(tmp_path)}]}})
    assert (reply.status_code, reply.json()["error"]["type"]) == (403, "PolicyError")
    with pytest.raises(PolicyError, match="can only narrow"):
        client.sandbox(limits=Limits(memory=None))
    with client.sandbox(policy="loopback") as sandbox:
        assert SECRET not in web.get(f"/v1/sandboxes/{sandbox.id}").text
        assert sandbox.policy.network == Network(["127.0.0.1:*", "localhost:*", "inner.test:*"])


def test_a_description_names_no_address_or_cgroup_of_the_host(client):
    with client.sandbox(policy="loopback") as sb:
        described = sb.describe()
    assert ("inner.test:*" in described.network["allow"], described.network["hosts"]) == (True, {})
    assert not any(limit["cgroup"] for limit in described.limits.values())


def test_a_page_in_a_browser_cannot_drive_it(web):
    for headers, status in [
        ({"Origin": "http://page.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.test:80"}, 421),
        ({"Host": "localhost.rebound.test"}, 421),
        ({"Host": "Sandboxes.test:80"}, 200),
        ({"Host": "[::1]:80"}, 200),
    ]:
        assert web.get("/v1/sandboxes", headers=headers).status_code == status
    asked = web.options("/v1/sandboxes", headers={"Origin": "null", "Access-Control-Request-Method": "POST"})
    assert not [name for name in asked.headers if name.startswith("access-control")]
    refuse_browsers({b"host": b"a.previews.test"}, ["*.previews.test"])


def test_a_guest_cannot_reach_the_service_even_where_its_policy_allows_loopback(server, client):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as canary:
        threading.Thread(target=canary.serve_forever, args=[0.01]).start()
        code = (
            "import http.client, os, urllib.parse\n"
            "proxy = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ['HTTP_PROXY']).netloc)\n"
            "proxy.request('GET', f'http://{host}:{port}/healthz')\n"
            "proxy.getresponse().status"
        )
        try:
            with client.sandbox(policy="loopback") as sandbox:
                for host in ("127.0.0.1", "inner.test"):
                    control = sandbox.run(code, variables={"host": host, "port": canary.server_port})
                    assert control.value == 501
                    result = sandbox.run(code, variables={"host": host, "port": server.port})
                    assert (result.value, [denial.reason for denial in result.denials]) == (
                        403,
                        ["own-service"],
                    )
        finally:
            canary.shutdown()


def test_an_oversized_or_endless_request_is_refused_and_its_connection_closed(server, web):
    declared = connect(
        server, head("PUT /v1/sandboxes/a", "Content-Type: application/json", "Content-Length: 999999")
    )
    assert re.match(r"HTTP/1.1 413 .* Upload large data as a file", until_closed(declared), re.DOTALL)
    for start, piece in [
        (
            head("PUT /v1/sandboxes/a", "Content-Type: application/json", "Transfer-Encoding: chunked"),
            b"1000\r\n" + b" " * 4096 + b"\r\n",
        ),
        (head("PUT /v1/sandboxes/a", "Content-Length: 99999999999", token="wrong"), b" " * 4096),
        (b"GET /healthz HTTP/1.1\r\nEndless: ", b"a" * 4096),
    ]:
        with connect(server, start) as connection, pytest.raises(ConnectionError):
            connection.sendall(piece * 16384)
    assert all(f"refused status={status}" in server.log() for status in (413, 431))
    assert web.put("/v1/sandboxes/a", content=b"[" * 50000).status_code == 400


def test_a_client_that_stalls_is_cut_off_and_disturbs_nobody(server, client):
    with client.sandbox() as sandbox:
        flood = b'{"argv": ["head", "-c", "200000000", "/dev/zero"], "on_stdout": true}'
        as_json = "Content-Type: application/json"
        deaf = connect(
            server,
            head(f"POST /v1/sandboxes/{sandbox.id}/exec", as_json, f"Content-Length: {len(flood)}") + flood,
        )
        stalled = [
            connect(server, start)
            for start in (b"", b"GET /heal", head("PUT /v1/sandboxes/a", as_json, "Content-Length: 9") + b"{")
        ]
        assert sandbox.run("6 * 7").value == 42
        assert [until_closed(connection)[:12] for connection in stalled] == ["HTTP/1.1 408"] * 3
        with deaf:
            assert eventually(lambda: "it read nothing" in server.log())


def test_silent_connections_cannot_fill_it_nor_can_one_token(server, web):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(45)]
        assert "HTTP/1.1 200" in until_closed(connect(server, head("GET /readyz", "Connection: close")))
        assert re.match(r"HTTP/1.1 503 .*requests.connections", until_closed(silent[0]), re.DOTALL)
    with contextlib.ExitStack() as stack:
        slow = head("PUT /v1/sandboxes/a", "Content-Type: application/json", "Content-Length: 9", token=OTHER)
        for _ in range(21):
            stack.enter_context(connect(server, slow))
        assert eventually(lambda: "Your token has 20 requests open" in server.log())
        assert "HTTP/1.1 200" in until_closed(connect(server, head("GET /v1/sandboxes", "Connection: close")))


def test_the_metrics_count_what_it_holds(client, web):
    def figures():
        families = text_string_to_metric_families(web.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert eventually(lambda: not figures()["isolate_sandboxes", "running"])
    before = figures().get(("isolate_decisions_total", "created"), 0)
    with client.sandbox(limits=Limits(memory="64MiB")):
        now = figures()
    assert (now["isolate_sandboxes", "running"], now["isolate_memory_bytes",]) == (1, 64 << 20)
    assert now["isolate_decisions_total", "created"] == before + 1


def descendants(pid):
    return [each for child in procfs.children(pid) for each in (child, *descendants(child))]


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(") ")[2][0] != "Z"
    return False


def test_sigterm_pauses_all_and_after_sigkill_nothing_runs_on(tmp_path):
    with serving(tmp_path) as server, Client(server.url, token=TOKEN) as client:
        for name in ("used", "paused"):
            client.sandbox(name).run(f"x = 1; open('f', 'w').write({name!r})").check()
        assert server.stop() == 0
        server.start()
        assert [record.state for record in client.list()] == ["paused"] * 2
        result = client.get("used").run("open('f').read()")
        assert (result.value, result.state_lost) == ("used", True)
        client.get("used").shell("setsid sleep 300 >/dev/null 2>&1 &").check()
        assert (left := descendants(server.process.pid))
        server.stop(signal.SIGKILL)
        assert eventually(lambda: not any(map(is_running, left)))
        server.start()
        with pytest.raises(SandboxNotFoundError, match="lost, because the service was killed"):
            client.get("used")
        assert client.get("paused").files.read_text("f") == "paused"
        assert not client.sandbox("used").files.exists("f")


def test_with_no_token_it_makes_one_and_it_serves_tls(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with serving(tmp_path, token="", flags=["--tls-cert", pem, "--tls-key", pem]) as server:
        (token,) = re.findall(r"\be2b_[0-9a-f]{48}\b", server.said)
        with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as web:
            assert web.get("/v1/sandboxes").status_code == 401
            assert web.get("/v1/sandboxes", headers={"X-API-Key": token}).status_code == 200
    assert server.url.startswith("https://127.0.0.1:")
    assert token not in server.log()


def test_it_refuses_to_start_in_the_open(tmp_path):
    done = isolate("serve", "--host", "0.0.0.0", "--port", "0", timeout=seconds(30))
    assert (done.returncode, b"--behind-proxy" in done.stderr) == (2, True)
    (config := tmp_path / "server.toml").write_text("[[policies.a.mounts]]\nsource = '.'")
    done = isolate("serve", "--port", "0", "--config", config, timeout=seconds(30))
    assert (done.returncode, b"would show the server's own" in done.stderr) == (2, True)
    # Its parent is a file, so nothing can be made there.
    done = isolate("serve", "--port", "0", "--state", "/usr/bin/env/state", timeout=seconds(30))
    assert (done.returncode, b"every sandbox without an image can read" in done.stderr) == (2, True)
