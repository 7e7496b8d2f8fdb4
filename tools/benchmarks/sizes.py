"""Ten times the input should cost about ten times the time."""

import contextlib
import tempfile
from pathlib import Path

from isolate import Limits, Sandbox

from .measure import Row, benchmark, in_turns

MB = 1_000_000
# Room for caches and the garbage collector. Quadratic work gives about 100.
AT_MOST = 15


def _ok(result, stdout):
    assert result.check().stdout == stdout


def code(sb, size):
    source = "x = 1\n" * size
    return lambda: sb.run(source).check()


def literal(sb, size):
    source = f"print(len({'x' * size!r}))"
    return lambda: _ok(sb.run(source, fresh=True), f"{size}\n")


def script(sb, size):
    source = ": one line\n" * size
    return lambda: sb.shell(source).check()


def arguments(sb, size):
    return lambda: sb.exec(["true", *["argument"] * size]).check()


def variables(sb, size):
    rows = [{"id": number, "name": "row"} for number in range(size)]
    return lambda: _ok(sb.run("print(len(rows))", variables={"rows": rows}), f"{size}\n")


def value(sb, size):
    def work():
        assert len(sb.run(f"list(range({size}))").value) == size

    return work


def nesting(sb, size):
    nested = 0
    for _ in range(size):
        nested = [nested]
    data = [nested] * 1000

    def work():
        assert sb.run("data", variables={"data": data}).value == data

    return work


def stdin(sb, size):
    data = bytes(size)
    return lambda: _ok(sb.exec(["wc", "-c"], input=data), f"{size}\n")


def line(sb, size):
    def work():
        with sb.spawn(["head", "-c", str(size), "/dev/zero"]) as command:
            assert len(command.stdout.readline()) == size

    return work


def _filled(sb, size):
    sb.run(
        f"import os; os.makedirs('{size}', exist_ok=True)\nfor n in range({size}): os.mknod(f'{size}/{{n}}')"
    ).check()
    return str(size)


def listing(sb, size):
    folder = _filled(sb, size)
    return lambda: sb.files.list(folder)


def changes(sb, size):
    _filled(sb, size)
    return sb.changes


def transfer(sb, size):
    folder = _filled(sb, size)

    def work():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as host:
            sb.files.download(folder, Path(host, "tree"))
            sb.files.upload(Path(host, "tree"), "copy")

    return work


def fork(sb, size):
    _filled(sb, size)
    return lambda: sb.fork(memory=False).close()


WORKS = {
    "lines of Python": (code, 10_000),
    "bytes in a script's literal": (literal, 5 * MB),
    "lines of shell": (script, 20_000),
    "arguments": (arguments, 5000),
    "records in `variables`": (variables, 20_000),
    "numbers in a value": (value, 100_000),
    "levels of nesting, both ways": (nesting, 9),
    "bytes of stdin": (stdin, 20 * MB),
    "bytes in one `readline`": (line, 5 * MB),
    "files listed": (listing, 3000),
    "files in `changes()`": (changes, 3000),
    "files downloaded and uploaded": (transfer, 2000),
    "files forked": (fork, 2000),
}


@benchmark
def sizes():
    for what, (prepare, size) in WORKS.items():
        with contextlib.ExitStack() as stack:
            sandboxes = [
                stack.enter_context(Sandbox("process", limits=Limits(output="64MiB"))) for _ in range(2)
            ]
            large, small = in_turns(*map(prepare, sandboxes, (10 * size, size)), count=3, turns=3)
        yield Row(f"{10 * size:,} {what}", large, "a tenth as many", small, AT_MOST)
