"""What the proxy lets through, and what it refuses."""

import asyncio
import logging
import socket
import threading

import attrs
import pytest

from isolate import (
    AsyncSandbox,
    Denial,
    Network,
    Policy,
    PolicyError,
    ProtocolError,
    Sandbox,
    Secret,
    UnsupportedError,
)
from isolate.backends import Process
from isolate.backends.base import DescriptorStream
from isolate.network import client_connection, proxy
from isolate.plan.plan import Plan
from isolate.session.calls.connection import Connection
from isolate.session.drivers.in_thread import run_blocking
from isolate.session.drivers.reactor import on_reactor
from isolate.shared.multiplexer import Multiplexer
from tests import census
from tests.host import token
from tests.support.servers import echo, reaching
from tests.waiting import eventually, seconds

from .inside import ask, cell, get, reasons

CLOSE = "Connection: close"


@pytest.mark.parametrize("network", [None, Network(), Network([], {"api.test": "127.0.0.1"})])
def test_an_empty_list_is_no_network(make, serve, network):
    api = serve("api.test")
    sb = make(network=network)
    assert "Network(allow=[...])" in str(sb.exec(["curl", "-sS", api.url]))
    assert sb.exec(["curl", "-sSx", "127.0.0.1:61080", api.url]).exit_code == 7
    assert api.connections == 0
    sb.restrict(network=None)
    with pytest.raises(PolicyError, match="widen"):
        sb.restrict(network=reaching(api))


def test_each_sandbox_has_its_own_list_and_the_host_no_new_listener(make, serve):
    def listeners():
        own = census.open_files().values()
        with open("/proc/self/net/tcp") as table:
            return {row[1] for row in map(str.split, table) if row[3] == "0A" and f"socket:[{row[9]}]" in own}

    servers = serve("one.test"), serve("two.test")
    before = listeners()
    for own, sb in [(server, make(network=reaching(server))) for server in servers]:
        assert sb.exec(["curl", "-sf", *(server.url for server in servers)]).stdout == own.name
    assert [len(server.seen) for server in servers] == [1, 1]
    assert listeners() == before != set()


def test_a_denied_name_is_never_looked_up_and_every_decision_is_logged(make, serve, internet, caplog):
    internet.host(serve("api.test"), 80)
    sb, name = make(network=Network(["api.test"])), f"{token()}.test"
    with caplog.at_level(logging.INFO, "isolate.network"):
        result = sb.shell(
            f"curl -s API.test. {name} https://{name}; curl -sx socks5h://127.0.0.1:61080 {name}:81"
        )
    assert result.stdout.startswith(f"api.testisolate: Network access to {name}:80 was denied")
    assert result.denials == tuple(Denial(name, port, "not-allowed") for port in (80, 443, 81))
    assert result.to_dict()["denials"][0] == {"host": name, "port": 80, "reason": "not-allowed"}
    assert internet.asked == ["api.test"]
    logged = [(record.sandbox, record.decision, record.host) for record in caplog.records]
    assert logged == [(sb.id, "allowed", "api.test"), *[(sb.id, "denied", name)] * 3]
    assert sb.run("1").denials == ()


def test_every_answer_is_checked_and_the_checked_one_is_dialled(make, serve, internet):
    api = internet.host(serve("api.test"), 80, "1.2.3.4")
    internet.places["10.0.0.1", 80] = internet.places["10.0.0.2", 80] = inner = serve("inner.test")
    internet.names = {
        "api.test": [["2606::1", "1.2.3.5", "1.2.3.4"], ["10.0.0.1"]],
        "mixed.test": [["1.2.3.4", "10.0.0.1"]],
        "granted.test": [["10.0.0.2"]],
    }
    sb = make(network=Network(["*", "10.0.0.2"]))
    assert ask(sb, get("http://api.test/", CLOSE)).value.endswith(b"api.test")
    for name in ("api.test", "mixed.test"):
        result = ask(sb, get(f"http://{name}/", CLOSE))
        assert reasons(result) == [(name, "private-address")]
        assert b"10.0.0.1" not in result.value
        assert f"Network(allow=['{name}'], hosts={{'{name}': '10.0.0.1'}})" in result.hint
        assert result.to_dict()["denials"][0]["address"] == "10.0.0.1"
    assert reasons(ask(sb, get("http://10.0.0.1/"))) == [("10.0.0.1", "not-allowed")]
    assert (len(api.seen), inner.connections) == (1, 0)
    assert ask(sb, get("http://granted.test/", CLOSE)).value.endswith(b"inner.test")
    assert b"502 Bad Gateway" in ask(sb, get("http://unknown.test/")).value


def test_the_hosts_loopback_is_meant_only_when_the_list_names_it(make, serve):
    api = serve("api.test")
    command = ["curl", "-s", f"127.0.0.1:{api.port}"]
    assert make(network=Network(["*:*"])).exec(command).exit_code == 7
    assert make(network=Network([f"127.0.0.1:{api.port}"])).exec(command).stdout == "api.test"


def test_each_request_and_redirect_is_judged_on_its_own(make, serve):
    api, second, denied = serve("api.test"), serve("second.test"), serve("denied.test")
    api.routes["/away"] = lambda request: request.reply(status=302, Location=denied.url)
    sb = make(network=Network([api.entry, second.entry], reaching(api, second, denied).hosts))
    assert reasons(sb.exec(["curl", "-sL", f"{api.url}/away"])) == [("denied.test", "not-allowed")]
    result = ask(sb, "".join(get(f"{server.url}/") for server in (api, api, second, denied)))
    assert result.value.count(b"200 OK") == 3
    assert b"403 Forbidden" in result.value
    assert (api.connections, second.connections, denied.connections) == (2, 1, 0)


def test_the_host_header_and_the_server_name_must_match(make, serve, internet):
    plain, secure = internet.host(serve("api.test"), 80), internet.host(serve("api.test", tls=True), 443)
    sb, mismatch = make(network=Network(["api.test"])), [("other.test", "mismatch")]
    assert reasons(ask(sb, get("http://api.test/", host="other.test"))) == mismatch
    for request in (get("/", host="other.test"), get("http://other.test/", host="api.test")):
        assert reasons(cell(sb, "say(tunnel('api.test:80'), data)", data=request.encode())) == mismatch
    shake = """
context = ssl.create_default_context(); context.check_hostname = False
context.wrap_socket(tunnel('api.test:443'), server_hostname=name).close()"""
    assert reasons(cell(sb, shake, name="other.test")) == mismatch
    assert reasons(cell(sb, shake, name=None)) == [("api.test", "malformed")]
    assert reasons(cell(sb, "say(tunnel('api.test:443'), b'\\x15\\3\\3\\0\\2\\1\\0')")) == [
        ("api.test", "malformed")
    ]
    assert plain.seen == secure.seen == []
    assert cell(sb, shake, name="API.test").ok


def test_a_hello_in_many_records_is_still_read(make, serve):
    api = serve("api.test", tls=True)
    code = """
out = ssl.MemoryBIO()
try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
except ssl.SSLWantReadError: hello, s = out.read()[5:], tunnel(entry)
for at in range(0, len(hello), 50):
    s.sendall(b"\\x16\\3\\1\\0" + bytes([len(hello[at:at + 50])]) + hello[at:at + 50])
s.recv(1)"""
    sb = make(network=reaching(api))
    assert cell(sb, code, name="api.test", entry=api.entry).value == b"\x16"
    assert reasons(cell(sb, code, name="other.test", entry=api.entry)) == [("other.test", "mismatch")]


def test_other_protocols_pass_whoever_speaks_first(make, serve):
    greeter = serve("greeter.test", talk=lambda peer: (peer.sendall(b"220 hi"), echo(peer)))
    sb = make(network=reaching(greeter))
    code = "s = tunnel(entry); first = s.recv(6); s.send(b'QUIT'); first + s.recv(4)"
    assert cell(sb, code, entry=greeter.entry).value == b"220 hiQUIT"


def test_bodies_pass_in_every_framing_and_a_cut_one_shows(make, serve):
    api = serve("api.test")
    api.routes["/back"] = lambda request: request.reply(request.body)
    api.routes["/cut"] = lambda request: (
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx"),
        request.connection.shutdown(2),
    )
    sb = make(network=reaching(api))
    script = f"""set -e; head -c 3000000 /dev/urandom > data
        curl -sS --data-binary @data {api.url}/back | cmp - data
        curl -sS -T - {api.url}/back < data | cmp - data
        curl -sS --http1.0 -d @/etc/hostname {api.url}/back; curl -sSfI {api.url} > /dev/null"""
    assert sb.shell(script).check().stdout == "sandbox"
    assert not sb.exec(["curl", "-s", f"{api.url}/cut"]).ok
    sb.exec(["curl", "-s", "--http2", "-U", "a:b", api.url]).check()
    assert not {"upgrade", "http2-settings", "proxy-authorization"} & set(
        map(str.lower, api.seen[-1].headers)
    )


def test_malformed_and_endless_requests_are_refused_and_the_sandbox_goes_on(make, serve, monkeypatch):
    monkeypatch.setattr(client_connection, "HEAD_TIMEOUT", seconds(0.3))
    api = serve("api.test")
    sb, url = make(network=reaching(api)), f"{api.url}/"
    requests = [
        b"\0\xff\r\n\r\n",
        get("/", host=api.entry),
        get(f"ftp://{api.entry}/"),
        get(f"http://user@{api.entry}/", host=api.entry),
        get(url, "Host: other.test"),
        get(url, "Content-Length: 5", "Transfer-Encoding: chunked"),
        get(url, "Content-Length: -1"),
        get(url, "Long: " + "x" * 3_000_000),
        "CONNECT api.test HTTP/1.1\r\nHost: api.test\r\n\r\n",
        f"GET {url} HTTP/1.1\r\nNever: ends",
    ]
    for request in requests:
        result = ask(sb, request)
        assert result.value.startswith(b"HTTP/1.1 400"), request[:80]
        assert reasons(result) == [("", "malformed")]
    name = b"other.test\0.api.test"
    for request in (b"\1\0\3" + bytes([len(name)]) + name + b"\0P", b"\2\0\1" + bytes(6), b"\1\0\x09"):
        assert ask(sb, b"\5\1\0\5" + request).value[:4] == b"\5\0\5\1"
    assert ask(sb, b"\5\1\2").value == b"\5\xff"
    assert api.connections == 0
    assert ask(sb, get(url, "Transfer-Encoding: chunked") + "zz\r\n").value.startswith(b"HTTP/1.1 400")
    assert ask(sb, get(url, CLOSE)).value.endswith(b"api.test")


def test_a_stalled_connection_holds_back_its_writer_and_nobody_else(make, serve):
    done, sent = threading.Event(), []

    def flood(peer):
        peer.settimeout(seconds(0.5))
        try:
            while len(sent) < 200:
                sent.append(peer.sendall(bytes(1 << 20)))
        finally:
            done.wait(seconds(20))

    stalled, api = serve("stalled.test", talk=flood), serve("api.test")
    sb = make(network=reaching(stalled, api))
    code = """
s, count = tunnel(entry), 0
s.settimeout(0.5)
try:
    while count < 200: s.sendall(bytes(1 << 20)); count += 1
except TimeoutError: pass
count"""
    # The kernel's socket buffers account for most of this.
    assert 0 < cell(sb, code, entry=stalled.entry).value < 40
    assert 0 < len(sent) < 40
    assert sb.exec(["curl", "-s", api.url]).stdout == "api.test"
    done.set()


def test_connections_past_the_cap_wait_and_nothing_is_left_on_the_host(backend, serve, monkeypatch):
    api = serve("api.test")
    with Sandbox(backend, network=reaching(api)):
        pass
    descriptors, threads = census.descriptors(), threading.active_count()
    with Sandbox(backend, network=reaching(api)) as sb:
        code = """
held, late = [proxy() for _ in range(256)], proxy()
late.sendall(request); late.settimeout(0.3); late.recv(1)"""
        assert cell(sb, code, request=get(f"{api.url}/").encode()).error.name == "TimeoutError"
        assert threading.active_count() <= threads
        assert sb.run("held.pop().close(); late.settimeout(20); late.recv(12)").value == b"HTTP/1.1 200"
    assert eventually(lambda: census.descriptors() <= descriptors)


def test_an_idle_connection_is_closed(make, serve, monkeypatch):
    monkeypatch.setattr(proxy, "IDLE_TIMEOUT", seconds(0.3))
    api = serve("api.test", talk=echo)
    assert (
        cell(make(network=reaching(api)), "tunnel(e).recv(1)", e=api.entry).error.name
        == "ConnectionResetError"
    )


def test_denials_are_bounded(make):
    code = "for n in range(150): say(proxy(), b'CONNECT %d.test:1 HTTP/1.0\\r\\n\\r\\n' % n)"
    result = cell(make(network=Network(["api.test"])), code).check()
    assert len(result.denials) == 100
    assert str(result).endswith("[95 more connections were denied.]")


def test_restrict_narrows_for_good(backend, serve):
    kept, dropped = serve("kept.test"), serve("dropped.test")

    async def main():
        async with AsyncSandbox(backend, network=reaching(kept, dropped)) as sb:
            await sb.restrict(network=Network([kept.entry]))
            assert (await sb.describe()).network["allow"] == [kept.entry]
            with pytest.raises(PolicyError, match="widen"):
                await sb.restrict(network=reaching(kept, dropped))
            result = await sb.exec(["curl", "-sf", kept.url, dropped.url])
            assert (result.stdout, reasons(result)) == ("kept.test", [("dropped.test", "restricted")])
            await sb.restrict(network=None)
            assert "restrict()" in str(await sb.exec(["curl", "-sf", kept.url]))

    asyncio.run(main())
    assert (kept.connections, dropped.connections) == (1, 0)


@pytest.mark.parametrize(
    "requests", [[{"op": "connect"}] * 257, [{"op": "dial"}], [{"op": []}], [{"op": "connect", "more": 1}]]
)
def test_an_agent_that_opens_too_many_channels_or_odd_ones_is_destroyed(requests):
    agent = Multiplexer(is_host=False, max_accepted=0)
    for request in requests:
        agent.open(request)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection = Connection(DescriptorStream(ours.fileno(), ours.fileno()), b"", lambda: None)
        egress = proxy.Proxy(Plan.of("test", Policy(network=Network(["api.test"]))))
        egress.attach(connection)
        theirs.sendall(agent.data_to_send()[0])
        ending = eventually(lambda: connection.ending)
        run_blocking(on_reactor(egress.close))
        connection.detach()
    assert ending.kind is ProtocolError


class WithoutLoopback:
    name = "bare"

    def launch(self, plan, cleanup):
        return attrs.evolve(Process().launch(plan, cleanup), has_loopback=False)


def test_a_backend_can_rule_out_networks_and_forwards(backend):
    network, secrets = Network(["api.test"]), [Secret("KEY", "value", ["api.test"])]
    for setting, fields in (("network", {}), ("secrets", {"secrets": secrets})):
        with pytest.raises(UnsupportedError, match=f"^{setting}.*bare backend"):
            Sandbox(WithoutLoopback(), network=network, **fields).run("1")
    with Sandbox(WithoutLoopback()) as sb, pytest.raises(UnsupportedError, match=r"^forward"):
        sb.forward(8000)
