from tools.benchmarks import record
from tools.benchmarks.measure import Absent, Row


def test_a_run_replaces_its_own_rows_and_adds_none():
    table = [f"| {work} | 1 ms | peer | 2 ms | 0.5 |" for work in "abc"]
    printed = [str(Row("b", [3000], "peer", [2], 1)), "b took 1 s", str(Absent("b", "other", "no wheel"))]
    assert record.merged(table, record.printed("\n".join(printed))) == [
        table[0],
        "| b | 3000 ms | peer | 2 ms | 1.5e+03 |",
        table[2],
    ]


def test_a_row_changes_one_line_of_the_page():
    page = record.PAGE.read_text().split("\n")
    changed = record.merged(page, [str(Row("`gvisor`: a warm `run`", [7], "ipykernel", [1]))])
    assert [new for old, new in zip(page, changed, strict=True) if old != new] == [
        "| `gvisor`: a warm `run` | 7 ms | ipykernel | 1 ms | 7 |"
    ]


def test_a_run_without_the_charts_rows_leaves_the_chart_alone(tmp_path):
    record.draw([str(Row("`process`: a warm `run`", [1], "peer", [2]))], tmp_path / "chart.svg")
    assert not (tmp_path / "chart.svg").exists()


def test_the_chart_groups_the_episodes_by_depth(tmp_path):
    rows = [
        str(Row("`process`: an episode", [1100], "no sandbox", [1000], 1.15)),
        str(Row("`process`: an episode", [1100], "a peer", [2500], 1)),
        str(Row("`gvisor`: an episode", [4000], "no sandbox", [1000])),
    ]
    assert record.episodes(rows) == {
        "": {"no sandbox": 1},
        "process": {"isolate": 1.1, "a peer": 2.5},
        "gvisor": {"isolate": 4},
    }
    record.draw(rows, tmp_path / "chart.svg")
    assert ">2.5 s<" in (tmp_path / "chart.svg").read_text()
