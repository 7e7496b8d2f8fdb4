"""What is refused, and what is left as it was. None of it depends on the backend."""

import contextlib
import errno
import os
from unittest import mock

import pytest

from isolate import Limits, Mount, Network, Pool, Sandbox, SnapshotError
from isolate.backends import Process
from isolate.snapshots import archive
from isolate.snapshots.archive import Manifest, Member
from tests.backends import require
from tests.host import memory_below

from .files import PLACES, packed


class NeverStarts:
    name = "never"

    def launch(self, plan, cleanup):
        pytest.fail("a sandbox was started")


@pytest.fixture(scope="module")
def backend():
    return require("process")


def unchecked(*arguments, **keywords):
    with mock.patch.object(archive, "is_name", return_value=True):
        return Member(*arguments, **keywords)


def newer():
    with mock.patch.object(archive, "VERSION", 3):
        return packed(manifest=Manifest(PLACES, as_built=True))


GOOD = packed(Member("workdir/a", "file", size=600))
BAD = {
    "empty": (b"", "does not begin as one does"),
    "foreign": (b"PK" * 1000, "does not begin as one does"),
    "cut": (GOOD[:-2100], "cut short"),
    "altered": (GOOD.replace(b"xxxx", b"xxyx", 1), "checksum does not match"),
    "newer": (newer(), "in format 3.*Upgrade"),
    "large": (packed(*(Member(f"tmp/{n}", "file", size=1) for n in range(300))), "Raise limits.disk"),
    "climbing": (packed(unchecked("workdir/../data/canary", "file")), "malformed"),
    "absolute": (packed(unchecked("/data/canary", "file")), "malformed"),
    "in the system": (packed(Member("root/usr/bin/new", "file")), "not among"),
    "in a live mount": (packed(Member("workdir/sub/live/canary", "file")), "not among"),
    "deleting a live mount": (packed(Member("workdir/sub", "deleted")), "mounts need"),
    "linking to a live mount": (
        packed(Member("tmp/a", "hardlink", target="workdir/sub/live/canary")),
        "not among",
    ),
    "over the certificates": (packed(Member("root/.isolate/network/certificates.pem", "file")), "not among"),
    "of another user": (packed(Member("workdir/a", "file", uid=0)), "allow_root"),
}


@pytest.mark.parametrize(("content", "words"), BAD.values(), ids=BAD)
def test_a_bad_snapshot_is_refused_before_anything_starts(tmp_path, content, words):
    (tmp_path / "saved").write_bytes(content)
    (tmp_path / "live").mkdir()
    policy = {
        "mounts": [Mount(tmp_path / "live", "/workspace/sub/live", mode="rw")],
        "network": Network(["example.test"]),
        "limits": Limits(disk="1MiB"),
    }
    with (
        pytest.raises(SnapshotError, match=words),
        Sandbox(NeverStarts(), restore=tmp_path / "saved", **policy),
    ):
        pass


@pytest.mark.parametrize("name", ["missing", "fifo", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(SnapshotError, match="cannot read"), Sandbox(NeverStarts(), restore=tmp_path / name):
        pass


def test_a_link_in_a_snapshot_leads_no_file_into_a_live_mount(make, tmp_path):
    (live := tmp_path / "live").mkdir()
    (live / "canary").write_text("intact")
    members = Member("workdir/way", "link", target="/data"), Member("workdir/way/canary", "file", size=1)
    (tmp_path / "saved").write_bytes(packed(*members))
    with pytest.raises(SnapshotError, match="cannot be put in place"):
        make(restore=tmp_path / "saved", mounts=[Mount(live, "/data", mode="rw")])
    assert (live / "canary").read_text() == "intact"


def test_a_file_that_is_rewritten_after_the_check_is_refused(backend, tmp_path):
    class Rewriting:
        name = "rewriting"

        def launch(self, plan, cleanup):
            (tmp_path / "saved").write_bytes(BAD["altered"][0] + bytes(10_000))
            return Process().launch(plan, cleanup)

    (tmp_path / "saved").write_bytes(GOOD)
    with pytest.raises(SnapshotError, match="checksum"), Sandbox(Rewriting(), restore=tmp_path / "saved"):
        pass


@pytest.mark.parametrize("anonymous", [True, False])
def test_a_full_disk_leaves_the_old_file_and_no_draft(make, tmp_path, monkeypatch, anonymous):
    sb, path = make(), tmp_path / "saved"
    if not anonymous:
        monkeypatch.delattr(os, "O_TMPFILE")
    sb.snapshot(path)
    old = path.read_bytes()
    sb.files.write_text("new", "x")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(SnapshotError, match="No space left"):
        sb.snapshot(path)
    assert (os.listdir(tmp_path), path.read_bytes(), path.stat().st_mode & 0o777) == (["saved"], old, 0o600)


def test_what_cannot_be_saved_is_named(make, tmp_path):
    sb = make()
    os.mkfifo(tmp_path / "fifo")
    for name, words in {"fifo": "not a regular file", "no/such": "No such file"}.items():
        with pytest.raises(SnapshotError, match=words):
            sb.snapshot(tmp_path / name)
    sb.run("import socket; socket.socket(socket.AF_UNIX).bind('/tmp/door')").check()
    with pytest.warns(UserWarning, match=r"sockets.*/tmp/door"):
        sb.snapshot(tmp_path / "saved")
    sb.run("import os; os.makedirs('d/' * 201)").check()
    with pytest.raises(SnapshotError, match="Nested more than 200 deep"):
        sb.snapshot(tmp_path / "saved")


def test_copies_replace_copies_and_the_rest_is_laid_over(make, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "first").write_text("1")
    mounts = [Mount(source, "/data", mode="copy"), Mount(source / "first", "/one", mode="copy")]
    sb = make(mounts=mounts)
    sb.shell("mv /data/first /data/second; echo 2 > /one; touch mine").check()
    sb.snapshot(tmp_path / "saved")
    more = [*mounts, Mount(source, "/workspace", mode="copy")]
    with (
        Pool(1, backend="process", restore=tmp_path / "saved", mounts=more) as pool,
        pool.sandbox() as leased,
    ):
        assert leased.shell("ls /data; cat /one; ls").stdout == "second\n2\nfirst\nmine\n"
    with pytest.raises(SnapshotError, match=r"'/data'.*'copy' mounts"):
        make(restore=tmp_path / "saved")


@pytest.mark.parametrize(
    ("tag", "pythons", "fits"),
    [("py3-none-any", ">=3.8", True), ("cp38-cp38-linux_x86_64", "", False), ("py3-none-any", "<3.9", False)],
)
def test_packages_for_another_python_are_refused(make, tmp_path, tag, pythons, fits):
    sb = make()
    sb.files.write_text("/.isolate/packages/odd-1.0.dist-info/WHEEL", f"Tag: {tag}\n")
    sb.files.write_text("/.isolate/packages/odd-1.0.dist-info/METADATA", f"Requires-Python: {pythons}\n")
    with contextlib.nullcontext() if fits else pytest.raises(SnapshotError, match="odd cannot run"):
        sb.fork(memory=False).close()


def test_installed_packages_reach_a_python_that_started_before_the_restore(make, index, tmp_path):
    index.add("tiny", "1.0", scripts="tiny = tiny:main")
    sb = make()
    sb.install("tiny", on_progress=None)
    sb.snapshot(tmp_path / "saved")
    restored = make(restore=tmp_path / "saved", preload=["json"], env={"PYTHONHASHSEED": "1"})
    assert restored.run("import tiny; tiny.VERSION").value == "1.0"
    assert restored.exec(["tiny"]).stdout == "tiny 1.0\n"


def test_memory_does_not_grow_with_the_files(make):
    sb = make()
    sb.shell("head -c 40M /dev/zero > big").check()
    with memory_below(16 << 20), sb.fork(memory=False) as twin:
        assert twin.files.stat("big").size == 40 << 20
