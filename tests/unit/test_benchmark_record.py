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


def test_the_page_has_the_table():
    assert record.HEADER in record.PAGE.read_text()


def test_a_run_without_the_charts_rows_leaves_the_chart_alone(tmp_path):
    record.draw([str(Row("`process`: a warm `run`", [1], "peer", [2]))], tmp_path / "chart.svg")
    assert not (tmp_path / "chart.svg").exists()
