import json
import math
import pickle

import attrs
import pytest

from isolate import ErrorInfo, ExecutionError, Result, Usage

ERROR = ErrorInfo("ValueError", "bad", "Traceback\nValueError: bad\n")


def result(**fields):
    return Result(**{"exit_code": 0, "reason": "exit", "usage": Usage(0.5, 0.25, 1024), **fields})


def test_to_dict_is_strict_json():
    value = {"a\ud800": (b"\xff", math.nan, -math.inf, 2**5000, 2**70, "\udc80")}
    made = result(value=value, stdout_bytes=b"\xff", error=ERROR, outputs=[{"image/png": b"png"}]).to_dict()
    assert json.loads(json.dumps(made, allow_nan=False, ensure_ascii=False).encode()) == made
    spelt = [
        {"$bytes": "/w=="},
        {"$float": "nan"},
        {"$float": "-inf"},
        {"$int": hex(2**5000)},
        2**70,
        "\ufffd",
    ]
    assert made["version"] == 1
    assert made["value"] == {"a\ufffd": spelt}
    assert made["outputs"] == [{"image/png": {"$bytes": "cG5n"}}]
    assert (made["stdout"], made["error"]["name"], made["usage"]["cpu_time"]) == (
        "\ufffd",
        "ValueError",
        0.25,
    )


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, ""),
        ({"stdout_bytes": b"out\n", "stderr_bytes": b"err", "outputs": [{"text/plain": "4"}]}, "out\nerr\n4"),
        ({"outputs": [{"text/plain": "<IPython.core.display.Markdown object>", "text/markdown": "a"}]}, "a"),
        ({"exit_code": 2, "hint": "Why."}, "[Exit code 2.]\n[Why.]"),
        ({"exit_code": 139, "reason": "signal"}, "[Killed by signal 11. Exit code 139.]"),
        ({"exit_code": 1, "reason": "exception", "error": ERROR}, "Traceback\nValueError: bad"),
    ],
)
def test_text(fields, text):
    assert str(result(**fields)) == text


def test_long_text_keeps_its_start_and_its_error():
    long = result(stdout_bytes=b"start" + b"." * 10**5, error=ERROR, reason="exception", exit_code=1)
    assert len(str(long)) == 20_000
    assert str(long).startswith("start")
    assert str(long).endswith("ValueError: bad")
    assert [len(long.to_text(max_chars=size)) for size in range(1, 100)] == list(range(1, 100))
    with pytest.raises(ValueError, match="positive"):
        long.to_text(max_chars=0)


@pytest.mark.parametrize("fields", [{"exit_code": 1}, {"reason": "timeout"}])
def test_check_raises_with_text_that_cannot_drive_a_terminal(fields):
    failed = result(stdout_bytes=b"\x1b[2J", **fields)
    with pytest.raises(ExecutionError) as raised:
        failed.check()
    assert str(raised.value).startswith(r"\x1b[2J")
    assert pickle.loads(pickle.dumps(raised.value)).result == failed


def test_it_is_frozen():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        result().exit_code = 1


def test_text_escapes_what_would_drive_a_terminal_or_hide_from_a_reader():
    wild, tame = "\x1b[2J\x9b\u202e\U000e0041\r\b", r"\x1b[2J\x9b\u202e\U000e0041\r\x08"
    made = result(stdout_bytes=wild.encode(), outputs=[{"text/plain": wild}], error=ErrorInfo("E", "", wild))
    assert str(made).split("\n") == [tame] * 3
    assert made.stdout == wild
    assert len(result(stdout_bytes=b"\x1b" * 90).to_text(max_chars=100)) == 100


def test_text_keeps_ordinary_writing():
    writing = "caf\xe9\t1\xa0000 \u65e5\u3000\u672c \U0001f469\u200d\U0001f527 'a' \\n"
    assert str(result(stdout_bytes=f"{writing}\r\nb\r\n".encode())) == f"{writing}\nb"


def test_repr_of_a_huge_integer_is_short():
    made = result(value={"a": [-(10**5000), 7]}, outputs=[{"application/json": 10**5000}])
    assert "value={'a': [<int of 16610 bits>, 7]}" in repr(made)
    assert len(repr(made)) < 400


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("a\n\r 10%\r 50%\r100%\nb", "a\n100%\nb"),
        ("1\r2\r3\r", "3"),
        ("1\r\x1b[K2\r\n", "2"),
        ("\r 10%\r    \rdone\n", "done"),
    ],
)
def test_text_has_the_last_state_of_a_progress_bar(written, text):
    made = result(stderr_bytes=written.encode())
    assert (str(made), made.events) == (text, [("stderr", written)])


def test_a_bar_is_collapsed_across_other_output():
    order = (("stderr", 3), ("stdout", 2), ("stderr", 7))
    assert str(result(stdout_bytes=b"a\n", stderr_bytes=b"\r1%\r2%\n", order=order)) == "a\n2%"


def test_events_split_no_character():
    made = result(stdout_bytes="aé".encode(), stderr_bytes=b"b", order=(("stdout", 2), ("stderr", 1)))
    assert made.events == [("stdout", "a"), ("stderr", "b"), ("stdout", "é")]
    assert attrs.evolve(made, stdout_bytes=b"").events == [("stderr", "b")]
