"""What the network needs of each backend. The proxy's own rules are tested in tests/network."""

import hashlib
import os
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from websockets.sync.client import connect

from isolate import Denial, Network, Secret, UnsupportedError
from tests.host import token
from tests.support import images
from tests.support.servers import echo, reaching
from tests.waiting import seconds

_TUNNEL = """
import os, socket, threading
def tunnel(entry):
    s = socket.create_connection(("127.0.0.1", int(os.environ["HTTPS_PROXY"].rpartition(":")[2])))
    s.sendall(f"CONNECT {entry} HTTP/1.1\\r\\nHost: {entry}\\r\\n\\r\\n".encode())
    assert b" 200 " in s.recv(100)
    return s
"""


def test_an_api_gets_a_key_that_the_code_cannot_find_and_a_second_host_is_refused(make, serve):
    api, other, key = serve("api.test", tls=True), serve("other.test"), token()
    network = Network([api.entry], reaching(api, other).hosts)
    sb = make(network=network, secrets=[Secret("KEY", key, hosts=[api.entry])])
    result = sb.shell(f'curl -sS -H "X-Key: $KEY" {api.url} {other.url}')
    assert result.stdout.startswith("api.test")
    assert api.seen[0].headers["X-Key"] == key
    assert result.denials == (Denial("other.test", other.port, "not-allowed"),)
    assert f"Network(allow=[{other.entry!r}])" in str(result)
    assert other.connections == 0

    # The host searches, so that the key need not go in. The placeholder shows that the search works.
    dump = sb.shell("cat /proc/*/environ /proc/*/cmdline /.isolate/network/* /etc/* 2>/dev/null").stdout
    assert sb.policy.secrets[0].placeholder in dump
    assert key not in dump
    assert "PRIVATE KEY" not in dump


def test_the_proxy_is_the_only_way_out_even_to_an_allowed_host(make, serve):
    api = serve("api.test")
    sb = make(network=reaching(api))
    assert (
        "connection refused"
        in str(sb.run(f"{_TUNNEL}socket.create_connection(('127.0.0.1', {api.port}))")).lower()
    )
    assert sb.describe().network["interfaces"] in (["lo"], None)
    assert sb.run("socket.if_nameindex()").value == [(1, "lo")]
    assert api.connections == 0
    assert sb.run(f"tunnel({api.entry!r}).close()").ok
    assert api.connections == 1


def test_bulk_data_half_closes_many_connections_and_a_restriction(make, serve):
    kept, dropped = serve("kept.test", talk=echo), serve("dropped.test", talk=echo)
    sb = make(network=reaching(kept, dropped))
    code = f"""{_TUNNEL}
data, s = os.urandom(3 << 20), tunnel({kept.entry!r})
threading.Thread(target=lambda: (s.sendall(b"." + data), s.shutdown(socket.SHUT_WR))).start()
assert s.makefile("rb").read() == b"." + data
many, doomed = [tunnel({kept.entry!r}) for _ in range(200)], tunnel({dropped.entry!r})
"""
    sb.run(code).check()
    sb.restrict(network=Network([kept.entry]))
    assert sb.run("doomed.recv(1)").error.name == "ConnectionResetError"
    assert sb.run("[s.send(b'.') for s in many]; b''.join(s.recv(1) for s in many)").value == b"." * 200


def test_strict_syscalls_rule_out_a_network_and_forwards(make):
    with pytest.raises(UnsupportedError, match=r"^network: syscalls='strict'"):
        make(syscalls="strict", network=Network(["api.test"]))
    with pytest.raises(UnsupportedError, match=r"^forward: syscalls='strict'"):
        make(syscalls="strict").forward(8000)


_SERVERS = """
import http.server, threading
from websockets.sync.server import serve
web = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
talk = serve(lambda peer: [peer.send(message[::-1]) for message in peer], "127.0.0.1", 8001)
for server in (web, talk):
    threading.Thread(target=server.serve_forever, daemon=True).start()
"""


@pytest.mark.unless_different("loopback")
def test_http_and_websockets_through_a_forward_until_it_is_closed(make):
    sb, data = make(), os.urandom(2 << 20)
    sb.files.write_bytes("data", data)
    web, talk = sb.forward(8000), sb.forward(8001)
    sb.run(_SERVERS).check()

    def fetch(_):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{web.url}/data") as reply:
            return hashlib.sha256(reply.read()).digest()

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fetch, range(3))) == {hashlib.sha256(data).digest()}
    with (
        socket.create_connection((talk.host, talk.port)) as raw,
        connect("ws://guest", sock=raw, open_timeout=seconds(10)) as peer,
    ):
        peer.send("abc")
        assert peer.recv(seconds(10)) == "cba"

    web.close()
    sb.close()
    for forward in (web, talk):
        forward.close()
        with socket.socket() as probe:  # the port is free again
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((forward.host, forward.port))


@pytest.fixture
def install(tmp_path):
    """Wheels go to a cache of the test's own. A sandbox starts from the usual one, which has its disks."""

    def install(sandbox, requirement):
        with mock.patch.dict(os.environ, ISOLATE_CACHE=str(tmp_path)):
            return sandbox.install(requirement)

    return install


def test_an_install_needs_no_network_and_shows_everywhere_at_once(make, index, install):
    index.add("base", "1.0")
    index.add("tool", "2.0", requires=["base"], scripts="tool = tool:main")
    sb = make()
    assert sb.run("kept = 1; import tool").error.name == "ModuleNotFoundError"
    assert install(sb, "tool>=2") == {"base": "1.0", "tool": "2.0"}
    assert sb.run("import base, tool; kept, tool.VERSION").value == (1, "2.0")
    assert sb.run("import tool; tool.main()", fresh=True).stdout == "tool 2.0\n"
    assert sb.shell("tool; python -c 'import base; base.main()'").stdout == "tool 2.0\nbase 1.0\n"
    assert sb.changes().added == []


def test_an_image_gets_secrets_and_packages_that_only_its_root_can_change(make, index, install, serve):
    api, key = serve("api.test", tls=True), token()
    index.add("tool", "2.0", scripts="tool = tool:main")
    secrets = [Secret("KEY", key, hosts=[api.entry])]
    sb = make(image=images.archive("python"), allow_root=True, network=reaching(api), secrets=secrets)
    sb.run("import os, urllib.request as r")
    install(sb, "tool")
    sb.run(f"import tool; r.urlopen(r.Request({api.url!r}, headers={{'Key': os.environ['KEY']}}))").check()
    assert api.seen[0].headers["Key"] == key
    result = sb.shell("tool; echo > /.isolate/packages/bin/id")
    assert result.stdout == "tool 2.0\n"
    assert "Permission denied" in result.stderr
