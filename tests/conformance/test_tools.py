import asyncio
import contextvars
import sys
import threading

import pytest

from isolate import AsyncSandbox, Limits, PolicyError, ProtocolError, Sandbox
from tests.waiting import eventually, time_to_get_going


class QuotaError(LookupError):
    pass


def fail(kind):
    try:
        raise OSError("a cause that stays on the host")
    except OSError as cause:
        errors = {
            "key": KeyError("k"),
            "own": QuotaError("used up"),
            "syntax": SyntaxError("bad"),
            "unicode": UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
            "group": ExceptionGroup("several", [ValueError()]),
        }
        raise errors[kind] from cause


async def double(number):
    await asyncio.sleep(0)
    return 2 * number


@pytest.fixture(scope="module")
def on_host():
    """What the tool `host()` does, for the test to set."""
    return []


@pytest.fixture(scope="module")
def tooled(backend, on_host):
    tools = {
        "echo": lambda *arguments, **keywords: (arguments, keywords),
        "fail": fail,
        "double": double,
        "host": lambda *arguments: on_host[-1](*arguments),
    }
    with Sandbox(backend, tools=tools, limits=Limits(output="4MiB")) as sandbox:
        yield sandbox


def test_plain_data_goes_both_ways(tooled):
    assert tooled.run("echo(1, b'\\xff', self=[None, (2.5,)])").value == (
        (1, b"\xff"),
        {"self": [None, (2.5,)]},
    )
    assert tooled.run("print(double(21))", fresh=True).stdout == "42\n"
    assert tooled.run("big = bytes(3_000_000); echo(big)[0][0] == big").value is True


def test_tools_survive_a_new_interpreter_and_the_strict_filter(make):
    sb = make(tools={"double": double}, env={"PYTHONHASHSEED": "1"}, syscalls="strict")
    assert sb.run("double(1)").value == 2
    sb.reset()
    assert sb.run("import socket; socket.setdefaulttimeout(1e-9); double(2)").value == 4
    assert sb.run("print(double(3))", fresh=True).stdout == "6\n"


def test_a_plain_tool_runs_in_the_callers_thread_and_context(tooled, on_host):
    user = contextvars.ContextVar("user")
    user.set("ada")
    on_host.append(lambda: (threading.get_ident(), user.get()))
    assert tooled.run("host()").value == (threading.get_ident(), "ada")


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("echo(object())", "args[0] is of type object, which is not data"),
        ("echo(bytes(5_000_000))", "larger than 4194304 bytes"),
        ("host('range')", "the result of host() cannot be sent: result[0] is of type range"),
        ("host('large')", "the result of host() cannot be sent: it is larger than"),
        ("double()", "missing 1 required positional argument"),
    ],
)
def test_bad_data_is_a_type_error_in_the_guest(tooled, on_host, code, complaint):
    on_host.append({"range": [range(1)], "large": bytes(5_000_000)}.get)
    error = tooled.run(code).error
    assert error.name == "TypeError"
    assert complaint in error.message


@pytest.mark.parametrize(
    ("kind", "base", "name", "message"),
    [
        ("key", "KeyError", "KeyError", "'k'"),
        ("own", "LookupError", "QuotaError", "used up"),
        ("syntax", "Exception", "SyntaxError", "bad"),
        ("unicode", "UnicodeError", "UnicodeDecodeError", "bad byte"),
        ("group", "Exception", "ExceptionGroup", "several"),
    ],
)
def test_an_exception_arrives_without_the_hosts_traceback(tooled, kind, base, name, message):
    code = f"try:\n    fail({kind!r})\nexcept {base} as error:\n    raise RuntimeError('caught') from error"
    traceback = tooled.run(code).error.traceback
    assert f"\n{name}: " in traceback
    assert message in traceback
    assert traceback.endswith("RuntimeError: caught\n")
    assert traceback.count('File "') == traceback.count('File "<cell') == 2
    assert "stays on the host" not in traceback


def test_threads_and_forks_get_their_own_answers(tooled):
    code = """
import concurrent.futures, multiprocessing
def work(n):
    return double(n) + echo(n)[0][0]
with multiprocessing.get_context("fork").Pool(2) as pool:
    forked = pool.map(work, range(10))
with concurrent.futures.ThreadPoolExecutor(20) as pool:
    threaded = list(pool.map(work, range(60)))
forked, threaded
"""
    assert tooled.run(code).value == (list(range(0, 30, 3)), list(range(0, 180, 3)))


def test_eight_async_tools_run_at_once_and_no_more(tooled, on_host):
    running, peaks, full = set(), [], asyncio.Event()

    async def meet(number):
        running.add(number)
        peaks.append(len(running))
        if len(running) == 8:
            asyncio.get_running_loop().call_later(0.1, full.set)
        await full.wait()
        running.remove(number)

    on_host.append(meet)
    code = "import concurrent.futures as f\nwith f.ThreadPoolExecutor(12) as p: list(p.map(host, range(12)))"
    tooled.run(code, timeout=30).check()
    assert (max(peaks), len(peaks)) == (8, 12)


def test_the_timeout_stops_the_code_while_a_plain_tool_is_busy(tooled, on_host):
    def busy():
        seen.append(eventually(lambda: tooled.files.exists("stopped")))
        return "late"

    seen = []
    on_host.append(busy)
    code = "try:\n    host()\nfinally:\n    open('stopped', 'w').close()"
    result = tooled.run(code, timeout=time_to_get_going(tooled))
    assert (result.reason, result.state_lost, seen) == ("timeout", False, [True])
    assert tooled.run("double(4)").value == 8


def test_the_timeout_cancels_an_async_tool_on_the_callers_loop(backend, tooled):
    soon = time_to_get_going(tooled)

    async def main():
        cancelled, loop = asyncio.Event(), asyncio.get_running_loop()

        async def hang():
            assert asyncio.get_running_loop() is loop
            try:
                await asyncio.sleep(300)
            finally:
                cancelled.set()

        async with AsyncSandbox(backend, tools={"hang": hang, "double": double, "length": len}) as sb:
            assert (await sb.run("double(length('abc'))")).value == 6
            assert (await sb.run("hang()", timeout=soon)).reason == "timeout"
            await asyncio.wait_for(cancelled.wait(), 10)

    asyncio.run(main())


def test_no_tool_runs_between_calls(tooled, on_host):
    calls = []
    on_host.append(lambda: calls.append(1))
    tooled.run("""
import os, threading
os.mkfifo("go"), os.mkfifo("said")
def later():
    open("go").read()
    with open("said", "w") as said:
        try:
            host()
        except RuntimeError as error:
            said.write(str(error))
threading.Thread(target=later).start()
""").check()
    assert "only while the call is running" in tooled.shell(": > go; cat said", timeout=20).stdout
    assert not calls


def test_a_tool_cannot_wait_for_its_own_cell(tooled, on_host):
    on_host.append(lambda fresh: tooled.run("print(double(1))", fresh=fresh).stdout)
    assert tooled.run("host(True)").value == "2\n"
    assert "Use fresh=True" in tooled.run("host(False)", timeout=20).error.message


def test_a_tool_that_exits_does_not_end_the_caller(tooled, on_host):
    async def exit_later():
        sys.exit(2)

    for tool in (sys.exit, exit_later):
        on_host.append(tool)
        assert tooled.run("host()", timeout=20).error.name == "SystemExit"
    assert tooled.run("double(1)").value == 2


def test_ctrl_c_in_a_tool_reaches_the_caller(tooled, on_host):
    def interrupted():
        raise KeyboardInterrupt

    on_host.append(interrupted)
    with pytest.raises(KeyboardInterrupt):
        tooled.run("host()")
    assert tooled.run("double(1)").value == 2


def test_only_the_named_functions_can_be_called(make):
    sb = make(tools={"double": double})
    rename = (
        "[cell] = [c for c in double.__closure__ if c.cell_contents == 'double']; cell.cell_contents = %r"
    )
    assert sb.run(rename % "double" + "; double(1)").value == 2
    with pytest.raises(ProtocolError, match="not offered"):
        sb.run(rename % "print" + "; double(1)")


@pytest.mark.parametrize("tools", [[len], {"a b": len}, {"class": len}, {1: len}, {"search": "text"}])
def test_malformed_tools_are_refused(tools):
    with pytest.raises(PolicyError, match=r"^tools: "):
        Sandbox(tools=tools)
