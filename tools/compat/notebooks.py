"""Runs a folder's notebooks through `Sandbox.run` and through ipykernel, and lists the cells that differ.

    python -m tools.compat.notebooks FOLDER [--backend NAME] [--only GLOB]

Both run in a sandbox with no network, on a copy of the folder, with the same random seeds. Text is compared
without timings and addresses, an error by its name, an image by its size, and a chart by its specification.
"""

import argparse
import base64
import collections
import difflib
import io
import json
import re
import sys
from pathlib import Path

from PIL import Image

from isolate import Mount, Sandbox

SEED = """
import random, numpy
random.seed(0); numpy.random.seed(0)
numpy.random.default_rng = lambda seed=0, usual=numpy.random.default_rng: usual(seed)
del random, numpy
"""
CELL_SECONDS = 120
# Reads cells on stdin, and prints each one's outputs in the shape of `Result.events`.
IN_IPYKERNEL = f"""
import json, sys
from jupyter_client.manager import KernelManager
manager = KernelManager(transport="ipc", ip="/tmp/kernel")
manager.start_kernel()
client = manager.blocking_client()
client.start_channels()
client.wait_for_ready(300)
def run(code):
    events = []
    def keep(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            events.append((content["name"], content["text"]))
        elif kind in ("display_data", "execute_result"):
            events.append(("output", content["data"]))
    reply = client.execute_interactive(code, output_hook=keep, allow_stdin=False, stop_on_error=False,
                                       timeout={CELL_SECONDS})["content"]
    events += [("stdout", each["data"]["text/plain"]) for each in reply.get("payload", ()) if "data" in each]
    return events + ([("error", reply["ename"])] if reply["status"] == "error" else [])
with open("/tmp/events.json", "w") as file:
    json.dump([run(code) for code in json.load(sys.stdin)], file)
manager.shutdown_kernel(now=True)
"""
VARYING = {
    r"\x1b\[[0-9;]*m|\r(?=\n)": "",
    r"0x[0-9a-f]{6,}": "ADDRESS",
    r"[\d.e+]+ [nμµm]?s\b|[\d,]+ loops? each": "TIME",
    r"(<cell \d+>|\S*ipykernel_\d+/\d+\.py)": "CELL",
}


def described(events):
    """Lines that are the same if a reader would see the same."""
    lines, streams = [], collections.defaultdict(str)
    for kind, data in events:
        if kind in ("stdout", "stderr"):  # ipykernel flushes each on a timer, so their order is not compared
            streams[kind] += data
        elif kind == "error":
            lines.append(f"error: {data}")
        elif charts := [value for name, value in data.items() if "plotly" in name or "vegalite" in name]:
            lines.append(f"chart: {json.dumps({**charts[0], 'config': None}, sort_keys=True)}")
        elif "image/png" in data:
            lines.append(f"image: {Image.open(io.BytesIO(base64.b64decode(data['image/png']))).size}")
        else:
            lines += (f"output: {line}" for line in data.get("text/plain", "").splitlines())
            lines += (f"html: {line}" for line in data.get("text/html", "").splitlines())
    lines += (f"{kind}: {line}" for kind in sorted(streams) for line in streams[kind].splitlines())
    text = "\n".join(line.rstrip() for line in lines)
    for pattern, word in VARYING.items():
        text = re.sub(pattern, word, text)
    return text.splitlines()


def both(notebook, backend):
    """Each cell's code, its events in ipykernel, and its events in `run`."""
    found = json.loads(notebook.read_text("utf-8-sig"))["cells"]
    cells = [SEED, *("".join(cell["source"]) for cell in found if cell["cell_type"] == "code")]
    settings = {"mounts": [Mount(notebook.parent, "/workspace", "copy")], "env": {"PYTHONHASHSEED": "0"}}
    with Sandbox(backend, **settings) as sb:
        sb.run(IN_IPYKERNEL, fresh=True, input=json.dumps(cells), timeout=None).check()
        theirs = json.loads(sb.files.read_text("/tmp/events.json"))
    with Sandbox(backend, **settings) as sb:
        results = [sb.run(code, timeout=CELL_SECONDS) for code in cells]
    ours = [each.events + ([("error", each.error.name)] if each.error else []) for each in results]
    return list(zip(cells, theirs, ours, strict=True))[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend")
    parser.add_argument("--only", default="*.ipynb", metavar="GLOB")
    options = parser.parse_args()
    notebooks = sorted(options.folder.resolve().rglob(options.only))
    if not notebooks:
        parser.error(f"{options.folder} has no {options.only}")
    counts = collections.Counter()
    for notebook in notebooks:
        print(f"== {notebook.name}", flush=True)
        for number, (code, theirs, ours) in enumerate(both(notebook, options.backend), 1):
            difference = list(difflib.unified_diff(described(theirs), described(ours), lineterm="", n=0))[2:]
            counts["differ" if difference else "are the same"] += 1
            counts["of those fail in both"] += not difference and any(kind == "error" for kind, _ in ours)
            if difference:
                print(f"cell {number} (- ipykernel, + run): {code[-100:]!r}")
                for sign in "-+":
                    print(*[f"    {line[:150]}" for line in difference if line[0] == sign][:4], sep="\n")
    print(f"{len(notebooks)} notebooks. Cells:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    sys.exit(bool(counts["differ"]))


if __name__ == "__main__":
    main()
