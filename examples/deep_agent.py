"""A deep agent whose commands and files are in a sandbox. The model is scripted, so it needs no key.

pip install '.[deepagents]' && python examples/deep_agent.py
"""

from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from isolate import Sandbox
from isolate.integrations.deepagents import IsolateBackend


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def tool_results(sandbox, *calls):
    """Have the model make each call in turn."""
    turns = [
        AIMessage("", tool_calls=[{"id": f"call-{number}", "name": name, "args": arguments}])
        for number, (name, arguments) in enumerate(calls)
    ]
    agent = create_deep_agent(Scripted(messages=iter([*turns, "Done."])), backend=IsolateBackend(sandbox))
    messages = agent.invoke({"messages": "Add up 12 and 30."})["messages"]
    return [message.text for message in messages if message.type == "tool"]


if __name__ == "__main__":
    with Sandbox() as sandbox:
        write = "write_file", {"file_path": f"{sandbox.workdir}/numbers", "content": "12\n30\n"}
        add = "execute", {"command": "echo sum: $(($(paste -sd+ numbers)))"}
        print(*tool_results(sandbox, write, add), sep="\n")
