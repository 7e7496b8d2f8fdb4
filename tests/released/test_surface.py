"""A program written against a release keeps working. Each surface*.txt is what one of them had."""

import ast
from pathlib import Path

import pytest

from . import listing


def parse(section, name, parts):
    name, bracket, parameters = name.partition("(")
    arguments = ast.parse(f"def f({parameters}: ...").body[0].args if bracket else None
    return (section, name), (arguments, {word for part in parts for word in part.split("/")})


def rows(lines):
    for line in lines:
        section, name, parts = map(str.strip, line.split("|"))
        yield parse(section, name, parts.split())


@pytest.fixture(params=sorted(Path(__file__).parent.glob("surface*.txt")), ids=lambda path: path.name)
def released(request):
    return list(rows(request.param.read_text().splitlines()))


@pytest.fixture(scope="module")
def today():
    return dict(rows(listing.lines()))


def defaults(arguments):
    """Each parameter's default as text, or None if it has to be given."""
    positional = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(arguments.args + arguments.kwonlyargs, positional + arguments.kw_defaults, strict=True)
    return {parameter.arg: default and ast.unparse(default) for parameter, default in pairs}


def test_every_name_field_and_flag_is_still_there(released, today):
    assert [key for key, _ in released if key not in today] == []
    assert {key: lost for key, (_, parts) in released if (lost := parts - today[key][1])} == {}


def test_every_call_still_means_the_same(released, today):
    calls = [(key, then, today[key][0]) for key, (then, _) in released if then]
    assert len(calls) > 50
    for key, then, now in calls:
        assert [a.arg for a in now.args][: len(then.args)] == [a.arg for a in then.args], key
        assert bool(now.vararg) >= bool(then.vararg), key
        assert bool(now.kwarg) >= bool(then.kwarg), key
        before, after = defaults(then), defaults(now)
        assert before.keys() <= after.keys(), key
        assert {name: after[name] for name in before if before[name]} == {
            n: d for n, d in before.items() if d
        }, key
        assert [name for name in after if not after[name] and name not in before] == [], key
