import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from isolate.session.installs import wheel_cache

SIZE = 1000


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(wheel_cache, "_MOST_BYTES", 3 * SIZE)
    return tmp_path / "cache/wheels/v1"


@pytest.fixture
def install(tmp_path):
    """Get the wheel with this number as an install does. Returns whether the cache had it."""

    def install(number, size=SIZE):
        content, work = bytes([number]) * size, Path(tempfile.mkdtemp(dir=tmp_path))
        cached = wheel_cache.copy_out(hashlib.sha256(content).hexdigest(), work)
        if not (wheel := cached):
            (wheel := work / f"{number}.whl").write_bytes(content)
            wheel_cache.add([wheel], work)
        assert wheel.read_bytes() == content
        return bool(cached)

    return install


def names(home):
    return sorted(wheel.stem for wheel in home.glob("*/*"))


def test_the_least_recently_used_wheel_goes(install, home):
    for number in 1, 2, 3:
        assert not install(number)
        os.utime(next(home.glob(f"*/{number}.whl")).parent, (number, number))
    assert install(1)
    install(4)
    assert names(home) == ["1", "3", "4"]


def test_a_wheel_that_could_never_fit_displaces_nothing(install, home):
    install(1)
    install(2, 4 * SIZE)
    assert names(home) == ["1"]


def test_a_damaged_wheel_is_replaced(install, home):
    install(1)
    next(home.glob("*/*")).write_bytes(b"")
    assert [install(1), install(1)] == [False, True]


def test_installs_that_evict_each_others_wheels_all_get_theirs(install, home):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(install, [number % 7 for number in range(200)]))
    assert len(names(home)) <= 3
