"""Secrets, and real programs that use them."""

import asyncio
import base64
import logging
import ssl
import subprocess
import threading

import pytest
import trustme
from websockets.asyncio.server import serve as serve_websockets

from isolate import Network, Secret
from isolate.network.secrets import Substitution
from isolate.plan.proxy_settings import PROXY_PORT
from isolate.session.calls.connection import Connection
from tests.cli.command import isolate
from tests.host import descendants, read_process, token
from tests.support.index import Index
from tests.support.servers import authority, reaching
from tests.waiting import seconds

from .inside import ask, get, reasons

KEY = token()


def with_key(api, *others):
    return {"network": reaching(api, *others), "secrets": [Secret("KEY", KEY, hosts=[api.entry])]}


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


_PYTHON_CLIENTS = """
import os, ssl, httpx, requests, urllib.request as u
headers, strict = {"Key": os.environ["KEY"]}, ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
[
    u.urlopen(u.Request(url, headers=headers), context=strict).read().decode(),
    requests.get(url, headers=headers).text,
    httpx.get(url, headers=headers).text,
]
"""


@pytest.mark.parametrize("tls", [False, True])
def test_real_clients_work_and_only_the_named_host_gets_the_value(make, serve, tls):
    api, other = serve("api.test", tls=tls), serve("other.test", tls=tls)
    sb = make(**with_key(api, other))
    for server, value in ((api, KEY), (other, sb.policy.secrets[0].placeholder)):
        assert sb.run(_PYTHON_CLIENTS, variables={"url": server.url}).check().value == [server.name] * 3
        curl = f'curl -sS -H "Key: $KEY" {server.url}'
        assert sb.shell(f"{curl}; {curl} -x socks5h://127.0.0.1:61080").stdout == server.name * 2
        assert sb.shell(f'wget -qO- --header "Key: $KEY" {server.url}').stdout == server.name
        assert [seen.headers["Key"] for seen in server.seen] == [value] * 6


def test_git_and_pip_log_in_with_a_secret(make, serve, tmp_path):
    api = serve("api.test", tls=True)
    script = "git init -q; echo text > file; git add file; git -c user.name=a -c user.email=a@a commit -qm a"
    subprocess.run(f"{script}; git update-server-info", shell=True, cwd=tmp_path, check=True)
    Index(api).add("tool", "1.0", scripts="tool = tool:main")

    def repository(request):
        file = tmp_path / request.path[1:].partition("?")[0]
        if request.headers["Authorization"] != basic(f"me:{KEY}"):
            request.reply(status=401, WWW_Authenticate='Basic realm="git"')
        else:
            request.reply(file.read_bytes()) if file.is_file() else request.reply(status=404)

    api.fallback = repository
    sb, url = make(**with_key(api)), f"https://me:$KEY@{api.entry}"
    assert sb.shell(f"git clone -q {url}/.git copy && cat copy/file").check().stdout == "text\n"
    pip = f"python -m pip install -q --disable-pip-version-check -i {url}/simple tool"
    assert sb.shell(f"{pip} && python -c 'import tool; tool.main()'").check().stdout == "tool 1.0\n"
    assert api.seen[-1].headers["Authorization"] == basic(f"me:{KEY}")


def test_node_trusts_the_sandboxs_authority(make, serve):
    api = serve("api.test", tls=True)
    # Node reads the proxy variables by itself only from versions 22.21 and 24.5.
    code = f"""
const proxy = new URL(process.env.HTTPS_PROXY), headers = {{key: process.env.KEY}};
require('http').request(proxy, {{method: 'CONNECT', path: '{api.entry}', agent: new (require('http').Agent)}})
  .on('connect', (_, socket) => require('https').get('{api.url}', {{
    headers, createConnection: () => require('tls').connect({{socket, servername: 'api.test'}})
  }}, reply => reply.pipe(process.stdout))).end()"""
    assert make(**with_key(api)).run(code, language="javascript").check().stdout == "api.test"
    assert api.seen[0].headers["Key"] == KEY


def test_the_value_never_crosses_the_wall_even_as_an_echo(make, serve, monkeypatch, caplog):
    crossed, attach = bytearray(), Connection._attach

    class Tapped:
        def __init__(self, stream):
            self.read, self.read_fd, self.write_fd = stream.read, stream.read_fd, stream.write_fd
            self.write = lambda data: crossed.extend(data) or stream.write(data)

    monkeypatch.setattr(Connection, "_attach", lambda self, stream: attach(self, Tapped(stream)))
    caplog.set_level(logging.DEBUG)
    api, other = serve("api.test"), serve("other.test")
    api.routes["/echo"] = lambda request: request.reply(
        str(request.headers).encode(), Echo=request.headers["Key"]
    )
    api.routes["/away"] = lambda request: request.reply(status=307, Location=other.url)
    sb = make(**with_key(api, other))
    result = sb.shell(
        f'curl -sSiL --compressed -H "Key: $KEY" -u "me:$KEY" -d "$KEY" {api.url}/{{echo,away}}?$KEY'
    )
    placeholder = sb.policy.secrets[0].placeholder
    assert (api.seen[0].headers["Key"], api.seen[0].headers["Accept-Encoding"]) == (KEY, "identity")
    assert (api.seen[0].path, api.seen[0].body) == (f"/echo?{placeholder}", placeholder.encode())
    assert other.seen[0].headers["Key"] == placeholder
    assert f"Echo: {'*' * len(KEY)}" in result.stdout
    assert "a request, with KEY" in caplog.text
    assert placeholder.encode() in crossed
    report = f"{sb.describe()} {sb.describe().to_dict()}"
    assert f"secret KEY goes to {api.entry}" in report
    helpers = "".join(read_process(pid, name) for pid in descendants() for name in ("cmdline", "environ"))
    for text in (crossed.decode("latin-1"), caplog.text, helpers, repr(sb.policy), report):
        assert KEY not in text
        assert basic(f"me:{KEY}")[6:] not in text


def test_an_echo_split_between_reads_is_not_passed_on_whole():
    substitution = Substitution([Secret("KEY", KEY, ["api.test"])])
    parts = [substitution.mask_stream(part.encode()) for part in (f"<{KEY[:3]}", f"{KEY[3:]}>")]
    assert parts == [f"<{KEY[:3]}".encode(), b"*" * len(KEY[3:]) + b">"]


@pytest.mark.parametrize(("name", "signer"), [("api.test", trustme.CA()), ("other.test", authority())])
def test_a_server_with_a_bad_certificate_gets_nothing(make, serve, name, signer):
    impostor = serve(name, signer=signer)
    impostor.name, impostor.entry = "api.test", f"api.test:{impostor.port}"
    result = make(**with_key(impostor)).shell(f'curl -ksS -H "Key: $KEY" https://{impostor.entry}')
    assert reasons(result) == [("api.test", "certificate")]
    assert "failed verification" in result.stdout
    assert impostor.seen == []


def test_a_secret_is_kept_to_its_port_its_host_header_and_tls(make, serve, internet):
    plain, secure = internet.host(serve("api.test"), 80), internet.host(serve("api.test", tls=True), 443)
    sb = make(network=Network(["api.test"]), secrets=[Secret("KEY", KEY, ["api.test:443"])])
    header = f"Key: {sb.policy.secrets[0].placeholder}"
    assert reasons(sb.exec(["curl", "-H", "Host: other.test", "https://api.test"])) == [
        ("other.test", "mismatch")
    ]
    ask(sb, get("https://api.test/", header, "Connection: close"))
    assert [seen.headers["Key"] for seen in secure.seen] == [KEY]
    internet.host(plain, 443)
    for port in (80, 443):
        ask(sb, get(f"http://api.test:{port}/", header, "Connection: close"))
    assert [f"Key: {seen.headers['Key']}" for seen in plain.seen] == [header] * 2


def test_events_are_not_held_back(make, serve):
    api, arrived, waits = serve("api.test", tls=True), threading.Semaphore(0), []

    def events(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        for number in range(3):
            request.wfile.write(f"data: {number}\n\n".encode())
            waits.append(arrived.acquire(timeout=seconds(5)))
        request.close_connection = True

    api.fallback = events
    result = make(**with_key(api)).shell(
        f'curl -sSN -H "Key: $KEY" {api.url}', on_stdout=lambda _: arrived.release()
    )
    assert result.check().stdout == "data: 0\n\ndata: 1\n\ndata: 2\n\n"
    assert waits == [True] * 3


def test_a_websocket_gets_the_secret(make, serve):
    # Both ends use asyncio: the library's threaded ones use a TLS socket from two threads, which is unsafe.
    context, keys = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority().issue_cert("api.test").configure_cert(context)

    async def talk(peer):
        keys.append(peer.request.headers["Key"])
        await peer.send((await peer.recv())[::-1])

    def ask_ten_times(entry):  # since the two ends race to close
        sb = make(network=Network([entry], {"api.test": "127.0.0.1"}), secrets=[Secret("KEY", KEY, [entry])])
        code = f"""
import os; from websockets.asyncio.client import connect
async with connect("wss://{entry}", additional_headers={{"Key": os.environ["KEY"]}}) as peer:
    await peer.send("abc"); answer = await peer.recv()
answer"""
        return [sb.run(code).check().value for _ in range(10)]

    async def main():
        async with serve_websockets(talk, "127.0.0.1", 0, ssl=context) as server:
            return await asyncio.to_thread(ask_ten_times, f"api.test:{server.sockets[0].getsockname()[1]}")

    assert asyncio.run(main()) == ["cba"] * 10
    assert keys == [KEY] * 10


def test_the_proxy_sends_no_session_ticket_for_a_threaded_client_to_trip_on(make, serve):
    api = serve("api.test", tls=True)
    code = f"""
import http.client
client = http.client.HTTPSConnection("127.0.0.1", {PROXY_PORT})
client.set_tunnel("{api.entry}"); client.request("GET", "/")
[client.getresponse().read(), client.sock.version(), client.sock.session.has_ticket]"""
    assert make(**with_key(api)).run(code).check().value == [b"api.test", "TLSv1.3", False]
    assert make(network=reaching(api)).run(code).check().value == [b"api.test", "TLSv1.3", True]


def test_the_command_line(backend, serve, index, monkeypatch):
    api = serve("api.test", tls=True)
    index.add("tool", "1.0", scripts="tool = tool:main")
    monkeypatch.setenv("KEY", KEY)
    flags = ["--allow", api.entry, "--add-host", "api.test=127.0.0.1", "--secret", f"KEY@{api.entry}"]
    script = f'tool; curl -sf -H "Key: $KEY" {api.url} {api.url.replace("api", "other")}'
    done = isolate("exec", *flags, "--install", "tool", "--forward", 8000, "sh", "-c", script)
    assert done.stdout == b"tool 1.0\napi.test"
    assert api.seen[0].headers["Key"] == KEY
    for words in (
        b"Installing tool 1.0",
        b"port 8000 is at http://127.0.0.1:",
        b"isolate: Network access to other",
    ):
        assert words in done.stderr
    done = isolate("exec", "--secret", f"KEY={KEY}@api.test", "true")
    assert done.returncode == 2
    assert KEY.encode() not in done.stderr
