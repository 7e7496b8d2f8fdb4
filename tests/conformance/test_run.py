"""`run`: cells, scripts and the other languages."""

import io
import json
import math
import os

import pytest

from isolate import ExecutionError, PolicyError
from tests.conformance.sleepers import Sleeper

PLAIN = [None, True, -(2**70), 1.5, "é\ud800\0", b"\xff", (1, [2]), {"key": {"": ()}}]


def test_a_cell_keeps_state_and_gives_its_last_expression(sb):
    assert sb.run("x = 6").value is None
    result = sb.run("import sys\nprint('hi')\nprint('ho', end='', file=sys.stderr)\nx * 7")
    assert (result.stdout, result.stderr, result.value) == ("hi\n", "ho", 42)
    assert result.outputs == [{"text/plain": "42"}]
    assert (result.ok, result.reason, result.exit_code, result.error) == (True, "exit", 0, None)
    assert not result.truncated
    assert not result.state_lost
    assert result.check() is result
    assert sb.run("import os; __name__, os.getcwd()").value == ("__main__", sb.workdir)
    assert sb.run("").ok


def test_plain_data_travels_both_ways_with_its_types(sb):
    result = sb.run("given", variables={"given": [*PLAIN, math.nan]})
    assert repr(result.value) == repr([*PLAIN, math.nan])
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["value"][-1] == {"$float": "nan"}
    assert sb.run("given[2]").value == -(2**70)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("{1: 2}", "{1: 2}"),
        ("loop = []; loop.append(loop); loop", "[[...]]"),
        ("class Odd:\n def __repr__(self): 1 / 0\nOdd()", "<Odd: repr raised ZeroDivisionError>"),
    ],
)
def test_other_values_have_only_their_text(sb, code, text):
    result = sb.run(code).check()
    assert (result.value, result.outputs) == (None, [{"text/plain": text}])


def test_an_integer_too_long_to_spell_has_a_short_text(sb):
    assert str(sb.run("10**5000")) == "<int of 16610 bits>"


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"code": b"1"}, TypeError, "must be text"),
        ({"language": "pyhton"}, PolicyError, "Did you mean 'python'"),
        ({"variables": {"a": object()}}, TypeError, "cannot send 'a'"),
        ({"variables": {"not a name": 1}}, ValueError, "not a Python name"),
        ({"variables": ["a"]}, TypeError, "map names to values"),
        ({"variables": {"a": 1}, "language": "bash"}, ValueError, "Python only"),
        ({"input": 5}, TypeError, "input must be"),
        ({"timeout": -1}, PolicyError, "timeout"),
        ({"cpu_time": "soon"}, PolicyError, "cpu_time"),
        ({"on_stdout": io.StringIO()}, TypeError, "on_stdout must be a function"),
    ],
)
def test_bad_arguments_are_refused(sb, arguments, kind, words):
    with pytest.raises(kind, match=words):
        sb.run(**{"code": "1", **arguments})
    assert sb.alive


def test_an_exception_shows_only_the_codes_own_frames(sb):
    sb.run("def divide():\n    return 1 / 0")
    result = sb.run("print('before')\ndivide()")
    assert (result.reason, result.exit_code, result.stdout) == ("exception", 1, "before\n")
    assert (result.error.name, result.error.message) == ("ZeroDivisionError", "division by zero")
    assert result.error.traceback.count('File "') == result.error.traceback.count('File "<cell') == 2
    assert "return 1 / 0" in result.error.traceback
    with pytest.raises(ExecutionError, match="ZeroDivisionError") as raised:
        result.check()
    assert raised.value.result is result


@pytest.mark.parametrize(
    ("code", "reason", "exit_code", "error", "state_lost"),
    [
        ("def (", "exception", 1, "SyntaxError", False),
        ("'\ud800'", "exception", 1, "UnicodeEncodeError", False),
        ("import sys; sys.exit(3)", "exit", 3, None, False),
        ("import sys; sys.exit('why')", "exit", 1, None, False),
        ("exit()", "exit", 0, None, False),
        ("input()", "exception", 1, "EOFError", False),
        ("raise KeyboardInterrupt", "exception", 1, "KeyboardInterrupt", False),
        ("def again(): again()\nagain()", "exception", 1, "RecursionError", False),
        ("import os; os._exit(4)", "exit", 4, None, True),
        ("import ctypes; ctypes.string_at(0)", "signal", 139, None, True),
        ("import os; os.execvp('sh', ['sh', '-c', 'exit 5'])", "exit", 5, None, True),
    ],
)
def test_bad_code_gives_a_result_and_the_next_call_works(sb, code, reason, exit_code, error, state_lost):
    sb.run("kept = 1")
    result = sb.run(code)
    assert (result.reason, result.exit_code, result.state_lost) == (reason, exit_code, state_lost)
    assert (result.error and result.error.name) == error
    after = sb.run("import sys; 'kept' in globals(), sys.stdin.read()")
    assert (after.value, after.state_lost) == ((not state_lost, ""), False)


def test_a_death_between_cells_is_reported_by_the_next(sb):
    pid = sb.run("import os; kept = os.getpid(); kept").value
    sb.shell(f"kill -9 {pid}; while kill -0 {pid}; do sleep 0.01; done")
    result = sb.run("'kept' in globals()")
    assert (result.value, result.state_lost) == (False, True)


def test_a_fork_that_runs_off_the_cells_end_does_not_answer(sb):
    assert sb.run("import os\npid = os.fork()\npid and os.waitpid(pid, 0)[1] + 7").value == 7
    assert sb.run("1 + 1").value == 2


def test_top_level_await_uses_one_lasting_loop(sb):
    sb.run("import asyncio\nawait asyncio.sleep(0)").check()
    sb.run("queue = asyncio.Queue()\ntask = asyncio.create_task(queue.get())\nawait asyncio.sleep(0)").check()
    assert sb.run("asyncio.run(asyncio.to_thread(int, '3'))").value == 3
    assert sb.run("await queue.put(5)\nawait task").value == 5
    failed = sb.run("await asyncio.sleep(0)\nraise OSError('late')")
    assert failed.error.traceback.count('File "') == 1


def test_input_belongs_to_one_cell(sb):
    assert sb.run("input()", input="é\nunread\n").value == "é"
    assert sb.run("import sys; sys.stdin.read()").value == ""
    assert sb.run("sys.stdin.buffer.read()", input=io.BytesIO(b"\xff")).value == b"\xff"
    assert sb.run("import subprocess; subprocess.run('cat')", input=b"child").stdout == "child"
    assert sb.run("1", input=bytes(3 << 20)).value == 1


def test_output_is_exact(sb):
    assert sb.run('print("x" * 1_000_000)').stdout == "x" * 1_000_000 + "\n"
    result = sb.run(r"import os; os.write(1, b'\xff'); os.system('printf child >&2')")
    assert (result.stdout_bytes, result.stdout, result.stderr) == (b"\xff", "\ufffd", "child")


def test_a_module_written_to_the_workdir_can_be_imported(sb):
    assert sb.run("import just_written").error.name == "ModuleNotFoundError"
    sb.files.write_text("just_written.py", "answer = 42")
    assert sb.run("import just_written; just_written.answer").value == 42


def test_a_fresh_script_is_a_process_of_its_own(sb, tmp):
    sb.run("kept = 1")
    script = """
import atexit, sys, threading, time
atexit.register(print, "at exit")
threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
unclosed = open(path, "w")
unclosed.write(f"{__name__} {'kept' in globals()} {given} {open(0).read()}")
sys.exit(7)
"""
    result = sb.run(script, fresh=True, input="in", variables={"given": [1], "path": f"{tmp}/unclosed"})
    assert (result.exit_code, result.stdout, result.stderr) == (7, "thread\nat exit\n", "")
    assert sb.files.read_text(f"{tmp}/unclosed") == "__main__ False [1] in"
    assert sb.run("'unclosed' in globals(), kept").value == (False, 1)


def test_a_fresh_script_fails_as_python_does(sb):
    result = sb.run("1 / 0", fresh=True)
    assert (result.reason, result.exit_code, result.error.name) == ("exception", 1, "ZeroDivisionError")
    assert result.stderr == result.error.traceback
    assert str(result).count("ZeroDivisionError") == 1
    crashed = sb.run("import os; os.abort()", fresh=True)
    assert (crashed.reason, crashed.exit_code, crashed.state_lost) == ("signal", 134, False)
    assert sb.run("42", fresh=True).value is None


def test_bash(sb):
    result = sb.run('words=(a b); read line; echo "${words[1]} $line"; exit 3', language="bash", input="in\n")
    assert (result.stdout, result.exit_code) == ("b in\n", 3)
    assert sb.run("-x 2>/dev/null; echo code", language="bash").stdout == "code\n"


def test_javascript(sb):
    code = "-1; console.log(require('fs').readFileSync(0, 'utf8'), 6 * 7); process.exitCode = 3"
    result = sb.run(code, language="javascript", input="in")
    assert (result.stdout, result.exit_code) == ("in 42\n", 3), result.stderr


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("print(len('{}'), input())", {}),
        ("print(len('{}'), input())", {"fresh": True}),
        ("text={}; read line; echo ${{#text}} $line", {"language": "bash"}),
        ("console.log('{}'.length, require('fs').readFileSync(0, 'utf8'))", {"language": "javascript"}),
    ],
    ids=["cell", "script", "bash", "javascript"],
)
def test_large_code(sb, tmp, code, arguments):
    before = [entry.name for entry in sb.files.list(tmp)]
    result = sb.run(code.format("x" * 2**20), input="in", **arguments)
    assert result.stdout == f"{2**20} in\n", result.stderr
    assert [entry.name for entry in sb.files.list(tmp)] == before


def test_large_code_leaves_no_file_when_the_caller_raises(sb, tmp):
    before = [entry.name for entry in sb.files.list(tmp)]
    with pytest.raises(ZeroDivisionError):
        sb.shell("echo hi #" + "x" * 2**18, on_stdout=lambda text: 1 / 0)
    assert [entry.name for entry in sb.files.list(tmp)] == before


def test_reset_keeps_files_and_processes(sb, tmp):
    sleeper = Sleeper()
    code = f"import subprocess; open('{tmp}/reset', 'w').close(); kept = subprocess.Popen(argv).pid; kept"
    pid = sb.run(code, variables={"argv": sleeper.argv}).value
    sb.reset()
    sb.reset()
    result = sb.run("'kept' in globals()")
    assert (result.value, result.state_lost) == (False, False)
    assert sb.files.exists(f"{tmp}/reset")
    assert sleeper.count(sb) == 1
    sb.shell(f"kill {pid}").check()


def test_usage_is_that_of_the_call(sb):
    burn = "import time\nheld = b'x' * (40 << 20)\nend = time.process_time() + 0.3\n"
    burn += "while time.process_time() < end: sum(range(10_000))"
    for fresh in (True, False):
        usage = sb.run(burn, fresh=fresh).check().usage
        assert 0.25 < usage.cpu_time < usage.wall_time * os.cpu_count() + 0.1
        assert usage.peak_memory > 40 << 20
    assert sb.run("1").usage.cpu_time < usage.cpu_time / 2
    assert sb.run("import os; os._exit(0)").usage.cpu_time < usage.cpu_time


def test_pandas_and_numpy_scalars(sb):
    code = """
import numpy, pandas
frame = pandas.DataFrame({"key": list("aba"), "n": [1, 2, 3]})
frame.groupby("key").n.sum()["a"], numpy.float32(0.5), numpy.bool_(True)
"""
    assert repr(sb.run(code).check().value) == "(4, 0.5, True)"
    assert "key" in sb.run("frame").outputs[0]["text/plain"]
    sb.reset()


@pytest.mark.parametrize("fresh", [False, True])
def test_multiprocessing_and_asyncio(sb, fresh):
    code = """
import asyncio, multiprocessing, time
def square(n): return n * n
with multiprocessing.Lock(), multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(square, range(4)))
asyncio.run(asyncio.to_thread(time.sleep, 0.1))
"""
    assert sb.run(code, fresh=fresh).check().stdout == "[0, 1, 4, 9]\n"


def test_python_variables_in_the_policy_take_effect(make):
    sandbox = make(
        env={
            "PYTHONHASHSEED": "0",
            "PYTHONOPTIMIZE": "1",
            "PYTHONPATH": "library",
            "PYTHONSAFEPATH": "1",
            "PYTHONIOENCODING": "latin-1",
            "PYTHONWARNINGS": "error",
        }
    )
    sandbox.files.write_text("library/on_the_path.py", "")
    code = """
import on_the_path, sys
assert False
print(sys.flags.hash_randomization, "" in sys.path, sys.warnoptions, given, input())
"""
    for fresh in (False, True):
        result = sandbox.run(code, fresh=fresh, variables={"given": "é"}, input="in")
        assert (result.stdout_bytes, result.stderr) == (b"0 False ['error'] \xe9 in\n", ""), result
    assert sandbox.run("given").value == "é"


def test_only_a_cell_that_defines_something_keeps_its_source(sb):
    sb.run("import inspect, linecache, sys; passing = sys._getframe().f_code.co_filename").check()
    sb.run("def lasting(): pass").check()
    kept = sb.run("linecache.getlines(passing), inspect.getsource(lasting)").check().value
    assert kept == ([], "def lasting(): pass\n")
