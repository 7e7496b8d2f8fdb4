"""An OpenAI sandbox agent on isolate. The model is scripted, so it needs no key.

pip install '.[openai-agents]' && python examples/openai_agent.py
"""

import asyncio

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.snapshot import NoopSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call

from isolate.integrations.openai_agents import IsolateSandboxClient


async def tool_results(sandbox, *calls):
    """Have the model make each call in turn."""
    turns = [[function_call(*call, call_id=f"call-{number}")] for number, call in enumerate(calls)]
    agent = SandboxAgent(name="Adder", model=ScriptedModel([*turns, [assistant_message("Done.")]]))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, "Add up the numbers.", run_config=config, max_turns=20)
    return [item.output for item in result.new_items if item.type == "tool_call_output_item"]


if __name__ == "__main__":
    sandbox = SandboxRunConfig(
        client=IsolateSandboxClient(),
        manifest=Manifest(entries={"numbers": File(content=b"12\n30\n")}),
        snapshot=NoopSnapshotSpec(),  # by default, the SDK saves the workspace in your home directory
    )
    add = "exec_command", {"cmd": "echo sum: $(($(paste -sd+ numbers)))"}
    print(*asyncio.run(tool_results(sandbox, add)))
