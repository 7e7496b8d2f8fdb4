import json

from isolate import Limits

PLOTLY, TABLE = "application/vnd.plotly.v1+json", "application/vnd.dataresource+json"


def test_plotly(sb):
    result = sb.run("""
import plotly.graph_objects as go, plotly.io
figure = go.Figure(go.Bar(x=["north", "south"], y=[120, 80.5], name="2024"), {"template": {}})
figure.update_layout(title="Sales", yaxis_title="amount").add_scatter(y=list(range(100)))
figure.show(); display(figure); plotly.io.show(figure.to_dict())
figure
""").check()
    assert [set(output) for output in result.outputs] == [{"text/plain", PLOTLY}] * 4
    assert result.outputs[0][PLOTLY]["data"][0]["y"] == [120, 80.5]
    assert result.outputs[0]["text/plain"].splitlines() == [
        "Plotly chart 'Sales':",
        "- bar '2024'; x: north, south; y (amount): 120, 80.5",
        "- scatter; y (amount): 100 values from 0 to 99",
    ]
    assert result.stdout == ""


def test_altair(sb):
    result = sb.run("""
import altair as alt
base = alt.Chart({"values": [{"a": "x", "n": 1}, {"a": "y", "n": 2}]}).encode(x="a:N")
chart = (base.mark_bar().encode(y="n:Q") + base.mark_line().encode(y="sum(n):Q")).properties(title="Both")
chart.show()
chart
""").check()
    shown, last = result.outputs
    text, specification = last.values()
    assert (shown, "vegalite" in list(last)[1], len(specification["layer"])) == (last, True, 2)
    assert text == "Altair chart 'Both':\n- bar; x (a): x, y; y (n): 1, 2\n- line; x (a): x, y; y (sum of n)"


def test_the_figures_format_can_be_set(sb):
    draw = "import matplotlib.pyplot as plt; plt.figure(figsize=(1, 1)).text(0, 0, 'a');"
    [figure] = sb.run(f"%config InlineBackend.figure_formats = ['svg']\n{draw}").outputs
    assert list(figure) == ["text/plain", "image/png", "image/svg+xml"]
    assert "image/svg+xml" not in sb.run(f"%config InlineBackend.figure_format = 'png'\n{draw}").outputs[0]


def test_a_frame_gives_its_top_as_data(sb):
    [output] = sb.run("""
import pandas as pd
when = pd.to_datetime(["2024-01-02", None] * 100)
frame = pd.DataFrame({"n": range(200), "x": [1.5, None] * 100, "when": when, 7: "a"})
frame.set_index("n")
""").outputs
    table = output[TABLE]
    kinds = {field["name"]: field["type"] for field in table["schema"]["fields"]}
    assert kinds == {"n": "integer", "x": "number", "when": "datetime", "7": "string"}
    assert table["data"][:2] == [
        {"n": 0, "x": 1.5, "when": "2024-01-02T00:00:00", "7": "a"},
        {"n": 1, "x": None, "when": None, "7": "a"},
    ]
    assert (len(table["data"]), table["total_rows"]) == (100, 200)
    json.dumps(table, allow_nan=False)


def test_what_does_not_fit_keeps_its_words(make):
    sb = make(limits=Limits(output=20_000))
    chart = sb.run("import plotly.graph_objects as go; go.Figure(go.Scatter(y=list(range(9000))))")
    assert (chart.truncated, list(chart.outputs[0]), "9000 values" in str(chart)) == (
        True,
        ["text/plain"],
        True,
    )
    frame = sb.run("import pandas; pandas.DataFrame({'a': range(999)})")
    assert (frame.truncated, 0 < len(frame.outputs[0][TABLE]["data"]) < 100) == (False, True)
