"""A "copy" mount, and a fork of it, hold what the source does."""

import asyncio
import os
import random

import pytest

from isolate import AsyncSandbox, Limits, Mount, SnapshotError
from isolate.session.files.saving import Recorder
from isolate.shared.frames import MAX_DATA
from isolate.shared.saved import MOST_INLINE

SURVEY = """
import hashlib, os, stat
def survey(top):
    found = {}
    for parent, directories, files in os.walk(top):
        for path in (os.path.join(parent, name) for name in directories + files):
            status = os.lstat(path)
            facts = [status.st_mode, status.st_mtime_ns]
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    facts += hashlib.sha256(file.read()).hexdigest(), status.st_nlink
            found[os.fsencode(os.path.relpath(path, top)).hex()] = facts
    return found
"""


def test_a_copy_and_its_fork_have_every_size_mode_time_and_link(make, tmp_path):
    (tmp_path / "a/b/c").mkdir(parents=True)
    (tmp_path / "a/bc").mkdir()
    for size in 0, 1, MOST_INLINE - 1, MOST_INLINE, MOST_INLINE + 1, MAX_DATA + 1, 3 * MAX_DATA:
        (tmp_path / f"a/b/c/{size}").write_bytes(random.Random(size).randbytes(size))
    for number, mode in enumerate((0o666, 0o666, 0o644, 0o444, 0o777, 0o400, 0o644) * 10):
        (path := tmp_path / f"a/bc/{number}").write_text(str(number))
        path.chmod(mode)
        os.utime(path, ns=(0, number * 12_345_678_912_345_678))
    (tmp_path / os.fsdecode(b"a/\xff \n")).write_text("odd")
    os.link(tmp_path / f"a/b/c/{MAX_DATA + 1}", tmp_path / "a/b/c/same")
    os.link(tmp_path / "a/bc/3", tmp_path / "a/bc/same")
    (tmp_path / "a/link").symlink_to("b")
    (tmp_path / "a/b").chmod(0o1550)
    exec(SURVEY, names := {})
    expected = names["survey"](tmp_path)
    os.mkfifo(tmp_path / "fifo")
    with pytest.warns(UserWarning, match="special files: fifo"):
        sb = make(mounts=[Mount(tmp_path, "/workspace/copy", mode="copy")])
    assert sb.run(f"{SURVEY}\nsurvey('copy')").check().value == expected
    with sb.fork(memory=False) as twin:
        assert twin.run(f"{SURVEY}\nsurvey('copy')").check().value == expected
        assert not twin.changes()
    (tmp_path / "a/b").chmod(0o755)


def test_a_fork_that_fails_midway_leaves_the_original_as_it_was(make):
    sb = make(limits=Limits(disk="8MiB"))
    sb.shell("head -c 2M /dev/zero > a; truncate -s 4M b c d").check()
    with pytest.raises(SnapshotError, match=r"fork: the copy .*limits\.disk"):
        sb.fork(memory=False)
    sb.shell("rm b c d").check()
    with sb.fork(memory=False) as twin:
        assert twin.files.stat("a").size == 2 << 20


def test_a_cancelled_fork_does_not_wait_for_the_rest_of_the_files(backend, monkeypatch):
    size, passed, feed = 16 << 20, [], Recorder.feed

    async def main():
        def cancel_and_feed(recorder, data):
            if not passed:
                forking.get_loop().call_soon_threadsafe(forking.cancel)
            passed.append(len(data))
            feed(recorder, data)

        async with AsyncSandbox(backend) as sb:
            (await sb.shell(f"head -c {size} /dev/zero > a")).check()
            monkeypatch.setattr(Recorder, "feed", cancel_and_feed)
            forking = asyncio.ensure_future(sb.fork(memory=False))
            with pytest.raises(asyncio.CancelledError):
                await forking
            assert sum(passed) < size
            async with await sb.fork(memory=False) as twin:
                assert (await twin.files.stat("a")).size == size
                assert not await twin.changes()

    asyncio.run(main())
