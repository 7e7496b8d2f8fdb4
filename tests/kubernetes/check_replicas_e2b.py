"""E2B's real SDK, whose two addresses are two replicas, while any of three has the sandbox."""

import signal
import socket

import httpx
import pytest
from e2b import SandboxException, SandboxNotFoundException, SandboxQuery, TimeoutException
from e2b_code_interpreter import Sandbox
from websockets.sync.client import connect

from tests.kubernetes.replicas import stateful_set
from tests.service.serving import TOKEN
from tests.waiting import eventually

pytestmark = pytest.mark.timeout(600)

CONFIG = 'ceilings = {sandboxes = 5}\npolicies.default.backend = "process"'
ECHO = """
import threading
from websockets.sync.server import serve
def echo(connection):
    for message in connection:
        connection.send(message)
threading.Thread(target=serve(echo, "127.0.0.1", 8001).serve_forever, daemon=True).start()
"""


@pytest.fixture(scope="module")
def pods(cluster, tmp_path_factory):
    with (
        stateful_set(cluster, tmp_path_factory.mktemp("e2b"), CONFIG) as pods,
        pytest.MonkeyPatch.context() as patch,
    ):
        urls = {"E2B_API_URL": pods.servers[0].url, "E2B_SANDBOX_URL": pods.servers[1].url}
        for name, value in {**urls, "E2B_API_KEY": TOKEN, "E2B_DOMAIN": "localhost", "NO_PROXY": "*"}.items():
            patch.setenv(name, value)
        yield pods


@pytest.fixture(scope="module")
def sandboxes(pods):
    """One on each replica, in order."""
    made = [Sandbox.create(timeout=3600, metadata={"made": "first"}) for _ in range(3)]
    assert sorted(pods.holder_of(each.sandbox_id) for each in made) == [0, 1, 2]
    return sorted(made, key=lambda each: pods.holder_of(each.sandbox_id))


def test_commands_files_code_and_signed_urls(sandboxes):
    for sandbox in sandboxes:
        sandbox.files.write("id", sandbox.sandbox_id)
        assert sandbox.commands.run("cat id").stdout == sandbox.sandbox_id
        assert sandbox.run_code("6 * 7").text == "42"
        url = sandbox.download_url("id", use_signature_expiration=600)
        assert httpx.get(url, timeout=60).text == sandbox.sandbox_id
        assert httpx.get(url.replace("path=id", "path=other"), timeout=60).status_code == 401
        cat = sandbox.commands.run("head -n 1", background=True, stdin=True)
        sandbox.commands.send_stdin(cat.pid, "one\n")
        assert cat.wait().stdout == "one\n"


def test_pages_of_a_list_cover_all_replicas_once(sandboxes):
    pages, listed = Sandbox.list(SandboxQuery(metadata={"made": "first"}), limit=1), []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(each.sandbox_id for each in listed) == sorted(each.sandbox_id for each in sandboxes)
    assert listed == sorted(listed, key=lambda each: each.started_at, reverse=True)


def test_previews_over_http_and_websockets(pods, sandboxes):
    sandbox, server = sandboxes[2], pods.servers[0]
    sandbox.files.write("page", "hello")
    sandbox.commands.run("python3 -m http.server 8000", background=True)
    headers = {"host": sandbox.get_host(8000)}
    assert eventually(
        lambda: httpx.get(f"{server.url}/page", headers=headers, timeout=60).text == "hello", 60
    )
    assert sandbox.run_code(ECHO).error is None
    with (
        socket.create_connection(("127.0.0.1", server.port)) as to_replica,
        connect(f"ws://{sandbox.get_host(8001)}/", sock=to_replica, open_timeout=60) as echo,
    ):
        for message in ("text", b"bytes" * 100_000):
            echo.send(message)
            assert echo.recv(60) == message


def test_snapshots_and_sandboxes_outlast_the_replica_that_is_scaled_away(pods, sandboxes):
    sandboxes[2].files.write("kept", "yes")
    snapshots = [sandbox.create_snapshot().snapshot_id for sandbox in sandboxes]
    copy = Sandbox.create(snapshots[2])
    assert copy.files.read("kept") == "yes"
    assert copy.kill()
    assert not copy.kill()
    pods.scale(2)
    pods.drain(2)
    assert sandboxes[2].commands.run("cat kept").stdout == "yes"
    assert Sandbox.create(snapshots[2]).files.read("kept") == "yes"
    pages, listed = Sandbox.list_snapshots(limit=2), []
    while pages.has_next:
        listed += pages.next_items()
    assert sorted(each.snapshot_id for each in listed) == sorted(snapshots)
    assert all(map(Sandbox.delete_snapshot, snapshots))


def test_a_killed_replicas_sandbox_is_lost(pods, sandboxes):
    pods.stop(1, signal.SIGKILL)
    pods.start(1)
    with pytest.raises((SandboxException, TimeoutException), match="lost"):
        sandboxes[1].commands.run("true")
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandboxes[1].sandbox_id)
    assert sandboxes[0].commands.run("echo on").stdout == "on\n"
    assert not any("Traceback" in server.log() for server in pods.servers)
