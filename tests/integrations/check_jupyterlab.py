"""Real JupyterLab under headless Chromium. `nox -s jupyterlab` runs this, and names the screenshots.

The code under test shows things that would leave a mark in the page, or fetch from a listener of ours. In
the control, the notebook's own kernel shows the same things, and every mark has to appear.
"""

import http.server
import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from .jupyter import PATIENCE, install_kernel, own_directories

QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
QUIET_LAB = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
SHOW = """
import matplotlib.pyplot as plt, pandas as pd
print("<img src=x onerror=mark('stdout')> stays text")
for kind, data in {
    "text/html": "<script>mark('script')</script><img src='data:,' onerror=mark('handler')>"
        "<img src='LISTENER/picture'><b>bold</b> and $x^2$",
    "application/javascript": "mark('javascript')",
    "image/svg+xml": "<svg xmlns='http://www.w3.org/2000/svg' width='40' height='40' onload='mark(`svg`)'>"
        "<circle cx='20' cy='20' r='18' fill='teal'/></svg>",
    "text/markdown": "![](LISTENER/markdown)",
}.items():
    display({"text/plain": f"({kind})", kind: data}, raw=True)
table = pd.DataFrame({"amount": [150, 80]}, index=["north", "<i>south</i>"])
display(table)
table.plot.bar(figsize=(3, 1.5), rot=0)
plt.show()
"""
# Two ordinary charts, and then some that name the listener or compute their own text.
CHARTS = """
import altair as alt, pandas as pd, plotly.express as px
table = pd.DataFrame({"region": ["north", "south"], "amount": [150, 80]})
px.bar(table, x="region", y="amount", title="<a href='LISTENER/link'>Sales</a>", height=250).show()
chart = alt.Chart(table, height=80).mark_bar().encode(x="region", y="amount", tooltip="amount")
display(chart.interactive() if WITH_ALTAIR else {"application/vnd.vegalite.v5+json": chart.to_dict()},
        raw=not WITH_ALTAIR)
logo = {"source": "LISTENER/logo", "sizex": 1, "sizey": 1}
rows = {"values": [{"a": "LISTENER/mark"}]}
for kind, chart in [
    ("plotly.v1", {"data": [{"y": [1]}], "layout": {"images": [logo], "height": 100}}),
    ("vegalite.v5", {"data": {"url": "LISTENER/rows"}, "mark": "point"}),
    ("vegalite.v5", {"data": rows, "mark": "image", "encoding": {"url": {"field": "a"}}}),
    ("vegalite.v5", {"data": rows, "mark": "image",
         "transform": [{"calculate": "datum.a + 6 * 7", "as": "b"}],
         "encoding": {"url": {"field": "b"}}}),
]:
    display({"text/plain": f"({kind})", f"application/vnd.{kind}+json": chart}, raw=True)
print("all" + " shown")
"""
WAYS = {
    "control": ("python3", ["{code}"]),
    "result": ("python3", ["import isolate\nsb = isolate.Sandbox()", "sb.run('''{code}''')"]),
    "magic": ("python3", ["%load_ext isolate", "%%isolate{code}"]),
    "kernel": ("sandboxed", ["{code}"]),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The directory that it serves, and its address with a place for a path."""
    with own_directories(tmp_path_factory.mktemp("lab")) as root, open(root / "log", "w") as log:
        assert install_kernel("--name", "sandboxed").returncode == 0
        token = secrets.token_hex()
        argv = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0", *QUIET_LAB]
        argv += [
            f"--ServerApp.root_dir={root}",
            "--expose-app-in-browser",
            *["--allow-root"] * (os.geteuid() == 0),
        ]
        with subprocess.Popen(
            argv, stdout=log, stderr=log, env=dict(os.environ, JUPYTER_TOKEN=token)
        ) as server:
            try:
                about = root / "JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json"
                deadline = time.monotonic() + PATIENCE
                while not about.exists() or not about.stat().st_size:
                    assert server.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.2)
                yield (
                    root,
                    f"http://127.0.0.1:{json.loads(about.read_text())['port']}/{{}}?token={token}&reset",
                )
            finally:
                server.terminate()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, as with: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        page = browser.new_page(viewport={"width": 1200, "height": 1300})
        page.set_default_timeout(PATIENCE * 1000)
        page.add_init_script("window.marks = []; window.mark = name => top.marks.push(name)")
        yield page
        browser.close()


@pytest.fixture
def listener():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.add(self.path.partition("?")[0])
            self.send_response_only(204)
            self.end_headers()

    fetched = set()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()


def run_notebook(page, lab, name, way, code):
    (root, url), (kernel, cells) = lab, WAYS[way]
    cells = [nbformat.v4.new_code_cell(cell.format(code=code)) for cell in cells]
    metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), root / f"{name}.ipynb")

    page.goto(url.format(f"lab/workspaces/{name}/tree/{name}.ipynb"))
    session = "window.jupyterapp?.shell.currentWidget?.sessionContext"
    page.wait_for_function(
        f"{session}?.isReady && {session}.session?.kernel?.connectionStatus == 'connected'", polling=500
    )
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", WAYS)
def test_sandboxed_code_runs_nothing_in_the_page(way, lab, page, listener):
    (root, _), (address, fetched) = lab, listener
    run_notebook(page, lab, way, way, SHOW.replace("LISTENER", address))
    plot = page.wait_for_selector(".jp-OutputArea img[src^='data:image/png']")
    page.wait_for_timeout(2000)  # for whatever is going to load or fail
    page.screenshot(path=root / f"{way}.png")
    print(f"\nScreenshot: {root / way}.png")

    shown = page.locator(".jp-OutputArea").last
    assert plot.evaluate("image => image.naturalWidth") > 100
    assert shown.locator("td").all_inner_texts() == ["150", "80"]
    assert "<img src=x onerror=mark('stdout')> stays text" in shown.inner_text()
    marks, formulas = set(page.evaluate("marks")), shown.locator("mjx-container").count()
    if way == "control":
        assert (marks, fetched, formulas) == (
            {"script", "handler", "javascript"},
            {"/picture", "/markdown"},
            1,
        )
    else:
        assert (marks, fetched, formulas) == (set(), set(), 0)
        assert shown.locator("img[src^='data:image/svg']").evaluate("image => image.naturalWidth") == 40


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", WAYS)
def test_charts_are_drawn_only_if_they_load_nothing(way, lab, page, listener):
    (root, _), (address, fetched) = lab, listener
    # Altair's own output is a script from the internet, which the control must not ask for.
    code = CHARTS.replace("LISTENER", address).replace("WITH_ALTAIR", str(way != "control"))
    run_notebook(page, lab, f"charts-{way}", way, code)
    page.wait_for_selector(".jp-OutputArea >> text=all shown")
    shown = page.locator(".jp-OutputArea").last
    if way != "result":
        page.wait_for_selector(".jp-OutputArea .plotly .bars .point")
        page.wait_for_selector(".jp-OutputArea .vega-embed .marks")
    page.wait_for_timeout(4000)  # for whatever is going to load or fail
    page.screenshot(path=root / f"charts-{way}.png")
    print(f"\nScreenshot: {root}/charts-{way}.png")

    links = shown.locator(".plotly .gtitle a").count()
    if way == "control":
        assert (fetched, links) == ({"/logo", "/rows", "/mark", "/mark42"}, 1)
        return
    assert (fetched, links, shown.inner_text().count("The chart is not drawn here")) == (set(), 0, 4)
    if way == "result":
        assert shown.inner_text().count("A cell under %%isolate does") == 2
    else:
        assert shown.locator(".plotly .bars .point").count() == 2
