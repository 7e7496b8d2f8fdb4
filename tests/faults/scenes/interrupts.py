"""Ctrl-C, cancellation and forks of the caller."""

import asyncio
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from isolate import AsyncSandbox, Pool, Sandbox, SandboxClosedError
from tests import census, host
from tests.faults.points import Point, naming, spread
from tests.waiting import eventually, seconds

from . import life


def _press():
    signal.raise_signal(signal.SIGINT)


def _interrupted(step, sb, number):
    """Ctrl-C is neither lost nor turned into something else."""
    point, raised = Point(number, _press), False
    try:
        with point:
            step(sb)
    except KeyboardInterrupt:
        raised = True
    assert raised == point.struck
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return raised


def _assert_idle(sb):
    assert sb.run("kept").value == 1
    assert eventually(lambda: not sb._core._running.connection._multiplexer.channels), (
        "a call was left running"
    )
    life.assert_no_file_is_half_written()


def ctrl_c_in_calls(backend, rounds):
    with Sandbox(backend) as sb:
        sb.run("kept = 1")
        life.call(sb)
        descriptors, struck = census.descriptors(), 0
        with Point() as point:
            life.call(sb)
        for number in spread(point.passed, rounds):
            with naming(number):
                struck += _interrupted(life.call, sb, number)
                _assert_idle(sb)
                assert census.descriptors() == descriptors
    assert struck


def ctrl_c_at(backend, moment, rounds):
    life.assert_another_works(backend)
    life.live(Sandbox(backend), moment, point := Point())
    descriptors, struck = census.descriptors(), 0
    for number in spread(point.passed, rounds):
        with naming(number):
            sb = Sandbox(backend)
            if moment == "close":
                life.start(sb)
            struck += _interrupted(getattr(life, moment), sb, number)
            if sb.alive:  # it came before the operation had begun, or when it was over
                assert sb.run("6 * 7").value == 42
                sb.close()
            census.assert_nothing_remains(backend, sb.id, descriptors)
    assert struck


class _Stuck:
    name = "stuck"

    def launch(self, plan, cleanup):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(seconds(60))
        raise AssertionError("Ctrl-C was held back for good")


def ctrl_c_in_a_step_that_never_ends(backend):
    with contextlib.suppress(KeyboardInterrupt):
        Sandbox(_Stuck()).run("1")


async def _live(sb):
    async with sb:
        await _call(sb)


async def _call(sb):
    life.TARGET.write_bytes(life.OLD)
    assert (await sb.run("len(big)", variables={"big": life.NEW})).value == len(life.NEW)
    assert (await sb.shell("tee file", input=life.NEW)).stdout_bytes == life.NEW
    await sb.files.download("file", life.TARGET)


async def _cancelled(work, number, *, twice=False):
    task = asyncio.create_task(work)

    def cancel():
        loop = task.get_loop()
        if twice:  # not from here, since the point may lie inside the loop's own work on its timers
            loop.call_soon(loop.call_later, 0.001, task.cancel)
        loop.call_soon(task.cancel)

    with Point(number, cancel) as point:
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return point.passed, task.cancelled()


def cancel(backend, rounds):
    async def whole_lives():
        await _live(AsyncSandbox(backend))
        count, _ = await _cancelled(_live(AsyncSandbox(backend)), -1)
        descriptors, struck = census.descriptors(), 0
        for round, number in enumerate(spread(count, rounds)):
            with naming(number):
                sb = AsyncSandbox(backend)
                struck += (await _cancelled(_live(sb), number, twice=round % 2))[1]
                census.assert_nothing_remains(backend, sb.id, descriptors)
                life.assert_no_file_is_half_written()
        assert struck

    async def calls():
        async with AsyncSandbox(backend) as sb:
            await sb.run("kept = 1")
            count, _ = await _cancelled(_call(sb), -1)
            for round, number in enumerate(spread(count, 3 * rounds)):
                with naming(number):
                    await _cancelled(_call(sb), number, twice=round % 2)
                    assert (await sb.run("kept")).value == 1
                    assert eventually(lambda: not sb._core._running.connection._multiplexer.channels)
                    life.assert_no_file_is_half_written()

    asyncio.run(whole_lives())
    asyncio.run(calls())


def _as_a_fork(backend, inherited):
    """Whatever lock another thread held at the fork, nothing hangs."""
    signal.alarm(int(seconds(60)))
    with contextlib.suppress(SandboxClosedError):
        assert inherited.run("6 * 7").value == 42  # if it had not begun to start, it is the fork's own
    inherited.close()
    life.assert_another_works(backend)


def fork(backend, moment, rounds):
    """One thread is held at a point, while another forks."""
    life.assert_another_works(backend)
    life.live(Sandbox(backend), moment, point := Point())
    ours = census.helpers()

    def hold(reached, release):
        reached.set()
        release.wait()

    for number in spread(point.passed, rounds):
        sb, reached, release = Sandbox(backend), threading.Event(), threading.Event()
        held = Point(number, functools.partial(hold, reached, release))
        with naming(number), ThreadPoolExecutor(1) as pool:
            lived = pool.submit(life.live, sb, moment, held)
            lived.add_done_callback(lambda _, reached=reached: reached.set())
            reached.wait()
            wait, go = os.pipe()
            if not (pid := os.fork()):
                _fork_main(wait, functools.partial(_as_a_fork, backend, sb))
            # The fork holds a copy of every descriptor, and that must not hold the parent up.
            release.set()
            try:
                lived.result(seconds(60))
                census.assert_nothing_remains(backend, sb.id, spared=[pid])
            finally:
                os.write(go, b".")
                status = os.waitpid(pid, 0)[1]
            os.close(wait), os.close(go)
            assert status == 0, status
            assert eventually(lambda: census.helpers() <= ours)
            census.assert_nothing_remains(backend, sb.id)
            assert all(map(host.is_running, ours)), "the fork took its parent's helpers along"


def fork_with_a_pool(backend):
    def refused():
        signal.alarm(int(seconds(60)))
        for use in (lambda: pool.sandbox().__enter__()), (lambda: list(pool.map(Sandbox.run, ["1"]))):
            with contextlib.suppress(SandboxClosedError):
                use()
                raise AssertionError("the fork was given its parent's sandbox")
        pool.close()

    with Pool(1, backend=backend) as pool:
        assert next(iter(pool.map(Sandbox.run, ["6"]))).value == 6
        wait, go = os.pipe()
        os.write(go, b".")
        if not (pid := os.fork()):
            _fork_main(wait, refused)
        assert os.waitpid(pid, 0)[1] == 0
        assert next(iter(pool.map(Sandbox.run, ["7"]))).value == 7


def _fork_main(wait, work):
    import atexit

    try:
        os.read(wait, 1)
        work()
        atexit._run_exitfuncs()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
