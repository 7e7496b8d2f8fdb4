import os
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import BackendUnavailableError, Mount, Network, Sandbox, UnsupportedError
from isolate.backends import Gvisor
from isolate.backends.gvisor.runsc import Runsc
from isolate.session import templates
from isolate.shared.trees import HIDDEN_NOTICE
from tests import host
from tests.backends import require
from tests.conformance.test_plain_tcp import PRELUDE, greet
from tests.support.servers import reaching
from tests.waiting import seconds

_FLAGS_OF_2022 = ("network", "ignore-cgroups", "host-uds", "host-fifo", "net-raw", "rootless")
_MEMBARRIER = {"x86_64": 324, "aarch64": 283}.get(os.uname().machine)


def stub_runsc(directory, flags):
    """A program that lists `flags` as runsc does."""
    listing = "".join(f"  -{flag} value\n    \twhat --{flag}-like flags do\n" for flag in flags)
    path = host.plant(directory, {"runsc": f"#!/bin/sh\nprintf %s '{listing}' >&2\n"}) / "runsc"
    path.chmod(0o755)
    return str(path)


def filter_count(pid):
    return int(host.status(pid)["Seccomp_filters"][0])


@pytest.fixture(scope="module", params=["installed", "2022"])
def release(request):
    if request.param == "installed":
        return require(Gvisor())
    if not os.environ.get("ISOLATE_TEST_OLD_RUNSC"):
        pytest.skip("ISOLATE_TEST_OLD_RUNSC names no runsc of 2022")
    return require(Gvisor(runsc=os.environ["ISOLATE_TEST_OLD_RUNSC"]))


@pytest.mark.parametrize("allow_root", [False, True])
def test_each_release_runs_code_commands_terminals_and_mounts(release, tmp_path, allow_root):
    host.plant(tmp_path, {"file": "text", ".env": "secret"})
    mounts = [Mount(tmp_path, "/data", "rw", exclude=[".env"]), Mount(tmp_path / "file", "/workspace/ro")]
    with Sandbox(release, mounts=mounts, allow_root=allow_root) as sb:
        sb.run("x = 6")
        assert sb.run("x * 7").value == 42
        shown = sb.shell("id -un; cat /data/.env ro; cp ro /data/new").check().stdout
        assert shown == f"sandbox\n{HIDDEN_NOTICE}text"
        assert host.succeeding(sb, ["echo > ro", "touch /dev/new", "touch /etc/new"]) == []
        assert sb.shell("sleep 300 & wait", timeout=0.3).reason == "timeout"
        sb.files.upload(tmp_path / "new", "a/b")
        assert sb.changes().added == ["/workspace/a/b"]
        with sb.spawn(["sh", "-c", "test -t 0 && read line && echo got $line"], pty=True) as process:
            process.stdin.write("it\n")
            assert b"got it" in process.stdout.read()
        if allow_root:
            assert sb.shell("touch /etc/new && id -u", user="root").stdout == "0\n"
    assert (tmp_path / "new").read_text() == "text"


def test_each_release_has_plain_tcp_and_keeps_its_routes_out_of_reach(release, serve):
    server = serve("server.test", talk=greet)
    network = Network([server.entry, "192.0.2.7:1"], reaching(server).hosts)
    with Sandbox(release, network=network, allow_root=True) as sb:
        assert sb.run(f"{PRELUDE}hear('server.test', {server.port})").value == b"hello"
        helper = sb.shell("pgrep isolate-routes").check().stdout.strip()
        attempts = [f"kill -9 {helper}", f": < /proc/{helper}/mem", f"ls /proc/{helper}/root/"]
        assert host.succeeding(sb, [*attempts, f"test -d /proc/{helper}"], user="root") == [
            f"test -d /proc/{helper}"
        ]


def test_a_socket_that_gvisor_cannot_copy_is_explained():
    with Sandbox(require("gvisor"), network=Network(["192.0.2.7:1"])) as sb:
        if not Gvisor().can_checkpoint():
            pytest.skip("this runsc has no checkpoints")
        sb.run(
            f"{PRELUDE}own = socket.create_server(('198.18.0.1', 0)); kept = connect(*own.getsockname())"
        ).check()
        with pytest.raises(BackendUnavailableError, match="Connect by name"):
            sb.fork(memory=True)
        assert sb.run("1").ok


def test_proc_does_not_keep_dead_processes(release):
    """They would count against limits.memory. `nox -s soak` measures the effect."""
    with Sandbox(release) as sb:
        mounts = [line.split() for line in sb.files.read_text("/proc/self/mounts").splitlines()]
    assert "dentry_cache_limit=0" in [options for _, path, _, options, *_ in mounts if path == "/proc"][-1]


def test_a_copy_keeps_its_variables_if_the_interrupted_cell_is_slow_to_end():
    """As it is in a microVM whose memory has yet to be read in. A timeout's grace would have run out."""
    code = """import signal, time; kept = 42
try:
    print(flush=True); time.sleep(300)
finally:
    signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(3)"""
    began = threading.Event()
    with ThreadPoolExecutor() as threads, Sandbox(require(Gvisor())) as sb:
        threads.submit(sb.run, code, on_stdout=lambda text: began.set())
        assert began.wait(seconds(20))
        with sb.fork(memory=True) as copy:
            assert copy.run("kept").value == 42


def test_sockets_and_fifos_in_a_mount_do_not_lead_to_the_host(release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")
    os.mkfifo(directory / "fifo")
    probes = [
        f"python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{directory}/s\")'",
        f"echo x 1<> {directory}/fifo",
    ]
    with (
        socket.create_server(str(directory / "s"), family=socket.AF_UNIX) as listener,
        open(directory / "fifo", "r+b", buffering=0) as fifo,
        Sandbox(release, mounts=[Mount(directory, mode="rw")]) as sb,
    ):
        host.succeeding(sb, probes)
        assert select.select([listener, fifo], [], [], 0)[0] == []
        os.system("; ".join(probes))
        assert select.select([listener, fifo], [], [], 0)[0] == [listener, fifo]


def test_gvisors_kernel_is_itself_filtered():
    require("gvisor")
    earlier = host.descendants()
    with Sandbox("gvisor") as sb:
        inherited = filter_count(sb.describe().host_pids[0])
        names = {
            pid: host.read_process(pid, "cmdline").split("\0")[0] for pid in host.descendants() - earlier
        }
        found = [pid for pid, name in names.items() if name in ("runsc-sandbox", "runsc-gofer")]
        assert len(found) >= 2
        assert all(host.status(pid)["NoNewPrivs"] == ["1"] and filter_count(pid) > inherited for pid in found)


def test_what_spares_runsc_its_waits_does_not_reach_the_guest(release):
    with Sandbox(release) as sb:
        sentry = sb.describe().runtime["pid"]
        assert int(host.status(sentry)["FDSize"][0]) >= 1024
        assert "1023" not in sb.run("import os; os.listdir('/proc/self/fd')").value
        # A private barrier is refused, until the guest's own kernel has heard the registration.
        barriers = (
            f"import ctypes; [ctypes.CDLL(None).syscall({_MEMBARRIER}, order, 0) for order in (8, 16, 8)]"
        )
        assert sb.run(barriers).value == [-1, 0, 0]


@pytest.mark.parametrize(
    ("flags", "barrier"), [([], -1), (["--platform=ptrace"], -1), (["--platform=kvm"], 0)]
)
def test_only_a_platform_that_uses_the_private_barrier_registers_for_it(flags, barrier):
    script = f"""
import ctypes, os
from isolate.backends.support.launcher import runsc_waits
from isolate.shared import libc
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
runsc_waits.avoid(["runsc", *{flags}, "run"])
print([ctypes.CDLL(None).syscall({_MEMBARRIER}, order, 0) for order in (16, 8)])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"[0, {barrier}]\n"


def test_the_flags_for_a_current_release(tmp_path):
    flags = (*_FLAGS_OF_2022, "directfs", "overlay2", "gofer-network-namespace", "allow-flag-override")
    assert set(Runsc.find(stub_runsc(tmp_path, flags)).flags("kvm")) == {
        "--network=none",
        "--host-uds=none",
        "--host-fifo=none",
        "--overlay2=none",
        "--net-raw=false",
        "--ignore-cgroups=true",
        "--gofer-network-namespace=new",
        "--platform=kvm",
    }


def test_a_release_gets_no_flag_that_it_lacks(tmp_path):
    flags = Runsc.find(stub_runsc(tmp_path, _FLAGS_OF_2022)).flags(None)
    assert {flag[2:].partition("=")[0] for flag in flags} == set(_FLAGS_OF_2022)


def test_a_missing_or_unfit_runsc_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    cases = {
        "gvisor": "not on PATH",
        Gvisor(runsc=tmp_path / "absent"): "absent is not an executable",
        Gvisor(runsc=stub_runsc(tmp_path / "old", ["network"])): "December 2022 or later",
    }
    for backend, cause in cases.items():
        with pytest.raises(BackendUnavailableError, match=cause) as caught:
            Sandbox(backend).run("1")
        assert "apt-get install runsc" in caught.value.remedy


def test_what_runsc_says_when_it_fails_reaches_the_caller():
    require("gvisor")
    with pytest.raises(BackendUnavailableError, match="no-such-platform"):
        Sandbox(Gvisor(platform="no-such-platform")).run("1")


def test_preloaded_sandboxes_start_from_one_template_until_it_is_damaged():
    require("gvisor")

    def started():
        with Sandbox("gvisor", preload=["wave"]) as sb:
            return sb.run("import sys; id(sys.modules['wave']), hash('salted')").check().value

    first = started()
    assert started() == first
    with Sandbox("gvisor") as other:
        assert other.run("hash('salted')").value != first[1]
    next(iter(templates._templates[-1].checkpoint.saved_files._path.iterdir())).unlink()
    assert started() != first


def test_each_release_preloads_and_either_forks_or_says_why_not(release):
    with Sandbox(release, preload=["wave"]) as sb:
        assert sb.run("import sys; 'wave' in sys.modules").value is True
        if release.can_checkpoint():
            with sb.fork(memory=True) as copy:
                assert copy.run("'sys' in dir()").value is True
        else:
            with pytest.raises(UnsupportedError, match="May 2024"):
                sb.fork(memory=True)
