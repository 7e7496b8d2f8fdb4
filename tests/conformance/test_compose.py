"""A stack's services come up in order, reach only their peers, and end together."""

import asyncio
import subprocess
import tempfile
import textwrap

import pytest

from isolate import (
    AsyncCompose,
    BuildError,
    Compose,
    ComposeError,
    Limits,
    Network,
    SandboxClosedError,
    Secret,
)
from isolate.plan.proxy_settings import PROXY_PORT
from tests.backends import skip_if_unavailable
from tests.support import built, servers
from tests.support.built import APP
from tests.waiting import eventually

WEB = """
    image: $IMAGE
    command: sh -c 'hostname > /tmp/index.html; exec httpd -f -p 80 -h /tmp'
    healthcheck: {test: "nc 127.0.0.1 80 </dev/null"}
"""
STACK = f"""
services:
  client:
    image: $IMAGE
    user: app
    working_dir: /app
    env_file: client.env
    environment: [FROM_FILE=overridden, "GREETING=${{GREETING:-hello}} $$HOME"]
    networks: [front, inner]
    depends_on:
      web: {{condition: service_healthy}}
      seed: {{condition: service_completed_successfully}}
    volumes: [shared:/shared:ro, ./out:/out, ./client.env:/given:ro]
    extra_hosts: ["pinned.test:127.0.0.9"]
    mem_limit: 0.25gb
    tmpfs: /home
    configs: [motd]
  web:
    {WEB.strip()}
    networks:
      front: {{aliases: [www, api.test]}}
      back:
  db:
    image: $IMAGE
    hostname: store
    entrypoint: [sh, -c]
    command:
      - |
        echo secret > /tmp/index.html
        httpd -p 127.0.0.1:81 -h /tmp
        httpd -p $$(hostname -i):82 -h /tmp
        exec nc -ll -p 5432 -e sh -c 'echo ready; cat'
    healthcheck: {{test: [CMD, sh, -c, "nc 127.0.0.1 5432 </dev/null"]}}
    networks: [back]
    volumes: [own:/var/db, /made]
  seed:
    image: $IMAGE
    command: sh -c 'sleep 0.2; echo seeded > /srv/app/new; echo out; echo err >&2'
    network_mode: none
    healthcheck: {{test: "false"}}
    volumes: [shared:/srv/app]
  inside:
    image: $IMAGE
    networks: [inner]
networks:
  front:
  back: {{internal: true}}
  inner: {{internal: true}}
volumes: {{shared: , own: }}
configs:
  motd: {{content: "${{GREETING:-hello}}"}}
"""


@pytest.fixture(scope="module", autouse=True)
def cache(backend, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        built.cache(tmp_path_factory.mktemp("cache"), patch) as folder,
    ):
        yield folder


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return built.archive(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def outside():
    with servers.serving("outside.test", tls=False) as server:
        yield server


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "compose.yaml").write_text(STACK)
    (folder / "client.env").write_text("FROM_FILE=1\nKEPT='a $b'\n")
    return folder


@pytest.fixture(scope="module")
def stack(backend, image, project, outside):
    hosts = {"outside.test": "127.0.0.1", "api.test": "127.0.0.1"}
    network = Network(allow=[f"outside.test:{outside.port}", "api.test:*"], hosts=hosts)
    secrets = [Secret("KEY", "canary-value", hosts=["api.test:*"])]
    grants = {"variables": {"IMAGE": str(image)}, "readable": [image.parent]}
    with Compose(project, backend=backend, network=network, secrets=secrets, **grants) as stack:
        yield stack


@pytest.fixture
def compose(backend, image, tmp_path):
    def make(text, kind=Compose, image=image, **arguments):
        (tmp_path / "compose.yaml").write_text("services:" + textwrap.indent(textwrap.dedent(text), "  "))
        grants = {"variables": {"IMAGE": str(image)}, "readable": [image.parent]}
        return kind(tmp_path, **{"backend": backend, **grants, **arguments})

    return make


def said(sandbox, script):
    return sandbox.shell(script, timeout=30).check().stdout.strip()


def fetched(sandbox, host, port=80, path="/"):
    """By plain TCP."""
    request = f"GET {path} HTTP/1.0\r\nHost: {host}:{port}\r\n\r\n"
    return sandbox.exec(["nc", host, str(port)], input=request, timeout=30).stdout.rpartition("\r\n\r\n")[2]


def test_services_reach_each_other_by_name_and_alias(stack):
    assert [fetched(stack["client"], name) for name in ("web", "WWW")] == ["web\n"] * 2
    assert said(stack["web"], "echo ping | nc db 5432") == "ready\nping"
    assert said(stack["web"], "echo ping | nc store 5432") == "ready\nping"
    assert fetched(stack["web"], "web") == fetched(stack["db"], "web") == "web\n"


def test_much_data_crosses_whole(stack):
    script = "head -c 3000000 /dev/urandom > /tmp/a; nc db 5432 < /tmp/a | tail -c +7 | cmp - /tmp/a; echo $?"
    assert said(stack["web"], script) == "0"


def test_a_program_that_insists_on_the_proxy_reaches_a_peer_too(stack):
    assert said(stack["client"], "wget -Y on -qO- http://web/") == "web"
    tunnel = "CONNECT web:80 HTTP/1.1\r\nHost: web:80\r\n\r\nGET / HTTP/1.0\r\n\r\n"
    assert stack["client"].exec(["nc", "127.0.0.1", str(PROXY_PORT)], input=tunnel).stdout.endswith("web\n")


def test_a_service_reaches_only_those_that_share_a_network(stack):
    assert fetched(stack["web"], "db", 82) == "secret\n"
    for name in "client", "inside", "seed":
        assert fetched(stack[name], "db", 82) == ""
    result = stack["client"].shell("wget -Y on -qO- http://db:82/")
    assert (result.stdout, [denial.host for denial in result.denials]) == ("", ["db"])
    assert fetched(stack["db"], "www") == ""  # that is its name on another network


def test_a_peer_cannot_reach_a_server_on_the_loopback(stack):
    assert fetched(stack["db"], "127.0.0.1", 81) == "secret\n"
    assert fetched(stack["web"], "db", 81) == ""


def test_an_internal_network_has_no_way_out_even_through_a_peer(stack, outside):
    request = f"GET http://outside.test:{outside.port}/ HTTP/1.1\r\nHost: outside.test:{outside.port}\r\n"

    def through(name, proxy):
        argv = ["nc", proxy, str(PROXY_PORT)]
        return " 200 " in stack[name].exec(argv, input=request + "Connection: close\r\n\r\n").stdout

    assert through("client", "127.0.0.1")
    seen = len(outside.seen)
    assert not through("inside", "127.0.0.1")
    assert not through("inside", "client")
    assert fetched(stack["inside"], "outside.test", outside.port) == ""
    assert len(outside.seen) == seen
    assert "KEY" not in said(stack["inside"], "env")


def test_a_service_that_takes_a_secrets_host_as_its_name_does_not_get_it(stack):
    reply = r"printf 'HTTP/1.0 200 OK\r\n\r\n'; while read -r line && [ ${#line} -gt 1 ]; do echo $line; done"
    with stack["web"].spawn(["nc", "-ll", "-p", "8000", "-e", "sh", "-c", reply]):
        fetch = 'wget -Y on -qO- --header "X-Key: $KEY" http://api.test:8000/'
        echoed = eventually(lambda: stack["client"].shell(fetch, timeout=30).stdout)
    assert "isolate-secret-" in echoed
    assert "canary-value" not in echoed


def test_the_files_settings_are_those_of_every_call(stack):
    client = stack["client"]
    script = 'id -u; pwd; echo "$FROM_FILE|$KEPT|$GREETING"; ls /home; cat /motd'
    assert said(client, script).splitlines() == [str(APP), "/srv/app", "overridden|a $b|hello $HOME", "hello"]
    assert "127.0.0.9 pinned.test" in client.files.read_text("/etc/hosts")
    assert client.policy.limits.memory == 256 * 2**20
    assert said(stack["db"], "hostname; id -u") == "store\n0"
    assert said(client, "stat -c %u:%n /srv/app /etc/passwd").split() == [f"{APP}:/srv/app", "0:/etc/passwd"]


def test_volumes_start_with_the_images_files_and_are_shared(stack, project):
    assert said(stack["client"], "cat /shared/new") == "seeded"
    assert not stack["client"].shell("touch /shared/more").ok
    assert said(stack["client"], "cat /shared/a") == "text"
    assert said(stack["db"], "stat -c %u /var/db/rows; ls -d /made") == f"{built.DB}\n/made"
    said(stack["client"], "cp /given /out/copy")
    assert (project / "out/copy").read_text() == (project / "client.env").read_text()


def test_the_description_names_the_peers(stack):
    assert "client" in stack["inside"].describe().not_covered["peers"]


def test_a_finished_service_has_its_code_and_its_log(stack):
    assert stack.wait("seed") == 0
    assert sorted(stack.logs("seed").split()) == ["err", "out"]
    with pytest.raises(subprocess.TimeoutExpired):
        stack.wait("web", timeout=0.01)
    with pytest.raises(KeyError, match="Did you mean 'web'"):
        stack["wbe"]


def test_a_service_that_never_gets_healthy_gives_its_log_and_the_rest_are_stopped(
    compose, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stack = compose(
        """
        sick:
          image: $IMAGE
          command: sh -c 'printf "cannot open \\033[2Jthe database"; sleep 600'
          healthcheck: {test: "grep -q ready /nowhere", interval: 200ms, retries: 2}
          volumes: [{target: /scratch, read_only: true}]
        waiting: {image: $IMAGE, command: echo ran, depends_on: {sick: {condition: service_healthy}}}
    """
    )
    with pytest.raises(ComposeError) as failure, stack:
        pass
    for part in "sick never got healthy", "exited with 2", "/nowhere", r"cannot open \x1b[2Jthe database":
        assert part in str(failure.value)
    assert [stack[name].alive for name in stack] == [False, False]
    assert stack.logs("waiting") == ""
    assert not list(tmp_path.glob("isolate-volumes-*"))


@pytest.mark.parametrize(
    ("first", "condition", "message"),
    [
        ("command: sh -c 'echo why; exit 3'", "completed_successfully", "exited with 3, and b needs.*\nwhy"),
        ("command: sh -c 'exit 3', healthcheck: {test: 'false'}", "healthy", "3 before it was healthy"),
        ("command: [no-such-program], restart: always", "started", "cannot run 'no-such-program'"),
        ("command: sleep 600", "healthy", "compose.yaml:3: depends_on: b waits for a to be healthy"),
    ],
)
def test_a_dependency_that_fails_is_named(compose, first, condition, message):
    second = f"depends_on: {{a: {{condition: service_{condition}}}}}"
    text = f"\na: {{image: $IMAGE, {first}}}\nb: {{image: $IMAGE, {second}}}"
    with pytest.raises(ComposeError, match=message), compose(text):
        pass


def test_the_images_own_command_and_health_check_count(compose, tmp_path_factory):
    check = {"Test": ["CMD", "test", "-e", "/tmp/up"]}
    settings = {
        "Entrypoint": ["sh", "-c"],
        "Cmd": ["sleep 0.3; touch /tmp/up; sleep 600"],
        "Healthcheck": check,
    }
    image = built.archive(tmp_path_factory.mktemp("image"), **settings)
    with compose("\na: {image: $IMAGE}", image=image) as stack:
        assert stack["a"].files.exists("/tmp/up")
    late = compose("\na: {image: $IMAGE, command: [sleep 600]}", image=image, start_timeout=0.5)
    with pytest.raises(ComposeError, match=r"start_timeout of 0\.5 s"), late:
        pass


def test_a_build_gets_the_files_arguments_and_the_callers_limits(compose, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        "FROM base\nARG N\nRUN head -c $N /dev/zero > /made\nHEALTHCHECK CMD test -e /made\n"
    )
    text = """
        maker:
          image: made-here
          build: {args: [N=SIZE], additional_contexts: {base: "docker-image://$IMAGE"}}
        user: {image: made-here, depends_on: {maker: {condition: service_healthy}}}
    """
    with compose(text.replace("SIZE", "5")) as stack:
        assert said(stack["user"], "wc -c < /made") == "5"
    with pytest.raises(BuildError), compose(text.replace("SIZE", "9000000"), limits=Limits(disk="4MiB")):
        pass


def test_a_volume_inside_a_bind_and_one_with_another_users_files(compose, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "code").mkdir()
    (tmp_path / "token").write_text("canary")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    text = """
        a:
          image: $IMAGE
          command: sh
          tty: true
          stop_signal: SIGHUP
          volumes: [./code:/srv/app, /srv/app/src]
          secrets: [token]
          links: [b:other]
        b: {image: $IMAGE, command: httpd -f -h /srv/app, healthcheck: {test: wget -qO- localhost/a}}
    """
    with compose(text, overrides=[{"secrets": {"token": {"file": "token"}}}]) as stack:
        a = stack["a"]
        assert said(a, "cat /run/secrets/token /srv/app/src/inner/c; wget -qO- other/a") == "canarytexttext"
        said(a, f"cd /srv/app/src; mkdir -m 700 own; touch own/file; chown -R {built.DB} own")
        with pytest.raises(subprocess.TimeoutExpired):
            stack.wait("a", timeout=0.2)
    assert [path.name for path in (tmp_path / "code").rglob("*")] == ["src"]
    assert not list(scratch.glob("isolate-volumes-*"))


def test_a_connection_waits_for_a_server_that_is_still_starting(compose):
    text = """
        server: {image: $IMAGE, command: "sh -c 'sleep 0.5; exec httpd -f -h /srv/app'"}
        client: {image: $IMAGE, command: wget -qO- server/a, depends_on: [server]}
    """
    with compose(text) as stack:
        assert (stack.wait("client"), stack.logs("client")) == (0, "text")


def test_restarts_and_stops(compose, tmp_path):
    text = """
        flaky:
          image: $IMAGE
          command: sh -c 'echo try; echo >> /tries; test $$(wc -l < /tries) = 3'
          restart: on-failure
        polite:
          image: $IMAGE
          command: sh -c 'trap "echo bye; exit 7" USR1; touch /up; while sleep 0.05; do true; done'
          healthcheck: {test: test -e /up}
          stop_signal: SIGUSR1
          restart: always
        deaf:
          image: $IMAGE
          command: sh -c 'trap "" TERM; sleep 600'
          stop_grace_period: 100ms
    """

    async def main():
        async with compose(text, AsyncCompose, limits=Limits(memory="256MiB")) as stack:
            assert await stack.wait("flaky") == 0
            assert stack.logs("flaky") == "try\n" * 3
            await stack.stop("polite")
            assert (await stack.wait("polite"), stack.logs("polite")) == (7, "bye\n")
            assert not (await stack["deaf"].shell("nc polite 1")).ok
        with pytest.raises(SandboxClosedError):
            await stack["deaf"].shell("true")

    asyncio.run(main())


def test_a_cancelled_start_leaves_nothing(compose):
    stack = compose(
        "\na: {image: $IMAGE, command: sh -c 'echo up; sleep 600', healthcheck: {test: 'false'}}",
        AsyncCompose,
    )

    def has_started():
        try:
            return stack.logs("a")
        except ComposeError:
            return False

    async def main():
        starting = asyncio.create_task(stack.__aenter__())
        assert await asyncio.to_thread(eventually, lambda: starting.done() or has_started())
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting

    asyncio.run(main())
    assert not stack["a"].alive


def test_services_may_be_at_different_depths(compose, backend):
    text = f"\nweb:{WEB}    runtime: runsc\nclient: {{image: $IMAGE}}"
    with skip_if_unavailable("gvisor"), compose(text, services={"client": {"backend": "process"}}) as stack:
        assert stack["client"].backend == "process"
        assert stack["web"].backend in ("gvisor", "firecracker")
        assert fetched(stack["client"], "web") == "web\n"
