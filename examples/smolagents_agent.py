"""A smolagents `CodeAgent` whose code runs in a sandbox, and whose tool runs here. The model is scripted."""

from smolagents import ChatMessage, CodeAgent, Model, tool

from isolate.integrations.smolagents import IsolateExecutor


@tool
def sales(region: str) -> list[int]:
    """Look up a region's sales.

    Args:
        region: Its name.
    """
    return {"north": [120, 30], "south": [80]}[region]


class ScriptedModel(Model):
    """Put a real model in its place."""

    steps = iter(["amounts = sales('north') + sales('south')\nprint(amounts)", "final_answer(sum(amounts))"])

    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>{next(self.steps)}</code>")


with CodeAgent(tools=[sales], model=ScriptedModel(), executor=IsolateExecutor()) as agent:
    print("total:", agent.run("What were the total sales?"))
