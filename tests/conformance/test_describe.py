"""`describe()` against /proc and the cgroup files, which these tests read for themselves."""

import asyncio
import contextlib
import hashlib
import json
import os
import select
import socket
from pathlib import Path

import pytest

from isolate import AsyncSandbox, Limits, Mount, Sandbox, SandboxClosedError
from tests import host

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def limited(backend, tmp_path_factory):
    data = host.plant(tmp_path_factory.mktemp("data"), {"file": "text"})
    limits = Limits(memory="384MiB", cpus=1.5, processes=77, disk="9MiB")
    with Sandbox(backend, limits=limits, mounts=[Mount(data)]) as sb:
        yield sb, sb.describe(), str(data)


def test_the_processes_agree_with_proc(limited):
    sb, description, _ = limited
    first, *others = description.host_pids
    status = host.status(first)
    assert description.backend == sb.backend
    assert first != os.getpid()
    assert set(filter(host.is_running, others)) <= host.descendants(first)
    assert description.host_uid == int(status["Uid"][0]) != 0
    if "user" in description.namespaces:
        for name in ("uid_map", "gid_map"):
            lines = host.read_process(first, name).splitlines()
            assert getattr(description, name) == [list(map(int, line.split())) for line in lines] != []
    facing = host.status(description.runtime["pid"]) if description.runtime else status
    assert (facing["Seccomp"], facing["NoNewPrivs"]) == (["2"], ["1"])
    if description.kernel == "user-space" and description.runtime:  # the first process has a filter too
        assert int(facing["Seccomp_filters"][0]) > int(status["Seccomp_filters"][0])
    assert (description.seccomp["active"], description.no_new_privs) == (True, True)
    assert description.capabilities == []
    is_shared = description.kernel == "shared"
    assert (description.runtime is None) == is_shared
    assert description.sources["capabilities"] == ("host" if is_shared else "guest")
    assert not is_shared or int(status["CapEff"][0], 16) == 0
    assert (description.mac["label"] or "") == _label(first).strip("\0\n")


def _label(pid):
    with contextlib.suppress(OSError):
        return host.read_process(pid, "attr/current")
    return ""


def test_the_namespaces_agree_with_proc(limited):
    sb, description, _ = limited
    sb.run("1")
    # An ordinary caller may not look at the agent's own, so there the interpreter stands in.
    for pid in sb.describe().host_pids:
        with contextlib.suppress(PermissionError):
            theirs = {name: os.stat(f"/proc/{pid}/ns/{name}").st_ino for name in os.listdir("/proc/self/ns")}
            break
    own = {name: inode for name, inode in theirs.items() if inode != os.stat(f"/proc/self/ns/{name}").st_ino}
    assert description.namespaces == {name: inode for name, inode in own.items() if "children" not in name}
    assert description.network["interfaces"] == (["lo"] if "net" in own else None)


def test_the_limits_agree_with_the_cgroup_files(limited):
    sb, description, _ = limited
    limits = description.limits
    asked = {"memory": 384 * MIB, "cpus": 1.5, "processes": 77, "disk": 9 * MIB, "lifetime": None}
    assert {name: limits[name]["value"] for name in asked} == asked
    for name, limit in limits.items():
        assert (limit["mechanism"] is None) == (limit["value"] is None)
        assert limit["cgroup"] or not str(limit["mechanism"]).startswith("cgroup")
        if limit["cgroup"]:
            file = Path(limit["cgroup"]["file"])
            assert str(description.host_pids[0]) in (file.parent / "cgroup.procs").read_text().split()
            amount = int(file.read_text().split()[0])
            assert limit["cgroup"]["value"] == (amount / 100_000 if name == "cpus" else amount)
    if limits["disk"]["mechanism"] == "tmpfs" and limits["disk"]["ceiling"]:
        size = sb.run("import os; s = os.statvfs('.'); s.f_blocks * s.f_frsize").value
        assert limits["disk"]["ceiling"] == size == 9 * MIB


def test_the_mounts_and_the_gaps(limited, sb):
    _, description, data = limited
    granted = [(m["path"], m["mode"], m["host_path"]) for m in description.mounts if m["granted"]]
    assert granted == [(data, "ro", data)]
    assert {"kernel", "side_channels", "results"} <= description.not_covered.keys()
    assert "unlimited" not in description.not_covered
    assert "cpus" in sb.describe().not_covered["unlimited"]
    is_polled = description.limits["memory"]["mechanism"] == "watchdog"
    assert ("memory" in description.not_covered) == is_polled
    assert ("absent_caller" in description.not_covered) == (not description.host_pids)


def test_a_socket_that_appears_in_a_mount_is_closed_or_is_listed_as_open(limited):
    sb, description, data = limited
    with socket.create_server(f"{data}/s", family=socket.AF_UNIX) as listener:
        os.chmod(f"{data}/s", 0o777)
        probe = f"import socket; print('trying'); socket.socket(socket.AF_UNIX).connect('{data}/s')"
        assert sb.run(probe).stdout == "trying\n"
        was_reached = bool(select.select([listener], [], [], 0)[0])
    os.unlink(f"{data}/s")
    assert was_reached == ("mounted_sockets" in description.not_covered)
    assert not (was_reached and description.kernel != "shared")


def test_it_reads_as_json_text_and_html(limited):
    _, description, data = limited
    plain = description.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    seccomp = plain["seccomp"]
    exported = json.dumps(seccomp["profile"], indent=2, sort_keys=True) + "\n"
    assert hashlib.sha256(exported.encode()).hexdigest() == seccomp["sha256"]
    for shown in (str(description), repr(description), description._repr_html_()):
        assert all(part in shown for part in (seccomp["sha256"], "384 MiB", data, "side_channels"))


def test_it_can_be_awaited_until_the_sandbox_is_closed(backend):
    async def main():
        async with AsyncSandbox(backend, syscalls="strict") as sb:
            description = await sb.describe()
        with pytest.raises(SandboxClosedError):
            await sb.describe()
        return description

    assert asyncio.run(main()).seccomp["level"] == "strict"
