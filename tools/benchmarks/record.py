"""`python -m tools.benchmarks.record < OUTPUT` puts printed rows into the docs, and draws the chart.

It is a step of its own because the benchmarks run as a user who may not be able to write there.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/performance.md"
CHART = PAGE.with_name("episode.svg")

# The chart has a background of its own, so that it reads the same on light and dark pages.
_OURS, _PEER, _TEXT = "#1f6feb", "#afb8c1", "#1f2328"
_TITLE = "An AI agent's episode, in seconds (median; shorter is better)"
_STEPS = "Start, copy a repository in, 50 commands, 50 file operations, pytest, the diff, close"


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def printed(output):
    return [line for line in output.splitlines() if line.startswith("| ") and len(cells(line)) == 6]


def merged(lines, rows):
    """A printed row, less its target, replaces the one with its work and peer. The page chooses its rows."""
    new = {tuple(cells(row)[:3:2]): f"| {' | '.join(cells(row)[:-1])} |" for row in rows}
    return [new.get(tuple(cells(line)[:3:2]), line) for line in lines]


def episodes(rows):
    """Seconds by side, for each depth in the order printed. No sandbox comes first, with no depth."""
    found = {"": {}}
    for work, ours, peer, theirs, ratio, _ in map(cells, rows):
        if ratio and (match := re.fullmatch(r"`(\w+)`: an episode", work)):
            found.setdefault(match[1], {})["isolate"] = float(ours.split()[0]) / 1000
            found["" if peer == "no sandbox" else match[1]][peer] = float(theirs.split()[0]) / 1000
    return found


def draw(rows, path):
    import matplotlib
    from matplotlib.figure import Figure

    depths = episodes(rows)
    if not depths[""]:
        print(f"{path} stays as it is: this run has no episode.", file=sys.stderr)
        return
    style = {"svg.fonttype": "none", "svg.hashsalt": "isolate", "font.size": 9, "text.color": _TEXT}
    with matplotlib.rc_context({**style, "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"]}):
        figure = Figure((7.4, 3.9), facecolor="white")
        figure.text(0.02, 0.935, _TITLE, fontweight="bold", fontsize=10.5)
        figure.text(0.02, 0.885, _STEPS)
        plot = figure.add_axes((0.38, 0.08, 0.59, 0.77))
        beside, row = plot.get_yaxis_transform(), 0
        for depth, sides in depths.items():
            plot.text(-0.61, row, depth, transform=beside, va="center", fontweight="bold")
            for name, seconds in sides.items():
                bar = plot.barh(row, seconds, 0.8, color=_OURS if name == "isolate" else _PEER)
                plot.bar_label(bar, fmt="{:.3g} s", padding=3)
                plot.text(-0.015, row, name, transform=beside, ha="right", va="center")
                row += 1
            row += 0.6
        plot.margins(x=0.12, y=0.02)
        plot.invert_yaxis()
        plot.set_yticks([])
        plot.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    rows = printed(sys.stdin.read())
    PAGE.write_text("\n".join(merged(PAGE.read_text().split("\n"), rows)))
    draw(rows, CHART)


if __name__ == "__main__":
    main()
