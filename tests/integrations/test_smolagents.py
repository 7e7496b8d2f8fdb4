import os
import subprocess
import sys

import pandas as pd
import pytest
from PIL import Image
from smolagents import AgentExecutionError, ChatMessage, CodeAgent, Model, tool

from isolate import Limits
from isolate.integrations.smolagents import IsolateExecutor
from tests.test_examples import EXAMPLES


class Scripted(Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>{next(self.steps)}</code>")


@tool
def host_pid(offset: int = 0) -> int:
    """The process that runs the tool.

    Args:
        offset: Added to it.
    """
    return os.getpid() + offset


@tool
def mirror(image: Image.Image) -> Image.Image:
    """Flip a picture.

    Args:
        image: The picture.
    """
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


@pytest.fixture(scope="module")
def executor(backend):
    with IsolateExecutor(backend, limits=Limits(output="1MiB")) as executor:
        yield executor


def run(executor, *steps, tools=(host_pid, mirror), managed=None, **options):
    """The answer, and the steps that led to it."""
    agent = CodeAgent(
        [*tools], Scripted(*steps), executor=executor, managed_agents=managed, verbosity_level=-1
    )
    return agent.run("A task.", **options), agent.memory.steps[1:]


def test_code_runs_inside_and_tools_outside(executor):
    answer, steps = run(
        executor,
        "import os\nlist = type = None\nprint('hello')\nn * 2",
        "object",
        "try:\n    final_answer([os.getpid(), host_pid(offset=n)])\nexcept Exception:\n    print('caught')",
        additional_args={"n": 21},
    )
    assert answer[0] != os.getpid() == answer[1] - 21
    assert [step.action_output for step in steps[:2]] == [42, "<class 'object'>"]
    assert "hello\n" in steps[0].observations
    assert "caught" not in steps[2].observations


def test_images_cross_both_ways(executor):
    picture = Image.frombytes("RGB", (2, 1), bytes([255, 0, 0, 0, 0, 255]))
    answer, _ = run(
        executor, "final_answer(mirror(picture).resize((2, 3)))", additional_args={"picture": picture}
    )
    assert (answer.to_raw().size, answer.to_raw().getpixel((0, 0))) == ((2, 3), (0, 0, 255))


def test_frames_and_figures_cross_and_tools_describe_themselves(executor):
    frame = pd.DataFrame({"n": [1, 2]}, pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo"))
    answer, _ = run(executor, "final_answer(df * 2)", additional_args={"df": frame})
    pd.testing.assert_frame_equal(answer, frame * 2)
    ask = "import inspect; print(inspect.signature(host_pid), host_pid.__doc__)"
    answer, steps = run(executor, ask, "final_answer(df.plot.bar(color='#ff0000'))")
    assert (
        "(offset=None) The process that runs the tool.\n\nArgs:\n    offset: Added" in steps[0].observations
    )
    assert (255, 0, 0) in {colour for _, colour in answer.to_raw().convert("RGB").getcolors(2**24)}


def test_a_managed_agent_stays_on_the_host(executor, backend):
    model, own = Scripted("final_answer(host_pid())"), IsolateExecutor(backend)
    with CodeAgent(
        [host_pid], model, executor=own, name="aide", description="Helps.", verbosity_level=-1
    ) as aide:
        answer, steps = run(
            executor, "aide('Go.', max_steps=10**9)", "final_answer(aide(task='Go.'))", managed=[aide]
        )
    assert str(os.getpid()) in answer
    assert "no argument 'max_steps'" in str(steps[0].error)
    assert not own.sandbox.alive


def test_the_loop_goes_on_after_bad_steps(executor):
    bad = {
        "print('so far'); 1 / 0": "ZeroDivisionError",
        "def broken(": "SyntaxError",
        "host_pid('text')": "TypeError",
        "_smolagents_call('exec', ['1'], {})": "KeyError",
        "final_answer(object())": "is of type object, which is not data",
        "final_answer(10**5000)": "cannot be written as text",
        "mirror({'$image': ('RGB', (30_000, 30_000), b'')})": "does not match",
        "import os; os._exit(3)": "interpreter was replaced",
    }
    huge = "print('x' * 5_000_000); 10**5000"
    answer, steps = run(executor, *bad, huge, "final_answer(n)", additional_args={"n": 7})
    assert answer == 7
    for step, complaint in zip(steps, bad.values(), strict=False):
        assert isinstance(step.error, AgentExecutionError)
        assert complaint in str(step.error)
    assert "so far" in steps[0].observations
    assert len(steps[-2].observations) < 25_000


def test_the_loop_goes_on_after_a_timeout_and_a_dead_sandbox(backend):
    with IsolateExecutor(
        backend, limits=Limits(timeout=3), tools={"end": lambda: own.sandbox.close()}
    ) as own:
        answer, steps = run(own, "while True: pass", "end()", "final_answer(n)", additional_args={"n": 7})
    assert answer == 7
    assert "Timed out after 3 s" in str(steps[0].error)
    assert "files and variables are gone" in str(steps[1].error)


def test_a_run_starts_even_if_the_last_one_wrecked_the_namespace(executor):
    assert run(executor, "del _smolagents_call; final_answer(1)")[0] == 1
    assert run(executor, "final_answer(2)")[0] == 2


def test_a_variable_that_cannot_cross_is_named(executor):
    with pytest.raises(TypeError, match="cannot send 'handle'"):
        run(executor, additional_args={"handle": object()})


def test_the_example():
    assert "total: 230" in subprocess.check_output(
        [sys.executable, EXAMPLES / "smolagents_agent.py"], text=True
    )


def test_logs_cannot_drive_the_terminal(executor):
    assert executor(r"print('a\x1b[2J\u202e')").logs == r"a\x1b[2J\u202e" + "\n"
