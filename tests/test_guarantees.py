"""Each claim of docs/guarantees.md names a test that exists, and that runs on the claim's backend."""

import ast
import functools
import re

from isolate import backends
from tests.host import CHECKOUT

PAGE = CHECKOUT / "docs/guarantees.md"
TEXT = PAGE.read_text()
LINKS = {key: rest for key, *rest in re.findall(r'^\[(\w+)\]: (\S+) "(\w+)"$', TEXT, re.MULTILINE)}
_FIXTURES = {"sb", "make", "backend", "here", "limited", "copied", "on_disk"}


def section(title):
    return TEXT.partition(f"## {title}\n")[2].partition("\n## ")[0]


def table():
    lines = re.findall(r"^\|.*", section("By backend"), re.MULTILINE)
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[2:-1]] for line in lines)
    return head, rows


def claims():
    """Each claim with its backend, which is None for shared code."""
    head, rows = table()
    for row in rows:
        yield from ((backend, cell) for backend, cell in zip(head, row, strict=True) if cell != "no")
    for title, names in (("On every backend", head), ("In code that all backends share", [None])):
        for item in re.findall(r"^- (.*)\.$", section(title), re.MULTILINE):
            yield from ((backend, item) for backend in names)


def test_there_is_a_column_for_each_backend():
    assert sorted(table()[0]) == sorted(backends.names_by_depth())


def test_each_claim_names_a_test_that_runs_on_its_backend():
    used, parse = set(), functools.cache(lambda path: ast.parse(path.read_text()))
    for backend, claim in claims():
        key = re.fullmatch(r"\[[^]]+\]\[(\w+)\]", claim)[1]
        path, name = (PAGE.parent / LINKS[key][0]).resolve(), LINKS[key][1]
        (test,) = (node for node in parse(path).body if getattr(node, "name", "") == name)
        is_everywhere = path.parent.name == "conformance" and _FIXTURES & {a.arg for a in test.args.args}
        assert not backend or is_everywhere or backend in path.name or backend == path.parent.name, name
        used.add(key)
    assert used == LINKS.keys()
