"""Threads, tasks, and `AsyncSandbox`."""

import asyncio
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import AsyncSandbox, Sandbox, SandboxClosedError
from tests.conformance.sleepers import Sleeper
from tests.waiting import seconds

# It ends only if all `count` of its kind run at once.
MEET = "touch ~/{place}-{n}; until set -- ~/{place}-*; [ $# = {count} ]; do sleep 0.05; done; echo {n}"


@pytest.fixture(scope="module")
def asb(backend):
    """One `AsyncSandbox`, which each test uses from a loop of its own."""
    sandbox = AsyncSandbox(backend)
    yield sandbox
    asyncio.run(sandbox.close())


def test_commands_of_many_threads_run_side_by_side(sb):
    def meet(n):
        return sb.shell(MEET.format(place="threads", n=n, count=4), timeout=seconds(30)).stdout

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(meet, range(4))) == ["0\n", "1\n", "2\n", "3\n"]


def test_cells_of_many_threads_take_turns(sb):
    def add(n):
        code = "seen = total; print(n); time.sleep(0.001); total = seen + 1; input()"
        result = sb.run(code, variables={"n": n}, input=f"in {n}")
        return result.stdout, result.value

    sb.run("import time; total = 0")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(add, range(40))) == [(f"{n}\n", f"in {n}") for n in range(40)]
    assert sb.run("total").value == 40


def test_a_cell_that_times_out_in_the_queue_never_runs_and_harms_no_other(sb, tmp):
    begun = threading.Event()
    code = f"import os, time; print()\nwhile not os.path.exists('{tmp}/turn'): time.sleep(0.01)\n'done'"
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(sb.run, code, on_stdout=lambda text: begun.set(), timeout=seconds(30))
        assert begun.wait(seconds(20))
        queued = sb.run("jumped_the_queue = 1", timeout=0.1)
        sb.shell(f"touch {tmp}/turn")
        assert first.result().value == "done"
    assert (queued.reason, queued.state_lost) == ("timeout", False)
    assert sb.run("'jumped_the_queue' in globals()").value is False


def test_started_in_a_worker_thread_and_used_in_a_running_loop_after_it_ended(backend):
    async def serve():
        with ThreadPoolExecutor(2) as pool:
            starts = [pool.submit(sandbox.run, f"v{n} = {n}") for n in (1, 2)]
            await asyncio.gather(*map(asyncio.wrap_future, starts))
        return sandbox.run("v1 + v2").value

    sandbox = Sandbox(backend)
    try:
        assert asyncio.run(serve()) == 3
    finally:
        sandbox.close()


def test_the_async_class_has_the_same_members():
    names = {name for name in dir(Sandbox) if not name.startswith("_")}
    assert names == {name for name in dir(AsyncSandbox) if not name.startswith("_")}
    for name in names:
        plain, awaitable = getattr(Sandbox, name), getattr(AsyncSandbox, name)
        if callable(plain):
            assert inspect.iscoroutinefunction(awaitable)
            assert str(inspect.signature(plain)) == str(inspect.signature(awaitable)).replace("Async", "")


def test_async_calls(asb):
    heard = []

    async def listen(text):
        await asyncio.sleep(0)
        heard.append(text)

    async def main():
        assert (await asb.run("x = 6; print('hi'); x * 7", on_stdout=listen)).value == 42
        assert (await asb.exec(["cat"], input=bytes(3 << 20))).stdout_bytes == bytes(3 << 20)
        assert (await asb.shell("sleep 300", timeout=0.2)).reason == "timeout"
        await asb.reset()
        assert (await asb.run("x")).error.name == "NameError"
        async with await asb.spawn(["cat"]) as cat:
            await cat.stdin.write(b"a\nb\n")
            await cat.stdin.close()
            assert [line async for line in cat.stdout] == [b"a\n", b"b\n"]
            assert await cat.wait() == 0

    asyncio.run(main())
    assert "".join(heard) == "hi\n"


def test_tasks_run_side_by_side(asb):
    async def main():
        scripts = (MEET.format(place="tasks", n=n, count=4) for n in range(4))
        return await asyncio.gather(*(asb.shell(script, timeout=seconds(30)) for script in scripts))

    assert [result.stdout for result in asyncio.run(main())] == ["0\n", "1\n", "2\n", "3\n"]


@pytest.mark.parametrize("wait", ["time.sleep(300)", "while True: os.write(1, bytes(65536))"])
def test_cancelling_a_task_ends_its_call(asb, wait):
    async def main():
        begun = asyncio.Event()
        await asb.run("import os, subprocess, time; kept = 1")
        code = f"child = subprocess.Popen({Sleeper().argv}); print()\n{wait}"
        task = asyncio.create_task(asb.run(code, on_stdout=lambda text: begun.set()))
        await begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await asb.run("kept, child.poll()")

    assert asyncio.run(main()).value == (1, -9)


def test_closing_ends_the_calls_under_way(backend):
    async def main():
        begun = asyncio.Event()
        async with AsyncSandbox(backend) as sandbox:
            task = asyncio.create_task(sandbox.shell("echo; sleep 300", on_stdout=lambda text: begun.set()))
            await begun.wait()
        assert not sandbox.alive
        with pytest.raises(SandboxClosedError):
            await task

    asyncio.run(main())


def test_a_signals_handler_can_use_the_sandbox_while_its_thread_reads_an_answer(sb, monkeypatch):
    monkeypatch.setattr("isolate.session.calls.call._QUICK", 0.3)
    answers = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: answers.append(sb.shell("echo 42; touch handled")))
    timer = threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGUSR1])
    try:
        timer.start()
        sb.shell("until rm handled 2> /dev/null; do sleep 0.02; done").check()
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert [(answer.stdout, answer.reason) for answer in answers] == [("42\n", "exit")]
