"""What replaces a file does so whole or not at all, and loses nothing in silence."""

import asyncio
import contextlib
import errno
import fcntl
import io
import os
import sqlite3
import stat
import subprocess
import sys
import warnings

import pytest

from isolate import AsyncSandbox, Changes, Limits, Mount
from isolate.shared import lock_keeping
from tests import census
from tests.host import contents, memory_below, plant
from tests.waiting import seconds


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextlib.contextmanager
def warned():
    """The block's warnings about databases, once it is over."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += (str(warning.message) for warning in caught if "database" in str(warning.message))


class Zeros(io.RawIOBase):
    def __init__(self, size, then=lambda: None):
        self.left, self.then = size, then

    def readinto(self, buffer):
        count = min(len(buffer), self.left)
        self.left -= count
        if not count:
            self.then()
        return count


def test_a_file_object_is_streamed(sb, here, tmp_path):
    with memory_below(8 << 20):
        sb.files.write_bytes(f"{here}/large", Zeros(24 << 20))
    assert sb.files.stat(f"{here}/large").size == 24 << 20
    sb.files.upload(io.BytesIO(b"unnamed"), f"{here}/large")
    with open(plant(tmp_path, {"named": "skip rest"}) / "named", "rb") as file:
        file.read(5)
        sb.files.upload(file, f"{here}/new/")
    assert sb.shell("cat large new/named", cwd=here).stdout == "unnamedrest"
    with pytest.raises(TypeError, match="no name"):
        sb.files.upload(io.BytesIO())
    with pytest.raises(TypeError, match="'rb'"):
        sb.files.write_bytes(f"{here}/large", io.StringIO("text"))


def test_a_write_whose_source_fails_leaves_the_old_file(sb, here):
    sb.files.write_text(f"{here}/file", "old")
    with pytest.raises(ZeroDivisionError):
        sb.files.write_bytes(f"{here}/file", Zeros(3 << 20, then=lambda: 1 / 0))
    assert sb.shell("ls -A; cat file", cwd=here).stdout == "file\nold"


def test_a_cancelled_write_leaves_the_old_file(backend):
    async def main():
        loop, halfway = asyncio.get_running_loop(), asyncio.Event()

        def go_on():
            loop.call_soon_threadsafe(halfway.set)

        class Endless(Zeros):
            def read(self, size):
                return super().read(size) or b"x" * size

        async with AsyncSandbox(backend) as sb:
            await sb.files.write_text("file", "old")
            task = asyncio.create_task(sb.files.write_bytes("file", Endless(3 << 20, then=go_on)))
            await asyncio.wait_for(halfway.wait(), seconds(30))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await sb.shell("ls -A; cat file")).stdout == "file\nold"

    asyncio.run(main())


@pytest.mark.unless_different("quotas")
def test_what_does_not_fit_changes_nothing(make, tmp_path):
    plant(tmp_path, {"single": "old", "tree/a": "new", "tree/b/file": "", "tree/file": "x" * 3_000_000})
    sb = make(limits=Limits(disk="2MiB"), mounts=[Mount(tmp_path / "single", "/single", "copy")])
    sb.shell("printf old | tee a file linked; ln linked other").check()
    in_tmp = sb.shell("ls -A /tmp").stdout.split()  # the way to the caller's Python, if that lies there
    for path in ("file", "linked", "/single", "absent"):
        with pytest.raises(OSError, match="No space left"):
            sb.files.write_bytes(path, bytes(3_000_000))
    with pytest.raises(OSError, match="No space left"):
        sb.files.upload(tmp_path / "tree", ".")
    listing = sb.shell("ls -A . /tmp; cat a file linked /single").stdout.split()
    assert listing == [".:", "a", "file", "linked", "other", "/tmp:", *in_tmp, "old" * 4]
    sb.files.write_text("/single", "1")
    assert sb.files.read_text("/single") == "1"


def test_a_write_keeps_the_files_mode_and_other_names(sb, here):
    setup = "touch plain first; chmod 750 plain; ln first second; ln -s plain link; mkdir d; touch d/f"
    sb.shell(f"{setup}; chmod 555 d", cwd=here).check()
    for name in ("link", "first", "d/f"):
        sb.files.write_text(f"{here}/{name}", f"{name} ")
    result = sb.shell("cat plain second d/f; stat -c %a plain; readlink link; chmod 755 d", cwd=here)
    assert result.stdout.split() == ["link", "first", "d/f", "750", "plain"]


def test_a_download_never_widens_a_mode(sb, here, tmp_path):
    sb.shell("mkdir d; echo new | tee file d/file; chmod 666 file d/file; chmod 777 . d", cwd=here).check()
    out = plant(tmp_path / "out", {"file": "old", "d/file": "old", "single": "old"})
    modes = {out: 0o700, out / "d": 0o700, out / "file": 0o600, out / "d/file": 0o440, out / "single": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    sb.files.download(here, out)
    sb.files.download(f"{here}/file", out / "single")
    assert set(contents(out).values()) == {"new\n"}
    assert {path: mode_of(path) for path in modes} == modes


@pytest.mark.parametrize(("ours", "theirs"), [("m", "m/file"), ("m/file", "m")])
def test_a_copy_that_meets_another_kind_changes_nothing(sb, here, tmp_path, ours, theirs):
    old, new = {"a": "old", ours: "old", "z": "old"}, {"a": "new", "b/c": "new", theirs: "new", "z": "new"}
    sb.files.upload(plant(tmp_path / "new", new), here)
    with pytest.raises(OSError, match=r"a directory: '.*/old/m'"):
        sb.files.download(here, plant(tmp_path / "old", old))
    assert (contents(tmp_path / "old"), sorted(os.listdir(tmp_path / "old"))) == (old, ["a", "m", "z"])
    with pytest.raises(OSError, match=f"a directory: '{here}/m'"):
        sb.files.upload(tmp_path / "old", here)
    sb.files.download(here, tmp_path / "after")
    assert contents(tmp_path / "after") == new


def test_a_target_that_ends_with_a_slash_is_a_directory(sb, here, tmp_path):
    sb.files.upload(plant(tmp_path / "in", {"f": "text"}) / "f", f"{here}/new/")
    sb.files.download(f"{here}/new/f", f"{tmp_path}/new/")
    assert contents(tmp_path / "new") == {"f": "text"}
    with pytest.raises(IsADirectoryError):
        sb.files.write_text(f"{here}/absent/", "")


def test_a_copy_keeps_links_and_modes_and_names_what_it_drops(make, tmp_path):
    plant(tmp_path, {"first": "", "shut/file": ""})
    os.link(tmp_path / "first", tmp_path / "shut/second")
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "shut").chmod(0o555)
    with pytest.warns(UserWarning, match="special files: fifo"):
        sb = make(mounts=[Mount(tmp_path, "/workspace", "copy")])
    assert sb.shell("test first -ef shut/second && stat -c %a shut").stdout == "555\n"


@pytest.mark.filterwarnings("ignore:Could not synchronise")
@pytest.mark.parametrize("mode", ["copy", "rw"])
def test_changes_in_a_shut_directory_are_true_or_name_it(make, tmp_path, mode):
    sb = make(mounts=[Mount(plant(tmp_path, {"sub/b": ""}), "/workspace", mode)])
    sb.shell("touch sub/new; chmod 0 sub").check()
    # Only in its own copy may the sandbox open the directory for a moment.
    try:
        found = sb.changes()
    except PermissionError as error:
        found = mode, error.filename
    assert found in (Changes([f"{sb.workdir}/sub/new"], [], []), ("rw", "/workspace/sub"))
    assert sb.files.stat("sub").mode == 0
    sb.shell("chmod 700 sub").check()
    assert sb.changes() == Changes([f"{sb.workdir}/sub/new"], [], [])


@pytest.mark.filterwarnings("ignore:Could not synchronise")
@pytest.mark.unless_different("quotas")
@pytest.mark.parametrize("mode", ["copy", "rw"])
def test_changes_name_a_directory_that_is_too_deep(make, tmp_path, mode):
    sb = make(mounts=[Mount(tmp_path, "/workspace", mode)])
    sb.shell(f"mkdir -p {'d/' * 205}; touch {'d/' * 205}file").check()
    with pytest.raises(OSError, match=r"nested 200 deep.*/d/d/d") as caught:
        sb.changes()
    assert caught.value.errno == errno.ENAMETOOLONG


INSERT = """
import sqlite3
database = sqlite3.connect("{}", isolation_level=None)
database.execute("insert into t values (2)")
database.close()
"""


def wal_database(path):
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript("pragma journal_mode=wal; create table t (n); insert into t values (1)")
    return contextlib.closing(database)


def test_a_shared_database_keeps_its_rows_or_the_caller_is_warned(make, tmp_path):
    project = plant(tmp_path / "project", {"locked": "", "plain": "x" * 512})
    with wal_database(project / "closed"), wal_database(project / "hidden"):
        pass
    with wal_database(project / "open") as database, open(project / "locked", "w") as locked:
        fcntl.lockf(locked, fcntl.LOCK_EX)
        with warned() as texts:
            sb = make(mounts=[Mount(project, "/data", "rw", exclude=["hidden"])])
        if "file_locks" in sb.describe().not_covered:
            (text,) = texts
            assert (
                f"locks, so a database that both have open can lose rows or be corrupted: {project}" in text
            )
            assert f": {project}/closed, {project}/locked, {project}/open. " in text
            return
        sb.run(INSERT.format("/data/open")).check()
        database.execute("insert into t values (3)")
        with contextlib.closing(sqlite3.connect(project / "open")) as second:
            assert (second.execute("select sum(n) from t").fetchone(), texts) == ((6,), [])


@pytest.mark.unless_different("paths")
def test_a_database_that_is_mounted_without_its_log_gets_a_warning(make, tmp_path):
    with wal_database(tmp_path / "db"), pytest.warns(UserWarning, match="can lose rows"):
        make(mounts=[Mount(tmp_path / "db", "/db", "rw")])


@pytest.mark.filterwarnings("ignore:.*can lose rows")
@pytest.mark.parametrize("mode", ["copy", "rw"])
def test_reading_the_callers_database_keeps_the_callers_lock(make, tmp_path, mode):
    """Without it, the next process to close the database deletes the log that the caller writes to."""
    with wal_database(tmp_path / "db"):
        sb = make(
            mounts=[Mount(tmp_path, "/workspace/a", mode), Mount(tmp_path / "db", "/workspace/db", mode)]
        )
        sb.files.upload(tmp_path, "b")
        descriptors = census.descriptors()
        sb.files.upload(tmp_path / "db", "c")
        sb.files.download("b", tmp_path)
        assert census.descriptors() <= descriptors
        subprocess.run([sys.executable, "-c", INSERT.format(tmp_path / "db")], check=True)
        assert (tmp_path / "db-wal").exists()
    sb.files.upload(tmp_path / "db", "c")
    assert not lock_keeping._set_aside
