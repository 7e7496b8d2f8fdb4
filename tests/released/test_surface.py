"""A program written against the release keeps working. surface.txt is what its reference listed."""

import ast
import re
from pathlib import Path

import pytest

from tests import surface


def parse(section, name, parts):
    name, bracket, parameters = name.partition("(")
    arguments = ast.parse(f"def f({parameters}: ...").body[0].args if bracket else None
    return (section, name), (arguments, {word for part in parts for word in part.split("/")})


def released():
    for line in Path(__file__).with_name("surface.txt").read_text().splitlines():
        section, name, parts = map(str.strip, line.split("|"))
        yield parse(section, name, parts.split())


@pytest.fixture(scope="module")
def today():
    found = []
    for section, text in surface.sections().items():
        rows = re.findall(r"^\| `(.*?)` \| (.*) \|$", text, re.MULTILINE)
        for name, meaning in rows or ((name, "") for name in re.findall(r"`(\w+)`", text)):
            listed = meaning if section == "commands" else meaning.partition("Fields: ")[2]
            found.append(parse(section, name, re.findall(r"`(.*?)`", listed)))
    return dict(found)


def defaults(arguments):
    """Each parameter's default as text, or None if it has to be given."""
    positional = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(arguments.args + arguments.kwonlyargs, positional + arguments.kw_defaults, strict=True)
    return {parameter.arg: default and ast.unparse(default) for parameter, default in pairs}


def test_every_name_field_and_flag_is_still_there(today):
    assert [key for key, _ in released() if key not in today] == []
    assert {key: lost for key, (_, parts) in released() if (lost := parts - today[key][1])} == {}


def test_every_call_still_means_the_same(today):
    calls = [(key, then, today[key][0]) for key, (then, _) in released() if then]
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
