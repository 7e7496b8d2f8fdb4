import base64
from html.parser import HTMLParser

import pytest

from isolate import ErrorInfo, Result, Usage
from isolate.host.rendering import SafeStream, safe_bundles, safe_text

MARKUP = "<script>mark()</script><b>&"


class Page(HTMLParser):
    def __init__(self, **fields):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Result(exit_code=0, reason="exit", usage=Usage(0, 0, 0), **fields)._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_text_stays_text():
    page = Page(
        stdout_bytes=MARKUP.encode(),
        stderr_bytes=b"\x1b[31m" + MARKUP.encode(),
        outputs=[{"text/plain": MARKUP}, {"text/markdown": MARKUP}, {"text/latex": MARKUP}],
        error=ErrorInfo("E", "", MARKUP + "!"),
    )
    assert (page.tags, page.text) == (["pre"] * 6, MARKUP * 6 + "!")


@pytest.mark.parametrize(
    "markup",
    [
        "<script>mark()</script><style>p {}</style>",
        "<p onclick='mark()' id='a' class='b' data-commandlinker-command='c'>",
        "<img src='picture.png' onerror='mark()'><img src='http://127.0.0.1/'><img src='data:text/html,a'>",
        "<a href='javascript:mark()'></a><A/href='page'></A>",
        "<iframe srcdoc='<script>mark()</script>'></iframe><object data='a'></object><embed src='a'>",
        "<svg onload='mark()'></svg><math href='a'></math>",
        "<form action='a'><input onfocus='mark()'></form><meta http-equiv='refresh'><base href='a'>",
        "<div style='position: fixed; background-image: url(a)'></div></div></div>",
    ],
)
def test_html_keeps_nothing_active(markup):
    page = Page(outputs=[{"text/html": markup}])
    assert set(page.tags) <= {"div", "p", "img", "span"}
    assert [value for _, value in page.attributes if value] == ["mathjax_ignore tex2jax_ignore"]
    assert not page.text


def test_tables_and_pictures_are_kept():
    table = "<table><tr><td colspan=2 style='color: red'><b>a</b><img src='data:image/png;base64,AAAA'>"
    svg = "<svg onload='mark()'/>"
    page = Page(outputs=[{"text/html": table}, {"image/png": "BBBB"}, {"image/svg+xml": svg}])
    assert {"table", "td"} < set(page.tags)
    assert {("colspan", "2"), ("style", "color:red"), ("style", "font-weight:bold")} < set(page.attributes)
    assert [value for name, value in page.attributes if name == "src"] == [
        "data:image/png;base64,AAAA",
        "data:image/png;base64,BBBB",
        f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}",
    ]


def test_other_forms_are_dropped():
    output = {"text/plain": "a", "application/javascript": "mark()", "image/png": '"><b>', "text/html": 1}
    assert safe_bundles([output]) == [{"text/plain": "a"}]


def test_html_cannot_keep_the_parser_busy():
    unclosed = "<p>" + "".join(f"<b id={n}>" for n in range(1000)) + "<p>x" * 1000
    outputs = [
        {"text/html": html, "text/plain": "text"} for html in (unclosed, "<div>" * 50_000, "x" * 10**6)
    ]
    first, *rest = safe_bundles(outputs)
    assert len(first["text/html"]) < 100_000
    assert rest == [{"text/plain": "text"}] * 2


def test_text_cannot_drive_a_terminal():
    assert safe_text("\x1b[1;31mred\x1b[0m\r\n\té") == "\x1b[1;31mred\x1b[0m\r\n\té"
    assert safe_text("\x1b]0;title\x07\x1b[2J\x9b\ud800") == r"\x1b]0;title\x07\x1b[2J\x9b\ud800"
    assert safe_text("a\u202eb") == r"a\u202eb"


def test_a_stream_may_be_cut_anywhere():
    data, stream = "\x1b[31m\xe9\x1b[2J\u202e".encode() + b"\xff\x1b[", SafeStream()
    pieces = [stream.take(data[at : at + 1]) for at in range(len(data) + 1)]
    assert b"".join(pieces).decode() == "\x1b[31m\xe9" + r"\x1b[2J\u202e\xff\x1b["
