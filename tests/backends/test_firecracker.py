"""The real VMM. These run where ISOLATE_TEST_BACKENDS names firecracker, as it does in the lab."""

import os
import signal
import socket
import time

import attrs
import pytest

from isolate import Limits, Mount, Policy, Sandbox, SandboxClosedError, Secret
from isolate.backends.firecracker import cache
from isolate.shared.trees import HIDDEN_NOTICE
from tests import host
from tests.conformance import targets
from tests.support import servers
from tests.waiting import seconds

pytestmark = pytest.mark.skipif(
    "firecracker" not in targets.chosen(), reason="takes a KVM that works; `nox -s lab` has one"
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    top = tmp_path_factory.mktemp("mounts")
    return {mode: host.plant(top / mode, {"file": mode, ".env": "hidden"}) for mode in ("ro", "copy", "rw")}


@pytest.fixture(scope="module")
def api():
    with servers.serving("api.test") as server:
        yield server


@pytest.fixture(scope="module")
def vm(shared, api):
    """One machine for all of these tests, in order, since a boot takes long under emulation."""
    mounts = [Mount(source, f"/{mode}", mode, exclude=[".env"]) for mode, source in shared.items()]
    policy = Policy(
        mounts=mounts,
        workdir="/rw",
        limits=Limits(memory="96MiB", disk="4MiB"),
        network=servers.reaching(api),
        secrets=[Secret("KEY", "value", hosts=[api.entry])],
    )
    with (
        targets.prepare("firecracker") as backend,
        Sandbox(backend, policy=policy, tools={"double": lambda x: 2 * x}) as sandbox,
    ):
        yield sandbox


def test_running_code(vm):
    assert vm.run("x = 6; print('hi'); x * y", variables={"y": 7}).value == 42
    assert vm.run("double(x)").value == 12
    assert vm.run("print(input(), 'x' in dir())", fresh=True, input="a").stdout == "a False\n"
    assert vm.exec(["id", "-un"]).stdout == "sandbox\n"
    assert vm.shell("echo a b | awk '{print $2}'; ls /sys/class/net; exit 3").exit_code == 3
    assert vm.run("import time; time.sleep(300)", timeout=seconds(0.1)).reason == "timeout"
    assert vm.run("x").value == 6
    vm.reset()
    assert vm.run("x").error.name == "NameError"
    with vm.spawn(["cat"], pty=True) as terminal:
        terminal.resize(10, 20)
        terminal.stdin.write("typed\n")
        assert terminal.stdout.readline(timeout=seconds(20)) == b"typed\r\n"
        terminal.terminate()
        assert terminal.wait(seconds(20)) == 128 + signal.SIGTERM


def test_files(vm, tmp_path):
    data = os.urandom(300_000)
    vm.files.mkdir("/tmp/d")
    vm.files.write_bytes("/tmp/d/a", data)
    vm.files.upload(host.plant(tmp_path, {"up": "text"}) / "up", "/tmp/d/b")
    assert [(entry.name, entry.size) for entry in vm.files.list("/tmp/d")] == [("a", len(data)), ("b", 4)]
    assert (vm.files.read_text("/tmp/d/b"), vm.files.stat("/tmp/d").is_dir) == ("text", True)
    vm.files.download("/tmp/d", tmp_path / "down")
    assert (tmp_path / "down/a").read_bytes() == data
    vm.files.remove("/tmp/d", recursive=True)
    assert not vm.files.exists("/tmp/d")


def test_mounts(vm, shared):
    for source in shared.values():
        host.plant(source, {"later": "+"})
    shown = vm.shell("cat /{ro,copy,rw}/{file,later,.env}").stdout
    assert shown == f"ro+{HIDDEN_NOTICE}copyrw+{HIDDEN_NOTICE}"
    edits = [f"echo new > /{mode}/file" for mode in shared] + ["rm later", "ln -s /etc link", "rm .env"]
    assert host.succeeding(vm, edits) == edits[1:-1]
    vm.sync()
    assert [source.joinpath("file").read_text() for source in shared.values()] == ["ro", "copy", "new\n"]
    assert (os.readlink(shared["rw"] / "link"), (shared["rw"] / "later").exists()) == ("/etc", False)
    assert attrs.astuple(vm.changes()) == (["/rw/link"], ["/copy/file", "/rw/file"], [])


def test_limits(vm):
    assert vm.run("held = b'x' * (200 << 20)").reason == "memory"
    assert "No space" in vm.shell("head -c 8M /dev/zero > /tmp/large; rm /tmp/large").stderr
    assert vm.run("import socket; [name for _, name in socket.if_nameindex()]").value == ["lo"]


def test_the_outside(vm, api, index, tmp_path, monkeypatch):
    fetch = f'curl -sS -H "X-Key: $KEY" {api.url}'
    assert (vm.shell(fetch).stdout, api.seen[0].headers["X-Key"]) == ("api.test", "value")
    vm.restrict(network=None)
    assert [denial.reason for denial in vm.shell(fetch).denials] == ["restricted"]
    vm.run("import socket; listener = socket.create_server(('127.0.0.1', 8000))").check()
    with vm.forward(8000) as door, socket.create_connection((door.host, door.port), seconds(20)) as client:
        vm.run("listener.accept()[0].sendall(b'!')").check()
        assert client.recv(1) == b"!"
    index.add("tool", "2.0")
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path))
    assert (vm.install("tool"), vm.run("import tool; tool.VERSION").value) == ({"tool": "2.0"}, "2.0")


def test_copies(vm, shared, tmp_path):
    vm.run("import os; kept = 42; open('/tmp/kept', 'w').write('kept')").check()
    with vm.fork(memory=True) as copy:
        assert copy.run("kept += 1; open('/rw/copys', 'w').close(); kept").value == 43
        assert copy.run("os.urandom(16)").value != vm.run("os.urandom(16)").value
    assert vm.run("kept, os.path.exists('/rw/copys')").value == (42, True)
    vm.snapshot(tmp_path / "saved")
    with Sandbox("process", policy=vm.policy, restore=tmp_path / "saved") as restored:
        assert restored.shell("cat /tmp/kept /copy/file").stdout == "keptnew\n"


def test_verify(vm):
    report = vm.verify()
    assert report.ok, report


def test_the_vmm_is_confined(vm):
    description = vm.describe()
    vmm = description.runtime["pid"]
    assert (description.kernel, "vm" in description.layers) == ("dedicated", True)
    for task in os.listdir(f"/proc/{vmm}/task"):
        status = host.status(f"{vmm}/task/{task}")
        if not status["Name"][0].startswith("kvm"):  # later kernels list a worker of their own here
            assert (status["Seccomp"], int(status["CapPrm"][0], 16)) == (["2"], 0)
            assert "0" not in status["Uid"] + status["Gid"]
    for kind in ("mnt", "pid", "net", "ipc", "uts"):
        assert os.readlink(f"/proc/{vmm}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    is_jailed = os.geteuid() == 0
    root = {"dev", "firecracker", "vm", *(["firecracker.pid", "run"] if is_jailed else ["proc"])}
    assert set(os.listdir(f"/proc/{vmm}/root")) == root
    assert ("user" in description.namespaces) != is_jailed
    assert not os.listdir(cache.directory() / "starting")


def test_a_vmm_that_is_killed_in_mid_call(vm):
    description = vm.describe()
    vmm, began = description.runtime["pid"], time.monotonic()
    result = vm.shell("echo started; sleep 300", on_stdout=lambda text: os.kill(vmm, signal.SIGKILL))
    assert (result.reason, result.state_lost, vm.alive) == ("signal", True, False)
    assert time.monotonic() - began < seconds(10)
    with pytest.raises(SandboxClosedError, match=r"(?s)Firecracker.*isolate: listening"):
        vm.run("1")
    assert not any(map(host.is_running, description.host_pids))
    assert not host.cgroups_named(vm.id)
