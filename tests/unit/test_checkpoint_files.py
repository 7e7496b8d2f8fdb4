import os
import stat
import subprocess
import sys

import pytest

from isolate import BackendUnavailableError
from isolate.backends.support.checkpoint_files import CheckpointFiles

CONTENT = b"start" + bytes(4 << 20) + b"end"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/checkpoints"


def keeping(content):
    saved_files = CheckpointFiles()
    with saved_files.inbox() as inbox, open(f"/proc/self/fd/{inbox}/pages", "wb", buffering=0) as runtimes:
        runtimes.write(content)
        saved_files.keep("pages", inbox)
        os.pwrite(runtimes.fileno(), b"later", 0)
    return saved_files, saved_files.binds()["pages"].source


def test_a_kept_file_is_a_private_sparse_copy_that_goes_with_its_checkpoint(cache):
    saved_files, path = keeping(CONTENT)
    with open(path, "rb") as file:
        assert file.read() == CONTENT
    assert os.stat(path).st_blocks * 512 < len(CONTENT) / 2
    assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
    del saved_files
    assert not os.listdir(cache)


def test_a_changed_file_is_refused_even_with_its_size_and_times_put_back():
    saved_files, path = keeping(b"pages")
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:  # the kernel's clock is coarse
        os.chmod(path, 0o644)
        with open(path, "r+b") as file:
            file.write(b"P")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BackendUnavailableError, match="has been changed"):
        saved_files.binds()


def test_a_runtime_cannot_have_a_link_a_fifo_or_too_large_a_file_kept(tmp_path):
    saved_files = CheckpointFiles()
    (tmp_path / "canary").write_text("canary")
    with saved_files.inbox() as inbox:
        os.symlink(tmp_path / "canary", "link", dir_fd=inbox)
        os.mkfifo("fifo", dir_fd=inbox)
        with open(f"/proc/self/fd/{inbox}/large", "wb") as file:
            file.truncate(11)
        for name in ("link", "fifo", "large"):
            with pytest.raises(OSError, match=name):
                saved_files.keep(name, inbox, 10)
    assert saved_files.binds() == {}


def test_what_a_killed_owner_left_is_swept_and_what_a_live_one_has_is_not(cache):
    saved_files, path = keeping(b"pages")
    script = f"import os, {CheckpointFiles.__module__} as m; kept = m.CheckpointFiles(); os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(os.listdir(cache)) == 2
    CheckpointFiles()
    assert (os.listdir(cache), saved_files.is_intact) == ([os.path.basename(os.path.dirname(path))], True)
