"""A Google ADK agent whose code runs in a sandbox. The model is scripted, so it needs no key.

pip install '.[google-adk]' && python examples/adk_agent.py
"""

import asyncio

from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai.types import ModelContent, UserContent

from isolate.integrations.google_adk import IsolateExecutor


class Scripted(BaseLlm):
    """It runs the user's message as Python, and then stops."""

    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0].text
        yield LlmResponse(
            content=ModelContent("Done." if "tool_output" in last else f"```python\n{last}\n```")
        )


async def ask(runner, session, code):
    """What the model is told about its code."""
    events = runner.run_async(user_id="ada", session_id=session.id, new_message=UserContent(code))
    parts = [part async for event in events if event.content for part in event.content.parts]
    return next(part.code_execution_result for part in parts if part.code_execution_result)


async def main():
    with IsolateExecutor() as executor:
        runner = InMemoryRunner(Agent(name="analyst", model=Scripted(), code_executor=executor))
        session = await runner.session_service.create_session(app_name=runner.app_name, user_id="ada")
        await ask(runner, session, "numbers = [12, 30]")
        print((await ask(runner, session, "print('sum:', sum(numbers))")).output)


if __name__ == "__main__":
    asyncio.run(main())
