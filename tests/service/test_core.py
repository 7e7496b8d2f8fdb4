"""The service's table of sandboxes, with no HTTP in between."""

import asyncio
import contextlib
import functools
import json
import time

import pytest

from isolate import (
    BackendUnavailableError,
    Network,
    Policy,
    PolicyError,
    SandboxClosedError,
    SandboxNotFoundError,
    SnapshotError,
    backends,
)
from isolate.service import arguments
from isolate.service.core import pausing, processes
from isolate.service.core.callers import LOCAL, Caller, Ceilings
from isolate.service.core.narrowing import NamedPolicy
from isolate.service.core.refusal import Refusal
from isolate.service.core.service import Service
from isolate.service.core.store import Store
from tests.waiting import seconds

ADA, BOB = Caller("ada"), Caller("bob")


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(state):
    @contextlib.asynccontextmanager
    async def start(**options):
        service = Service(Store(state), **options)
        async with service.running():
            yield service

    return start


async def run(entry, code):
    async with entry.use() as sandbox:
        return (await sandbox.run(code)).check().value


async def until(condition):
    async with asyncio.timeout(seconds(20)):
        while not condition():
            await asyncio.sleep(0.02)


@in_a_loop
async def test_a_name_is_one_sandbox_of_one_owner(start):
    async with start() as service:
        wish = functools.partial(service.create, name="chat", idle="1h", labels={"a": "b"})
        (entry,) = set(await asyncio.gather(*(wish(ADA, {"env": {"K": "private"}}) for _ in range(8))))
        assert await service.find(ADA, "chat") is await service.find(ADA, entry.id) is entry
        for asked, other, what in [({}, {}, "env"), (entry.arguments, {"idle": 5}, "idle")]:
            with pytest.raises(PolicyError, match=f"other arguments: {what}\\. Use client.get") as caught:
                await wish(ADA, asked, **other)
            assert "private" not in str(caught.value)
        for known_as in ("chat", entry.id):
            with pytest.raises(SandboxNotFoundError, match="You have no sandbox"):
                await service.find(BOB, known_as)
        assert (service.list(ADA), service.list(BOB)) == ([entry], [])
        await entry.destroy()
        with pytest.raises(SandboxNotFoundError, match="is gone: it was destroyed"):
            await service.find(ADA, "chat")
        with pytest.raises(SandboxNotFoundError, match="You have no sandbox"):
            await service.find(BOB, entry.id)
        with pytest.raises(SandboxClosedError):
            await run(entry, "1")
        assert (await wish(ADA, {})).id != entry.id


@in_a_loop
async def test_a_start_that_fails_or_is_abandoned_holds_nothing(start, state, tmp_path):
    async with start() as service:
        for bad in ({"name": "a/b"}, {"name": ""}, {"labels": {"a": 1}}, {"idle": "soon"}):
            with pytest.raises(PolicyError, match=f"^{next(iter(bad))}: "):
                await service.create(ADA, {}, **bad)
        with pytest.raises(SnapshotError):
            await service.create(ADA, {}, name="a", restore=tmp_path / "missing")
        abandoned = asyncio.create_task(service.create(ADA, {}, name="a"))
        await asyncio.sleep(0)
        assert service.holding().sandboxes == 1
        abandoned.cancel()
        await asyncio.wait([abandoned])
        assert not any(service.holding())
        assert not list((state / "sandboxes").iterdir())


@in_a_loop
async def test_ceilings_hold_for_each_token_and_for_all(start):
    ada = Caller("ada", ceilings=Ceilings(sandboxes=2, memory=300 << 20, disk=3 << 20))
    small = {"limits": {"memory": "200MiB", "disk": "1MiB"}}

    async def refused(work, status, words):
        with pytest.raises(Refusal, match=words) as caught:
            await work
        assert caught.value.status == status

    async with start(callers=[ada], ceilings=Ceilings(sandboxes=3)) as service:
        results = await asyncio.gather(
            *(service.create(ada, small) for _ in range(3)), return_exceptions=True
        )
        (first,) = (result for result in results if not isinstance(result, Refusal))
        await refused(service.fork(first, memory=False), 429, "memory is 300 MiB: 200 MiB in use")
        await first.pause()
        await refused(service.create(ada, {"limits": {"memory": "64MiB"}}), 429, "lower limits.disk")
        second = await service.create(ada, small)
        await refused(first.resume(), 429, "pause or destroy a sandbox")
        await second.pause()
        await refused(service.create(ada, small), 429, "ceiling on sandboxes is 2")
        await service.create(BOB, {})
        await refused(service.create(BOB, {}), 503, "The service is full")
        assert await run(first, "6 * 7") == 42


@in_a_loop
async def test_time_ends_a_sandbox_even_while_it_is_paused(start):
    async with start() as service:
        busy = await service.create(ADA, {}, idle="1h")
        async with busy.use():
            busy.stored.idle = 0.1
            idle = await service.create(ADA, {}, name="idle", idle=0.1)
            await until(idle.ended.is_set)
            assert busy.state == "running"
        await until(busy.ended.is_set)
        with pytest.raises(SandboxNotFoundError, match="its idle time ran out"):
            await service.find(ADA, "idle")
        old = await service.create(ADA, {"limits": {"lifetime": "1h"}}, name="old")
        assert 0 < old.record()["expires"] - time.time() <= 3600
        await old.pause()
        old.stored.created -= 3600
        with pytest.raises(SandboxNotFoundError, match="its lifetime ran out"):
            await service.find(ADA, "old")


@in_a_loop
async def test_a_call_that_outlasts_the_service_is_not_idle_time(start):
    async with start() as service:
        entry = await service.create(ADA, {}, name="a", idle="1h")
        async with entry.use(stream=True):
            entry.stored.last_used -= 7200
            await service.drain()
    async with start() as service:
        assert (await service.find(ADA, "a")).state == "paused"


@in_a_loop
async def test_a_deadline_can_be_moved_and_can_pause(start):
    async with start() as service:
        entry = await service.create(ADA, {})
        await entry.set_deadline(0)
        await entry.set_deadline(3600)
        assert entry.due(time.time()) is None
        await entry.set_deadline(0, "pause")
        await until(lambda: entry.state == "paused")
        assert await run(entry, "1") == 1
        await entry.set_deadline(0)
        await until(entry.ended.is_set)


@in_a_loop
async def test_a_successor_resumes_what_was_paused(start, backend, state):
    keeps_memory = isinstance(chosen := backends.resolve(backend), backends.base.Importing)
    keeps_memory = keeps_memory and chosen.can_checkpoint()
    async with start() as service:
        entry = await service.create(LOCAL, arguments.encode(backend=backend), name="a", labels={"k": "v"})
        held = await service.create(LOCAL, {}, held=True)
        await run(entry, "x = 6; open('file', 'w').write('kept')")
    assert (entry.state, held.state) == ("paused", "destroyed")
    async with start() as service:
        (found,) = service.list(LOCAL)
        assert found.record() == entry.record()
        answers = await asyncio.gather(*(run(found, "open('file').read(), globals().get('x')") for _ in "ab"))
        assert answers == [("kept", 6 if keeps_memory else None)] * 2
        assert [found.take_state_lost(), found.take_state_lost()] == [not keeps_memory, False]
        assert [path.name for path in (state / "sandboxes" / found.id).iterdir()] == ["record.json"]
        await found.destroy()
    assert not list((state / "sandboxes").iterdir())


@in_a_loop
async def test_memory_from_under_another_policy_is_not_resumed(start, backend):
    def under(**fields):
        named = NamedPolicy(backend=arguments.encode(backend=backend)["backend"], policy=Policy(**fields))
        return start(policies={"default": named})

    async with under(env={"A": "old"}) as service:
        await run(await service.create(ADA, {}, name="a"), "x = 6; open('file', 'w').write('kept')")
    async with under(env={"A": "new"}) as service:
        entry = await service.find(ADA, "a")
        code = "import os; open('file').read(), 'x' in globals(), os.environ['A']"
        assert (await run(entry, code), entry.take_state_lost()) == (("kept", False, "new"), True)
        await entry.destroy()


@in_a_loop
async def test_a_pause_widens_no_network_and_a_withdrawn_policy_loses_nothing(start):
    wide = {"web": NamedPolicy(policy=Policy(network=Network(["a.test", "b.test"])))}
    async with start(policies=wide) as service:
        entry = await service.create(ADA, {"policy": "web"}, name="a")
        async with entry.use() as sandbox:
            await sandbox.restrict(network=Network(["a.test"]))
    async with start() as service:
        entry = await service.find(ADA, "a")
        assert entry.shown_policy()["network"]["allow"] == []
        with pytest.raises(PolicyError, match=r"'a' cannot resume .* none named 'web'"):
            await entry.resume()
    async with start(policies=wide) as service, (await service.find(ADA, "a")).use() as sandbox:
        with pytest.raises(PolicyError, match="would widen"):
            await sandbox.restrict(network=Network(["b.test"]))
        await sandbox.restrict(network=Network(["a.test"]))


@in_a_loop
async def test_a_pause_waits_for_a_call_and_one_that_fails_loses_nothing(start, state):
    async with start() as service:
        entry = await service.create(ADA, {})
        blocker = state / "sandboxes" / entry.id / "files"
        blocker.mkdir()
        await run(entry, "x = 6")
        with pytest.raises(SnapshotError):
            await entry.pause()
        blocker.rmdir()
        call = asyncio.create_task(
            run(entry, "import time; time.sleep(0.1); open('f', 'w').write('late'); x")
        )
        await asyncio.sleep(0)
        assert [await entry.pause(), await entry.pause(), await call] == [True, False, 6]
        assert await run(entry, "open('f').read()") == "late"
        call = asyncio.create_task(run(entry, "import time; time.sleep(300)"))
        pause = asyncio.create_task(entry.pause())
        await asyncio.sleep(0.05)
        await entry.destroy()
        for outcome in await asyncio.gather(call, pause, return_exceptions=True):
            assert isinstance(outcome, SandboxClosedError), "a destroy does not wait for a pause"
        assert not blocker.parent.exists()


@in_a_loop
async def test_a_write_that_a_pause_has_missed_is_not_reported_as_done(start, monkeypatch):
    save, saved, written = pausing.save, asyncio.Event(), asyncio.Event()

    async def slow_save(*arguments):
        has_memory = await save(*arguments)
        saved.set()
        await written.wait()
        return has_memory

    async def write_late(entry):
        async with entry.use() as sandbox:
            await saved.wait()
            await sandbox.files.write_text("late", "lost")
            written.set()

    monkeypatch.setattr(pausing, "save", slow_save)
    monkeypatch.setattr("isolate.service.core.entry._SECONDS_FOR_CALLS", 0)
    async with start() as service:
        entry = await service.create(ADA, {}, held=True)
        writing = asyncio.create_task(write_late(entry))
        assert await entry.pause()
        with pytest.raises(SandboxClosedError, match="paused during this call"):
            await writing


@in_a_loop
async def test_a_save_that_never_ends_holds_up_no_other_and_is_given_up(start, monkeypatch):
    monkeypatch.setattr(pausing, "_SECONDS_FOR_A_TURN", 0)
    async with start() as service:
        service.saving = asyncio.Semaphore(1)
        stuck, other = [await service.create(each, {"limits": {"disk": "1MiB"}}) for each in (ADA, BOB)]
        async with stuck.use() as sandbox:
            monkeypatch.setattr(sandbox, "snapshot", lambda _: stuck.ended.wait())
        endless = asyncio.create_task(stuck.pause())
        await until(lambda: stuck._is_saving)
        assert await asyncio.wait_for(other.pause(), seconds(20))
        await other.resume()
        async with other.use() as sandbox:
            monkeypatch.setattr(sandbox, "snapshot", lambda _: other.ended.wait())
        monkeypatch.setattr(pausing, "_SECONDS_TO_SAVE", 0)
        with pytest.raises(SnapshotError, match="did not give its files"):
            await other.pause()
        stuck.ended.set()
        await asyncio.gather(endless, stuck.destroy(), other.destroy(), return_exceptions=True)


@in_a_loop
async def test_the_stored_state_is_private_versioned_and_used_by_one_service(start, state):
    async with start() as service:
        ids = [(await service.create(ADA, {})).id for _ in range(2)]
        with pytest.raises(BackendUnavailableError, match="Another service is using"):
            await start().__aenter__()
    assert state.stat().st_mode & 0o777 == 0o700
    whole, damaged = (state / "sandboxes" / id / "record.json" for id in ids)
    damaged.write_text(json.dumps(json.loads(damaged.read_text()) | {"labels": 3}))
    (unfinished := state / "sandboxes" / "unfinished").mkdir()
    async with start() as service:
        assert [entry.id for entry in service.every()] == ids[:1]
    assert (damaged.exists(), unfinished.exists()) == (True, False)
    whole.write_text(json.dumps(json.loads(whole.read_text()) | {"version": 2}))
    with pytest.raises(BackendUnavailableError, match="stored in version 2, and this release reads 1"):
        await start().__aenter__()
    assert whole.with_name("files").exists()


@in_a_loop
async def test_forks_and_snapshots_stay_on_the_service(start):
    async with start() as service:
        entry = await service.create(ADA, {})
        await run(entry, "open('f', 'w').write('first')")
        twin = await service.fork(entry, memory=False, name="twin")
        await service.snapshots.take(entry, "saved")
        await entry.destroy()
        assert await run(twin, "open('f').read()") == "first"
        await twin.destroy()
    async with start() as service:
        with pytest.raises(SandboxNotFoundError):
            service.snapshots.find(BOB, "saved")
        snapshot = service.snapshots.find(ADA, "saved")
        assert service.holding("ada").disk == snapshot.path.stat().st_size
        entry = await service.create(ADA, snapshot.arguments, restore=snapshot.path, held=True)
        await service.snapshots.delete(ADA, snapshot.id)
        assert (await run(entry, "open('f').read()"), snapshot.path.exists()) == ("first", False)


@in_a_loop
async def test_a_pool_serves_only_its_own_settings_and_fills_again(start):
    async with start(policies={"warm": NamedPolicy(pool=1)}) as service:
        ready = service.pools["warm"].ready
        (waiting,) = ready
        await service.create(ADA, {"policy": "warm", "env": {"A": "1"}}, held=True)
        assert list(ready) == [waiting]
        async with (await service.create(ADA, {"policy": "warm"}, held=True)).use() as sandbox:
            assert sandbox is waiting
        await until(lambda: ready)
        (refill,) = ready
    assert not refill.alive


@in_a_loop
async def test_a_background_process_is_found_again_with_its_recent_output(start):
    lines = b"".join(b"%d\n" % number for number in range(1, 500_001))
    async with start() as service:
        entry = await service.create(ADA, {}, held=True)
        await entry.spawn(["sh", "-c", "seq 500000; echo over >&2; exit 3"], tag="unwatched")
        watched = await entry.spawn(["seq", "500000"])
        async with watched.follow() as pieces:
            process = entry.processes.find(tag="unwatched")
            await until(lambda: process.is_over)
            assert watched.returncode is None, "a reader that is behind holds the command up"
            assert b"".join([data async for _, data in pieces]) == lines
        with process.stdout.reader() as stdout, process.stderr.reader() as stderr:
            assert (await stdout.read(), await stderr.read()) == (lines[-processes.KEPT :], b"over\n")
            assert (stdout.skipped, await stdout.read()) == (len(lines) - processes.KEPT, b"")
        assert await process.wait() == 3
        sleeper = await entry.spawn(["sleep", "300"])
        assert entry.processes.find(pid=sleeper.pid) is sleeper
        await entry.processes.remove(sleeper)
        await until(lambda: sleeper.is_over)
        with pytest.raises(ProcessLookupError):
            entry.processes.find(id=sleeper.id)
