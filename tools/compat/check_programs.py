"""Debian's programs print the same inside as outside, and size themselves to the limits."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from isolate import Limits
from tests.host import CHECKOUT
from tests.waiting import seconds
from tools.runner import SYSTEM_PATH

from .programs import JOBS
from .runs import OWN_NETWORK

MIB = 2**20

pytestmark = [
    pytest.mark.timeout(seconds(600)),
    pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning"),
]


def command(name):
    return ["bash", "-e", "-o", "pipefail", "-c", JOBS[name].script]


@functools.cache
def outside(name):
    """With only a loopback, and with installs kept in a home directory of its own."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "work").mkdir()
        env = {
            "HOME": home,
            "USER": "someone",
            "LANG": "C.UTF-8",
            "GEM_HOME": home,
            "NPM_CONFIG_PREFIX": home,
        }
        env["PATH"] = f"{SYSTEM_PATH}:{home}/bin"
        done = subprocess.run(
            [*OWN_NETWORK, *command(name)],
            cwd=f"{home}/work",
            env=env,
            input="",
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, f"it fails outside: {done.stderr[-2000:]}"
    assert done.stdout
    return done.stdout


def listed_differences():
    """By job: where the manual says that it differs."""
    section = (CHECKOUT / "docs/reliability.md").read_text().partition("### Programs that differ")[2]
    return dict(re.findall(r"(?m)^\| `(.+?)` \| (.+?) \|", section.partition("\n#")[0]))


@pytest.mark.parametrize("name", JOBS)
def test_a_job(make, name):
    expected, sb = outside(name), make()
    result = sb.exec(command(name))
    where = listed_differences().get(name, "")
    is_listed = where == "All" or f"`{sb.describe().backend}`" in where
    if is_listed:
        assert not result.ok or result.stdout != expected, "it no longer differs"
        pytest.xfail(f"a listed difference: {result.stderr[-200:]}")
    assert result.check().stdout == expected


@pytest.fixture
def small(make):
    return make(limits=Limits(cpus=1, memory="512MiB"))


def test_duckdb_sizes_itself(small):
    query = "select current_setting('threads'), current_setting('memory_limit')"
    threads, memory = small.run(f"import duckdb; duckdb.sql({query!r}).fetchall()[0]").check().value
    assert (threads, memory) == (1, "409.5 MiB")


def test_the_jvm_sizes_itself(small):
    figures = (
        'Runtime r = Runtime.getRuntime(); System.out.print(r.availableProcessors() + " " + r.maxMemory());'
    )
    small.files.write_text("A.java", f"class A {{ public static void main(String[] a) {{ {figures} }} }}")
    cores, heap = map(int, small.exec(["java", "A.java"]).check().stdout.split())
    assert cores == 1
    assert 64 * MIB < heap <= 256 * MIB


def test_node_sizes_its_heap(small):
    script = "require('v8').getHeapStatistics().heap_size_limit"
    assert int(small.exec(["node", "-p", script]).check().stdout) <= 512 * MIB
