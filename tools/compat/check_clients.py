"""Real clients inside, which know no proxy, against real servers of the check's own on the host's loopback.

Each name is pinned, so no query leaves this machine. Run as a module, this installs the servers.
"""

import contextlib
import getpass
import socket
import subprocess

import pytest

from examples import whole_computer
from isolate import Limits, Network, Sandbox
from tests.support import built
from tests.support.servers import serving
from tests.waiting import eventually, seconds
from tools.runner import conda

from . import computer

_JAVA = """echo 'class A { public static void main(String[] a) throws Exception {
  System.out.print(new String(new java.net.URL(a[0]).openStream().readAllBytes()));
  java.net.NetworkInterface.networkInterfaces().forEach(each -> each.getInterfaceAddresses()); } }' > A.java
java A.java http://web.test:$WEB"""
_GO = """echo 'package main; import ("io"; "net"; "net/http"; "os")
func main() { if _, e := net.Interfaces(); e != nil { panic(e) }
  r, e := http.Get(os.Args[1]); if e != nil { panic(e) }; io.Copy(os.Stdout, r.Body) }' > a.go
go build a.go; GODEBUG=netdns=go ./a http://web.test:$WEB"""
_AIOHTTP = """python -c "import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session, session.get('http://web.test:$WEB') as reply:
        print(await reply.text())
asyncio.run(main())" """
_PSUTIL = """python -c "import psutil, socket
own = socket.create_server(('127.0.0.1', 8000))
assert 8000 in [each.laddr.port for each in psutil.net_connections()]
print(*{*psutil.net_if_addrs(), *psutil.net_if_stats(), *psutil.net_io_counters(True)})" """
_PSYCOPG = """python -c "import psycopg
with psycopg.connect(host='{}', port=$POSTGRES, user='check', dbname='postgres') as db:
    print(len(db.execute('select generate_series(1, 100000)').fetchall()))" """

# Each script, and what it prints.
CLIENTS = {
    "psycopg": (_PSYCOPG.format("postgres.test"), "100000"),
    "psycopg by address": (_PSYCOPG.format("127.0.0.1"), "100000"),
    "redis-py": (
        """python -c "import redis; r = redis.Redis('redis.test', $REDIS); print(r.echo('seven'))" """,
        "b'seven'",
    ),
    "ssh": (
        "umask 77; printenv KEY > id; ssh -o StrictHostKeyChecking=no -i id -p $SSH $LOGIN@ssh.test echo in",
        "in",
    ),
    "aiohttp": (_AIOHTTP, "web.test"),
    "node": (
        """node -e "fetch('http://web.test:$WEB').then(r => r.text()).then(console.log)" """,
        "web.test",
    ),
    "c-ares": (
        """node -e "dns.resolve4('web.test', (error, all) => console.log(error, all.length))" """,
        "null 1",
    ),
    "java": (_JAVA, "web.test"),
    "go": (_GO, "web.test"),
    "psutil": (_PSUTIL, "lo"),
}


def program(name):
    """From conda-forge, since Debian's packages would each start a service."""
    return conda.environment("servers", "openssh", "postgresql", "redis-server") / "bin" / name


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Their ports, and a login for ssh."""
    folder = tmp_path_factory.mktemp("servers")
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            argv = [program(name), *(str(word).format(port=port) for word in arguments)]
            server = stack.enter_context(subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL))
            stack.callback(server.terminate)
            eventually(lambda: is_listening(port))
            return port

        subprocess.run([program("initdb"), "-NU", "check", "-A", "trust", folder / "db"], check=True)
        for key in "host", "user":
            subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / key], check=True)
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
            "DisableForwarding yes\nForceCommand echo in\n"
        )
        ports = {
            "postgres": start("postgres", "-D", "db", "-h", "127.0.0.1", "-p", "{port}", "-k", ""),
            "redis": start("redis-server", "--bind", "127.0.0.1", "--port", "{port}", "--save", ""),
            "ssh": start("sshd", "-D", "-f", folder / "sshd_config", "-p", "{port}"),
            "web": stack.enter_context(serving("web.test")).port,
        }
        yield ports, {"KEY": (folder / "user").read_text(), "LOGIN": getpass.getuser()}


@pytest.fixture(scope="module")
def connected(backend, servers):
    ports, login = servers
    allow = [*(f"{name}.test:{port}" for name, port in ports.items()), f"127.0.0.1:{ports['postgres']}"]
    network = Network(allow, {f"{name}.test": "127.0.0.1" for name in ports})
    if any(each.name == "loopback" for each in Sandbox(backend)._core.plan.differences):
        pytest.skip("this backend has no network")
    env = {name.upper(): str(port) for name, port in ports.items()} | login
    with Sandbox(backend, network=network, env=env, limits=Limits(memory="2GiB")) as sb:
        yield sb


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_its_server(connected, client):
    script, printed = CLIENTS[client]
    unset = "unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY"
    result = connected.shell(f"set -e; {unset}\n{script}", timeout=seconds(180)).check()
    assert (result.stdout.strip(), result.denials) == (printed, ())


@pytest.mark.timeout(seconds(900))
def test_the_example_of_a_whole_computer(backend, connected, servers, tmp_path, monkeypatch, capsys):
    with built.cache(tmp_path, monkeypatch):
        whole_computer.main(computer.archive(), servers[0]["postgres"], backend)
    printed = capsys.readouterr().out
    for line in ("knows postgres", "on disk 3000000000", "lib/total.c:6", "$1 = 2", "knows check"):
        assert line in printed


if __name__ == "__main__":
    program("sshd")
