"""`python -m tools.benchmarks [WORD...]` runs the benchmarks whose names hold one of the words, or all.

A word that is a whole name selects that one alone. `record` puts the printed rows into the docs.
"""

import importlib
import pkgutil
import subprocess
import sys
import time
import warnings

from isolate import WeakerIsolationWarning

from . import __path__
from .measure import BENCHMARKS


def select(words):
    def matches(word, name):
        return word == name or (word in name and word not in BENCHMARKS)

    for word in words:
        if not any(matches(word, name) for name in BENCHMARKS):
            sys.exit(f"No benchmark matches {word!r}. There are: {', '.join(BENCHMARKS)}")
    return [name for name in BENCHMARKS if not words or any(matches(word, name) for word in words)]


def run(name):
    began, missed = time.monotonic(), 0
    for row in BENCHMARKS[name]():
        print(row, flush=True)
        missed += row.missed
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return missed


def main(words):
    warnings.simplefilter("ignore", WeakerIsolationWarning)
    for module in pkgutil.iter_modules(__path__):
        if module.name != "__main__":
            importlib.import_module(f"{__package__}.{module.name}")
    names = select(words)
    if len(names) == 1:
        return int(run(names[0]) > 0)
    # Each in a process of its own, so that none inherits another's imports, threads or failure.
    failed = [name for name in names if subprocess.call([sys.executable, "-m", __package__, name])]
    return f"Missed a target, or failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
