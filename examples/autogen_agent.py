"""An AutoGen agent whose code runs in a sandbox. The model is scripted, so it needs no key.

pip install '.[autogen]' autogen-agentchat autogen-ext && python examples/autogen_agent.py
"""

import asyncio

from autogen_agentchat.agents import ApprovalResponse, CodeExecutorAgent
from autogen_agentchat.ui import Console
from autogen_ext.models.replay import ReplayChatCompletionClient

from isolate.integrations.autogen import IsolateExecutor

REPLY = """
```sh
printf '12\\n30\\n' > numbers
```
```python
print("sum:", sum(map(int, open("numbers"))))
```
"""


async def main():
    async with IsolateExecutor() as executor:
        agent = CodeExecutorAgent(
            "coder",
            executor,
            model_client=ReplayChatCompletionClient([REPLY, "Done."]),
            approval_func=lambda request: ApprovalResponse(approved=True, reason="It runs in a sandbox."),
        )
        await Console(agent.run_stream(task="Add up 12 and 30."))


if __name__ == "__main__":
    asyncio.run(main())
