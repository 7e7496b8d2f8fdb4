"""Files that are saved at one depth go on at any other."""

import asyncio
import os
import stat
from pathlib import Path

import pytest

from isolate import AsyncSandbox, Mount, Network, Sandbox, Secret, SnapshotError
from tests.host import token

SAMPLE = Path(__file__).parent.parent / "snapshots" / "version-1.snapshot"

FILL = r"""
import os, random
os.makedirs("a/empty")
open("a/data", "wb").write(random.Random(1).randbytes(600_000))
os.link("a/data", "a/same")
open(b"a/\xff \n" + "é".encode() * 100, "w").close()
os.symlink("data", "a/near")
os.symlink(os.path.expanduser("~/.settings"), "a/far")
os.mkfifo("a/fifo")
open(os.path.expanduser("~/.settings"), "w").write("at home")
open(os.environ.get("TMPDIR", "/tmp") + "/left", "w").write("in tmp")
os.mkdir("a/shut")
open("a/shut/file", "w").write("shut in")
os.utime("a/data", ns=(0, 1_234_567_890_123_456_789))
for path, mode in {"a/data": 0o751, "a/shut/file": 0, "a/shut": 0, "a/empty": 0o1550}.items():
    os.chmod(path, mode)
"""
SURVEY = r"""
import hashlib, os
def facts(path):
    status = os.lstat(path)
    return status.st_mode, status.st_mtime_ns, status.st_uid == os.getuid()
found = {ascii(name): facts(f"a/{name}") for name in os.listdir("a")}
found["same"] = os.path.samefile("a/data", "a/same")
for path in "a/near", "a/far":
    found[path] = hashlib.sha256(open(path, "rb").read()).hexdigest()
found["tmp"] = open(os.environ.get("TMPDIR", "/tmp") + "/left").read()
found
"""
OPEN_UP = "chmod 700 a/shut; stat -c %a a/shut/file; chmod 600 a/shut/file; cat a/shut/file"


def survey(sb):
    return sb.run(SURVEY).check().value


def test_work_goes_on_from_the_default_backend_and_back(make, tmp_path):
    path = tmp_path / "work.snapshot"
    with Sandbox(restore=SAMPLE) as first:
        first.run(FILL).check()
        before = survey(first)
        first.snapshot(path)
        assert survey(first) == before
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    sb = make(restore=path)
    assert survey(sb) == before
    assert not sb.changes()
    assert sb.run("import tiny; tiny.VERSION").value == "1.0"
    sb.files.write_text("later", "more")
    assert sb.changes().added == [f"{sb.workdir}/later"]
    sb.snapshot(path)
    with Sandbox(restore=path) as last:
        assert survey(last) == before
        assert last.shell(f"tiny; cat later; {OPEN_UP}").stdout == "tiny 1.0\nmore0\nshut in"
    assert os.listdir(tmp_path) == ["work.snapshot"]


def test_a_fork_has_the_files_and_the_tools_and_goes_its_own_way(backend, tmp_path):
    for name in ("kept", "deleted"):
        (tmp_path / name).write_text(name)

    async def main():
        mounts = [Mount(tmp_path, "/workspace/copy", mode="copy")]
        async with AsyncSandbox(backend, mounts=mounts, tools={"double": lambda x: 2 * x}) as sb:
            (await sb.run("import os; os.remove('copy/deleted'); x = 1")).check()
            (tmp_path / "kept").write_text("changed on the host")
            async with await sb.fork(memory=False) as twin:
                assert type(twin) is type(sb)
                assert (twin.backend, twin.policy, twin.id == sb.id) == (sb.backend, sb.policy, False)
                assert (await twin.shell("cat copy/*; touch theirs")).stdout == "kept"
                assert (await twin.run("'x' in dir(), double(21)")).value == (False, 42)
                assert (await sb.run("x, os.listdir()")).value == (1, ["copy"])
                await sb.close()
                assert await twin.files.exists("theirs")

    asyncio.run(main())


def test_a_fork_has_the_narrowed_network_and_a_snapshot_no_secret(make, serve, tmp_path):
    kept, dropped, value = serve("kept.test"), serve("dropped.test"), token()
    hosts = [f"kept.test:{kept.port}", f"dropped.test:{dropped.port}"]
    network = Network(hosts, dict.fromkeys(("kept.test", "dropped.test"), "127.0.0.1"))
    sb = make(network=network, secrets=[Secret("KEY", value, hosts=hosts[:1])])
    sb.restrict(network=Network(hosts[:1]))
    with sb.fork(memory=False) as twin:
        result = twin.shell("; ".join(f"curl -s http://{host}/" for host in hosts))
    assert [(denial.host, denial.reason) for denial in result.denials] == [("dropped.test", "restricted")]
    assert (len(kept.seen), len(dropped.seen)) == (1, 0)
    sb.snapshot(tmp_path / "saved")
    assert not [
        word for word in (value.encode(), b"CERTIFICATE") if word in (tmp_path / "saved").read_bytes()
    ]


def test_roots_changes_and_deletions_are_restored_and_need_allow_root(make, tmp_path):
    sb = make(allow_root=True)
    sb.shell(
        "echo x >> /etc/hosts; rm /etc/hostname; mkdir /opt/own; chown 7:8 /opt/own", user="root"
    ).check()
    sb.snapshot(tmp_path / "saved")
    restored = make(allow_root=True, restore=tmp_path / "saved")
    check = "tail -1 /etc/hosts; test ! -e /etc/hostname && stat -c %u:%g /opt/own /etc/hosts"
    assert restored.shell(check).stdout == "x\n7:8\n0:0\n"
    with pytest.raises(SnapshotError, match=r"/etc/hosts.*allow_root"):
        make(restore=tmp_path / "saved")


def test_a_failed_snapshot_leaves_the_old_file_and_the_sandbox(sb, here, tmp_path):
    path = tmp_path / "saved"
    path.write_text("old")
    sb.run("kept = 1")
    sb.shell(f"echo x > small; truncate -s {sb.policy.limits.disk} sparse", cwd=here).check()
    try:
        with pytest.raises(SnapshotError, match=r"limits\.disk at .*sparse"):
            sb.snapshot(path)
    finally:
        sb.files.remove(here, recursive=True)
    assert (os.listdir(tmp_path), path.read_text(), sb.run("kept").value) == (["saved"], "old", 1)


def test_a_snapshot_of_version_1_always_opens(make):
    sb = make(restore=SAMPLE)
    script = "cat notes/first.txt notes/again.txt latest ~/.profile ${TMPDIR:-/tmp}/left; ./run.sh; tiny"
    assert sb.shell(script).stdout == "hello\n" * 3 + "# home\ntmp\nran\ntiny 1.0\n"
    assert sb.files.stat("notes/first.txt").modified == 1_700_000_000.5
    assert sb.files.read_text("data/table.csv") == "a,b\n"
