"""Grade many small programs on stdin test cases, each in a fresh sandbox.

    python examples/grade.py --count 10000
    python examples/grade.py --count 10000 --ray auto

The programs are generated, so the right verdict of each is known. The exit code is 1 if any verdict differs.
"""

import argparse
import collections
import random
import sys
import time

from isolate import Limits, Pool

READ = "a, b = map(int, input().split())\n"
# A verdict, how many programs in a hundred earn it in this way, and the rest of their source.
KINDS = [
    ("accepted", 60, "print(a * {n} + b)"),
    ("accepted", 20, "print(sum([a] * {n}, b))"),
    ("wrong answer", 12, "print(a * {n} - b)"),
    ("wrong answer", 1, "print(a * {n} + b if a < 100 else 0)"),
    ("runtime error", 3, "print(a * {n} // (b - b))"),
    ("runtime error", 1, "import ctypes; ctypes.string_at(0)"),
    ("runtime error", 1, "print(a * {n} + b, flush=True); import os; os._exit(3)"),
    ("time limit", 0.7, "while a: b += {n}"),
    ("time limit", 0.3, "import time; time.sleep(300 + {n})"),
    ("memory limit", 1, "kept = [b'x' * 2**23 for _ in range(128)]; print(a * {n} + b)"),
]
VERDICTS = {"cpu": "time limit", "timeout": "time limit", "memory": "memory limit"}


def submissions(count):
    """Yield (the right verdict, the source, its test cases). Every kind comes at least once."""
    chance = random.Random(0)
    kinds = KINDS + chance.choices(KINDS, [share for _, share, _ in KINDS], k=count)
    for verdict, _, source in kinds[:count]:
        n = chance.randint(2, 999)
        cases = [(chance.randint(*span), chance.randint(1, 99)) for span in ((1, 99), (100, 999))]
        yield verdict, READ + source.format(n=n), [(f"{a} {b}\n", f"{a * n + b}\n") for a, b in cases]


def grade(sb, submission):
    """The expected output stays on the host, where the program cannot read or forge the comparison."""
    source, cases = submission
    for given, expected in cases:
        result = sb.run(source, fresh=True, input=given, cpu_time=0.5, timeout=3)
        if not result.ok:
            return VERDICTS.get(result.reason, "runtime error")
        if result.stdout != expected:
            return "wrong answer"
    return "accepted"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--backend")
    parser.add_argument("--size", type=int, help="how many sandboxes at once")
    parser.add_argument("--ray", metavar="ADDRESS", help="use this Ray cluster")
    options = parser.parse_args()
    pool_class = Pool
    if options.ray:
        import ray

        from isolate.integrations.ray import RayPool

        ray.init(options.ray)
        pool_class = RayPool

    right, *work = zip(*submissions(options.count), strict=True)
    start = time.monotonic()
    with pool_class(options.size, backend=options.backend, limits=Limits(memory="64MiB")) as pool:
        verdicts = list(pool.map(grade, list(zip(*work, strict=True))))
    mistakes = [(given, due) for given, due in zip(verdicts, right, strict=True) if given != due]
    print(
        f"{len(verdicts)} programs in {time.monotonic() - start:.0f} s: {dict(collections.Counter(verdicts))}"
    )
    print(f"{len(mistakes)} verdicts differ from the right ones", *mistakes[:10])
    return bool(mistakes)


if __name__ == "__main__":
    sys.exit(main())
