import asyncio

import pytest
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock, CodeResult

from isolate.integrations.autogen import IsolateExecutor
from tests.waiting import seconds

pytestmark = pytest.mark.anyio


def run(executor, *blocks, token=None):
    blocks = [CodeBlock(code, language) for language, code in blocks]
    return executor.execute_code_blocks(blocks, token or CancellationToken())


async def test_state_lasts_until_a_restart_and_a_failure_stops_the_rest(backend):
    async with IsolateExecutor(backend) as executor:
        assert await run(executor, ("Python", "x = 6"), ("sh", "y=7"), ("py", "x"), ("bash", "echo $y")) == (
            CodeResult(0, "6\n7")
        )
        assert (await run(executor, ("sh", "exit 3"), ("python", "x = 0"))).exit_code == 3
        assert "no language 'cobol'" in (await run(executor, ("cobol", ""))).output

        token = CancellationToken()
        sleeping = asyncio.create_task(run(executor, ("sh", "touch began; sleep 60"), token=token))
        async with asyncio.timeout(seconds(20)):
            while not await executor.sandbox.files.exists("began"):
                await asyncio.sleep(0.01)
            token.cancel()
            with pytest.raises(asyncio.CancelledError):
                await sleeping
        assert (await run(executor, ("python", "x"), ("sh", "echo $y"))).output == "6\n7"

        await executor.restart()
        assert "NameError" in (await run(executor, ("sh", "test ! -e began"), ("python", "x"))).output
    assert not executor.sandbox.alive
