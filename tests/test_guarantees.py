"""Each cell of docs/guarantees.md names a test that exists, and that runs on the cell's backend."""

import ast
import re

from isolate import backends
from tests.host import CHECKOUT

PAGE = CHECKOUT / "docs/guarantees.md"
TEXT = PAGE.read_text()
LINKS = {key: rest for key, *rest in re.findall(r'^\[(\w+)\]: (\S+) "(\w+)"$', TEXT, re.MULTILINE)}
_FIXTURES = {"sb", "make", "backend", "here", "limited", "copied"}


def tables():
    for block in re.findall(r"(?:^\|.*\n)+", TEXT, re.MULTILINE):
        head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[2:-1]] for line in block.splitlines())
        yield head, rows


def test_there_is_a_column_for_each_backend():
    assert sorted(next(tables())[0]) == sorted(backends.names_by_depth())


def test_each_claim_names_a_test_that_runs_on_its_backend():
    cells = [pair for head, rows in tables() for row in rows for pair in zip(head, row, strict=True)]
    used = set()
    for backend, cell in cells:
        if cell == "no":
            continue
        key = re.fullmatch(r"\[[^]]+\]\[(\w+)\]", cell)[1]
        path, name = (PAGE.parent / LINKS[key][0]).resolve(), LINKS[key][1]
        (test,) = (node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") == name)
        is_everywhere = path.parent.name == "conformance" and _FIXTURES & {a.arg for a in test.args.args}
        is_its_own = backend in path.name or backend == path.parent.name
        assert backend == "Every backend" or is_everywhere or is_its_own, (backend, name)
        used.add(key)
    assert used == LINKS.keys()
