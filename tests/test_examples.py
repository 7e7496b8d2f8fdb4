import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_quickstart():
    output = subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py"], text=True)
    for line in (
        "total on process: 230",
        "['north', 'south']",
        "Read-only file system",
        "timeout",
        "there: 3",
    ):
        assert line in output


def test_api_key():
    lines = subprocess.check_output([sys.executable, EXAMPLES / "api_key.py"], text=True).splitlines()
    assert lines[0] == "on process, the API says: the key is right"
    assert lines[1].startswith("the code sees: isolate-secret-")
    assert "other.example.test:443 was denied" in lines[2]


def test_grading_gets_every_kind_of_verdict_right():
    output = subprocess.check_output([sys.executable, EXAMPLES / "grade.py", "--count", "30"], text=True)
    assert "0 verdicts differ" in output
    assert "memory limit" in output


def test_data_chat(tmp_path):
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "data_chat.py", "--out", tmp_path], text=True
    )
    for line in ("'north'", "x (region): north, south; y (amount): 405, 245", "add up to 650"):
        assert line in output
    saved = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("turn-*/*"))
    assert saved == ["turn-1/table-0.json", "turn-3/figure-0.png", "turn-4/chart-0.json", "turn-4/totals.csv"]
    assert (tmp_path / "turn-4/totals.csv").read_text() == "region,amount\nnorth,405\nsouth,245\n"
