"""Mistakes that sandboxes are known to make. As in test_guards.py, each probe has a canary and a control."""

import asyncio
import os
import socket
import stat
import warnings
from pathlib import Path

import attrs
import pytest

from isolate import AsyncSandbox, ExecutionError, Mount, Policy, Sandbox
from tests import host
from tests.host import contents, plant, token

ESCAPE = "\x1b]0;title\x07"


@pytest.mark.unless_different("root_files")
def test_no_argument_or_later_change_widens_the_policy(backend, tmp_path):
    private, granted = plant(tmp_path / "private", {"canary": ""}), plant(tmp_path / "granted", {})
    mounts = [Mount(granted, mode="rw")]
    policy = Policy(mounts=mounts)
    mounts.append(Mount(private, mode="rw"))
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        policy.mounts = mounts

    async def write_every_way(sb, place):
        await sb.exec(["touch", "exec"], cwd=place)
        await sb.shell("touch shell", cwd=place)
        async with await sb.spawn(["touch", "spawn"], cwd=place) as command:
            await command.wait()
        await sb.run(f"import os; os.chdir({str(place)!r}); open('cell', 'w').close()")
        await sb.run(f"open('{place}/script', 'w').close()", fresh=True)
        attempts = (
            sb.files.write_text(place / "write", ""),
            sb.files.upload(private / "canary", place / "upload"),
        )
        await asyncio.gather(*attempts, return_exceptions=True)

    async def main():
        async with AsyncSandbox(backend, policy=policy) as sb:
            for place in (private, granted):
                await write_every_way(sb, place)

    asyncio.run(main())
    assert contents(private).keys() == {"canary"}
    assert contents(granted).keys() == {"exec", "shell", "spawn", "cell", "script", "write", "upload"}


@pytest.mark.unless_different("root_files")
def test_links_fifos_and_shut_directories_do_not_mislead_or_stall_the_host(backend, tmp_path):
    private, shared = plant(tmp_path / "private", {"canary": token()}), plant(tmp_path / "shared", {})

    def state():
        return contents(private), [
            (p.stat().st_mode, p.stat().st_ctime_ns) for p in (private, private / "canary")
        ]

    before = state()
    mess = f"ln -s {private} tree; ln -s {private}/canary file; mkfifo fifo; mkdir shut; touch shut/x plain"
    with warnings.catch_warnings(), Sandbox(backend, mounts=[Mount(shared, mode="rw")], workdir=shared) as sb:
        warnings.filterwarnings("ignore", "Could not synchronise")
        sb.shell(f"set -e; for place in ~ {shared}; do cd $place; {mess}; chmod 0 shut; done").check()
        try:
            changes, unlisted = sb.changes(), ""
        except PermissionError as error:  # from a backend whose guest agent cannot open every directory
            sb.shell("chmod 700 shut").check()
            changes, unlisted = sb.changes(), str(error)
        added = {os.path.relpath(path, shared) for path in changes.added}
    assert "shut" in unlisted or not unlisted
    assert {"tree", "file", "plain"} <= added <= {"tree", "file", "plain", "fifo", "shut/x"}
    assert os.readlink(shared / "file") == str(private / "canary")
    assert state() == before
    if (shared / "shut").exists():
        (shared / "shut").chmod(0o700)


def test_a_command_or_script_that_looks_like_an_option_is_not_taken_for_one(sb):
    results = [sb.exec(["--version"]), sb.exec(["--", "true"]), sb.shell("--version")]
    assert [(result.exit_code, result.stdout) for result in results] == [(127, "")] * 3
    assert sb.exec(["bash", "--version"]).ok


def test_the_guests_text_is_escaped_in_errors_and_warnings(sb, here, tmp_path):
    result = sb.shell('mkfifo "$NAME"; echo "$NAME" >&2; false', cwd=here, env={"NAME": ESCAPE})
    assert ESCAPE in result.stderr
    with pytest.raises(ExecutionError) as failed:
        result.check()
    with pytest.warns(UserWarning, match="Left out") as warned:
        sb.files.download(here, tmp_path / "out")
    sb.shell('rm "$NAME"; touch "$NAME"; chmod 0 "$NAME"', cwd=here, env={"NAME": ESCAPE}).check()
    with pytest.raises(PermissionError) as refused:
        sb.files.download(here, tmp_path / "out")
    for text in map(str, (failed.value, warned[0].message, refused.value)):
        assert ascii(ESCAPE)[1:-1] in text
        assert "\x1b" not in text


def test_the_kernels_settings_cgroups_and_devices_are_closed(sb, here):
    """Files are opened, and nothing is written."""
    if sb.describe().kernel == "user-space":
        pytest.skip("a user-space kernel makes up settings and devices of its own, as docs/threats.md says")
    code = """
import os
def opens(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY))
    except OSError:
        return False
    return True
def files(*tops):
    return [f"{place}/{name}" for top in tops for place, _, names in os.walk(top) for name in names]
settings = [*files("/proc/sys", "/sys/fs/cgroup", here), "/proc/sysrq-trigger"]
list(filter(opens, settings)), [path for path in files("/dev") if os.lstat(path).st_mode & 0o170000 in kinds]
"""
    sb.files.write_text(f"{here}/control", "")
    open_files, devices = (
        sb.run(code, variables={"here": here, "kinds": [stat.S_IFCHR, stat.S_IFBLK]}).check().value
    )
    assert open_files == [f"{here}/control"]
    harmless = {"null", "zero", "full", "random", "urandom", "tty", "ptmx"}
    assert {path[5:] for path in devices if not path.startswith("/dev/pts/")} <= harmless


def test_only_the_listed_socket_families_can_be_created(sb, differences):
    code = """
import socket
def works(family, kind):
    try:
        socket.socket(family, kind).close()
    except OSError:
        return False
    return True
[family for family in range(64) if any(works(family, kind) for kind in (1, 2, 3, 5))]
"""
    families = set(sb.run(code).check().value)
    listed = {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}
    assert families <= listed
    assert (socket.AF_UNIX if "loopback" in differences else socket.AF_INET) in families


def test_a_cgroup_that_holds_memory_holds_the_runtime_and_every_process(sb):
    with sb.spawn(["cat"]):
        description = sb.describe()
        if not (cgroup := description.limits["memory"]["cgroup"]):
            pytest.skip("this user has no cgroup")
        running = [pid for pid in description.host_pids if host.is_running(pid)]
        members = set(map(int, (Path(cgroup["file"]).parent / "cgroup.procs").read_text().split()))
        assert len(running) > 1 or description.kernel == "dedicated"
        assert [pid for pid in running if pid not in members and host.is_running(pid)] == []
        assert os.getpid() not in members
