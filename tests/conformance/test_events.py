import pytest

from isolate import Limits, ProtocolError

MIXED = """
import sys
print("a"); print("b", file=sys.stderr); print("c", end=""); display(1)
sys.stderr.write("d"); print("e"); print("f"); display(2, 3)
4
"""


def shown(text):
    return "output", {"text/plain": text}


IN_ORDER = [
    *[("stdout", "a\n"), ("stderr", "b\n"), ("stdout", "c"), shown("1")],
    *[("stderr", "d"), ("stdout", "e\nf\n"), shown("2"), shown("3"), shown("4")],
]


def test_events_and_text_keep_the_order(sb):
    for _ in range(5):
        result = sb.run(MIXED)
        assert result.events == IN_ORDER
    assert str(result) == "a\nb\nc\n1\nd\ne\nf\n2\n3\n4"


def test_callbacks_keep_the_order_behind_much_output(sb):
    kinds = []
    code = (
        "import sys\nfor _ in range(2): print('x' * 1_500_000); display('y' * 300_000); sys.stderr.write('z')"
    )
    callbacks = {
        f"on_{kind}": lambda _, kind=kind: kinds.append(kind) for kind in ("stdout", "stderr", "output")
    }
    sb.run(code, **callbacks).check()
    turns = [kind for index, kind in enumerate(kinds) if kinds[index - 1 : index] != [kind]]
    assert turns == ["stdout", "output", "stderr"] * 2


def test_an_output_arrives_while_the_cell_runs(sb):
    code = "import os, time\ndisplay('ready')\nwhile not os.path.exists('seen'): time.sleep(0.01)"
    assert sb.run(code, on_output=lambda output: sb.files.write_text("seen", "")).ok


def test_a_script_hands_over_its_outputs(sb):
    seen = []
    result = sb.run("display(1, 2)", fresh=True, on_output=seen.append)
    assert seen == result.outputs == [{"text/plain": "1"}, {"text/plain": "2"}]
    with pytest.raises(TypeError, match="on_output"):
        sb.run("1", on_output=seen)


def test_outputs_outlive_the_interpreter(sb):
    result = sb.run("import os; display(1); os.kill(os.getpid(), 9)")
    assert (result.state_lost, result.events) == (True, [shown("1")])


def test_a_failing_callback_stops_only_its_cell(sb):
    sb.run("kept = 1")
    with pytest.raises(ZeroDivisionError):
        sb.run("import sys\nwhile True: display(1); print(1, file=sys.stderr)", on_output=lambda _: 1 / 0)
    assert sb.run("display(kept); print(2)").events == [shown("1"), ("stdout", "2\n")]


def test_threads_and_children_that_write_leave_the_interpreter_sound(sb):
    result = sb.run("""
import os, sys, threading
def write():
    for n in range(50): print(n); print(n, file=sys.stderr); display(n)
threads = [threading.Thread(target=write) for _ in range(3)]
for thread in threads: thread.start()
for thread in threads: thread.join()
if not os.fork(): write(); os._exit(0)
os.wait(); None
""")
    assert (result.ok, len(result.outputs), result.stderr.count("\n")) == (True, 150, 200)


def test_events_hold_what_the_limit_kept(make):
    sb = make(limits=Limits(output=5000))
    result = sb.run("print('a' * 9000); display(1); print('b' * 9000); display(2); print('c')")
    assert result.events == [
        *[("stdout", "a" * 2500), shown("1"), ("stdout", "b" * 2497 + "\n"), shown("2"), ("stdout", "c\n")]
    ]


@pytest.mark.parametrize("forged", ["{'application/javascript': '1'}", "{'text/html': 'x' * 3000}"])
def test_the_host_checks_outputs_that_come_early(make, forged):
    sb = make(limits=Limits(output=5000))
    send = (
        "inside = display.__globals__; [inside['collector'].send(inside['plain'].encode(%s)) for _ in 'ab']"
    )
    assert sb.run(send % "{'text/html': 'x'}").outputs[:2] == [{"text/html": "x"}] * 2
    with pytest.raises(ProtocolError):
        sb.run(send % forged)
