"""Three real servers and a real API server, with no rights but the chart's."""

import concurrent.futures
import io
import os
import signal
import socket
import ssl
import time

import httpx
import pytest

from isolate import Limits, PolicyError, SandboxClosedError, SandboxError, SandboxNotFoundError
from tests.kubernetes.replicas import stateful_set, write_certificate
from tests.service.serving import TOKEN, Server
from tests.waiting import eventually

pytestmark = pytest.mark.timeout(600)

OTHER, BOUNDED = "e2b_" + "6b" * 24, "e2b_" + "7c" * 24
CONFIG = """
ceilings = {sandboxes = 6}
policies.default.backend = "process"
policies.open = {backend = "process", network = {allow = ["127.0.0.1:*"]}}
tokens.other.from_env = "OTHER_TOKEN"
tokens.bounded = {from_env = "BOUNDED_TOKEN", sandboxes = 4, memory = "1GiB"}
"""


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTHER_TOKEN", OTHER)
        patch.setenv("BOUNDED_TOKEN", BOUNDED)
        with stateful_set(cluster, tmp_path_factory.mktemp("replicas"), CONFIG) as pods:
            yield pods


@pytest.fixture
def pods(shared):
    yield shared
    for token in (TOKEN, OTHER, BOUNDED):
        with shared.client(0, token) as client:
            for each in client.list():
                client.get(each.id).destroy()
    assert not any("Traceback" in server.log() for server in shared.servers)


@pytest.fixture
def clients(pods):
    with pods.client(0) as first, pods.client(1) as second, pods.client(2) as third:
        yield first, second, third


def at_once(work, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def named_on(pods, client, ordinal, prefix):
    """A sandbox that this replica holds."""
    for number in range(18):
        if pods.holder_of(sandbox := client.sandbox(f"{prefix}-{number}")) == ordinal:
            return sandbox
    raise AssertionError("The replica was given none.")


def test_any_replica_answers_for_any_sandbox(clients):
    with clients[0].sandbox() as unnamed:
        for made, key in ((unnamed, unnamed.id), (clients[1].sandbox("ada@example.com"), "ada@example.com")):
            made.run("n = 0").check()
            assert [client.get(key).run("n += 1; n").value for client in clients] == [1, 2, 3]


def test_a_name_that_looks_like_an_id_is_still_a_name(clients):
    for name in ("001" + "a" * 17, "f" * 20):
        for maker in clients:
            made = maker.sandbox(name)
            assert {client.get(name).id for client in clients} == {made.id}
            made.destroy()


def test_streams_pass_both_ways_as_they_come(pods, clients):
    made = clients[0].sandbox("streams")
    far = clients[pods.holder_of(made) - 1].get("streams", tools={"double": lambda number: 2 * number})
    data = os.urandom(20 << 20)
    far.files.upload(io.BytesIO(data), "large")
    assert far.files.read_bytes("large") == data
    assert far.run("double(21)").value == 42
    with far.spawn(["cat"]) as cat:
        cat.stdin.write(b"one\n")
        assert cat.stdout.readline() == b"one\n"


def test_a_client_that_leaves_ends_its_call_and_its_unnamed_sandbox(pods, clients):
    made, token = clients[0].sandbox("left"), {"x-api-key": TOKEN}
    url = f"{pods.servers[pods.holder_of(made) - 1].url}/v1/sandboxes"
    is_sleeping = "grep -qs 'slee[p].4711' /proc/*/cmdline"
    command = {"script": "touch began; exec sleep 4711"}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{url}/left/shell", json=command, headers=token, timeout=5)
    assert made.files.exists("began")
    assert eventually(lambda: not made.shell(is_sleeping).ok)
    with httpx.stream("POST", f"{url}/left/fork", json={"memory": False}, headers=token, timeout=60):
        assert len(clients[0].list()) == 2
    assert eventually(lambda: len(clients[0].list()) == 1)


def test_those_who_race_for_a_name_get_one_sandbox(pods, clients):
    for name in ("first", "second", "third"):
        made = at_once(lambda client, name=name: client.sandbox(name), clients * 4)
        assert len({sandbox.id for sandbox in made}) == 1
        assert sum(server.log().count(f'name="{name}" backend') for server in pods.servers) == 1
    for client in clients:
        with pytest.raises(PolicyError, match="exists with other arguments"):
            client.sandbox("first", env={"A": "b"})


def test_a_name_is_its_owners_alone_and_its_lease_ends_with_it(pods, clients):
    before = len(pods.leases())
    mine = clients[0].sandbox("shared")
    for ordinal in range(3):
        with pods.client(ordinal, OTHER) as other:
            assert other.list() == []
            for key in ("shared", mine.id):
                with pytest.raises(SandboxNotFoundError):
                    other.get(key)
    with pods.client(1, OTHER) as other:
        theirs = other.sandbox("shared")
        assert theirs.id != mine.id
        assert len(pods.leases()) == before + 2
        theirs.destroy()
    mine.destroy()
    assert eventually(lambda: len(pods.leases()) == before)


def test_new_sandboxes_go_where_there_is_room_and_a_list_has_them_all(pods, clients):
    made = at_once(lambda number: clients[0].sandbox(f"room-{number}"), range(18))
    assert sorted(map(pods.holder_of, made)) == [0] * 6 + [1] * 6 + [2] * 6
    for client in clients:
        assert {each.id for each in client.list()} == {sandbox.id for sandbox in made}
    for name in ("one-more", None):
        with pytest.raises(SandboxError, match="The service is full"):
            clients[1].sandbox(name)
    next(sandbox for sandbox in made if pods.holder_of(sandbox) == 2).destroy()
    with clients[0].sandbox() as last:
        assert pods.holder_of(last) == 2


def test_a_tokens_ceilings_hold_over_all_replicas(pods):
    def make(number, memory="128MiB"):
        with pods.client(number % 3, BOUNDED) as client:
            try:
                return client.sandbox(f"bounded-{number}", limits=Limits(memory=memory)).id
            except SandboxError as error:
                if "Your token's ceiling" not in str(error):
                    raise

    assert sum(map(bool, at_once(make, range(9)))) <= 4
    assert sum(bool(make(number)) for number in range(9)) == 4
    with pods.client(0, BOUNDED) as client:
        for each in client.list():
            client.get(each.id).destroy()
        paused = client.get(make(0, "600MiB"))
        assert not make(1, "600MiB")
        paused.pause()
        assert pods.holder_of(make(1, "600MiB")) != pods.holder_of(paused)
        with pytest.raises(SandboxError, match="ceiling on memory"):
            paused.run("1")


def test_an_unnamed_sandbox_costs_no_call_to_the_api_server(pods, clients):
    def use(name):
        for maker in clients:
            sandbox = maker.sandbox(name)
            assert [client.get(sandbox.id).run("1").value for client in clients] == [1, 1, 1]
            sandbox.destroy()

    assert pods.api_calls_of(lambda: use(None)) == 0
    assert pods.api_calls_of(lambda: use("counted")) > 0


def test_a_client_cannot_pose_as_a_replica(pods, tmp_path):
    def ask(certificates):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificates:
            context.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
        url = f"https://127.0.0.1:{pods.peer_ports[0]}/fullness"
        return httpx.post(url, headers={"x-api-key": TOKEN}, verify=context, timeout=60)

    assert ask(pods.certificates).is_success
    for certificates in (None, write_certificate(tmp_path / "same-authority", pods.authority)):
        with pytest.raises(httpx.TransportError):
            ask(certificates)
    # Nor by having a replica carry its request to another.
    with pods.client(0) as client:
        made = client.sandbox("carrier")
    for server in pods.servers:
        for more in ({}, {"isolate-replica-hops": "0"}, {"connection": "isolate-replica-hops"}):
            headers = {"x-api-key": TOKEN, "e2b-sandbox-id": made.id, **more}
            assert httpx.post(f"{server.url}/fullness", headers=headers, timeout=60).status_code == 404


def test_a_guest_reaches_no_replica_and_none_of_its_credentials(pods, clients):
    code = """
import http.client, os
def reaches(port):
    try:
        proxy = os.environ["HTTP_PROXY"].removeprefix("http://").rstrip("/")
        tunnel = http.client.HTTPConnection(proxy, timeout=20)
        tunnel.set_tunnel("127.0.0.1", port)
        tunnel.connect()
        return True
    except OSError:
        return False
[reaches(port) for port in ports], [os.path.exists(path) for path in paths]
"""
    with socket.create_server(("127.0.0.1", 0)) as canary, clients[0].sandbox(policy="open") as sandbox:
        ports = [canary.getsockname()[1], *pods.peer_ports, *(server.port for server in pods.servers)]
        paths = [str(pods.certificates / "tls.key"), str(pods.kubeconfig)]
        reached, seen = sandbox.run(code, variables={"ports": ports, "paths": paths}).check().value
    assert (reached, seen) == ([True] + [False] * 6, [False, False])


def test_a_drained_pods_successor_has_its_files_and_calls_wait_for_it(pods, clients):
    sandbox = named_on(pods, clients[0], 2, "drained")
    sandbox.files.write_text("kept", "yes")
    pods.drain(2)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(sandbox.shell, "echo x >> count; cat kept")
        same = threads.submit(clients[1].sandbox, sandbox.name)
        url = f"{pods.servers[0].url}/v1/sandboxes/{sandbox.id}/shell"
        with pytest.raises(httpx.ReadTimeout):  # this one must not run later
            httpx.post(url, json={"script": "echo y >> count"}, headers={"x-api-key": TOKEN}, timeout=2)
        pods.add_pod(2)
        assert (waiting.result().stdout, same.result().id) == ("yes", sandbox.id)
    time.sleep(1)
    assert sandbox.files.read_text("count") == "x\n"


def test_a_killed_replicas_sandboxes_are_lost_and_their_names_come_free(pods, clients):
    sandbox = named_on(pods, clients[0], 1, "killed")
    unnamed = sandbox.fork(memory=False)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        cut = threads.submit(sandbox.shell, "touch began; sleep 100")
        assert eventually(lambda: sandbox.files.exists("began"))
        pods.stop(1, signal.SIGKILL)
        with pytest.raises(SandboxError, match="may have run"):
            cut.result()
    with pytest.warns(UserWarning, match="lacks what is on box-1"):
        clients[0].list()
    pods.start(1)
    for client in clients[::2]:
        for key in (sandbox.name, sandbox.id, unnamed.id):
            with pytest.raises(SandboxNotFoundError, match="lost"):
                client.get(key)
    with pytest.raises(SandboxClosedError, match="lost"):
        sandbox.run("1")
    assert not clients[2].sandbox(sandbox.name).files.exists("began")


def test_a_replica_that_only_hangs_keeps_its_names(pods, clients):
    sandbox = named_on(pods, clients[0], 1, "hung")
    pods.servers[1].process.send_signal(signal.SIGSTOP)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        try:
            asking = threads.submit(clients[2].sandbox, sandbox.name)
            assert not concurrent.futures.wait([asking], 7).done
        finally:
            pods.servers[1].process.send_signal(signal.SIGCONT)
        assert asking.result().id == sandbox.id


def test_a_replica_that_is_scaled_away_hands_its_sandboxes_over(pods, clients):
    sandbox = named_on(pods, clients[0], 2, "moved")
    sandbox.files.write_text("kept", "yes")
    pods.scale(2)
    pods.drain(2)
    try:
        assert not list((pods.servers[2].state / "sandboxes").iterdir())
        for client in clients[:2]:
            assert client.sandbox(sandbox.name).id == sandbox.id
            assert client.get(sandbox.id).files.read_text("kept") == "yes"
    finally:
        pods.scale(3)
        pods.add_pod(2)
    with pods.client(2) as client:
        assert client.get(sandbox.id).files.read_text("kept") == "yes"


def test_the_names_of_a_dead_replica_with_no_successor_come_free(pods, clients):
    paused = named_on(pods, clients[0], 2, "stranded")
    paused.files.write_text("kept", "yes")
    paused.pause()
    pods.stop(2, signal.SIGKILL)
    pods.scale(2)
    pods.delete_pod(2)
    try:
        for key in (paused.name, paused.id):
            with pytest.raises(SandboxNotFoundError, match="lost"):
                clients[1].get(key)
        new = clients[1].sandbox(paused.name)
    finally:
        pods.scale(3)
        pods.add_pod(2)
    pods.await_each_other()
    with pods.client(2) as client:
        assert client.get(paused.name).id == new.id != paused.id
        back = client.get(paused.id)
        assert (back.name, back.files.read_text("kept")) == (None, "yes")


def test_a_replica_stops_if_its_pod_is_deleted_by_force(pods):
    pods.delete_pod(2)
    assert pods.servers[2].process.wait(120) == 0
    pods.servers[2].stop()
    pods.add_pod(2)
    pods.await_each_other()


def test_with_the_api_server_away_only_new_names_fail(pods, clients):
    made, ended = clients[0].sandbox("outage"), clients[0].sandbox("ended")
    pods.cluster.stop_api()
    try:
        for client in clients:
            assert client.get("outage").run("1").value == client.sandbox("outage").run("1").value == 1
            with client.sandbox() as unnamed:
                assert unnamed.run("1").value == 1
            with pytest.raises(SandboxError, match="Kubernetes API server does not answer"):
                client.sandbox("new")
        ended.destroy()
    finally:
        pods.cluster.start_api()
    assert clients[1].sandbox("ended").id not in (ended.id, made.id)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"POD_NAME": ""}, "POD_NAME or POD_NAMESPACE is not set"),
        ({"POD_NAME": "box-7d9f-x2k"}, "not NAME-0"),
        ({"POD_NAME": "box-9"}, "there is no pod 'box-9'"),
        ({"ISOLATE_TOKEN": ""}, "all need the same tokens"),
        ("account", "refuses this replica (403)"),
        ("certificates", "cannot use tls.crt and tls.key"),
    ],
)
def test_a_replica_that_is_set_up_wrongly_says_how(pods, tmp_path, change, message):
    env = {**pods.servers[0].env, **(change if isinstance(change, dict) else {})}
    if change == "account":
        env["KUBECONFIG"] = pods.cluster.kubeconfig_of(pods.namespace, "default")
    flags = ["--replicas", tmp_path if change == "certificates" else pods.certificates]
    server = Server(tmp_path, "", env, flags)
    with pytest.raises(AssertionError):
        server.start()
    assert server.stop() != 0
    assert message in server.log()
    assert "Traceback" not in server.log()
