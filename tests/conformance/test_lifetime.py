import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import Mount, Sandbox, SandboxClosedError
from tests import census, host
from tests.waiting import eventually, seconds


def assert_none_is_left(id, earlier):
    """Ours have gone at once. An engine's own helpers may take a moment longer."""
    assert host.descendants() <= earlier
    assert eventually(lambda: host.descendants(id=id) <= earlier)


@pytest.mark.unless_different("root_files")
def test_nothing_outlives_an_owner_that_is_killed(backend, tmp_path):
    script = f"""
        sb = Sandbox(backend, mounts=[Mount({str(tmp_path)!r}, mode="rw")])
        sb.run("1")
        fork = os.fork()  # it holds every descriptor of the owner, and must not keep the sandbox alive
        if not fork:
            sys.stdin.read()
            os._exit(0)
        print(fork, sb.id)
        sb.shell("trap '' TERM HUP; setsid sleep 300 & echo started; sleep 300", on_stdout=sys.stdout.write)
    """
    with host.caller(backend, script) as owner:
        fork, id = owner.stdout.readline().split()
        assert owner.stdout.readline() == "started\n"
        processes = host.descendants(owner.pid, id) - {int(fork)}
        assert processes
        owner.kill()
        assert eventually(lambda: not any(map(host.is_running, processes)))
        assert eventually(lambda: not host.cgroups_named(id))
        assert host.is_running(fork)
    mounts = host.read_process("self", "mountinfo")
    assert id not in mounts
    assert str(tmp_path) not in mounts


def test_a_program_that_never_closes_its_sandbox_exits_and_leaves_nothing(backend):
    with host.caller(backend, "sb = Sandbox(backend); sb.spawn(['cat']); print(sb.id); input()") as owner:
        id = owner.stdout.readline().strip()
        processes = host.descendants(owner.pid, id)
        owner.communicate("\n", seconds(60))
    assert owner.returncode == 0
    assert eventually(lambda: not any(map(host.is_running, processes)) and not host.cgroups_named(id))


def test_it_outlives_the_thread_that_made_it(backend):
    """In a new program, so that the thread also starts every helper."""
    script = """
        import threading, time
        sb = Sandbox(backend)
        thread = threading.Thread(target=sb.run, args=["x = 6"])
        thread.start(), thread.join(), time.sleep(0.1)
        with sb:
            print(sb.run("x * 7").value)
    """
    assert host.output_of(backend, script) == "42\n"


def test_it_starts_in_a_worker_thread_of_an_event_loop(make):
    async def serve():
        return await asyncio.to_thread(make)

    assert asyncio.run(serve()).run("6 * 7").value == 42


def test_a_forked_caller_gets_its_own_and_spares_its_parents(backend):
    script = """
        with Sandbox(backend) as sb:
            sb.run("x = 'parent'")
            if not os.fork():
                try:
                    sb.run("x = 'child'")
                except SandboxClosedError:
                    print("refused")
                with Sandbox(backend) as own:
                    print(own.run("'own'").value)
                sys.exit()
            print(os.wait()[1], sb.run("x").value)
    """
    assert host.output_of(backend, script).split() == ["refused", "own", "0", "parent"]


def test_signals_that_the_caller_ignores_or_blocks_do_not_carry_over(backend):
    script = """
        import signal
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        with Sandbox(backend) as sb:
            Sandbox(backend).__enter__().close()
            print(*(sb.shell(f"kill -{name} $$").exit_code for name in ("HUP", "INT", "TERM")))
    """
    assert host.output_of(backend, script) == "129 130 143\n"


def test_close_ends_calls_under_way_and_may_be_repeated(make):
    gc.collect()
    earlier, descriptors = host.descendants(), census.descriptors()
    sb, started = make(), threading.Event()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sb.shell, "echo started; sleep 300", on_stdout=lambda text: started.set())
        assert started.wait(seconds(30))
        for closing in [pool.submit(sb.close) for _ in range(3)]:
            closing.result(seconds(30))
        with pytest.raises(SandboxClosedError):
            call.result(seconds(30))
    assert not sb.alive
    assert_none_is_left(sb.id, earlier)
    assert not host.cgroups_named(sb.id)
    assert census.descriptors() <= descriptors
    for use in (lambda: sb.run("1"), sb.files.list, sb.changes, sb.__enter__):
        with pytest.raises(SandboxClosedError):
            use()


def test_one_that_is_closed_before_its_first_use_never_starts(backend):
    earlier, sb = host.descendants(), Sandbox(backend)
    sb.close()
    with pytest.raises(SandboxClosedError):
        sb.run("1")
    assert_none_is_left(sb.id, earlier)


def test_one_that_is_collected_warns_and_goes(backend):
    earlier, sb = host.descendants(), Sandbox(backend)
    id, files = sb.id, sb.files
    del sb
    gc.collect()
    assert files.exists("."), "a part of it that is still in use keeps it alive"
    with pytest.warns(ResourceWarning, match=id):  # noqa: PT031
        del files
        gc.collect()
    assert eventually(lambda: host.descendants(id=id) <= earlier and not host.cgroups_named(id))


@pytest.mark.parametrize("mode", ["ro", "copy"])
def test_a_failed_start_leaves_nothing(backend, tmp_path, mode):
    source = host.plant(tmp_path / "source", {})
    sb = Sandbox(backend, mounts=[Mount(source, "/data", mode)])
    source.rmdir()
    gc.collect()
    earlier, descriptors = host.descendants(), census.descriptors()
    with pytest.raises(ValueError, match=str(source)), sb:
        pass
    assert census.descriptors() <= descriptors
    assert_none_is_left(sb.id, earlier)
    assert not host.cgroups_named(sb.id)
