"""Programs size themselves to the limits, and not to the host."""

import os

import pytest

from isolate import Limits

pytestmark = pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning")

MIB = 2**20
NODE = "const os = require('os'); console.log(os.totalmem() >> 20, os.availableParallelism?.() ?? 1)"


def memory_as_seen(sb, limit):
    """In MiB. A kernel of the sandbox's own has some memory for itself."""
    return pytest.approx(limit, rel=0.25) if sb.describe().kernel == "dedicated" else limit


def total_memory(sb):
    return int(sb.exec(["free", "-m"]).check().stdout.splitlines()[1].split()[1])


@pytest.mark.unless_different("sizing")
def test_programs_see_the_limits(make):
    sb = make(limits=Limits(cpus=1, memory="512MiB"))
    assert sb.shell("nproc; getconf _NPROCESSORS_ONLN").check().stdout == "1\n1\n"
    assert sb.run("import os; os.cpu_count(), len(os.sched_getaffinity(0))").check().value == (1, 1)
    memory, cores = map(int, sb.exec(["node", "-e", NODE]).check().stdout.split())
    assert (total_memory(sb), cores) == (memory_as_seen(sb, 512), 1)
    assert memory == memory_as_seen(sb, 512)
    assert sb.shell("echo $JAVA_TOOL_OPTIONS").stdout == f"-XX:MaxRAM={512 * MIB}\n"


@pytest.mark.unless_different("sizing")
def test_so_do_those_that_ask_the_cgroup(make):
    sb = make(limits=Limits(cpus=0.5, memory="512MiB"))
    if sb.describe().kernel == "dedicated":
        pytest.skip("the machine itself has that size")
    names = ("memory.max", "memory/memory.limit_in_bytes", "cpu.max", "cpu/cpu.cfs_quota_us")
    seen = sb.exec(["cat", *(f"/sys/fs/cgroup/{name}" for name in names)]).check().stdout
    assert seen.splitlines() == [str(512 * MIB), str(512 * MIB), "50000 100000", "50000"]
    # As a program does, by the cgroups that it is in.
    script = """for top in "" /memory; do for own in $(cut -d: -f3 /proc/self/cgroup); do
        cat "/sys/fs/cgroup$top$own"/memory.{max,limit_in_bytes}; done; done"""
    result = sb.exec(["bash", "-c", script])
    assert set(result.stdout.split()) == {str(512 * MIB)}
    assert "denied" not in result.stderr


@pytest.mark.unless_different("sizing")
def test_the_default_limit_shows_too_and_leaves_every_core(sb):
    assert total_memory(sb) <= 2048 * (1.25 if sb.describe().kernel == "dedicated" else 1)
    assert int(sb.exec(["nproc"]).stdout) >= min(len(os.sched_getaffinity(0)), 2)
    assert sb.shell("echo $JAVA_TOOL_OPTIONS").stdout == "\n"


def test_a_limit_beyond_the_host_promises_no_more_than_there_is(make):
    sb = make(limits=Limits(cpus=os.cpu_count() + 1, memory="4096GiB"))
    assert sb.run("import os; os.cpu_count()").value <= max(os.cpu_count(), 2)
    assert total_memory(sb) * MIB <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 1.25


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one core")
def test_sandboxes_spread_over_the_cores(make):
    sandboxes = [make(limits=Limits(cpus=1)) for _ in range(2)]
    if sandboxes[0].describe().kernel == "dedicated":
        pytest.skip("each machine numbers its own cores")
    first, second = (sb.run("import os; list(os.sched_getaffinity(0))").check().value for sb in sandboxes)
    assert first != second
