"""`python -m tests.benchmarks [WORD...]` runs the benchmarks whose names hold one of the words, or all."""

import importlib
import pkgutil
import sys
import warnings

from isolate import WeakerIsolationWarning

from . import __path__
from .measure import BENCHMARKS, HEADER


def main(words):
    warnings.simplefilter("ignore", WeakerIsolationWarning)
    for module in pkgutil.iter_modules(__path__):
        if module.name != "__main__":
            importlib.import_module(f"{__package__}.{module.name}")
    chosen = [run for name, run in BENCHMARKS.items() if not words or any(word in name for word in words)]
    if not chosen:
        sys.exit(f"No benchmark matches. There are: {', '.join(BENCHMARKS)}")
    print(HEADER)
    missed = 0
    for run in chosen:
        for row in run():
            print(row, flush=True)
            missed += row.missed
    return f"{missed} missed" if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
