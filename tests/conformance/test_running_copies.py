"""`fork(memory=True)`. A microVM's snapshot is as large as its memory, so these keep that small."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from isolate import (
    AsyncSandbox,
    BackendUnavailableError,
    Limits,
    Mount,
    Network,
    Sandbox,
    Secret,
    UnsupportedError,
    backends,
)
from isolate.backends.base import Checkpointing
from isolate.backends.support import checkpoint_files
from isolate.host.paths import cache_directory
from tests import host
from tests.support.servers import echo, reaching
from tests.waiting import eventually, seconds

from .test_network import _TUNNEL

SMALL = Limits(memory="128MiB")


def has_checkpoints(backend):
    chosen = backends.resolve(backend)
    return isinstance(chosen, Checkpointing) and chosen.can_checkpoint()


@pytest.fixture
def copied(backend, make):
    if not has_checkpoints(backend):
        pytest.skip("this backend has no checkpoints")
    return lambda **arguments: make(limits=SMALL, **arguments)


def test_without_checkpoints_the_error_names_the_alternative(backend):
    if has_checkpoints(backend):
        pytest.skip("this backend has checkpoints")
    with Sandbox(backend) as sb, pytest.raises(UnsupportedError, match=r"fork\(memory=False\)"):
        sb.fork(memory=True)


def test_a_further_interpreter_goes_on_in_the_original_and_a_copy_starts_its_own(copied):
    sb = copied()
    with sb.interpreter("bash") as bash:
        bash.run("x=1")
        with sb.fork(memory=True) as child, child.interpreter("bash") as other:
            assert (bash.run("echo $x").stdout, other.run("echo $x").stdout) == ("1\n", "\n")


def test_a_copy_has_the_variables_and_processes_and_goes_its_own_way(copied, tmp_path):
    source = host.plant(tmp_path / "source", {"kept": "kept"})
    sb = copied(mounts=[Mount(source, "/workspace/copy", "copy")], tools={"double": lambda x: 2 * x})
    sb.run("import os, socket, time; numbers = [1]; server = socket.create_server(('127.0.0.1', 0))").check()
    sb.run("near = socket.create_connection(server.getsockname()); far = server.accept()[0]").check()
    sb.shell("echo before > file; (until cat asked > answer; do sleep 0.2; done) >/dev/null 2>&1 &").check()
    spawned = sb.spawn(["sh", "-c", "while echo tick; do sleep 0.2; date +%s%N > ticked; done"])
    spawned.stdout.readline(timeout=seconds(20))
    with sb.fork(memory=True) as child:
        child.run("numbers.append(2)").check()
        with child.fork(memory=True) as grandchild:
            family = {"parent": sb, "child": child, "grandchild": grandchild}
            for name, member in family.items():
                member.run("numbers.append(name)", variables={"name": name}).check()
                member.shell(
                    f"echo {name} >> file; echo {name} > draft; mv draft asked; rm -f ticked"
                ).check()
            for name, member in family.items():
                assert member.run("numbers").value == [1, *[2][: member is not sb], name]
                assert member.files.read_text("file") == f"before\n{name}\n"
                assert eventually(lambda: member.files.read_text("answer") == f"{name}\n")  # noqa: B023
                assert eventually(lambda: member.files.exists("ticked"))  # noqa: B023
                assert member.run("double(21), open('copy/kept').read()").value == (42, "kept")
                assert member.run("near.send(b'.'); far.recv(1)", timeout=seconds(20)).value == b"."
                assert abs(member.run("time.time()").value - time.time()) < seconds(0.5)
                assert "/workspace/file" in member.changes().added
            assert len({member.id for member in family.values()}) == 3
            assert len({member.run("os.urandom(16)").value for member in family.values()}) == 3
            assert set(child.describe().host_pids).isdisjoint(sb.describe().host_pids)
        assert spawned.poll() is None
        sb.close()
        assert child.run("numbers.pop()").value == "child"
        assert child.run("held = b'x' * (300 << 20)").reason == "memory"


def test_calls_under_way_go_on_in_the_original_and_end_in_the_copy(copied):
    sb = copied()
    wait = "open('cell', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.1)\nfinished = True; 42"
    with ThreadPoolExecutor() as threads:
        cell = threads.submit(sb.run, f"import os, time; finished = False; {wait}", timeout=None)
        script = "touch command; until [ -e go ]; do sleep 0.1; done; touch finished; echo done"
        command = threads.submit(sb.shell, script, timeout=None)
        try:
            assert eventually(lambda: sb.files.exists("cell") and sb.files.exists("command"))
            with sb.fork(memory=True) as copy:
                assert copy.shell("touch go; sleep 0.5; test ! -e finished").ok
                assert copy.run("finished").value is False
        finally:
            sb.files.write_text("go", "")
        assert (cell.result().value, command.result().stdout) == (42, "done\n")


def test_a_copy_has_the_secrets_and_the_narrowed_network_but_no_open_connection(copied, serve):
    api, talker, dropped = serve("api.test", tls=True), serve("echo.test", talk=echo), serve("dropped.test")
    sb = copied(network=reaching(api, talker, dropped), secrets=[Secret("KEY", "value", hosts=[api.entry])])
    sb.restrict(network=Network([api.entry, talker.entry]))
    sb.run(
        f"{_TUNNEL}import ssl; trusting = ssl.create_default_context(); s = tunnel({talker.entry!r})"
    ).check()
    with sb.fork(memory=True) as copy:
        assert copy.run("s.recv(1)", timeout=seconds(20)).error.name == "ConnectionResetError"
        request = f"Request({api.url!r}, headers={{'X-Key': os.environ['KEY']}})"
        copy.run(f"from urllib.request import *; urlopen({request}, context=trusting).read()").check()
        assert [denial.reason for denial in copy.shell(f"curl {dropped.url}").denials] == ["restricted"]
    assert (api.seen[0].headers["X-Key"], dropped.connections) == ("value", 0)
    assert sb.run("s.sendall(b'.'); s.recv(1)").value == b"."


@pytest.mark.filterwarnings("error:Both the host")
def test_both_reach_an_rw_mount(copied, tmp_path):
    source = host.plant(tmp_path / "shared", {"old": "old"})
    sb = copied(mounts=[Mount(source, "/shared", "rw")])
    sb.shell("echo changed > /shared/old").check()
    with sb.fork(memory=True) as copy:
        copy.shell("cp /shared/old /shared/new; rm /shared/old").check()
    assert (os.listdir(source), sb.shell("cat /shared/*").stdout) == (["new"], "changed\n")


def test_a_failed_or_cancelled_fork_leaves_the_original_and_nothing_else(copied, backend, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    def spy(self):
        start(self)
        made.append(self._path)

    async def main():
        async with AsyncSandbox(backend, limits=SMALL) as sb:
            await sb.run("kept = 42")
            with monkeypatch.context() as patch:
                patch.setattr(checkpoint_files, "copy_sparsely", full)
                with pytest.raises(BackendUnavailableError, match=r"(?s)No space.*ISOLATE_CACHE"):
                    await sb.fork(memory=True)
            forking = asyncio.create_task(sb.fork(memory=True))
            while len(made) < 2:
                await asyncio.sleep(0.005)
            forking.cancel()
            await asyncio.wait([forking])
            assert (forking.cancelled(), (await sb.run("kept")).value) == (True, 42)

    made, start = [], checkpoint_files.CheckpointFiles.__init__
    monkeypatch.setattr(checkpoint_files.CheckpointFiles, "__init__", spy)
    asyncio.run(main())
    assert all(path.is_relative_to(cache_directory().resolve()) for path in made)
    assert eventually(lambda: not any(path.exists() for path in made))
