"""A SWE-ReX session in a sandbox, as SWE-agent drives one. The model is scripted, so it needs no key.

pip install '.[swe-rex]' && python examples/swe_rex_agent.py
"""

import asyncio

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

from isolate.integrations.swe_rex import IsolateDeployment

MODELS_COMMANDS = [
    "mkdir task && cd task",
    "printf '12\\n30\\n' > numbers",
    "echo sum: $(($(paste -sd+ numbers)))",
]


async def main():
    deployment = IsolateDeployment()
    await deployment.start()
    try:
        await deployment.runtime.create_session(CreateBashSessionRequest())
        for command in MODELS_COMMANDS:
            observation = await deployment.runtime.run_in_session(BashAction(command=command, check="silent"))
            print(observation.output, end="")
    finally:
        await deployment.stop()


if __name__ == "__main__":
    asyncio.run(main())
