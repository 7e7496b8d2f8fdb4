"""A chat about a spreadsheet: upload it, query it, plot it, and download the files that each turn made.

    pip install pandas openpyxl matplotlib plotly
    python examples/data_chat.py [--backend gvisor] [--out DIRECTORY]

No model is called. `TURNS` has the cells that one would write, and `str(result)` is what it would read.
"""

import argparse
import base64
import json
import tempfile
from pathlib import Path

import pandas as pd

from isolate import Sandbox

PLOTLY, TABLE = "application/vnd.plotly.v1+json", "application/vnd.dataresource+json"

TURNS = {
    "What is in this file?": """```python
!ls *.xlsx
import pandas as pd
sales = pd.read_excel("sales.xlsx")
sales.head(3)
```""",
    "Which region sold the most?": """
totals = sales.groupby("region", as_index=False).amount.sum()
totals.set_index("region").amount.idxmax()
""",
    "Plot it by month.": """
%matplotlib inline
sales.pivot(index="month", columns="region", values="amount").plot(title="Sales by month");
""",
    "Make an interactive chart of the totals, and give me them as a file.": """
import plotly.express as px
px.bar(totals, x="region", y="amount", title="Sales by region").show()
totals.to_csv("totals.csv", index=False)
""",
}


def write_spreadsheet(path: Path) -> None:
    """Stands in for the user's upload."""
    months = pd.date_range("2025-01-01", periods=3, freq="MS")
    amounts = [120, 135, 150, 80, 95, 70]
    rows = {"month": [*months, *months], "region": ["north"] * 3 + ["south"] * 3, "amount": amounts}
    pd.DataFrame(rows).to_excel(path, index=False)


def take_turn(sb: Sandbox, code: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    before = sb.mark()
    result = sb.run(code).check()
    print(result)
    for number, output in enumerate(result.outputs):  # what an application would put on its page
        if "image/png" in output:
            (folder / f"figure-{number}.png").write_bytes(base64.b64decode(output["image/png"]))
        for name, mime_type in (("chart", PLOTLY), ("table", TABLE)):
            if mime_type in output:
                (folder / f"{name}-{number}.json").write_text(json.dumps(output[mime_type]))
    changes = sb.changes(since=before)
    for path in (*changes.added, *changes.changed):
        if sb.files.stat(path).kind == "file":
            sb.files.download(path, folder / Path(path).name)
    for file in sorted(folder.iterdir()):
        print(f"[saved {file}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend")
    parser.add_argument(
        "--out", type=Path, help="where the downloads go; by default a new temporary directory"
    )
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="data-chat-"))
    out.mkdir(parents=True, exist_ok=True)
    write_spreadsheet(out / "sales.xlsx")

    with Sandbox(options.backend) as sb:
        sb.files.upload(out / "sales.xlsx", "sales.xlsx")
        for number, (question, code) in enumerate(TURNS.items(), 1):
            print(f"\n> {question}")
            take_turn(sb, code, out / f"turn-{number}")
        totals = sb.get("totals")
    print(f"\nA {type(totals).__name__} of our own, whose amounts add up to {totals.amount.sum()}")


if __name__ == "__main__":
    main()
