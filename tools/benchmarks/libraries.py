"""Other sandbox libraries on the same work: this interpreter, its packages, no network, and nothing pulled.

Each is a context manager that opens a sandbox, and yields a function from code to its output.
"""

import contextlib
import sys

from isolate import Sandbox

from . import peers
from .measure import Absent, Row, benchmark, timed

SANDLOCK_READS = [*peers.PROGRAMS, "/lib", "/lib64", "/dev/urandom"]


@contextlib.contextmanager
def sandlock():
    import sandlock

    with sandlock.Sandbox(fs_readable=SANDLOCK_READS, cwd="/usr") as sb:

        def run(code):
            result = sb.run([sys.executable, "-c", code])
            assert result.success, result
            return result.stdout.decode()

        yield run


def llm_sandbox_session(**options):
    """On bubblewrap, and without the venv that it would make at each start, which takes seconds."""
    from llm_sandbox.bubblewrap import BubblewrapSession
    from llm_sandbox.local.config import DEFAULT_READ_ONLY_PATHS, LocalSandboxConfig

    shown = (*DEFAULT_READ_ONLY_PATHS, *peers.PROGRAMS)
    config = LocalSandboxConfig(read_only_paths=shown, python_executable=sys.executable, network="none")
    return BubblewrapSession(sandbox_config=config, skip_environment_setup=True, **options)


@contextlib.contextmanager
def llm_sandbox():
    with llm_sandbox_session() as session:
        yield lambda code: session.run(code).stdout


def gvisor_mounts():
    import gvisor

    return [gvisor.Mount.bind(path, path, readonly=True) for path in peers.PROGRAMS if path != "/usr"]


@contextlib.contextmanager
def gvisor_bindings():
    import gvisor

    with gvisor.Sandbox(network="none", mounts=gvisor_mounts()) as sb:
        yield lambda code: sb.exec(sys.executable, "-c", code)[0]


def ours(backend, **arguments):
    @contextlib.contextmanager
    def opened():
        with Sandbox(backend, **arguments) as sb:
            yield lambda code: sb.run(code).stdout

    return opened


def answer(run, code):
    output = run(code)
    assert output == "42\n", f"it printed {output!r}"


def starts(opened, code, count):
    def open_run_close():
        with opened() as run:
            answer(run, code)

    open_run_close()
    return timed(open_run_close, count)


def further_runs(opened, count):
    with opened() as run:
        answer(run, peers.CODE)
        return timed(lambda: answer(run, peers.CODE), count)


def compare(backend, name, library, count):
    """A library that starts a Python for each run keeps no variables, which ours does."""
    try:
        theirs = starts(library, peers.CODE, count)
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:200]
        yield Absent(f"`{backend}`: open, run, close", name, reason)
        return
    yield Row(f"`{backend}`: open, run, close", starts(ours(backend), peers.CODE, count), name, theirs)
    preloaded = starts(ours(backend, preload=["pandas"]), peers.PANDAS, count)
    theirs = starts(library, peers.PANDAS, min(count, 5))
    yield Row(f"`{backend}`, pandas preloaded: open, run, close", preloaded, name, theirs)
    yield Row(f"`{backend}`: a warm `run`", further_runs(ours(backend), 500), name, further_runs(library, 30))


@benchmark
def library_sandlock():
    yield from compare("process", "sandlock", sandlock, 200)


@benchmark
def library_llm_sandbox():
    yield from compare("process", "llm-sandbox", llm_sandbox, 200)


@benchmark
def library_gvisor():
    yield from compare("gvisor", "gVisor's bindings", gvisor_bindings, 3)
