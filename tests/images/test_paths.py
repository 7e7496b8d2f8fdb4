import os

import pytest

from isolate import BackendUnavailableError
from isolate.host.paths import cache_directory


def test_where_the_cache_is(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_directory() == cache
    monkeypatch.delenv("ISOLATE_CACHE")
    assert cache_directory() == tmp_path / "xdg/isolate"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_directory() == tmp_path / ".cache/isolate"


def test_it_is_private(cache):
    assert cache_directory().stat().st_mode & 0o777 == 0o700
    cache.chmod(0o755)
    assert cache_directory().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o1707])
def test_a_link_is_judged_by_its_target(tmp_path, cache, mode):
    (tmp_path / "target").mkdir(0o700)
    cache.symlink_to("target")
    assert cache_directory() == cache
    cache.chmod(mode)
    with pytest.raises(BackendUnavailableError, match="writable by other users"):
        cache_directory()


def test_another_users_directory_is_refused(cache, monkeypatch):
    cache.mkdir(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    with pytest.raises(BackendUnavailableError, match="belongs to another user"):
        cache_directory()


def test_a_file_is_refused(cache):
    cache.touch()
    with pytest.raises(BackendUnavailableError, match="not a directory"):
        cache_directory()
