import asyncio
import itertools
import threading
import time

import pytest

from isolate import AsyncPool, BackendUnavailableError, Limits, PolicyError, Pool, SandboxClosedError
from isolate.backends import Gvisor
from tests.waiting import eventually


def invert(sb, number):
    return sb.run("1 / n", variables={"n": number}).check().value


def test_map_is_ordered_and_gives_each_item_its_own_sandbox():
    third_has_run = threading.Event()

    def job(sb, number):
        if number == 2:
            third_has_run.set()
        assert number or third_has_run.wait(60)  # so the first finishes after later ones
        return number, sb.id

    with Pool(2) as pool:
        numbers, ids = zip(*pool.map(job, range(8)), strict=True)
    assert (numbers, len(set(ids))) == (tuple(range(8)), 8)


def test_a_failure_is_raised_in_its_turn_and_the_rest_go_on():
    with Pool(2) as pool:
        results = pool.map(invert, [1, 0, 4])
        assert next(results) == 1
        with pytest.raises(Exception, match="ZeroDivisionError"):
            next(results)
        assert list(results) == [0.25]
        _, failure, last = pool.map(invert, [1, 0, 4], return_exceptions=True)
        assert (failure.result.error.name, last) == ("ZeroDivisionError", 0.25)


def test_results_stream_from_items_that_never_end():
    with Pool(2) as pool:
        assert list(itertools.islice(pool.map(invert, itertools.count(1)), 2)) == [1, 0.5]


def test_results_before_a_broken_source_of_items_are_kept():
    with Pool(1) as pool:
        results = pool.map(invert, map(int, ["2", "x"]))
        assert next(results) == 0.5
        with pytest.raises(ValueError, match="'x'"):
            next(results)


def test_progress_is_shown_only_when_asked_for_or_on_a_terminal(capsys):
    with Pool(1) as pool:
        list(pool.map(invert, [1, 2]))
        assert capsys.readouterr().err == ""
        list(pool.map(invert, [1, 2], progress=True))
        assert "2/2" in capsys.readouterr().err


def test_no_more_than_size_are_leased_and_closing_ends_those():
    pool = Pool(1)
    with pool.sandbox() as sb:
        with pytest.raises(TimeoutError), pool.sandbox(timeout=0.1):
            pass
        pool.close()
        assert not sb.alive
    with pytest.raises(SandboxClosedError), pool.sandbox():
        pass
    with pytest.raises(SandboxClosedError):
        pool.map(invert, [1])


def test_one_that_expired_while_it_waited_is_replaced_and_lives_from_its_lease():
    with Pool(1, limits=Limits(lifetime=1.5)) as pool:
        time.sleep(1.7)
        with pool.sandbox() as sb:
            assert invert(sb, 2) == 0.5
        time.sleep(1)
        asked = time.monotonic()
        with pool.sandbox() as sb:
            assert eventually(lambda: not sb.alive)
            assert time.monotonic() - asked > 1.49


def test_bad_arguments_and_failed_starts_are_raised():
    with pytest.raises(PolicyError, match="size"):
        Pool(0)
    with pytest.raises(PolicyError, match="Did you mean 'workdir'"):
        Pool(1, workdirr="/a")
    with pytest.raises(PolicyError, match=r"^Pool: .* Did you mean 'size'"):
        Pool(sise=1)
    with pytest.raises(BackendUnavailableError), Pool(2, backend=Gvisor(runsc="/no/runsc")):
        pass


def test_async_pool():
    async def job(sb, number):
        return (await sb.run("1 / n", variables={"n": number})).check().value

    async def main():
        async with AsyncPool(2) as pool:
            async with pool.sandbox() as sb:
                assert await job(sb, 2) == 0.5
            assert not sb.alive
            results = [result async for result in pool.map(job, [1, 0, 4], return_exceptions=True)]
            assert (results[0], results[1].result.error.name, results[2]) == (1, "ZeroDivisionError", 0.25)
            assert await anext(pool.map(job, itertools.count(1))) == 1

    asyncio.run(main())
