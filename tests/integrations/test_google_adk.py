import runpy

import pytest
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.genai.types import Outcome

from isolate import PolicyError
from isolate.integrations.google_adk import IsolateExecutor
from tests.test_examples import EXAMPLES

pytestmark = pytest.mark.anyio
EXAMPLE = runpy.run_path(str(EXAMPLES / "adk_agent.py"))
ask = EXAMPLE["ask"]


async def runner_with_sessions(executor, count):
    runner = InMemoryRunner(Agent(name="analyst", model=EXAMPLE["Scripted"](), code_executor=executor))
    create = runner.session_service.create_session
    return runner, *[await create(app_name=runner.app_name, user_id="ada") for _ in range(count)]


async def test_each_session_has_its_own_state_and_artifacts(backend):
    with IsolateExecutor(backend, max_sessions=2) as executor:
        runner, first, second, third = await runner_with_sessions(executor, 3)
        code = "import sys; x = 6; print('careful', file=sys.stderr); open('user:a.csv', 'w').write('1')"
        made = await ask(runner, first, code)
        assert (made.outcome, "careful" in made.output) == (Outcome.OUTCOME_OK, True)
        place = {"app_name": runner.app_name, "user_id": "ada", "session_id": first.id}
        saved = (await runner.artifact_service.load_artifact(filename="user_a.csv", **place)).inline_data
        assert (saved.data, saved.mime_type) == (b"1", "text/csv")

        failed = await ask(runner, second, "y = 1; x")
        assert (failed.outcome, "NameError" in failed.output) == (Outcome.OUTCOME_FAILED, True)
        assert "42" in (await ask(runner, first, "x * 7")).output
        await ask(runner, third, "1")
        assert "42" in (await ask(runner, first, "x * 7")).output
        assert "NameError" in (await ask(runner, second, "y")).output


async def test_adks_own_settings_are_honoured(backend):
    with IsolateExecutor(backend, stateful=False, timeout_seconds=1) as executor:
        runner, session = await runner_with_sessions(executor, 1)
        assert (
            "timed out" in (await ask(runner, session, "x = 1; __import__('time').sleep(60)")).output.lower()
        )
        executor.timeout_seconds = None
        assert "NameError" in (await ask(runner, session, "x")).output
    with pytest.raises((TypeError, PolicyError), match="netwrk"):
        IsolateExecutor(backend, netwrk=[])
