"""The magics that wrap Python code: to time it, profile it, or capture what it shows."""

from __future__ import annotations

import contextlib
import io
import re
import resource
import sys
import time
import types

from .. import display, evaluate
from .common import Call, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TIMEIT_OPTION = re.compile(r"-(?:([nrp])\s*(\d+)|([oq]+))(?:\s+|$)")
_RUNS = 7


def _duration(seconds: float) -> str:
    if seconds >= 60:
        return f"{int(seconds // 60)}min {int(seconds % 60)}s"
    for unit in ("s", "ms", "μs"):
        if seconds >= 0.9995:
            return f"{seconds:.3g} {unit}"
        seconds *= 1000
    return f"{seconds:.3g} ns"


def _run(call: Call) -> object:
    """The cell beneath the magic, or the statement after it."""
    if call.body:
        if call.line:
            raise UsageError(f"%%{call.name} takes nothing on its own line. Put the code beneath it.")
        return call.shell.run_body(call)
    source, filename = "\n" * (call.frame.f_lineno - 1) + call.line, call.frame.f_code.co_filename
    if call.line.startswith(("!", "%")):
        source = call.shell.translate(source, filename)
    try:
        code = compile(source, filename, "eval", dont_inherit=True)
    except SyntaxError:
        code = None
    return call.evaluate(code or compile(source, filename, "exec", dont_inherit=True))


def _time(call: Call) -> object:
    """Run the code once, and say how long it took."""
    before, started = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    value = _run(call)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    user, system = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    print(f"CPU times: user {_duration(user)}, sys: {_duration(system)}, total: {_duration(user + system)}")
    print(f"Wall time: {_duration(wall)}")
    return value


def _timeit(call: Call) -> object:
    """Time the code over -r runs of -n loops. -o gives the figures, and -q prints none."""
    numbers, flags, line = {}, "", call.line
    while option := _TIMEIT_OPTION.match(line):
        numbers[option[1]], flags, line = int(option[2] or 0), flags + (option[3] or ""), line[option.end() :]
    statement, setup = (call.body, line) if call.body else (line, "")
    names = {**call.frame.f_globals, **call.frame.f_locals}
    timer = evaluate.standard("timeit").Timer(statement, setup or "pass", globals=names)
    loops, runs = numbers.get("n") or timer.autorange()[0], numbers.get("r") or _RUNS
    timings = [seconds / loops for seconds in timer.repeat(runs, loops)]
    mean = sum(timings) / runs
    deviation = (sum((each - mean) ** 2 for each in timings) / runs) ** 0.5
    if "q" not in flags:
        counts = f"{runs} run{'s' * (runs != 1)}, {loops:,} loop{'s' * (loops != 1)} each"
        print(f"{_duration(mean)} ± {_duration(deviation)} per loop (mean ± std. dev. of {counts})")
    figures = {"average": mean, "stdev": deviation, "best": min(timings), "worst": max(timings)}
    return (
        types.SimpleNamespace(loops=loops, repeat=runs, timings=timings, **figures) if "o" in flags else None
    )


def _prun(call: Call) -> None:
    """Profile the code. -s names the order, and -l the number of lines."""
    options = {"s": "tottime", "l": "30"}
    while option := re.match(r"-([sl])\s*(\w+)\s*", call.line):
        options[option[1]], call.line = option[2], call.line[option.end() :]
    profile = evaluate.standard("cProfile").Profile()
    profile.runcall(_run, call)
    evaluate.standard("pstats").Stats(profile).sort_stats(options["s"]).print_stats(int(options["l"]))


class Captured:
    """What `%%capture NAME` keeps."""

    def __init__(self) -> None:
        self.stdout = self.stderr = ""
        self.outputs: list[dict[str, Any]] = []

    def __str__(self) -> str:
        return self.stdout

    def show(self) -> None:
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        display.display(*self.outputs, raw=True)

    __call__ = show


def _capture(call: Call) -> object:
    """Hide what the cell prints and shows, and keep it in NAME if there is one."""
    options, words = call.options("", "no-stdout", "no-stderr", "no-display")
    captured, stdout, stderr = Captured(), io.StringIO(), io.StringIO()
    usual, own = display.collector, display.OutputCollector()
    own.limit = usual.limit
    with contextlib.ExitStack() as stack:
        if "--no-stdout" not in options:
            stack.enter_context(contextlib.redirect_stdout(stdout))
        if "--no-stderr" not in options:
            stack.enter_context(contextlib.redirect_stderr(stderr))
        if "--no-display" not in options:
            display.collector = own
        try:
            value = call.shell.run_body(call)
            if display.collector is usual:
                return value
            if value is not None and not call.shell.notebook.is_quiet:
                own.add(value)
            own.show_figures()
            return None
        finally:
            display.collector = usual
            captured.stdout, captured.stderr = stdout.getvalue(), stderr.getvalue()
            captured.outputs = own.take({}).get("outputs", [])
            call.namespace.update(dict.fromkeys(words[:1], captured))


LINE_MAGICS: dict[str, Callable[[Call], object]] = {"time": _time, "timeit": _timeit, "prun": _prun}
CELL_MAGICS: dict[str, Callable[[Call], object]] = {**LINE_MAGICS, "capture": _capture}
