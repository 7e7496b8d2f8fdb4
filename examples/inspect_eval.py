"""An Inspect eval whose tools run in a sandbox. The model is scripted, so it needs no key.

pip install '.[inspect-ai]' && python examples/inspect_eval.py
"""

import tempfile

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def scripted(messages, *settings):
    """Run one command, then answer with its output."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call(
            "mockllm", "bash", {"command": "echo sum: $(($(paste -sd+ numbers)))"}
        )
    output.usage = ModelUsage()  # or Inspect would download a tokenizer to count them
    return output


task = Task(
    dataset=[Sample("Add up the numbers.", target="42", files={"numbers": "12\n30\n"})],
    solver=[use_tools(bash(timeout=60)), generate()],
    scorer=includes(),
    sandbox="isolate",
)

with tempfile.TemporaryDirectory() as logs:
    [log] = eval(
        task, model=get_model("mockllm/model", custom_outputs=scripted), log_dir=logs, display="none"
    )
    print(log.samples[0].output.completion)
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
