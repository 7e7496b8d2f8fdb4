"""A small file's read, write and stat, beside a cell that does the same."""

from isolate import Sandbox
from isolate.backends import Container
from tests.support import engines

from .measure import Row, benchmark, in_turns

TEXT = "x" * 1024


def small_files(backend, label):
    with Sandbox(backend) as sandbox:
        files = sandbox.files
        files.write_text("small", TEXT)
        sandbox.run(f"import os; text = {TEXT!r}").check()
        works = {
            "read": (lambda: files.read_text("small"), "with open('small') as f: read = f.read()\nread"),
            "write": (lambda: files.write_text("small", TEXT), "with open('small', 'w') as f: f.write(text)"),
            "stat": (lambda: files.stat("small"), "os.stat('small').st_size"),
        }
        for name, (work, code) in works.items():
            ours, theirs = in_turns(work, lambda code=code: sandbox.run(code).check(), count=400, turns=40)
            yield Row(f"`{label}`: {name} a file of 1 KiB", ours, "a cell that does it", theirs, 1)


@benchmark
def small_files_native():
    for backend in ("landlock", "process", "gvisor"):
        yield from small_files(backend, backend)


@benchmark
def small_files_containers():
    for kind in engines.KINDS:
        with engines.running(kind) as engine:
            yield from small_files(Container(engine=engine.url), f"container` on `{kind}")
