"""Run CPython's regression tests outside and in each backend, and compare them case by case."""

import argparse
import contextlib
import fnmatch
import functools
import json
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.conformance import targets
from tests.host import CHECKOUT

from . import runs
from .runs import PASSED
from .suite import SUITE

# The slowest come first.
MODULES = """
    multiprocessing_spawn multiprocessing_forkserver multiprocessing_fork asyncio subprocess signal socket io
    threading selectors poll epoll select os posix tempfile shutil pathlib glob fileio mmap fcntl resource pty
    openpty time pwd grp
""".split()  # noqa: SIM905
# For a machine that is emulated. These need no other file of the suite.
SHORT = ["tempfile", "fileio", "mmap", "select", "epoll", "fcntl", "pty", "glob"]
# With no IP sockets, as on landlock, these wait until their deadline for a server that could not start.
NEED_LOOPBACK = ("test_multiprocessing", "test_asyncio")
PAGE = CHECKOUT / "docs/reliability.md"
# On this backend, every difference has to be on that page.
ACCOUNTED_FOR = "process"


def listed():
    """The patterns in the first column of the page's table of guards."""
    section = PAGE.read_text().partition("### What the guards stop")[2].partition("\n#")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return [pattern for cell in cells for pattern in re.findall(r"`([^`]+)`", cell)]


def is_listed(case, patterns):
    return any(fnmatch.fnmatchcase(case, pattern) for pattern in patterns)


@contextlib.contextmanager
def part_of_suite(modules):
    """A mount that is copied in should be small."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        for name in ("__init__", "support", "tf_inherit_check", *modules):
            for pattern in (f"{name}.py", f"__pycache__/{name}.*", f"{name}/**/*.py*"):
                for path in SUITE.glob(f"test/{pattern}"):
                    copy = folder / path.relative_to(SUITE)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, copy)
        yield Path(folder)


def differences(run, module, expected):
    """The `expected` cases that do not pass, and how many passed only at a second try.

    Many cases depend on timing, so each gets that second try.
    """

    def missed(cases, outcomes):
        return {case: outcomes.get(case, "no outcome") for case in cases if outcomes.get(case) != PASSED}

    first = missed(expected, run(module))
    again = [case for case, outcome in first.items() if not outcome.startswith("skipped")]
    if not again:
        return first, 0
    last = missed(first, run(module, again))
    return {case: first[case] for case in last}, len(first) - len(last)


def compare(name, suite, expected, pool, *, one_sandbox):
    """Print how `name` differs from the control, and return the cases that it does."""
    if name == "landlock":
        print(f"{name}: {' and '.join(NEED_LOOPBACK)} are left out, since it has no loopback")
        expected = {
            module: cases for module, cases in expected.items() if not module.startswith(NEED_LOOPBACK)
        }
    with targets.prepare(name) as backend, contextlib.ExitStack() as stack:
        run = functools.partial(runs.in_a_new_sandbox, backend, suite)
        if one_sandbox:
            run = stack.enter_context(runs.sandbox(backend, suite))
        results = list(pool.map(lambda module: differences(run, module, expected[module]), expected))
    missed = {case: outcome for cases, _ in results for case, outcome in cases.items()}
    for case, outcome in missed.items():
        print(f"  {name}: {case}: {' '.join(outcome.split())[:200]}")
    total = sum(map(len, expected.values()))
    passed, retried = total - len(missed), sum(count for _, count in results)
    print(
        f"{name}: {passed} of {total} pass ({passed / (total or 1):.2%}), {retried} at a second try",
        flush=True,
    )
    if total and not passed:
        sys.exit(f"Nothing ran on {name}. A microVM has only the caller's Python, so call with the system's.")
    return missed


def control(suite, modules, pool, saved):
    """By module, the cases that pass outside."""
    outcomes = json.loads(saved.read_text()) if saved and saved.exists() else {}
    new = [module for module in modules if module not in outcomes]
    outcomes.update(zip(new, pool.map(functools.partial(runs.outside, suite), new), strict=True))
    if saved:
        saved.write_text(json.dumps(outcomes))
    passing = {m: [case for case, outcome in outcomes[m].items() if outcome == PASSED] for m in modules}
    if empty := [module for module in modules if not passing[module]]:
        sys.exit(f"Nothing of {', '.join(empty)} passes outside, so there is nothing to compare.")
    count = sum(len(outcomes[module]) for module in modules)
    print(f"outside: {sum(map(len, passing.values()))} of {count} pass", flush=True)
    return passing


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="ISOLATE_TEST_BACKENDS picks the backends.")
    parser.add_argument("modules", nargs="*", help="such as os or asyncio")
    parser.add_argument("--short", action="store_true", help=f"only {', '.join(SHORT)}, in one sandbox")
    parser.add_argument("--jobs", type=int, default=4, help="modules at once; most of them sleep")
    parser.add_argument("--control", type=Path, help="a file that keeps the outcomes outside between runs")
    options = parser.parse_args()
    if os.geteuid() == 0:
        sys.exit("The control has to run as an ordinary user. `nox -s compat` sees to that.")
    if not SUITE.exists():
        sys.exit("CPython's tests are not unpacked. Run `python -m tools.compat.suite` first.")
    modules = [f"test_{name}" for name in options.modules or (SHORT if options.short else MODULES)]
    chosen_suite = part_of_suite(modules) if options.short else contextlib.nullcontext(SUITE)
    with chosen_suite as suite, ThreadPoolExecutor(1 if options.short else options.jobs) as pool:
        expected = control(suite, modules, pool, options.control)
        missed = {
            name: compare(name, suite, expected, pool, one_sandbox=options.short) for name in targets.chosen()
        }
    patterns = listed()
    if unlisted := [case for case in missed.get(ACCOUNTED_FOR, ()) if not is_listed(case, patterns)]:
        sys.exit(f"These fail on {ACCOUNTED_FOR}, and {PAGE.name} names no guard:\n" + "\n".join(unlisted))


if __name__ == "__main__":
    main()
