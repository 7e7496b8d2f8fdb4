"""Timeouts, CPU time and Ctrl-C: each ends all that the call started, and nothing else."""

import signal
import threading
import time

import pytest

from tests.conformance.sleepers import Sleeper
from tests.waiting import seconds, time_to_get_going


@pytest.fixture
def soon(sb):
    return time_to_get_going(sb)


@pytest.fixture
def warm(sb):
    """The shared sandbox with a variable to keep, and with slow imports out of the way."""
    sb.run("import asyncio, os, signal, subprocess, threading, time, traceback; kept = 1").check()
    return sb


def test_a_command_times_out_with_its_output_and_without_its_children(sb, soon):
    sleeper = Sleeper()
    script = f"trap '' TERM INT; (setsid {sleeper} &); {sleeper} & printf so-far; wait"
    result = sb.shell(script, timeout=soon)
    assert (result.reason, result.stdout, result.ok, result.state_lost) == ("timeout", "so-far", False, False)
    assert soon <= result.usage.wall_time < soon + seconds(4)
    assert f"Timed out after {soon:g} s" in str(result)
    assert sleeper.count(sb) == 0


@pytest.mark.parametrize(
    "code",
    [
        "time.sleep(300)",
        "while True: pass",
        "await asyncio.sleep(300)",
        "asyncio.run(asyncio.sleep(300))",
        "subprocess.run(f'(setsid {sleeper} &); {sleeper}', shell=True)",
        "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(300)",
    ],
)
def test_a_cell_times_out_and_keeps_its_state(warm, code, soon):
    sleeper = Sleeper()
    result = warm.run(f"print('so far', end='')\n{code}", variables={"sleeper": str(sleeper)}, timeout=soon)
    assert (result.reason, result.stdout, result.state_lost) == ("timeout", "so far", False)
    assert result.error.name == "TimeoutError"
    assert "line 2" in result.error.traceback
    assert warm.run("kept + 1").value == 2
    assert sleeper.count(warm) == 0


def test_a_timeout_ends_the_cells_threads_and_tasks(warm, soon):
    code = """
def spin():
    while True: time.sleep(0.01)
thread = threading.Thread(target=spin); thread.start()
task = asyncio.create_task(asyncio.sleep(300))
await asyncio.sleep(300)
"""
    assert warm.run(code, timeout=soon).reason == "timeout"
    assert warm.run("thread.join(10); thread.is_alive(), task.cancelled()").value == (False, True)


def test_an_earlier_cell_cannot_switch_interrupts_off(warm, soon):
    warm.run("signal.signal(signal.SIGINT, signal.SIG_IGN)")
    assert not warm.run("time.sleep(300)", timeout=soon).state_lost


def test_an_uninterruptible_cell_is_replaced(warm, soon):
    """It also replaces each child that is killed."""
    sleeper = Sleeper()
    code = f"signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: os.system('{sleeper}')"
    result = warm.run(code, timeout=soon)
    assert (result.reason, result.state_lost) == ("timeout", True)
    assert "variables and imports are gone" in str(result)
    assert warm.run("'kept' in globals()").value is False
    assert sleeper.count(warm) == 0


def test_a_timeout_ends_processes_that_keep_replacing_themselves(sb, tmp, soon):
    """Eight chains, each a few processes at a time, which end by themselves once the file has gone."""
    code = """
import os, time
for _ in range(3): os.fork()
while os.path.exists(__file__):
    os.utime(__file__)
    if os.fork(): os._exit(0)
    time.sleep(0.01)
"""
    sb.files.write_text(f"{tmp}/chains", code)
    try:
        assert sb.shell(f"python {tmp}/chains; sleep 300", timeout=soon).reason == "timeout"
        assert sb.shell("touch -d @0 chains; sleep 0.2; stat -c %Y chains", cwd=tmp).stdout == "0\n"
    finally:
        sb.files.remove(f"{tmp}/chains")


def test_a_timeout_spares_what_other_calls_started(warm):
    sleeper = Sleeper()
    for _ in range(3):
        warm.run("pass")  # after which the agent goes by an earlier listing of the processes
    pids = [
        warm.run("subprocess.Popen(argv).pid", variables={"argv": sleeper.argv}).value,
        int(warm.run(f"os.system('{sleeper} & echo $!')").stdout),
        int(warm.shell(f"{sleeper} & echo $!").stdout),
    ]
    with warm.spawn(sleeper.argv):
        assert (
            warm.run("subprocess.run('sleep 300 & sleep 300', shell=True)", timeout=0.2).reason == "timeout"
        )
        assert warm.run("while True: pass", fresh=True, timeout=0.2).reason == "timeout"
        assert sleeper.count(warm) == 4
    warm.exec(["sh", "-c", 'kill "$@"', "kill", *map(str, pids)]).check()


def test_a_timeout_that_comes_before_the_code_has_begun(sb):
    sb.reset()
    for arguments in ({}, {"fresh": True}):
        result = sb.run("while True: pass", timeout=0.0001, **arguments)
        assert (result.reason, result.state_lost) == ("timeout", False)
    assert sb.run("1 + 1").value == 2


def test_cpu_time_counts_work_and_not_waiting(warm):
    budget = seconds(0.3)
    assert warm.run(f"time.sleep({budget * 1.5})", cpu_time=budget).ok
    result = warm.run("while True: pass", cpu_time=budget)
    assert (result.reason, result.state_lost) == ("cpu", False)
    assert budget * 0.8 < result.usage.cpu_time < budget + seconds(1)
    assert "`cpu_time`" in str(result)
    # What earlier cells used is not held against this one.
    assert warm.run("time.sleep(0.1); kept", cpu_time=budget).value == 1


@pytest.mark.parametrize(
    "script",
    [
        "(setsid sh -c 'while :; do :; done' &); sleep 300",
        "while :; do sh -c 'i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done'; done",
    ],
    ids=["detached", "short-lived"],
)
def test_cpu_time_counts_children(sb, script):
    assert sb.shell(script, cpu_time=seconds(0.3), timeout=seconds(20)).reason == "cpu"


def press_ctrl_c(delay):
    timer = threading.Timer(delay, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    timer.start()
    return timer


@pytest.fixture
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_ends_the_call_and_keeps_the_state(warm):
    sleeper = Sleeper()
    code = f"subprocess.Popen({sleeper.argv}); os.write(1, b'.'); time.sleep(300)"
    with pytest.raises(KeyboardInterrupt):
        warm.run(code, on_stdout=lambda text: press_ctrl_c(0.05))
    assert sleeper.count(warm) == 0
    assert warm.run("kept").value == 1


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_during_a_flood_leaves_the_sandbox_usable(warm):
    def flood(delay):
        timers = []
        warm.exec(
            ["cat", "-", "/dev/zero"],
            input=bytes(16 << 20),
            on_stdout=lambda text: timers or timers.append(press_ctrl_c(delay)),
        )

    for step in range(1, 9):
        with pytest.raises(KeyboardInterrupt):
            flood(step * 0.003)
    assert warm.run("kept").value == 1


def test_callbacks_get_output_while_the_code_runs(sb, tmp):
    code = r"""
import os, time
os.write(1, b"first \xc3"); os.write(2, b"error")
while not os.path.exists(heard): time.sleep(0.01)
os.write(1, b"\xa9 \xc3")
"""
    out, errors, heard = [], [], f"{tmp}/heard"

    def on_stdout(text):
        out.append(text)
        sb.files.write_text(heard, "")

    result = sb.run(
        code, variables={"heard": heard}, on_stdout=on_stdout, on_stderr=errors.append, timeout=seconds(20)
    )
    assert "".join(out) == result.stdout == "first é \ufffd"
    assert errors == ["error"]


def test_a_slow_callback_gets_everything_and_does_not_cause_a_timeout(sb, soon):
    sizes = []

    def dawdle(text):
        time.sleep(0.01 if sizes else soon * 2.2)
        sizes.append(len(text))

    assert sb.exec(["head", "-c", "500000", "/dev/zero"], on_stdout=dawdle, timeout=soon * 2).ok
    assert sum(sizes) == 500_000


def test_a_slow_callback_does_not_put_off_the_timeout(sb, soon):
    sleeper, gone = Sleeper(), []
    result = sb.shell(
        f"{sleeper} & echo; wait",
        on_stdout=lambda text: gone.append(sleeper.appears(sb, 0)),
        timeout=soon,
    )
    assert (result.reason, gone) == ("timeout", [True])


def test_a_callback_that_raises_ends_the_call(sb):
    async def coroutine(text):
        pass

    sleeper = Sleeper()
    with pytest.raises(ZeroDivisionError):
        sb.shell(f"{sleeper} & yes", on_stdout=lambda text: 1 / 0)
    with pytest.raises(TypeError, match="AsyncSandbox"):
        sb.shell(f"echo; {sleeper}", on_stdout=coroutine)
    assert sleeper.count(sb) == 0
