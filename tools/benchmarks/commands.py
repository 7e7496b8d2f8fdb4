"""The cost of a command, against the same command from a cell of the same sandbox."""

from isolate import Sandbox
from isolate.backends import Container
from tests.support import engines

from .measure import Row, benchmark, in_turns


def commands(backend, label, count):
    with Sandbox(backend) as sandbox:

        def spawn():
            with sandbox.spawn(["true"]) as process:
                assert process.wait() == 0

        sandbox.run("import subprocess").check()
        works = (
            lambda: sandbox.exec(["true"]).check(),
            spawn,
            lambda: sandbox.run('subprocess.run(["true"], check=True)').check(),
            lambda: sandbox.shell("true").check(),
            lambda: sandbox.run('subprocess.run(["bash", "-c", "true"], check=True)').check(),
        )
        executed, spawned, cell, shell, cells_shell = in_turns(*works, count=count, turns=20)
    peer = "`subprocess.run` in a cell"
    yield Row(f'`{label}`: `exec(["true"])`', executed, peer, cell, 1.5)
    yield Row(f'`{label}`: `spawn(["true"])`, wait and close', spawned, peer, cell)
    yield Row(f'`{label}`: `shell("true")`', shell, f"bash by {peer}", cells_shell)


@benchmark
def commands_process():
    yield from commands("process", "process", 500)


@benchmark
def commands_landlock():
    yield from commands("landlock", "landlock", 500)


@benchmark
def commands_gvisor():
    yield from commands("gvisor", "gvisor", 160)


@benchmark
def commands_containers():
    for kind in engines.KINDS:
        with engines.running(kind) as engine:
            yield from commands(Container(engine=engine.url), f"container` on `{kind}", 300)
