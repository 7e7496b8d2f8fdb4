from tools.benchmarks import record
from tools.benchmarks.measure import Absent, Row


def test_a_run_replaces_its_own_rows_and_keeps_the_others():
    table = [str(Row(work, [1], "peer", [2])) for work in ("a", "b", "c")]
    printed = [str(Row("b", [3000], "peer", [2], 1)), "b took 1 s", str(Absent("b", "other", "no wheel"))]
    assert record.merged(table, "\n".join(printed)) == [
        table[0],
        "| b | 3000 ms | peer | 2 ms | 1.5e+03 | 1, missed |",
        "| b |  | other | cannot run: no wheel |  |  |",
        table[2],
    ]
