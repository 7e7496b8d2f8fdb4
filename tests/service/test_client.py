"""What is new about a sandbox from afar, with a real server over TCP. The conformance suite has the rest."""

import asyncio
import contextlib
import gc
import io
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from isolate import (
    AsyncClient,
    BackendUnavailableError,
    Client,
    Limits,
    Mount,
    PolicyError,
    Sandbox,
    SandboxClosedError,
    SandboxError,
    SandboxNotFoundError,
    SnapshotError,
)
from tests.backends import skip_if_unavailable
from tests.conformance import targets
from tests.host import token
from tests.service.serving import serving
from tests.waiting import eventually, seconds

OTHER = "e2b_" + "07" * 24
CONFIG = """
[requests]
body = "4MiB"
[policies.default]
backend = "process"
allow_install = true
[policies.keyed]
backend = "process"
network.allow = ["a.test"]
secrets = [{ name = "KEY", from_env = "OTHER_TOKEN", hosts = ["a.test"] }]
[tokens.other]
from_env = "OTHER_TOKEN"
"""
MANY_HOSTS = [f"{number}.a.test" for number in range(1001)]
STREAM = {"content-type": "application/vnd.isolate.stream"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), CONFIG, env={"OTHER_TOKEN": OTHER}) as running:
        yield running
    assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url, token=server.token) as made:
        yield made


@pytest.fixture(scope="module")
def sb(client):
    with client.sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def http(server, sb):
    headers = {"authorization": f"Bearer {server.token}"}
    with httpx.Client(base_url=f"{server.url}/v1/sandboxes/{sb.id}", headers=headers, timeout=60) as made:
        yield made


@pytest.fixture
def name(client):
    yield (name := token())
    with contextlib.suppress(SandboxNotFoundError):
        client.get(name).destroy()


def ids(client):
    return {each.id for each in client.list()}


def python(server, script, *arguments):
    env = {**os.environ, "ISOLATE_URL": server.url, "ISOLATE_TOKEN": f"{server.token}\r\n"}
    argv = [sys.executable, "-c", script, *arguments]
    return subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_name_is_one_sandbox_for_all_and_outlasts_its_handles(server, client, name):
    with ThreadPoolExecutor(4) as threads:
        handles = list(threads.map(lambda _: client.sandbox(name, idle="1h", labels={"a": "b"}), range(4)))
    (id,) = {each.id for each in handles}
    with handles[0] as first:
        first.run("x = 6")
    with pytest.raises(SandboxClosedError):
        first.run("x")
    assert client.get(name).run("x * 7").value == client.get(id).get("x * 7") == 42
    (info,) = (each for each in client.list() if each.name == name)
    assert (info.id, info.state, info.labels, info.idle) == (id, "running", {"a": "b"}, 3600)
    with pytest.raises(PolicyError, match="other arguments: env"):
        client.sandbox(name, env={"A": "b"})
    with Client(server.url, token=OTHER) as other, pytest.raises(SandboxNotFoundError):
        other.get(id)
    handles[1].destroy()
    handles[1].destroy()
    assert client.sandbox(name).id != id
    with pytest.raises(SandboxClosedError, match="destroyed"):
        handles[2].run("1")
    assert not handles[3].alive


def test_a_pause_keeps_the_files_and_says_what_it_lost(client, name):
    sandbox = client.sandbox(name)
    sandbox.run("x = open('kept', 'w').write('yes')")
    bash, mark = sandbox.interpreter("bash"), sandbox.mark()
    sandbox.pause()
    assert sandbox.alive
    assert [each.state for each in client.list() if each.name == name] == ["paused"]
    assert sandbox.files.read_text("kept") == "yes"
    assert [sandbox.run("1").state_lost for _ in range(2)] == [True, False]
    with pytest.raises(SandboxClosedError, match="a pause closes it"):
        bash.run("true")
    with pytest.raises(ValueError, match=r"Call mark\(\) again"):
        sandbox.changes(mark)
    assert sandbox.alive


def test_an_unnamed_sandbox_ends_with_its_handle_or_its_client(server, client):
    sandbox = client.sandbox()
    id = sandbox.id
    with pytest.warns(ResourceWarning, match="never closed"):  # noqa: PT031
        del sandbox
        gc.collect()
    assert eventually(lambda: id not in ids(client))
    with Client(server.url, token=server.token) as brief:
        sandbox = brief.sandbox()
        assert sandbox.id in ids(client)
    assert sandbox.id not in ids(client)


def test_a_client_that_is_killed_takes_its_call_and_its_unnamed_sandbox(server, client, name):
    script = """
import os, sys, isolate
client = isolate.Client()
unnamed, named = client.sandbox(), client.sandbox(sys.argv[1])
if not os.fork():  # a worker, which lives on
    assert named.run("6 * 7").value == 42
    unnamed.close()
    os.write(1, b"worker\\n")
    sys.stdin.read()
    os._exit(0)
named.shell("echo; sleep 1234", on_stdout=lambda _: os.write(1, f"{unnamed.id}\\n".encode()))
"""
    with python(server, script, name) as process, contextlib.ExitStack() as cleanup:
        cleanup.callback(process.kill)
        (id,) = {process.stdout.readline().strip() for _ in range(2)} - {"worker"}

        def sleeps():
            return "1234" in client.get(name).shell("cat /proc/[0-9]*/cmdline").stdout

        assert eventually(sleeps)
        assert id in ids(client)
        process.kill()
        assert eventually(lambda: id not in ids(client))
        assert eventually(lambda: not sleeps())


def test_a_background_process_is_found_again_with_its_recent_output(server, client, name):
    with Client(server.url, token=server.token) as first:
        pid = first.sandbox(name).spawn(["sh", "-c", "seq 500000; touch done; cat"]).pid
    sandbox = client.get(name)
    assert eventually(lambda: sandbox.files.exists("done"))  # with no reader, it does not stall
    (found,) = sandbox.processes()
    assert (found.pid, found.argv[0], found.poll()) == (pid, "sh", None)
    found.stdin.write("more\n")
    found.stdin.close()
    assert found.wait(seconds(20)) == 0
    assert found.stdout.read().endswith(b"499999\n500000\nmore\n")
    found.close()
    assert sandbox.processes() == []


def test_each_client_has_its_own_tools(server, client, name):
    ours = client.sandbox(name, tools={"who": lambda: f"ours {os.getpid()}"})
    theirs = client.get(name, tools={"who": lambda: "theirs"})
    assert [each.run("who()").value for each in (ours, theirs)] == [f"ours {os.getpid()}", "theirs"]
    assert client.get(name).run("who()", timeout=seconds(20)).reason == "exception"


def test_trees_and_snapshots_go_by_way_of_the_client(client, sb, tmp_path):
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/large").write_bytes(content := os.urandom(5 << 20))  # more than requests.body
    sb.files.upload(tmp_path / "tree")
    sb.shell("ln -s /etc/passwd tree/out").check()
    sb.snapshot(tmp_path / "saved")
    with (
        client.sandbox(restore=tmp_path / "saved") as restored,
        restored.fork(memory=False) as twin,
        pytest.warns(UserWarning, match="lead outside: out"),
    ):
        twin.files.download("tree", tmp_path / "back")
    assert os.listdir(tmp_path / "back") == ["deep"]
    assert (tmp_path / "back/deep/large").read_bytes() == content
    (tmp_path / "saved").write_text("something else")
    with pytest.raises(SnapshotError, match=str(tmp_path / "saved")):
        client.sandbox(restore=tmp_path / "saved")


def test_an_upload_that_fails_on_the_way_changes_nothing(sb):
    class Failing(io.RawIOBase):
        reads = 0

        def read(self, size):
            self.reads += 1
            if self.reads > 8:
                raise ZeroDivisionError
            return bytes(size)

    sb.files.write_text("whole", "old")
    with pytest.raises(ZeroDivisionError):
        sb.files.write_bytes("whole", Failing())
    assert sb.files.read_text("whole") == "old"


def test_the_async_client(server):
    async def double(number):
        await asyncio.sleep(0)
        return 2 * number

    async def main():
        async with (
            AsyncClient(server.url, token=server.token) as client,
            client.sandbox(tools={"double": double}) as sandbox,
        ):
            assert (await (await client.get(sandbox.id)).run("x = 21; x")).value == 21
            assert await sandbox.get("double(x)") == 42
            started = asyncio.Event()
            cell = asyncio.create_task(
                sandbox.run("print()\nwhile 1: pass", on_stdout=lambda _: started.set())
            )
            await started.wait()
            cell.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cell
            assert (await sandbox.run("x", timeout=seconds(20))).value == 21
            await sandbox.files.write_bytes("large", io.BytesIO(bytes(1 << 20)))
            async with await sandbox.spawn(["cat"]) as cat:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(cat.stdout.readline(), 0.05)
                await cat.stdin.write("not lost\n")
                assert await cat.stdout.readline() == b"not lost\n"
            await sandbox.spawn(["python3", "-m", "http.server", "8000"])
            async with await sandbox.forward(8000) as forward, httpx.AsyncClient(trust_env=False) as web:
                while True:
                    with contextlib.suppress(httpx.TransportError):
                        return len((await web.get(f"{forward.url}/large")).content)
                    await asyncio.sleep(0.05)

    assert asyncio.run(main()) == 1 << 20


@contextlib.contextmanager
def cutting_replies(server):
    """A relay that passes each request on, and cuts the connection in place of a reply that has "cut"."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and b'"value":"cut"' not in data:
                sink.sendall(data)
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while near := sockets.enter_context(listener.accept()[0]):
                far = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                threads.submit(copy, near, far)
                threads.submit(copy, far, near)

    with contextlib.ExitStack() as sockets, ThreadPoolExecutor(16) as threads:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        threads.submit(accept)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_a_lost_connection_runs_nothing_twice(server, sb, http):
    with cutting_replies(server) as url, Client(url, token=server.token) as client:
        relayed = client.get(sb.id)
        relayed.run("runs = 0")
        with pytest.raises(SandboxError, match="may have run"):
            relayed.run("runs += 1; 'cut'")
        assert relayed.get("runs") == 1
    # Nor does a proxy that sends a request again.
    again = [http.post("/run", json={"code": "runs += 1"}, headers={"isolate-call": "a"}) for _ in range(2)]
    assert [reply.status_code for reply in again] == [200, 409]
    assert sb.get("runs") == 2


def test_no_request_reaches_a_path_of_the_host(client, sb, http, tmp_path):
    canary, absent = tmp_path / "canary", tmp_path / "absent"
    canary.write_text("intact")
    for operation, arguments, status in [
        ("files.read", {"path": str(canary)}, 404),
        ("files.pack", {"path": str(canary)}, 404),
        ("files.upload", {"source": str(canary)}, 404),
        ("files.download", {"source": ".", "target": str(absent)}, 404),
        ("snapshot", {"path": str(absent)}, 400),
        ("install", {"requirements": [str(canary)]}, 400),
        ("install", {"requirements": [f"a @ file://{canary}"]}, 400),
        ("exec", {"argv": ["cat"], "input": {"$type": "Mount", "source": str(canary)}}, 400),
    ]:
        assert http.post(f"/{operation}", json=arguments).status_code == status, operation
    for wanted in ({"restore": str(canary)}, {"arguments": {"restore": str(canary)}}):
        assert http.put(http.base_url.join("../other"), json=wanted).status_code == 400
    with pytest.raises(PolicyError, match="mounts"):
        client.sandbox(mounts=[Mount(tmp_path)])
    assert http.post("/files.mounted").json() == {"result": []}
    with Sandbox("process") as embedded:
        assert "is on the host" in embedded.exec(["cat", canary]).hint
    assert sb.exec(["cat", canary]).hint == sb.exec(["cat", absent]).hint == ""
    assert all(mount["host_path"] is None for mount in sb.describe().mounts)
    assert (canary.read_text(), absent.exists()) == ("intact", False)


def test_the_server_installs_only_where_the_policy_allows(client):
    with client.sandbox(allow_install=False) as sb, pytest.raises(PolicyError, match="with allow_install"):
        sb.install()


@pytest.mark.parametrize(
    ("operation", "body", "status", "words"),
    [
        ("run", b'\xef\xbb\xbf{\r\n  "code": "1"\r\n}\r\n', 200, '"value":1'),
        ("run", b"{", 400, "malformed"),
        ("run", b"[]", 400, "not an object"),
        ("run", b"[" * 100_000, 400, "malformed"),
        ("run", b"", 400, "'code' is missing"),
        ("run", {"code": 1}, 400, "must be text"),
        ("run", {"code": "1", "timout": 1}, 400, "Did you mean 'timeout'"),
        ("run", {"code": "1", "attached": {"a": 5}}, 400, "must fill"),
        ("run", b" " * (5 << 20), 413, "Upload large data as a file"),
        ("run", b"[" + b"[" * 2_100_000, 413, "items"),
        ("run", {"code": "1", "input": {"$dict": [[n, 0] for n in range(101)]}}, 400, "must be text"),
        ("run", {"code": "1", "input": {"$type": "Network"}}, 400, "is unknown"),
        ("spawn", b" " * (2 << 20), 413, "over 1048576 bytes"),
        ("restrict", {"network": {"$type": "Network", "allow": MANY_HOSTS}}, 400, "1000 entries"),
        ("restrict", {"network": {"$type": "Network", "allow": [":" * 900_000 + "/x"]}}, 400, "not a URL"),
        ("rnu", {}, 404, "Did you mean 'run'"),
        ("exec", {"argv": ["true"], "max_output": "1TiB"}, 403, "limits.output"),
        ("files.write", {"path": "a"}, 415, "then the content"),
        ("files.read", {"path": ["a"]}, 400, "path must be str"),
        ("process.wait", {"process": "none"}, 404, "no background process"),
        ("changes", {"ignore": ["a"] * 9000}, 413, "16000 characters"),
        ("changes", {"ignore": ["report.[0-9]*.[0-9]*.[0-9]*.[0-9]*.json"]}, 200, "added"),
        ("run", {"code": "1", "timeout": 301}, 403, "300 s at most"),
        ("shell", {"script": "true", "timeout": None}, 403, "300 s at most"),
        ("get", {"expression": "1", "timeout": "1h"}, 403, "300 s at most"),
        ("interpreter.run", {"code": "1", "timeout": "none"}, 403, "300 s at most"),
        ("install", {"timeout": 601}, 403, "600 s at most"),
        ("install", {"timeout": 600}, 200, "result"),
        ("dial", {"port": 0}, 400, "from 1 to 65535"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_gets_its_status_and_a_remedy(http, sb, operation, body, status, words):
    reply = http.post(f"/{operation}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert sb.run("6 * 7").value == 42


def test_a_call_may_take_longer_than_the_clients_own_default(client):
    with client.sandbox(limits=Limits(timeout=5)) as sandbox:
        assert sandbox.run("6 * 7", timeout=300).value == 42


def test_verify_confirms_no_guess_at_the_servers_values(client):
    with client.sandbox(policy="keyed", env={"GUESS": OTHER}) as sandbox:
        found = sandbox.verify()
    made = {check.name for check in found.checks}
    assert not [check for check in found.checks if "visible" in check.detail]
    assert {"environment", "secrets"} <= found.skipped.keys() - made
    assert "host files" in made


def test_a_stalled_upload_holds_up_nobody(http, sb):
    release = threading.Event()

    def body():
        yield b'{"path": "slow"}\nfirst '
        release.wait()
        yield b"second"

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(http.post, "/files.write", content=body(), headers=STREAM)
        try:
            assert sb.run("6 * 7").value == 42
        finally:
            release.set()
    assert (reply.result().status_code, sb.files.read_text("slow")) == (200, "first second")


def test_a_client_that_is_set_up_wrongly_is_told_how(server, client):
    with (
        Client(server.url, token="wrong") as wrong,
        pytest.raises(SandboxError, match="token is missing or wrong"),
    ):
        wrong.list()
    with pytest.raises(PolicyError, match=r"limits\.memory"):
        client.sandbox(limits=Limits(memory="1TiB"))
    for url in ("localhost:8700", "ftp://localhost", "http://a:b@localhost", 8700):
        with pytest.raises(PolicyError, match="url: "):
            Client(url)
    with pytest.raises(PolicyError, match="token: "):
        Client(server.url, token="a\r\nX-Other: b")
    for bad in ("", "..", "a/run", "a b"):
        with pytest.raises(PolicyError, match="name: "):
            client.sandbox(bad)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(BackendUnavailableError, match="isolate serve"):
            Client(f"http://127.0.0.1:{unused.getsockname()[1]}").list()


def test_tls_is_verified(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        both := tmp_path / "both.pem"
    )
    with serving(tmp_path, flags=["--tls-cert", both, "--tls-key", both]) as secure:
        with pytest.raises(BackendUnavailableError, match="SSL_CERT_FILE"):
            Client(secure.url, token=secure.token).list()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        with Client(secure.url, token=secure.token) as client, client.sandbox() as sandbox:
            assert sandbox.run("6 * 7").value == 42


def test_the_local_service_starts_on_demand_and_again_after_it_has_left(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("_ISOLATE_LINGER", "0.5")
    monkeypatch.delenv("ISOLATE_URL", raising=False)
    (tmp_path / "shown").mkdir()
    address = tmp_path / "cache/service/local/socket"
    with Client() as client:
        sandbox = client.sandbox("a", backend="process", mounts=[Mount(tmp_path / "shown", "/data", "rw")])
        try:
            sandbox.shell(f"echo kept > kept; ln -s {tmp_path} /data/link").check()
            with pytest.raises(OSError, match="A link that the sandbox can change"):
                sandbox.files.download("kept", tmp_path / "shown/link/escaped")
            sandbox.pause()
            assert eventually(lambda: not address.exists())
            (tmp_path / "shown").rename(tmp_path / "moved")
            (tmp_path / "shown").symlink_to("moved")
            with pytest.raises(PolicyError, match="through a link"):
                sandbox.run("1")
            (tmp_path / "shown").unlink()
            (tmp_path / "moved").rename(tmp_path / "shown")
            assert sandbox.files.read_text("kept") == "kept\n"
        finally:
            sandbox.destroy()
    assert eventually(lambda: not address.exists())


def test_handles_outlast_a_restart_of_the_server(tmp_path):
    with (
        serving(tmp_path, '[policies.brief]\nbackend = "process"') as server,
        Client(server.url, token=server.token) as client,
    ):
        kept, unnamed = client.sandbox("kept", backend="process"), client.sandbox(backend="process")
        client.sandbox("orphan", policy="brief")
        kept.files.write_text("a", "b")
        server.stop()
        with pytest.raises(BackendUnavailableError, match="Cannot connect"):
            kept.run("1")
        server.config.write_text("version = 1")
        server.start()
        assert (kept.files.read_text("a"), unnamed.alive) == ("b", False)
        orphan = client.get("orphan")
        with pytest.raises(PolicyError, match="brief"):
            orphan.run("1")
        orphan.destroy()
        kept.destroy()
        assert client.list() == []


def test_paths_follow_a_workdir_that_a_resume_moves(tmp_path):
    with targets.landlock() as name, skip_if_unavailable(name), Sandbox(name):
        pass
    with (
        serving(tmp_path, '[policies.default]\nbackend = "landlock"') as server,
        Client(server.url, token=server.token) as client,
    ):
        sandbox = client.sandbox("moved")
        sandbox.files.write_text("note", "kept")
        first, other = sandbox.workdir, client.get("moved")
        sandbox.pause()
        assert sandbox.files.read_text("note") == "kept"
        assert first != sandbox.workdir == other.shell("pwd").stdout.strip() == other.workdir
        assert sandbox.files.read_text(f"{first}/note") == "kept"
        sandbox.files.download(".", tmp_path / "out")
        sandbox.files.upload(tmp_path / "out/note", "again")
        assert sandbox.shell("cat again").stdout == "kept"
