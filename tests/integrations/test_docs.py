"""The examples on the frameworks' pages, each with a scripted model that runs something in the sandbox."""

import runpy

import pytest

from tests.backends import require
from tests.host import CHECKOUT
from tests.integrations.e2b_server import pointed_at
from tests.service.serving import serving
from tests.support import docs
from tests.test_examples import EXAMPLES


@pytest.fixture
def run(tmp_path, monkeypatch):
    require("process")
    monkeypatch.chdir(tmp_path)
    return lambda page, **names: docs.run_python(CHECKOUT / "docs" / page, **names)


def test_every_page_that_is_left_to_this_file_is_here():
    assert all(f"test_{page[:-3].replace('-', '_')}" in globals() for page in docs.FRAMEWORKS)


def test_autogen(run):
    from autogen_ext.models.replay import ReplayChatCompletionClient

    model = ReplayChatCompletionClient(["```sh\nid -un\n```", "Done."])
    with pytest.warns(UserWarning, match="approval"):
        run("autogen.md", model=model)
    assert model.create_calls[-1]["messages"][-1].content == "sandbox"


def test_e2b(run, tmp_path, capsys):
    with serving(tmp_path) as server, pointed_at(server):
        run("e2b.md")
    assert [capsys.readouterr().out] == docs.blocks(CHECKOUT / "docs/e2b.md", "output")


def test_google_adk(run):
    model = runpy.run_path(str(EXAMPLES / "adk_agent.py"))["Scripted"]()
    assert run("google-adk.md", model=model)["agent"].code_executor.timeout_seconds == 60


def test_swe_rex(run):
    assert run("swe-rex.md")["observation"].output == "sandbox\n"


def test_deepagents(run):
    example = runpy.run_path(str(EXAMPLES / "deep_agent.py"))
    call = {"id": "call", "name": "execute", "args": {"command": "id -un"}}
    model = example["Scripted"](messages=iter([example["AIMessage"]("", tool_calls=[call]), "Done."]))
    assert run("deepagents.md", model=model)["result"]["messages"][-2].text.startswith("sandbox\n")


def test_inspect(run):
    assert run("inspect.md")["task"].sandbox.config.backend == "gvisor"


def test_openai_agents(run):
    from agents.sandbox import SandboxAgent
    from agents.testing import ScriptedModel, assistant_message, function_call

    turns = [[function_call("exec_command", {"cmd": "id -un"}, call_id="call")], [assistant_message("Done.")]]
    result = run("openai-agents.md", agent=SandboxAgent(name="Agent", model=ScriptedModel(turns)))["result"]
    assert "sandbox\n" in result.new_items[1].output


def test_pydantic_ai(run):
    agent = runpy.run_path(str(EXAMPLES / "pydantic_agent.py"))["agent"]
    assert run("pydantic-ai.md", agent=agent)["result"].output.startswith("sum: ")


def test_smolagents(run):
    from smolagents import ChatMessage, Model, tool

    @tool
    def search(query: str) -> str:
        """Look something up.

        Args:
            query: What.
        """
        return f"{query}: north"

    class Scripted(Model):
        def generate(self, messages, **options):
            return ChatMessage(role="assistant", content="<code>final_answer(search('most'))</code>")

    assert run("smolagents.md", model=Scripted(), search=search)["answer"] == "most: north"
