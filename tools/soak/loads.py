"""The work. Each function checks every answer."""

import asyncio
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from isolate import AsyncSandbox, Limits, Sandbox

AT_ONCE = 16

# Each is bounded, and harmless if its limit fails.
_AT_THE_LIMITS = {
    "output": "timeout 2 yes",
    "memory": "python -c 'x = bytearray(300 << 20)'",
    # It stays until its children go, since a limit that is held by polling lets a short burst pass.
    "processes": "python -c 'import os, time\nall(os.fork() for _ in range(99)); time.sleep(1)'",
    "disk": "head -c 100M /dev/zero > big; status=$?; rm big; exit $status",
    "cpus": "timeout 2 sh -c 'while :; do :; done'",
}


def in_threads(work, count):
    """Call `work(index, stopping)` in each. The first error sets that event, so that it is raised soon."""
    stopping = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        try:
            for done in as_completed([pool.submit(work, index, stopping) for index in range(count)]):
                done.result()
        finally:
            stopping.set()


def from_threads(backend, count, note):
    """`note` gets each sandbox's id."""

    def use(first, stopping):
        for number in range(first, count, AT_ONCE):
            if stopping.is_set():
                return
            with Sandbox(backend) as sb:
                note(sb.id)
                assert sb.run("n * 2", variables={"n": number}).check().value == number * 2
                if number % 10 == 0:
                    sb.files.write_text("file", sb.id)
                    assert sb.shell("sleep 300 & cat file").check().stdout == sb.id

    in_threads(use, AT_ONCE)


def from_asyncio(backend, count, note):
    async def use(first):
        for number in range(first, count, AT_ONCE):
            async with AsyncSandbox(backend) as sb:
                note(sb.id)
                assert (await sb.run("n * 2", variables={"n": number})).check().value == number * 2
                if number % 10 == 0:
                    await sb.files.write_text("file", sb.id)
                    assert (await sb.shell("sleep 300 & cat file")).check().stdout == sb.id

    async def use_all():
        await asyncio.gather(*map(use, range(AT_ONCE)))

    asyncio.run(use_all())


def calls(sb, count):
    """Cells, and in each hundred a command, a file operation and a script."""
    for number in range(count):
        if number % 100 == 0:
            assert sb.exec(["cat"], input=str(number)).check().stdout == str(number)
        elif number % 100 == 1:
            sb.files.write_text("file", str(number))
        elif number % 100 == 2:
            assert sb.run("print(open('file').read())", fresh=True).check().stdout == f"{number - 1}\n"
        else:
            result = sb.run(f"print({number}); {number} * 2").check()
            assert (result.stdout, result.value) == (f"{number}\n", number * 2)


def _times(sb, until):
    times = []
    while not until():
        began = time.monotonic()
        assert sb.run("6 * 7").check().value == 42
        times.append(time.monotonic() - began)
        time.sleep(0.005)
    return statistics.median(times), max(times)


def beside_a_hog(backend):
    """The median and the longest time of a call, alone and while another sandbox is at each of its limits."""
    limits = Limits(memory="128MiB", processes=32, disk="16MiB", cpus=0.5, output="64KiB")
    with Sandbox(backend) as sb:
        sb.run("1")
        end = time.monotonic() + 2
        found = {"alone": _times(sb, lambda: time.monotonic() > end)}
        for name, script in _AT_THE_LIMITS.items():
            with Sandbox(backend, limits=limits) as hog, ThreadPoolExecutor(1) as pool:
                hogging = pool.submit(_hog, hog, script)
                found[name] = _times(sb, hogging.done)
                hogging.result()
    return found


def _hog(hog, script):
    end = time.monotonic() + 3
    while hog.alive and time.monotonic() < end:
        assert not hog.shell(script).ok, f"{script} met no limit"
