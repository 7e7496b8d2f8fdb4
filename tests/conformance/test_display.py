import base64
import io
import json

import pytest
from PIL import Image

from isolate import Limits, ProtocolError


def images(result):
    assert result.reason != "exit" or result.ok, result
    encoded = [output["image/png"] for output in result.outputs if "image/png" in output]
    return [Image.open(io.BytesIO(base64.b64decode(data, validate=True))) for data in encoded]


def test_displays_come_in_order_before_the_last_expression(sb):
    assert sb.run("display(1, 'a'); 2").outputs == [{"text/plain": text} for text in ("1", "'a'", "2")]
    assert sb.run("display(1); 1 / 0").outputs == [{"text/plain": "1"}]
    assert sb.run("display(1); 2", fresh=True).outputs == [{"text/plain": "1"}]
    assert sb.run("pass").outputs == []


def test_nothing_is_imported_for_plain_output(sb):
    heavy = "{'matplotlib', 'PIL', 'pandas', 'IPython', 'base64', 'json'}"
    assert (
        sb.run(f"import sys; display(object()); print({heavy} & set(sys.modules))", fresh=True).stdout
        == "set()\n"
    )


def test_figures(sb):
    sb.run("import matplotlib.pyplot as plt; plt.rcParams['figure.dpi'] = 20").check()
    subplots = sb.run("figure, (a, b) = plt.subplots(2); a.plot([1, 2]); b.plot([2, 1]); plt.show()")
    assert len(images(subplots)) == 1
    assert json.loads(json.dumps(subplots.to_dict(), allow_nan=False))["outputs"] == subplots.outputs
    for code, count in {
        "plt.plot([1])": 1,
        "1": 0,
        "plt.figure(); None": 0,
        "figure = plt.figure(); figure.text(0, 0, 'a'); figure": 1,
        "figure.show()": 1,
        "plt.switch_backend('agg')\nfor n in range(2): plt.figtext(0, 0, n); plt.show(); plt.close()": 2,
        "plt.figtext(0, 0, 'a'); 1 / 0": 1,
    }.items():
        assert len(images(sb.run(code))) == count, code


def test_a_figure_that_cannot_be_drawn_fails_only_its_own_cell(sb):
    broken = "import matplotlib.pyplot as plt; plt.figure().text(0, 0, 'a').draw = None"
    assert sb.run(broken).error.name == "TypeError"
    assert sb.run(broken + "; 1 / 0").error.name == "ZeroDivisionError"
    assert sb.run("1").check().outputs == [{"text/plain": "1"}]


def test_images_and_tables(sb):
    result = sb.run("from PIL import Image; red = Image.new('RGB', (3, 2), 'red'); red.show(); red")
    assert [(image.size, image.getpixel((0, 0))) for image in images(result)] == [((3, 2), (255, 0, 0))] * 2
    assert set(result.outputs[0]) == {"text/plain", "image/png"}
    [table] = sb.run("import pandas; pandas.DataFrame({'animal': ['otter']})").outputs
    assert "<td>otter</td>" in table["text/html"]
    assert "otter" in table["text/plain"]


def test_only_sound_forms_of_known_types_are_kept(sb):
    result = sb.run("""
class Odd:
    def __repr__(self): return "odd"
    def _repr_html_(self): raise ValueError
    def _repr_png_(self): return b"not a picture"
    def _repr_svg_(self): return 7
    def _repr_markdown_(self): return "*odd*", {"metadata": 1}
    def _repr_json_(self): return {"set": set()}
    def _repr_mimebundle_(self, **options): return {"application/javascript": "1", 2: 3, "text/latex": "$x$"}
display(Odd(), Odd)
data = {"a": [1]}
display({"application/json": data, "text/html": b"bytes"}, {"made/up": ""}, raw=True)
data["a"].append(object())
""")
    assert result.outputs == [
        {"text/plain": "odd", "text/latex": "$x$", "text/markdown": "*odd*"},
        {"text/plain": "<class '__main__.Odd'>"},
        {"application/json": {"a": [1]}},
    ]


def test_outputs_fit_in_the_output_limit(make):
    sb = make(limits=Limits(output=10_000))
    flood = sb.run("for n in range(10_000): display(n)\n'last'")
    assert (flood.truncated, flood.outputs[-1]) == (True, {"text/plain": "'last'"})
    assert 100 < len(flood.outputs) < 200
    large = sb.run("display({'text/plain': 'small', 'text/html': 'x' * 20_000}, raw=True)")
    assert (large.truncated, large.outputs) == (True, [{"text/plain": "small"}])
    assert not sb.run("display(1)").truncated


@pytest.mark.parametrize(
    "forged", ["{'application/javascript': '1'}", "{'image/png': 'text'}", "{'text/html': 'x' * 20_000}"]
)
def test_the_host_checks_outputs_itself(make, forged):
    sb = make(limits=Limits(output=10_000))
    add = "display.__globals__['collector']._outputs.append(%s)"
    assert sb.run(add % "{'text/html': 'x'}").outputs == [{"text/html": "x"}]
    with pytest.raises(ProtocolError, match="an output"):
        sb.run(add % forged)
