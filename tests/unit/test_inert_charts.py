import json

import pytest

from isolate.host.rendering import safe_bundles

PLOTLY, VEGA = "application/vnd.plotly.v1+json", "application/vnd.vegalite.v5+json"
BAR = {"type": "bar", "x": ["a"], "y": [1]}
POINTS = {
    "mark": {"type": "point", "color": "rgb(1, 2, 3)"},
    "title": "Ann's (all)",
    "data": {"name": "d"},
    "datasets": {"d": [{"Price (USD)": 1, "url": 'say "a"'}]},
    "encoding": {"x": {"field": "Price (USD)", "type": "quantitative"}},
}


def shown(kind, specification):
    [bundle] = safe_bundles([{"text/plain": "words", kind: specification}])
    json.dumps(bundle, allow_nan=False, ensure_ascii=False).encode()
    return bundle


def test_an_ordinary_chart_passes_without_what_configures_the_page():
    zoom = {"name": "p", "select": {"type": "interval"}, "bind": "scales"}
    assert shown(VEGA, {**POINTS, "usermeta": {"embedOptions": {}}, "params": [zoom]})[VEGA] == POINTS
    theme = {"layout": {"images": [{"source": "a"}], "font": {"size": 9}}, "data": {"scattergeo": []}}
    title = {"text": "<b>a</b><a href='b'>"}
    assert shown(PLOTLY, {"data": [BAR], "layout": {"template": theme, "title": title}, "config": {}})[
        PLOTLY
    ] == {
        "data": [BAR],
        "layout": {
            "template": {"data": {}, "layout": {"font": {"size": 9}}},
            "title": {"text": "<b>a</b>&lt;a href='b'>"},
        },
    }


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (PLOTLY, {"layout": {"images": [{"source": "a"}]}}),
        (PLOTLY, {"layout": {"images[0].source": "a"}}),
        (PLOTLY, {"layout": {"updatemenus": []}}),
        (PLOTLY, {"layout": {"mapbox2": {}}}),
        (PLOTLY, {"layout": {"__proto__": {}}}),
        (PLOTLY, {"layout": {"paper_bgcolor": "URL (a)"}}),
        (PLOTLY, {"data": [{"type": "image", "source": "a"}]}),
        (PLOTLY, {"data": [{"type": ["bar"]}]}),
        (PLOTLY, {"data": [1]}),
        (PLOTLY, {"data": [{"x": b"bytes"}]}),
        (VEGA, {"data": {"url": "a"}}),
        (VEGA, {"data": {"values": "image\na"}}),
        (VEGA, {"data": {"values": [{"image": "a"}]}}),
        (VEGA, {"mark": "image"}),
        (VEGA, {"encoding": {"href": {"field": "a"}}}),
        (VEGA, {"encoding": {"x": {"axis": {"labelExpr": "1"}}}}),
        (VEGA, {"encoding": {"x": {"axis": {"format": '"'}}}}),
        (VEGA, {"width": {"step": "f(1)"}}),
        (VEGA, {"transform": [{"calculate": "1", "as": "a"}]}),
        (VEGA, {"params": [{"name": "a", "bind": {"element": "b"}}]}),
    ],
)
def test_a_chart_that_could_run_or_load_something_says_why_it_is_not_drawn(kind, change):
    usual = POINTS if kind == VEGA else {"data": [BAR]}
    assert kind in shown(kind, usual)
    [(only, text)] = shown(kind, {**usual, **change}).items()
    assert (only, text.startswith("words\n[The chart is not drawn here: ")) == ("text/plain", True)
