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
