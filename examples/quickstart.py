"""Analyse a mounted CSV in a sandbox: `python examples/quickstart.py [BACKEND]`."""

import sys
import tempfile
from pathlib import Path

from isolate import Limits, Mount, Sandbox

backend = sys.argv[1] if len(sys.argv) > 1 else None

with tempfile.TemporaryDirectory() as data:
    Path(data, "sales.csv").write_text("region,amount\nnorth,120\nsouth,80\nnorth,30\n")

    with Sandbox(backend, mounts=[Mount(data, "/data")], limits=Limits(timeout=60)) as sb:
        # Python runs as notebook cells: state persists, and the last expression comes back.
        sb.run("import csv; rows = list(csv.DictReader(open('/data/sales.csv')))").check()
        total = sb.run("sum(int(row['amount']) for row in rows)").value
        print(f"total on {sb.backend}: {total}")

        # Commands and files see the same world.
        sb.shell("tail -n +2 /data/sales.csv | cut -d, -f1 | sort -u > regions.txt").check()
        print("regions:", sb.files.read_text("regions.txt").split())
        print("added:", sb.changes().added)

        # What the code does wrong is a result, not an exception, and the sandbox goes on.
        print(sb.run("open('/data/sales.csv', 'w')"))
        print(sb.run("while True: pass", timeout=0.5).reason)
        print("rows still there:", sb.run("len(rows)").value)
