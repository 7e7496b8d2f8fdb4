import asyncio
import datetime as dt
import decimal
import functools
import io

import numpy as np
import pandas as pd
import pytest

from isolate import AsyncSandbox, ExecutionError, Limits, ProtocolError, Sandbox
from tests.support import samples
from tests.waiting import time_to_get_going

DAY = dt.date(2024, 2, 29)
TOKEN = "-".join(["not", "for", "the", "guest"])


def search(
    query: str, /, limit: int = 3, *more, unit="km", since: dt.date | None = None, token=TOKEN
) -> list:
    """Find things.

    At most `limit` of them.
    """
    return [query, limit, since, token == TOKEN]


async def echo(*arguments, **keywords):
    return arguments, keywords


@pytest.fixture(scope="module")
def box(backend):
    tools = {"search": search, "echo": echo, "bound": functools.partial(search, limit=99), "most": max}
    with Sandbox(backend, tools=tools, limits=Limits(output="1MiB")) as sandbox:
        yield sandbox


def test_data_survives_variables_a_tool_and_get(box):
    sent = [samples.value(seed) for seed in range(8)]
    for value in sent:
        value["parts"].pop()  # a bare NumPy number is converted on its way in
    box.run("back = echo(sent)[0][0]", variables={"sent": sent}).check()
    samples.assert_same(box.get("sent"), sent)
    samples.assert_same(box.get("back"), sent)


def test_a_frame_larger_than_the_output_limit_crosses_every_way(box):
    frame = pd.DataFrame({"n": np.arange(500_000), "x": 0.5})
    result = box.run("df.loc[0, 'x'] = 2.0; df = echo(df=df)[1]['df']; df", variables={"df": frame}).check()
    assert result.value is None
    frame.loc[0, "x"] = 2.0
    pd.testing.assert_frame_equal(box.get("df"), frame)


def test_numpy_numbers_keep_their_type_only_in_get(box):
    code = "[type(n).__name__ for n in (a, b[0], echo(__import__('numpy').int8(1), {1})[0][0])]"
    assert box.run(code, variables={"a": np.int8(1), "b": [np.int8(1), DAY]}).value == ["int"] * 3
    assert type(box.get("__import__('numpy').int8(1)")) is np.int8


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("given", [lambda: None, lambda: "text", lambda: io.BytesIO(b"text")])
def test_variables_leave_stdin_alone(box, fresh, given):
    variables = {"day": DAY, "n": 1, "many": {bytes(300_000)}}
    code = "import sys; print(day, n, len(many.pop()), sys.stdin.read())"
    result = box.run(code, variables=variables, input=given(), fresh=fresh)
    assert result.stdout == f"2024-02-29 1 300000 {'text' if given() else ''}\n"


def test_get_says_what_went_wrong_and_nothing_is_lost(box):
    box.run("import sys, time; kept = {'rows': [1, {2: open}]}").check()
    for expression, kind, words in [
        ("kept", TypeError, r"^kept\['rows'\]\[1\]\[2\] is of type builtin_function_or_method"),
        ("[bytes(1 << 20)] * 9", ValueError, "larger than 8388608 bytes outside its columns"),
        ("__import__('numpy').zeros(1 << 22)", ValueError, "larger than 33554432 bytes. Raise limits.output"),
        ("missing", ExecutionError, "NameError"),
        ("kept = 1", ExecutionError, "SyntaxError"),
        ("sys.exit(0)", ValueError, "has no value"),
        (5, TypeError, "must be text"),
    ]:
        with pytest.raises(kind, match=words):
            box.get(expression)
    with pytest.raises(ExecutionError, match="Timed out"):
        box.get("time.sleep(300)", timeout=time_to_get_going(box))
    with pytest.raises(TypeError, match=r"cannot send 'v', as v\[0\]\['f'\] is of type range"):
        box.run("kept = 1", variables={"v": [{"f": range(1)}]})
    assert box.get(" (print('noise'), list(kept), sys.stdin.read()) ") == (None, ["rows"], "")


def test_a_missing_library_is_named_and_no_file_stands_in_for_ours(make):
    sb = make()
    sb.files.write_text("uuid.py", "raise SystemExit(3)")
    sb.run("import sys; sys.modules['numpy'] = None").check()
    result = sb.run("ran = True", variables={"day": DAY, "a": np.zeros(100_000)})
    assert "the variable 'a' cannot enter the sandbox: it needs numpy" in result.error.message
    assert sb.get("{'ran', 'day'} & set(dir())") == set()


def test_a_tool_keeps_its_signature_and_docstring_but_no_secret(box):
    code = "import inspect; print(*map(inspect.signature, (search, bound)), search.__doc__, sep='#')"
    own, bound, doc = box.run(code, fresh=True).check().stdout.split("#")
    assert own == (
        "(query: str, /, limit: int = 3, *more, unit='km', since: 'datetime.date | None' = None, "
        "token=Ellipsis) -> list"
    )
    assert "limit: int = Ellipsis" in bound
    assert doc == "Find things.\n\nAt most `limit` of them.\n"
    assert box.run("most(1, 2)").value == 2
    box.run("found = bound('a', since=day)", variables={"day": DAY}).check()
    assert box.get("found") == ["a", 99, DAY, True]


def test_get_is_awaitable_and_serves_further_interpreters(backend):
    async def main():
        async with AsyncSandbox(backend) as sb, await sb.interpreter() as other:
            await other.run("import asyncio", variables={"price": decimal.Decimal("1.10")})
            assert str(await other.get("await asyncio.sleep(0, price * 2)")) == "2.20"
            assert await sb.get("{'price'} & set(dir()), set(range(999))") == (set(), set(range(999)))

    asyncio.run(main())


def test_a_forged_column_destroys_the_sandbox(make):
    sb = make()
    sb.get("1")
    sb.run("""
import sys
class Forged: pass
def forge(writer, value):
    return "array", "|O", [1], writer.buffer(bytes(8))
sys.modules["_isolate.data.codec"]._WRITERS = [forge]
""").check()
    with pytest.raises(ProtocolError, match="type is not allowed"):
        sb.get("Forged()")
    assert not sb.alive


def test_a_value_past_the_limit_destroys_the_sandbox_that_sends_it(make):
    sb = make(limits=Limits(output="1MiB"))
    sb.get("1")
    sb.run("""
import sys
inside = sys.modules["_isolate.data.inside"]
inside.encode = lambda value, limit, name: sys.modules["_isolate.data"].Encoded(bytes(limit + 1))
""").check()
    with pytest.raises(ProtocolError, match="passes the limit"):
        sb.get("1")
