"""Names and plain connections pass the same gate as the proxy's requests."""

import logging

import attrs
import pytest

from isolate import Denial, Network, Sandbox
from isolate.backends import Process
from isolate.plan import plain_tcp
from tests.conformance.test_plain_tcp import PRELUDE, greet
from tests.host import token
from tests.support.servers import reaching


def test_a_name_that_is_not_allowed_is_never_looked_up(make, serve, internet, caplog):
    db, canary = internet.host(serve("db.test", talk=greet), 5432), token()
    sb = make(network=Network(["db.test:5432", "*.wild.test"]))
    with caplog.at_level(logging.INFO, "isolate.network"):
        result = sb.run(
            f"{PRELUDE}hear('{canary}.test', 80), hear('db.test', 5432), hear('no.wild.test', 80)"
        )
    assert result.value == ("gaierror", b"hello", "gaierror")
    assert result.denials == (Denial(f"{canary}.test", 0, "not-allowed"),)
    assert (set(internet.asked), db.connections) == ({"db.test", "no.wild.test"}, 1)
    decisions = {(record.decision, record.host, record.port) for record in caplog.records}
    assert decisions >= {("denied", f"{canary}.test", 0), ("allowed", "db.test", 5432)}


def test_a_private_answer_is_refused_and_not_told(make, internet):
    internet.names["inner.test"] = [["10.1.2.3"]]
    sb = make(network=Network(["*:*"]))
    result = sb.run(
        f"{PRELUDE}socket.gethostbyname('inner.test'), hear('inner.test', 5432), hear('10.1.2.3', 1)"
    )
    assert result.value == ("127.19.0.1", "ConnectionResetError", "ConnectionResetError")
    assert [denial.reason for denial in result.denials] == ["private-address", "not-allowed"]
    assert internet.dialled == []


def test_a_request_is_held_to_the_host_that_was_dialled(make, serve):
    api, local = serve("api.test"), serve("local.test")
    sb = make(network=Network([api.entry, f"127.0.0.1:{local.port}"], reaching(api).hosts))
    result = sb.shell(f"curl -s --noproxy '*' -H 'Host: localhost' {api.url}")
    assert (result.denials, api.seen) == ((Denial("localhost", api.port, "mismatch"),), [])
    assert sb.shell(f"curl -s --noproxy '*' http://localhost:{local.port}").stdout == "local.test"
    assert local.seen[0].headers["Host"] == f"127.0.0.1:{local.port}"


def test_localhost_can_be_listed_by_name_and_with_every_port(make, serve):
    server = serve("localhost", talk=greet)
    sb = make(network=Network(["localhost:*"], {"localhost": "127.0.0.1"}))
    assert sb.run(f"{PRELUDE}hear('localhost', {server.port})").value == b"hello"
    code = "own = socket.create_server(('127.0.0.1', 0)); connect(*own.getsockname()).send(b'own')"
    assert sb.run(f"{code}; own.accept()[0].recv(3)").value == b"own"


@pytest.mark.parametrize(("entry", "is_checked"), [("127.0.0.1:*", False), ("127.0.0.1:1", True)])
def test_verify_does_not_take_a_listed_port_for_a_hole(make, entry, is_checked):
    verification = make(network=Network([entry])).verify()
    assert verification.ok, str(verification)
    assert any(check.name == "loopback TCP" for check in verification.checks) == is_checked


_QUERIES = r"""
import socket, struct
dns = socket.socket(type=socket.SOCK_DGRAM)
dns.settimeout(20), dns.connect(("127.0.0.53", 53))
def query(name, kind):
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + name + struct.pack("!BHH", 0, kind, 1)
def ask(name, kind=1):
    dns.send(query(name, kind))
    _, flags, _, answers = struct.unpack("!4H", dns.recv(512)[:8])
    return flags & 15, answers
whole = query(b"\x03api\x04test", 1)
for junk in [whole[:size] for size in range(len(whole))] + [query(b"\xc0\x0c", 1), b"\xff" * 2000]:
    dns.send(junk)
names = [b"\x03api\x04test", b"\x04a\x00\xffb", b"", b"\x011\x07in-addr\x04arpa", b"\x011\x012\x013\x014"]
[*map(ask, names), ask(names[0], 16)]
"""


def test_the_resolver_outlasts_malformed_queries(make, internet):
    result = make(network=Network(["api.test"], {"api.test": "127.0.0.1"})).run(_QUERIES)
    assert result.value == [(0, 1), (3, 0), (3, 0), (3, 0), (3, 0), (0, 0)]
    assert (result.denials, internet.asked) == ((Denial("", 0, "malformed"),), [])


def test_more_look_ups_than_the_host_takes_at_once_wait_their_turn(make, internet):
    internet.names.update({f"{n}.wild.test": [["93.184.216.34"]] for n in range(100)})
    code = """
import concurrent.futures, socket
len(set(concurrent.futures.ThreadPoolExecutor(50).map(socket.gethostbyname, names)))
"""
    sb = make(network=Network(["*.wild.test"]))
    assert sb.run(code, variables={"names": list(internet.names)}).value == 100


def test_an_address_that_is_not_listed_has_no_route_and_the_hint_says_so(make):
    result = make(network=Network(["api.test"])).run(f"{PRELUDE}connect('192.0.2.7', 5432)")
    assert "Network is unreachable" in result.error.message
    assert "only if `Network(allow=[...])` lists it" in str(result)


class WithoutNetfilter:
    name = "bare"

    def launch(self, plan, cleanup):
        guest = Process().launch(plan, cleanup)
        return attrs.evolve(
            guest, setup={key: guest.setup[key] for key in guest.setup.keys() - {"netfilter"}}
        )


@pytest.mark.parametrize("cause", ["backend does not set it up", "the kernel refused"])
def test_without_a_redirect_the_proxy_works_and_the_lack_is_told(serve, backend, monkeypatch, cause):
    if "kernel" in cause:  # a rule that it rejects stands in for a missing module
        rule = plain_tcp._rule
        monkeypatch.setattr(plain_tcp, "_rule", lambda *given, **more: rule(*given, **more) | {"mask": b""})
    api = serve("api.test")
    with Sandbox(backend if "kernel" in cause else WithoutNetfilter(), network=reaching(api)) as sb:
        assert sb.exec(["curl", "-s", api.url]).stdout == "api.test"
        assert cause in str(sb.run(f"{PRELUDE}connect('api.test', {api.port})"))
        assert sb.describe().network["plain_tcp"] is False
        assert cause in str(sb.describe())
