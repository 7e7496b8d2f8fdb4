"""Every limit, by whichever mechanism the host gives. Each load is bounded, in case its limit fails."""

import warnings

import pytest

from isolate import Limits, Sandbox, SandboxClosedError, WeakerIsolationWarning
from isolate.backends.base import WATCHDOG
from tests.host import memory_below
from tests.waiting import eventually, seconds, time_to_get_going

MIB = 1024 * 1024

# It pauses at the end, so that a watchdog cannot miss it.
ALLOCATE = """
import time
held = []
for _ in range(60):
    held.append(b"x" * (8 << 20))
    time.sleep(0.002)
time.sleep(20)
"""

# The share of the time in which it ran without a gap. gVisor's own CPU clock goes on while it is throttled.
BURN = """
import time
began = last = time.monotonic()
running = 0
while last < began + duration:
    sum(range(1000))
    now = time.monotonic()
    running += now - last if now - last < gap else 0
    last = now
running / (last - began)
"""


def test_memory(make):
    sandbox = make(limits=Limits(memory="128MiB"))
    assert sandbox.run("kept = 1; len(b'x' * (48 << 20))").value == 48 * MIB

    command = sandbox.exec(["python", "-c", ALLOCATE])
    assert (command.reason, command.exit_code, command.state_lost) == ("memory", 137, False)
    assert sandbox.run("kept").value == 1

    cell = sandbox.run(ALLOCATE)
    assert (cell.reason, cell.state_lost) == ("memory", True)
    assert "limits.memory is 128 MiB" in str(cell)
    assert sandbox.run("1 + 1").value == 2
    assert sandbox.shell("exit 1").reason == "exit"

    product = "import numpy; ones = numpy.ones((300, 300)); (ones @ ones)[0, 0]"
    assert sandbox.run(product).check().value == 300


def test_memory_is_a_total_over_processes(make):
    sandbox = make(limits=Limits(memory="128MiB"))
    hold = "python -c \"import time; held = b'x' * (50 << 20); time.sleep(20)\""
    assert sandbox.shell(f"for n in 1 2 3 4; do {hold} & done; wait -n").reason == "memory"
    assert sandbox.alive


def test_a_process_that_is_killed_for_memory_is_told_of_though_the_rest_goes_on(make):
    sandbox = make(limits=Limits(memory="128MiB"))
    result = sandbox.shell('python -c "$HOG" | cat; echo done', env={"HOG": ALLOCATE})
    assert (result.ok, result.stdout, result.to_dict()["out_of_memory"]) == (True, "done\n", True)
    assert "A process was killed" in result.hint
    assert "limits.memory" in result.to_text()
    after = sandbox.shell("exit 1")
    assert (after.out_of_memory, after.reason, after.hint) == (False, "exit", "")


def test_shared_memory_counts_once(make):
    share = """
import time
from multiprocessing.shared_memory import SharedMemory
shared = SharedMemory(create=True, size=140 << 20)
shared.buf[::4096] = bytes(140 << 8)
time.sleep(0.3)
"""
    sandbox = make(limits=Limits(memory="256MiB"))
    assert not sandbox.run(share).check().out_of_memory
    if sandbox.describe().limits["disk"]["mechanism"] == "tmpfs":  # else it is a file on the host's disk
        assert sandbox.run("held = b'x' * (140 << 20); time.sleep(20)").reason == "memory"


@pytest.mark.unless_different("quotas")
def test_processes(make):
    sandbox = make(limits=Limits(processes=16))
    threads = """
import threading
release, started = threading.Event(), []
try:
    for _ in range(100):
        thread = threading.Thread(target=release.wait)
        thread.start()
        started.append(thread)
finally:
    release.set()
    for thread in started: thread.join()
"""
    assert "limits.processes, which is 16" in str(sandbox.run(threads))
    assert 12 <= sandbox.run("len(started)").value <= 17
    forks = """
import subprocess
children = []
for _ in range(100): children.append(subprocess.Popen(["sleep", "300"]))
"""
    assert sandbox.run(forks).error.name == "BlockingIOError"
    # Even at the limit there is room to put things right.
    assert sandbox.exec(["true"]).ok
    assert not sandbox.files.exists("absent")
    assert 12 <= sandbox.run("len([(child.kill(), child.wait()) for child in children])").value <= 17
    assert sandbox.shell("echo a | cat").stdout == "a\n"


def test_a_fraction_of_a_cpu(make):
    sandbox = make(limits=Limits(cpus=0.25))
    # A longer gap is time off the CPU. It has to be shorter than another process's time slice.
    timing = {"duration": seconds(1.5), "gap": min(seconds(0.0003), 0.005)}
    assert 0.01 < sandbox.run(BURN, variables=timing).check().value < 0.4
    stopped = sandbox.run("while True: pass", timeout=0.3)
    assert (stopped.reason, stopped.state_lost) == ("timeout", False)


@pytest.mark.unless_different("quotas")
def test_disk_is_a_total_over_directories(make):
    sandbox = make(limits=Limits(disk="8MiB"))
    fill = "dd if=/dev/zero bs=1M count=5 status=none of="
    sandbox.shell(f"{fill}first").check()
    script = (
        f'for place in /tmp /var/tmp /dev/shm ~; do {fill}$place/more && echo "$place"; rm $place/more; done'
    )
    assert sandbox.shell(script).stdout == ""
    assert "limits.disk" in str(sandbox.shell(f"{fill}second"))
    sandbox.shell(f"rm first second && {fill}/tmp/more").check()


def test_output_and_the_default_timeout(make, sb):
    soon = time_to_get_going(sb)
    sandbox = make(limits=Limits(output=1000, timeout=soon))
    heard = []
    result = sandbox.shell("seq 20000; printf %1000s >&2", on_stdout=heard.append, timeout=None)
    everything = "".join(f"{n}\n" for n in range(1, 20001))
    assert (result.stdout, result.stderr) == (everything[:500] + everything[-500:], " " * 1000)
    assert (result.truncated, result.ok, "".join(heard)) == (True, True, everything)
    assert "limits.output" in str(result)
    assert not sandbox.shell("printf %1000s", timeout=None).truncated
    assert sandbox.exec(["seq", "20000"], max_output="1MiB", timeout=None).stdout == everything
    assert sandbox.shell("echo abcdefgh", max_output=4, timeout=None).stdout == "abh\n"

    value = sandbox.run("'x' * 100_000", timeout=None)
    assert (value.value, value.truncated, value.ok) == (None, True, True)
    error = sandbox.run(r"raise ValueError('\ud800' * 4000)", timeout=None)
    assert (error.reason, error.truncated, error.state_lost) == ("exception", True, False)

    assert sandbox.exec(["sleep", str(soon + 0.1)], timeout=None).ok
    with memory_below(10 * MIB):
        flood = sandbox.shell("echo head; yes")
    assert (flood.reason, flood.truncated, len(flood.stdout)) == ("timeout", True, 1000)
    assert flood.stdout.startswith("head\ny\n")


def test_lifetime(make, sb):
    sandbox = make(limits=Limits(lifetime=2 * time_to_get_going(sb)))
    result = sandbox.shell("echo so far; sleep 300")
    assert (result.reason, result.stdout, result.state_lost) == ("timeout", "so far\n", True)
    assert not sandbox.alive
    with pytest.raises(SandboxClosedError, match=r"limits\.lifetime"):
        sandbox.run("1")


def test_lifetime_runs_out_while_idle(make, sb):
    sandbox = make(limits=Limits(lifetime=2 * time_to_get_going(sb)))
    assert eventually(lambda: not sandbox.alive)


@pytest.mark.parametrize("named", [{}, {"memory": "2GiB", "cpus": 2}], ids=["defaults", "set"])
def test_a_limit_that_was_set_and_is_only_watched_warns_once(backend, named):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Sandbox(backend, limits=Limits(**named)) as sandbox:
            sandbox.run("1").check()
            mechanisms = sandbox._core._running.guest.mechanisms
    watched = [name for name in named if mechanisms[name] == WATCHDOG]
    messages = [str(warning.message) for warning in caught if warning.category is WeakerIsolationWarning]
    assert len(messages) == bool(watched)
    assert all(f"limits.{name}" in messages[0] for name in watched)


def test_input_past_a_limit_is_refused_and_nothing_is_lost(make):
    sb = make(limits=Limits(memory="256MiB", disk="4MiB", output="8KiB"))
    sb.run("kept = 1")
    for words, call in {
        "may take 32 MiB": lambda: sb.run("#" * (33 << 20)),
        "more than 10000000 items": lambda: sb.run("x", variables={"x": [0] * 10_000_001}),
        "cannot hold a NUL": lambda: sb.shell("echo a\0b"),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    before = sb.files.list(sb._core.plan.tmp)  # the way to the caller's Python, if that lies there
    with pytest.raises(OSError, match=r"No space|too large"):
        sb.shell("#" * (5 << 20))
    assert sb.files.list(sb._core.plan.tmp) == before
    fits, passes = (sb.run(f"[None] * {count}") for count in (1024, 1025))
    assert (len(fits.value), passes.value, passes.truncated, sb.run("kept").value) == (1024, None, True, 1)
