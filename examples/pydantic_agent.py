"""A Pydantic AI agent whose workspace is a sandbox. The model is scripted, so it needs no key.

pip install '.[pydantic-ai]' && python examples/pydantic_agent.py
"""

import asyncio

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart, ToolFailed
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceError

from isolate.integrations.pydantic_ai import IsolateWorkspace


def scripted(messages, info):
    """Run one command, then answer with its output."""
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("shell", {"command": "echo sum: $(($(paste -sd+ numbers)))"})])
    return ModelResponse([TextPart(messages[-1].parts[0].content)])


agent = Agent(FunctionModel(scripted))


@agent.tool
async def shell(context: RunContext, command: str, timeout: float = 60) -> str:
    """Run a shell command."""
    try:
        result = await context.workspace.run(command, shell=True, timeout=timeout)
    except (WorkspaceError, ValueError) as error:
        raise ToolFailed(str(error)) from error  # the model sees it, and the run goes on
    return result.stdout + result.stderr


async def main():
    async with IsolateWorkspace() as workspace:
        await workspace.write_bytes("numbers", b"12\n30\n")
        print((await agent.run("Add up the numbers.", workspace=workspace)).output)


if __name__ == "__main__":
    asyncio.run(main())
