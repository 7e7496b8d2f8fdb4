"""What could go wrong because one worker does many file operations."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import AsyncSandbox, Limits
from isolate.shared.constants import SMALL_FILE
from tests.waiting import eventually, seconds

FIND = """
import os
def workers():
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat") as file:
                _, name, state, parent, *_ = file.read().split()
        except OSError:
            continue
        if name == "(isolate-files)" and state != "Z" and int(parent) == os.getppid():
            found.append(int(pid))
    return found
workers()
"""
STOP_HALFWAY = """
import os, signal, time
for number in range(1000): os.makedirs(f"big/{number}", exist_ok=True)
big = os.open("big", os.O_RDONLY)
os.utime(big, (1, 1))
print(flush=True)
while os.stat(big).st_mtime == 1: time.sleep(0.0002)
# The agent wakes a stopped worker, once.
for _ in range(SLOWDOWN * 200): os.kill(PID, signal.SIGSTOP); time.sleep(0.0005)
os.path.exists("big")
""".replace("SLOWDOWN", str(round(seconds(1))))


def workers(sb):
    return sb.run(FIND).check().value


def worker_of(sb):
    """Its pid, by the one file that tells it."""
    return int(sb.files.read_text("/proc/self/stat").split()[0])


def test_one_worker_does_them_all_and_keeps_no_descriptor(sb, here):
    def work():
        sb.files.write_text(f"{here}/new/file", "text")
        sb.files.write_text(f"{here}/new/file", "other")
        assert sb.files.read_text(f"{here}/new/file") == "other"
        with pytest.raises(OSError, match="max_bytes"):
            sb.files.read_text(f"{here}/new/file", max_bytes=1)
        with pytest.raises(IsADirectoryError):
            sb.files.write_text(f"{here}/new", "")
        assert [entry.name for entry in sb.files.list(f"{here}/new")] == ["file"]
        sb.files.remove(f"{here}/new", recursive=True)
        return worker_of(sb), [entry.name for entry in sb.files.list("/proc/self/fd")]

    assert work() == work()


@pytest.mark.parametrize("size", [0, SMALL_FILE, SMALL_FILE + 1])
def test_content_is_whole_on_either_side_of_small(sb, here, size):
    data = os.urandom(size)
    sb.files.write_bytes(f"{here}/file", data)
    before = worker_of(sb)
    assert sb.files.read_bytes(f"{here}/file") == data
    assert (worker_of(sb) == before) == (size <= SMALL_FILE)


def test_a_long_listing_is_whole_and_ends_its_worker(sb, here):
    sb.shell("seq -f %0200g 1000 | xargs touch", cwd=here).check()
    before = worker_of(sb)
    assert [int(entry.name) for entry in sb.files.list(here)] == list(range(1, 1001))
    assert worker_of(sb) != before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_the_next_operation_is_done_once_whatever_the_code_did_to_the_worker(sb, here, number):
    for turn in range(3):
        sb.run(f"import os; os.kill({worker_of(sb)}, {int(number)})").check()
        sb.files.mkdir(f"{here}/{turn}", exist_ok=False)
    assert len(sb.files.list(here)) == 3


def test_operations_at_once_get_their_own_answers_and_leave_one_worker(sb, here):
    def work(number):
        sb.files.write_text(f"{here}/{number}", str(number) * number)
        return sb.files.read_text(f"{here}/{number}")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(60))) == [str(number) * number for number in range(60)]
    assert eventually(lambda: len(workers(sb)) == 1)


async def removal_that_hangs(sb):
    """A removal whose worker the code has stopped halfway, and that worker's pid."""
    for _ in range(20):
        pid = int((await sb.files.read_text("/proc/self/stat")).split()[0])
        watching = asyncio.Event()
        code = STOP_HALFWAY.replace("PID", str(pid))
        stopper = asyncio.create_task(sb.run(code, on_stdout=lambda text, event=watching: event.set()))
        await watching.wait()
        removal = asyncio.create_task(sb.files.remove("big", recursive=True))
        if (await stopper).check().value:
            return removal, pid
        await sb.run(f"os.kill({pid}, signal.SIGCONT)")
        await removal
    pytest.fail("The removal was always quicker than the stop.")


def test_an_operation_that_hangs_holds_up_no_other_and_once_ended_is_not_done_again(backend):
    async def main():
        async with AsyncSandbox(backend) as sb:
            removal, pid = await removal_that_hangs(sb)
            assert await sb.files.exists("big")
            assert not removal.done()
            removal.cancel()
            with pytest.raises(asyncio.CancelledError):
                await removal
            assert pid not in (await sb.run(FIND)).value
            assert await sb.files.exists("big")

            removal, pid = await removal_that_hangs(sb)
            await sb.run(f"os.kill({pid}, signal.SIGKILL)")
            with pytest.raises(OSError, match="cut short"):
                await removal
            assert await sb.files.exists("big")

    asyncio.run(main())


@pytest.mark.parametrize(
    "limits", [Limits(processes=16), Limits(memory="32MiB")], ids=["processes", "memory"]
)
@pytest.mark.filterwarnings("ignore::isolate.WeakerIsolationWarning")
def test_no_worker_stays_under_a_tight_limit(make, limits):
    sb = make(limits=limits)
    sb.files.write_text("file", "text")
    assert sb.files.read_text("file") == "text"
    assert worker_of(sb) != worker_of(sb)


def test_a_small_write_is_not_killed_halfway_where_no_worker_stays(backend):
    async def main():
        async with AsyncSandbox(backend, limits=Limits(processes=16)) as sb:
            write = asyncio.create_task(sb.files.write_text("file", "text"))
            await asyncio.sleep(0)
            write.cancel()
            with pytest.raises(asyncio.CancelledError):
                await write
            assert [entry.name for entry in await sb.files.list(".")] == ["file"]

    asyncio.run(main())


@pytest.mark.unless_different("root")
def test_each_operation_has_the_rights_that_its_user_has_just_then(make):
    sb = make(allow_root=True)
    sb.shell("echo text > /tmp/shut; chown 0:4242 /tmp/shut; chmod 640 /tmp/shut", user="root").check()
    groups = sb.files.read_text("/etc/group")

    def may_read(user):
        try:
            return sb.files.read_text("/tmp/shut", user=user) == "text\n"
        except PermissionError:
            return False

    assert [may_read(user) for user in ("root", None, 1, 2, 3, "root", None)] == [1, 0, 0, 0, 0, 1, 0]
    assert eventually(lambda: len(workers(sb)) == 3)
    sb.files.write_text("/etc/group", f"{groups}club:x:4242:sandbox\n", user="root")
    assert may_read(None)
    assert worker_of(sb) == worker_of(sb)
    sb.files.write_text("/etc/group", groups, user="root")
    assert not may_read(None)
    with pytest.raises(OSError, match="unknown user"):
        sb.files.stat("/", user="absent")
