"""The children that the fork server makes ahead of need."""

import textwrap

import pytest

from tests import host
from tests.backends import require
from tests.waiting import eventually

PRELUDE = """
import contextlib
from tests import census, host
from tests.waiting import eventually

def spares():
    return {pid for server in census.helpers() for pid in census.spares(server)}

def warm_up():
    '''Return the spare that has a root.'''
    def with_root():
        with contextlib.suppress(OSError):  # one is on its way out
            return [pid for pid in spares() if " /home/sandbox " in host.read_process(pid, "mountinfo")]
    for _ in range(5):  # a mount by anyone on the host has it dropped
        for _ in range(2):
            with Sandbox(backend):
                pass
        if found := eventually(lambda: len(spares()) == 2 and with_root(), 2):
            return found[0]
    raise AssertionError(spares())
"""


def script(text):
    return PRELUDE + textwrap.dedent(text)


@pytest.fixture(scope="module")
def name():
    return require("process")


def test_a_spare_serves_one_sandbox_and_has_nothing_of_another(name):
    text = """
        with Sandbox(backend):
            assert not spares(), "one start is no reason for more"
        helpers, seen, used = host.descendants(), set(), 0
        for number in range(4):
            spare = warm_up()
            with Sandbox(backend, env={f"NUMBER_{number}": "1"}) as sb:
                code = "import os; os.listdir('/tmp'), [name for name in os.environ if 'NUMBER' in name]"
                assert [*sb.run(code).value] == [[], [f"NUMBER_{number}"]]
                sb.files.write_text("/tmp/trace", "")
                processes = host.descendants() - helpers
                used += spare in processes
                assert not processes & seen
                seen |= processes
                for group in host.cgroups_named(sb.id):
                    assert set(map(int, (group / "cgroup.procs").read_text().split())) >= processes
            assert host.descendants() == helpers
        assert eventually(lambda: len(spares()) <= census.MOST_SPARES)
        print(bool(used))
    """
    assert host.output_of(name, script(text)) == "True\n"


def test_a_start_does_without_spares_that_were_killed_or_are_the_parents(name):
    text = """
        def works():
            with Sandbox(backend) as sb:
                return sb.run("6 * 7").value == 42
        warm_up()
        for pid in spares():
            os.kill(pid, 9)
        assert works()
        warm_up()
        if not (fork := os.fork()):
            os._exit(not (works() and works() and works()))
        print(os.waitpid(fork, 0)[1], works())
    """
    assert host.output_of(name, script(text)) == "0 True\n"


def test_spares_die_with_a_caller_that_is_killed(name):
    with host.caller(name, script("warm_up(); print(*spares()); input()")) as caller:
        spares = caller.stdout.readline().split()
        assert spares
        caller.kill()
        assert eventually(lambda: not any(map(host.is_running, spares)))


def test_a_root_that_was_built_ahead_is_not_used_once_the_host_has_changed(name, tmp_path):
    python = host.own_python(tmp_path)
    (tmp_path / "lib/covered").mkdir()
    (tmp_path / "lib/covered/file").touch()
    own_mounts = """
        from isolate.shared import libc
        uid, gid = os.geteuid(), os.getegid()
        libc.call("unshare", libc.CLONE_NEWUSER | 0x20000)  # and CLONE_NEWNS
        for file, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
            libc.write_setting(f"/proc/self/{file}", text)
    """
    text = """
        settings, covered = f"{sys.prefix}/pyvenv.cfg", f"{sys.prefix}/lib/covered"
        warm_up()
        with open(settings) as old, open(f"{settings}.new", "w") as new:
            new.write(old.read() + "# replaced")
        os.rename(new.name, settings)
        with Sandbox(backend) as sb:
            print(sb.files.read_text(settings).endswith("# replaced"), sb.files.exists(f"{covered}/file"))
        warm_up()
        libc.mount("tmpfs", covered, "tmpfs")
        with Sandbox(backend) as sb:
            print(sb.files.exists(f"{covered}/file"))
    """
    output = host.output_of(name, textwrap.dedent(own_mounts) + script(text), python=python)
    assert output == "True True\nFalse\n"


def test_a_start_does_without_a_spare_that_cannot_join_its_cgroup(name):
    text = """
        from isolate.backends.support.launcher import records
        spare, receive = warm_up(), records.receive_answer
        def refuse_once(peer):
            records.receive_answer = receive
            raise PermissionError(13, "Permission denied")
        records.receive_answer = refuse_once
        with Sandbox(backend) as sb:
            print(sb.run("6 * 7").value, host.is_running(spare))
    """
    assert host.output_of(name, script(text)) == "42 False\n"


def test_a_ticket_for_a_spare_that_has_gone_does_not_take_its_successor(name):
    text = """
        from isolate.backends.support.launcher.client import fork_server
        with contextlib.ExitStack() as cleanup:
            server = fork_server((), None, cleanup)
            first = server.spawn_ahead(cleanup)
            server.spawn_ahead(cleanup)
            try:
                server.take_spare(first.number, cleanup)
            except ProcessLookupError:
                print("refused")
    """
    assert host.output_of(name, script(text)) == "refused\n"


@pytest.mark.parametrize("waits", [False, True])
def test_a_start_does_without_a_spare_that_dies_as_it_is_handed_over(name, waits):
    text = f"""
        from isolate.backends.support.launcher.client import ForkServer
        spawn = ForkServer.spawn
        def spawn_dying(*arguments):
            ForkServer.spawn = spawn
            child = spawn(*arguments)
            child.kill() if {waits} else os.kill(child.pid, 9)
            return child
        ForkServer.spawn = spawn_dying
        with Sandbox(backend) as sb:
            print(sb.run("6 * 7").value, ForkServer.spawn is spawn)
    """
    assert host.output_of(name, script(text)) == "42 True\n"
