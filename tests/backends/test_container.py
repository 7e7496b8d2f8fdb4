"""What only the container backend has: engines, their settings and their failures."""

import contextlib
import http.client
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import tarfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from isolate import (
    BackendUnavailableError,
    Limits,
    Mount,
    Policy,
    PolicyError,
    Sandbox,
    SandboxClosedError,
    UnsupportedError,
    WeakerIsolationWarning,
)
from isolate.backends import Container
from isolate.backends.container import agent_image, inside, local, spec, watch
from isolate.backends.container import engines as connections
from isolate.backends.container.stream import AttachStream, as_socket
from isolate.shared import landlock
from tests import host
from tests.conformance.test_plain_tcp import PRELUDE, TAMPER, greet
from tests.support import archives, engines, images
from tests.support.servers import reaching
from tests.waiting import eventually, seconds

ordinary_user = pytest.mark.skipif(os.geteuid() == 0, reason="the engine is an ordinary user's")


@pytest.fixture(scope="module", params=engines.KINDS)
def engine(request):
    with engines.running(request.param) as running:
        yield running
        assert containers(running) == []


@pytest.fixture(scope="module")
def _cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_world(_cache, monkeypatch, tmp_path):
    engines.hide_the_machines_own(monkeypatch, tmp_path)
    monkeypatch.setenv("ISOLATE_CACHE", _cache)


def containers(engine):
    with engine.client() as api:
        return api.containers(all=True)


def inspect(engine, id):
    with engine.client() as api:
        return api.inspect_container(f"isolate-{id}")


def start(backend, **arguments):
    with Sandbox(backend, **arguments):
        pass


@ordinary_user
def test_it_is_hardened_with_no_options_and_the_engine_adds_nothing(engine, tmp_path, monkeypatch):
    proxy, injected, own = host.token(), host.token(), host.token()
    host.plant(tmp_path, {".docker/config.json": json.dumps({"proxies": {"default": {"httpProxy": proxy}}})})
    request = spec.request

    def as_an_engines_settings_would(*arguments):
        body = request(*arguments)
        body["Env"].append(f"https_proxy={injected}")
        body["HostConfig"]["Binds"].append(f"{tmp_path}:/run/secrets:ro")
        return body

    monkeypatch.setattr(spec, "request", as_an_engines_settings_would)
    with Sandbox(Container(engine=engine.url), env={"OWN": own}) as sb:
        facts = inspect(engine, sb.id)
        assert [word in json.dumps(facts) for word in (proxy, own, injected)] == [False, False, True]
        assert (
            injected not in sb.run("import os; print(open('/proc/self/environ').read(), os.environ)").stdout
        )
        assert not sb.files.exists("/run/secrets")
        settings = facts["HostConfig"]
        assert (settings["NetworkMode"], settings["LogConfig"]["Type"]) == ("none", "none")
        assert settings["ReadonlyRootfs"]
        assert not any(mount["RW"] for mount in facts["Mounts"])
        status = host.status(facts["State"]["Pid"])
        assert [int(status[name][0], 16) for name in ("CapPrm", "CapBnd")] == [0, 0]
        assert (status["NoNewPrivs"], status["Seccomp_filters"]) == (["1"], ["2"])
        assert bool(sb.describe().landlock) == bool(landlock.abi())
        assert "rootful_engine" not in sb.describe().not_covered
    assert containers(engine) == []


@ordinary_user
def test_files_never_go_through_the_engines_own_copy(engine, tmp_path, monkeypatch):
    asked, put = [], http.client.HTTPConnection.putrequest

    def noting(self, method, url, *arguments, **options):
        asked.append(url)
        return put(self, method, url, *arguments, **options)

    monkeypatch.setattr(http.client.HTTPConnection, "putrequest", noting)
    source = host.plant(tmp_path / "in", {"file": "text"})
    with Sandbox(Container(engine=engine.url), mounts=[Mount(source, "/workspace", "copy")]) as sb:
        assert any("/containers/create" in url for url in asked)
        sb.files.upload(source)
        sb.files.download(".", tmp_path / "out")
    assert host.contents(tmp_path / "out") == {"file": "text", "in/file": "text"}
    assert [url for url in asked if "/archive" in url or "/exec" in url] == []


@ordinary_user
def test_an_engine_that_ignores_the_profile_is_refused(engine, monkeypatch):
    monkeypatch.setattr(spec, "seccomp_profile", lambda plan: {"defaultAction": "SCMP_ACT_ALLOW"})
    with pytest.raises(BackendUnavailableError, match="did not apply the seccomp profile"):
        start(Container(engine=engine.url))


@ordinary_user
def test_a_rootful_engine_takes_an_opt_in(engine, monkeypatch):
    """The engine only seems rootful. A real one would make cgroups that are not the test's."""
    connect = connections.connect
    monkeypatch.setattr(connections, "connect", lambda *args: attrs.evolve(connect(*args), rootless=False))
    with pytest.raises(BackendUnavailableError, match=r"(?s)is rootful.*allow_rootful=True"):
        start(Container(engine=engine.url))
    accepted = Container(engine=engine.url, allow_rootful=True)
    with Sandbox(accepted) as sb:
        assert inspect(engine, sb.id)["Config"]["User"] == f"{os.geteuid()}:{os.getegid()}"
        assert sb.shell("touch file && id -un").stdout == "sandbox\n"
        assert "rootful_engine" in sb.describe().not_covered
    with pytest.raises(UnsupportedError, match=r"^allow_root"):
        start(accepted, allow_root=True)


@ordinary_user
def test_sources_whose_names_look_like_options(engine, tmp_path):
    names = ["a,ro=false", "b:c", 'd"e f']
    mounts = [Mount(host.plant(tmp_path / name, {"file": name}), f"/{name}") for name in names]
    with Sandbox(Container(engine=engine.url), mounts=mounts) as sb:
        assert [sb.files.read_text(f"/{name}/file") for name in names] == names
    with pytest.raises(UnsupportedError, match="mode='copy'"):
        start(Container(engine=engine.url), mounts=[Mount(host.plant(tmp_path / "g,h:i", {}), "/data")])


@ordinary_user
def test_the_engines_own_socket_is_never_mounted(engine):
    with pytest.raises(PolicyError, match="the engine's socket"):
        start(Container(engine=engine.url), mounts=[Mount(engine.socket.parent, "/data")])


@ordinary_user
def test_a_source_swapped_while_the_engine_starts_is_refused(engine, tmp_path, monkeypatch):
    source, private = host.plant(tmp_path / "source", {}), host.plant(tmp_path / "private", {"canary": ""})
    contents = local.contents

    def and_then_swap(*arguments):
        result = contents(*arguments)
        source.rename(tmp_path / "moved")
        source.symlink_to(private)
        return result

    monkeypatch.setattr(local, "contents", and_then_swap)
    with pytest.raises(BackendUnavailableError, match="does not show the source of /data"):
        start(Container(engine=engine.url), mounts=[Mount(source, "/data")])


@pytest.mark.skipif(os.geteuid() != 0, reason="the engine has to be another user's")
def test_another_users_engine_names_what_it_cannot_read(engine, tmp_path):
    python = host.own_python(tmp_path / "venv")
    tmp_path.chmod(0o700)
    script = """
        try:
            Sandbox(backend).run("1")
        except BackendUnavailableError as error:
            print(error)
    """
    said = host.output_of(Container(engine=engine.url), script, python=python)
    assert f"as the user {engine.home.user.pw_uid}, who cannot read /" in said


def kill_owner_of_stopped_agent(backend, **options):
    """A stopped agent cannot see its stream end, so only something outside can remove the container."""
    with host.caller(
        backend, "sb = Sandbox(backend); sb.run('1'); print(sb.id); input()", **options
    ) as owner:
        id = owner.stdout.readline().strip()
        processes = host.descendants(owner.pid, id)
        (agent,) = (pid for pid in processes if host.read_process(pid, "comm") == "isolate-agent\n")
        os.kill(agent, signal.SIGSTOP)
        owner.kill()
    # Rootless Podman's pause process outlives every command.
    processes = {pid for pid in processes if "catatonit" not in host.read_process(pid, "cmdline")}
    assert eventually(lambda: not any(map(host.is_running, processes)))


@ordinary_user
def test_killing_the_owner_leaves_no_container(engine):
    kill_owner_of_stopped_agent(Container(engine=engine.url))
    assert eventually(lambda: containers(engine) == [])


@ordinary_user
def test_a_private_podman_service_and_its_container_go_with_the_owner():
    with engines.home() as home:
        prelude = home.path / "sitecustomize.py"
        prelude.write_text("from isolate.host.engine import discovery; discovery.SYSTEM_SOCKETS = ()")
        env = {**home.env, "PYTHONPATH": f"{home.path}:{host.CHECKOUT}", "PYTHONDONTWRITEBYTECODE": "1"}
        kill_owner_of_stopped_agent("container", env=env)
        listed = [shutil.which("podman"), "ps", "--all", "--quiet"]
        assert subprocess.check_output(listed, env=home.env) == b""


@ordinary_user
@pytest.mark.parametrize("kind", engines.KINDS)
@engines.sdk_may_fail_to_connect
def test_an_engine_that_dies_in_a_call_and_stays_stopped(kind, monkeypatch):
    with engines.running(kind) as engine, ThreadPoolExecutor() as pool:
        for name, value in engine.home.env.items():
            monkeypatch.setenv(name, value)
        backend, started = Container(engine=engine.url), threading.Event()
        with Sandbox(backend) as sb:
            call = pool.submit(sb.shell, "echo started; sleep 300", on_stdout=lambda text: started.set())
            assert started.wait(seconds(30))
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(str(engine.socket))
                pid = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            assert pid in host.descendants()
            workload = host.descendants(inspect(engine, sb.id)["State"]["Pid"])
            os.kill(pid, signal.SIGKILL)
            assert call.result(seconds(30)).reason == "signal"
            with pytest.raises(SandboxClosedError, match=f"engine at {engine.url} failed"):
                sb.run("1")
        assert workload
        assert not any(map(host.is_running, workload))
        with pytest.raises(BackendUnavailableError, match=r"(?s)failed to.*Remedy: Start it"):
            start(backend)
        engine.stop()
        assert eventually(lambda: not host.descendants(id=sb.id) - host.descendants())


def test_a_remote_engine_needs_nothing_of_linux(engine):
    """In a new program, which imports isolate as on macOS, and takes the engine for another machine's."""
    script = f"""
        import docker, sysconfig
        sysconfig.get_config_vars()
        for name in [name for name in sys.modules if name.startswith("isolate")]:
            del sys.modules[name]
        sys.platform = "darwin"
        from isolate import *
        from isolate.backends.container import Container, engines
        backend = Container(engine=backend.engine)
        engines.shares_kernel = lambda engine: False
        settings = dict(image={str(images.archive("python"))!r}, workdir="/usr/lib/python3.11/json")
        with Sandbox(backend, limits=Limits(memory=None), **settings) as sb:
            assert "hostile_image" in sb.describe().not_covered
            sb.shell("echo '# more' >> tool.py && rm scanner.py").check()
            print(sb.run("import ctypes, sys; sys.executable, ctypes.CDLL(None).unshare(0x10000000)").value)
            print(sb.shell("id -un; touch /usr/x /x || echo $LANG").stdout.split(), len(sb.changes().changed))
        try:
            with Sandbox(backend, **settings) as sb:
                print(sb.describe().limits["memory"]["mechanism"])
        except UnsupportedError as error:
            print(error)
        linux_only = "pyseccomp", "isolate.linux.mounts", "isolate.shared.libc", "isolate.shared.processes"
        print([name for name in sys.modules if name.startswith(linux_only)])
    """
    lines = host.output_of(Container(engine=engine.url), script).splitlines()
    assert lines[:2] == ["('/usr/bin/python3', -1)", "['sandbox', 'C.UTF-8'] 1"]
    with engine.client() as api:
        has_cgroups = api.info()["CgroupDriver"] == "systemd"
    assert lines[2].startswith("engine's cgroup" if has_cgroups else "limits.memory: the engine dropped")
    assert lines[3] == "[]"


@ordinary_user
def test_an_image_of_a_remote_engine_has_its_env_and_a_private_layer(engine, tmp_path):
    with open(images.archive("python", "docker"), "rb") as file, engine.client() as api:
        (loaded,) = {
            word[:71] for word in str(list(api.load_image(file))).split() if word.startswith("sha256:")
        }
        made = api.create_container(loaded, "true", environment=["MODE=test"], volumes=["/usr/share"])
        api.commit(made, "localhost/app", "1")
        api.remove_container(made, v=True)
    mounts = [Mount(host.plant(tmp_path / "data", {"file": "text"}), "/data", "copy")]
    settings = {
        "image": "localhost/app:1",
        "allow_root": True,
        "limits": Limits(disk="16MiB"),
        "mounts": mounts,
    }
    with Sandbox(Container(engine=engine.url, remote=True), **settings) as sb:
        assert sb.shell("echo $MODE; id -un; cat /data/file").stdout == "test\nsandbox\ntext"
        edits = ["mkdir /new", "rm /usr/bin/sort", "touch /usr/share/new /bin/new", "echo >> /etc/passwd"]
        too_large = "dd if=/dev/zero of=/usr/bin/large bs=1M count=64"
        assert host.succeeding(sb, edits) == []
        assert host.succeeding(sb, [*edits, too_large], user="root") == edits
    with engine.client() as api:
        assert not api.volumes()["Volumes"]


@ordinary_user
def test_a_container_out_of_the_watchdogs_reach_has_its_lifetime_from_the_caller(engine, monkeypatch):
    monkeypatch.setattr(watch, "from_host", lambda *arguments: False)
    with Sandbox(Container(engine=engine.url), limits=Limits(memory=None, lifetime=seconds(2))) as sb:
        assert sb.describe().not_covered["absent_caller"].endswith("holds lifetime, timeout.")
        assert (sb.shell("sleep 300").reason, sb.alive) == ("timeout", False)


@ordinary_user
def test_a_remote_engine_has_plain_tcp_and_netfilter_is_shut_again(engine, serve):
    server, backend = serve("server.test", talk=greet), Container(engine=engine.url, remote=True)
    with Sandbox(backend, image=images.archive("python"), network=reaching(server)) as sb:
        assert sb.run(f"{PRELUDE}{TAMPER}hear('server.test', {server.port})").check().value == b"hello"


@ordinary_user
def test_what_a_remote_engine_cannot_do_is_named(engine, tmp_path):
    backend, python = Container(engine=engine.url, remote=True), images.archive("python")
    with open(python, "rb") as file:
        (tmp_path / "cut.tar").write_bytes(file.read(100_000))
    foreign = archives.docker_files([archives.tar(archives.file("a", b""))], architecture="riscv64")
    engine.load(archives.write(tmp_path / "foreign.tar", foreign), "localhost/foreign:1")
    for error, match, arguments in [
        (UnsupportedError, "^image.*Give an image", {}),
        (UnsupportedError, "^mounts.*mode='copy'", {"image": python, "mounts": [Mount(python, "/data")]}),
        (PolicyError, "no such image", {"image": "0123456789ab"}),
        (PolicyError, "truncated", {"image": tmp_path / "cut.tar"}),
        (UnsupportedError, "built for riscv64", {"image": "localhost/foreign:1"}),
    ]:
        with pytest.raises(error, match=match):
            start(backend, **arguments)
    with pytest.raises(PolicyError, match=r"agent_image.*no python3"):
        start(attrs.evolve(backend, agent_image=str(images.archive("busybox"))), image=python)
    with pytest.raises(PolicyError, match="only for a remote engine"):
        start(Container(engine=engine.url, agent_image=str(python)))
    assert containers(engine) == []


@ordinary_user
def test_a_remote_engine_starts_no_program_of_the_image(engine, tmp_path, monkeypatch):
    """This image's python3 only says that it ran."""
    with tarfile.open(images.archive("busybox", "docker")) as archive:
        layers = json.load(archive.extractfile("manifest.json"))[0]["Layers"]
        layers = [archive.extractfile(name).read() for name in layers]
    (owned := archives.file("srv/owned"))[0].uid = 7
    canaries = archives.tar(
        *map(archives.directory, ("usr", "usr/bin", "srv", "work")),
        archives.file("usr/bin/python3", b"#!/bin/sh\necho canary >&2", mode=0o755),
        owned,
        archives.file("work/given", b"text"),
    )
    files = archives.docker_files([*layers, canaries], env=images.ENV["busybox"])
    engine.load(archives.write(tmp_path / "image.tar", files), "localhost/canary:1")
    backend = Container(engine=engine.url, remote=True)
    for each in backend, attrs.evolve(backend, agent_image=str(images.archive("python"))):
        with Sandbox(each, image="localhost/canary:1", workdir="/work", allow_root=True) as sb:
            assert sb.exec(["python3"]).stderr == "canary\n"
            assert sb.shell("stat -c %u /srv/owned; ls /.isolate/runtime /usr/lib/python3").stdout == "7\n"
            assert sb.shell("echo more >> given; cat given").stdout == "textmore\n"
            assert "hostile_image" not in sb.describe().not_covered

    # As for a caller on macOS, who names no image for the agent.
    monkeypatch.setattr(agent_image, "_can_lend_python", lambda engine: False)
    warned = pytest.warns(WeakerIsolationWarning, match="agent_image")
    with warned, pytest.raises(BackendUnavailableError, match="canary"):
        start(backend, image="localhost/canary:1")
    with pytest.raises(PolicyError, match=r"^image.*no python3"):
        start(backend, image=images.archive("busybox"))


def test_options_of_the_wrong_type():
    with pytest.raises(PolicyError, match="allow_rootful"):
        Container(allow_rootful="no")


@pytest.mark.parametrize("step", [1, 3, 9, 1000])
@pytest.mark.parametrize("pollable", [True, False], ids=["socket", "pipe"])
def test_the_attach_stream_in_any_pieces(step, pollable):
    pieces = [(1, b"one"), (2, b"\x1bsaid"), (1, b""), (1, b"\x02\0\0\0\0\0\0\x01two")]
    wire = b"".join(struct.pack(">BxxxI", source, len(data)) + data for source, data in pieces)
    ours, theirs = socket.socketpair()
    methods = {name: getattr(ours, name) for name in ("recv", "sendall", "settimeout", "close")}
    with contextlib.ExitStack() as cleanup, theirs:
        stream = AttachStream(as_socket(ours if pollable else types.SimpleNamespace(**methods), cleanup))
        assert stream.write(memoryview(b"in")) == 2
        assert theirs.recv(2) == b"in"
        theirs.sendall(wire)
        theirs.shutdown(socket.SHUT_WR)
        output = []
        while b"" not in output and select.select([stream.read_fd], [], [], seconds(10))[0]:
            with contextlib.suppress(BlockingIOError):
                output.append(stream.read(step))
    assert (b"".join(output), stream.last_words()) == (b"one\x02\0\0\0\0\0\0\x01two", "\\x1bsaid")


@pytest.mark.parametrize(("version", "mode"), [("1", None), ("2", "private")])
def test_what_an_engines_defaults_or_host_would_change_is_set_or_declared(version, mode):
    engine = types.SimpleNamespace(kind="docker", info={"CgroupVersion": version})
    facts = {"image": "", "python": "", "environment": {}, "user": (0, 0), "setup": {}}
    contents = spec.Contents(
        plan=types.SimpleNamespace(id="", policy=Policy(), gpus=None), orders={"all_ids": False}, **facts
    )
    assert spec.request(engine, contents, Limits(), "")["HostConfig"].get("CgroupnsMode") == mode


@pytest.mark.parametrize(
    ("files", "gaps"),
    [
        ({"memory.max": 1 << 30, "memory.swap.max": 0}, []),
        ({"memory.max": 1 << 30, "memory.swap.max": "max"}, ["swap"]),
        ({"memory.max": 1 << 30}, ["swap"]),
        ({"memory/memory.limit_in_bytes": 1 << 30, "memory/memory.memsw.limit_in_bytes": 1 << 30}, []),
        ({"memory/memory.limit_in_bytes": 1 << 30, "memory/memory.memsw.limit_in_bytes": 1 << 62}, ["swap"]),
        ({"memory/memory.limit_in_bytes": 1 << 30}, ["swap"]),
        ({"memory.max": "max"}, []),  # the watchdog counts swap
    ],
)
def test_whether_swap_is_limited_is_read_from_the_cgroup(monkeypatch, files, gaps):
    texts = {f"/sys/fs/cgroup/{name}": f"{value}\n".encode() for name, value in files.items()}
    monkeypatch.setattr(inside, "processes", types.SimpleNamespace(read=lambda path: texts.get(path, b"")))
    assert list(spec.swap_gap(Limits(memory="1GiB"), inside._report())) == gaps
    assert not spec.swap_gap(Limits(memory=None), inside._report())
