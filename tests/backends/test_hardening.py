"""Known mistakes, as in tests/conformance/test_hardening.py, where a test needs more of the host."""

import os
import signal
import subprocess
import sys

import attrs
import pytest

import isolate
from isolate import BackendUnavailableError, Limits, Mount, Sandbox
from isolate.backends import Process
from isolate.backends.base import WATCHDOG
from tests import host
from tests.backends import require
from tests.conformance import targets
from tests.host import plant, token
from tests.support import images
from tests.waiting import eventually


@pytest.fixture(scope="module", autouse=True)
def _available():
    require("process")


@pytest.mark.parametrize("name", ["process", "gvisor"])
def test_read_only_covers_submounts_and_no_mount_leaks_to_the_host(name, tmp_path):
    """The caller has a mount namespace of its own, whose mounts are shared as a host's are."""
    source = plant(tmp_path / "source", {"inner/covered": ""})
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    setup = f'mount --make-rshared / && mount -t tmpfs canary {source}/inner && exec {sys.executable} "$@"'
    python = (
        plant(tmp_path, {"python": f"#!/bin/sh\nexec {' '.join(unshare)} sh -c '{setup}' - \"$@\""})
        / "python"
    )
    python.chmod(0o755)
    script = f"""
        from tests.host import read_process, succeeding
        open("{source}/inner/file", "w").close()
        before = read_process("self", "mountinfo")
        assert "shared:" in before
        with Sandbox(backend, mounts=[Mount("{source}", "/ro"), Mount("{source}", "/rw", "rw")]) as sb:
            tries = ["test -e /ro/inner/file", "touch /rw/inner/new", "touch /ro/new", "touch /ro/inner/x"]
            assert succeeding(sb, tries) == tries[:2]
            assert read_process("self", "mountinfo") == before
        print(*sorted(os.listdir("{source}/inner")))
    """
    assert host.output_of(require(name), script, python=python) == "file new\n"


def test_an_rw_mount_never_opens_the_code_that_the_caller_runs(tmp_path):
    """Neither its environment, though an image stands in for that inside, nor a checkout of isolate."""
    project = plant(tmp_path / "project", {})
    python = host.own_python(project / ".venv")
    subprocess.run(["cp", "-r", os.path.dirname(isolate.__file__), project], check=True)
    script = f"""
        from tests.host import succeeding
        import isolate; assert isolate.__file__.startswith({str(project)!r})
        for image in None, {str(images.archive("busybox"))!r}:
            with Sandbox(backend, image=image, mounts=[Mount(".", "/p", "rw")], workdir="/p") as sb:
                edits = ["touch new", "touch .venv/bin/new", "touch isolate/guest/new", "mv isolate old"]
                assert succeeding(sb, edits) == edits[:1], image
    """
    env = {**os.environ, "ISOLATE_CACHE": str(tmp_path / "cache")}
    host.output_of("process", script, python=python, cwd=project, env=env)


def test_nothing_that_the_guest_leaves_in_the_callers_directory_is_run_or_obeyed(
    index, tmp_path, monkeypatch
):
    project, marker = plant(tmp_path / "project", {}), tmp_path / "ran"
    subprocess.run(["git", "init", "-q", project], check=True)
    trap = f"open({str(marker)!r}, 'w')"
    planted = {
        **{
            f"{name}.py": trap for name in ("sitecustomize", "json", "marshal", "ctypes", "subprocess", "pip")
        },
        ".git/config": f'[core]\nrepositoryformatversion = 0\nfsmonitor = "touch {marker}"',
        "isolate.toml": "allow_root = true",
        "pip.conf": "[global]\nno-index = true",
    }
    index.add("tool", "1.0")
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    script = f"""
        sys.path.remove("")
        from isolate.backends.selection.starts import try_starting
        with Sandbox(backend, mounts=[Mount(".", mode="rw")], workdir=os.getcwd()) as sb:
            for name, text in {planted!r}.items():
                sb.files.write_text(name, text)
            sb.sync(), sb.changes()
        with Sandbox(backend, mounts=[Mount(".", "/p", "copy")], preload=["json"]) as sb:
            assert sb.install("tool") and not sb.policy.allow_root
        assert next(try_starting([backend], 100)).works
    """
    host.output_of("process", script, cwd=project)
    assert not marker.exists()
    for control in ([sys.executable, "-m", "pip"], ["git", "status"]):
        subprocess.run(control, cwd=project, capture_output=True)
        marker.unlink()


def test_the_number_of_files_is_limited():
    code = "for count in range(20_000): open(str(count), 'w').close()"
    with Sandbox("process", limits=Limits(disk="1MiB")) as sb:
        assert "No space left" in sb.run(code).error.message
        assert 3000 < sb.run("count").value < 4096


def test_a_stopped_agent_does_not_keep_a_detached_child_past_the_deadline(tmp_path):
    with Sandbox("process", mounts=[Mount(tmp_path, "/out", "rw")]) as sb:
        sb._core._running.guest.reply_timeout = 0.2
        sb.shell("trap '' TERM HUP; setsid sh -c 'touch /out/began; exec sleep 300' &").check()
        assert eventually((tmp_path / "began").exists)
        pids = sb.describe().host_pids
        os.kill(pids[0], signal.SIGSTOP)
        assert len(list(filter(host.is_running, pids))) > 1
        assert (sb.run("1", timeout=0.1).reason, sb.alive) == ("timeout", False)
        assert eventually(lambda: not any(map(host.is_running, pids)))


@pytest.mark.parametrize("name", ["landlock", "process", "gvisor"])
def test_stopping_a_command_finds_processes_that_keep_moving_to_new_sessions(name):
    """No signal to a group reaches these eight chains. They end with the sandbox, or after a minute."""
    code = """
import os, time
end = time.time() + 60
for _ in range(3): os.fork()
while time.time() < end:
    if os.fork(): os._exit(0)
    os.setsid(), os.utime("."), time.sleep(0.01)
"""
    with targets.prepare(name) as backend, Sandbox(require(backend)) as sb:
        sb.shell("touch -d @0 .").check()
        with sb.spawn(["sh", "-c", 'python -c "$0"; sleep 300', code]) as command:
            assert eventually(lambda: sb.files.stat(".").modified)
            command.kill()
            assert command.wait() == 137
        assert sb.shell("touch -d @0 .; sleep 0.2; stat -c %Y .").stdout == "0\n"


def test_a_later_sandbox_finds_nothing_of_an_earlier_one_in_its_memory(tmp_path):
    """Both are forks of one server."""
    search = r"""
import ctypes, re
found = set()
for start, end in re.findall(r"^(\w+)-(\w+) rw-p", open("/proc/self/maps").read(), re.MULTILINE):
    with open("/proc/self/mem", "rb", 0) as memory:
        memory.seek(int(start, 16))
        try:
            found.update(re.findall(rb"canary-[0-9a-f]{16}", memory.read(int(end, 16) - int(start, 16))))
        except OSError:
            pass
sorted(found)
"""
    variable, folder, value = token(), token(), token()
    with Sandbox("process", env={"A": variable}, mounts=[Mount(plant(tmp_path / folder, {}))]) as earlier:
        found = earlier.run(search, variables={"kept": value}).check().value
        assert {name.encode() for name in (variable, folder, value)} <= set(found)
    with Sandbox("process") as later:
        assert later.run(search).check().value == []


@pytest.mark.parametrize(("limit", "means"), [("memory", "memory_in_use"), ("cpus", "throttle")])
def test_a_watchdog_with_nothing_to_watch_by_stops_the_start(limit, means):
    class Blind:
        name = "blind"

        def launch(self, plan, cleanup):
            guest = Process().launch(plan, cleanup)
            return attrs.evolve(guest, mechanisms={**guest.mechanisms, limit: WATCHDOG}, **{means: None})

    with pytest.raises(BackendUnavailableError, match=rf"not as it claims.*limits\.{limit}"):
        Sandbox(Blind(), limits=Limits(cpus=1)).run("1")
