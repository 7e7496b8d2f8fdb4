import os
import select
import socket

import pytest

from isolate import Limits, Mount, Sandbox, UnsupportedError
from isolate.backends.base import WATCHDOG
from isolate.shared import landlock
from tests import host
from tests.backends import require
from tests.waiting import eventually


@pytest.fixture(scope="module", autouse=True)
def _available():
    require("process")


def test_the_posture_seen_from_the_host():
    earlier = host.descendants()
    with Sandbox("process") as sb:
        sb.shell("sleep 300 &")
        sb.run("import threading; threading.Thread(target=threading.Event().wait).start()")
        processes = host.descendants() - earlier
        assert len(processes) == 4, "the agent, the interpreter, a subreaper and its command"
        threads = [f"{pid}/task/{task}" for pid in processes for task in os.listdir(f"/proc/{pid}/task")]
        assert len(threads) > len(processes)
        for thread in threads:
            status = host.status(thread)
            assert {int(status[f"Cap{name}"][0], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
            assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
            (uid,) = set(map(int, status["Uid"]))
            assert uid == os.geteuid() if os.geteuid() else uid >= 1000
        kinds = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
        theirs = sb.exec(["readlink", *(f"/proc/self/ns/{kind}" for kind in kinds)]).check().stdout.split()
        assert not {os.readlink(f"/proc/self/ns/{kind}") for kind in kinds} & set(theirs)
        mounts = [line.split() for line in sb.files.read_text("/proc/self/mountinfo").splitlines()]
        assert all("nosuid" in mount[5] and mount[6] == "-" for mount in mounts), "nosuid and private"


@pytest.mark.parametrize("abi", range(10))
def test_every_older_landlock_abi_starts_and_holds(monkeypatch, tmp_path, abi):
    """A kernel takes an older ABI's ruleset as that ABI's own kernel would."""
    if abi > landlock.abi():
        pytest.skip("this kernel's Landlock is older")
    monkeypatch.setattr(landlock, "abi", lambda: abi)
    os.mkfifo(tmp_path / "fifo")
    with Sandbox("process", mounts=[Mount(tmp_path, "/data")]) as sb:
        everyday = [
            "mkdir a b; echo x > a/f; : > a/f",
            "echo > /dev/null",
            "python -c 'import os; os.openpty()'",
        ]
        assert host.succeeding(sb, [*everyday, "touch /data/new", "touch /usr/new"]) == everyday
        assert sb.run("import os; os.rename('a/f', 'b/f')").ok == (abi != 1), "only ABI 1 forbids this"
        # A read-only mount lets a FIFO be written, so this shows Landlock itself.
        assert sb.shell("exec 3<> /data/fifo").ok == (abi == 0)


@pytest.mark.parametrize("abi", [8, 9])
def test_a_later_socket_in_a_mount_is_closed_from_landlock_abi_9(monkeypatch, tmp_path_factory, abi):
    if landlock.abi() < abi:
        pytest.skip("this kernel's Landlock is older")
    monkeypatch.setattr(landlock, "abi", lambda: abi)
    directory = tmp_path_factory.mktemp("s")
    with (
        socket.create_server(str(directory / "early"), family=socket.AF_UNIX) as early,
        Sandbox("process", mounts=[Mount(directory, "/data", "rw")]) as sb,
        socket.create_server(str(directory / "late"), family=socket.AF_UNIX) as late,
    ):
        for name in ("early", "late"):
            sb.run(f"import socket; socket.socket(socket.AF_UNIX).connect('/data/{name}')")
        assert select.select([early, late], [], [], 0)[0] == [late] * (abi < 9)
        assert ("mounted_sockets" in sb.describe().not_covered) == (abi < 9)


def test_the_hosts_terminals_are_refused_as_devices():
    with (
        pytest.raises(UnsupportedError, match=r"devices: .* terminals"),
        Sandbox("process", devices=["/dev/ptmx"]),
    ):
        pass


def test_socket_buffers_are_counted_or_declared():
    hoard = """
import socket
server, held, total = socket.create_server(("127.0.0.1", 0)), [], 0
while total < 64 << 20 and len(held) < 200:
    client = socket.create_connection(server.getsockname())
    held.append((client, server.accept()))
    client.setblocking(False)
    try:
        while True:
            total += client.send(bytes(65536))
    except BlockingIOError:
        pass
total
"""
    with Sandbox(require("process"), limits=Limits(memory="48MiB")) as sb:
        gaps = sb.describe().not_covered
        declared = "socket_buffers" in gaps or "socket buffers" in gaps.get("memory", "")
        result = sb.run(hoard)
    assert result.ok or result.reason == "memory", result
    assert (result.ok and result.value >= 64 << 20) == declared, result


def test_commands_that_fill_the_memory_as_they_start_do_not_cost_the_agent():
    with Sandbox("process", limits=Limits(memory="48MiB", disk="1MiB")) as sandbox:
        if sandbox._core._running.guest.mechanisms["memory"] == WATCHDOG:
            pytest.skip("without a cgroup, it is not the kernel that picks the victim")
        started = [sandbox.spawn(["sleep", "100"]) for _ in range(45)]
        assert eventually(lambda: any(each.poll() is not None for each in started))
        assert sandbox.alive
