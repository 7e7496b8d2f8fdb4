"""Timing, and the table of results. A module in this package marks its benchmarks with `@benchmark`."""

import dataclasses
import statistics
import time

BENCHMARKS = {}


def benchmark(function):
    """Register a function that yields `Row`s."""
    BENCHMARKS[function.__name__] = function
    return function


@dataclasses.dataclass
class Row:
    work: str
    ours: list[float]
    peer_name: str
    peer: list[float]
    at_most: float | None = None
    unit: str = "ms"

    @property
    def ratio(self):
        return statistics.median(self.ours) / statistics.median(self.peer)

    @property
    def missed(self):
        return self.at_most is not None and self.ratio > self.at_most

    def __str__(self):
        target = "" if self.at_most is None else f"{self.at_most:.3g}{', missed' * self.missed}"
        cells = self.work, self._summary(self.ours), self.peer_name, self._summary(self.peer)
        return f"| {' | '.join(cells)} | {self.ratio:.3g} | {target} |"

    def _summary(self, samples):
        median = f"{_rounded(statistics.median(samples))} {self.unit}".strip()
        if len(samples) < 10:
            return median
        return f"{median} ({_rounded(statistics.quantiles(samples, n=100, method='inclusive')[-1])})"


@dataclasses.dataclass
class Absent:
    """The row of a peer that cannot run here."""

    work: str
    peer_name: str
    reason: str
    missed = False

    def __str__(self):
        return f"| {self.work} |  | {self.peer_name} | cannot run: {self.reason} |  |  |"


def _rounded(number):
    """To three digits, with no exponent."""
    return f"{float(f'{number:.3g}'):g}"


def timed(work, count):
    """Milliseconds for each of `count` runs in a row."""
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        samples.append((time.perf_counter() - start) * 1000)
    return samples


def in_turns(*works, count, turns=5):
    """Time each work `count` times, taking turns, so that a change in the machine's load hits all alike."""
    samples = [[] for _ in works]
    for work in works:
        work()  # one-off costs, such as starting the fork server
    for _ in range(turns):
        for own, work in zip(samples, works, strict=True):
            own += timed(work, count // turns)
    return samples
