"""`python -m tools.benchmarks.record < OUTPUT` puts printed rows into the docs, and draws the chart.

It is a step of its own because the benchmarks run as a user who may not be able to write there.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
HEADER = "| Work | Median (p99) | Peer | Its median (p99) | Ratio |\n|---|---|---|---|---|\n"

# The title of each panel, and the rows that it shows.
_PANELS = {
    "Open, run print(6 * 7), close": r"`(process|gvisor)`: open, run, close",
    "The same with pandas, which isolate preloads": r"`(process|gvisor)`, pandas preloaded: open, run, close",
    "One more run in an open sandbox": r"`(process|gvisor)`: a warm `run`",
}


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def printed(output):
    return [line for line in output.splitlines() if line.startswith("| ") and len(cells(line)) == 6]


def merged(table, rows):
    """A printed row, less its target, replaces the one with its work and peer. The page chooses its rows."""
    new = {tuple(cells(row)[:3:2]): f"| {' | '.join(cells(row)[:-1])} |" for row in rows}
    return [new.get(tuple(cells(row)[:3:2]), row) for row in table]


def medians(rows, pattern):
    """Milliseconds by name. Ours come from the row that has a target, where there are several."""
    found = {}
    for work, ours, peer, theirs, ratio, target in map(cells, rows):
        if ratio and (match := re.fullmatch(pattern, work)):
            name = f"isolate, {match[1]}"
            if target or name not in found:
                found[name] = float(ours.split()[0])
            found[peer.replace("`", "")] = float(theirs.split()[0])
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def draw(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    panels = {title: medians(rows, pattern) for title, pattern in _PANELS.items()}
    if not all(panels.values()):
        print(f"{path} stays as it is: this run lacks some of its rows.", file=sys.stderr)
        return
    heights = [len(times) + 0.5 for times in panels.values()]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "isolate", "font.size": 9}):
        figure = Figure((7, 0.2 * sum(heights) + 1.4), layout="constrained")
        plots = figure.subplots(len(panels), sharex=True, height_ratios=heights)
        for plot, (title, times) in zip(plots, panels.items(), strict=True):
            for name, time in times.items():
                plot.plot(time, name, "o", color="#1f6feb" if name.startswith("isolate") else "#8c959f")
                plot.annotate(f"{time:g} ms", (time, name), (7, -3), textcoords="offset points")
            plot.set(xscale="log", xlim=(0.1, 20_000), ylim=(-0.7, len(times) - 0.3))
            plot.set_title(title, loc="left", fontweight="bold", fontsize=9)
            plot.grid(axis="x", color="#eaeef2")
            plot.minorticks_off()
            plot.spines[["top", "right"]].set_visible(False)
        plots[-1].xaxis.set_major_formatter("{x:g}")
        plots[-1].set_xlabel("Median time in milliseconds, on a logarithmic scale")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    before, header, rest = PAGE.read_text().partition(HEADER)
    table, gap, after = rest.partition("\n\n")
    if not header:
        sys.exit(f"{PAGE} has no table that starts with:\n{HEADER}")
    rows = printed(sys.stdin.read())
    PAGE.write_text(before + header + "\n".join(merged(table.splitlines(), rows)) + gap + after)
    draw(rows, CHART)


if __name__ == "__main__":
    main()
