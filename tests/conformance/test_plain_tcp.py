"""Names and plain TCP: programs that know no proxy, on each backend. The gate is tested in tests/network."""

import socket

import pytest

from isolate import Denial, Limits, Network, Secret
from tests.host import token
from tests.support import images
from tests.support.servers import echo, reaching
from tests.waiting import seconds

from .test_running_copies import has_checkpoints

pytestmark = pytest.mark.unless_different("loopback")

OWN_BACKENDS = ("process", "container", "gvisor", "firecracker")
PRELUDE = f"""
import os, socket, threading
def connect(host, port):
    return socket.create_connection((host, port), {seconds(20)})
def hear(host, port):
    try:
        with connect(host, port) as s:
            return s.recv(100)
    except OSError as error:
        return type(error).__name__
"""


@pytest.fixture
def make(make):
    """A third party's backend need not set a redirect up. The library's own have to."""

    def make_or_skip(**arguments):
        sb = make(**arguments)
        if sb.backend not in OWN_BACKENDS and (lack := sb.describe().network["plain_tcp_lack"]):
            pytest.skip(lack)
        return sb

    return make_or_skip


def greet(connection):
    connection.sendall(b"hello")
    echo(connection)


def test_an_allowed_name_and_a_listed_address_work_and_the_rest_is_denied(make, serve):
    named, listed, canary = (serve(f"{name}.test", talk=greet) for name in ("named", "listed", "canary"))
    sb = make(network=Network([named.entry, f"127.0.0.1:{listed.port}"], reaching(named, canary).hosts))
    sb.run(PRELUDE).check()
    assert sb.describe().network["plain_tcp"] is True
    for host, port in ("named.test", named.port), ("NAMED.test.", named.port), ("localhost", listed.port):
        result = sb.run(f"hear({host!r}, {port})")
        assert (result.value, result.denials) == (b"hello", ())

    result = sb.run(f"hear('canary.test', {canary.port})")
    assert (result.value, result.denials) == ("gaierror", (Denial("canary.test", 0, "not-allowed"),))
    assert "Network(allow=['canary.test'])" in str(result)
    result = sb.run(f"hear('named.test', {canary.port})")
    assert result.value == "ConnectionResetError"
    assert result.denials == (Denial("named.test", canary.port, "not-allowed"),)
    assert sb.run(f"hear('127.0.0.1', {canary.port})").value == "ConnectionRefusedError"
    assert (named.connections, listed.connections, canary.connections) == (2, 1, 0)

    code = f"""
data, s = os.urandom(3 << 20), connect('named.test', {named.port})
threading.Thread(target=lambda: (s.sendall(b"." + data), s.shutdown(socket.SHUT_WR))).start()
assert s.makefile("rb").read() == b"hello." + data
many, doomed = [connect('127.0.0.1', {listed.port}) for _ in range(50)], connect('named.test', {named.port})
assert {{s.recv(5) for s in [*many, doomed]}} == {{b"hello"}}
"""
    sb.run(code).check()
    sb.restrict(network=Network([f"127.0.0.1:{listed.port}"]))
    assert sb.run("doomed.recv(1)").error.name == "ConnectionResetError"
    assert sb.run("[s.send(b'.') for s in many]; b''.join(s.recv(1) for s in many)").value == b"." * 50
    result = sb.run(f"hear('named.test', {named.port})")
    assert (result.value, result.denials) == ("gaierror", (Denial("named.test", 0, "restricted"),))


_OWN_SERVER = """
own = socket.create_server(("0.0.0.0", port))
def serve():
    while True:
        with own.accept()[0] as s:
            s.sendall(s.getpeername()[0].encode())
            while data := s.recv(1 << 16):
                s.sendall(data)
threading.Thread(target=serve, daemon=True).start()
"""


def test_a_server_of_the_sandboxs_own_keeps_its_port_and_its_forward(make, serve):
    host = serve("host.test", talk=greet)
    sb = make(network=Network([host.entry, f"127.0.0.1:{host.port}"], reaching(host).hosts))
    forward = sb.forward(host.port)

    def through_forward():
        with socket.create_connection((forward.host, forward.port), seconds(20)) as client:
            return client.recv(100)

    with pytest.raises(ConnectionResetError):  # rather than leading out again
        through_forward()
    sb.run(PRELUDE + _OWN_SERVER, variables={"port": host.port}).check()
    assert through_forward() == b"127.0.0.1"
    code = """
data, s = os.urandom(3 << 20), connect("127.0.0.1", port)
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(socket.SHUT_WR))).start()
assert s.makefile("rb").read() == b"127.0.0.1" + data
"""
    sb.run(code).check()
    assert host.connections == 0
    assert sb.run("hear('host.test', port)").value == b"hello"


@pytest.fixture
def server(serve, monkeypatch):
    """The host's dialer is replaced by one that leads only here, so no other address is ever dialled."""
    server = serve("server.test", talk=greet)
    server.dialled = []

    async def connect(address, port):
        server.dialled.append((str(address), port))
        return socket.create_connection(("127.0.0.1", server.port))

    monkeypatch.setattr("isolate.network.dial.connect", connect)
    monkeypatch.setenv("no_proxy", "*")
    return server


def test_addresses_beyond_the_loopback_lead_to_the_gate(make, server):
    sb = make(network=Network(["192.0.2.7:5432", "[2001:db8::7]:22", "[::1]:8000"]))
    listed = [("192.0.2.7", 5432), ("2001:db8::7", 22), ("::1", 8000)]
    assert sb.run(f"{PRELUDE}[hear(*each) for each in {listed}]").value == [b"hello"] * 3
    result = sb.run("hear('192.0.2.8', 5432)")
    assert (result.value, result.denials) == (
        "ConnectionResetError",
        (Denial("192.0.2.8", 5432, "not-allowed"),),
    )
    assert server.dialled == listed


TAMPER = """
def refused(*arguments):
    try:
        socket.socket(*arguments).close()
    except OSError:
        return True
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
held = int(status["CapPrm"], 16) | int(status["CapBnd"], 16)
net_admin, net_raw, netfilter = 1 << 12, 1 << 13, 12
assert not held & (net_admin | net_raw)
assert refused(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
assert refused(socket.AF_NETLINK, socket.SOCK_RAW, netfilter)
assert not refused(socket.AF_NETLINK, socket.SOCK_RAW, 0)
"""


def test_an_image_gets_names_and_secrets_and_its_root_cannot_change_the_redirect(make, serve):
    api, key = serve("api.test", tls=True), token()
    secrets = [Secret("KEY", key, hosts=[api.entry])]
    sb = make(image=images.archive("python"), allow_root=True, network=reaching(api), secrets=secrets)
    code = f"""
import http.client, os
client = http.client.HTTPSConnection("api.test", {api.port})
client.request("GET", "/", headers={{"Key": os.environ["KEY"]}})
client.getresponse().read()
"""
    assert sb.run(code).value == b"api.test"
    assert api.seen[0].headers["Key"] == key
    sb.exec(["python3", "-c", PRELUDE + TAMPER], user="root").check()


def test_copies_and_preloaded_sandboxes_have_plain_tcp(make, server, backend):
    entries = [server.entry, f"127.0.0.1:{server.port}", "192.0.2.7:1"]
    sb = make(
        network=Network(entries, reaching(server).hosts), preload=["decimal"], limits=Limits(memory="128MiB")
    )
    both = f"{PRELUDE}[hear(host, {server.port}) for host in ('server.test', '127.0.0.1')]"
    assert sb.run(both).value == [b"hello"] * 2
    sb.run(
        f"kept = connect('server.test', {server.port}); kept.recv(5); address = kept.getpeername()"
    ).check()
    for memory in {False, has_checkpoints(backend)}:
        with sb.fork(memory=memory) as copy:
            assert copy.run(both).value == [b"hello"] * 2
            assert copy.run("hear('192.0.2.8', 1)").denials == (Denial("192.0.2.8", 1, "not-allowed"),)
            if memory:
                assert copy.run("hear(*address)").value == b"hello"
                assert copy.run("kept.send(b'.'); kept.recv(1)").error.name == "ConnectionResetError"
    assert sb.run("kept.send(b'.'); kept.recv(1)").value == b"."


@pytest.mark.parametrize("network", [None, Network(["api.test"])], ids=["closed", "open"])
def test_a_program_can_list_its_interfaces_and_sockets(make, network):
    sb = make(network=network)
    code = "import socket; own = socket.create_server(('127.0.0.1', 8000)); socket.if_nameindex()"
    assert sb.run(code).value == [(1, "lo")]
    if not sb.shell("command -v ss ip").ok:
        pytest.skip("the sandbox lacks iproute2")
    result = sb.shell("ss -tuxlnp && ip address").check()
    assert result.stderr == ""
    assert "127.0.0.1:8000" in result.stdout
    assert "inet 127.0.0.1/8" in result.stdout
